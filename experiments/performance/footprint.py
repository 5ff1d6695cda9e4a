"""Start-up time and peak memory of the command line."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from timing import alternate, compared, files_in, table

IMPORTS = "import jax, flax.linen; jax.devices('cpu'); print()"
# A small process stands between, because a child's peak starts at its parent's size.
PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == 'darwin' else 1024))"
)


def start_and_memory(folder: Path, rounds: int) -> str:
    rows = []
    for path in files_in(folder):
        with tempfile.TemporaryDirectory(dir=folder) as cache:
            ours = partial(_first_output, _generate(path, 1), JAX_COMPILATION_CACHE_DIR=cache, JITNEY_CACHE_DIR=cache)
            times = alternate(rounds + 1, ours, partial(_first_output, [sys.executable, "-c", IMPORTS]))
        later = compared(path.stem, "first token", *times[1:].T)
        seconds = (f"{value:.2f}" for value in (times[0, 0], later.ours, later.theirs))
        sizes = (f"{value / 1e9:.2f}" for value in (path.stat().st_size, peak_memory(path, 16)))
        rows.append((path.stem, *seconds, f"**{later.ratio:.2f}**", *sizes))
    header = ("Model", "First run, s", "Later runs, s", "Imports, s", "Ratio", "File, GB", "Peak with KV, GB")
    return table(header, rows)


def peak_memory(path: Path, tokens: int) -> int:
    """In bytes, for a run that has to pack the weights."""
    command = [sys.executable, "-c", PEAK, *_generate(path, tokens)]
    return int(subprocess.check_output(command, env=os.environ | {"JITNEY_CACHE_GB": "0"}))


def _generate(path: Path, tokens: int) -> list[str]:
    return [sys.executable, "-m", "jitney", "generate", str(path), "-p", "Once upon a", "-n", str(tokens)]


def _first_output(command: list[str], **environment: str) -> float:
    start = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=os.environ | environment
    ) as run:
        first, seconds = run.stdout.read(1), time.perf_counter() - start
        run.stdout.read()
    if run.returncode or not first:
        raise RuntimeError(f"{command} failed")
    return seconds
