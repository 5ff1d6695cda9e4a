"""A job on a mesh of several processes. All run it in step; the first decides what is to be done, and writes."""

import json
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from jax.experimental.multihost_utils import broadcast_one_to_all

from jitney.jobs.journal import Header
from jitney.jobs.source import JobInput, UnreadableInput
from jitney.jobs.task import Event, Executor, OutputBlock, Share, Task, run_here
from jitney.model.errors import JitneyError


@contextmanager
def leading(whole: JobInput) -> Iterator[Executor]:
    """The first process's executor. The others hear the plan once it has passed its checks, or hear that it has not."""
    announced = False

    def run(task: Task, earlier: Header | None, shares: Sequence[Share]) -> Generator[Event, None, None]:
        nonlocal announced
        events = run_here(task, earlier, shares)
        yield next(events)
        # Each process may have the files in a place of its own.
        places = {file.path: at for at, file in enumerate(whole.files)}
        plan = [
            ([places[file.path] for file in share.input.files], share.input.part, share.input.format_1, share.done)
            for share in shares
        ]
        announced = True
        _broadcast({"earlier": earlier, "shares": plan})
        yield from events

    refused = True
    try:
        yield run
        refused = False
    finally:
        if not announced:
            _broadcast(None if refused else {"earlier": None, "shares": []})


def follow(task: Task, whole: JobInput) -> None:
    task.open(None).report()  # hashes the model while the first process does
    plan = _broadcast(None)
    if plan is None:
        raise JitneyError("the first process refused the job, and says why")
    shares = [
        Share(replace(whole, files=tuple(whole.files[at] for at in files), part=tuple(part), format_1=format_1), done)
        for files, part, format_1, done in plan["shares"]
    ]
    for event in run_here(task, plan["earlier"], shares):
        if isinstance(event, OutputBlock) and event.bad:
            raise JitneyError(event.bad)
        if isinstance(event, UnreadableInput) and not task.keep_going:
            raise event


def _broadcast(value: Any) -> Any:
    """The first process's value."""
    data = np.frombuffer(json.dumps(value).encode(), np.uint8).astype(np.int32)
    data = np.resize(data, int(broadcast_one_to_all(np.int32(len(data)))))
    return json.loads(np.asarray(broadcast_one_to_all(data), np.uint8).tobytes())
