"""Runs a scoring job. In a mesh of several processes all run it in step, and the first writes."""

import json
import tempfile
from contextlib import ExitStack
from dataclasses import asdict, dataclass, fields
from fractions import Fraction
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jitney import receipts
from jitney.data.records import spelled
from jitney.model.errors import JitneyError
from jitney.receipts import JsonObject
from jitney.scoring import identity
from jitney.scoring.blocks import Options, RowScorer, ScoredBlock
from jitney.scoring.journal import Header
from jitney.scoring.output import Output, locked
from jitney.scoring.run import OnProgress, checked_batch_size
from jitney.scoring.source import ShardReader, survey
from jitney.scoring.tally import Tally, hexadecimal
from jitney.session import Session


@dataclass(frozen=True)
class _Start:
    """What every process needs to know."""

    done: int
    batch_size: int | None
    date: str | None


def run_job(
    scorer: RowScorer,
    source: ShardReader,
    path: Path,
    *,
    batch_size: int | None = None,
    overwrite: bool = False,
    progress: OnProgress | None = None,
) -> JsonObject | None:
    """Scores the rows that `path` lacks, and returns the job's summary. A process that does not write returns None."""
    session, batch_size = scorer.session, checked_batch_size(batch_size)
    if scorer.scorer.engine.placement.processes > 1 and jax.process_index():
        _follow(scorer, source)
        return None
    receipts.start_hashing(session.model)
    with ExitStack() as stack:
        start = None
        try:
            output = stack.enter_context(locked(path, [source.path, *session.model.files]))
            header = _begin(output, scorer, source, batch_size, overwrite)
            environment = identity.latest_environment(header)
            kept = batch_size if environment["backend"] == "native" else environment["batch_size"]
            start = _Start(output.checkpoint.tally.rows, kept, scorer.date)
        finally:
            _announced(scorer, start)
        for block in scorer.blocks(source.records(start.done), start.batch_size, start.done):
            tally = output.checkpoint.tally + _tally(block)
            output.append(b"".join(map(_line, block.outputs)), tally, stopped=block.bad is not None)
            _stop_if_bad(source, block)
            if progress:
                progress(output.checkpoint.tally.rows, source.shard.rows)
    if hexadecimal(output.checkpoint.tally.records) != source.shard.records:
        raise JitneyError(f"{source.path} changed while it was being scored; --overwrite starts over")
    run = {"resumed": start.done, "timings": asdict(scorer.timings()), "route": session.route}
    return {"output": str(path)} | run | identity.summary(header, output.checkpoint)


def rerun(session: Session, receipt: JsonObject, path: Path, progress: OnProgress | None = None) -> JsonObject:
    """The summary of a receipt's job, done again on the input at `path`. Its output is thrown away."""
    given, shard = receipt["input"]["source"], receipt["shard"]
    source = survey(path, given["format"], given["encoding"], f"{shard['index']}/{shard['count']}")
    options = Options(**{field.name: receipt["settings"][field.name] for field in fields(Options)})
    with tempfile.TemporaryDirectory(prefix="jitney-") as folder:
        scorer, batch_size = RowScorer(session, options, keep_going=True), receipt["environment"]["batch_size"]
        scorer.set_date(identity.date_of(receipt))
        summary = run_job(scorer, source, Path(folder, "scores.jsonl"), batch_size=batch_size, progress=progress)
    assert summary
    return summary | {"output": None}


def _begin(output: Output, scorer: RowScorer, source: ShardReader, batch_size: int | None, overwrite: bool) -> Header:
    old = None if overwrite else output.recover(whole_blocks=scorer.session.route.backend != "native")
    if old:
        scorer.set_date(identity.date_of(old))
    header = identity.describe(scorer, source, batch_size)
    if old:
        header = identity.continued(output, old, header, scorer, source)
    output.begin(header)
    return header


def _follow(scorer: RowScorer, source: ShardReader) -> None:
    start = _announced(scorer, None)
    if start is None:
        raise JitneyError("the first process refused the job, and says why")
    scorer.set_date(start.date)
    for block in scorer.blocks(source.records(start.done), start.batch_size, start.done):
        _stop_if_bad(source, block)


def _announced(scorer: RowScorer, start: _Start | None) -> _Start | None:
    """The first process's `start`, which is None if it has refused the job."""
    if scorer.scorer.engine.placement.processes == 1:
        return start
    known = [start.done, start.batch_size or 0, int((start.date or "0").replace("-", ""))] if start else [-1, 0, 0]
    done, batch_size, date = multihost_utils.broadcast_one_to_all(np.array(known, np.int32)).tolist()
    return None if done < 0 else _Start(done, batch_size or None, str(date) if date else None)


def _stop_if_bad(source: ShardReader, block: ScoredBlock) -> None:
    if block.bad:
        raise JitneyError(
            f"{source.path}, {block.bad.record.place}: {block.bad.error}. The rows before it are kept: "
            "mend it and run the command again, or add --keep-going to write error rows"
        )


def _tally(block: ScoredBlock) -> Tally:
    logprob = sum((Fraction(output.get("logprob", 0)) for output in block.outputs), Fraction(0))
    return sum(map(identity.input_tally, block.rows), Tally(logprob=logprob))


def _line(output: dict[str, Any]) -> bytes:
    """Strict JSON in ASCII, so that no reader ends the line early and no terminal acts on it."""
    try:
        text = json.dumps(output, allow_nan=False, default=spelled)
    except ValueError:
        text = json.dumps(json.loads(json.dumps(output, default=spelled), parse_constant=lambda _: None))
    return f"{text}\n".encode()
