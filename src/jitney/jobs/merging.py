"""Joins the outputs of a job's shards into what the unsharded job would have written."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from operator import itemgetter

from jitney.data.inputs import listed
from jitney.data.storage import File, opened
from jitney.jobs import identity
from jitney.jobs.journal import SUFFIX, Header, JobCheckpoint, Journal
from jitney.jobs.output import Output
from jitney.jobs.source import Shard
from jitney.jobs.tally import Tally, hexadecimal
from jitney.jobs.target import Target
from jitney.model.errors import JitneyError
from jitney.receipts import Difference, JsonObject

MOST_NAMED = 10


@dataclass(frozen=True)
class _Part:
    path: File
    header: Header
    end: JobCheckpoint

    @property
    def shard(self) -> Shard:
        return Shard(**self.header["shard"])


def merge(files: Sequence[File], out: File, *, overwrite: bool = False) -> JsonObject:
    """`files` may be in any order, and may include the shards' journals, as a pattern such as `part-*` gives them."""
    journals = {Journal(file).file.url for file in files}
    parts = sorted((_part(file) for file in files if file.url not in journals), key=lambda part: part.shard.index)
    _check_complete(parts)
    if len(dates := {date for part in parts if (date := identity.date_of(part.header))}) > 1:
        logging.getLogger("jitney").warning(
            "the chat template writes the date, and the shards began on %s: "
            "any rows of messages were scored with their own shard's date",
            " and ".join(sorted(dates)),
        )
    total = sum((part.end.tally for part in parts), Tally())
    environments = [entry for part in parts if part.shard.rows for entry in part.header["environments"]]
    header = {key: value for key, value in _newest(parts).items() if key != "published"} | {
        "shard": asdict(Shard(0, 1, 0, total.rows, hexadecimal(total.records))),
        "environments": identity.without_repeats(environments),
    }
    if out.fs is None or out.is_folder:
        raise JitneyError("merge writes one file: name it with -o")
    target = Target.alone(out, overwrite=overwrite)
    target.refuse_to_replace([*files, *(Journal(file).file for file in files)])
    with target.locked() as output:
        published = None if overwrite else target.outcome()
        old = published.header if published else None if overwrite else output.recover()
        if old and (found := identity.changes(old, header)):
            raise JitneyError(f"{out} belongs to another job: {found[0]}. --overwrite replaces it")
        output.start_over()
        target.begin(output, header)
        for part in parts:
            _copy(part, output)
        outcome = target.publish(output, header)
    return {"output": out.label, "shards": len(parts)} | identity.summary(outcome.header, outcome.end)


def _part(path: File) -> _Part:
    journal, digest = Journal(path), path.digest()
    if not journal.exists():
        raise JitneyError(f"{path} has no {SUFFIX} file beside it, so there is no telling which rows it should hold")
    part = _Part(path, journal.header(), journal.last())
    stored = part.header.get("published", vars(part.end))
    if "published" in part.header and part.header["published"]["kind"] != "jsonl":
        raise JitneyError(f"{path} is a table: merge joins shards of JSON Lines, and can write them as a table")
    if part.end.tally.rows != part.shard.rows or (path.info() or {})["size"] < stored["size"]:
        raise JitneyError(f"{path} is unfinished: run its `jitney {part.header['kind']}` command again")
    if digest != stored["sha256"]:
        raise JitneyError(f"{path} has been changed since its job wrote it")
    if hexadecimal(part.end.tally.records) != part.shard.records:
        raise JitneyError(f"the input of {path} changed while it was being scored")
    return part


def _check_complete(parts: Sequence[_Part]) -> None:
    first, by_index = parts[0], dict[int, File]()
    for part in parts:
        pair = f"{first.path} and {part.path}"
        if found := _changes(first.header, part.header):
            raise JitneyError(f"{pair} belong to different jobs: {found[0]}")
        if part.shard.count != first.shard.count:
            raise JitneyError(f"{pair} belong to different jobs: of {first.shard.count} and {part.shard.count} shards")
        if first.header["input"]["sha256"] != part.header["input"]["sha256"]:
            raise JitneyError(
                f"{pair} were scored from different inputs. If you mended the input, run every shard's command again: "
                "those whose rows are unchanged only check that"
            )
        if part.shard.index in by_index:
            raise JitneyError(f"shard {part.shard.index} is given twice: {by_index[part.shard.index]} and {part.path}")
        by_index[part.shard.index] = part.path
    if absent := first.shard.count - len(parts):
        named = [
            str(index) for index in range(min(first.shard.count, len(parts) + MOST_NAMED)) if index not in by_index
        ]
        listed = ", ".join(named) + (", ..." if absent > len(named) else "")
        raise JitneyError(f"missing shard{'s' * (absent > 1)} {listed} of {first.shard.count}, counting from 0")


def _changes(one: Header, other: Header) -> list[Difference]:
    """A shard of format 1 knows fewer settings, and has another digest of the same tokenizer."""
    found = identity.changes(one, other | {"shard": one["shard"]})
    if one["format"] == other["format"]:
        return found
    return [change for change in found if change.name != "model.tokenizer" and (change.recorded or change.found)]


def _newest(parts: Sequence[_Part]) -> Header:
    if len({part.header["format"] for part in parts}) > 1:
        logging.getLogger("jitney").warning(
            "the rows of %s are in format 1, with that format's rules and without perplexity",
            listed([str(part.path) for part in parts if part.header["format"] == 1]),
        )
    return max((part.header for part in parts), key=itemgetter("format"))


def _copy(part: _Part, output: Output) -> None:
    """Block by block, so that memory stays flat and the result has checkpoints like any job's."""
    before, start = output.checkpoint.tally, 0
    with opened(part.path, unpack="published" in part.header) as file:
        for checkpoint in Journal(part.path).checkpoints():
            output.append(file.read(checkpoint.size - start), before + checkpoint.tally)
            start = checkpoint.size
