"""The executor of `--engine ray`: a Ray Data pipeline that reads the inputs in chunks and maps workers over them.

The results come back in order to the process that began the job, which alone writes. So a worker holds nothing that
can be lost, and Ray's own retries are all that a lost one needs.
"""

import logging
import math
import os
import pickle
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from logging.handlers import BufferingHandler
from typing import Any

import numpy as np

from jitney.data.records import Record
from jitney.jobs.journal import Header
from jitney.jobs.source import UnreadableInput
from jitney.jobs.tally import Tally
from jitney.jobs.task import FAR_ALONG, Event, RowWorker, Share, Task
from jitney.model.errors import ComputeError, JitneyError

CHUNK_CHARACTERS = 2**14  # for a CPU, where it is some seconds of a small model's work
ACCELERATOR_CHUNKS = 32  # of those make one for a GPU or TPU
READERS = 2
READ_AHEAD_BYTES = 2**28
# For a cluster that is started here. It listens on loopback only, which is Ray's default on macOS.
_OWN_CLUSTER = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

Batch = dict[str, np.ndarray]


@dataclass(frozen=True)
class _Chunk:
    name: str
    records: list[tuple[int, Record]]


@dataclass(frozen=True)
class RayExecutor:
    workers: int | None = None  # by default one for each accelerator, or else for each machine
    device: str = "auto"
    threads: int | None = None

    def __call__(self, task: Task, earlier: Header | None, shares: Sequence[Share]) -> Generator[Event, None, None]:
        with _cluster() as ray:
            try:
                for batch in self._pipeline(ray, task, earlier, shares).iter_batches(
                    batch_size=None, prefetch_batches=0
                ):
                    for event, notices in map(pickle.loads, batch["event"]):
                        for notice in notices:
                            logging.getLogger("jitney").warning("%s", notice)
                        if isinstance(event, Exception) and not isinstance(event, UnreadableInput):
                            raise event
                        yield event
            except ray.exceptions.RayError as error:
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
        # The first item only asks a worker what it is.
        items = [{"share": pickle.dumps(share)} for share in (None, *shares)]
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
                batch_size=None,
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


@contextmanager
def _cluster() -> Iterator[Any]:
    """The one that `RAY_ADDRESS` names, or that runs on this machine, or else a new one."""
    is_own = "RAY_ADDRESS" not in os.environ and not os.path.exists(_latest_cluster())
    for name, value in _OWN_CLUSTER.items() if is_own else ():
        os.environ.setdefault(name, value)
    try:
        import ray
        import ray.data
    except ImportError:
        raise JitneyError("--engine ray needs Ray: pip install 'jitney[ray]'") from None
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    try:
        ray.init(include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise JitneyError(f"cannot join the Ray cluster: {error}") from error
    try:
        yield ray
    finally:
        ray.shutdown()


def _latest_cluster() -> str:
    """Where `ray start` leaves its address."""
    return os.path.join(
        os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp", "ray", "ray_current_cluster"
    )


def _read(batch: Batch, most_rows: int, most_characters: int) -> Iterator[Batch]:
    def events(share: Share | None) -> Iterator[Event | _Chunk]:
        if share is None:
            yield _Chunk("", [])
            return
        try:
            yield (source := share.input.surveyed())
            for records in _chunks(source.records(share.done), most_rows, most_characters):
                yield _Chunk(source.name, records)
        except UnreadableInput as error:
            yield error
        else:
            yield None

    with _heard() as notices:
        for share in map(pickle.loads, batch["share"]):
            yield from (_packed(event, notices) for event in events(share))


def _chunks(records: Iterable[tuple[int, Record]], rows: int, characters: int) -> Iterator[list[tuple[int, Record]]]:
    """Where one ends depends only on where it starts, so a resumed job forms the same."""
    chunk, size = [], 0
    for number, record in records:
        chunk.append((number, record))
        size += len(repr(record.fields))
        if len(chunk) >= rows or size >= characters:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


class _ChunkWorker:
    """Lives as long as the job. It turns chunks into blocks, and passes the reader's other events on."""

    def __init__(self, task: Task, earlier: Header | None, threads: int | None) -> None:
        self._task, self._earlier, self._threads = task, earlier, threads

    def __call__(self, batch: Batch) -> Iterator[Batch]:
        for event, earlier_notices in map(pickle.loads, batch["event"]):
            with _heard() as notices:
                try:
                    worker = self._worker  # whatever comes first, so that all workers load at once
                    event = _worked(worker, event) if isinstance(event, _Chunk) else event
                except (JitneyError, ComputeError) as error:
                    event = error
                yield _packed(event, notices, earlier_notices)

    @cached_property
    def _worker(self) -> RowWorker:
        return self._task.open(self._earlier, threads=self._threads)


def _worked(worker: RowWorker, chunk: _Chunk) -> Event:
    blocks = list(worker.blocks(chunk.records, FAR_ALONG, chunk.name))
    if not blocks:
        return worker.report()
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


def _packed(event: object, heard: BufferingHandler, earlier: Sequence[str] = ()) -> Batch:
    notices = [*earlier, *dict.fromkeys(record.getMessage() for record in heard.buffer)]
    heard.flush()
    return {"event": np.array([pickle.dumps((event, notices))], object)}
