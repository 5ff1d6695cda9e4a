"""What a model's cache holds, and for whom: reserving, prefix reuse and checkpoints."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Int

from jitney.decode.rows import BURST
from jitney.engine.buckets import bucket
from jitney.engine.cache import copies, windows
from jitney.engine.cache.pages import NO_PAGE, Entries, Pages
from jitney.engine.edits import NO_EDITS, EditSet
from jitney.model.ops.base import Ops
from jitney.model.state import PAGE, Cache, State, StateSpec, pages_for

LEAST_PAGES = 32  # of a pool and of a page table, so that short turns share their programs
CHECKPOINTS = 3  # kept for a sequence: where its history ended, where it ended itself, and the one before
LOOP_TOKENS = BURST + PAGE  # more than one call of a decode loop feeds a row, also of a draft model


@dataclass(eq=False)
class CachedSequence:
    """One sequence's share of the cache. Only `CacheManager` writes `tokens` and `tables`."""

    tokens: list[int]  # exactly those that have been through the model
    tables: dict[Pages, Int[np.ndarray, "W"]]  # its page for each PAGE positions that it can reach, or NO_PAGE
    plan: list[int]  # what prefill is to bring `tokens` up to
    anchors: tuple[int, ...]  # lengths from which a later prompt is likely to go on, and whose windows therefore stay
    mark: int  # the length at which prefill is to take a checkpoint
    edits: EditSet  # under which its state is computed
    reserves: bool  # whether the sliding layers' pool keeps room for its window from the start
    replica: int = 0  # the copy of the model that holds it, on a mesh
    slot: int = 0  # among that replica's
    checkpoints: dict[int, Cache] = field(default_factory=dict)
    lost: bool = False  # the cache was dropped, and the owner has to open another sequence

    @property
    def unfilled(self) -> int:
        return max(0, len(self.plan) - len(self.tokens))


Seats = Sequence[CachedSequence | None]  # the first rows of a batch, of which some may be empty
_Lifted = dict[Pages, tuple[Int[np.ndarray, "N"], Cache]]  # some entries of a sequence's tables, and what they held


class CacheManager:
    """Open sequences are in use. Closed ones stay, up to `keep` sequences in all, until their pages are needed.

    Layers that see everything get their pages when a sequence is opened. Sliding layers have a free list of their own:
    they get pages just before a program writes them, and give them back as the window moves on.

    On a mesh, each replica computes some of a batch's rows, and holds only their sequences. One that is given a row of
    another replica moves there, and a prefix that another replica holds is copied rather than shared.
    """

    def __init__(
        self, spec: StateSpec, ops: Ops, run: Callable[..., Any], chunk: int, ring: int = 1, replicas: int = 1
    ) -> None:
        """`run` calls a jitted function on the cache's device. `chunk` is the most that prefill feeds a sequence."""
        self._spec, self._ops, self._run, self._chunk, self._ring = spec, ops, run, chunk, ring
        self._replicas = replicas
        self._open: list[CachedSequence] = []
        self._widths = {LEAST_PAGES}
        self.clear()

    def clear(self) -> None:
        """Drops the cache itself. After a failure nothing in it can be trusted, and it may have been donated."""
        for sequence in self._open:
            sequence.lost = True
        self._open = []
        self._closed: list[CachedSequence] = []
        self._slots = 0
        self.pages = Pages(tuple(pool.name for pool in self._spec.pools if not pool.window), self._replicas)
        self.window_pages = Pages(tuple(pool.name for pool in self._spec.pools if pool.window), self._replicas)
        self.arrays: Cache | None = None

    @property
    def sequences(self) -> int:
        return len(self._open) + len(self._closed)

    def forget(self) -> None:
        while self._closed:
            self._evict(self._closed[0])

    def awaits(self, tokens: list[int], edits: EditSet = NO_EDITS) -> bool:
        """Whether an open sequence is about to prefill a page or more of `tokens`."""
        coming = max((common_prefix(s.plan, tokens) for s in self._open if s.unfilled and s.edits == edits), default=0)
        return coming >= PAGE and coming >= PAGE + self._best(tokens, edits)[0]

    def open(
        self,
        plan: list[int],
        reach: int,
        *,
        mark: int = 0,
        keep: int = 1,
        edits: EditSet = NO_EDITS,
        reserves: bool = True,
    ) -> CachedSequence:
        """A sequence with room for `reach` positions, which holds as much of `plan` as the cache already does."""
        length, common, source = self._best(plan, edits)
        lists = [self.pages, self.window_pages] if self._spec.window else [self.pages]
        tables = {pages: np.full(pages_for(reach), NO_PAGE, np.int32) for pages in lists}
        anchors, mark = (common, mark), mark if self._spec.recurrent else 0
        sequence, lifted = CachedSequence(plan[:length], tables, plan, anchors, mark, edits, reserves), {}
        home = source.replica if source else 0
        sequence.replica = min(range(self._replicas), key=lambda replica: (len(self._on(replica)), replica != home))
        if source:
            for pages, table in tables.items():
                table[: pages_for(length)] = pages.share(source.tables[pages][: pages_for(length)])
            sequence.checkpoints = {at: saved for at, saved in source.checkpoints.items() if at <= length}
            self._slide(sequence)
            lifted = self._lift(sequence) if sequence.replica != home else {}
            if source in self._closed and length == len(source.tokens):
                self._evict(source)
        while self._closed and self.sequences >= keep:
            self._evict(self._closed[0])
        self._settle(sequence, lifted, sequence.checkpoints.get(length))
        return sequence

    def extend(self, sequence: CachedSequence, tokens: Sequence[int]) -> None:
        """Notes that a program has fed the sequence these tokens."""
        sequence.tokens += tokens
        for table in sequence.tables.values():
            assert not tokens or table[(len(sequence.tokens) - 1) // PAGE] != NO_PAGE, "`state` was told of fewer"
        self._slide(sequence)
        if len(sequence.tokens) == sequence.mark:
            self._checkpoint(sequence)

    def close(self, sequence: CachedSequence, *, reusable: bool = True) -> None:
        """Returns the pages that the sequence did not fill, and keeps the rest for a later prompt."""
        if sequence.lost:
            return
        if not reusable:
            sequence.tokens = []
        self._open.remove(sequence)
        self._checkpoint(sequence)
        for pages, table in sequence.tables.items():
            pages.release(table, slice(pages_for(len(sequence.tokens)), None))
        if sequence.tokens:
            self._closed.append(sequence)

    def state(self, seats: Seats, rows: int, ahead: Any = LOOP_TOKENS, reach: int = 0) -> State:
        """The sequences as rows of a batch, each with pages for `ahead` more tokens (one number, or `[B]`).

        The page table is wide enough for them, and for `reach` positions. A program consumes the state, and
        `update` takes the cache back.
        """
        seated = {row: sequence for row, sequence in enumerate(seats) if sequence}
        self._move({sequence: row // -(-rows // self._replicas) for row, sequence in seated.items()})
        if self._spec.window:
            self._provide(seated, np.broadcast_to(ahead, rows).tolist())
        width = self.width(list(seated.values()), reach)
        tables = {pages: np.zeros((rows, width), np.int32) for pages in (self.pages, self.window_pages)}
        slots, lengths = np.zeros(rows, np.int32), np.zeros(rows, np.int32)
        for row, sequence in seated.items():
            slots[row], lengths[row] = sequence.slot, len(sequence.tokens)
            for pages, table in sequence.tables.items():
                tables[pages][row, : len(table)] = np.maximum(table, 0) // self._replicas
        sliding = dict.fromkeys(self.window_pages.pools, tables[self.window_pages])
        return State(self.arrays, tables[self.pages], slots, lengths, sliding, self._replicas)  # type: ignore[arg-type]

    def width(self, sequences: Sequence[CachedSequence], reach: int = 0) -> int:
        """The number of pages in a page table for these sequences. Each width compiles its own programs."""
        needed = bucket(max(pages_for(reach), *(len(each.tables[self.pages]) for each in sequences)), LEAST_PAGES)
        if self._ops.shape_invariant:  # a wider table is then as good, so one that has been compiled for serves
            needed = min((width for width in self._widths if width >= needed), default=needed)
            self._widths.add(needed)
        return needed

    def update(self, state: State) -> None:
        self.arrays = state.cache

    def _best(self, tokens: list[int], edits: EditSet) -> tuple[int, int, CachedSequence | None]:
        """How many of `tokens` can be reused, the most that any sequence has in common with them, and the source."""
        alike = [other for other in self._closed + self._open if other.edits == edits] if tokens else []
        shared = [(common_prefix(other.tokens, tokens), other) for other in alike]
        usable = ((self._resumable(other, common), other) for common, other in shared)
        length, source = max(usable, key=lambda pair: pair[0], default=(0, None))
        return length, max((common for common, _ in shared), default=0), source

    def _resumable(self, sequence: CachedSequence, common: int) -> int:
        """The greatest length up to `common` for which it still has all the state."""
        lengths = [at for at in sequence.checkpoints if at <= common] if self._spec.recurrent else [common]
        if self._spec.window:
            held = sequence.tables[self.window_pages] != NO_PAGE
            found = [windows.longest_resumable(held, self._spec.window, length) for length in lengths]
            lengths = [length for length in found if length in lengths or not self._spec.recurrent]
        return max(lengths, default=0)

    def _checkpoint(self, sequence: CachedSequence) -> None:
        """Copies the recurrent state, which no shorter length can be recovered from."""
        length = len(sequence.tokens)
        if self._spec.recurrent and length and length not in sequence.checkpoints:
            saved = self._run(copies.snapshot, self.arrays, *self._entry(sequence))
            sequence.checkpoints = dict(list((sequence.checkpoints | {length: saved}).items())[-CHECKPOINTS:])

    def _entry(self, sequence: CachedSequence) -> tuple[Any, Any]:
        """Where its recurrent state is now."""
        return np.full((1, 1), sequence.replica * self._slots + sequence.slot, np.int32), np.int32(len(sequence.tokens))

    def _on(self, replica: int) -> list[CachedSequence]:
        return [sequence for sequence in self._open if sequence.replica == replica]

    def _settle(self, sequence: CachedSequence, lifted: _Lifted, recurrent: Cache | None) -> None:
        """Opens it on its replica: with a slot, its pages, and the state that it brings."""
        neighbours, length = self._on(sequence.replica), len(sequence.tokens)
        sequence.slot = min(set(range(len(neighbours) + 1)) - {other.slot for other in neighbours})
        self._make_room(sequence.replica, lambda: self._needs(sequence, lifted), sequence.slot + 1)
        self._open.append(sequence)
        for pages, table in sequence.tables.items():
            if shared := self._shared_last_page(pages, table, length):
                lifted |= {pages: self._lift_entries(pages, table, np.array(shared))}
        for pages, (entries, contents) in lifted.items():
            table = sequence.tables[pages]
            pages.fill(table, sequence.replica, entries)
            self.arrays = self._run(copies.write_pages, self.arrays, _places(pages, table[entries]), contents)
        self.pages.fill(sequence.tables[self.pages], sequence.replica)
        if recurrent:
            self.arrays = self._run(copies.restore, self.arrays, *self._entry(sequence), recurrent)

    def _move(self, homes: dict[CachedSequence, int]) -> None:
        """All leave before any arrives, so that sequences which trade places need no more room."""
        leaving = []
        for sequence in (sequence for sequence, home in homes.items() if sequence.replica != home):
            stateful = self._spec.recurrent and sequence.tokens
            recurrent = self._run(copies.snapshot, self.arrays, *self._entry(sequence)) if stateful else None
            leaving.append((sequence, self._lift(sequence), recurrent))
            self._open.remove(sequence)
            sequence.replica = homes[sequence]
        for arrival in leaving:
            self._settle(*arrival)

    def _lift(self, sequence: CachedSequence) -> _Lifted:
        """Gives back all its pages, and returns copies of those that it has written."""
        lifted = {}
        for pages, table in sequence.tables.items():
            if len(written := np.flatnonzero(table[: pages_for(len(sequence.tokens))] != NO_PAGE)):
                lifted[pages] = self._lift_entries(pages, table, written)
            pages.release(table)
        return lifted

    def _lift_entries(self, pages: Pages, table: Entries, entries: Entries) -> tuple[Entries, Cache]:
        contents = self._run(copies.read_pages, self.arrays, _places(pages, table[entries]), pools=pages.pools)
        pages.release(table, entries)
        return entries, contents

    def _slide(self, sequence: CachedSequence) -> None:
        if self._spec.window:
            table, length = sequence.tables[self.window_pages], len(sequence.tokens)
            seen = windows.seen_from((length, *sequence.anchors), self._spec.window, len(table))
            self.window_pages.release(table, np.flatnonzero(~seen[: length // PAGE]))

    def _provide(self, seated: dict[int, CachedSequence], ahead: list[int]) -> None:
        ends: dict[CachedSequence, int] = {}  # a sequence may fill several rows
        for row, sequence in seated.items():
            ends[sequence] = max(ends.get(sequence, 0), pages_for(len(sequence.tokens) + ahead[row]))
        for sequence, end in ends.items():
            part = sequence.tables[self.window_pages][len(sequence.tokens) // PAGE : end]
            self._make_room(sequence.replica, {self.window_pages: int((part == NO_PAGE).sum())}.copy, self._slots)
            self.window_pages.fill(part, sequence.replica)

    def _needs(self, new: CachedSequence, lifted: _Lifted) -> dict[Pages, int]:
        """The free pages that let a new sequence and those open beside it run to their ends in pools of one size."""
        needs = {
            pages: len(self._shared_last_page(pages, table, len(new.tokens))) for pages, table in new.tables.items()
        }
        needs[self.pages] += int((new.tables[self.pages] == NO_PAGE).sum())
        for sequence in [*self._on(new.replica), new] if self._spec.window and new.reserves else []:
            table = sequence.tables[self.window_pages]
            anchored = int(windows.seen_from(sequence.anchors, self._spec.window, len(table)).sum())
            most = min(
                len(table), anchored + windows.most_moving_pages(self._spec.window, max(self._chunk, LOOP_TOKENS))
            )
            needs[self.window_pages] += max(0, most - int((table != NO_PAGE).sum()))
        return needs | {pages: max(needs[pages], len(entries)) for pages, (entries, _) in lifted.items()}

    def _shared_last_page(self, pages: Pages, table: Entries, length: int) -> list[int]:
        """The entry in which a sequence of `length` tokens goes on writing, if that page is another's too."""
        entry = max(0, length - self._spec.rewrites) // PAGE
        return [entry] if entry * PAGE < length and table[entry] != NO_PAGE and pages.is_shared(table[entry]) else []

    def _make_room(self, replica: int, needs: Callable[[], dict[Pages, int]], slots: int) -> None:
        """Evicts a replica's closed sequences until it has so many free pages, and only then grows the cache."""
        closed = [sequence for sequence in self._closed if sequence.replica == replica]
        while closed and any(count > pages.free(replica) for pages, count in needs().items()):
            self._evict(closed.pop(0))
        wanted = {pages: pages.capacity - pages.free(replica) + count for pages, count in needs().items()}
        sizes = {pages: max(pages.capacity, pool_size(count)) for pages, count in wanted.items()}
        slots = max(self._slots, bucket(slots)) if self._spec.recurrent else 0
        if slots == self._slots and all(size == pages.capacity for pages, size in sizes.items()):
            return
        for pages, size in sizes.items():
            pages.grow(size)
        self._slots = slots
        each = {"pages": self.pages.capacity, "window_pages": self.window_pages.capacity, "slots": slots}
        shape = {"spec": self._spec, **{name: size * self._replicas for name, size in each.items()}}
        if self.arrays is None or not (self.pages.used or self._open):
            self.arrays = None  # freed before its successor is allocated
            self.arrays = self._run(copies.empty, dtype=np.dtype(self._ops.cache_dtype), ring=self._ring, **shape)
        else:
            self.arrays = self._run(copies.grown, self.arrays, replicas=self._replicas, **shape)

    def _evict(self, sequence: CachedSequence) -> None:
        self._closed.remove(sequence)
        for pages, table in sequence.tables.items():
            pages.release(table)


def pool_size(pages: int) -> int:
    return bucket(pages, LEAST_PAGES)


def _places(pages: Pages, entries: Entries) -> Entries:
    """Repeats the last, so that few programs serve every count."""
    return np.pad(pages.places(entries), (0, bucket(len(entries)) - len(entries)), "edge")


def common_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
