"""A mixture of experts' matmul in `jax.numpy`: one grouped product, of only the chosen experts."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jitney.model.weights.packed import Matrix

UNPACKED_VALUES = 2**29  # of the experts that an accelerator multiplies at once


def through_experts(
    multiply: Callable[[Array, Matrix, Array], Array],
    accelerator: bool,
    x: Float[Array, "B T ... K"],
    weight: Matrix,
    experts: Int[Array, "B T chosen"],
) -> Float[Array, "B T chosen N"]:
    """Sorts the (token, expert) pairs into tiles of one expert each, and multiplies each tile by its expert.

    A tile is as high as an expert's mean share, so there are at most two tiles an expert however the tokens fall.
    `lax.ragged_dot` would be shorter, but off a TPU it multiplies every token by every expert.
    """
    count, pairs = weight.shape[0], math.prod(experts.shape)
    rows, chosen = jnp.asarray(x).reshape(-1, x.shape[-1]), experts.reshape(pairs)
    uses = pairs // len(rows)  # of a row

    def grouped(tiles: Array, owners: Array) -> Array:
        def one(tile: tuple[Array, Array]) -> Array:
            return multiply(tile[0], weight, tile[1])

        # Each tile unpacks its expert. A CPU takes them in turn.
        at_once = max(1, UNPACKED_VALUES // math.prod(weight.shape[1:])) if accelerator else None
        if at_once and len(tiles) <= at_once:
            return jax.vmap(one)((tiles, owners))
        return lax.map(one, (tiles, owners), batch_size=at_once)

    height = pairs // count
    if height <= 2:  # as in decoding, where sorting would not leave fewer tiles than pairs
        return grouped(jnp.repeat(rows, uses, axis=0), chosen).reshape(*experts.shape, -1)
    places, owners = tiling(chosen, count, height)
    seated = jnp.zeros(len(owners) * height, jnp.int32).at[places].set(jnp.arange(pairs), unique_indices=True)
    products = grouped(rows[seated.reshape(-1, height) // uses], owners)
    return products.reshape(len(seated), -1)[places].reshape(*experts.shape, -1)


def tiling(chosen: Int[Array, "pairs"], count: int, height: int) -> tuple[Int[Array, "pairs"], Int[Array, "tiles"]]:
    """Each pair's place among the tiles' rows, and each tile's expert."""
    experts, tiles = jnp.arange(count), jnp.arange((len(chosen) + count * (height - 1)) // height)
    members = chosen[:, None] == experts
    ranks = jnp.cumsum(members, axis=0)
    firsts = jnp.where(experts < experts[:, None], -(-ranks[-1] // height), 0).sum(1)
    return jnp.where(members, firsts * height + ranks - 1, 0).sum(1), (tiles[:, None] >= firsts[1:]).sum(1)
