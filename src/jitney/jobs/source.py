"""The input of one output: the rows of some files, or one shard of them."""

import hashlib
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from jitney.data.readers import format_of, read_files
from jitney.data.records import Record
from jitney.data.storage import File
from jitney.jobs.tally import hexadecimal, record_term
from jitney.model.errors import JitneyError


class UnreadableInput(JitneyError):
    """A whole file cannot be read, as opposed to one of its rows."""


@dataclass(frozen=True)
class Shard:
    """Consecutive rows, so that those which share a context stay together."""

    index: int
    count: int
    start: int
    rows: int
    records: str  # their digest, which is the same however the file spells them


@dataclass(frozen=True)
class JobInput:
    files: tuple[File, ...]
    format: str | None = None
    encoding: str = "utf-8"
    part: tuple[int, int] = (0, 1)  # which shard, of how many
    format_1: bool = False
    name: str = ""  # of the one file, where each has its own output
    shard: Shard | None = None  # known once it has been surveyed

    def __str__(self) -> str:
        return str(self.files[0]) if len(self.files) == 1 else "the input"

    @property
    def size(self) -> int:
        """In bytes, as stored."""
        return sum(file.size or 1 for file in self.files)

    @property
    def stamp(self) -> str | None:
        """If this is as it was, so are the rows."""
        stamps = [file.stamp for file in self.files]
        return None if None in stamps else repr((stamps, self.format, self.encoding))

    def each(self) -> list["JobInput"]:
        """The shard's files, as inputs of their own."""
        index, count = self.part
        return [replace(self, files=(file,), part=(0, 1), name=file.name) for file in self.files[index::count]]

    def surveyed(self) -> "JobInput":
        """Reads the files through, so that one which cannot be read is refused before any work is done on it."""
        if self.shard or any(file.is_stream for file in self.files):
            return self
        (index, count), start, stop = self.part, 0, None
        if count > 1:
            total = sum(1 for _ in self._rows())
            start, stop = index * total // count, (index + 1) * total // count
        return replace(self, shard=Shard(index, count, start, *self._counted(start, stop)))

    def begins_with(self, rows: int, digest: int) -> bool:
        start = self.shard.start if self.shard else 0
        return self._counted(start, start + rows) == (rows, hexadecimal(digest))

    def records(self, done: int = 0) -> Iterator[tuple[int, Record]]:
        """The shard's rows after the first `done`, with their numbers in the whole input."""
        if self.shard is None:
            return itertools.islice(self._rows(), done, None)
        return itertools.islice(self._rows(), self.shard.start + done, self.shard.start + self.shard.rows)

    def reading(self) -> dict[str, Any]:
        """Where the rows are, and how they were read."""
        if len(self.files) == 1:
            (file,) = self.files
            return {"path": file.url, "format": format_of(file, self.format), "encoding": self.encoding}
        return {"path": [file.url for file in self.files], "format": self.format, "encoding": self.encoding}

    def digest(self) -> str | None:
        """What `sha256sum` prints for one file. For several, it is the hash of their hashes."""
        if any(file.is_stream for file in self.files):
            return None
        digests = [file.digest() for file in self.files]
        return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()

    def _rows(self) -> Iterator[tuple[int, Record]]:
        try:
            yield from enumerate(read_files(self.files, self.encoding, self.format, self.format_1))
        except JitneyError as error:
            raise UnreadableInput(str(error)) from error

    def _counted(self, start: int, stop: int | None) -> tuple[int, str]:
        rows = digest = 0
        for number, record in itertools.islice(self._rows(), start, stop):
            rows, digest = rows + 1, digest + record_term(number, record)
        return rows, hexadecimal(digest)


def parsed_part(shard: str) -> tuple[int, int]:
    parts = re.fullmatch("([0-9]{1,9})/([0-9]{1,9})", shard)
    if not parts or int(parts[1]) >= int(parts[2]):
        raise JitneyError(f"--shard is {shard!r}; it must be I/N with I from 0 to N - 1, such as 0/8")
    return int(parts[1]), int(parts[2])
