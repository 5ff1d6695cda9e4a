"""A target that shows its hidden states to a drafter, in the pass that computes them.

The taps' values are kept in the target's cache, beside the drafter's own pools. So they follow every prefill, plain
step, rollback and reused prefix, and the host need not know of them.
"""

import math
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jitney.model.config import Hidden
from jitney.model.errors import JitneyError
from jitney.model.network import Counts, Network, Weights
from jitney.model.ops.base import Live, Ops, Place
from jitney.model.outline import tap_shapes
from jitney.model.state import PoolSpec, State, StateSpec, live_mask
from jitney.model.taps import PATTERN, kinds_of, matching
from jitney.model.transformer import Tokens
from jitney.spec.drafter import Drafter, Observation

DRAFTER = "drafter"  # its key among the target's weights
_POOL = "taps"
_PIECE = 64  # the values of a position are stored as the keys of heads of this size


@dataclass(frozen=True)
class WatchedNetwork(Network):
    """Its weights hold the drafter under `DRAFTER`."""

    taps: tuple[str, ...] = ()
    pools: tuple[PoolSpec, ...] = ()  # the drafter's

    @staticmethod
    def of(network: Network, drafter: Drafter) -> "WatchedNetwork":
        taps = tuple(matching(drafter.taps, tap_shapes(network.config)))
        if PATTERN in kinds_of(taps):
            raise JitneyError("a drafter cannot read attention patterns")
        taken = {_POOL, *(pool.name for pool in network.state_spec.pools)}
        if any(pool.name in taken or pool.window for pool in drafter.pools):
            raise JitneyError(f"a drafter's pools must have no window, and other names than {', '.join(sorted(taken))}")
        return WatchedNetwork(network.config, network.long_rope, taps, tuple(drafter.pools))

    @property
    def state_spec(self) -> StateSpec:
        own, taps = self.config.state_spec, PoolSpec(_POOL, 1, self._pieces, _PIECE, 0)
        return replace(own, pools=(*own.pools, taps, *self.pools), rewrites=1)

    def forward(
        self, ops: Ops, weights: Weights, tokens: Tokens, state: State, counts: Counts = None
    ) -> tuple[Hidden, State]:
        hidden, after, captured = self.capture(ops, weights, tokens, state, kinds_of(self.taps), counts)
        fed, width = after.lengths - state.lengths, tokens.shape[1]
        values = jnp.concatenate([captured[tap].reshape(*tokens.shape, -1) for tap in self.taps], -1)
        values = jnp.pad(values, ((0, 0), (0, 0), (0, -values.shape[-1] % _PIECE))).reshape(*tokens.shape, -1, _PIECE)
        largest = float(jnp.finfo(ops.cache_dtype).max)
        kept = replace(state, cache=after.cache)
        kept = self._stored(ops, values.clip(-largest, largest), kept, live_mask(fed, width))[1]

        # A position is observed once the token after it is known, so the drafter is one behind.
        starts = state.lengths == 0
        behind, live = lagging(kept), live_mask(fed - starts, width)
        following = jnp.where(starts[:, None], jnp.roll(tokens, -1, axis=1), tokens)
        seen = Observation(self.read(ops, behind, live), following, live, ops, weights)
        return hidden, replace(after, cache=weights[DRAFTER].observe(seen, behind).cache)

    def prefill(self, ops: Ops, weights: Weights, tokens: Tokens, state: State, counts: Counts = None) -> State:
        return self.forward(ops, weights, tokens, state, counts)[1]

    def read(self, ops: Ops, state: State, live: Live) -> dict[str, Float[Array, "B T ..."]]:
        """Each tap's values, from each row's length on."""
        values, shapes = self._stored(ops, None, state, live)[0].reshape(*live.shape, -1), self._shapes
        parts = jnp.split(values, np.cumsum([math.prod(shape) for shape in shapes]), -1)
        return {tap: x.reshape(*live.shape, *shape) for tap, shape, x in zip(self.taps, shapes, parts, strict=False)}

    def _stored(self, ops: Ops, new: Array | None, state: State, live: Live) -> tuple[Array, State]:
        """Writes `new` if it is given, and reads. Attention with a window of one returns a position's own value."""
        queries = jnp.zeros((*live.shape, self._pieces, _PIECE), jnp.float32)
        return ops.attend(queries, new, None, state, Place(_POOL, 0), live, scale=1.0, window=1, value_size=_PIECE)

    @property
    def _shapes(self) -> list[tuple[int, ...]]:
        return [tap_shapes(self.config)[tap] for tap in self.taps]

    @property
    def _pieces(self) -> int:
        return -(-sum(map(math.prod, self._shapes)) // _PIECE)


def lagging(state: State) -> State:
    """The target's state as its drafter has it."""
    return replace(state, lengths=jnp.maximum(state.lengths - 1, 0))
