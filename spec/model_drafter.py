"""Drafts sampled from a smaller model."""

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from jitney.model.errors import JitneyError
from jitney.model.network import Network, Weights
from jitney.model.state import State
from jitney.spec.chain import draft_chain
from jitney.spec.drafter import Draft, Drafter, Request

# The tokens that one step feeds. After a draft is accepted whole, its last token and the bonus are both unseen.
STRIDE = 2


class ModelDrafter(Drafter):
    """Its state holds a prefix of each row. It feeds itself the rest before it proposes."""

    network: Network = struct.field(pytree_node=False)
    weights: Weights
    ids: Int[Array, "U"] | None = None  # the tokens that its output matrix has been trimmed to

    def propose(self, request: Request, state: State | None) -> tuple[Draft, State | None]:
        if state is None:
            raise JitneyError("a draft model needs a state of its own")
        network, ops = self.network, request.ops

        def advance(
            state: State, history: Int[Array, "B S"], lengths: Int[Array, "B"], wanted: Bool[Array, "B"]
        ) -> tuple[State, Float[Array, "B U"], Bool[Array, "B"]]:
            unseen = jnp.where(wanted, lengths - state.lengths, 0)
            fed, ready = jnp.minimum(unseen, STRIDE), (unseen > 0) & (unseen <= STRIDE)
            tokens = jnp.take_along_axis(history, state.positions(STRIDE), axis=1, mode="clip")
            # The target's head may be the wider one. Any id can stand in for one that only the target has.
            hidden, state = network.forward(ops, self.weights, jnp.minimum(tokens, network.vocab_size - 1), state, fed)
            last = jnp.take_along_axis(hidden, jnp.maximum(fed - 1, 0)[:, None, None], axis=1, mode="clip")
            return state, network.logits(ops, self.weights, last, ready[:, None])[:, 0], ready

        return draft_chain(request, advance, state, self.ids)
