"""The free list of the KV pools."""

import heapq
from typing import Any

import numpy as np
from jaxtyping import Int

from jitney.model.errors import ComputeError

NO_PAGE = -1
Entries = Int[np.ndarray, "N"]  # of a page table, or a view of some of them


class Pages:
    """Counts the sequences that hold each page. The `pools` that it serves give a page the same number."""

    def __init__(self, pools: tuple[str, ...] = ()) -> None:
        self.pools = pools
        self._holders: list[int] = []
        self._free: list[int] = []  # a heap, so that a sequence's pages tend to be neighbours in memory

    @property
    def capacity(self) -> int:
        return len(self._holders)

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def used(self) -> int:
        return self.capacity - self.free

    def grow(self, capacity: int) -> None:
        self._free.extend(range(self.capacity, capacity))
        self._holders.extend([0] * (capacity - self.capacity))

    def fill(self, entries: Entries) -> None:
        """Gives a free page to each entry that has none."""
        empty = np.flatnonzero(entries == NO_PAGE)
        if len(empty) > self.free:
            raise ComputeError(f"the cache is out of pages: {len(empty)} are needed and {self.free} are free")
        entries[empty] = self.share(np.array([heapq.heappop(self._free) for _ in empty], np.int32))

    def share(self, entries: Entries) -> Entries:
        for page in entries[entries != NO_PAGE].tolist():
            self._holders[page] += 1
        return entries

    def release(self, entries: Entries, which: Any = ...) -> None:
        """Empties `entries[which]`."""
        chosen = entries[which]
        for page in chosen[chosen != NO_PAGE].tolist():
            self._holders[page] -= 1
            if not self._holders[page]:
                heapq.heappush(self._free, page)
        entries[which] = NO_PAGE

    def is_shared(self, page: int) -> bool:
        return self._holders[page] > 1
