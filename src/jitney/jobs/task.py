"""What a verb supplies to be run as a job, and what passes from its workers to the process that writes."""

import json
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from jitney.data.records import Record, spelled
from jitney.engine.results import Route
from jitney.jobs.journal import Header
from jitney.jobs.source import JobInput, UnreadableInput
from jitney.jobs.tally import Tally

FAR_ALONG = 2**31  # as the rows that are done, it keeps a worker from starting with small blocks


@dataclass(frozen=True)
class WorkerReport:
    """What a worker computes with, and what it has spent so far."""

    worker: str  # tells it from the job's others
    identity: Header  # the keys format, kind, model, settings, date, environment and table
    reads: Sequence[Path]  # the files that no output may replace
    route: Route
    spent: Mapping[str, float]


@dataclass(frozen=True)
class OutputBlock:
    """The output of some consecutive rows, as JSON Lines."""

    lines: bytes
    tally: Tally
    report: WorkerReport
    bad: str | None = None  # why the row after them ends the job
    provisional: bool = False  # a stop has changed their last digits or their order, so a resumed job does them again


class RowWorker(Protocol):
    """A model on a device, at work on a task."""

    def report(self) -> WorkerReport: ...

    def blocks(self, records: Iterable[tuple[int, Record]], done: int, name: str) -> Iterator[OutputBlock]:
        """The rows come with their numbers, after `done` others. `name` is their file's in a folder job."""


class Task(Protocol):
    """What to do with each row. It is pickled for a cluster."""

    @property
    def keep_going(self) -> bool: ...

    @property
    def chunk_rows(self) -> int:
        """The most rows to send to a CPU at once: enough to fill its batches, and few enough to share a file."""

    def open(self, earlier: Header | None, **placement: Any) -> RowWorker:
        """Loads the model. What the `earlier` run of the job left to chance, such as a seed, is taken from it."""


@dataclass(frozen=True)
class Share:
    """What one output lacks: the rows of `input` after the first `done`."""

    input: JobInput
    done: int = 0


# An executor first gives a worker's report. Then, for each share in turn, it gives the surveyed input, the blocks in
# order, and None. If the input cannot be read, the error ends that share's events early.
Event = WorkerReport | JobInput | OutputBlock | UnreadableInput | None
Executor = Callable[[Task, Header | None, Sequence[Share]], Generator[Event, None, None]]


def run_here(task: Task, earlier: Header | None, shares: Sequence[Share]) -> Generator[Event, None, None]:
    worker = task.open(earlier)
    yield worker.report()
    for share in shares:
        try:
            yield (source := share.input.surveyed())
            yield from worker.blocks(source.records(share.done), share.done, source.name)
        except UnreadableInput as error:
            yield error
        else:
            yield None


def chunks(records: Iterable[tuple[int, Record]], rows: int, characters: int) -> Iterator[list[tuple[int, Record]]]:
    """Runs of about so many rows or characters. One ends by where it starts, so a resumed job forms the same."""
    chunk, size = [], 0
    for number, record in records:
        chunk.append((number, record))
        size += len(repr(record.fields))
        if len(chunk) >= rows or size >= characters:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def json_lines(rows: Iterable[Mapping[str, Any]]) -> bytes:
    """Strict JSON in ASCII, so that no reader ends a line early and no terminal acts on it."""
    return "".join(f"{_strict(row)}\n" for row in rows).encode()


def _strict(row: Mapping[str, Any]) -> str:
    try:
        return json.dumps(row, allow_nan=False, default=spelled)
    except ValueError:
        return json.dumps(json.loads(json.dumps(row, default=spelled), parse_constant=lambda _: None))
