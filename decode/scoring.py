"""Teacher-forced scoring. The output head takes a few positions at a time, so `[tokens, vocabulary]` never exists."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jitney.decode.logprobs import Groups, TokenLogprobs, token_logprobs
from jitney.model.errors import JitneyError
from jitney.model.network import Network, Weights
from jitney.model.ops.base import Live, Ops
from jitney.model.state import State, live_mask


@partial(jax.jit, static_argnames=("network", "ops", "chunk", "head_chunk", "top"), donate_argnames="state")
def teacher_force(
    network: Network,
    ops: Ops,
    weights: Weights,
    state: State,
    tokens: Int[Array, "B N+1"],
    counts: Int[Array, "B"] | int | None = None,
    skip: Int[Array, "B"] | int | None = None,
    groups: Groups = None,
    *,
    chunk: int = 128,
    head_chunk: int | None = None,
    top: int = 0,
) -> tuple[TokenLogprobs, State]:
    """Feeds each row's first `counts` tokens (by default N), and scores the token after each: `[B, N]`.

    The first `skip` positions are context only. Their log-probabilities are 0, like those of padding. `counts` and
    `skip` are one number for each row, or one for all. A forward takes `chunk` positions of each row, and the output
    head `head_chunk` of those (by default, all). `top` asks for the likeliest alternatives, and `groups` for
    the probability of each of some sets of ids. Donates `state`.
    """
    if tokens.ndim != 2:
        raise JitneyError(f"tokens has the shape {tokens.shape}; it must be [rows, length], so give one row as [ids]")
    rows, length = tokens.shape[0], tokens.shape[1] - 1
    chunk = max(1, min(chunk, length))
    fed = jnp.minimum(_for_each_row("counts", length if counts is None else counts, rows), length)
    scored = live_mask(fed, length) & ~live_mask(_for_each_row("skip", 0 if skip is None else skip, rows), length)

    # Under `grad` the logits are computed again rather than kept.
    @jax.checkpoint
    def head(weights: Weights, piece: tuple[Float[Array, "B T D"], Int[Array, "B T"], Live]) -> TokenLogprobs:
        hidden, targets, live = piece
        found = token_logprobs(ops, network.logits(ops, weights, hidden, live), targets, live, top, groups)
        return replace(found, logprobs=jnp.where(live, found.logprobs, 0))

    def step(state: State, piece: tuple[Array, tuple[Array, ...]]) -> tuple[State, TokenLogprobs]:
        start, (inputs, targets, live) = piece
        hidden, state = network.forward(ops, weights, inputs, state, jnp.clip(fed - start, 0, chunk))
        pieces = _in_chunks((hidden, targets, live), min(head_chunk or chunk, chunk))
        return state, _joined(jax.lax.map(partial(head, weights), pieces), chunk)

    starts = jnp.arange(0, length, chunk, dtype=jnp.int32)
    state, found = jax.lax.scan(step, state, (starts, _in_chunks((tokens[:, :-1], tokens[:, 1:], scored), chunk)))
    return _joined(found, length), state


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


def _for_each_row(name: str, value: Any, rows: int) -> Int[Array, "B"]:
    value = jnp.asarray(value)
    if value.shape not in ((), (rows,)) or not jnp.issubdtype(value.dtype, jnp.integer):
        raise JitneyError(
            f"{name} is {value.dtype}{list(value.shape)}; it must be a whole number, or one for each of the {rows} rows"
        )
    return jnp.broadcast_to(value.astype(jnp.int32), (rows,))


def _in_chunks(arrays: Any, size: int) -> Any:
    """`[B, T, ...]` becomes `[chunks, B, size, ...]`, padded with zeros."""

    def cut(x: Array) -> Array:
        padded = jnp.pad(x, [(0, 0), (0, -x.shape[1] % size)] + [(0, 0)] * (x.ndim - 2))
        return padded.reshape(len(x), padded.shape[1] // size, size, *x.shape[2:]).swapaxes(0, 1)

    return jax.tree.map(cut, arrays)


def _joined(arrays: Any, length: int) -> Any:
    """Undoes `_in_chunks`."""

    def join(x: Array) -> Array:
        chunks, rows, size, *rest = x.shape
        return x.swapaxes(0, 1).reshape(rows, chunks * size, *rest)[:, :length]

    return jax.tree.map(join, arrays)
