"""Rows and files for the tests of batch scoring."""

import itertools
import json
import random
from functools import cache

import pytest
import zstandard

import jitney
from jitney.jobs.output import Output
from support import cli
from support.data import TINY

MODEL = TINY / "llama" / "model.gguf"
WORDS = ["the", "river", "rose", "in", "night", "and", "a", "café", "stood", "by", "it", "1912", "Then,", "rain."]


@cache
def model(name="llama"):
    return jitney.load(TINY / name / "model.gguf")


def mixed_rows(count, seed=0):
    """Texts, ids, and questions whose three choices share a context of more than a page."""
    draw, rows = random.Random(seed), []

    def words(least, most):
        return " ".join(draw.choices(WORDS, k=draw.randint(least, most)))

    while len(rows) < count:
        context = words(10, 12)
        rows += [{"text": words(1, 8)}, {"tokens": draw.choices(range(384), k=draw.randint(2, 40))}]
        rows += [{"context": context, "continuation": f" {words(1, 3)}"} for _ in range(3)]
    return rows[:count]


def write_rows(path, rows):
    """A string is written as it is."""
    path.write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def score(source, out, *flags, model=MODEL):
    """Four rows at a time, unless `flags` say otherwise, so that tests share their programs."""
    return cli.jitney("score", model, source, "-o", out, "--json", "--batch-size", 4, *flags)


def interrupt(source, out, *flags, blocks=3):
    """Ctrl-C after some blocks: three of them hold 16 rows."""
    calls, append = itertools.count(), Output.append

    def until_interrupted(*arguments, **options):
        if next(calls) == blocks:
            raise KeyboardInterrupt
        append(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Output, "append", until_interrupted)
        assert score(source, out, *flags).status == 130


def lasting(summary):
    """What does not depend on how the job was run, or where its files are."""
    ignored = ("path", "output", "resumed", "timings", "shards", "route")
    return {
        key: lasting(value) if isinstance(value, dict) else value
        for key, value in summary.items()
        if key not in ignored
    }


def write_shards(folder, count, rows=5):
    """Compressed shards of texts, a part of them in a folder of their own."""
    (folder / "more").mkdir(parents=True)
    for index in range(count):
        texts = [row for row in mixed_rows(5 * rows, seed=index) if "text" in row]
        lines = "".join(json.dumps({"id": f"{index}-{at}"} | row) + "\n" for at, row in enumerate(texts))
        (folder / ("more" if index % 3 == 2 else "") / f"{index:03}.jsonl.zst").write_bytes(
            zstandard.compress(lines.encode())
        )
    return folder


def tree(folder):
    """Every file's bytes by its name, a job's own records included."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def outputs(folder):
    return {name: data for name, data in tree(folder).items() if not name.startswith(".")}
