"""An output file, and how it comes to be there.

Rows are first written to a spool: a local file of JSON Lines with a journal, from which a job resumes. A plain local
`.jsonl` file is its own spool. Any other output is made from the finished spool, and appears whole or not at all.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import platformdirs

from jitney.data.storage import File, locate
from jitney.jobs.journal import Header, JobCheckpoint, Journal
from jitney.jobs.output import Output, locked
from jitney.jobs.tables import OutputFormat
from jitney.model.errors import JitneyError


@dataclass(frozen=True)
class Outcome:
    """A finished output: what its job was, and the end of its rows as JSON Lines."""

    header: Header
    end: JobCheckpoint


@dataclass(frozen=True)
class Target:
    file: File
    format: OutputFormat
    record: Journal  # says what the file holds
    spool: Path

    @staticmethod
    def alone(file: File, format: str | None = None, overwrite: bool = False) -> "Target":
        """An output with its record beside it."""
        if file.local and file.local.exists() and not file.local.is_file():
            raise JitneyError(f"the output {file} must be an ordinary file")
        if file.local and not file.local.parent.is_dir():
            raise JitneyError(f"cannot write {file}: there is no folder {file.local.parent}")
        kind, record = OutputFormat.of(file, format), Journal(file)
        if file.local is None:
            return Target(file, kind, record, workshop(file) / "rows")
        # In format 1 every output was plain JSON Lines, whatever its name.
        is_begun = not overwrite and record.exists() and file.local.exists() and file.local.stat().st_size
        if kind == OutputFormat() or (is_begun and record.header()["format"] == 1):
            return Target(file, OutputFormat(), record, file.local)
        return Target(file, kind, record, file.local.with_name(f".{file.name}.rows"))

    @property
    def is_spool(self) -> bool:
        return self.spool == self.file.local

    def refuse_to_replace(self, read: Iterable[File]) -> None:
        for file in read:
            if any(_is_same(own, file) for own in (self.file, self.record.file)):
                raise JitneyError(f"the output {self.file} is one of the files that are being read")

    @contextmanager
    def locked(self) -> Iterator[Output]:
        self.spool.parent.mkdir(parents=True, exist_ok=True)
        with locked(self.spool, self.file) as output:
            yield output

    def outcome(self) -> Outcome | None:
        """What the published file holds, or None if there is none. A file that is not the job's is refused."""
        info = None if self.is_spool else self.file.info()
        if info is None:
            return None
        header = self.record.header() if self.record.exists() else {}
        if "published" not in header:
            raise JitneyError(f"{self.file} exists and is not a job's output; --overwrite replaces it")
        # A remote file is not fetched only to be hashed.
        size, digest = header["published"]["size"], header["published"]["sha256"]
        if info["size"] != size or (self.file.local and self.file.digest() != digest):
            raise JitneyError(
                f"{self.file} has been changed or replaced since its job wrote it. If you delete it, it is made again"
            )
        return Outcome(header, self.record.last())

    def begin(self, output: Output, header: Header) -> None:
        self.clear()
        output.begin(header)

    def clear(self) -> None:
        """The file goes before its record, and comes after it, so that it never stands without one."""
        if not self.is_spool:
            self.file.remove()
            self.record.file.remove()

    def publish(self, output: Output, header: Header) -> Outcome:
        end = output.checkpoint
        if self.is_spool:
            return Outcome(header, end)
        draft = self.spool.with_name(f"{self.spool.name}.new")
        try:
            with draft.open("wb") as file:
                self.format.write(self.spool, header.get("table", {}), file)
            stored = {"kind": self.format.kind, "size": draft.stat().st_size, "sha256": locate(draft).digest()}
            self.record.replace(header | {"published": stored}, self._checkpoints(output))
            self.file.receive(draft)
        except OSError as error:
            message = f"cannot write {self.file}: {error.strerror}. What is done is kept: the same command resumes"
            raise JitneyError(message) from error
        finally:
            draft.unlink(missing_ok=True)
        self.drop_spool()
        return Outcome(header, end)

    def _checkpoints(self, output: Output) -> Iterable[JobCheckpoint]:
        """`merge` copies a shard by its blocks. Those of a folder's output would only tell how the job was run."""
        is_beside = self.record.file.path == Journal(self.file).file.path
        return output.journal.checkpoints() if is_beside else [replace(output.checkpoint, stopped=False)]

    def drop_spool(self) -> None:
        self.spool.unlink(missing_ok=True)
        Journal(locate(self.spool)).file.remove()


def workshop(remote: File) -> Path:
    """The local folder for the spools of a remote output."""
    return platformdirs.user_cache_path("jitney") / "jobs" / hashlib.sha256(remote.url.encode()).hexdigest()[:16]


def _is_same(one: File, other: File) -> bool:
    if one.local and other.local:
        return one.local.exists() and other.local.exists() and os.path.samefile(one.local, other.local)
    return one.url == other.url
