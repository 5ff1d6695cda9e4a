"""How a mesh's `model` axis divides the weights.

A matrix that reads the residual stream is divided by output rows, and one that writes to it by input columns, so that
a pair of them needs one sum across the devices (Shoeybi et al. 2019). Vectors are small, and every device has them.
"""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jitney.model.weights.layouts import PANEL
from jitney.model.weights.packed import Packed

DATA, MODEL = "data", "model"
_WRITES_THE_STREAM = re.compile(r"attn_output|ffn_down.*|ssm_out|shortconv_out")

Cut = Literal["rows", "columns"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Divided(Packed):
    """A weight on a mesh. `cut` is None if it divides neither way, and every device then has all of it."""

    cut: Cut | None = field(default=None, metadata={"static": True})

    def spec(self, array: Any) -> PartitionSpec:
        """For an array of a part. In any layout it ends in an axis of rows and one of columns."""
        if self.cut is None:
            return PartitionSpec()
        return PartitionSpec(*[None] * (array.ndim - (2 if self.cut == "rows" else 1)), MODEL)

    def specs(self) -> Any:
        """The tree with a PartitionSpec for each array."""
        return replace(jax.tree.map(lambda _: PartitionSpec(), self), parts=jax.tree.map(self.spec, self.parts))

    def piece(self, pieces: int) -> Packed:
        """Inside `shard_map`, where the arrays are one device's: the weight that they form."""
        shape = list(self.shape)
        if self.cut:
            shape[-2 if self.cut == "rows" else -1] //= pieces
        return Packed(self.parts, tuple(shape), self.places, self.layer)


def divide(weight: Packed, module: str, mesh: Mesh) -> Divided:
    """Chooses the cut for the weight of `module`, such as "ffn_down"."""
    cut = _cut(weight, mesh.shape[MODEL], by_columns=bool(_WRITES_THE_STREAM.fullmatch(module)))
    return Divided(weight.parts, weight.shape, weight.places, weight.layer, weight.order, cut)


def distribute(weight: Packed, module: str, mesh: Mesh) -> Divided:
    """Sends each of this process's devices its own piece."""
    divided = divide(weight, module, mesh)
    return jax.tree.map(lambda array, spec: send(array, mesh, spec), divided, divided.specs())


def send(array: Any, mesh: Mesh, spec: PartitionSpec) -> jax.Array:
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec), np.asarray(array).__getitem__)


def _cut(weight: Packed, pieces: int, by_columns: bool) -> Cut | None:
    """A piece has whole panels, and whole blocks or for floats whole pairs of columns."""
    columns = math.lcm(*(part.layout.span if part.layout.planes else 2 for part in weight.parts))
    if pieces == 1:
        return None
    if by_columns and weight.shape[-1] % (columns * pieces) == 0:
        return "columns"
    return "rows" if weight.shape[-2] % (PANEL * pieces) == 0 else None
