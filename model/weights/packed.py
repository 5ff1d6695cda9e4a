"""A packed weight as a pytree."""

from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Int8, Shaped

from jitney.model.weights.layouts import Layout

Part = TypeVar("Part")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Panels:
    """Matrices of one layout: `slots` of them, with an axis of experts or none. `layouts` gives the last axis."""

    codes: Shaped[Array, "slots *experts panels _"]
    scales: Shaped[Array, "slots *experts panels _"] | None
    subscales: Int8[Array, "slots *experts panels _"] | None
    layout: Layout = field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed(Generic[Part]):
    """One weight of every layer, or a single weight, of logical `shape` `[*experts, N, K]`.

    Files such as Q4_K_M store the same weight in different types in different layers, so there is a part for each
    type, and `places` gives each layer's (part, slot). Slicing a stack for a kernel would copy it; `at` only notes
    which layer the operations are to read.

    GPTQ's act-order stores the columns sorted by their scale. Stored column `j` is then column `order[..., j]`.
    """

    parts: tuple[Part, ...]  # `Panels` as loaded; one `Slabs` once a back end has laid it out for a device
    shape: tuple[int, ...] = field(metadata={"static": True})
    places: tuple[tuple[int, int], ...] = field(default=((0, 0),), metadata={"static": True})
    layer: Int[Array, ""] | None = None
    order: Int[Array, "layers *experts K"] | None = None

    def at(self, layer: Int[Array, ""]) -> "Packed":
        return replace(self, layer=layer)

    def own_order(self) -> Int[Array, "*experts K"]:
        return jnp.asarray(self.order)[0 if self.layer is None else self.layer]

    def restore(self, rows: Float[Array, "... K"], expert: Int[Array, ""] | None = None) -> Float[Array, "... K"]:
        """Stored rows, of the whole weight or of one `expert`, with their columns in the matrix's own order."""
        if self.order is None:
            return rows
        places = jnp.argsort(self.own_order() if expert is None else self.own_order()[expert])
        return rows[..., places] if places.ndim == 1 else jnp.take_along_axis(rows, places[:, None], axis=-1)


Matrix = Packed | Float[Array, "*experts N K"]


def is_packed(node: Any) -> bool:
    """As `is_leaf`, it keeps a walk over weights from entering the packed ones."""
    return isinstance(node, Packed)


def arranged(
    x: Float[Array, "B T ... K"], weight: Matrix, experts: Int[Array, "B T chosen"] | None
) -> Float[Array, "B T ... K"]:
    """The input of `Ops.linear`, with its columns in the order in which `weight` stores its own."""
    if not isinstance(weight, Packed) or weight.order is None:
        return x
    if experts is None:
        return jnp.take(x, weight.own_order(), axis=-1, mode="clip")
    return jnp.take_along_axis(x if x.ndim == 4 else x[:, :, None], weight.own_order()[experts], axis=-1, mode="clip")
