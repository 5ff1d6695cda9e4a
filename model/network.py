"""A model's forward as pure functions of the back end, the weights and the state: what the compiled loops call."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jitney.model.config import Config, Hidden, LayerSpec
from jitney.model.layers.step import Step
from jitney.model.ops.base import Live, Ops
from jitney.model.stacks import Weights, layer_weights
from jitney.model.state import State, StateSpec, live_mask
from jitney.model.taps import Captured, Edits
from jitney.model.transformer import Layer, Tokens, Transformer

__all__ = ["Network", "Weights", "with_edits"]

Counts = Int[Array, "B"] | None
_EDITS = "edits"


def with_edits(weights: Weights, edits: Edits) -> Weights:
    """Edits ride with the weights, so that every program that runs a `Network` applies them."""
    return {**weights, _EDITS: edits} if edits else weights


@dataclass(frozen=True)
class Network:
    """A face over `Transformer`. Hashable, so that it can be a static argument.

    `counts` says how many of each row's tokens are real, the rest being padding. None means all of them.
    """

    config: Config
    long_rope: bool = False  # whether longrope's long factors apply

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def state_spec(self) -> StateSpec:
        return self.config.state_spec

    def forward(
        self, ops: Ops, weights: Weights, tokens: Tokens, state: State, counts: Counts = None
    ) -> tuple[Hidden, State]:
        """The hidden state after the final norm, and the state with each row's length advanced."""
        return self.capture(ops, weights, tokens, state, (), counts)[:2]

    def capture(
        self, ops: Ops, weights: Weights, tokens: Tokens, state: State, kinds: Collection[str], counts: Counts = None
    ) -> tuple[Hidden, State, Captured]:
        """What `forward` returns, and every layer's taps of these kinds, such as "attn.hook_z"."""
        live = _live(tokens, counts)
        return self._module(ops, weights).forward(tokens, state, live, weights.get(_EDITS, ()), kinds)

    def prefill(self, ops: Ops, weights: Weights, tokens: Tokens, state: State, counts: Counts = None) -> State:
        """The state that `forward` returns, without the work that only the hidden state needs."""
        module, live = self._module(ops, weights), _live(tokens, counts)
        step, x = module.embed(tokens, state, live, weights.get(_EDITS, ()), ())
        last = max(n for n, spec in enumerate(self.config.layer_specs) if _keeps_state(spec))
        # Outside the scan, the compiler drops what the last layer does after it has written its state.
        for numbers in (range(last), range(last, last + 1)):
            x, state, _ = module.layers(step, x, state, numbers)
        return state.advanced(live.sum(1, dtype=jnp.int32))

    def hidden_states(
        self, ops: Ops, weights: Weights, tokens: Tokens, state: State, counts: Counts = None
    ) -> tuple[Float[Array, "layers+1 B T D"], State]:
        """What enters each layer, and last what `forward` returns, as in transformers."""
        hidden, state, captured = self.capture(ops, weights, tokens, state, ("hook_resid_pre",), counts)
        return jnp.stack([*(captured[f"blocks.{n}.hook_resid_pre"] for n in range(self.config.layers)), hidden]), state

    def logits(self, ops: Ops, weights: Weights, hidden: Hidden, live: Live | None = None) -> Float[Array, "B T V"]:
        """The head, for what `forward` returns. `live` marks the positions whose logits are wanted."""
        return self._module(ops, weights).head(hidden, _live(hidden, None) if live is None else live)

    def unembed(self, ops: Ops, weights: Weights, x: Hidden, live: Live | None = None) -> Float[Array, "B T V"]:
        """The logit lens: the final norm and then the head, for the residual stream of any layer."""
        live = _live(x, None) if live is None else live
        step = Step(self.config, ops, self._module(ops, weights).scope, live)
        return self.logits(ops, weights, step.norm("output_norm", x), live)

    def embed(self, ops: Ops, weights: Weights, tokens: Tokens, state: State) -> Hidden:
        """What enters the first layer."""
        return self._module(ops, weights).embed(tokens, state, _live(tokens, None), (), ())[1]

    def layer(
        self, ops: Ops, weights: Weights, tokens: Tokens, x: Hidden, state: State, number: Array, spec: LayerSpec
    ) -> tuple[Hidden, State]:
        """One layer by itself. `number` may be traced, so the caller gives its `spec`. Lengths do not move."""
        step, _ = self._module(ops, weights).embed(tokens, state, _live(tokens, None), (), ())
        own = layer_weights(self.config, weights["blocks"], spec, number)
        return Layer(spec).apply({"params": own}, step, number, x, state)[:2]  # type: ignore[return-value]

    def _module(self, ops: Ops, weights: Weights) -> Any:
        return Transformer(self.config, ops, self.long_rope, parent=None).bind({"params": weights})


def _live(like: Array, counts: Counts) -> Live:
    return jnp.ones(like.shape[:2], bool) if counts is None else live_mask(counts, like.shape[1])


def _keeps_state(spec: LayerSpec) -> bool:
    kept = spec.mixer.state_spec
    return bool(kept.recurrent) or any(pool.layers for pool in kept.pools)
