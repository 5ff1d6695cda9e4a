"""What a drafter is asked, and what it answers."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from jitney.decode.logprobs import pick
from jitney.decode.processors import Processors
from jitney.decode.sampling import Sampling, distribution, draw
from jitney.model.ops.base import Ops
from jitney.model.state import State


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

    def __post_init__(self) -> None:
        object.__setattr__(self, "_class", type(self))

    def propose(self, request: Request, state: State | None) -> tuple[Draft, State | None]:
        """A pure function. `state` is a draft model's, which the loop rolls back; other drafters pass on its None."""
        raise NotImplementedError
