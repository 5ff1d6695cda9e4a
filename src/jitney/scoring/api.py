"""`jitney.score`, and scoring again from a receipt."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from jitney import receipts
from jitney.data import inputs
from jitney.data.readers import read_files
from jitney.data.records import Record
from jitney.data.storage import File, Place
from jitney.jobs import identity
from jitney.jobs.driver import JobDriver, JobStatus
from jitney.jobs.run import rerun_job
from jitney.jobs.source import JobInput
from jitney.jobs.tally import Tally, hexadecimal
from jitney.jobs.task import run_here
from jitney.model.model import Model
from jitney.scoring.blocks import RowScorer
from jitney.scoring.options import Options
from jitney.scoring.run import OnProgress, session_for
from jitney.scoring.task import ScoringTask
from jitney.session import Session


class ScoredRows(list[dict[str, Any]]):
    """The output rows, with the record of what they were computed from."""

    receipt: receipts.JsonObject


def score(
    model: Model | Session,
    rows: Iterable[Mapping[str, Any] | str] | os.PathLike[str] | Sequence[os.PathLike[str]],
    *,
    batch_size: int | None = None,
    token_logprobs: bool = False,
    top_logprobs: int = 0,
    word_logprobs: bool = False,
    text_column: str | None = None,
    id_column: str | None = None,
    keep_columns: Sequence[str] | str = (),
    context: int | None = None,
    long: Literal["error", "truncate", "rolling"] = "error",
    prefix_token: int | Literal["auto"] | None = "auto",
    parse_special: bool = False,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    keep_going: bool = False,
    format: str | None = None,
    encoding: str = "utf-8",
    **placement: Any,
) -> ScoredRows:
    """The output rows of `jitney score`, whose flags the keywords are named after.

    `rows` holds dicts and texts. Or it says where they are: a `pathlib.Path` of a file, a folder or a pattern, a list
    of such paths, or a URL. `placement` holds keywords of `Session`, such as `precision` and `backend`, and goes only
    with a model.
    """
    copying, extras = (text_column, id_column, keep_columns), (token_logprobs, top_logprobs, word_logprobs)
    options = Options(context, long, prefix_token, parse_special, *copying, *extras, chat_template_kwargs)
    scorer = RowScorer(session_for(model, context, placement), options, keep_going, batch_size)
    return _scored(scorer, rows, format, encoding)


def rescore_rows(session: Session, receipt: receipts.JsonObject, rows: Any) -> ScoredRows:
    """What `score` gives for the rows under the settings of a receipt that it made."""
    reading = receipt.get("input", {}).get("source", {})  # the first receipts of format 1 have none
    scorer = RowScorer(session, Options.restored(receipt["settings"]), keep_going=True, earlier=receipt)
    return _scored(scorer, rows, reading.get("format"), reading.get("encoding", "utf-8"))


def rerun(
    session: Session, receipt: receipts.JsonObject, places: Sequence[Place], progress: OnProgress | None = None
) -> receipts.JsonObject:
    """The summary of a receipt's job, done again on the input at `places`. Its output is thrown away."""

    def tell(status: JobStatus) -> None:
        if progress:
            progress(status.rows, max(status.rows, receipt["scored"]["rows"]))

    reading, shard = receipt["input"]["source"], receipt["shard"]
    files = tuple(inputs.find(places, reading["format"]))
    source = JobInput(files, reading["format"], reading["encoding"], (shard["index"], shard["count"]))
    task = ScoringTask(lambda: session, Options.restored(receipt["settings"]), keep_going=True)
    with JobDriver(task, run_here, tell) as driver:
        return rerun_job(driver, source, receipt)


def _scored(scorer: RowScorer, rows: Any, format: str | None, encoding: str) -> ScoredRows:
    places = places_of(rows)
    records = read_files(inputs.find(places, format), encoding, format, scorer.format_1) if places else _records(rows)
    outputs, tally = ScoredRows(), Tally()
    receipts.start_hashing(scorer.model)
    for block in scorer.scored(enumerate(records)):
        if block.bad:
            raise block.bad
        outputs += block.outputs
        tally += block.tally
    logprobs = [(output.get("logprob"), output.get("token_logprobs")) for output in outputs]
    worker = identity.of_worker("rows", scorer.session, scorer.batch_size, scorer.day, scorer.format_1)
    total = {} if scorer.format_1 else {"logprob": tally.total}
    outputs.receipt = {
        **{key: worker[key] for key in ("format", "kind", "model")},
        "input": {"source": {"format": format, "encoding": encoding, "date": worker["date"]}},
        "settings": scorer.options.stored(),
        "environment": worker["environment"],
        "scored": {"ids": hexadecimal(tally.ids), "rows": tally.rows, "tokens": tally.tokens},
        "numbers": {"logprobs": hashlib.sha256(repr(logprobs).encode()).hexdigest()} | total,
    }
    return outputs


def places_of(rows: Any) -> Sequence[Place]:
    """The files that `rows` names: none, if it holds the rows themselves."""
    if isinstance(rows, os.PathLike) or (isinstance(rows, str) and "://" in rows and " " not in rows):
        return [rows]
    return rows if isinstance(rows, list | tuple) and all(isinstance(row, os.PathLike | File) for row in rows) else ()


def _records(rows: Any) -> Iterator[Record]:
    inputs.check_rows(rows)
    for index, row in enumerate(rows):
        if isinstance(row, str | Mapping):
            yield Record(index, {"text": row} if isinstance(row, str) else row, unit="row")
        else:
            yield Record(index, {}, f"a row is a dict or a text, not {type(row).__name__}", "row")
