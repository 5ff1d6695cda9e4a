"""Which pages a sequence needs of the layers that see only the last `window` positions."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Bool

from jitney.decode.rows import BURST
from jitney.model.state import PAGE, pages_for

# Positions kept before a window, so that a prompt that parts from the sequence a little earlier can still reuse it.
# A stop string, for one, leaves up to a burst of tokens in the cache that the turn did not return.
MARGIN = BURST


def seen_from(lengths: Iterable[int], window: int, pages: int) -> Bool[np.ndarray, "pages"]:
    """The pages from which a sequence can go on at each of `lengths`."""
    seen = np.zeros(pages, bool)
    for length in lengths:
        seen[max(0, length - window - MARGIN) // PAGE : pages_for(length)] = True
    return seen


def most_moving_pages(window: int, ahead: int) -> int:
    """The most that a sequence's own end needs, while a program feeds it `ahead` tokens."""
    return pages_for(window + MARGIN + ahead) + 1


def longest_resumable(held: Bool[np.ndarray, "pages"], window: int, length: int) -> int:
    """The greatest length up to `length` whose window is all in the pages that are `held`."""
    while True:
        first = max(0, length - window + 1) // PAGE
        missing = np.flatnonzero(~held[first : pages_for(length)])
        if not missing.size:
            return length
        length = int(first + missing[0]) * PAGE
