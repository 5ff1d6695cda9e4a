"""What a job is, when a command may continue one, and its receipt."""

import itertools
import logging
from dataclasses import asdict

from jitney import receipts
from jitney.model.errors import JitneyError
from jitney.receipts import Difference, JsonObject
from jitney.scoring.blocks import PreparedRow, RowScorer
from jitney.scoring.journal import Checkpoint, Header
from jitney.scoring.output import Output
from jitney.scoring.source import ShardReader
from jitney.scoring.tally import Tally, digest_term, hexadecimal, record_term

ARITHMETIC = ("precision", "backend", "long_rope")  # of the environment; the rest of it may change, and is recorded
# After a bad row these may change, provided that the rows which are done come out as they did.
MENDABLE = ("shard.rows", "shard.records", "settings.context", "settings.long")

_log = logging.getLogger("jitney")


def describe(scorer: RowScorer, source: ShardReader, batch_size: int | None) -> Header:
    reading = {"path": str(source.path.absolute()), "format": source.format, "encoding": source.encoding}
    environment = receipts.batched_environment(scorer.session, batch_size)
    return {
        "input": {"sha256": receipts.file_digest(source.path), "source": reading | {"date": scorer.date}},
        "model": receipts.model_record(scorer.session),
        "shard": asdict(source.shard),
        "settings": asdict(scorer.options),
        "environments": [{"from_row": source.shard.start, "environment": environment}],
    }


def changes(old: Header, new: Header) -> list[Difference]:
    """The differences that would make rows of two jobs unlike."""

    def decisive(header: Header) -> JsonObject:
        arithmetic = {key: latest_environment(header).get(key) for key in ARITHMETIC}
        return {key: header[key] for key in ("model", "shard", "settings")} | arithmetic

    return receipts.differences(decisive(old), decisive(new))


def date_of(header: Header) -> str | None:
    """The first jobs of format 1 have none."""
    return header["input"].get("source", {}).get("date")


def latest_environment(header: Header) -> JsonObject:
    return header["environments"][-1]["environment"]


def continued(output: Output, old: Header, new: Header, scorer: RowScorer, source: ShardReader) -> Header:
    """The header with which `new` carries `old` on, or a refusal."""
    done, found = output.checkpoint.tally, changes(old, new)
    mendable = output.journal.last().stopped and all(change.name in MENDABLE for change in found)
    if found and not (mendable and _comes_out_the_same(scorer, source, done)):
        causes = [_cause(change, mendable) for change in found]
        raise JitneyError(
            f"{output.path} belongs to another job: {'; '.join(dict.fromkeys(causes))}. --overwrite starts over"
        )
    if done.errors and not scorer.keep_going:
        raise JitneyError(f"{output.path} has error rows: pass --keep-going again, or --overwrite to start over")
    before, now, row = latest_environment(old), latest_environment(new), source.shard.start + done.rows
    if done.rows == source.shard.rows:
        return new | {"environments": old["environments"]}
    if now["batch_size"] not in (None, before["batch_size"]):
        _log.warning(
            "the job keeps its batch size, %s, so that its numbers stay the same", before["batch_size"] or "automatic"
        )
    now = now | {"batch_size": before["batch_size"]}
    for change in receipts.differences(before, now, ignore=("context",)):
        _log.warning("from row %d on, the last digits may differ, and the receipt says so: %s", row, change)
    earlier = [entry for entry in old["environments"] if entry["from_row"] < row]
    return new | {"environments": without_repeats([*earlier, {"from_row": row, "environment": now}])}


def without_repeats(environments: list[JsonObject]) -> list[JsonObject]:
    return [next(same) for _, same in itertools.groupby(environments, lambda entry: entry["environment"])]


def input_tally(row: PreparedRow) -> Tally:
    """The part of a row's tally that is known before it is scored."""
    return Tally(
        rows=1,
        errors=int(row.encoded is None),
        truncated=int(bool(row.encoded and row.encoded.truncated)),
        tokens=sum(len(span.tokens) - span.first for span in row.spans),
        records=record_term(row.number, row.record),
        ids=digest_term(row.number, [(span.first, span.tokens) for span in row.spans]),
    )


def summary(header: Header, end: Checkpoint) -> JsonObject:
    tally, (*earlier, latest) = end.tally, header["environments"]
    receipt = {
        "format": receipts.FORMAT,
        "kind": "score",
        **{key: header[key] for key in ("model", "input", "shard", "settings")},
        "environment": latest["environment"],
        "environments": header["environments"] if earlier else None,
        "scored": {"ids": hexadecimal(tally.ids), "rows": tally.rows, "tokens": tally.tokens},
        "numbers": {"output": end.sha256},
    }
    counts = {name: getattr(tally, name) for name in ("rows", "errors", "truncated", "tokens")}
    return counts | {"logprob": float(tally.logprob), "receipt": receipt}


def _comes_out_the_same(scorer: RowScorer, source: ShardReader, done: Tally) -> bool:
    rows = itertools.starmap(scorer.prepare, itertools.islice(source.records(), done.rows))
    return sum(map(input_tally, rows), Tally(logprob=done.logprob)).stored() == done.stored()


def _cause(change: Difference, mendable: bool) -> str:
    if change.name in ("shard.start", "shard.rows", "shard.records"):
        return "the input's rows have changed" + (" before the bad one" if mendable else "")
    return str(change)
