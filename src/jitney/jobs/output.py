"""The one writer of a job's rows, as a local file of JSON Lines, and of their journal."""

import fcntl
import hashlib
import itertools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from jitney.data.storage import PIECE, locate
from jitney.jobs.journal import Header, JobCheckpoint, Journal, make_durable
from jitney.jobs.tally import Tally
from jitney.model.errors import JitneyError

_ROW_STARTS = (b'{"id": ', b'{"format_version": ')
_ROW_MARKS = (b'"logprob": ', b'"error": ', b'"finish_reason": ')


class Output:
    """A checkpoint is written before its rows, so the journal vouches for every byte that a job has ever written."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self.journal, self._file = path, Journal(locate(path)), file
        self.checkpoint = JobCheckpoint()  # where writing continues
        self._hash, self._kept = hashlib.sha256(), 0

    def recover(self) -> Header | None:
        """Moves to the last checkpoint that the output bears out, and changes no file. None if there is no job yet."""
        header = self.journal.header() if self.journal.exists() else None
        if not self.path.stat().st_size:
            return None
        if header is None:
            raise JitneyError(f"{self.path} exists and is not a job's output; --overwrite replaces it")
        self._file.seek(0)
        for checkpoint in self.journal.checkpoints():
            extended, damaged = self._hash.copy(), False
            while (left := checkpoint.size - self._file.tell()) > 0 and (piece := self._file.read(min(left, PIECE))):
                extended.update(piece)
                damaged |= b"\0" in piece  # what a power cut leaves of rows that had not reached the disk
            if extended.hexdigest() != checkpoint.sha256:
                if not left and not damaged:
                    raise self._foreign()
                break
            if checkpoint.provisional:
                break
            self.checkpoint, self._hash, self._kept = checkpoint, extended, self._kept + 1
        self._check_rest()
        return header

    def start_over(self) -> None:
        self.checkpoint, self._hash, self._kept = JobCheckpoint(), hashlib.sha256(), 0

    def begin(self, header: Header) -> None:
        """Drops whatever follows the checkpoint."""
        with self._writing():
            if self.path.stat().st_size != self.checkpoint.size:
                self._file.truncate(self.checkpoint.size)
            self.journal.replace(header, itertools.islice(self.journal.checkpoints(), self._kept))

    def append(self, data: bytes, tally: Tally, *, stopped: bool = False, provisional: bool = False) -> None:
        """`tally` counts all the rows so far."""
        self._hash.update(data)
        size, self._kept = self.checkpoint.size + len(data), self._kept + 1
        self.checkpoint = JobCheckpoint(tally, size, self._hash.hexdigest(), stopped, provisional)
        with self._writing():
            self.journal.append(self.checkpoint)
            rest = memoryview(data)
            while rest:
                rest = rest[self._file.write(rest) :]
            make_durable(self._file)

    def _check_rest(self) -> None:
        """What is about to be dropped has no hash to match, but it must at least look like the start of a block."""
        end, vouched = self.checkpoint.size, self.journal.last().size
        with self.path.open("rb") as file:
            file.seek(end)
            for line in file:
                written = line.partition(b"\0")[0]
                begins_a_row = any(start.startswith(written[: len(start)]) for start in _ROW_STARTS)
                is_a_row = not written.endswith(b"\n") or any(mark in written for mark in _ROW_MARKS)
                if written and not (end + len(written) <= vouched and begins_a_row and is_a_row):
                    raise self._foreign()
                end += len(line)

    def _foreign(self) -> JitneyError:
        return JitneyError(f"{self.path} has been changed or replaced since its job wrote it; --overwrite starts over")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"cannot write {self.path}: {error.strerror}. What is done is kept: the same command resumes"
            raise JitneyError(message) from error


@contextmanager
def locked(path: Path, name: object) -> Iterator[Output]:
    """`name` is the output's in messages. A file that no job has begun in is not left behind."""
    is_new = not path.exists()
    with path.open("a+b", buffering=0) as file:
        lock(file.fileno(), name)
        output = Output(path, file)
        try:
            yield output
        finally:
            if is_new and path.exists() and not output.journal.exists():
                path.unlink()


def lock(descriptor: int, name: object, *, shared: bool = False) -> None:
    """The system drops the lock when the process ends, however it ends."""
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        raise JitneyError(f"another process is writing {name}") from None
    except OSError as error:  # some clusters mount their file systems without locks
        logging.getLogger("jitney").warning("cannot lock the output (%s): start no second writer", error.strerror)
