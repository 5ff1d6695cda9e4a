"""Matmul from packed weights. They are decoded in registers, and so are the left operand; the tokens are the right."""

import math
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from jitney.model.ops.pallas.gpu import mosaic
from jitney.model.ops.pallas.gpu.mosaic import BY_ROW, ROWS, Pipeline, Ref
from jitney.model.ops.pallas.tiles import Mode, round_up, rounded, slab_reader
from jitney.model.weights.slabs import BLOCK_COLUMNS, SLAB, Slabs

_FLOAT_COLUMNS = 128  # in a step of the pipeline
_BLOCKS_WANTED = 256  # about two for each multiprocessor, so that all run at once
_MOST_SPLITS = 8
_FEW_TOKENS = 32  # up to here each split has blocks of its own
_SHARED_BYTES = 110_000  # two blocks then share a multiprocessor
_BY_TOKEN = plgpu.Layout.WGMMA_TRANSPOSED  # a tile of results, as memory holds it


def tile_height(tokens: int, grouped: bool, mode: Mode) -> int:
    """Tokens in a tile. With few, fewer are copied in and out, and the product is as wide as ever."""
    return round_up(pl.cdiv(tokens, pl.cdiv(tokens, _product_width(mode))), 8)


def _product_width(mode: Mode) -> int:
    return 32 if mode.exact else 64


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

    M is a multiple of 8. The product of a tile whose owner is -1 is zero.
    K is cut into splits by the weight's shape alone, and their sums are added in order. With few tokens the splits run
    side by side, to give every multiprocessor work, and XLA adds them. Otherwise one block does. The bits are the same.
    Every tile reads the weights. Those that read the same ones are neighbours in the grid, so as to share the cache.
    """
    (tokens, columns), outputs, coding = x.shape, weights.codes.shape[1], weights.coding
    width, last = BLOCK_COLUMNS if coding else _FLOAT_COLUMNS, len(owners) - 1
    steps = columns // width
    split_steps = pl.cdiv(steps, min(max(1, _BLOCKS_WANTED * ROWS // outputs), _MOST_SPLITS))
    splits = pl.cdiv(steps, split_steps)
    side_by_side = splits if tokens <= _FEW_TOKENS else 1
    block_steps = split_steps * (splits // side_by_side)
    inside = [plus] if plus is not None and side_by_side == 1 else []

    terms, arrays = mosaic.terms(rounded(x), mode), jax.tree.leaves(weights)
    shapes = [(len(terms), _product_width(mode), width), *((ROWS, array.shape[2] // steps) for array in arrays)]
    dtypes = [array.dtype for array in (terms[0], *arrays)]
    stage_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in zip(shapes, dtypes, strict=True))
    stages, slice_width = min(max(2, _SHARED_BYTES // stage_bytes), 4), SLAB if coding else width
    buffers = [mosaic.shared((stages, *shapes[i]), dtypes[i], slice_width) for i in (0, 1)]
    buffers += [plgpu.SMEM((stages, *shape), jnp.int32) for shape in shapes[2:]]

    def add_step(staged: list[Ref], accumulator: Ref) -> None:
        def add(values: Array, at: int) -> None:
            right = [staged[0].at[term, :, pl.ds(at, slice_width)].transpose((1, 0)) for term in range(len(terms))]
            mosaic.add_product(accumulator, mosaic.terms(values, mode), right)

        if coding is None:
            return add(mosaic.load(staged[1], swizzled=True), 0)
        read = slab_reader(
            coding,
            vector=lambda index: mosaic.load(staged[1].at[:, pl.ds(index * SLAB, SLAB)], swizzled=True),
            word=lambda index: mosaic.load(staged[2].at[:, index], BY_ROW),
            spread=partial(mosaic.spread, shape=(ROWS, SLAB)),
        )
        for slab in range(SLAB):
            add(read(slab), slab * SLAB)

    def matmul(
        owners: Ref,
        terms: list[Ref],
        arrays: list[Ref],
        added: list[Ref],
        result: Ref,
        buffers: list[Ref],
        barriers: Ref,
    ) -> None:
        side, tile = lax.axis_index("split"), lax.axis_index("tokens")
        rows = pl.ds(lax.axis_index("outputs") * ROWS, ROWS)
        # A short tile is filled up with tokens of the one before, whose results it does not store.
        held = pl.ds(jnp.minimum(tile * (height // 8), (tokens - height) // 8) * 8, height)
        owner, first = owners[tile], side * block_steps
        count = jnp.where(owner < 0, 0, jnp.minimum(block_steps, steps - first))

        def fetch(step: Array, stage: Array, barrier: Ref) -> None:
            copies: list[tuple[Ref, tuple, Ref]]
            copies = [(term, (held,), buffers[0].at[stage, i, pl.ds(0, height)]) for i, term in enumerate(terms)]
            copies += [
                (array, (owner, rows), buffer.at[stage]) for array, buffer in zip(arrays, buffers[1:], strict=True)
            ]
            for source, index, target in copies:
                along = pl.ds((first + step) * target.shape[1], target.shape[1])
                plgpu.copy_gmem_to_smem(source.at[(*index, along)], target, barrier)

        pipeline = Pipeline(fetch, barriers, stages, count)
        pipeline.start()

        def next_step(step: Array, total: Array) -> Array:
            stage = pipeline.wait(step)
            add = partial(add_step, [buffer.at[stage] for buffer in buffers])
            # A tensor core truncates as it adds, so it is given only a step's products to sum.
            total += mosaic.accumulated((ROWS, _product_width(mode)), add)[:, :height]
            pipeline.release(step)
            return total

        def next_split(split: Array, total: Array) -> Array:
            start, zeros = split * split_steps, mosaic.filled((ROWS, height), 0)
            return total + lax.fori_loop(start, jnp.minimum(start + split_steps, count), next_step, zeros)

        total = lax.fori_loop(0, splits // side_by_side, next_split, mosaic.filled((ROWS, height), 0))

        def store(count: int) -> None:
            own, sums = (pl.ds(tile * height, count), rows), plgpu.layout_cast(total[:, height - count :], _BY_TOKEN)
            for array in added:
                sums += mosaic.load(array.at[own].transpose((1, 0)), _BY_TOKEN)
            result.at[(side, *own)].transpose((1, 0))[...] = sums

        if tokens % height == 0:
            return store(height)
        pl.when(tile < last)(partial(store, height))
        pl.when(tile == last)(partial(store, tokens % height))

    result = jax.ShapeDtypeStruct((side_by_side, tokens, outputs), jnp.float32)
    grid = {"split": side_by_side, "outputs": outputs // ROWS, "tokens": len(owners)}
    scratch = [buffers, plgpu.Barrier(num_arrivals=len(terms) + len(arrays), num_barriers=stages)]
    product = reduce(jnp.add, mosaic.launch(matmul, mode, result, grid, scratch)(owners, terms, arrays, inside))
    return product if plus is None or inside else product + rounded(plus)
