"""A user's own stages of sampling."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jitney.model.errors import JitneyError


class StatefulProcessor:
    """A logits processor with a state for each row: any tree of arrays, whose shapes are the same in every row.

    By default the state is the prompt's length. An instance is compiled into the loop, so make it once.
    """

    def start(self, prompt: Int[np.ndarray, "N"]) -> Any:
        """The state before the first new token. This is plain Python, called on the host."""
        return len(prompt)

    def update(self, state: Any, token: Int[Array, ""]) -> Any:
        """The state after one more token. It must be pure: it also sees drafts, which may then be rejected."""
        return state

    def __call__(
        self, logits: Float[Array, "V"], tokens: Int[Array, "S"], length: Int[Array, ""], state: Any
    ) -> Float[Array, "V"]:
        raise NotImplementedError


# A pure function of one position's logits, the row's ids, and how many of those there are. Later entries are -1.
Processor = Callable[[Float[Array, "V"], Int[Array, "S"], Int[Array, ""]], Float[Array, "V"]] | StatefulProcessor
Processors = tuple[Processor, ...]
States = dict[int, Any]  # of the stateful processors, by their places among all


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ProcessorStates:
    """Each row's states, as they are after its first `lengths` tokens."""

    states: States
    lengths: Int[Array, "B"]

    def advanced(
        self, processors: Processors, history: Int[Array, "B S"], lengths: Int[Array, "B"]
    ) -> "ProcessorStates":
        rows = self.states, history, self.lengths, lengths
        return ProcessorStates(jax.lax.map(lambda row: _updated(processors, *row), rows), lengths)


def starting_states(processors: Processors, prompt: list[int]) -> States:
    def array(leaf: Any) -> np.ndarray:
        return np.asarray(leaf, jax.dtypes.canonicalize_dtype(np.asarray(leaf).dtype))

    stateful = {at: each for at, each in enumerate(processors) if isinstance(each, StatefulProcessor)}
    return jax.tree.map(array, {at: each.start(np.array(prompt, np.int32)) for at, each in stateful.items()})


def processed(
    processors: Processors,
    held: ProcessorStates | None,
    logits: Float[Array, "B T V"],
    history: Int[Array, "B S"],
    lengths: Int[Array, "B T"],
) -> Float[Array, "B T V"]:
    def process(position: tuple[Array, Array, Array]) -> Array:
        values, row, length = position
        tokens, states = jnp.where(jnp.arange(history.shape[1]) < length, history[row], -1), {}
        if held is not None:
            own = jax.tree.map(itemgetter(row), held)
            states = _updated(processors, own.states, tokens, own.lengths, length)
        for at, processor in enumerate(processors):
            state = [states[at]] if at in states else []
            try:
                values = jnp.asarray(processor(values, tokens, length, *state), jnp.float32)
            except TypeError as error:
                form = f"f(logits, tokens, length{', state' * len(state)})"
                raise JitneyError(f"a processor must be an {form} that jax.jit can trace: {error}") from error
            if values.shape != logits.shape[2:]:
                raise JitneyError(f"a processor returned shape {values.shape} for logits of shape {logits.shape[2:]}")
        return values

    # One position at a time, so that XLA compiles the user's arithmetic for one shape whatever the batch.
    rows = jnp.repeat(jnp.arange(len(lengths)), lengths.shape[1])
    return jax.lax.map(process, (logits.reshape(len(rows), -1), rows, lengths.ravel())).reshape(logits.shape)


def _updated(processors: Any, states: States, tokens: Int[Array, "S"], start: Array, end: Array) -> States:
    def update(index: Array, old: States) -> States:
        new = {at: processors[at].update(state, tokens[index]) for at, state in old.items()}
        before, after = (jax.tree.map(jnp.shape, each) for each in (old, new))
        if before != after:
            raise JitneyError(f"a processor's update turned a state of shapes {before} into one of {after}")
        return jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), new, old)

    return jax.lax.fori_loop(start, end, update, states)
