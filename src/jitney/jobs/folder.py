"""A folder with an output for each input file. What the job is, and what each output holds, is in its `.jitney`."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePosixPath

from jitney.data.inputs import JOB_FOLDER
from jitney.data.readers import named_format
from jitney.data.storage import File
from jitney.jobs.journal import SUFFIX, Header, Journal
from jitney.jobs.output import lock
from jitney.jobs.tables import OutputFormat
from jitney.jobs.target import Target, workshop
from jitney.model.errors import JitneyError


class OutputFolder:
    def __init__(self, root: File, suffix: str = "jsonl") -> None:
        self.root, self.suffix = root, suffix
        self.journal = Journal(root.beneath(f"{JOB_FOLDER}/folder"), writer=str(os.getpid()))
        self._records, self._receipt = (
            root.beneath(f"{JOB_FOLDER}/outputs"),
            Journal(root.beneath(f"{JOB_FOLDER}/receipt")),
        )
        self._workshop = root.local / JOB_FOLDER if root.local else workshop(root)

    def targets(self, inputs: Sequence[File]) -> list[Target]:
        taken: dict[str, File] = {}
        for file in inputs:
            stem = PurePosixPath(file.plain_name or "stdin")
            name = f"{stem.with_suffix('') if named_format(file) else stem}.{self.suffix}"
            if (other := taken.setdefault(name, file)) is not file:
                raise JitneyError(
                    f"{other} and {file} would both be written to {self.root.beneath(name)}: "
                    "give the folder above them, or a quoted pattern, so that their own folders stay in their names"
                )
        targets, read = list(map(self._target, taken)), set(map(_resolved, inputs))
        for target in targets:
            if _resolved(target.file) in read:
                raise JitneyError(f"the output {target.file} is one of the files that are being read")
        return targets

    @contextmanager
    def locked(self, shared: bool) -> Iterator[None]:
        """Processes that each take a shard of the files share the folder, and each output has a lock of its own."""
        if self.root.local and self.root.local.is_file():
            raise JitneyError(f"the output {self.root} is a file, not a folder")
        self._workshop.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self._workshop / "lock", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            lock(descriptor, self.root, shared=shared)
            yield
        finally:
            os.close(descriptor)

    def header(self) -> Header | None:
        """None if no row has been written, so that the job may still change freely."""
        spools = (path for path in (self._workshop / "spools").rglob("*.rows") if path.stat().st_size)
        return self.journal.header() if self.journal.exists() and (any(spools) or any(self._recorded())) else None

    def clear(self, targets: Iterable[Target]) -> None:
        """Removes these outputs, and any others of the folder's job."""
        for target in [*targets, *map(self._target, self._recorded())]:
            target.clear()
        shutil.rmtree(self._workshop / "spools", ignore_errors=True)
        self._receipt.file.remove()

    def save_receipt(self, receipt: Header) -> None:
        self._receipt.replace(receipt)

    def receipt(self) -> Header:
        """Of the last run that came to its end."""
        try:
            return json.loads(self._receipt.file.read() or "")
        except ValueError:
            raise JitneyError(f"{self.root} is not the output folder of a job that has finished") from None

    def _target(self, name: str) -> Target:
        file, record = self.root.beneath(name), Journal(self._records.beneath(name))
        return Target(file, OutputFormat.of(file), record, self._workshop / "spools" / f"{name}.rows")

    def _recorded(self) -> list[str]:
        found = self._records.attempt("list", self._records.fs.find, self._records.path)
        return [path.removeprefix(f"{self._records.path}/")[: -len(SUFFIX)] for path in found if path.endswith(SUFFIX)]


def _resolved(file: File) -> str:
    return os.path.realpath(file.path) if file.local else file.url
