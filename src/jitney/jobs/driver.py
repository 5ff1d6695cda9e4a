"""The process that writes: it takes an executor's events in order, and keeps count of the whole job."""

import hashlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jitney.data.storage import locate
from jitney.jobs import identity
from jitney.jobs.journal import Header, JobCheckpoint
from jitney.jobs.output import Output
from jitney.jobs.source import JobInput, UnreadableInput
from jitney.jobs.tally import Tally, hexadecimal
from jitney.jobs.target import Outcome, Target
from jitney.jobs.task import Event, Executor, OutputBlock, Share, Task, WorkerReport
from jitney.model.errors import JitneyError


class BadRow(JitneyError):
    """A row has ended the job."""


@dataclass(frozen=True)
class JobStatus:
    size: int | None = None  # of the whole input as stored, unless it is a stream
    size_done: float = 0  # of which a file that is under way counts by its rows
    size_resumed: float = 0
    files: int = 1
    files_done: int = 0
    rows: int = 0
    new_tokens: int = 0
    seconds: float = 0  # since the model was loaded


class JobDriver:
    def __init__(self, task: Task, executor: Executor, progress: Callable[[JobStatus], object] | None) -> None:
        self.task, self._executor, self._progress = task, executor, progress
        self.resumed = 0
        self.failed: list[dict[str, str]] = []
        self._status, self._began = JobStatus(), time.monotonic()
        self._reports: dict[str, WorkerReport] = {}
        self._events: Generator[Event, None, None] | None = None

    def __enter__(self) -> "JobDriver":
        return self

    def __exit__(self, *_: object) -> None:
        if self._events:
            self._events.close()

    def start(self, earlier: Header | None, shares: Sequence[Share], targets: Sequence[Target] = ()) -> Header:
        """Loads the model, and returns what the worker says of itself."""
        self._events = self._executor(self.task, earlier, shares)
        report = next(self._events)
        assert isinstance(report, WorkerReport)
        self._reports[report.worker], self._began = report, time.monotonic()
        for target in targets:
            target.refuse_to_replace(map(locate, report.reads))
        return report.identity

    def expect(self, sources: Sequence[JobInput]) -> None:
        is_sized = not any(file.is_stream for source in sources for file in source.files)
        self._status = JobStatus(sum(source.size for source in sources) if is_sized else None, files=len(sources))

    def count_resumed(self, source: JobInput, rows: int, of: int) -> None:
        size, self.resumed = source.size * rows / of if of else source.size, self.resumed + rows
        self._advance(size_done=size, size_resumed=size, rows=rows, files_done=rows == of)

    def give_up(self, source: JobInput, error: UnreadableInput) -> None:
        """Passes over a file that cannot be read, if the job may."""
        if not self.task.keep_going:
            raise JitneyError(f"{error}. Mend it and run the command again, or add --keep-going to leave it out")
        logging.getLogger("jitney").error("%s", error)
        self.failed.append({"input": source.files[0].url, "error": str(error)})
        self._advance(size_done=source.size, size_resumed=source.size)

    def next_input(self) -> JobInput:
        source = self._next()
        assert isinstance(source, JobInput)
        return source

    def fill(self, target: Target, output: Output, header: Header, source: JobInput) -> Outcome:
        """Writes the rest of the current share. Until there is a row to write, whatever is at the target stays."""
        begun, start = None, header["shard"]["start"]
        for block in self._blocks(source, output.checkpoint.tally.rows):
            done = output.checkpoint.tally
            if block.tally.rows or done.rows:
                if block.report.identity["environment"] != identity.latest_environment(header):
                    header = identity.moved(header, block.report.identity["environment"], start + done.rows)
                if header is not begun:
                    target.begin(output, begun := header)
                output.append(block.lines, done + block.tally, stopped=bool(block.bad), provisional=block.provisional)
        if begun is None:
            target.begin(output, header)
        if hexadecimal(output.checkpoint.tally.records) != header["shard"]["records"]:
            raise JitneyError(f"{source} changed while it was being read; --overwrite starts over")
        return target.publish(output, header)

    def drain(self, header: Header, source: JobInput, write: Callable[[bytes], object]) -> Outcome:
        """Hands the current share's rows to `write` as they come, and keeps nothing to resume from."""
        tally, size, digest = Tally(), 0, hashlib.sha256()
        for block in self._blocks(source, 0):
            write(block.lines)
            digest.update(block.lines)
            tally, size = tally + block.tally, size + len(block.lines)
        shard = {"index": 0, "count": 1, "start": 0, "rows": tally.rows, "records": hexadecimal(tally.records)}
        return Outcome(header | {"shard": header["shard"] or shard}, JobCheckpoint(tally, size, digest.hexdigest()))

    def summary(self, outcome: Outcome) -> dict[str, Any]:
        spent = Counter[str]()
        for report in self._reports.values():
            spent.update(report.spent)
        run = {"resumed": self.resumed, "timings": dict(spent) | {"loads": len(self._reports)}, "route": report.route}
        return run | ({"failed": self.failed} if self.failed else {}) | identity.summary(outcome.header, outcome.end)

    def _blocks(self, source: JobInput, done: int) -> Iterator[OutputBlock]:
        rows = source.shard.rows if source.shard else None
        if rows is not None and (done or not rows):
            self.count_resumed(source, done, rows)
        while block := self._next():
            assert isinstance(block, OutputBlock)
            self._hear(block.report)
            yield block
            if block.bad:
                raise BadRow(
                    f"{block.bad}. The rows that are done are kept: "
                    "mend it and run the command again, or add --keep-going to write error rows"
                )
            done, new = done + block.tally.rows, block.tally
            size = source.size * new.rows / (rows or 1)
            self._advance(size_done=size, rows=new.rows, new_tokens=new.tokens, files_done=done == rows)

    def _next(self) -> Event:
        assert self._events
        if isinstance(event := next(self._events), UnreadableInput):
            raise event
        return event

    def _hear(self, report: WorkerReport) -> None:
        if report.worker not in self._reports:
            first = next(iter(self._reports.values()))
            if found := identity.changes(identity.header_of(first.identity), identity.header_of(report.identity)):
                raise JitneyError(f"two workers would not give the same rows: {found[0]}")
        self._reports[report.worker] = report

    def _advance(self, **more: float) -> None:
        self._status = replace(self._status, **{name: getattr(self._status, name) + more[name] for name in more})
        if self._progress:
            self._progress(replace(self._status, seconds=time.monotonic() - self._began))
