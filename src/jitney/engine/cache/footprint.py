"""How much memory the cache takes, from a model's configuration alone."""

import math

from jitney.engine.cache.windows import most_moving_pages
from jitney.model.state import PAGE, StateSpec, pages_for

ANCHORS = 2  # the windows that a sequence keeps besides the one at its end


def cache_bytes(spec: StateSpec, positions: int, itemsize: int = 4, *, chunk: int = 512, slots: int = 1) -> int:
    """The most that a sequence of so many positions holds, if it is fed `chunk` at a time.

    `itemsize` is that of keys and values, and `slots` counts its copies of the recurrent state.
    """
    pages = pages_for(positions)
    sliding = min(pages, most_moving_pages(spec.window, chunk) + ANCHORS * most_moving_pages(spec.window, 0))
    values = sum(
        (sliding if pool.window else pages) * PAGE * pool.layers * pool.kv_heads * (pool.key_size + pool.value_size)
        for pool in spec.pools
    )
    return itemsize * values + 4 * slots * sum(layers * math.prod(shape) for _, layers, shape in spec.recurrent)
