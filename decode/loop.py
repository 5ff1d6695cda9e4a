"""Prefill, and the decode loop."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jitney.decode.logprobs import pick, token_logprobs
from jitney.decode.room import Checked, check_room
from jitney.decode.rows import BURST, Emitted, Rows, extend
from jitney.decode.sampling import Processor, distribution, draw
from jitney.model.network import Network, Weights
from jitney.model.ops.base import Ops
from jitney.model.state import State


@partial(jax.jit, static_argnames=("network", "ops"), donate_argnames="state")
def prefill(
    network: Network, ops: Ops, weights: Weights, state: State, tokens: Int[Array, "B T"], counts: Int[Array, "B"]
) -> State:
    """Feeds each row its next `counts` tokens. Donates `state`."""
    return network.absorb(ops, weights, tokens, state, counts)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Decoding:
    state: State
    rows: Rows
    burst: Emitted
    steps: Int[Array, ""]


def _check(network: Any, ops: Any, weights: Any, state: State, rows: Rows, steps: Int[Array, ""], **_: Any) -> None:
    check_room(state, rows, steps)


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
    processors: tuple[Processor, ...] = (),
    top: int = 0,
) -> tuple[tuple[Rows, Emitted], State]:
    """Runs `steps` steps, at most BURST, or until every row is done. Donates `state`.

    `top` is how many of each position's likeliest tokens to record. Outside `jit`, rows that could outgrow their
    tokens or their pages are an error.
    """

    def unfinished(carry: _Decoding) -> Bool[Array, ""]:
        return (carry.steps > 0) & ~carry.rows.done.all()

    def step(carry: _Decoding) -> _Decoding:
        rows, counts = carry.rows, (~carry.rows.done).astype(jnp.int32)
        live, positions = ~rows.done[:, None], rows.lengths[:, None]
        hidden, state = network.forward(ops, weights, rows.last(), carry.state, counts)
        logits = network.logits(ops, weights, hidden, live)
        logprobs = distribution(ops, logits, rows.tokens, positions, rows.sampling, live, processors)
        tokens = draw(ops, logprobs, positions, rows.sampling, live)
        new = Emitted(counts, tokens, pick(logprobs, tokens), token_logprobs(ops, logits, tokens, live, top))
        return _Decoding(state, *extend(rows, carry.burst, new), carry.steps - 1)

    start = _Decoding(state, rows, Emitted.empty(len(rows.lengths), top), jnp.minimum(steps, BURST))
    end = jax.lax.while_loop(unfinished, step, start)
    return (end.rows, end.burst), end.state
