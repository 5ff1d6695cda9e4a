"""What a job is, when a command may continue one, and its receipt."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import asdict
from datetime import date

from jitney import receipts
from jitney.jobs.journal import Header, JobCheckpoint
from jitney.jobs.source import JobInput
from jitney.jobs.tally import Tally, hexadecimal
from jitney.model.errors import JitneyError
from jitney.receipts import Difference, JsonObject
from jitney.session import Session

ARITHMETIC = ("precision", "backend", "long_rope")  # of the environment; the rest of it may change, and is recorded
# After a bad row these may change, provided that the rows which are done come out as they did.
MENDABLE = ("shard.rows", "shard.records", "settings.context", "settings.long")

_log = logging.getLogger("jitney")


def of_worker(kind: str, session: Session, batch_size: int | None, day: date | None, format_1: bool = False) -> Header:
    """What every kind of worker says of itself. It waits for the hashes of the model's files."""
    return {
        "format": 1 if format_1 else receipts.FORMAT,
        "kind": kind,
        "model": receipts.model_record(session, format_1=format_1),
        "date": day and day.isoformat(),
        "environment": receipts.batched_environment(session, batch_size),
    }


def header_of(identity: Header, source: JobInput | None = None) -> Header:
    """What a worker says of itself, joined with the input if there is one."""
    shard = asdict(source.shard) if source and source.shard else {}
    return {
        **{key: identity[key] for key in ("format", "kind", "model", "settings", "table")},
        "input": {"source": (source.reading() if source else {}) | {"date": identity["date"]}},
        "shard": shard,
        "environments": [{"from_row": shard.get("start", 0), "environment": identity["environment"]}],
    }


def changes(old: Header, new: Header) -> list[Difference]:
    """The differences that would make rows of two jobs unlike."""

    def decisive(header: Header) -> JsonObject:
        arithmetic = {key: latest_environment(header).get(key) for key in ARITHMETIC}
        return {key: header[key] for key in ("model", "shard", "settings")} | arithmetic

    if old["kind"] != new["kind"]:
        return [Difference("the command", old["kind"], new["kind"])]
    return receipts.differences(decisive(old), decisive(new))


def is_format_1(earlier: Header | None) -> bool:
    """Such a job is carried on, and reproduced, under the rules that it began with."""
    return bool(earlier and earlier["format"] == 1)


def date_of(header: Header) -> str | None:
    """The first jobs of format 1 have none."""
    return header.get("input", {}).get("source", {}).get("date")


def latest_environment(header: Header) -> JsonObject:
    """Of a header or a receipt."""
    return header["environments"][-1]["environment"] if header.get("environments") else header["environment"]


def kept_batch_size(asked: int | None, earlier: Header | None, shape_invariant: bool) -> int | None:
    """Where the batch size can change a bit, a job keeps its own."""
    if earlier is None or shape_invariant:
        return asked
    if asked not in (None, kept := latest_environment(earlier).get("batch_size")):
        _log.warning("the job keeps its batch size, %s, so that its numbers stay the same", kept or "automatic")
    return kept


def check_continues(name: object, old: Header, new: Header, done: Tally, stopped: bool, keep_going: bool) -> None:
    """Refuses to carry `old` on as `new`. `stopped` says that it ended at a bad row, and that those before it stand."""
    found, before, now = changes(old, new), old["settings"], new["settings"]
    # No row that is done was too long, so each would come out the same in a larger context or under another `long`.
    has_room = before == now or (before.get("long") == "error" and now.get("context", 0) >= before["context"])
    if found and not (stopped and has_room and all(change.name in MENDABLE for change in found)):
        causes = dict.fromkeys(map(_cause, found))
        raise JitneyError(f"{name} belongs to another job: {'; '.join(causes)}. --overwrite starts over")
    if done.errors and not keep_going:
        raise JitneyError(f"{name} has error rows: pass --keep-going again, or --overwrite to start over")


def continued(old: Header, new: Header, done: int) -> Header:
    """The header with which `new` carries on after the `done` rows of `old`."""
    if done == new["shard"]["rows"]:
        return new | {"environments": old["environments"]}
    return moved(new | {"environments": old["environments"]}, latest_environment(new), new["shard"]["start"] + done)


def moved(header: Header, environment: JsonObject, row: int) -> Header:
    """Records that the rows from `row` on are computed in `environment`."""
    for change in receipts.differences(latest_environment(header), environment, ignore=("context",)):
        _log.warning("from row %d on, the last digits may differ, and the receipt says so: %s", row, change)
    earlier = [entry for entry in header["environments"] if entry["from_row"] < row]
    return header | {"environments": without_repeats([*earlier, {"from_row": row, "environment": environment}])}


def without_repeats(environments: Sequence[JsonObject]) -> list[JsonObject]:
    return [next(same) for _, same in itertools.groupby(environments, lambda entry: entry["environment"])]


def summary(header: Header, end: JobCheckpoint) -> JsonObject:
    tally, (*earlier, latest) = end.tally, header["environments"]
    logprob = tally.total
    receipt = {
        **{key: header[key] for key in ("format", "kind", "model", "input", "shard", "settings")},
        "environment": latest["environment"],
        "environments": header["environments"] if earlier else None,
        "scored": {"ids": hexadecimal(tally.ids), "rows": tally.rows, "tokens": tally.tokens},
        "numbers": {"output": end.sha256} | ({} if is_format_1(header) else {"logprob": logprob}),
    }
    counts = {name: getattr(tally, name) for name in ("rows", "errors", "truncated", "tokens")}
    return counts | {"logprob": logprob, "receipt": receipt}


def _cause(change: Difference) -> str:
    return (
        "the input's rows have changed"
        if change.name in ("shard.start", "shard.rows", "shard.records")
        else str(change)
    )
