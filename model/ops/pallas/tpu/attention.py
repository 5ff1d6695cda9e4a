"""Paged attention, for decoding, verification and prefill alike."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from jitney.model.ops.pallas.tiles import QUERIES, Mode, Partials, Sight, softmax_step
from jitney.model.ops.pallas.tpu import mosaic
from jitney.model.ops.pallas.tpu.mosaic import Ref
from jitney.model.ops.xla_attention import MASKED
from jitney.model.state import PAGE

_BLOCK = 128  # positions
MOST_ENTRIES = 2**16  # of the page tables, which lie in scalar memory and then take a quarter of it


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

    A step of the grid takes one block of positions, for all the heads. Each of its pages is an operand of its own.
    """
    (tiles, groups, _, size), (rows, width) = queries.shape, sight.table.shape
    if rows > 1 and rows * width > MOST_ENTRIES:

        def attend_rows(start: int, end: int) -> Partials:
            own = slice(start * tiles // rows, end * tiles // rows)
            seen = Sight(sight.layer, sight.table[start:end], *(bound[own] for bound in sight[2:]))
            return attend(queries[own], keys, values, seen, used, value_size, cap, mode)

        halves = attend_rows(0, rows // 2), attend_rows(rows // 2, rows)
        return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), *halves)
    pools, offsets = [keys] if values is None else [keys, values], range(0, _BLOCK, PAGE)

    def position(start: Array, step: Array) -> Array:
        return (lax.div(start, _BLOCK) + step) * _BLOCK

    def page(offset: int, tile: Array, step: Array, layer: Ref, table: Ref, start: Ref, end: Ref) -> tuple[Any, ...]:
        """The pages that no query of the tile sees are not read: the nearest one stands in for them."""
        nearest = jnp.maximum(jnp.minimum(position(start[tile], step) + offset, end[tile]), start[tile])
        entry = table[lax.div(tile, tiles // rows) * width + lax.div(nearest, PAGE)]
        return layer[0], 0, jnp.where(end[tile] < 0, 0, entry), 0, 0

    def attention(
        _: Ref, __: Ref, starts: Ref, ends: Ref, queries: Ref, first: Ref, last: Ref, pages: list[list[Ref]], *sums: Ref
    ) -> None:
        (top, total, mixed), tile, step = sums, pl.program_id(0), pl.program_id(1)
        start, end = starts[tile], ends[tile]
        at = position(start, step)

        @pl.when(step == 0)
        def begin() -> None:
            top[...], total[...], mixed[...] = jnp.full_like(top, MASKED), jnp.zeros_like(total), jnp.zeros_like(mixed)

        def visit(group: Array) -> None:
            keys, values = (jnp.concatenate([page[group] for page in pages[index]]) for index in (0, -1))
            scores = mosaic.product(queries[group], keys, mode, transposed=True)
            held = at + lax.broadcasted_iota(jnp.int32, scores.shape, 1)
            visible = (held >= first[...]) & (held <= last[...])
            shares, fade, top[group], total[group] = softmax_step(
                scores, visible, top[group], total[group], cap, lambda x: x
            )
            held = at + lax.broadcasted_iota(jnp.int32, (_BLOCK, value_size), 0)
            # Stale slots may hold anything, and 0 times NaN is NaN.
            seen = jnp.where((held >= start) & (held <= end), values[:, :value_size].astype(jnp.float32), 0)
            mixed[group] = mixed[group] * fade + mosaic.product(shares, seen, mode)

        pl.when(at <= end)(lambda: pl.loop(0, groups)(visit))

    def own(*shape: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, *shape), lambda tile, *_: (tile, *[0] * len(shape)))

    shapes = [(groups, QUERIES, channels) for channels in (1, 1, value_size)]
    sums = mosaic.launch(
        attention,
        mode,
        [jax.ShapeDtypeStruct((tiles, *shape), jnp.float32) for shape in shapes],
        (tiles, jnp.maximum(sight.end // _BLOCK - sight.start // _BLOCK, 0).max() + 1),
        num_scalar_prefetch=4,
        in_specs=[
            own(groups, QUERIES, size),
            *[own(QUERIES, 1)] * 2,
            [
                [pl.BlockSpec((None, groups, None, *pool.shape[3:]), partial(page, offset)) for offset in offsets]
                for pool in pools
            ],
        ],
        out_specs=[own(*shape) for shape in shapes],
    )(
        *(sight.layer, sight.table.reshape(-1), sight.start, sight.end),
        *(queries, sight.first[..., None], sight.last[..., None]),
        [[pool] * len(offsets) for pool in pools],
    )
    return Partials(*(x[None, :, :, :used] for x in sums))
