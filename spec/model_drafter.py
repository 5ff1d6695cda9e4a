"""Drafts sampled from a smaller model."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from jitney.decode.rows import write_at
from jitney.model.errors import JitneyError
from jitney.model.network import Network, Weights
from jitney.model.state import State
from jitney.spec.drafter import Draft, Drafter, Request

# The tokens that one step feeds. After a draft is accepted whole, its last token and the bonus are both unseen.
STRIDE = 2


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Drafting:
    state: State
    history: Int[Array, "B S"]  # with the drafts so far
    counts: Int[Array, "B"]
    depths: Int[Array, "B"]
    logprobs: Float[Array, "B K V"]


class ModelDrafter(Drafter):
    """Its state holds a prefix of each row. It feeds itself the rest before it proposes."""

    network: Network = struct.field(pytree_node=False)
    weights: Weights

    def propose(self, request: Request, state: State | None) -> tuple[Draft, State | None]:
        if state is None:
            raise JitneyError("a draft model needs a state of its own")
        network, ops, rows = self.network, request.ops, len(request.lengths)

        def unfinished(carry: _Drafting) -> Bool[Array, ""]:
            return (carry.counts < carry.depths).any()

        def step(carry: _Drafting) -> _Drafting:
            lengths = request.lengths + carry.counts
            unseen = jnp.where(carry.counts < carry.depths, lengths - carry.state.lengths, 0)
            fed, ready = jnp.minimum(unseen, STRIDE), (unseen > 0) & (unseen <= STRIDE)
            tokens = jnp.take_along_axis(carry.history, carry.state.positions(STRIDE), axis=1, mode="clip")
            # The target's head may be the wider one. Any id can stand in for one that only the target has.
            tokens = jnp.minimum(tokens, network.vocab_size - 1)
            hidden, state = network.forward(ops, self.weights, tokens, carry.state, fed)
            last = jnp.take_along_axis(hidden, jnp.maximum(fed - 1, 0)[:, None, None], axis=1, mode="clip")
            logits = network.logits(ops, self.weights, last, ready[:, None])[:, 0]
            token, logprobs = request.sample(logits, carry.history, lengths, ready)
            drawn = (ready & (token >= 0)).astype(jnp.int32)
            return _Drafting(
                state,
                write_at(carry.history, token[:, None], lengths, drawn),
                carry.counts + drawn,
                jnp.where(ready & (token < 0), carry.counts, carry.depths),
                carry.logprobs.at[jnp.arange(rows), carry.counts].set(logprobs, mode="drop"),
            )

        empty = jnp.zeros((rows, request.width, request.vocabulary), jnp.float32)
        start = _Drafting(state, request.tokens, jnp.zeros(rows, jnp.int32), request.depths, empty)
        end = jax.lax.while_loop(unfinished, step, start)
        places = request.lengths[:, None] + jnp.arange(request.width)
        return Draft(jnp.take_along_axis(end.history, places, axis=1, mode="clip"), end.counts, end.logprobs), end.state
