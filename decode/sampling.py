"""From logits to a distribution, and from that to a token. Plain decoding and verification share both."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from jitney.decode.branching import when
from jitney.decode.constraints import Constraints
from jitney.decode.processors import Processors, ProcessorStates, processed
from jitney.model.ops.base import Live, Ops, Truncation

# Random numbers are a function of (seed, position, purpose). Purpose 0 is the draw of plain decoding.
PURPOSES = 4


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LogitBias:
    ids: Int[Array, "B N"]  # padded with V
    values: Float[Array, "B N"]

    def add(self, logits: Float[Array, "B T V"]) -> Float[Array, "B T V"]:
        return jax.vmap(lambda row, ids, values: row.at[:, ids].add(values, mode="drop"))(logits, self.ids, self.values)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Penalties:
    """OpenAI's: a token loses `presence` once it has been generated, and `frequency` for each time."""

    presence: Float[Array, "B"]
    frequency: Float[Array, "B"]
    prompt_lengths: Int[Array, "B"]

    def subtract(
        self, history: Int[Array, "B S"], lengths: Int[Array, "B T"], logits: Float[Array, "B T V"]
    ) -> Float[Array, "B T V"]:
        def position(row: Penalties, tokens: Array, length: Array, values: Array) -> Array:
            places = jnp.arange(len(tokens))
            ids = jnp.where((places >= row.prompt_lengths) & (places < length), tokens, len(values))
            # Sums alone, because whether XLA fuses a product into a sum, and so the bits, can depend on the shape.
            lost = jnp.zeros_like(values).at[ids].set(row.presence, mode="drop")
            return values - lost.at[ids].add(row.frequency, mode="drop")

        return jax.vmap(jax.vmap(position, (None, None, 0, 0)))(self, history, lengths, logits)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sampling:
    """Each row's settings. They are data, so that changing them compiles nothing. None leaves a stage out."""

    truncation: Truncation
    repeat_penalty: Float[Array, "B"]
    repeat_last_n: Int[Array, "B"]
    seeds: UInt32[Array, "B 2"]
    bias: LogitBias | None = None
    penalties: Penalties | None = None
    constraints: Constraints | None = None
    processor_states: ProcessorStates | None = None


def distribution(
    ops: Ops,
    logits: Float[Array, "B T V"],
    history: Int[Array, "B S"],
    lengths: Int[Array, "B T"],
    sampling: Sampling,
    live: Live,
    processors: Processors = (),
) -> Float[Array, "B T V"]:
    """Log-probabilities of the token after `history[:length]`, with the stages in transformers' order."""
    with jax.named_scope("distribution"):
        if bias := sampling.bias:
            logits = when(jnp.any(bias.values), bias.add, logits)
        repeats = history, lengths, sampling.repeat_penalty, sampling.repeat_last_n, live
        logits = when(jnp.any(sampling.repeat_penalty != 1), lambda logits: ops.penalize(logits, *repeats), logits)
        if penalties := sampling.penalties:
            wanted = jnp.any(penalties.presence) | jnp.any(penalties.frequency)
            logits = when(wanted, partial(penalties.subtract, history, lengths), logits)
        allowed: Array | bool = True
        if sampling.constraints:
            allowed = sampling.constraints.mask(history, lengths, live, logits.shape[-1])
        if processors:
            # They choose among what the grammar allows, and cannot bring back anything else.
            logits = jnp.where(allowed, logits, -jnp.inf)
            logits = processed(processors, sampling.processor_states, logits, history, lengths)
        return ops.truncate(jnp.where(allowed, logits, -jnp.inf), sampling.truncation, live)


def draw(
    ops: Ops,
    logprobs: Float[Array, "B T V"],
    positions: Int[Array, "B T"],
    sampling: Sampling,
    live: Live,
    purpose: int = 0,
) -> Int[Array, "B T"]:
    """Samples the tokens at `positions`."""
    return ops.draw(logprobs, sampling.seeds, positions * PURPOSES + purpose, live)
