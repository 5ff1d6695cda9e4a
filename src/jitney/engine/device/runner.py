"""One model at one precision on one placement. Every forward of the product is a call of a `Runner`."""

import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jitney.decode.loop import prefill
from jitney.engine.cache.manager import LOOP_TOKENS, CachedSequence, CacheManager, Seats
from jitney.engine.device.placement import Placement
from jitney.engine.device.programs import Programs
from jitney.engine.edits import NO_EDITS, EditSet
from jitney.model.network import Network, Weights, with_edits
from jitney.model.ops.base import Precision
from jitney.model.taps import Edits

PREFILL_ROWS = 4
_on_device = jax.jit(lambda arrays: arrays)


@dataclass(frozen=True)
class Interval:
    """Readings of `time.perf_counter`."""

    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


class Runner:
    def __init__(
        self,
        network: Network,
        weights: Weights,
        placement: Placement,
        precision: Precision,
        ring: int = 1,
        programs: Programs | None = None,
    ) -> None:
        """`weights` are already on `placement`."""
        self.network, self.weights, self.placement = network, weights, placement
        self.ops = placement.ops(precision)
        self.programs = programs or Programs(placement)
        self._chunk_tokens = placement.pass_tokens // placement.replicas
        self.cache = CacheManager(
            network.state_spec, self.ops, self.programs.run, self._chunk_tokens, ring, placement.replicas
        )
        self._placed: tuple[EditSet, Edits] = NO_EDITS, ()  # the latest edits, and their copy on the device
        self.draft: Runner | None = None  # a draft model's, which shares these programs

    def compile(self, program: Any, sequences: Seats, rows: int, *inputs: Any, **options: Hashable) -> Any:
        return self._compiled(program, self._edited(sequences), self.cache.state(sequences, rows), *inputs, **options)

    def run(
        self,
        program: Any,
        sequences: Seats,
        rows: int,
        *inputs: Any,
        offsets: Any = 0,
        ahead: Any = LOOP_TOKENS,
        reach: int = 0,
        wait: bool = True,
        **options: Hashable,
    ) -> tuple[Any, Interval]:
        """Calls `program(network, ops, weights, state, *inputs)`, which returns a state or (results, state).

        A speculative program returns the draft's state after those.
        Returns the results in host memory. The caller then tells `cache.extend` what each sequence was fed.
        `ahead` is the most tokens that it feeds each row. The sequences all have the same edits. Calls that give the
        same `reach`, beyond all their sequences' ends, have page tables of one width and so can share a program.

        A sequence may fill several rows, each of which starts `offsets` tokens past its end. Without `wait` the results
        are the device's, which may still be computing them, and `placement.read` waits for them.
        """
        weights = self._edited(sequences)
        state = self.cache.state(sequences, rows, offsets + ahead, reach).advanced(offsets)
        compiled = self._compiled(program, weights, state, *inputs, **options)
        start = time.perf_counter()
        returned = compiled(weights, state, *inputs)
        results, state, *draft_state = returned if isinstance(returned, tuple) else (None, returned)
        self.cache.update(state)
        if self.draft and any(draft_state):
            self.draft.cache.update(*draft_state)
        if wait:
            results = self.placement.read(jax.block_until_ready((results, state))[0])
        return results, Interval(start, time.perf_counter())

    def call(self, program: Any, *inputs: Any, **options: Hashable) -> Any:
        """`program(network, ops, weights, *inputs)`, in host memory, for a program that needs no cache."""
        return self.placement.read(self._compiled(program, self.weights, *inputs, **options)(self.weights, *inputs))

    def prefill(self, sequences: Sequence[CachedSequence]) -> tuple[Sequence[CachedSequence], Interval]:
        """Feeds the first few of the sequences a chunk of their plans, and returns which."""
        seats, tokens, counts = self._chunk(sequences)
        _, interval = self.run(prefill, seats, len(seats), tokens, counts, ahead=counts)
        for sequence, row, count in zip(seats, tokens, counts, strict=True):
            if sequence:
                self.cache.extend(sequence, row[:count].tolist())
        return list(filter(None, seats)), interval

    def compile_prefill(self, sequence: CachedSequence) -> None:
        seats, *inputs = self._chunk([sequence])
        self.compile(prefill, seats, len(seats), *inputs)

    def _compiled(self, program: Any, *arguments: Any, **options: Hashable) -> Any:
        return self.programs.compile(program, *arguments, static=(self.network, self.ops), **options)

    def _edited(self, sequences: Seats) -> Weights:
        wanted = next(filter(None, sequences)).edits
        if wanted.edits and wanted != self._placed[0]:
            leaves, tree = jax.tree.flatten(wanted.edits)
            self._placed = wanted, jax.tree.unflatten(tree, self.programs.run(_on_device, leaves))
        return with_edits(self.weights, self._placed[1] if wanted.edits else ())

    def _chunk(self, sequences: Sequence[CachedSequence]) -> tuple[Seats, np.ndarray, np.ndarray]:
        """On a mesh, each sequence gets a row of the replica that holds it."""
        groups = [[each for each in sequences if each.replica == at] for at in range(self.placement.replicas)]
        alone = max(map(len, groups)) == 1
        rows, width = (1, self._chunk_tokens) if alone else (PREFILL_ROWS, 2 * self._chunk_tokens // PREFILL_ROWS)
        seats = [group[row] if row < len(group) else None for group in groups for row in range(rows)]
        tokens, counts = np.zeros((len(seats), width), np.int32), np.zeros(len(seats), np.int32)
        for row, sequence in enumerate(seats):
            if sequence:
                held = len(sequence.tokens)
                chunk = sequence.plan[held : sequence.mark if held < sequence.mark else None][:width]
                tokens[row, : len(chunk)], counts[row] = chunk, len(chunk)
        return seats, tokens, counts
