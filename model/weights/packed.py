"""A packed weight as a pytree."""

from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

import jax
from jaxtyping import Array, Float, Int, Int8, Shaped, UInt16

from jitney.model.weights.layouts import Layout

Part = TypeVar("Part")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Panels:
    """Matrices of one layout: `slots` of them, with an axis of experts or none. `layouts` gives the last axis."""

    codes: Shaped[Array, "slots *experts panels _"]
    scales: UInt16[Array, "slots *experts panels _"] | None
    subscales: Int8[Array, "slots *experts panels _"] | None
    layout: Layout = field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed(Generic[Part]):
    """One weight of every layer, or a single weight, of logical `shape` `[*experts, N, K]`.

    Files such as Q4_K_M store the same weight in different types in different layers, so there is a part for each
    type, and `places` gives each layer's (part, slot). Slicing a stack for a kernel would copy it; `at` only notes
    which layer the operations are to read.
    """

    parts: tuple[Part, ...]  # `Panels` as loaded; one `Slabs` once a back end has laid it out for a device
    shape: tuple[int, ...] = field(metadata={"static": True})
    places: tuple[tuple[int, int], ...] = field(default=((0, 0),), metadata={"static": True})
    layer: Int[Array, ""] | None = None

    def at(self, layer: Int[Array, ""]) -> "Packed":
        return replace(self, layer=layer)


Matrix = Packed | Float[Array, "*experts N K"]
