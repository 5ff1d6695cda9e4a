"""The file `OUT.job` beside an output: JSON Lines, with a header that says what the job is, and then checkpoints."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jitney.data.storage import File, opened
from jitney.jobs.tally import Tally
from jitney.model.errors import JitneyError
from jitney.receipts import FORMAT

SUFFIX = ".job"
KINDS = ("score", "generate")
_LONGEST_LINE = 2**26
_HEADER = {"model": dict, "input": dict, "shard": dict, "settings": dict, "environments": list}

Header = dict[str, Any]


@dataclass(frozen=True)
class JobCheckpoint:
    """The first `size` bytes of the output have this hash, and hold the tally's rows."""

    tally: Tally = field(default_factory=Tally)
    size: int = 0
    sha256: str = hashlib.sha256().hexdigest()
    stopped: bool = False  # at a bad row
    provisional: bool = False  # a resumed job goes back to the checkpoint before


class Journal:
    def __init__(self, output: File, writer: str = "new") -> None:
        """Processes that may write at the same time each name themselves as the `writer`."""
        self.file, self._writer = output.beside(SUFFIX), writer

    def exists(self) -> bool:
        return self.file.info() is not None

    def header(self) -> Header:
        with opened(self.file) as file:
            line = file.readline(_LONGEST_LINE)
        try:
            header = json.loads(line)
            version = header["format"] if header["kind"] in KINDS else None
        except (ValueError, KeyError, TypeError, RecursionError):
            version = None
        if type(version) is int and version > FORMAT:
            raise JitneyError(f"{self.file} has format version {version}; this Jitney reads up to {FORMAT}: upgrade it")
        if version not in (1, FORMAT) or not all(isinstance(header.get(key), kind) for key, kind in _HEADER.items()):
            raise JitneyError(f"{self.file} is not the record of a job; --overwrite replaces it")
        return header

    def checkpoints(self) -> Iterator[JobCheckpoint]:
        """Those before the first that a crash has torn."""
        with opened(self.file) as file:
            file.readline(_LONGEST_LINE)
            for line in file:
                try:
                    stored = json.loads(line)
                    place = int(stored["size"]), stored["sha256"], stored["stopped"], stored.get("provisional", False)
                    yield JobCheckpoint(Tally.restored(stored), *place)
                except (ValueError, KeyError, TypeError, AttributeError, ZeroDivisionError):
                    return

    def last(self) -> JobCheckpoint:
        return max(self.checkpoints(), key=lambda found: (found.size, found.stopped), default=JobCheckpoint())

    def replace(self, header: Header, checkpoints: Iterable[JobCheckpoint] = ()) -> None:
        """Either the old file or the new one survives a crash."""
        with tempfile.TemporaryDirectory() as folder:
            local = self.file.local
            draft = local.with_name(f".{local.name}.{self._writer}") if local else Path(folder, "journal")
            draft.parent.mkdir(parents=True, exist_ok=True)
            try:
                with draft.open("w", encoding="ascii") as file:
                    file.write(json.dumps(header) + "\n")
                    file.writelines(map(_line, checkpoints))
                self.file.receive(draft)
            finally:
                draft.unlink(missing_ok=True)

    def append(self, checkpoint: JobCheckpoint) -> None:
        with open(self.file.path, "a", encoding="ascii") as file:
            file.write(_line(checkpoint))
            make_durable(file)


def make_durable(file: Any) -> None:
    file.flush()
    os.fsync(file.fileno())


def _line(checkpoint: JobCheckpoint) -> str:
    place = {name: value for name, value in vars(checkpoint).items() if name != "tally"}
    return json.dumps(checkpoint.tally.stored() | place) + "\n"
