"""Matmul from packed weights. A step takes 128 whole rows of the matrix, and decodes them a block at a time."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from jitney.model.ops.pallas.tiles import Mode, padded, rounded, slab_reader
from jitney.model.ops.pallas.tpu import mosaic
from jitney.model.ops.pallas.tpu.mosaic import LANES, Ref
from jitney.model.weights.slabs import BLOCK_COLUMNS, SLAB, Slabs


def tile_height(tokens: int, grouped: bool, mode: Mode) -> int:
    """Tokens in a tile. Each expert's last tile is partly empty, so theirs are lower."""
    return 32 if grouped else 128


@partial(jax.jit, static_argnums=(4, 5))
def multiply(
    x: Float[Array, "M K"],
    weights: Slabs,
    owners: Int[Array, "tiles"],
    plus: Float[Array, "M N"] | None,
    height: int,
    mode: Mode,
) -> Float[Array, "M N"]:
    """Multiplies each tile of `height` tokens by the matrix that owns it, and adds `plus`. The last may be short.

    The product of a tile whose owner is -1 is zero.
    """
    (tokens, columns), outputs, coding = x.shape, weights.codes.shape[1], weights.coding
    x, arrays = padded(x, height, 1), jax.tree.leaves(weights)

    def span(block: Array, size: int) -> pl.Slice | slice:
        return pl.ds(pl.multiple_of(block * size, size), size)

    def matmul(owners: Ref, x: Ref, arrays: list[Ref], result: Ref, *turned: Ref) -> None:
        def add_block(block: Array, total: Array) -> Array:
            along = span(block, BLOCK_COLUMNS)
            if coding is None:
                return total + mosaic.product(x[:, along], arrays[0][:, along], mode, transposed=True)
            read = slab_reader(
                coding,
                vector=lambda index: turned[0][span(block * (coding.bits // 2) + index, SLAB), :],
                word=lambda index: turned[1][pl.ds(block * coding.step_words + index, 1), :],
                spread=lambda step: step,
            )
            return total + mosaic.product(x[:, along], jnp.concatenate([read(slab) for slab in range(SLAB)]), mode)

        result[...] = jnp.zeros_like(result)

        @pl.when(owners[pl.program_id(0)] >= 0)
        def _() -> None:
            # With the matrix's rows along the lanes, a slab is whole registers and its step is one row.
            for array, buffer in zip(arrays, turned, strict=False):
                buffer[...] = array[...].T
            result[...] = lax.fori_loop(0, columns // BLOCK_COLUMNS, add_block, result[...])

    def rows(tile: Array, step: Array, owners: Ref) -> tuple[Array, Array, int]:
        """A tile that is skipped stays on one block, which is then not copied again."""
        return jnp.maximum(owners[tile], 0), jnp.where(owners[tile] < 0, 0, step), 0

    product = mosaic.launch(
        matmul,
        mode,
        jax.ShapeDtypeStruct((len(x), outputs), jnp.float32),
        (len(owners), outputs // LANES),
        num_scalar_prefetch=1,
        in_specs=[
            pl.BlockSpec((height, columns), lambda tile, *_: (tile, 0)),
            [pl.BlockSpec((None, LANES, array.shape[2]), rows) for array in arrays],
        ],
        out_specs=pl.BlockSpec((height, LANES), lambda tile, step, _: (tile, step)),
        scratch_shapes=[pltpu.VMEM((array.shape[2], LANES), jnp.int32) for array in arrays if coding],
    )(owners, x if mode.exact else x.astype(jnp.bfloat16), arrays)[:tokens]
    return product if plus is None else product + rounded(plus)
