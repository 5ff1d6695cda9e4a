"""One forward as a layer sees it: weights by name, taps, and the back end's operations."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from flax.linen import initializers
from jaxtyping import Array, Float, Int

from jitney.model.config import Config, LayerSpec
from jitney.model.ops.base import Activation, Live, Ops
from jitney.model.ops.fusion import Pending, Value, activated, evaluated, unfused
from jitney.model.rope import Rope
from jitney.model.taps import Taps

_INITIALIZERS = {"bias": initializers.zeros, "scale": initializers.ones, "filter": initializers.normal(0.5)}


@dataclass(frozen=True)
class Step:
    config: Config
    ops: Ops
    scope: Any  # the Flax scope that holds the weights
    live: Live
    tap: Taps = field(default_factory=Taps)
    rotations: Mapping[Rope, Float[Array, "B T 2 R"]] = field(default_factory=dict)
    biases: frozenset[str] = frozenset()
    index: Int[Array, ""] | int = 0  # of the layer's state
    layer_input: Float[Array, "B T ..."] | None = None  # see `Config.layer_inputs`

    def in_layer(self, scope: Any, spec: LayerSpec, number: Int[Array, ""]) -> "Step":
        index = jnp.asarray(self.config.state_indices, jnp.int32)[number]
        own = None if self.layer_input is None else self.layer_input[:, :, number]
        return replace(
            self, scope=scope, tap=self.tap.in_layer(number), biases=spec.biases, index=index, layer_input=own
        )

    def weight(self, name: str, leaf: str, *shape: int, init: initializers.Initializer | None = None) -> Any:
        """Declares a weight under `init`. Under `apply` it may be packed, which Flax's own check would reject."""
        scope = self.scope.push(name, reuse=True)
        if scope.has_variable("params", leaf):
            return scope.get_variable("params", leaf)
        return scope.param(leaf, init or _INITIALIZERS.get(leaf, initializers.normal(0.02)), shape)

    def embed(self, name: str, ids: Int[Array, "B T"], rows: int, size: int) -> Float[Array, "B T size"]:
        return self.ops.embed(self.weight(name, "kernel", rows, size), ids, self.live)

    def linear(self, name: str, x: Value, *shape: int, experts: Int[Array, "B T chosen"] | None = None) -> Pending:
        """`x @ kernel.T + bias`. `shape` is the number of outputs, after the number of experts if there are any.

        Where the weights hold an adapter's factors beside the kernel, `x @ lora_a.T @ lora_b.T` is added.
        """
        x = evaluated(x)
        kernel = self.weight(name, "kernel", *shape, x.shape[-1])
        own = self.scope.get_variable("params", name)
        bias = self.weight(name, "bias", *shape) if name in self.biases or "bias" in own else None
        product = partial(self.ops.linear, live=self.live, experts=experts)
        if "lora_a" not in own:
            return Pending(partial(product, x, kernel, bias=bias))
        down, up = own["lora_a"]["kernel"], own["lora_b"]["kernel"]
        adapted = product(product(x, down), up, plus=product(x, kernel, bias=bias))
        return Pending(partial(unfused, adapted, partial(self.ops.activate, live=self.live)))

    def norm(self, name: str, x: Value, epsilon: float | None = None) -> Float[Array, "B T ... C"]:
        x, centred = evaluated(x), self.config.centred_norms
        scale = self.weight(name, "scale", x.shape[-1])
        bias = self.weight(name, "bias", x.shape[-1]) if centred else None
        return self.ops.norm(x, scale, self.live, epsilon=epsilon or self.config.epsilon, bias=bias, centre=centred)

    def activate(self, x: Value, activation: Activation) -> Value:
        return activated(x, activation, partial(self.ops.activate, live=self.live))

    def scale(self, x: Value, factor: Array | float) -> Value:
        """`x * factor`, rounded before any later sum: left to itself, XLA fuses the two in some programs only."""
        if isinstance(factor, float) and factor == 1:
            return x
        return x * factor if isinstance(x, Pending) else self.ops.activate(x * factor, "identity", self.live)


def split_heads(x: Value, size: int) -> Float[Array, "B T H C"]:
    x = evaluated(x)
    return x.reshape(*x.shape[:2], -1, size)


def join_heads(x: Float[Array, "B T H C"]) -> Float[Array, "B T HC"]:
    return x.reshape(*x.shape[:2], -1)
