"""The rows of a decode loop, and how new tokens join them. Every loop stops by the rule here."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from jitney.decode.logprobs import TokenLogprobs
from jitney.decode.processors import Processors
from jitney.decode.sampling import Sampling

BURST = 64  # the most tokens that one call of a loop gives a row


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rows:
    """A row's state holds all its tokens but the last, which the next step feeds."""

    tokens: Int[Array, "B S"]
    lengths: Int[Array, "B"]
    limits: Int[Array, "B"]  # the length at which the budget is spent, at most S
    stop_ids: Int[Array, "B stops"]  # padded with -1
    done: Bool[Array, "B"]
    sampling: Sampling

    def last(self) -> Int[Array, "B 1"]:
        return jnp.take_along_axis(self.tokens, self.lengths[:, None] - 1, axis=1, mode="clip")

    def forced(self, width: int) -> tuple[Int[Array, "B K"], Int[Array, "B"]]:
        """Up to `width` tokens that each row's grammar forces next, and their number, short of the budget's last."""
        assert self.sampling.constraints is not None
        tokens = self.sampling.constraints.forced_tokens(self.tokens, self.lengths, ~self.done, width)
        return tokens, (tokens >= 0).sum(1, dtype=jnp.int32).clip(None, self.limits - 1 - self.lengths).clip(0)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Emitted:
    """Each row's `counts` new tokens."""

    counts: Int[Array, "B"]
    passes: Int[Array, "B"]  # the forwards that they took
    tokens: Int[Array, "B T"]
    sampling_logprobs: Float[Array, "B T"]
    scores: TokenLogprobs

    @staticmethod
    def empty(rows: int, top: int) -> "Emitted":
        return Emitted(
            jnp.zeros(rows, jnp.int32),
            jnp.zeros(rows, jnp.int32),
            jnp.zeros((rows, BURST), jnp.int32),
            jnp.zeros((rows, BURST), jnp.float32),
            TokenLogprobs.empty(rows, BURST, top),
        )


def extend(rows: Rows, burst: Emitted, new: Emitted, processors: Processors = ()) -> tuple[Rows, Emitted]:
    """Appends `new` to the rows and to the burst's record, up to and including a stop token, and within the budget.

    A token drawn from broken logits ends its row too, and the host finds the NaN.
    """
    width = new.tokens.shape[1]
    ends = (new.tokens[..., None] == rows.stop_ids[:, None]).any(-1) | jnp.isnan(new.sampling_logprobs)
    through_end = jnp.where(ends, jnp.arange(1, width + 1, dtype=jnp.int32), width + 1).min(1)
    counts = jnp.where(rows.done, 0, jnp.minimum(jnp.minimum(new.counts, through_end), rows.limits - rows.lengths))
    lengths = rows.lengths + counts
    done = rows.done | (counts == through_end) | (lengths >= rows.limits)

    def record(held: Array, values: Array) -> Array:
        return held + values if held.ndim == 1 else write_at(held, values, burst.counts, counts)

    tokens = write_at(rows.tokens, new.tokens, rows.lengths, counts)
    sampling = rows.sampling
    if states := sampling.processor_states:
        sampling = replace(sampling, processor_states=states.advanced(processors, tokens, lengths))
    longer = replace(rows, tokens=tokens, lengths=lengths, done=done, sampling=sampling)
    return longer, jax.tree.map(record, burst, replace(new, counts=counts))


def write_at(
    held: Shaped[Array, "B S ..."], values: Shaped[Array, "B T ..."], starts: Int[Array, "B"], counts: Int[Array, "B"]
) -> Shaped[Array, "B S ..."]:
    """Writes each row's first `counts` values at its `starts`. Unlike `dynamic_update_slice`, it never shifts them."""
    if not (held.size and values.size):
        return held
    index = (jnp.arange(held.shape[1]) - starts[:, None]).reshape(*held.shape[:2], *[1] * (held.ndim - 2))
    inside = (index >= 0) & (index < counts.reshape(-1, *[1] * (held.ndim - 1)))
    spread = values if values.shape[1] == 1 else jnp.take_along_axis(values, index, axis=1, mode="clip")
    return jnp.where(inside, spread, held)
