"""How much memory the cache takes, from a model's configuration alone."""

import math

from jitney.engine.buckets import ACCELERATOR_CHUNK, CPU_CHUNK
from jitney.engine.cache.manager import CHECKPOINTS, pool_size
from jitney.engine.cache.windows import most_moving_pages
from jitney.model.state import PAGE, StateSpec, pages_for

ANCHORS = 2  # the windows that a sequence keeps besides the one at its end


def sequence_bytes(spec: StateSpec, positions: int, *, recurrent: bool = True) -> int:
    """The most that one sequence takes of a float32 cache that it shares with others, on any device."""
    return _bytes(spec, *_pages(spec, positions, ACCELERATOR_CHUNK), 4, recurrent)


def session_bytes(spec: StateSpec, positions: int, itemsize: int) -> int:
    """The most that a session on a CPU allocates for one sequence, with keys and values of `itemsize` bytes."""
    pages, window_pages = map(pool_size, _pages(spec, positions, CPU_CHUNK))
    return _bytes(spec, pages, window_pages, itemsize, True)


def _pages(spec: StateSpec, positions: int, chunk: int) -> tuple[int, int]:
    """Of the layers that see everything and of the sliding ones, if the sequence is fed `chunk` tokens at a time."""
    pages = pages_for(positions)
    return pages, min(pages, most_moving_pages(spec.window, chunk) + ANCHORS * most_moving_pages(spec.window, 0))


def _bytes(spec: StateSpec, pages: int, window_pages: int, itemsize: int, recurrent: bool) -> int:
    values = sum(
        (window_pages if pool.window else pages) * pool.layers * pool.kv_heads * (pool.key_size + pool.value_size)
        for pool in spec.pools
    )
    state = sum(layers * math.prod(shape) for _, layers, shape in spec.recurrent) if recurrent else 0
    return itemsize * PAGE * values + 4 * (1 + CHECKPOINTS) * state
