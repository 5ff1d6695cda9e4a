"""Checks `jitney perplexity` against `llama-perplexity` on two windows, and its peak memory against the file's size.

python experiments/match_llama_cpp.py wiki.test.raw FILE.gguf...

`llama-perplexity` must be on the PATH, and be a BLAS build, which multiplies in float32 with the flags used here.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

WINDOW = 512
FLOAT32 = "--no-repack -fa off -ctk f32 -ctv f32 -dev none --no-warmup"


def theirs(model: str, text: str, window: int = WINDOW) -> float:
    command = ["llama-perplexity", "-m", model, "-f", text, *f"-c {window} -b {window} --chunks 2 {FLOAT32}".split()]
    printed = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, errors="replace")
    return float(re.findall(r"Final estimate: PPL = ([0-9.]+)", printed)[0])


def ours(model: str, text: str) -> tuple[float, int]:
    """The perplexity, and the command's peak memory in bytes (Linux counts it in KiB)."""
    flags = f"--protocol llama.cpp --context {WINDOW} --windows 2 --json".split()
    with subprocess.Popen(
        [sys.executable, "-m", "jitney", "perplexity", model, text, *flags], stdout=subprocess.PIPE
    ) as run:
        return json.load(run.stdout)["perplexity"], os.wait4(run.pid, 0)[2].ru_maxrss * 1024


def main(text: str, *models: str) -> int:
    misses = 0
    for model in models:
        (found, peak), expected, size = ours(model, text), theirs(model, text), Path(model).stat().st_size
        gap, allowed = found / expected - 1, 1.3 * size + 0.8e9
        misses += abs(gap) > 1e-3
        print(
            f"{Path(model).name}: {found:.4f}, llama.cpp {expected:.4f}, off by {gap:+.1e}; peak {peak / 1e9:.2f} GB "
            f"with KV, where 1.3 times the file plus 0.8 GB is {allowed / 1e9:.2f}",
            flush=True,
        )
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
