"""Prefill, and the decode loop."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jitney.decode.branching import when
from jitney.decode.constraints import MOST_FORCED
from jitney.decode.logprobs import pick, token_logprobs
from jitney.decode.processors import Processors
from jitney.decode.room import Checked, check_room
from jitney.decode.rows import BURST, Emitted, Rows, extend, write_at
from jitney.decode.sampling import distribution, draw
from jitney.model.network import Network, Weights
from jitney.model.ops.base import Live, Ops
from jitney.model.state import State, live_mask


@partial(jax.jit, static_argnames=("network", "ops"), donate_argnames="state")
def prefill(
    network: Network, ops: Ops, weights: Weights, state: State, tokens: Int[Array, "B T"], counts: Int[Array, "B"]
) -> State:
    """Feeds each row its next `counts` tokens. Donates `state`."""
    return network.prefill(ops, weights, tokens, state, counts)


@dataclass(frozen=True)
class Prediction:
    """What one pass says of each row's next token, and of the token after each of those that were fed ahead."""

    positions: Int[Array, "B K+1"]
    live: Live
    logits: Float[Array, "B K+1 V"]
    logprobs: Float[Array, "B K+1 V"]  # after the stages of sampling

    def emit(self, ops: Ops, tokens: Int[Array, "B K+1"], counts: Int[Array, "B"], top: int) -> Emitted:
        """The record of choosing each row's first `counts` of `tokens`."""
        found = token_logprobs(ops, self.logits, tokens, self.live & live_mask(counts, tokens.shape[1]), top)
        return Emitted(counts, self.live[:, 0].astype(jnp.int32), tokens, pick(self.logprobs, tokens), found)


def predict(
    network: Network,
    ops: Ops,
    weights: Weights,
    state: State,
    rows: Rows,
    ahead: Int[Array, "B K"],
    counts: Int[Array, "B"],
    processors: Processors,
) -> tuple[Prediction, State]:
    """Feeds each row its last token, and then its first `counts` of `ahead`: drafts, or what a grammar forces."""
    fed, width, ahead = jnp.where(rows.done, 0, counts + 1), ahead.shape[1] + 1, ahead.clip(0, network.vocab_size - 1)
    live, positions = live_mask(fed, width), rows.lengths[:, None] + jnp.arange(width, dtype=jnp.int32)
    hidden, state = network.forward(ops, weights, jnp.concatenate([rows.last(), ahead], 1), state, fed)
    logits = network.logits(ops, weights, hidden, live)
    history = write_at(rows.tokens, ahead, rows.lengths, counts)
    logprobs = distribution(ops, logits, history, positions, rows.sampling, live, processors)
    return Prediction(positions, live, logits, logprobs), state


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Decoding:
    state: State
    rows: Rows
    burst: Emitted
    steps: Int[Array, ""]


def _most_forced(rows: Rows) -> int:
    return MOST_FORCED if rows.sampling.constraints else 0


def _check(network: Any, ops: Any, weights: Any, state: State, rows: Rows, steps: Int[Array, ""], **_: Any) -> None:
    check_room(state, rows, steps * (1 + _most_forced(rows)))


@partial(Checked, _check)
@partial(jax.jit, static_argnames=("network", "ops", "processors", "top"), donate_argnames="state")
def decode(
    network: Network,
    ops: Ops,
    weights: Weights,
    state: State,
    rows: Rows,
    steps: Int[Array, ""],
    *,
    processors: Processors = (),
    top: int = 0,
) -> tuple[tuple[Rows, Emitted], State]:
    """Runs `steps` steps, at most BURST, or until every row is done. Donates `state`.

    A step is one pass. It gives each row one token, after any that its grammar forces.
    `top` is how many of each position's likeliest tokens to record. Outside `jit`, rows that could outgrow their
    tokens or their pages are an error.
    """

    width = _most_forced(rows)

    def unfinished(carry: _Decoding) -> Bool[Array, ""]:
        return (carry.steps > 0) & ~carry.rows.done.all() & (carry.burst.counts.max() + width < BURST)

    def step(carry: _Decoding) -> _Decoding:
        alone = partial(advance, carry.rows.tokens[:, :0], jnp.zeros_like(carry.rows.lengths))
        if not width:
            return alone(carry)
        forced, counts = carry.rows.forced(width)
        return when(~counts.any(), alone, when(counts.any(), partial(advance, forced, counts), carry))

    def advance(forced: Int[Array, "B K"], counts: Int[Array, "B"], carry: _Decoding) -> _Decoding:
        rows = carry.rows
        prediction, state = predict(network, ops, weights, carry.state, rows, forced, counts, processors)
        # Where a token is forced, it is the only one that can be drawn.
        tokens = draw(ops, prediction.logprobs, prediction.positions, rows.sampling, prediction.live)
        new = prediction.emit(ops, tokens, counts + 1, top)
        return _Decoding(state, *extend(rows, carry.burst, new, processors), carry.steps - 1)

    start = _Decoding(state, rows, Emitted.empty(len(rows.lengths), top), jnp.minimum(steps, BURST))
    end = jax.lax.while_loop(unfinished, step, start)
    return (end.rows, end.burst), end.state
