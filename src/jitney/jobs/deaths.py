"""Gives up on work that kills every Ray process that takes it. Ray Data would try it again for ever.

Ray's own limit on retries would not say which work it was, and would also count deaths against the work that was only
waiting in the same worker's queue. So the work is noted, before it begins, where the note outlives the process.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from jitney.model.errors import ComputeError

MOST_DEATHS = 3


@contextmanager
def counted(work: str) -> Iterator[None]:
    """`work` describes it to the user, and tells it from the rest of the job."""
    key, get, put, delete = _note(work)
    if (deaths := int(get(key) or 0)) >= MOST_DEATHS:
        delete(key)
        raise ComputeError(
            f"{deaths} of Ray's workers in turn have died while {work}. The usual cause is a lack of memory: try fewer "
            "--workers or a smaller --batch-size. What is done is kept: the same command resumes"
        )
    put(key, str(deaths + 1))
    yield
    delete(key)


def _note(work: str) -> tuple[str, Callable[..., Any], Callable[..., Any], Callable[..., Any]]:
    """Its key in the cluster's own store, and the calls that get, put and delete it."""
    import ray
    from ray.experimental import internal_kv as store

    key = f"jitney {ray.get_runtime_context().get_job_id()} {work!a}"
    return key, store._internal_kv_get, store._internal_kv_put, store._internal_kv_del
