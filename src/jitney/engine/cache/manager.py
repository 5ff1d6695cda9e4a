"""What a model's cache holds, and for whom: reserving, prefix reuse and checkpoints."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from jax.typing import DTypeLike

from jitney.engine.cache import copies
from jitney.engine.cache.pages import Pages
from jitney.engine.device.programs import Programs, bucket
from jitney.model.state import PAGE, Cache, State, StateSpec, pages_for

LEAST_PAGES = 32  # of a pool and of a page table, so that short turns share their programs
CHECKPOINTS = 3  # kept for a sequence: where its history ended, where it ended itself, and the one before


@dataclass(eq=False)
class CachedSequence:
    """One sequence's share of the cache."""

    tokens: list[int]  # exactly those that have been through the model; only `CacheManager` writes them
    pages: list[int]
    slot: int
    plan: list[int]  # what prefill is to bring `tokens` up to
    mark: int = 0  # the length at which prefill is to take a checkpoint
    checkpoints: dict[int, copies.Snapshot] = field(default_factory=dict)
    lost: bool = False  # the cache was dropped, and the owner has to open another sequence

    @property
    def unfilled(self) -> int:
        return max(0, len(self.plan) - len(self.tokens))


class CacheManager:
    """Open sequences are in use. Closed ones stay, up to `keep` sequences in all, until their pages are needed."""

    def __init__(self, spec: StateSpec, dtype: DTypeLike, programs: Programs, ring: int = 1) -> None:
        self._spec, self._dtype, self._programs, self._ring = spec, np.dtype(dtype), programs, ring
        self._open: list[CachedSequence] = []
        self.clear()

    def clear(self) -> None:
        """Drops the cache itself. After a failure nothing in it can be trusted, and it may have been donated."""
        for sequence in self._open:
            sequence.lost = True
        self._open = []
        self._closed: list[CachedSequence] = []
        self._slots = 0
        self.pages = Pages()
        self.arrays: Cache | None = None

    @property
    def sequences(self) -> int:
        return len(self._open) + len(self._closed)

    def forget(self) -> None:
        while self._closed:
            self._evict(self._closed[0])

    def awaits(self, tokens: list[int]) -> bool:
        """Whether an open sequence is about to prefill a page or more of `tokens`."""
        coming = max((common_prefix(s.plan, tokens) for s in self._open if s.unfilled), default=0)
        return coming >= PAGE and coming >= PAGE + self._best(tokens)[0]

    def open(self, plan: list[int], reach: int, *, mark: int = 0, keep: int = 1) -> CachedSequence:
        """A sequence with pages for `reach` positions, which holds as much of `plan` as the cache already does."""
        length, source = self._best(plan)
        pages = self.pages.share(source.pages[: pages_for(length)]) if source else []
        checkpoints = {at: saved for at, saved in source.checkpoints.items() if at <= length} if source else {}
        if source in self._closed and length == len(source.tokens):
            self._evict(source)

        def needed() -> int:
            return pages_for(reach) - len(pages) + (length % PAGE > 0 and self.pages.is_shared(pages[-1]))

        while self._closed and (self.sequences >= keep or needed() > self.pages.free):
            self._evict(self._closed[0])
        slot = min(set(range(len(self._open) + 1)) - {sequence.slot for sequence in self._open})
        self._make_room(self.pages.used + needed(), slot + 1)

        if length % PAGE and self.pages.is_shared(pages[-1]):
            shared, pages[-1] = pages[-1], self.pages.take(1)[0]
            contents = self._programs.run(copies.read_page, self.arrays, np.int32(shared))
            self.arrays = self._programs.run(copies.write_page, self.arrays, np.int32(pages[-1]), contents)
            self.pages.release([shared])
        pages += self.pages.take(pages_for(reach) - len(pages))
        if length and self._spec.recurrent:
            place = np.int32(slot), np.int32(length)
            self.arrays = self._programs.run(copies.restore, self.arrays, *place, checkpoints[length])
        sequence = CachedSequence(plan[:length], pages, slot, plan, mark if self._spec.recurrent else 0, checkpoints)
        self._open.append(sequence)
        return sequence

    def close(self, sequence: CachedSequence, *, reusable: bool = True) -> None:
        """Returns the pages that the sequence did not fill, and keeps the rest for a later prompt."""
        if sequence.lost:
            return
        if not reusable:
            sequence.tokens = []
        self._open.remove(sequence)
        self._checkpoint(sequence)
        self.pages.release(sequence.pages[pages_for(len(sequence.tokens)) :])
        del sequence.pages[pages_for(len(sequence.tokens)) :]
        if sequence.tokens:
            self._closed.append(sequence)

    def extend(self, sequence: CachedSequence, tokens: Sequence[int]) -> None:
        """Notes that a program has fed the sequence these tokens."""
        sequence.tokens += tokens
        if len(sequence.tokens) == sequence.mark:
            self._checkpoint(sequence)

    def _checkpoint(self, sequence: CachedSequence) -> None:
        """Copies the recurrent state, which no shorter length can be recovered from."""
        length = len(sequence.tokens)
        if self._spec.recurrent and length and length not in sequence.checkpoints:
            saved = self._programs.run(copies.snapshot, self.arrays, np.int32(sequence.slot), np.int32(length))
            sequence.checkpoints = dict(list((sequence.checkpoints | {length: saved}).items())[-CHECKPOINTS:])

    def state(self, sequences: Sequence[CachedSequence], rows: int) -> State:
        """The sequences as the first rows of a batch. A program consumes it, and `update` takes the cache back."""
        assert self.arrays is not None
        table = np.zeros((rows, self.width(sequences)), np.int32)
        slots, lengths = np.zeros(rows, np.int32), np.zeros(rows, np.int32)
        for row, sequence in enumerate(sequences):
            table[row, : len(sequence.pages)], slots[row], lengths[row] = (
                sequence.pages,
                sequence.slot,
                len(sequence.tokens),
            )
        return State(self.arrays, table, slots, lengths)  # type: ignore[arg-type]

    def width(self, sequences: Sequence[CachedSequence]) -> int:
        """The number of pages in a page table for these sequences."""
        return bucket(max(len(sequence.pages) for sequence in sequences), LEAST_PAGES)

    def update(self, state: State) -> None:
        self.arrays = state.cache

    def _best(self, tokens: list[int]) -> tuple[int, CachedSequence | None]:
        def usable(sequence: CachedSequence) -> int:
            common = common_prefix(sequence.tokens, tokens)
            return (
                max((at for at in sequence.checkpoints if at <= common), default=0) if self._spec.recurrent else common
            )

        found = ((usable(sequence), sequence) for sequence in self._closed + self._open)
        return max(found, key=lambda pair: pair[0], default=(0, None))

    def _evict(self, sequence: CachedSequence) -> None:
        self._closed.remove(sequence)
        self.pages.release(sequence.pages)

    def _make_room(self, pages: int, slots: int) -> None:
        pages = max(self.pages.capacity, bucket(pages, LEAST_PAGES))
        slots = max(self._slots, bucket(slots)) if self._spec.recurrent else 0
        if (pages, slots) == (self.pages.capacity, self._slots):
            return
        if self.arrays is None or not (self.pages.used or self._open):
            self.arrays = None  # freed before its successor is allocated
            sizes = {"pages": pages, "slots": slots, "ring": self._ring}
            self.arrays = self._programs.run(copies.empty, spec=self._spec, dtype=self._dtype, **sizes)
        else:
            self.arrays = self._programs.run(copies.grown, self.arrays, pages=pages, slots=slots)
        self.pages.grow(pages)
        self._slots = slots


def common_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
