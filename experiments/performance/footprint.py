"""Start-up time and peak memory of the command line."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from timing import alternate, compared, files_in, ratio_table, table

IMPORTS = "import jax, flax.linen; jax.devices('cpu'); print()"
# A small process stands between, because a child's peak starts at its parent's size.
PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == 'darwin' else 1024))"
)


def start_and_memory(folder: Path, rounds: int) -> str:
    with tempfile.TemporaryDirectory() as cache:
        ours = partial(_first_output, _generate(folder / "smollm2-360m-q8_0.gguf", 1), JAX_COMPILATION_CACHE_DIR=cache)
        times = alternate(rounds + 1, ours, partial(_first_output, [sys.executable, "-c", IMPORTS]))
    found = [
        compared("smollm2-360m-q8_0", "first run", times[:1, 0], np.median(times[:, 1:], axis=0)),
        compared("smollm2-360m-q8_0", "later runs", *times[1:].T),
    ]
    rows = []
    for path in files_in(folder):
        peak, size = (
            int(subprocess.check_output([sys.executable, "-c", PEAK, *_generate(path, 16)])),
            path.stat().st_size,
        )
        rows.append((path.stem, *(f"{value / 1e9:.2f}" for value in (size, peak))))
    header = ("Model", "File, GB", "Peak with KV, GB")
    return ratio_table(found, "First token, s", "Importing JAX and Flax, s") + "\n\n" + table(header, rows)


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
