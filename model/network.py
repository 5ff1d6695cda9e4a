"""A model's forward: pure functions of the weights and the state."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jitney.model.architectures import ARCHITECTURES
from jitney.model.config import Config
from jitney.model.layers.basic import Hidden, Step
from jitney.model.layers.deltanet import deltanet_arrays
from jitney.model.layers.ends import Ends
from jitney.model.ops.base import Live, Ops
from jitney.model.state import PoolSpec, State, StateSpec, live_mask
from jitney.model.weights.packed import Packed

Weights = dict[str, Any]
Counts = Int[Array, "B"] | None
Index = Int[Array, ""] | int
_Wanted = Literal["state", "output", "layers"]
_Rotations = list[Float[Array, "B T 2 R"]]


@dataclass(frozen=True)
class Network:
    """Hashable, so that it can be a static argument.

    `counts` says how many of each row's tokens are real, the rest being padding. None means all of them.
    """

    config: Config
    long_rope: bool = False  # whether longrope's long factors apply

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def layer_kinds(self) -> tuple[str, ...]:
        return self.config.layer_kinds

    @property
    def period(self) -> int:
        return self.config.period

    @property
    def state_spec(self) -> StateSpec:
        config, recurrent = self.config, self.layer_kinds.count("deltanet")
        shapes = deltanet_arrays(config.deltanet) if config.deltanet and recurrent else {}
        arrays = tuple((name, recurrent, shape) for name, shape in shapes.items())
        pool = PoolSpec("attention", config.layers - recurrent, config.kv_heads, config.head_size, config.head_size)
        return StateSpec((pool,), arrays)

    def forward(
        self, ops: Ops, weights: Weights, tokens: Int[Array, "B T"], state: State, counts: Counts = None
    ) -> tuple[Hidden, State]:
        """The hidden state after the final norm, and the state with each row's length advanced."""
        hidden, state, _ = self._run(ops, weights, tokens, state, counts, wanted="output")
        return hidden, state

    def absorb(self, ops: Ops, weights: Weights, tokens: Int[Array, "B T"], state: State, counts: Counts) -> State:
        """The state that `forward` returns, for which most of the last layer need not run."""
        return self._run(ops, weights, tokens, state, counts, wanted="state")[1]

    def hidden_states(
        self, ops: Ops, weights: Weights, tokens: Int[Array, "B T"], state: State, counts: Counts = None
    ) -> tuple[Float[Array, "layers+1 B T D"], State]:
        """What enters each layer, and last what `forward` returns, as in transformers."""
        hidden, state, inputs = self._run(ops, weights, tokens, state, counts, wanted="layers")
        return jnp.concatenate([jnp.stack(inputs, axis=1).reshape(-1, *hidden.shape), hidden[None]]), state

    def logits(self, ops: Ops, weights: Weights, hidden: Hidden, live: Live | None = None) -> Float[Array, "B T V"]:
        step = Step(self.config, ops, jnp.ones(hidden.shape[:2], bool) if live is None else live)
        return _ends(weights, Ends.logits, step, hidden)

    def embed(
        self, ops: Ops, weights: Weights, tokens: Int[Array, "B T"], state: State, counts: Counts = None
    ) -> Hidden:
        """What enters the first layer."""
        return _ends(weights, Ends.embed, self._step(ops, tokens, counts), tokens, state.positions(tokens.shape[1]))

    def layer(
        self, ops: Ops, weights: Weights, x: Hidden, state: State, repeat: Index, place: int = 0, counts: Counts = None
    ) -> tuple[Hidden, State]:
        """Layer `repeat * period + place` by itself. `repeat` may be traced; `place` is static. Lengths do not move."""
        step, group = self._step(ops, x, counts), self._groups(weights)[place]
        arrays = jax.tree.map(lambda stack: jnp.asarray(stack)[repeat], _arrays(group))
        return self._layer(step, self._rotations(step, state), _at(group, arrays, repeat), x, state, repeat, place)

    def _run(
        self, ops: Ops, weights: Weights, tokens: Int[Array, "B T"], state: State, counts: Counts, wanted: _Wanted
    ) -> tuple[Hidden, State, list[Float[Array, "repeats B T D"]]]:
        step, groups = self._step(ops, tokens, counts), self._groups(weights)
        rotations = self._rotations(step, state)
        repeats = jnp.arange(self.config.layers // self.period, dtype=jnp.int32)

        # Only the cache changes from layer to layer. As `xs` it would be copied, and so would packed weights.
        def run_period(carry: tuple[Hidden, Any], sliced: tuple[Array, list[Weights]]) -> tuple[Any, list[Hidden]]:
            (x, cache), (repeat, arrays), inputs = carry, sliced, []
            current = replace(state, cache=cache)
            for place, group in enumerate(_at(groups, arrays, repeat)):
                inputs.append(x)
                may_be_last = wanted == "state" and place == self.period - 1
                own = replace(step, output_wanted=repeat < len(repeats) - 1) if may_be_last else step
                x, current = self._layer(own, rotations, group, x, current, repeat, place)
            return (x, current.cache), inputs if wanted == "layers" else []

        x = _ends(weights, Ends.embed, step, tokens, state.positions(tokens.shape[1]))
        (x, cache), inputs = lax.scan(run_period, (x, state.cache), (repeats, _arrays(groups)))
        advance = jnp.full(tokens.shape[:1], tokens.shape[1], jnp.int32) if counts is None else counts
        return _ends(weights, Ends.norm, step, x), replace(state, cache=cache).advanced(advance), inputs

    def _layer(
        self, step: Step, rotations: _Rotations, weights: Weights, x: Hidden, state: State, repeat: Index, place: int
    ) -> tuple[Hidden, State]:
        config, kind = self.config, self.config.layer_kinds[place]
        alike = [(other == "deltanet") == (kind == "deltanet") for other in self.layer_kinds[: self.period]]
        index = repeat if sum(alike) == 1 else repeat * sum(alike) + sum(alike[:place])
        step = replace(step, index=index, rotation=rotations[0] if rotations else None)
        if config.window:
            windows = [
                config.window * (other == "sliding_attention") for other in self.layer_kinds[place :: self.period]
            ]
            step = replace(step, window=jnp.array(windows, jnp.int32)[repeat])
            if config.sliding_rope:
                step = replace(step, rotation=jnp.where(step.window > 0, rotations[1], rotations[0]))
        block = ARCHITECTURES[config.architecture].block(kind)
        x, state = block.apply({"params": weights}, step, x, state)
        return x, state  # type: ignore[return-value]

    def _step(self, ops: Ops, like: Array, counts: Counts) -> Step:
        live = jnp.ones(like.shape[:2], bool) if counts is None else live_mask(counts, like.shape[1])
        return Step(self.config, ops, live)

    def _rotations(self, step: Step, state: State) -> _Rotations:
        positions = state.positions(step.live.shape[1])
        with jax.named_scope("rotation"):
            return [
                step.ops.rotation(positions, jnp.asarray(rope.frequencies(self.long_rope)), step.live, gain=rope.gain)
                for rope in (self.config.rope, self.config.sliding_rope)
                if rope
            ]

    def _groups(self, weights: Weights) -> list[Weights]:
        blocks = weights["blocks"]
        return [blocks] if self.period == 1 else [blocks[str(place)] for place in range(self.period)]


def _ends(weights: Weights, method: Any, *arguments: Any) -> Any:
    return Ends().apply({"params": weights}, *arguments, method=method)


def _is_packed(node: Any) -> bool:
    return isinstance(node, Packed)


def _arrays(stacks: Any) -> Any:
    """The tree without its packed leaves."""
    return jax.tree.map(lambda leaf: None if _is_packed(leaf) else leaf, stacks, is_leaf=_is_packed)


def _at(stacks: Any, arrays: Any, index: Index) -> Any:
    """One layer's weights: `arrays`, which are already sliced, and the packed stacks addressed at `index`."""

    def pick(stack: Any, array: Any) -> Any:
        return stack.at(jnp.asarray(index, jnp.int32)) if _is_packed(stack) else array

    return jax.tree.map(pick, stacks, arrays, is_leaf=_is_packed)
