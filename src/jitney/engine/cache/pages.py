"""The free list of the KV pool."""

import heapq
from collections.abc import Iterable

from jitney.model.errors import ComputeError


class Pages:
    """Counts the sequences that hold each page."""

    def __init__(self) -> None:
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

    def take(self, count: int) -> list[int]:
        if count > self.free:
            raise ComputeError(f"the cache is out of pages: {count} are needed and {self.free} are free")
        return self.share([heapq.heappop(self._free) for _ in range(count)])

    def share(self, pages: list[int]) -> list[int]:
        for page in pages:
            self._holders[page] += 1
        return pages

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                heapq.heappush(self._free, page)

    def is_shared(self, page: int) -> bool:
        return self._holders[page] > 1
