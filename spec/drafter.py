"""What a drafter is asked, and what it answers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from jitney.decode.logprobs import pick
from jitney.decode.processors import Processors
from jitney.decode.sampling import Sampling, distribution, draw
from jitney.model.network import Weights
from jitney.model.ops.base import Live, Ops
from jitney.model.state import PoolSpec, State


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Draft:
    """Each row's first `counts` tokens are proposed.

    `logprobs` are the distributions that they were drawn from, or None if they were chosen without chance. Whether a
    drawn token is proposed must not depend on which token it is: that would change its distribution.
    """

    tokens: Int[Array, "B K"]
    counts: Int[Array, "B"]
    logprobs: Float[Array, "B K V"] | None = None
    copied: Bool[Array, "B"] | None = None  # the rows whose draft says nothing of the drafter that it stands in for

    def unless(self, certain: "Draft") -> "Draft":
        """This draft, but in the rows where there is one that was chosen without chance."""
        rows, logprobs = certain.counts[:, None] > 0, self.logprobs
        if logprobs is not None:
            sure = jnp.where(certain.tokens[..., None] == jnp.arange(logprobs.shape[-1]), 0.0, -jnp.inf)
            logprobs = jnp.where(rows[..., None], sure, logprobs)
        counts = jnp.where(rows[:, 0], certain.counts, self.counts)
        return Draft(jnp.where(rows, certain.tokens, self.tokens), counts, logprobs, self.copied)


@dataclass(frozen=True)
class Observation:
    """The target's values at some positions of each row, which start at the length of the drafter's state."""

    hidden: Mapping[str, Float[Array, "B T ..."]]  # by tap
    following: Int[Array, "B T"]  # the token after each position
    live: Live  # False for padding
    ops: Ops
    target: Weights


@dataclass(frozen=True)
class Request:
    """One round's call for drafts. Row `b` has the ids `tokens[b, :lengths[b]]`, and uses up to `depths[b]` more."""

    tokens: Int[Array, "B S"]
    lengths: Int[Array, "B"]
    depths: Int[Array, "B"]
    width: int  # K
    vocabulary: int  # V, the target's
    ops: Ops
    _sampling: Sampling
    _processors: Processors
    _purpose: int
    room: Int[Array, "B"] | None = None  # what `depths` would be if the row's controller had no say
    # The taps that the drafter names, at the position that predicted each row's last token.
    hidden: Mapping[str, Float[Array, "B ..."]] = field(default_factory=dict)
    target: Weights = field(default_factory=dict)  # its weights, as `ops` takes them
    least_logprob: Float[Array, ""] | float = -np.inf  # the logarithm of the setting `min_confidence`

    def sample(
        self, logits: Float[Array, "B U"], tokens: Int[Array, "B S"], lengths: Int[Array, "B"], live: Bool[Array, "B"]
    ) -> tuple[Int[Array, "B"], Float[Array, "B V"]]:
        """Draws the token after `tokens[:length]` under the turn's settings, with the noise that the verifier expects.

        Returns it with its distribution. The token is -1 where the logits leave none to draw.
        """
        missing = max(0, self.vocabulary - logits.shape[1])
        logits = jnp.pad(logits[:, : self.vocabulary], ((0, 0), (0, missing)), constant_values=-jnp.inf)
        at, live = lengths[:, None], live[:, None]
        logprobs = distribution(self.ops, logits[:, None], tokens, at, self._sampling, live, self._processors)
        drawn = draw(self.ops, logprobs, at, self._sampling, live, self._purpose)
        return jnp.where(jnp.isnan(pick(logprobs, drawn)), -1, drawn)[:, 0], logprobs[:, 0]


class Drafter(struct.PyTreeNode):
    """A subclass is a frozen dataclass and a pytree: its array fields reach the compiled loop as arguments."""

    # JAX takes dataclasses with the same fields for one structure, and could run one drafter's program for another.
    _class: type | None = struct.field(pytree_node=False, default=None, kw_only=True, repr=False)

    taps: ClassVar[tuple[str, ...]] = ()  # the target's values that it reads
    pools: ClassVar[tuple[PoolSpec, ...]] = ()  # what a drafter with taps keeps for each position
    paces_itself: ClassVar[bool] = False  # whether it may use `request.room`, rather than `request.depths`

    def __post_init__(self) -> None:
        object.__setattr__(self, "_class", type(self))

    def propose(self, request: Request, state: State | None) -> tuple[Draft, State | None]:
        """A pure function. `state` holds a draft model's cache or the drafter's `pools`, and the loop rolls it back.

        Other drafters pass it on.
        """
        raise NotImplementedError

    def observe(self, seen: Observation, state: State) -> State:
        """Writes its `pools`. It is part of every pass of the target, prefill included, if the drafter has `taps`."""
        return state

    def placed(self, put: Callable[[Weights], Weights]) -> Self:
        """The drafter as the programs take it. `put` sends a weight tree to the session's devices."""
        return jax.tree.map(np.asarray, self)
