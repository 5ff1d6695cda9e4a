"""The loop of every drafter that samples one token after another."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jitney.decode.logprobs import pick
from jitney.decode.rows import write_at
from jitney.spec.drafter import Draft, Request

Inner = TypeVar("Inner")
# From what the drafter carries, the texts with the drafts so far, their lengths and the rows that want another draft:
# what it carries on, the logits of the next token, and the rows that have those yet.
Advance = Callable[
    [Inner, Int[Array, "B S"], Int[Array, "B"], Bool[Array, "B"]], tuple[Inner, Float[Array, "B U"], Bool[Array, "B"]]
]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Drafting:
    inner: Any
    history: Int[Array, "B S"]  # with the drafts so far
    counts: Int[Array, "B"]
    depths: Int[Array, "B"]
    logprobs: Float[Array, "B K V"]
    confidence: Float[Array, "B"]  # the sum of the drafter's highest log-probability at each draft


def draft_chain(
    request: Request, advance: Advance[Inner], inner: Inner, ids: Int[Array, "U"] | None
) -> tuple[Draft, Inner]:
    """`ids` are the target's id for each logit, where the drafter has a smaller vocabulary.

    A row ends with the draft that takes the drafter's confidence too low (as in EAGLE-2, Li et al. 2024). Confidence
    comes from the logits and not from the token drawn, so ending there leaves the distribution as it is.
    """
    rows = len(request.lengths)

    def unfinished(carry: _Drafting) -> Bool[Array, ""]:
        return (carry.counts < carry.depths).any()

    def step(carry: _Drafting) -> _Drafting:
        lengths = request.lengths + carry.counts
        inner, logits, ready = advance(carry.inner, carry.history, lengths, carry.counts < carry.depths)
        weighed = ready & (request.least_logprob > -jnp.inf)
        own = request.ops.log_softmax(logits[:, None], weighed[:, None])
        confidence = carry.confidence + jnp.where(weighed, pick(*own)[:, 0], 0)
        if ids is not None:
            logits = jnp.full((rows, request.vocabulary), -jnp.inf).at[:, ids].set(logits, mode="drop")
        token, logprobs = request.sample(logits, carry.history, lengths, ready)
        drawn = (ready & (token >= 0)).astype(jnp.int32)
        ends = ready & ((token < 0) | (confidence < request.least_logprob))
        return _Drafting(
            inner,
            write_at(carry.history, token[:, None], lengths, drawn),
            carry.counts + drawn,
            jnp.where(ends, carry.counts + drawn, carry.depths),
            carry.logprobs.at[jnp.arange(rows), carry.counts].set(logprobs, mode="drop"),
            confidence,
        )

    empty = jnp.zeros((rows, request.width, request.vocabulary), jnp.float32)
    start = _Drafting(
        inner, request.tokens, jnp.zeros(rows, jnp.int32), request.depths, empty, jnp.zeros(rows, jnp.float32)
    )
    end = jax.lax.while_loop(unfinished, step, start)
    places = request.lengths[:, None] + jnp.arange(request.width)
    return Draft(jnp.take_along_axis(end.history, places, axis=1, mode="clip"), end.counts, end.logprobs), end.inner
