"""The executor of `--engine ray`: a Ray Data pipeline that reads the inputs in chunks and maps workers over them.

The results come back in order to the process that began the job, which alone writes. So a worker holds nothing that
can be lost, and Ray's own retries are all that a lost one needs.
"""

import logging
import math
import pickle
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from logging.handlers import BufferingHandler
from typing import Any

import numpy as np

from jitney.data.records import Record
from jitney.jobs import deaths
from jitney.jobs.journal import Header
from jitney.jobs.ray_start import joined_cluster
from jitney.jobs.source import UnreadableInput
from jitney.jobs.tally import Tally
from jitney.jobs.task import FAR_ALONG, Event, RowWorker, Share, Task, chunks
from jitney.model.errors import ComputeError, JitneyError

CHUNK_CHARACTERS = 2**14  # for a CPU, where it is some seconds of a small model's work
ACCELERATOR_CHUNKS = 32  # of those make one for a GPU or TPU
READERS = 2
READ_AHEAD_BYTES = 2**28

Batch = dict[str, np.ndarray]


@dataclass(frozen=True)
class _Chunk:
    name: str
    records: list[tuple[int, Record]]

    def __str__(self) -> str:
        if not self.records:
            return "loading the model"
        (_, first), (_, last) = self.records[0], self.records[-1]
        end = f"{last.file}, " * (last.file != first.file) + f"{last.unit} {last.line}"
        return f"working on {first.file}, {first.unit} {first.line} to {end}"


@dataclass(frozen=True)
class RayExecutor:
    workers: int | None = None  # by default one for each accelerator, or else for each machine
    device: str = "auto"
    threads: int | None = None

    def __call__(self, task: Task, earlier: Header | None, shares: Sequence[Share]) -> Generator[Event, None, None]:
        with joined_cluster() as ray:
            try:
                pipeline = self._pipeline(ray, task, earlier, shares)
                for batch in pipeline.iter_batches(batch_size=None, prefetch_batches=0):
                    for event in _unpacked(batch):
                        if isinstance(event, Exception) and not isinstance(event, UnreadableInput):
                            raise event
                        yield event
            except ray.exceptions.RayError as error:
                if cause := _own_error(error):
                    raise cause from error
                raise ComputeError(
                    f"Ray has failed. What is done is kept: the same command resumes\n{error}"
                ) from error

    def _pipeline(self, ray: Any, task: Task, earlier: Header | None, shares: Sequence[Share]) -> Any:
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(
            object_store_memory=READ_AHEAD_BYTES
        )
        context.target_max_block_size = context.target_min_block_size = 1  # so that each chunk travels alone
        context.enable_progress_bars = context.print_on_execution_start = False
        count, threads, resources = self.share_out([node["Resources"] for node in ray.nodes() if node["Alive"]])
        scale = 1 if resources.keys() == {"num_cpus"} else ACCELERATOR_CHUNKS
        items = _items(shares)
        return (
            ray.data.from_items(items, override_num_blocks=len(items))
            .map_batches(
                _read,
                fn_args=[task.chunk_rows * scale, CHUNK_CHARACTERS * scale],
                batch_size=None,
                compute=ray.data.TaskPoolStrategy(size=READERS),
                num_cpus=0,
            )
            .map_batches(
                _ChunkWorker,
                fn_constructor_args=[task, earlier, threads],
                batch_size=1,  # with a GPU, Ray insists on a number
                compute=ray.data.ActorPoolStrategy(size=count, max_tasks_in_flight_per_actor=2),
                **resources,
            )
        )

    def share_out(self, nodes: Sequence[dict[str, float]]) -> tuple[int, int | None, dict[str, Any]]:
        """How many workers there are, the threads of each, and what each asks Ray for."""
        for kind, asked in (("GPU", {"num_gpus": 1}), ("TPU", {"resources": {"TPU": 1}})):
            devices = int(sum(node.get(kind, 0) for node in nodes))
            if self.device == kind.lower() or (self.device == "auto" and devices):
                if (self.workers or 1) > devices:
                    raise JitneyError(f"each worker needs a {kind} of its own, and the Ray cluster has {devices}")
                return self.workers or devices, self.threads, {"num_cpus": 0.5, **asked}
        cores = [node["CPU"] for node in nodes if node.get("CPU")]
        if not cores:
            raise JitneyError("the Ray cluster has no machine that offers a CPU: start one, and run the command again")
        count = self.workers or len(cores)
        each = min(cores) / math.ceil(count / len(cores))
        return count, self.threads or max(1, int(each)), {"num_cpus": int(each) or math.floor(each * 100) / 100}


def _own_error(error: BaseException | None) -> ComputeError | None:
    """The one that Ray has wrapped, if a reader raised one."""
    while error is not None and type(error) is not ComputeError:
        error = getattr(error, "cause", None) or error.__cause__
    return error


def _items(shares: Sequence[Share]) -> list[dict[str, bytes]]:
    """The first only asks a worker what it is."""
    return [{"share": pickle.dumps(share)} for share in (None, *shares)]


def _read(batch: Batch, most_rows: int, most_characters: int) -> Iterator[Batch]:
    def events(share: Share | None) -> Iterator[Event | _Chunk]:
        if share is None:
            yield _Chunk("", [])
            return
        try:
            yield (source := share.input.surveyed())
            for records in chunks(source.records(share.done), most_rows, most_characters):
                yield _Chunk(source.name, records)
        except UnreadableInput as error:
            yield error
        else:
            yield None

    with _heard() as notices:
        for share in map(pickle.loads, batch["share"]):
            # This raises, where a worker returns its error: of a retry, Ray drops as many parcels as it already has.
            with deaths.counted(f"reading {share.input if share else 'nothing'}"):
                yield from (_packed(parcel, notices) for parcel in _parcels(events(share)))


def _parcels(events: Iterable[Event | _Chunk]) -> Iterator[list[Event | _Chunk]]:
    """One chunk each. The other events go with a neighbour, since Ray's cost is by the parcel."""
    parcel: list[Event | _Chunk] = []
    for event in events:
        if isinstance(event, _Chunk) and any(isinstance(other, _Chunk) for other in parcel):
            yield parcel
            parcel = []
        parcel.append(event)
    yield parcel


class _ChunkWorker:
    """Lives as long as the job. It turns chunks into blocks, and passes the reader's other events on."""

    def __init__(self, task: Task, earlier: Header | None, threads: int | None) -> None:
        self._task, self._earlier, self._threads = task, earlier, threads

    def __call__(self, batch: Batch) -> Batch:
        events: list[Event | Exception] = []
        with _heard() as notices:
            try:
                for event in _unpacked(batch):
                    events.append(self._worked(event) if isinstance(event, _Chunk) else event)
            except (JitneyError, ComputeError) as error:
                events.append(error)
            return _packed(events, notices)

    @cached_property
    def _worker(self) -> RowWorker:
        return self._task.open(self._earlier, threads=self._threads)

    def _worked(self, chunk: _Chunk) -> Event:
        with deaths.counted(str(chunk)):
            blocks = list(self._worker.blocks(chunk.records, FAR_ALONG, chunk.name))
        if not blocks:
            return self._worker.report()
        tally = sum((block.tally for block in blocks), Tally())
        return replace(blocks[-1], lines=b"".join(block.lines for block in blocks), tally=tally)


@contextmanager
def _heard() -> Iterator[BufferingHandler]:
    """Notices are given in the user's terminal, not in a worker's log."""
    logger, handler = logging.getLogger("jitney"), BufferingHandler(2**31)
    logger.addHandler(handler)
    propagate, logger.propagate = logger.propagate, False
    try:
        yield handler
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagate


def _packed(events: Sequence[object], heard: BufferingHandler) -> Batch:
    notices = list(dict.fromkeys(record.getMessage() for record in heard.buffer))
    heard.flush()
    return {"parcel": np.array([pickle.dumps((events, notices))], object)}


def _unpacked(batch: Batch) -> Iterator[Any]:
    """The events. Their notices are given again here."""
    for events, notices in map(pickle.loads, batch["parcel"]):
        for notice in notices:
            logging.getLogger("jitney").warning("%s", notice)
        yield from events
