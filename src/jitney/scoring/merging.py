"""Joins the outputs of a job's shards into what the unsharded job would have written."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from jitney import receipts
from jitney.model.errors import JitneyError
from jitney.receipts import JsonObject
from jitney.scoring import identity
from jitney.scoring.journal import SUFFIX, Checkpoint, Header, Journal
from jitney.scoring.output import Output, locked
from jitney.scoring.source import Shard
from jitney.scoring.tally import Tally, hexadecimal

MOST_NAMED = 10


@dataclass(frozen=True)
class _Part:
    path: Path
    header: Header
    end: Checkpoint

    @property
    def shard(self) -> Shard:
        return Shard(**self.header["shard"])


def merge(paths: Sequence[Path], path: Path, *, overwrite: bool = False) -> JsonObject:
    """`paths` may be in any order, and may include the shards' journals, as a pattern such as `part-*` gives them."""
    journals = {Journal(given).path for given in paths}
    parts = sorted((_part(given) for given in paths if given not in journals), key=lambda part: part.shard.index)
    _check_complete(parts)
    if len(dates := {date for part in parts if (date := identity.date_of(part.header))}) > 1:
        logging.getLogger("jitney").warning(
            "the chat template writes the date, and the shards began on %s: "
            "any rows of messages were scored with their own shard's date",
            " and ".join(sorted(dates)),
        )
    total = sum((part.end.tally for part in parts), Tally())
    environments = [entry for part in parts if part.shard.rows for entry in part.header["environments"]]
    header = parts[0].header | {
        "shard": asdict(Shard(0, 1, 0, total.rows, hexadecimal(total.records))),
        "environments": identity.without_repeats(environments),
    }
    with locked(path, [*paths, *journals]) as output:
        old = None if overwrite else output.recover(whole_blocks=False)
        if old and (found := identity.changes(old, header)):
            raise JitneyError(f"{path} belongs to another job: {found[0]}. --overwrite replaces it")
        output.start_over()
        output.begin(header)
        for part in parts:
            _copy(part, output)
    return {"output": str(path), "shards": len(parts)} | identity.summary(header, output.checkpoint)


def _part(path: Path) -> _Part:
    journal, digest = Journal(path), receipts.file_digest(path)
    if not journal.path.exists():
        raise JitneyError(f"{path} has no {SUFFIX} file beside it, so there is no telling which rows it should hold")
    part = _Part(path, journal.header(), journal.last())
    if part.end.tally.rows != part.shard.rows or path.stat().st_size < part.end.size:
        raise JitneyError(f"{path} is unfinished: run its `jitney score` command again")
    if digest != part.end.sha256:
        raise JitneyError(f"{path} has been changed since its job wrote it")
    if hexadecimal(part.end.tally.records) != part.shard.records:
        raise JitneyError(f"the input of {path} changed while it was being scored")
    return part


def _check_complete(parts: Sequence[_Part]) -> None:
    first, by_index = parts[0], dict[int, Path]()
    for part in parts:
        pair = f"{first.path} and {part.path}"
        if found := identity.changes(first.header, part.header | {"shard": first.header["shard"]}):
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


def _copy(part: _Part, output: Output) -> None:
    """ScoredBlock by block, so that memory stays flat and the result has checkpoints like any job's."""
    before, start = output.checkpoint.tally, 0
    with part.path.open("rb") as file:
        for checkpoint in Journal(part.path).checkpoints():
            output.append(file.read(checkpoint.size - start), before + checkpoint.tally)
            start = checkpoint.size
