"""Paged attention in `jax.numpy`, a block of positions at a time (online softmax; Milakov and Gimelshein 2018)."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jitney.model.ops.base import Live, Place
from jitney.model.state import PAGE, State
from jitney.model.weights.unpack import Product

BLOCK_PAGES = 16
# An accelerator has wider blocks, as far as they keep a head's scores for all the queries to MOST_SCORES.
WIDE_BLOCK_PAGES = 128
MOST_SCORES = 2**20
_MASKED = -1e30  # finite, so that a block in which a query sees nothing yields no NaN

Carry = tuple[Float[Array, "B G R T"], Float[Array, "B G R T"], Float[Array, "B G R T C"]]


class Reader(NamedTuple):
    """What is static in `read`. `cap` and `value_size` are `Ops.attend`'s."""

    product: Product
    accelerator: bool
    cap: float
    value_size: int


class _Sight(NamedTuple):
    """Each query sees the positions from `first` through `last`. For padding that is none."""

    layer: Int[Array, ""] | int
    table: Int[Array, "B blocks pages"]
    first: Int[Array, "B T"]
    last: Int[Array, "B T"]


def write(
    state: State, place: Place, keys: Float[Array, "B T G C"], values: Float[Array, "B T G Cv"] | None, live: Live
) -> State:
    table, positions = state.table_of(place.name), state.positions(keys.shape[1])
    key_pool, value_pool = state.cache.keys[place.name], state.cache.values[place.name]
    pages = jnp.take_along_axis(table, positions // PAGE, axis=1, mode="clip")
    # An index past the pool drops the write.
    pages = jnp.where(live & (positions < table.shape[1] * PAGE), pages, key_pool.shape[2])

    def scatter(pool: Array, new: Array | None) -> Array:
        if new is None:
            return pool
        return pool.at[place.layer, :, pages, positions % PAGE].set(new.astype(pool.dtype), mode="drop")

    return state.with_pool(place.name, scatter(key_pool, keys), scatter(value_pool, values))


def read(
    reader: Reader,
    queries: Float[Array, "B T H C"],
    sinks: Float[Array, "H"] | None,
    state: State,
    place: Place,
    live: Live,
    window: Int[Array, ""] | int,
) -> Float[Array, "B T H Cv"]:
    """Visits only the blocks that some query sees, so that the time follows the tokens held and not the table."""
    table = state.table_of(place.name)
    width, positions = table.shape[1], state.positions(live.shape[1])
    wide = min(max(BLOCK_PAGES, MOST_SCORES // (live.size * PAGE)), WIDE_BLOCK_PAGES)
    step = min(wide if reader.accelerator else BLOCK_PAGES, width)
    table = jnp.pad(table, ((0, 0), (0, -width % step))).reshape(len(live), -1, step)
    earliest = jnp.where(window > 0, jnp.maximum(positions - window + 1, 0), 0)
    sight = _Sight(place.layer, table, jnp.where(live, earliest, width * PAGE), jnp.where(live, positions, -1))
    result = _seen_blocks(reader, queries, sinks, state.cache.keys[place.name], state.cache.values[place.name], sight)
    return jnp.where((live & (positions >= width * PAGE))[..., None, None], jnp.nan, result)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _seen_blocks(
    reader: Reader, queries: Array, sinks: Array | None, keys: Array, values: Array, sight: _Sight
) -> Array:
    _, blocks, step = sight.table.shape
    first, last = sight.first.min() // (step * PAGE), jnp.minimum(sight.last.max() // (step * PAGE), blocks - 1)
    # A GPU reports to the host at each turn of a loop with traced bounds. One block needs no loop at all.
    return _attend(reader, (0, 1) if blocks == 1 else (first, last + 1), sight, queries, sinks, keys, values)


@_seen_blocks.defjvp
def _every_block(reader: Reader, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
    """`grad` needs a loop of fixed length. The blocks that this adds have no share in the result."""
    *arrays, sight = primals
    return jax.jvp(partial(_attend, reader, (0, sight.table.shape[1]), sight), tuple(arrays), tuple(tangents[:-1]))


def _attend(
    reader: Reader,
    blocks: tuple[Any, Any],
    sight: _Sight,
    queries: Array,
    sinks: Array | None,
    keys: Array,
    values: Array,
) -> Float[Array, "B T H Cv"]:
    (rows, tokens, _, size), groups, length = queries.shape, keys.shape[1], sight.table.shape[2] * PAGE
    grouped = queries.reshape(rows, tokens, groups, -1, size)

    def visit(block: Array, carry: Carry) -> Carry:
        held = block * length + jnp.arange(length)
        visible = (held >= sight.first[..., None]) & (held <= sight.last[..., None])

        def gather(pool: Array) -> Array:
            found = jnp.moveaxis(pool[sight.layer, :, sight.table[:, block]], 2, 1).reshape(rows, groups, length, -1)
            # Stale slots may hold anything, and 0 times NaN is NaN.
            return jnp.where(visible.any(1)[:, None, :, None], found, 0)

        top, total, mixed = carry
        seen = gather(keys)
        scores = reader.product("btgrc,bgsc->bgrts", grouped, seen)
        scores = reader.cap * jnp.tanh(scores / reader.cap) if reader.cap else scores
        scores = jnp.where(visible[:, None, None], scores, _MASKED)
        new_top = lax.stop_gradient(jnp.maximum(top, scores.max(-1)))
        shares, fade = jnp.exp(scores - new_top[..., None]), jnp.exp(top - new_top)
        seen = seen[..., : reader.value_size] if reader.value_size else gather(values)
        update = reader.product("bgrts,bgsc->bgrtc", shares, seen)
        return new_top, total * fade + shares.sum(-1), mixed * fade[..., None] + update

    zeros = jnp.zeros((rows, groups, grouped.shape[3], tokens), jnp.float32)
    top, total = zeros + _MASKED, zeros
    if sinks is not None:
        sunk = zeros + sinks.reshape(groups, -1, 1)
        top = lax.stop_gradient(jnp.maximum(top, sunk))
        total = jnp.exp(sunk - top)
    start = (top, total, jnp.zeros((*zeros.shape, reader.value_size or values.shape[-1]), jnp.float32))
    _, total, mixed = lax.fori_loop(*blocks, visit, start)
    return jnp.moveaxis(mixed / jnp.where(total == 0, 1, total)[..., None], 3, 1).reshape(*queries.shape[:3], -1)
