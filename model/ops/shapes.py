"""Operations that give results of the right shapes and compute nothing. Every load traces a model with them, to learn
the shapes of its weights, and the real ones take several times as long to trace.
"""

from dataclasses import dataclass
from typing import Any

from jax import lax
from jaxtyping import Array, Float

from jitney.model.ops.base import DeltaInputs, Live, Place
from jitney.model.ops.xla import XlaOps
from jitney.model.state import State


@dataclass(frozen=True)
class ShapeOps(XlaOps):
    def linear(self, x: Array, weight: Any, live: Live, *, experts: Array | None = None, **_: Any) -> Array:
        return lax.full((*(x.shape[:-1] if experts is None else experts.shape), weight.shape[-2]), 0, x.dtype)

    def attend(
        self, queries: Array, keys: Array | None, values: Array | None, state: State, *_: Any, **options: Any
    ) -> tuple[Float[Array, "B T H Cv"], State]:
        size = options.get("value_size") or (queries if values is None else values).shape[-1]
        return lax.full((*queries.shape[:-1], size), 0, queries.dtype), state

    def convolve(self, x: Array, filters: Array, state: State, *_: Any, **__: Any) -> tuple[Array, State]:
        return x, state

    def delta_rule(self, inputs: DeltaInputs, state: State, ring: Place, live: Live) -> tuple[Array, State]:
        return inputs.values, state

    def _same_shape(self, x: Array, *_: Any, **__: Any) -> Array:
        return x

    activate = norm = rotate = _same_shape
