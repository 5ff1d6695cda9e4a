"""Measures batch scoring: rows of mixed length, choices that share a context, and a long job's memory and time.

python experiments/scoring.py MODEL wiki.test.raw [--only mixed choices scale] [--cpu-time]
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jitney
from jitney.data.records import Record
from jitney.scoring.blocks import RowScorer
from jitney.scoring.options import Options

TINY = Path(__file__).parents[1] / "tests/data/tiny-models/llama/model.gguf"
WINDOW, CONTEXT, CHOICE = 512, 400, 8


def timed(session: jitney.Session, rows: list[dict], batch_size: int | None = None) -> tuple[int, float]:
    """The scored tokens, and the seconds from input rows to output rows, less compiling."""
    session.forget_prefix()
    scorer, start = RowScorer(session, Options(), batch_size=batch_size), time.perf_counter()
    blocks = scorer.scored(enumerate(Record(0, row) for row in rows))
    tokens = sum(output["n_tokens"] for block in blocks for output in block.outputs)
    return tokens, time.perf_counter() - start - scorer.scorer.compile_s


def mixed(session: jitney.Session, ids: list[int], count: int) -> None:
    draw = random.Random(0)
    lengths = [min(WINDOW, 2 + int(draw.lognormvariate(2.3, 0.9))) for _ in range(count)]
    starts = [draw.randrange(len(ids) - WINDOW) for _ in lengths]
    rows = [{"text": session.model.tokenizer.decode(ids[at : at + n])} for at, n in zip(starts, lengths, strict=True)]
    windows = [{"tokens": ids[at : at + WINDOW + 1]} for at in range(0, 8 * WINDOW, WINDOW)]
    timed(session, windows[:1])  # the first forward reads the weights from the disk
    runs = {
        f"8 windows of {WINDOW}, one at a time": timed(session, windows, 1),
        f"{count:,} rows of {min(lengths)} to {max(lengths)} tokens": timed(session, rows),
        f"8 windows of {WINDOW}, together": timed(session, windows),
    }
    for name, (tokens, seconds) in runs.items():
        print(f"{name}: {tokens:,} tokens at {tokens / seconds:,.0f} a second")
    alone, of_rows, together = (tokens / seconds for tokens, seconds in runs.values())
    print(f"mixed rows against the faster windows: {of_rows / max(alone, together):.0%}")


def choices(session: jitney.Session, ids: list[int]) -> None:
    def questions(count: int) -> list[dict]:
        return [
            {"context": ids[at : at + CONTEXT], "continuation": ids[at + CONTEXT + CHOICE * choice :][:CHOICE]}
            for at in range(0, 4 * WINDOW, WINDOW)
            for choice in range(count)
        ]

    pairs = [[timed(session, questions(count))[1] for count in (1, 4)] for _ in range(3)]
    one, four = map(statistics.median, zip(*pairs, strict=True))
    print(f"4 contexts of {CONTEXT}, choices of {CHOICE}: one {one:.2f} s, four {four:.2f} s, {four / one:.2f} times")


def scale(words: list[str], cpu_time: bool) -> None:
    """Whole commands. The first fills the compilation cache."""
    with tempfile.TemporaryDirectory() as folder:
        for name, count in (("warm-up", 2_000), ("small", 10_000), ("large", 100_000)):
            draw, rows = random.Random(0), Path(folder, f"{name}.jsonl")
            with rows.open("w") as file:
                for _ in range(count):
                    at = draw.randrange(len(words) - 8)
                    print(json.dumps({"text": " ".join(words[at : at + draw.randint(1, 8)])}), file=file)
            command = [Path(sys.executable).with_name("jitney"), "score", TINY, rows, "-o", rows.with_suffix(".out")]
            start = time.perf_counter()
            child = subprocess.Popen(
                command + ["--threads", "1"] * cpu_time, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            _, status, usage = os.wait4(child.pid, 0)
            assert status == 0, f"{command} failed"
            seconds = usage.ru_utime + usage.ru_stime if cpu_time else time.perf_counter() - start
            peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
            print(f"{name}, {count:,} rows: {seconds:.1f} s, peak memory {peak:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument(
        "--only", nargs="+", choices=["mixed", "choices", "scale"], default=["mixed", "choices", "scale"]
    )
    parser.add_argument("--rows", type=int, default=2000, help="of mixed length")
    parser.add_argument("--precision", default="fast")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine: one thread, and its CPU seconds")
    given = parser.parse_args()
    if given.cpu_time:
        time.perf_counter = time.process_time  # the scorer times its compiling by this clock too
    text = given.text.read_text(encoding="utf-8")[:400_000]
    if "scale" in given.only:  # first, because a child's peak memory starts at its parent's
        scale(text.split(), given.cpu_time)
    if given.only != ["scale"]:
        session = jitney.Session(
            jitney.load(given.model), precision=given.precision, threads=1 if given.cpu_time else None
        )
        ids = session.model.tokenizer.encode(text, bos=False)
        if "mixed" in given.only:
            mixed(session, ids, given.rows)
        if "choices" in given.only:
            choices(session, ids)


if __name__ == "__main__":
    main()
