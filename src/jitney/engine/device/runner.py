"""One model at one precision on one placement. Every forward of the product is a call of `Runner.run`."""

import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jitney.decode.loop import prefill
from jitney.engine.cache.manager import Memory, Strand
from jitney.engine.device.placement import Placement
from jitney.engine.device.programs import Programs
from jitney.model.network import Network, Weights
from jitney.model.ops.base import Precision
from jitney.model.state import State

PREFILL_ROWS = 4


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
        self.memory = Memory(network.state_spec, self.ops.cache_dtype, self.programs, ring)
        self.draft: Runner | None = None  # a draft model's, which shares these programs

    def compile(self, program: Any, strands: Sequence[Strand], rows: int, *inputs: Any, **options: Hashable) -> Any:
        return self._compiled(program, self.memory.state(strands, rows), *inputs, **options)

    def run(
        self, program: Any, strands: Sequence[Strand], rows: int, *inputs: Any, **options: Hashable
    ) -> tuple[Any, Interval]:
        """Calls `program(network, ops, weights, state, *inputs)`, which returns a state or (results, state).

        A speculative program returns the draft's state after those.
        Returns the results in host memory. The caller then notes in each strand the tokens that it was fed.
        """
        state = self.memory.state(strands, rows)
        compiled = self._compiled(program, state, *inputs, **options)
        start = time.perf_counter()
        returned = jax.block_until_ready(compiled(self.weights, state, *inputs))
        results, state, *draft_state = returned if isinstance(returned, tuple) else (None, returned)
        self.memory.update(state)
        if self.draft and any(draft_state):
            self.draft.memory.update(*draft_state)
        return self.placement.read(results), Interval(start, time.perf_counter())

    def prefill(self, strands: Sequence[Strand]) -> tuple[Sequence[Strand], Interval]:
        """Feeds the first few of the strands a chunk of their plans, and returns which."""
        strands = strands[: PREFILL_ROWS * self.placement.replicas]
        tokens, counts = self._chunk(strands)
        _, interval = self.run(prefill, strands, len(counts), tokens, counts)
        for strand, row, count in zip(strands, tokens, counts, strict=False):
            strand.tokens += row[:count].tolist()
            if len(strand.tokens) == strand.mark:
                self.memory.checkpoint(strand)
        return strands, interval

    def compile_prefill(self, strand: Strand) -> None:
        self.compile(prefill, [strand], 1, *self._chunk([strand]))

    def _compiled(self, program: Any, state: State, *inputs: Any, **options: Hashable) -> Any:
        return self.programs.compile(program, self.weights, state, *inputs, static=(self.network, self.ops), **options)

    def _chunk(self, strands: Sequence[Strand]) -> tuple[np.ndarray, np.ndarray]:
        replicas = self.placement.replicas
        width = self.placement.pass_tokens // replicas
        shape = (1, width) if len(strands) == 1 else (PREFILL_ROWS * replicas, 2 * width // PREFILL_ROWS)
        tokens, counts = np.zeros(shape, np.int32), np.zeros(shape[0], np.int32)
        for row, strand in enumerate(strands):
            held = len(strand.tokens)
            chunk = strand.plan[held : strand.mark if held < strand.mark else None][: shape[1]]
            tokens[row, : len(chunk)], counts[row] = chunk, len(chunk)
        return tokens, counts
