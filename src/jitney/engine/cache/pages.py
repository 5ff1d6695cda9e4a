"""The free list of the KV pools."""

import heapq
from typing import Any

import numpy as np
from jaxtyping import Int

from jitney.model.errors import ComputeError

NO_PAGE = -1
Entries = Int[np.ndarray, "N"]  # of a page table, or a view of some of them


class Pages:
    """Counts the sequences that hold each page. The `pools` that it serves give a page the same number.

    On a mesh each of the `replicas` has `capacity` pages. Page `p` is page `p // replicas` of replica `p % replicas`.
    """

    def __init__(self, pools: tuple[str, ...] = (), replicas: int = 1) -> None:
        self.pools, self._replicas = pools, replicas
        self._holders: list[int] = []
        # Heaps, so that a sequence's pages tend to be neighbours in memory.
        self._free: list[list[int]] = [[] for _ in range(replicas)]

    @property
    def capacity(self) -> int:
        return len(self._holders) // self._replicas

    @property
    def used(self) -> int:
        return len(self._holders) - sum(map(len, self._free))

    def free(self, replica: int = 0) -> int:
        return len(self._free[replica])

    def grow(self, capacity: int) -> None:
        for page in range(len(self._holders), capacity * self._replicas):
            self._free[page % self._replicas].append(page)
            self._holders.append(0)

    def places(self, entries: Entries) -> Entries:
        """Where the pages are in a whole pool, which has one replica's after another's."""
        return entries % self._replicas * self.capacity + entries // self._replicas

    def fill(self, entries: Entries, replica: int = 0, which: Any = ...) -> None:
        """Gives a free page to each of `entries[which]` that has none."""
        chosen, free = np.arange(len(entries))[which], self._free[replica]
        empty = chosen[entries[chosen] == NO_PAGE]
        if len(empty) > len(free):
            raise ComputeError(f"the cache is out of pages: {len(empty)} are needed and {len(free)} are free")
        entries[empty] = self.share(np.array([heapq.heappop(free) for _ in empty], np.int32))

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
                heapq.heappush(self._free[page % self._replicas], page)
        entries[which] = NO_PAGE

    def is_shared(self, page: int) -> bool:
        return self._holders[page] > 1
