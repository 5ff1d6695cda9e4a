"""Teacher-forced scoring, a chunk of positions at a time, so that `[batch, length, vocabulary]` never exists."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jitney.decode.logprobs import TokenLogprobs, token_logprobs
from jitney.model.network import Network, Weights
from jitney.model.ops.base import Live, Ops
from jitney.model.state import State, live_mask


@partial(jax.jit, static_argnames=("network", "ops", "chunk", "top"), donate_argnames="state")
def teacher_force(
    network: Network,
    ops: Ops,
    weights: Weights,
    state: State,
    tokens: Int[Array, "B N+1"],
    counts: Int[Array, "B"] | None = None,
    skip: Int[Array, "B"] | None = None,
    *,
    chunk: int = 128,
    top: int = 0,
) -> tuple[TokenLogprobs, State]:
    """Feeds each row's first `counts` tokens (by default N), and scores the token after each: `[B, N]`.

    The first `skip` positions are context only. Their log-probabilities are 0, like those of padding. Donates `state`.
    """
    rows, length = tokens.shape[0], tokens.shape[1] - 1
    chunk = max(1, min(chunk, length))
    counts = jnp.full(rows, length, jnp.int32) if counts is None else counts
    scored = live_mask(counts, length) if skip is None else live_mask(counts, length) & ~live_mask(skip, length)

    def in_chunks(x: Array) -> Array:
        return jnp.pad(x, ((0, 0), (0, -length % chunk))).reshape(rows, -1, chunk).swapaxes(0, 1)

    # Under `grad` the logits are computed again rather than kept.
    @jax.checkpoint
    def head(weights: Weights, hidden: Float[Array, "B T D"], targets: Int[Array, "B T"], live: Live) -> TokenLogprobs:
        found = token_logprobs(ops, network.logits(ops, weights, hidden, live), targets, live, top)
        return TokenLogprobs(jnp.where(live, found.logprobs, 0), found.best, found.top_ids, found.top_logprobs)

    def step(state: State, piece: tuple[Array, ...]) -> tuple[State, TokenLogprobs]:
        start, inputs, targets, live = piece
        hidden, state = network.forward(ops, weights, inputs, state, jnp.clip(counts - start, 0, chunk))
        return state, head(weights, hidden, targets, live)

    starts = jnp.arange(0, length, chunk, dtype=jnp.int32)
    state, found = jax.lax.scan(step, state, (starts, *map(in_chunks, (tokens[:, :-1], tokens[:, 1:], scored))))
    joined = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(rows, len(starts) * chunk, *x.shape[3:]), found)
    return jax.tree.map(lambda x: x[:, :length], joined), state


@partial(jax.jit, static_argnames=("network", "ops", "top"), donate_argnames="state")
def teacher_force_logits(
    network: Network,
    ops: Ops,
    weights: Weights,
    state: State,
    tokens: Int[Array, "B T+1"],
    counts: Int[Array, "B"],
    *,
    top: int = 0,
) -> tuple[tuple[TokenLogprobs, Float[Array, "B T V"]], State]:
    """One chunk of `teacher_force`, with its logits. Donates `state`."""
    live = live_mask(counts, tokens.shape[1] - 1)
    hidden, state = network.forward(ops, weights, tokens[:, :-1], state, counts)
    logits = network.logits(ops, weights, hidden, live)
    return (token_logprobs(ops, logits, tokens[:, 1:], live, top), logits), state
