"""`jitney.reproduce`: runs a result again from its receipt."""

import logging
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from jitney.data.storage import File, locate
from jitney.engine.device.mesh import sends_weights
from jitney.engine.settings import real
from jitney.evaluation import compare, perplexity, rerun_eval
from jitney.evaluation.corpus import Corpus, Reading, Source
from jitney.evaluation.plan import WindowPlan
from jitney.evaluation.protocols import Protocol
from jitney.evaluation.saved import field, open_result
from jitney.evaluation.trial import Trial
from jitney.evaluation.verdict import Reproduction, judge
from jitney.model.errors import JitneyError
from jitney.model.files.hub_cache import Origin
from jitney.model.loading import load
from jitney.model.model import Model
from jitney.model.ops.base import Precision
from jitney.receipts import JsonObject
from jitney.scoring import api
from jitney.scoring.run import OnProgress, session_for
from jitney.session import Session

Given = str | os.PathLike[str] | Model | Session

_ROWS_FIELDS: dict[str, Any] = {"settings": dict, "environment.batch_size": int | None}
_READING_FIELDS: dict[str, Any] = {"input.source.format": str | None, "input.source.encoding": str}
_JOB_FIELDS = _ROWS_FIELDS | _READING_FIELDS | {"shard.index": int, "shard.count": int, "scored.rows": int}


def reproduce(
    result: Any,
    *,
    model: Given | Sequence[Given] | None = None,
    text: Source | None = None,
    tokenizer: str | Path | None = None,
    adapter: str | Path | None = None,
    tolerance: float | None = None,
    include_path: str | Path | None = None,
    confirm_run_unsafe_code: bool = False,
    precision: Precision | None = None,
    backend: str | None = None,
    device: Any = None,
    mesh: str | None = None,
    threads: int | None = None,
    progress: OnProgress | None = None,
) -> Reproduction:
    """Runs a result again, given itself, its JSON, that JSON's path or its receipt, and says what differs.

    The keywords take the place of what the receipt records. A comparison takes a list of all of its models.
    `tolerance` is the largest relative difference in a figure that `within_tolerance` allows.
    """
    saved, tolerance = open_result(result), None if tolerance is None else real("the tolerance", tolerance, 0, 1)
    receipt = saved.receipt
    if text is not None and saved.kind == "eval":
        raise JitneyError("an eval takes its texts from its tasks, so it takes --include-path, and no --text")
    if include_path is not None and saved.kind != "eval":
        raise JitneyError(f"--include-path is for the tasks of an eval, and {saved.name} is from {saved.kind}")
    records = field(receipt, "models", list) if receipt["kind"] == "compare" else [receipt]
    given: list[Any] = list(model) if isinstance(model, list | tuple) else [model] * (model is not None)
    if not records or len(given) not in (0, len(records)):
        raise JitneyError(f"the result has {len(records)} models, but {len(given)} were given: give all, in order")
    placement = {"precision": precision, "backend": backend, "device": device, "mesh": mesh, "threads": threads}
    # Where only some of a comparison's models had an adapter, `adapter` is theirs.
    adapted = ["adapter" in field(record, "model", dict) for record in records]
    adapters = [adapter if had or not any(adapted) else None for had in adapted]
    each = zip(records, given or [None] * len(records), adapters, strict=True)
    # Lazily, so that a missing text is refused before a model is loaded.
    sessions = (_session(record, own, tokenizer, lora, placement) for record, own, lora in each)
    if saved.kind == "eval":
        again = rerun_eval.rerun(saved, next(sessions), include_path, confirm_run_unsafe_code)
    else:
        again = {"score": _scored, "rows": _rows_scored}.get(saved.kind, _measured)(receipt, sessions, text, progress)
    return judge(saved, again, tolerance)


def _measured(receipt: JsonObject, opening: Iterable[Session], text: Source | None, progress: OnProgress | None) -> Any:
    reading = Reading(*(field(receipt, f"text.source.{each.name}", each.type) for each in fields(Reading)))
    text = _recorded_files(receipt, "text") if text is None else text
    name, format_1 = field(receipt, "protocol.name", str), receipt["format"] == 1
    settings = {key: field(receipt, f"protocol.{key}", int | None) for key in ("context", "stride", "windows")}
    if not format_1:
        settings |= {key: field(receipt, f"protocol.{key}", int | None) for key in ("prefix_token", "bos_every_window")}
    corpus, sessions = Corpus(text, name, reading, format_1=format_1), list(opening)
    plan = WindowPlan(corpus, Protocol(name, **settings), sessions)
    runs = [Trial(session, plan) for session in sessions]
    if receipt["kind"] == "compare":
        return compare.measure(runs, plan, progress)
    return perplexity.measure(runs[0], plan, field(receipt, "environment.batch_size", int | None), progress)


def _scored(receipt: JsonObject, opening: Iterable[Session], text: Any, progress: OnProgress | None) -> JsonObject:
    for name, kind in _JOB_FIELDS.items():
        field(receipt, name, kind)
    places = api.places_of(_recorded_files(receipt, "input") if text is None else text)
    if not places:
        raise JitneyError("the input of a scoring job is a file: give it as a pathlib.Path")
    return api.rerun(next(iter(opening)), receipt, places, progress)


def _rows_scored(receipt: JsonObject, opening: Iterable[Session], text: Any, progress: OnProgress | None) -> JsonObject:
    if text is None:
        raise JitneyError("a receipt of jitney.score holds no rows: give them, or the path of their file, as the text")
    for name, kind in (_ROWS_FIELDS | (_READING_FIELDS if "input" in receipt else {})).items():
        field(receipt, name, kind)
    return {"receipt": api.rescore_rows(next(iter(opening)), receipt, text).receipt}


def _recorded_files(receipt: JsonObject, key: str) -> list[File]:
    paths = field(receipt, f"{key}.source.path", str | list | None)
    return [_still_there(path, "text") for path in (paths if isinstance(paths, list) else [paths])]


def _recorded_model(record: JsonObject) -> str:
    """On another machine, a model from the hub is in that machine's cache, under the same commit."""
    path = field(record, "model.path", str)
    if "revision" in record["model"] and not os.path.exists(path):
        return Origin(*(field(record, f"model.revision.{each.name}", each.type) for each in fields(Origin))).pinned()
    return _still_there(path, "model").url


def _still_there(path: Any, what: str) -> File:
    """A pattern or a URL is looked for when it is read."""
    if not isinstance(path, str) or not (os.path.exists(path) or re.search(r"[*?[]|://", path)):
        cause = "did not come from a file" if path is None else f"is no longer at {path}"
        raise JitneyError(f"the {what} {cause}: say where it is with --{what}")
    return locate(path)


def _session(
    record: JsonObject,
    model: Given | None,
    tokenizer: str | Path | None,
    adapter: str | Path | None,
    asked: dict[str, Any],
) -> Session:
    if isinstance(model, Model | Session) and adapter is not None:
        raise JitneyError("adapter goes with a model's name: this one is loaded, so give it to jitney.load")
    if isinstance(model, Session):
        return session_for(model, None, asked)
    asked = {name: value for name, value in asked.items() if value is not None}
    recorded = {name: field(record, f"environment.{name}", str) for name in ("precision", "backend", "device")}
    device, _, mesh = recorded["device"].partition(" mesh ")
    recorded |= {"device": device.partition(":")[0], "mesh": mesh or None}
    if asked.get("device", recorded["device"]) != recorded["device"]:
        recorded |= {"backend": "auto", "mesh": None}
    placement = recorded | asked
    if not isinstance(model, Model):
        name = _recorded_model(record) if model is None else os.fspath(model)
        dense = field(record, "model.weights_in_memory", str | None)
        if adapter is None and "adapter" in record["model"]:
            source = field(record, "model.adapter.source", dict | None) or {}
            adapter = _still_there(source.get("path"), "adapter").url
        lazy = not dense and sends_weights(placement["device"], placement["mesh"])
        model = load(name, dtype="float32" if dense else None, tokenizer=tokenizer, adapter=adapter, lazy=lazy)
        for notice in model.notices:
            logging.getLogger("jitney").warning("%s", notice)
    context = field(record, "environment.context", int)
    try:
        return session_for(model, context, placement)
    except JitneyError as error:
        raise JitneyError(f"{error}. To run the result elsewhere, pass --device or --backend") from error
