"""The model: an embedding, layers, a norm and a head. It knows no architecture: `Config` describes each layer."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int

from jitney.model import room, taps
from jitney.model.config import Config, Hidden, LayerSpec
from jitney.model.layers.step import Step
from jitney.model.ops.base import Live, Ops
from jitney.model.ops.fusion import Value
from jitney.model.ops.xla import XlaOps
from jitney.model.stacks import Weights, initial_stacks, scan_layers
from jitney.model.state import Cache, State

Tokens = Int[Array, "B T"]
Kinds = Collection[str] | None  # of the taps to capture; None is all


class Layer(nn.Module):
    spec: LayerSpec

    def __call__(self, step: Step, number: Int[Array, ""], x: Hidden, state: State) -> tuple[Hidden, State, dict]:
        """The residual stream and the state after layer `number`, and what its taps captured."""
        spec, step = self.spec, step.in_layer(self.scope, self.spec, number)
        tap = step.tap

        def enter(branch: int, x: Hidden) -> Hidden:
            return step.norm(name, x) if (name := spec.norms_before[branch]) else x

        def leave(branch: int, y: Value) -> Value:
            return step.scale(step.norm(name, y) if (name := spec.norms_after[branch]) else y, spec.residual_scale)

        x = tap("hook_resid_pre", x)
        mixed, state = spec.mixer(step, enter(0, x), state)
        h = x + tap("hook_attn_out", leave(0, mixed))
        if not spec.parallel:
            x = h = tap("hook_resid_mid", h)
        y = h + tap("hook_mlp_out", leave(1, spec.feed_forward(step, enter(1, x))))
        return tap("hook_resid_post", spec.last(step, y) if spec.last else y), state, tap.found


class Transformer(nn.Module):
    config: Config
    ops: Ops = XlaOps()
    long_rope: bool = False  # whether longrope's long factors apply
    remat: bool = False  # a gradient keeps what enters each layer, and computes the layer again

    def __call__(
        self, tokens: Tokens, state: State | None = None, *, edits: Mapping[str, taps.EditFunction] | None = None
    ) -> tuple[Float[Array, "B T V"], State]:
        """The logits after each token, and the state from which to go on. Without `state` the tokens start a text."""
        from jitney.model.outline import tap_shapes  # which is made from this class

        tokens, start = room.prepared(self.config, self.ops, tokens, state)
        live, parsed = jnp.ones(tokens.shape, bool), taps.parse_edits(edits, tap_shapes(self.config)) if edits else ()
        hidden, after, _ = self.forward(tokens, start, live, parsed)
        logits = self.head(hidden, live)
        return (logits, room.spared(self.config, after)) if state is None else (room.flagged(logits, start), after)

    def forward(
        self, tokens: Tokens, state: State, live: Live, edits: taps.Edits = (), capture: Kinds = ()
    ) -> tuple[Hidden, State, taps.Captured]:
        step, x = self.embed(tokens, state, live, edits, capture)
        x, state, found = self.layers(step, x, state, range(self.config.layers))
        hidden = step.tap("ln_final.hook_normalized", step.norm("output_norm", x))
        captured = taps.Captured(step.tap.positions, step.tap.found, list(found.values()), tuple(found))
        return hidden, state.advanced(live.sum(1, dtype=jnp.int32)), captured

    def embed(self, tokens: Tokens, state: State, live: Live, edits: taps.Edits, capture: Kinds) -> tuple[Step, Hidden]:
        config, positions = self.config, state.positions(tokens.shape[1])
        rotations = {
            rope: self.ops.rotation(positions, jnp.asarray(rope.frequencies(self.long_rope)), live, gain=rope.gain)
            for rope in config.ropes
        }
        step = Step(config, self.ops, self.scope, live, taps.Taps(edits, capture, positions, live), rotations)
        x = step.embed("token_embd", tokens, config.vocab_size, config.width)
        x = step.tap("hook_embed", step.scale(x, config.embedding_scale))
        if config.learned_positions:
            x = x + step.embed("position_embd", positions, config.context_length, config.width)
        return replace(step, layer_input=config.layer_inputs(step, tokens, x) if config.layer_inputs else None), x

    def layers(self, step: Step, x: Hidden, state: State, numbers: range) -> tuple[Hidden, State, dict]:
        def init(spec: LayerSpec, key: Array) -> Weights:
            return Layer(spec, parent=None).init(key, step, 0, x, state)["params"]

        def run(spec: LayerSpec, number: Array, weights: Weights, carry: tuple[Hidden, Cache]) -> tuple[Any, dict]:
            inputs = carry[0], replace(state, cache=carry[1])
            y, after, found = Layer(spec, parent=None).apply({"params": weights}, step, number, *inputs)  # type: ignore[misc]
            return (y, after.cache), found

        if not self.has_variable("params", "blocks"):
            self.scope.param("blocks", initial_stacks, self.config, init)  # type: ignore[union-attr]
        blocks: Weights = self.get_variable("params", "blocks")
        each = jax.checkpoint(run, static_argnums=(0,)) if self.remat else run
        (y, cache), found = scan_layers(each, (x, state.cache), self.config, blocks, numbers)
        return y, replace(state, cache=cache), found

    def head(self, hidden: Hidden, live: Live) -> Float[Array, "B T V"]:
        config, step = self.config, Step(self.config, self.ops, self.scope, live)
        tied = config.tied and not self.has_variable("params", "output")
        logits = step.linear("token_embd" if tied else "output", hidden, config.vocab_size).value
        logits = logits if config.logit_scale == 1 else logits * config.logit_scale
        return self.ops.soft_cap(logits, live, cap=config.logit_cap) if config.logit_cap else logits
