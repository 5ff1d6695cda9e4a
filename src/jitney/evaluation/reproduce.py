"""`jitney.reproduce`: runs a result again from its receipt."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any

from jitney import receipts
from jitney.evaluation import compare, perplexity
from jitney.evaluation.corpus import Reading, Source, read_corpus
from jitney.evaluation.trial import Trial, protocol_for
from jitney.model.errors import JitneyError
from jitney.model.loading import load
from jitney.model.model import Model
from jitney.model.ops.base import Precision
from jitney.receipts import Difference, JsonObject
from jitney.scoring import api, identity, job
from jitney.scoring.blocks import Options, RowScorer
from jitney.scoring.run import OnProgress, session_for
from jitney.session import Session

Given = str | os.PathLike[str] | Model | Session

KINDS = ("perplexity", "compare", "score", "rows")
MOST_BYTES = 2**24  # of a result
# Where things were and how they were read may change, as long as what was read does not.
_INCIDENTAL = ("path", "source")
_NOT_FIGURES = ("receipt", "timings", "route", "name", "output", "resumed")
_JOB_FIELDS = {
    "input.source.format": str,
    "input.source.encoding": str,
    "shard.index": int,
    "shard.count": int,
    "environment.batch_size": int | None,
    **{f"settings.{field.name}": object for field in fields(Options)},
}


@dataclass(frozen=True)
class Reproduction:
    identical: bool  # nothing differs: not the numbers, nor what they came from, nor where they were computed
    same_numbers: bool  # bit for bit, whatever else differs
    differences: list[Difference]
    result: Any  # the new one, with its own receipt


def reproduce(
    result: Any,
    *,
    model: Given | Sequence[Given] | None = None,
    text: Source | None = None,
    tokenizer: str | Path | None = None,
    precision: Precision | None = None,
    backend: str | None = None,
    device: Any = None,
    threads: int | None = None,
    progress: OnProgress | None = None,
) -> Reproduction:
    """`result` comes from `perplexity`, `compare` or `score`: itself, its JSON, that JSON's path, or a receipt.

    The keywords take the place of what the receipt records. A comparison takes a list of all of its models.
    """
    stated, receipt = _opened(result)
    records = _field(receipt, "models", list) if receipt["kind"] == "compare" else [receipt]
    given: list[Any] = list(model) if isinstance(model, list | tuple) else [model] * (model is not None)
    if not records or len(given) not in (0, len(records)):
        raise JitneyError(f"the result has {len(records)} models, but {len(given)} were given: give all, in order")
    placement = {"precision": precision, "backend": backend, "device": device, "threads": threads}
    pairs = zip(records, given or [None] * len(records), strict=True)
    # Lazily, so that a missing text is refused before a model is loaded.
    sessions = (_session(record, own, tokenizer, placement) for record, own in pairs)
    again = {"score": _scored, "rows": _rows_scored}.get(receipt["kind"], _measured)(receipt, sessions, text, progress)

    fresh = _as_json(again)
    found = receipts.differences(receipt, fresh["receipt"], _INCIDENTAL)
    same_numbers = not any("numbers" in difference.name.split(".") for difference in found)
    if not found and stated is not receipt:
        # The figures follow from the receipt, so one that differs was edited.
        edited = receipts.differences(stated, fresh, _NOT_FIGURES)
        found = [difference for difference in edited if None not in (difference.recorded, difference.found)]
    return Reproduction(not found, same_numbers, found, again)


def _measured(receipt: JsonObject, opening: Iterable[Session], text: Source | None, progress: OnProgress | None) -> Any:
    reading = Reading(*(_field(receipt, f"text.source.{field.name}", field.type) for field in fields(Reading)))
    source = _still_there(_field(receipt, "text.source.path", str | None), "text") if text is None else text
    corpus, sessions = read_corpus(source, _field(receipt, "protocol.name", str), reading), list(opening)
    settings = (_field(receipt, f"protocol.{name}", int | None) for name in ("context", "stride", "windows"))
    protocol = protocol_for(sessions, corpus.protocol, *settings)
    runs = [Trial(session, protocol) for session in sessions]
    if receipt["kind"] == "compare":
        return compare.measure(runs, corpus, protocol, progress)
    batch_size = _field(receipt, "environment.batch_size", int | None)
    return perplexity.measure(runs[0], corpus, protocol, batch_size, progress)


def _scored(
    receipt: JsonObject, opening: Iterable[Session], text: Source | None, progress: OnProgress | None
) -> JsonObject:
    for name, kind in _JOB_FIELDS.items():
        _field(receipt, name, kind)
    if not isinstance(text, os.PathLike | None):
        raise JitneyError("the input of a scoring job is a file: give it as a pathlib.Path")
    path = _still_there(_field(receipt, "input.source.path", str), "text") if text is None else Path(text)
    return job.rerun(next(iter(opening)), receipt, path, progress)


def _rows_scored(receipt: JsonObject, opening: Iterable[Session], text: Any, progress: OnProgress | None) -> JsonObject:
    if text is None:
        raise JitneyError("a receipt of jitney.score holds no rows: give them, or the path of their file, as the text")
    settings = {field.name: _field(receipt, f"settings.{field.name}", object) for field in fields(Options)}
    batch_size = _field(receipt, "environment.batch_size", int | None)
    scorer, kind, encoding = RowScorer(next(iter(opening)), Options(**settings), keep_going=True), None, "utf-8"
    if "input" in receipt:  # the first receipts of format 1 have none
        kind = _field(receipt, "input.source.format", str | None)
        encoding = _field(receipt, "input.source.encoding", str)
        scorer.set_date(identity.date_of(receipt))
    return {"receipt": api.score_rows(scorer, text, batch_size, kind, encoding).receipt}


def _opened(result: Any) -> tuple[JsonObject, JsonObject]:
    """The result as JSON, and its receipt."""
    name = "the result"
    if isinstance(result, str | os.PathLike):
        name, result = os.fspath(result), _read(Path(result))
    elif isinstance(result, api.ScoredRows):
        result = _as_json(result.receipt)
    elif is_dataclass(result) or isinstance(result, dict):
        result = _as_json(result)
    receipt = result.get("receipt", result) if isinstance(result, Mapping) else None
    receipts.check_format(receipt, name)
    assert isinstance(receipt, dict)
    if _field(receipt, "kind", str) not in KINDS:
        raise JitneyError(f"{name} is from {receipt['kind']!r}; only results of {', '.join(KINDS)} can be run again")
    return result, receipt


def _read(path: Path) -> Any:
    with path.open("rb") as file:
        data = file.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise JitneyError(f"{path} is larger than any result: the limit is {MOST_BYTES:,} bytes")
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise JitneyError(f"{path} is not JSON ({error}); save a result with --json > RESULT.json") from error


def _as_json(result: Any) -> JsonObject:
    return json.loads(json.dumps(result, default=asdict))


def _field(record: Any, name: str, kind: Any) -> Any:
    for key in name.split("."):
        if not isinstance(record, Mapping) or key not in record:
            raise JitneyError(f"the receipt is damaged: it has no {name}")
        record = record[key]
    if not isinstance(record, kind):
        raise JitneyError(f"the receipt is damaged: its {name} is {record!r}")
    return record


def _still_there(path: str | None, what: str) -> Path:
    if path is None or not os.path.exists(path):
        cause = "did not come from a file" if path is None else f"is no longer at {path}"
        raise JitneyError(f"the {what} {cause}: say where it is with --{what}")
    return Path(path)


def _session(record: JsonObject, model: Given | None, tokenizer: str | Path | None, asked: dict[str, Any]) -> Session:
    if isinstance(model, Session):
        return session_for(model, None, asked)
    asked = {name: value for name, value in asked.items() if value is not None}
    if not isinstance(model, Model):
        name = _still_there(_field(record, "model.path", str), "model") if model is None else os.fspath(model)
        dense = _field(record, "model.weights_in_memory", str | None)
        model = load(name, dtype="float32" if dense else None, tokenizer=tokenizer)
    recorded = {name: _field(record, f"environment.{name}", str) for name in ("precision", "backend", "device")}
    device, _, mesh = recorded["device"].partition(" mesh ")
    recorded |= {"device": device.partition(":")[0], "mesh": mesh or None}
    if asked.get("device", recorded["device"]) != recorded["device"]:
        recorded |= {"backend": "auto", "mesh": None}
    context = _field(record, "environment.context", int)
    try:
        return session_for(model, context, recorded | asked)
    except JitneyError as error:
        raise JitneyError(f"{error}. To run the result elsewhere, pass --device or --backend") from error
