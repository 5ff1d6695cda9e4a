"""Measures jobs over a folder of zstd shards, as whole commands.

python experiments/shards.py growth MODEL wiki.test.raw    # memory and time at 400 shards against 40
python experiments/shards.py ray MODEL wiki.test.raw       # a Ray cluster on this machine against one process
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import zstandard


@dataclass(frozen=True)
class Measured:
    ends: list[float]  # when each output was written
    tokens: list[int]  # in each
    loads: int
    peak_mib: float
    cpu_s: float

    def rate(self, skipped: int) -> float:
        """Tokens a second after the first outputs, and so without start-up and compiling."""
        return sum(self.tokens[skipped:]) / (self.ends[-1] - self.ends[skipped - 1])


def write_shards(folder: Path, words: list[str], count: int, rows: int, length: int) -> Path:
    folder.mkdir()
    starts = (at * length % (len(words) - length) for at in range(count * rows))
    for index in range(count):
        texts = (" ".join(words[(at := next(starts)) : at + length]) for _ in range(rows))
        lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
        (folder / f"{index:04}.jsonl.zst").write_bytes(zstandard.compress(lines.encode()))
    return folder


def measure(model: str, corpus: Path, *flags: str) -> Measured:
    with tempfile.TemporaryDirectory() as out, tempfile.TemporaryFile() as printed:
        command = [sys.executable, "-m", "jitney", "score", model, corpus, "-o", out, "--json", *flags]
        child = subprocess.Popen(command, stdout=printed, env=os.environ | {"RAY_ADDRESS": "local"})
        _, child.returncode, usage = os.wait4(child.pid, 0)
        if child.returncode:
            raise SystemExit("the job failed")
        printed.seek(0)
        files = sorted(Path(out).glob("*.jsonl"))
        return Measured(
            [file.stat().st_mtime for file in files],
            [sum(json.loads(line)["n_tokens"] for line in file.read_text().splitlines()) for file in files],
            json.load(printed)["timings"]["loads"],
            usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10),
            usage.ru_utime + usage.ru_stime,
        )


def growth(model: str, folder: Path, words: list[str], given: argparse.Namespace, flags: list[str]) -> None:
    runs = []
    for name, count in (("warm-up", 2), ("small", given.shards), ("large", 10 * given.shards)):
        start = time.perf_counter()
        runs.append(run := measure(model, write_shards(folder / name, words, count, given.rows, given.words), *flags))
        seconds = f"{time.perf_counter() - start:.1f} s ({run.cpu_s:.1f} of CPU)"
        print(
            f"{name}, {count} shards: {seconds}, {run.rate(1):,.0f} tokens a second, a peak of {run.peak_mib:.0f} MiB"
        )
    _, small, large = runs
    print(f"ten times the shards: {large.peak_mib / small.peak_mib:.3f} times the memory, {large.loads} load,")
    print(f"{small.rate(1) / large.rate(1):.2f} times as long for each token")


def ray(model: str, folder: Path, words: list[str], given: argparse.Namespace, flags: list[str]) -> None:
    corpus = write_shards(folder / "corpus", words, given.shards, given.rows, given.words)
    # The shards are alike, so the workers end theirs at about the same moments, and little is under way at the start.
    skipped = 2 * given.workers
    local = measure(model, corpus, *flags).rate(skipped)
    print(f"one process: {local:,.0f} tokens a second", flush=True)
    spread = measure(model, corpus, *flags, "--engine", "ray", "--workers", str(given.workers))
    rate = spread.rate(skipped)
    print(f"Ray, {given.workers} workers and {spread.loads} loads: {rate:,.0f} tokens a second, {rate / local:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `jitney score`.")
    parser.add_argument("what", choices=["growth", "ray"])
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--shards", type=int, default=40)
    parser.add_argument("--rows", type=int, default=8, help="in a shard")
    parser.add_argument("--words", type=int, default=40, help="in a row")
    parser.add_argument("--workers", type=int, default=2)
    given, flags = parser.parse_known_args()
    words = given.text.read_text("utf-8").split()
    with tempfile.TemporaryDirectory() as folder:
        (growth if given.what == "growth" else ray)(given.model, Path(folder), words, given, flags)


if __name__ == "__main__":
    main()
