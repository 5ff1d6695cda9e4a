"""The state of a `Transformer` that is called directly, with no session to manage its pages."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jitney.model.config import Config
from jitney.model.errors import JitneyError
from jitney.model.ops.base import Ops
from jitney.model.state import PAGE, State

LEAST_ROOM = 1024  # positions in the state that a first call returns


def checked(config: Config, tokens: Array) -> Int[Array, "B T"]:
    tokens = jnp.asarray(tokens) if _traced(tokens) else np.asarray(tokens)  # type: ignore[assignment]
    if tokens.ndim != 2 or not tokens.size or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise JitneyError(f"tokens must be ids of shape [rows, positions], not {tokens.dtype} of shape {tokens.shape}")
    if not _traced(tokens) and not 0 <= tokens.min() <= tokens.max() < config.vocab_size:
        raise JitneyError(f"token ids must be from 0 to {config.vocab_size - 1}, not {tokens.min()} to {tokens.max()}")
    return jnp.asarray(tokens, jnp.int32)


def prepared(config: Config, ops: Ops, tokens: Array, state: State | None) -> tuple[Int[Array, "B T"], State]:
    """The checked tokens, and a state with room for them. Under `jit` values are unknown, and a state cannot grow."""
    tokens = checked(config, tokens)
    rows, end = tokens.shape
    if state is not None and len(state.lengths) != rows:
        raise JitneyError(f"the state has {len(state.lengths)} rows, but the tokens have {rows}")
    if state is not None and not _traced(state.lengths):
        end += int(np.max(np.asarray(state.lengths)))
    if end > config.context_length:
        raise JitneyError(f"{end:,} positions are more than the model's context of {config.context_length:,}")
    if state is None:
        state = State.empty(config.state_spec, rows, end, ops.cache_dtype)
    elif end > _capacity(state):
        state = state.widened(min(2 * end, config.context_length))
    return tokens, state


def spared(config: Config, state: State) -> State:
    """The state with room to go on. It is widened after the forward, so that a caller who drops it pays nothing."""
    return state.widened(min(max(2 * _capacity(state), LEAST_ROOM), config.context_length))


def flagged(logits: Float[Array, "B T V"], state: State) -> Float[Array, "B T V"]:
    """NaN for the positions that found no room, which can only happen under `jit`. `state` is the one before."""
    return jnp.where(state.positions(logits.shape[1])[..., None] < _capacity(state), logits, jnp.nan)


def _capacity(state: State) -> int:
    return state.table.shape[1] * PAGE


def _traced(x: object) -> bool:
    return isinstance(x, jax.core.Tracer)
