"""The log-probabilities of given tokens. Decoding and scoring report them through this one function."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jitney.model.ops.base import Live, Ops


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TokenLogprobs:
    logprobs: Float[Array, "B T"]  # NaN where the logits were broken
    best: Int[Array, "B T"]
    top_ids: Int[Array, "B T top"]
    top_logprobs: Float[Array, "B T top"]

    @staticmethod
    def empty(rows: int, tokens: int, top: int) -> "TokenLogprobs":
        return TokenLogprobs(
            jnp.zeros((rows, tokens), jnp.float32),
            jnp.zeros((rows, tokens), jnp.int32),
            jnp.zeros((rows, tokens, top), jnp.int32),
            jnp.zeros((rows, tokens, top), jnp.float32),
        )


def token_logprobs(
    ops: Ops, logits: Float[Array, "B T V"], tokens: Int[Array, "B T"], live: Live, top: int
) -> TokenLogprobs:
    with jax.named_scope("token_logprobs"):
        logprobs, best = ops.log_softmax(logits, live)
        top_logprobs, top_ids = jax.lax.top_k(logprobs, top) if top else (logprobs[..., :0], best[..., None][..., :0])
        return TokenLogprobs(pick(logprobs, tokens), best, top_ids, top_logprobs)


def pick(values: Float[Array, "B T V"], ids: Int[Array, "B T"]) -> Float[Array, "B T"]:
    return jnp.take_along_axis(values, ids[..., None], axis=-1, mode="clip")[..., 0]
