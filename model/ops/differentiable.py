"""A back end's operations over whole sequences, with gradients.

Each value is the back end's own, so it has the bits that it has in sampling. Each gradient is that of the same
operation on `xla`, at the same inputs.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jitney.model.ops.base import DeltaInputs, Live, Ops, Place
from jitney.model.ops.fusion import unfused
from jitney.model.ops.xla import XlaOps
from jitney.model.state import Cache, State, StateSpec
from jitney.model.weights.packed import Matrix, Packed

_BLOCK_VALUES = 1 << 22  # of a packed matrix that a gradient decodes at once


@dataclass(frozen=True)
class _Reference(XlaOps):
    """What a gradient goes through. `inner` decodes packed matrices for it, several times as fast as XLA on a CPU."""

    inner: Ops = field(kw_only=True)

    def multiply(
        self, x: Float[Array, "B T ... K"], weight: Matrix, live: Live, experts: Int[Array, "B T chosen"] | None
    ) -> Float[Array, "B T ... N"]:
        if experts is not None or not isinstance(weight, Packed):
            return super().multiply(x, weight, live, experts)
        height, width = weight.shape
        blocks = -(-height * width // _BLOCK_VALUES)
        rows = jnp.arange(height + -height % blocks).reshape(blocks, 1, -1)

        @jax.checkpoint
        def times(own: Int[Array, "1 n"]) -> Array:
            return self.product("...k,nk->...n", x, self.inner.embed(lax.stop_gradient(weight), own, own < height)[0])

        if blocks == 1:
            return times(rows[0])
        return jnp.moveaxis(lax.map(times, rows), 0, -2).reshape(*x.shape[:-1], -1)[..., :height]


def _paired(name: str) -> Callable[..., Any]:
    """The operation of that name, whose keywords are static unless they are arrays."""

    def operation(self: "DifferentiableOps", *arguments: Any, **keywords: Any) -> Any:
        static = {key: value for key, value in keywords.items() if isinstance(value, str | int | float)}
        arrays = {key: value for key, value in keywords.items() if key not in static}
        return self.run(lambda ops, own, named: getattr(ops, name)(*own, **named, **static), arguments, arrays)

    return operation


@dataclass(frozen=True)
class DifferentiableOps(XlaOps):
    """Every forward starts its rows, from `start`'s state.

    A gradient would keep a copy of the cache for every layer, so there is none: each operation gets an empty one of a
    single layer. The state holds only each pool's latest keys and values, for the layers that have none of their own.
    """

    inner: Ops = field(kw_only=True)
    spec: StateSpec = field(kw_only=True)

    def start(self, rows: int, tokens: int) -> State:
        def zeros(heads: int, size: int) -> Array:
            return jnp.zeros((rows, tokens, heads, size), jnp.float32)

        keys = {pool.name: zeros(pool.kv_heads, pool.key_size) for pool in self.spec.pools}
        values = {pool.name: zeros(pool.kv_heads, pool.value_size) for pool in self.spec.pools}
        return replace(State.empty(StateSpec(()), rows, tokens), cache=Cache(keys, values, {}))

    def run(self, operation: Callable[..., Any], *arguments: Any) -> Any:
        """`operation(ops, *arguments)`."""
        if isinstance(self.inner, XlaOps):
            return operation(self.inner, *arguments)
        return _with_reference_gradient(self.inner, operation, arguments)

    embed, rotate, route, mix, decay, soft_cap = map(_paired, ("embed", "rotate", "route", "mix", "decay", "soft_cap"))
    norm, rotation, _product = map(_paired, ("norm", "rotation", "linear"))

    def activate(self, x: Array, activation: Any, live: Live) -> Array:
        return self.run(lambda ops, x, live: ops.activate(x, activation, live), x, live)

    def linear(  # type: ignore[override]
        self,
        x: Float[Array, "B T ... K"],
        weight: Matrix,
        live: Live,
        *,
        bias: Array | None = None,
        experts: Int[Array, "B T chosen"] | None = None,
        **epilogue: Any,
    ) -> Float[Array, "B T ... N"]:
        """Only a sum stays fused, as the gradients of the rest of the epilogue need the product by itself."""
        plus = epilogue.pop("plus", None) if list(epilogue) == ["plus"] else None
        y = self._product(x, weight, live, bias=bias, experts=experts, plus=plus)
        return unfused(y, partial(self.activate, live=live), **epilogue)

    def attend(  # type: ignore[override]
        self, queries: Array, keys: Any, values: Any, state: State, place: Place, live: Live, **options: Any
    ) -> tuple[Array, State]:
        def attend(ops: Ops, queries: Array, keys: Array, values: Array | None, live: Live, sinks: Any) -> Array:
            empty = self._empty(ops, live)
            return ops.attend(queries, keys, values, empty, Place(place.name, 0), live, sinks=sinks, **options)[0]

        if keys is None:
            keys, values = state.cache.keys[place.name], state.cache.values[place.name]
        elif values is not None:
            state = state.with_pool(place.name, keys, values)
        sinks = options.pop("sinks", None)
        return self.run(attend, queries, keys, values, live, sinks), state

    def convolve(
        self, x: Array, filters: Array, state: State, ring: Place, live: Live, **options: Any
    ) -> tuple[Array, State]:
        def convolve(ops: Ops, x: Array, filters: Array, live: Live) -> Array:
            return ops.convolve(x, filters, self._empty(ops, live), Place(ring.name, 0), live, **options)[0]

        return self.run(convolve, x, filters, live), state

    def delta_rule(self, inputs: DeltaInputs, state: State, ring: Place, live: Live) -> tuple[Array, State]:
        def delta_rule(ops: Ops, inputs: DeltaInputs, live: Live) -> Array:
            return ops.delta_rule(inputs, self._empty(ops, live), Place(ring.name, 0), live)[0]

        return self.run(delta_rule, inputs, live), state

    def logprobs(self, logits: Float[Array, "B T V"], tokens: Int[Array, "B T"], live: Live) -> Float[Array, "B T"]:
        """The log-probability of each token, and 0 for padding."""
        return _logprobs(self.inner, logits, tokens, live)

    def _empty(self, ops: Ops, live: Live) -> State:
        pools = tuple(replace(pool, layers=1) for pool in self.spec.pools)
        recurrent = tuple((name, 1, shape) for name, _, shape in self.spec.recurrent)
        return State.empty(StateSpec(pools, recurrent), len(live), live.shape[1], ops.cache_dtype)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _with_reference_gradient(ops: Ops, operation: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return operation(ops, *arguments)


def _reference_gradient(ops: Ops, operation: Callable[..., Any], arguments: tuple[Any, ...], gradient: Any) -> Any:
    return (jax.vjp(partial(operation, _Reference(inner=ops)), *arguments)[1](gradient),)


_with_reference_gradient.defvjp(
    lambda ops, operation, arguments: (operation(ops, *arguments), arguments), _reference_gradient
)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _logprobs(ops: Ops, logits: Array, tokens: Array, live: Live) -> Array:
    return _logprobs_forward(ops, logits, tokens, live)[0]


def _logprobs_forward(ops: Ops, logits: Array, tokens: Array, live: Live) -> tuple[Array, tuple[Array, ...]]:
    every = ops.log_softmax(logits, live)[0]
    return jnp.where(live, jnp.take_along_axis(every, tokens[..., None], -1)[..., 0], 0), (every, tokens, live)


def _logprobs_backward(ops: Ops, kept: tuple[Array, ...], gradient: Array) -> tuple[Array, None, None]:
    """In one pass over the vocabulary, where differentiating the softmax takes several."""
    every, tokens, live = kept
    slopes = (tokens[..., None] == jnp.arange(every.shape[-1])) - jnp.exp(every)
    return jnp.where(live[..., None], gradient[..., None] * slopes, 0), None, None


_logprobs.defvjp(_logprobs_forward, _logprobs_backward)
