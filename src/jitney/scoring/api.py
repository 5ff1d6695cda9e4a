"""`jitney.score`."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from jitney import receipts
from jitney.data.readers import read_records
from jitney.data.records import Record
from jitney.model.errors import JitneyError
from jitney.model.model import Model
from jitney.scoring import identity
from jitney.scoring.blocks import Options, RowScorer
from jitney.scoring.run import checked_batch_size, session_for
from jitney.scoring.tally import Tally, hexadecimal
from jitney.session import Session


class ScoredRows(list[dict[str, Any]]):
    """The output rows, with the record of what they were computed from."""

    receipt: receipts.JsonObject


def score(
    model: Model | Session,
    rows: Iterable[Mapping[str, Any] | str] | os.PathLike[str],
    *,
    batch_size: int | None = None,
    token_logprobs: bool = False,
    top_logprobs: int = 0,
    text_column: str | None = None,
    id_column: str | None = None,
    keep_columns: Sequence[str] | str = (),
    context: int | None = None,
    long: Literal["error", "truncate", "rolling"] = "error",
    prefix_token: int | Literal["auto"] | None = "auto",
    parse_special: bool = False,
    keep_going: bool = False,
    format: str | None = None,
    encoding: str = "utf-8",
    **placement: Any,
) -> ScoredRows:
    """The output rows of `jitney score`, whose flags the keywords are named after.

    `rows` holds dicts and texts, or is the `pathlib.Path` of a file. `placement` holds keywords of `Session`, such as
    `precision` and `backend`, and goes only with a model.
    """
    options = Options(
        context, long, prefix_token, parse_special, text_column, id_column, keep_columns, token_logprobs, top_logprobs
    )
    scorer = RowScorer(session_for(model, context, placement), options, keep_going)
    return score_rows(scorer, rows, batch_size, format, encoding)


def score_rows(scorer: RowScorer, rows: Any, batch_size: int | None, format: str | None, encoding: str) -> ScoredRows:
    is_file = isinstance(rows, os.PathLike)
    records = read_records(Path(rows), encoding=encoding, format=format) if is_file else _records(rows)
    outputs, tally = ScoredRows(), Tally()
    receipts.start_hashing(scorer.model)
    for block in scorer.blocks(enumerate(records), checked_batch_size(batch_size)):
        if block.bad:
            raise JitneyError(f"{block.bad.record.place}: {block.bad.error}")
        outputs += block.outputs
        tally = sum(map(identity.input_tally, block.rows), tally)
    logprobs = [(output.get("logprob"), output.get("token_logprobs")) for output in outputs]
    outputs.receipt = {
        "format": receipts.FORMAT,
        "kind": "rows",
        "model": receipts.model_record(scorer.session),
        "input": {"source": {"format": format, "encoding": encoding, "date": scorer.date}},
        "settings": asdict(scorer.options),
        "environment": receipts.batched_environment(scorer.session, batch_size),
        "scored": {"ids": hexadecimal(tally.ids), "rows": tally.rows, "tokens": tally.tokens},
        "numbers": {"logprobs": hashlib.sha256(repr(logprobs).encode()).hexdigest()},
    }
    return outputs


def _records(rows: Any) -> Iterator[Record]:
    # Each of these can be iterated, but gives characters or the names of columns.
    if isinstance(rows, str | bytes | Mapping) or hasattr(rows, "columns") or not isinstance(rows, Iterable):
        raise JitneyError(f"rows is a {type(rows).__name__}; give a list of dicts or texts, or a pathlib.Path")
    for index, row in enumerate(rows):
        if isinstance(row, str | Mapping):
            yield Record(index, {"text": row} if isinstance(row, str) else row, unit="row")
        else:
            yield Record(index, {}, f"a row is a dict or a text, not {type(row).__name__}", "row")
