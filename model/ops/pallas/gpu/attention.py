"""Paged attention, for decoding, verification and prefill alike."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jitney.model.ops.pallas.gpu import mosaic
from jitney.model.ops.pallas.gpu.mosaic import BY_ROW, MATRIX, Pipeline, Ref
from jitney.model.ops.pallas.tiles import QUERIES, Mode, Partials, Sight, padded, round_up, softmax_step
from jitney.model.ops.xla_attention import MASKED
from jitney.model.state import PAGE

_BLOCK = 64  # positions
_SPLITS = 4  # block `b` belongs to split `b % _SPLITS`, so that one row's cache is read by many multiprocessors
_STAGES = 2
_DEPTH = 16  # channels that a tensor core sums at once


@partial(jax.jit, static_argnums=(4, 5, 6, 7))
def attend(
    queries: Float[Array, "tiles G QUERIES C"],
    keys: Float[Array, "layers G P PAGE C"],
    values: Float[Array, "layers G P PAGE Cv"] | None,
    sight: Sight,
    used: int,
    value_size: int,
    cap: float,
    mode: Mode,
) -> Partials:
    """Gives the first `used` queries of each tile. Without `values`, they are the keys' first `value_size` channels.

    Wide heads do not fit a multiprocessor, so keys stream through in chunks of channels, with those of the queries,
    and each chunk of the values has blocks of its own. Each split's weighed values are rounded to the cache's type.
    """
    pools = [keys, keys if values is None else values]
    if any(pool.shape[-1] % _DEPTH for pool in pools):
        # A copy of the layer's cache, which only toy models need.
        pools = [padded(pool[sight.layer], _DEPTH) for pool in pools]
        queries, sight = padded(queries, _DEPTH), sight._replace(layer=jnp.zeros_like(sight.layer))
    (tiles, groups, _, size), pages, dtype = queries.shape, keys.shape[2], keys.dtype
    stored, channels = round_up(used, 8), round_up(value_size, _DEPTH)
    parts = mosaic.terms(queries.reshape(-1, QUERIES, size)[:, :stored], mode)
    key_width, value_width = _chunk_width(size, 256 // dtype.itemsize), _chunk_width(channels, 128)
    chunks, converts_keys = size // key_width, dtype != jnp.bfloat16

    def attention(parts: Ref, keys: Ref, values: Ref, sight: Sight, tops: Ref, totals: Ref, results: Ref) -> None:
        tile, group, piece = (lax.axis_index(axis) for axis in ("tile", "group", "piece"))
        split, value_chunk = lax.rem(piece, _SPLITS), lax.div(piece, _SPLITS)
        start, end, row = sight.start[tile], sight.end[tile], lax.div(tile, tiles // sight.table.shape[0])
        head = sight.layer[0] * groups + group
        first, last = mosaic.load(sight.first.at[tile], BY_ROW), mosaic.load(sight.last.at[tile], BY_ROW)

        def blocks_before(block: Array) -> Array:
            return lax.div(block + _SPLITS - 1 - split, _SPLITS)

        skipped = blocks_before(lax.div(start, _BLOCK))
        blocks = blocks_before(lax.div(end + _BLOCK, _BLOCK)) - skipped

        def position(block: Array) -> Array:
            return ((skipped + block) * _SPLITS + split) * _BLOCK

        def fetch_pages(pool: Ref, block: Array, chunk: Array, buffer: Ref, barrier: Ref) -> None:
            """The pages that no query of the tile sees are not read: the nearest one stands in for them."""
            for offset in range(0, _BLOCK, PAGE):
                page = sight.table[row, lax.div(jnp.clip(position(block) + offset, start, end), PAGE)]
                source = pool.at[head * pages + page, :, pl.ds(chunk * buffer.shape[1], buffer.shape[1])]
                plgpu.copy_gmem_to_smem(source, buffer.at[pl.ds(offset, PAGE)], barrier)

        def walk(
            query_ring: Ref, key_ring: Ref, value_ring: Ref, key_terms: Ref, value_terms: Ref, *barriers: Ref
        ) -> Any:
            def fetch_keys(step: Array, stage: Array, barrier: Ref) -> None:
                chunk = lax.rem(step, chunks)
                for index, part in enumerate(parts):  # the rest of the tile is stale, and sees nothing
                    source = part.at[tile * groups + group, :, pl.ds(chunk * key_width, key_width)]
                    plgpu.copy_gmem_to_smem(source, query_ring.at[stage, index, pl.ds(0, stored)], barrier)
                fetch_pages(keys, lax.div(step, chunks), chunk, key_ring.at[stage], barrier)

            def fetch_values(block: Array, stage: Array, barrier: Ref) -> None:
                fetch_pages(values, block, value_chunk, value_ring.at[stage], barrier)

            key_pipeline = Pipeline(fetch_keys, barriers[0], _STAGES, blocks * chunks)
            value_pipeline = Pipeline(fetch_values, barriers[1], _STAGES, blocks)
            key_pipeline.start()
            value_pipeline.start()

            def add_scores(step: Array, scores: Array) -> Array:
                stage = key_pipeline.wait(step)
                left, right = [query_ring.at[stage, part] for part in range(len(parts))], [key_ring.at[stage]]
                if converts_keys:
                    right = _as_operand(mosaic.load(right[0], swizzled=True), key_terms, mode)
                right = [term.transpose((1, 0)) for term in right]
                scores += mosaic.accumulated(scores.shape, partial(mosaic.add_product, left=left, right=right))
                key_pipeline.release(step)
                return scores

            def visit(block: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                (top, total, mixed), shape = carry, (QUERIES, _BLOCK)
                scores = lax.fori_loop(block * chunks, (block + 1) * chunks, add_scores, mosaic.filled(shape, 0))
                held, spread = position(block) + _iota(shape, 1), partial(mosaic.spread, shape=shape)
                visible = (held >= spread(first)) & (held <= spread(last))
                shares, fade, top, total = softmax_step(scores, visible, top, total, cap, spread)

                seen = mosaic.load(value_ring.at[value_pipeline.wait(block)], swizzled=True)
                held = position(block) + _iota(seen.shape, 0)
                # Stale slots may hold anything, and 0 times NaN is NaN.
                right = _as_operand(jnp.where((held >= start) & (held <= end), seen, 0.0), value_terms, mode)
                value_pipeline.release(block)
                add = partial(mosaic.add_product, left=mosaic.terms(shares, mode), right=right)
                return top, total, mixed * mosaic.spread(fade, mixed.shape) + mosaic.accumulated(mixed.shape, add)

            nothing = (mosaic.filled((QUERIES,), MASKED), mosaic.filled((QUERIES,), 0))
            return lax.fori_loop(0, blocks, visit, (*nothing, mosaic.filled((QUERIES, value_width), 0)))

        copies = _BLOCK // PAGE
        top, total, mixed = pl.run_scoped(
            walk,
            mosaic.shared((_STAGES, len(parts), QUERIES, key_width), jnp.bfloat16, key_width),
            mosaic.shared((_STAGES, _BLOCK, key_width), dtype, key_width),
            # A copy's tiles must divide its source, which for latent values is as wide as the keys.
            mosaic.shared((_STAGES, _BLOCK, value_width), dtype, math.gcd(value_width, pools[1].shape[-1])),
            mosaic.shared((len(parts), _BLOCK, key_width), jnp.bfloat16, key_width) if converts_keys else None,
            mosaic.shared((len(parts), _BLOCK, value_width), jnp.bfloat16, value_width),
            plgpu.Barrier(num_arrivals=copies + len(parts), num_barriers=_STAGES),
            plgpu.Barrier(num_arrivals=copies, num_barriers=_STAGES),
        )

        @pl.when(value_chunk == 0)
        def _() -> None:
            tops[split, tile, group], totals[split, tile, group] = top, total

        def store(buffer: Ref) -> None:
            buffer[...] = mixed.astype(dtype)
            plgpu.commit_smem()
            place = results.at[
                (split * tiles + tile) * groups + group, :, pl.ds(value_chunk * value_width, value_width)
            ]
            plgpu.copy_smem_to_gmem(buffer.at[pl.ds(0, stored)], place)
            plgpu.wait_smem_to_gmem(0)

        pl.run_scoped(store, mosaic.shared(mixed.shape, dtype, value_width))

    sums = jax.ShapeDtypeStruct((_SPLITS, tiles, groups, QUERIES), jnp.float32)
    results = (sums, sums, jax.ShapeDtypeStruct((_SPLITS * tiles * groups, stored, channels), dtype))
    grid = {"group": groups, "piece": _SPLITS * channels // value_width, "tile": tiles}
    flat = [pool.reshape(-1, *pool.shape[3:]) for pool in pools]
    top, total, mixed = mosaic.launch(attention, mode, results, grid)(parts, *flat, sight)
    mixed = mixed.reshape(_SPLITS, tiles, groups, stored, channels).astype(jnp.float32)
    return Partials(top[..., :used, None], total[..., :used, None], mixed[..., :used, :value_size])


def _chunk_width(channels: int, most: int) -> int:
    return max(width for width in range(_DEPTH, most + 1, _DEPTH) if channels % width == 0)


def _iota(shape: tuple[int, ...], axis: int) -> Array:
    return plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, shape, axis), MATRIX)


def _as_operand(x: Array, buffer: Ref, mode: Mode) -> list[Ref]:
    """The right operand of a product must lie in shared memory."""
    terms = mosaic.terms(x, mode)
    for index, term in enumerate(terms):
        buffer[index] = term
    plgpu.commit_smem()
    return [buffer.at[index] for index in range(len(terms))]
