"""Multiplies by weights that are still in their file, so that a CPU can run a model that it has no room for."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jitney.model.files.checkpoint import Tensor
from jitney.model.ops.base import Live
from jitney.model.ops.xla import XlaOps
from jitney.model.weights.packed import Matrix
from jitney.model.weights.unread import Unread

_PIECE_VALUES = 1 << 20


@dataclass(frozen=True)
class FromFileOps(XlaOps):
    """Takes `Unread` weights. Every forward reads the file again, so it suits one short text."""

    def look_up(self, table: Matrix, ids: Int[Array, "B T"]) -> Float[Array, "B T D"]:
        if not isinstance(table, Unread):
            return super().look_up(table, ids)

        def rows(tensor: Tensor, ids: np.ndarray) -> np.ndarray:
            read = tensor.dense_rows()
            return np.concatenate([read(row, row + 1) for row in ids.ravel().tolist()])

        return _on_host(rows, table, (*ids.shape, table.shape[-1]), ids)

    def multiply(
        self, x: Float[Array, "B T ... K"], weight: Matrix, live: Live, experts: Int[Array, "B T chosen"] | None
    ) -> Float[Array, "B T ... N"]:
        if not isinstance(weight, Unread):
            return super().multiply(x, weight, live, experts)
        if experts is None:
            experts = jnp.zeros(x.shape[:-1], jnp.int32)
        elif x.ndim == 3:
            x = jnp.broadcast_to(x[:, :, None], (*experts.shape, x.shape[-1]))
        return _on_host(_multiply, weight, (*experts.shape, weight.shape[-2]), x, experts)


def _on_host(function: Any, weight: Unread, shape: tuple[int, ...], *arguments: Array) -> Array:
    def call(layer: Any, *arguments: Any) -> np.ndarray:
        return function(weight.tensors[int(layer)], *map(np.asarray, arguments)).reshape(shape)

    layer = 0 if weight.layer is None else weight.layer
    return jax.pure_callback(call, jax.ShapeDtypeStruct(shape, jnp.float32), layer, *arguments)


def _multiply(tensor: Tensor, x: np.ndarray, experts: np.ndarray) -> np.ndarray:
    (rows, columns), read = tensor.shape[-2:], tensor.dense_rows()
    products, step = np.empty((*experts.shape, rows), np.float32), max(1, _PIECE_VALUES // columns)

    def piece(place: tuple[int, int]) -> None:
        (expert, start), stop = place, min(place[1] + step, rows)
        own = experts == expert
        products[own, start:stop] = x[own] @ read(expert * rows + start, expert * rows + stop).T

    with ThreadPoolExecutor() as pool:
        list(pool.map(piece, [(e, start) for e in np.unique(experts).tolist() for start in range(0, rows, step)]))
    return products
