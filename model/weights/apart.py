"""A weight whose layers are separate arrays."""

from dataclasses import dataclass

import jax
from jax import lax
from jaxtyping import Array, Int

from jitney.model.weights.packed import Packed


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Apart:
    """For a library that takes only whole arrays, as cuBLAS does: XLA would copy each layer out of a stack for it.

    A loop cannot choose among arrays, so a program has to spell out the layers of a model that has such a weight.
    """

    layers: tuple[Packed, ...]

    def at(self, layer: Int[Array, ""] | int) -> Packed:
        """A traced `layer` costs a branch and a copy."""
        if isinstance(layer, int):
            return self.layers[layer]
        return lax.switch(layer, [lambda own=own: own for own in self.layers])
