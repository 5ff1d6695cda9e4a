"""A job's input: a file, or one shard of it."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from jitney.data.readers import format_of, read_records
from jitney.data.records import Record
from jitney.model.errors import JitneyError
from jitney.scoring.tally import hexadecimal, record_term


@dataclass(frozen=True)
class Shard:
    """Consecutive rows, so that those which share a context stay together."""

    index: int
    count: int
    start: int
    rows: int
    records: str  # their digest, which is the same however the file spells them


@dataclass(frozen=True)
class ShardReader:
    path: Path
    format: str
    encoding: str
    shard: Shard

    def records(self, done: int = 0) -> Iterator[tuple[int, Record]]:
        """The shard's rows after the first `done`, with their numbers in the whole file."""
        numbered = enumerate(read_records(self.path, encoding=self.encoding, format=self.format))
        return itertools.islice(numbered, self.shard.start + done, self.shard.start + self.shard.rows)


def survey(path: Path, format: str | None = None, encoding: str = "utf-8", shard: str = "0/1") -> ShardReader:
    """Reads the file through, so that one which cannot be read is refused before any work is done."""
    parts = re.fullmatch("([0-9]{1,9})/([0-9]{1,9})", shard)
    if not parts or int(parts[1]) >= int(parts[2]):
        raise JitneyError(f"--shard is {shard!r}; it must be I/N with I from 0 to N - 1, such as 0/8")
    if str(path) == "-" or (path.exists() and not path.is_file()):
        raise JitneyError(f"the input {path} must be an ordinary file, because a job reads it more than once")
    index, count, format = int(parts[1]), int(parts[2]), format_of(path, format)
    read, start, stop = partial(read_records, path, encoding=encoding, format=format), 0, None
    if count > 1:
        total = sum(1 for _ in read())
        start, stop = index * total // count, (index + 1) * total // count
    rows = digest = 0
    for number, record in itertools.islice(enumerate(read()), start, stop):
        rows, digest = rows + 1, digest + record_term(number, record)
    if not (total if count > 1 else rows):
        raise JitneyError(f"{path} has no rows" + (" below its header" if format in ("csv", "tsv") else ""))
    return ShardReader(path, format, encoding, Shard(index, count, start, rows, hexadecimal(digest)))
