"""The log-probabilities of given tokens. Decoding and scoring report them through this one function."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jitney.model.ops.base import Live, Ops

Groups = Bool[Array, "groups V"] | None  # sets of ids


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TokenLogprobs:
    logprobs: Float[Array, "B T"]  # NaN where the logits were broken
    best: Int[Array, "B T"]
    top_ids: Int[Array, "B T top"]
    top_logprobs: Float[Array, "B T top"]
    group_logprobs: Float[Array, "B T groups"] | None = None  # of the next token being any of a group

    @staticmethod
    def empty(rows: int, tokens: int, top: int) -> "TokenLogprobs":
        return TokenLogprobs(
            jnp.zeros((rows, tokens), jnp.float32),
            jnp.zeros((rows, tokens), jnp.int32),
            jnp.zeros((rows, tokens, top), jnp.int32),
            jnp.zeros((rows, tokens, top), jnp.float32),
        )


def token_logprobs(
    ops: Ops, logits: Float[Array, "B T V"], tokens: Int[Array, "B T"], live: Live, top: int, groups: Groups = None
) -> TokenLogprobs:
    with jax.named_scope("token_logprobs"):
        logprobs, best = ops.log_softmax(logits, live)
        top_logprobs, top_ids = jax.lax.top_k(logprobs, top) if top else (logprobs[..., :0], best[..., None][..., :0])
        masses = None if groups is None else jnp.stack([_mass(ops, logprobs, group, live) for group in groups], -1)
        return TokenLogprobs(pick(logprobs, tokens), best, top_ids, top_logprobs, masses)


def _mass(ops: Ops, logprobs: Float[Array, "B T V"], group: Bool[Array, "V"], live: Live) -> Float[Array, "B T"]:
    """P(group) is P(id) / P(id | group) for any of its ids, so the back end's own sum serves, and keeps its bits."""
    within, best = ops.log_softmax(jnp.where(group, logprobs, -jnp.inf), live)
    return jnp.where(group.any(), pick(logprobs, best) - pick(within, best), -jnp.inf)


def pick(values: Float[Array, "B T V"], ids: Int[Array, "B T"]) -> Float[Array, "B T"]:
    return jnp.take_along_axis(values, ids[..., None], axis=-1, mode="clip")[..., 0]
