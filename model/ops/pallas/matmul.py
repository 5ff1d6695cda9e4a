"""Brings tokens into tiles that each multiply one matrix: a layer's, or one of its experts."""

import math
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jitney.model.ops.base import Live
from jitney.model.ops.pallas.tiles import WEIGHT_TILE, Mode, padded
from jitney.model.ops.xla_experts import tiling
from jitney.model.weights.packed import Packed
from jitney.model.weights.slabs import Slabs


def multiply(
    kernels: ModuleType,
    mode: Mode,
    x: Float[Array, "B T ... K"],
    weight: Packed[Slabs],
    live: Live,
    experts: Int[Array, "B T chosen"] | None,
    plus: Float[Array, "B T ... N"] | None,
) -> Float[Array, "B T ... N"]:
    """The kernel gets the whole stack, and the place in it of each tile's matrix. Tiles of padding are skipped.

    `plus` is added to the product, and is not for experts.
    """
    shape, count = x.shape[:-1] if experts is None else experts.shape, math.prod(weight.shape[:-2])
    rows, pairs = padded(x.reshape(-1, x.shape[-1]), WEIGHT_TILE[1]), math.prod(shape)
    wanted = jnp.repeat(live.reshape(-1), pairs // live.size)
    height = kernels.tile_height(-(-pairs // count), experts is not None, mode)
    owners: Any
    places: Array | slice
    if experts is None:
        rows, wanted, owners, places = padded(rows, 8, 1), padded(wanted, height), 0, slice(pairs)
    else:
        places, owners = tiling(experts.reshape(pairs), count, height)
        owners = owners[:pairs]
        sources = jnp.where(wanted, jnp.arange(pairs) // (pairs // len(rows)), -1)
        sources = jnp.full(len(owners) * height, -1).at[places].set(sources, unique_indices=True)
        rows, wanted = rows[sources], sources >= 0
    owners = jnp.where(
        wanted.reshape(-1, height).any(1), (0 if weight.layer is None else weight.layer) * count + owners, -1
    )
    stack = jax.tree.map(lambda array: array.reshape(-1, *array.shape[-2:]), weight.parts[0])
    if plus is not None:
        plus = jnp.broadcast_to(jnp.asarray(plus, jnp.float32), (*shape, weight.shape[-2]))
        plus = padded(plus.reshape(pairs, -1), 8, WEIGHT_TILE[0])
    return kernels.multiply(rows, stack, owners, plus, height, mode)[places, : weight.shape[-2]].reshape(*shape, -1)
