"""Measures how well `jitney score` fills its batches. The two sides of each ratio alternate in one run.

python experiments/packing.py MODEL wiki.test.raw             # rows of 20 to 2,000 tokens against full windows
python experiments/packing.py MODEL wiki.test.raw --choices   # four choices that share a context against one
"""

import argparse
import contextlib
import io
import itertools
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import jitney
from jitney.cli import main as jitney_main

SHORTEST, LONGEST, WINDOW = 20, 2000, 2048
QUESTIONS, CONTEXT, CHOICE = 4, 400, 8


def rate(*arguments: object) -> float:
    """A command's scored tokens a second, from its start to its end, less loading and compiling."""
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(io.StringIO()) as errors:
        status = jitney_main([*map(str, arguments), "--json"])
    seconds = time.perf_counter() - start
    if status:
        raise SystemExit(errors.getvalue())
    result = json.loads(printed.getvalue())
    return result["tokens"] / (seconds - result["timings"]["load_s"] - result["timings"]["compile_s"])


def write_rows(path: Path, model: str, text: str, tokens: int) -> str:
    """As many rows are between 20 and 200 tokens long as between 200 and 2,000."""
    tokenizer, draw, lengths = jitney.load_tokenizer(model), random.Random(0), []
    ids = tokenizer.encode(text, bos=False, limit=tokens + LONGEST)
    with path.open("w") as file:
        while (done := sum(lengths)) < tokens:
            lengths.append(round(SHORTEST * (LONGEST / SHORTEST) ** draw.random()))
            print(json.dumps({"text": tokenizer.decode(ids[done : done + lengths[-1]])}), file=file)
    return f"{len(lengths)} rows of {min(lengths)} to {max(lengths):,} tokens"


def lengths(folder: Path, given: argparse.Namespace, flags: list[object]) -> None:
    rows = folder / "rows.jsonl"
    described = write_rows(rows, given.model, given.text.read_text("utf-8"), given.windows * WINDOW)
    job = "score", given.model, rows, "-o", folder / "scores.jsonl", "--overwrite", *flags
    windows = "perplexity", given.model, given.text, "--context", WINDOW, "--windows", given.windows, *flags
    rates = [(rate(*job), rate(*windows)) for _ in range(given.rounds)]
    of_rows, of_windows = map(statistics.median, zip(*rates, strict=True))
    print(f"{described}: {of_rows:,.0f} tokens a second; full windows: {of_windows:,.0f}")
    print(f"rows against windows: {statistics.median(ours / theirs for ours, theirs in rates):.0%}")


def choices(folder: Path, given: argparse.Namespace, flags: list[object]) -> None:
    rows, size = folder / "rows.jsonl", CONTEXT + 4 * CHOICE
    ids = jitney.load_tokenizer(given.model).encode(given.text.read_text("utf-8"), bos=False, limit=QUESTIONS * size)

    def seconds(count: int) -> float:
        with rows.open("w") as file:
            for at, choice in itertools.product(range(0, len(ids), size), range(count)):
                continuation = ids[at + CONTEXT + choice * CHOICE :][:CHOICE]
                print(json.dumps({"context": ids[at : at + CONTEXT], "continuation": continuation}), file=file)
        job = "score", given.model, rows, "-o", folder / "scores.jsonl", "--overwrite", *flags
        return QUESTIONS * count * CHOICE / rate(*job)

    ratio = statistics.median(seconds(4) / seconds(1) for _ in range(given.rounds))
    print(f"on contexts of {CONTEXT} tokens, four choices of {CHOICE} take {ratio:.2f} times as long as one")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--choices", action="store_true")
    parser.add_argument("--windows", type=int, default=4, help="and as many tokens in rows")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--precision", default="exact")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine: one thread, and its CPU seconds")
    given = parser.parse_args()
    flags = ["--backend", given.backend, "--precision", given.precision, *["--threads", 1] * given.cpu_time]
    if given.cpu_time:
        time.perf_counter = time.process_time  # the commands time their compiling by this clock too
    with tempfile.TemporaryDirectory() as folder:
        (choices if given.choices else lengths)(Path(folder), given, flags)


if __name__ == "__main__":
    main()
