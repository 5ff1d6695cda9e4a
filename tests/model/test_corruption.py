import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")
@pytest.mark.exhaustive
def test_a_corrupt_header_ends_in_a_load_or_a_clear_error(tmp_path):
    command = [sys.executable, "-m", "support.corrupt", tmp_path, "2000"]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    outcomes = json.loads(result.stdout)
    assert not outcomes["faults"], "\n".join(outcomes["faults"])
    assert outcomes["loaded"] + outcomes["refused"] == 2000
    assert min(outcomes["loaded"], outcomes["refused"]) > 100
