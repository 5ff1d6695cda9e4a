"""Paged attention in `jax.numpy`, a block of positions at a time (online softmax; Milakov and Gimelshein 2018)."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jitney.model.ops.base import Live, Place
from jitney.model.ops.xla_matmul import Product, sums_of_products
from jitney.model.state import PAGE, State

BLOCK_PAGES = 16
# A GPU reports to the host after each block, so an accelerator's are wider: up to WIDE_BLOCK_PAGES, as far as they
# keep all the rows' positions to MOST_POSITIONS and a head's scores to MOST_SCORES.
WIDE_BLOCK_PAGES = 64
MOST_POSITIONS = 2**14
MOST_SCORES = 2**20
# Up to this many queries of one key head are summed as the pages are read. More need a matmul, and it a copy of them.
FUSED_QUERIES = 8
MASKED = -1e30  # finite, so that a block in which a query sees nothing yields no NaN

# Q counts the queries of one key head: each of its R query heads, for each of the T tokens.
Carry = tuple[Float[Array, "Q B G"], Float[Array, "Q B G"], Float[Array, "Q B G Cv"]]


class Reader(NamedTuple):
    """What is static in `read`. `cap` and `value_size` are `Ops.attend`'s."""

    product: Product
    accelerator: bool
    cap: float
    value_size: int


class _Sight(NamedTuple):
    """Each query sees the positions from `first` through `last`. For padding that is none."""

    layer: Int[Array, ""] | int
    table: Int[Array, "B W"]
    first: Int[Array, "B T"]
    last: Int[Array, "B T"]

    def pages(self) -> tuple[Int[Array, "B"], Int[Array, "B"]]:
        """The first and the last entry of each row's table that a query sees."""
        return self.first.min(1) // PAGE, self.last.max(1) // PAGE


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


def bounds(
    state: State, place: Place, live: Live, window: Int[Array, ""] | int
) -> tuple[Int[Array, "B T"], Int[Array, "B T"], Live]:
    """The first and the last position that each token sees, and the tokens beyond their table, whose result is NaN.

    Those see nothing, like padding: their first is the table's end, and their last is -1.
    """
    positions, room = state.positions(live.shape[1]), state.table_of(place.name).shape[1] * PAGE
    first, sees = jnp.where(window > 0, jnp.maximum(positions - window + 1, 0), 0), live & (positions < room)
    return jnp.where(sees, first, room), jnp.where(sees, positions, -1), live & ~sees


def read(
    reader: Reader,
    queries: Float[Array, "B T H C"],
    sinks: Float[Array, "H"] | None,
    state: State,
    place: Place,
    live: Live,
    window: Int[Array, ""] | int,
) -> Float[Array, "B T H Cv"]:
    """Each row starts at the first page that it sees, and the loop ends when the longest row does.

    So the time follows the positions held and not the table. A row that has ended repeats one page, unseen.
    """
    first, last, beyond = bounds(state, place, live, window)
    sight = _Sight(place.layer, state.table_of(place.name), first, last)
    result = _seen_blocks(reader, queries, sinks, state.cache.keys[place.name], state.cache.values[place.name], sight)
    return jnp.where(beyond[..., None, None], jnp.nan, result)


def _block_pages(reader: Reader, sight: _Sight) -> int:
    (rows, tokens), width = sight.first.shape, sight.table.shape[1]
    wide = min(WIDE_BLOCK_PAGES * PAGE, MOST_POSITIONS // rows, MOST_SCORES // (rows * tokens)) // PAGE
    return min(max(BLOCK_PAGES, wide) if reader.accelerator else BLOCK_PAGES, width)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _seen_blocks(
    reader: Reader, queries: Array, sinks: Array | None, keys: Array, values: Array, sight: _Sight
) -> Array:
    (first, last), step = sight.pages(), _block_pages(reader, sight)
    blocks = 1 if step == sight.table.shape[1] else (last - first).max() // step + 1  # one block needs no loop
    return _attend(reader, blocks, sight, queries, sinks, keys, values)


@_seen_blocks.defjvp
def _every_block(reader: Reader, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
    """`grad` needs a loop of fixed length. The blocks that this adds have no share in the result."""
    *arrays, sight = primals
    blocks = -(-sight.table.shape[1] // _block_pages(reader, sight))
    return jax.jvp(partial(_attend, reader, blocks, sight), tuple(arrays), tuple(tangents[:-1]))


def _attend(
    reader: Reader, blocks: Any, sight: _Sight, queries: Array, sinks: Array | None, keys: Array, values: Array
) -> Float[Array, "B T H Cv"]:
    (rows, tokens, heads, size), groups, step = queries.shape, keys.shape[1], _block_pages(reader, sight)
    grouped = queries.reshape(rows, tokens, groups, -1, size).transpose(3, 1, 0, 2, 4).reshape(-1, rows, groups, size)
    first, last = (bound.T[..., None, None] for bound in (sight.first, sight.last))
    earliest, latest = sight.first.min(1)[:, None, None], sight.last.max(1)[:, None, None]
    (first_page, last_page), fused = sight.pages(), reader.accelerator and len(grouped) <= FUSED_QUERIES
    if keys.dtype == jnp.bfloat16 and not fused:  # once, and not by every block's product
        grouped = grouped.astype(keys.dtype)

    def visit(block: Array, carry: Carry) -> Carry:
        start = first_page[:, None] + block * step
        pages = jnp.take_along_axis(sight.table, jnp.minimum(start + jnp.arange(step), last_page[:, None]), axis=1)
        held = (start * PAGE + jnp.arange(step * PAGE))[:, None]

        def gather(pool: Array) -> Float[Array, "B G S C"]:
            found = pool.at[sight.layer, jnp.arange(groups)[:, None], pages[:, None]].get(mode="clip")
            # Stale slots may hold anything, and 0 times NaN is NaN.
            used = (held >= earliest) & (held <= latest)
            return jnp.where(used[..., None], found.reshape(rows, groups, step * PAGE, -1), 0)

        top, total, mixed = carry
        seen = gather(keys)
        if fused:
            scores = jnp.stack(sums_of_products(list(grouped[..., None, :]), seen, axis=3))
        else:
            scores = reader.product("qbgc,bgsc->qbgs", grouped, seen)
        scores = reader.cap * jnp.tanh(scores / reader.cap) if reader.cap else scores
        by_token = scores.reshape(-1, tokens, *scores.shape[1:])
        scores = jnp.where((held >= first) & (held <= last), by_token, MASKED).reshape(scores.shape)
        new_top = lax.stop_gradient(jnp.maximum(top, scores.max(-1)))
        shares, fade = jnp.exp(scores - new_top[..., None]), jnp.exp(top - new_top)
        seen = seen[..., : reader.value_size] if reader.value_size else gather(values)
        update = _weighted_sums(shares, seen) if fused else reader.product("qbgs,bgsc->qbgc", shares, seen)
        return new_top, total * fade + shares.sum(-1), mixed * fade[..., None] + update

    zeros = jnp.zeros(grouped.shape[:3], jnp.float32)
    top, total = zeros + MASKED, zeros
    if sinks is not None:
        sunk = zeros + jnp.repeat(sinks.reshape(groups, -1).T, tokens, axis=0)[:, None]
        top = lax.stop_gradient(jnp.maximum(top, sunk))
        total = jnp.exp(sunk - top)
    zero = jnp.float32(0)
    if reader.accelerator:  # where a program spells out its layers, XLA would write all their zeros before the first
        zero, _ = lax.optimization_barrier((zero, lax.stop_gradient(grouped)))
    start = (top, total, jnp.full((*zeros.shape, reader.value_size or values.shape[-1]), zero))
    with jax.named_scope(f"blocks_of_{step * PAGE}_positions"):
        _, total, mixed = lax.fori_loop(0, blocks, visit, start)
    result = (mixed / jnp.where(total == 0, 1, total)[..., None]).reshape(-1, tokens, rows, groups, mixed.shape[-1])
    return result.transpose(2, 1, 3, 0, 4).reshape(rows, tokens, heads, -1)


def _weighted_sums(shares: Float[Array, "Q B G S"], values: Float[Array, "B G S C"]) -> Float[Array, "Q B G C"]:
    """One kernel that gathers the values too.

    The products are taken flat. With axes of their own, XLA would transpose the values or write the products out.
    """
    (rows, groups, positions, size), shares = values.shape, lax.optimization_barrier(shares.transpose(1, 2, 0, 3))
    products = values.reshape(rows, groups, 1, -1) * jnp.repeat(shares.ravel(), size).reshape(*shares.shape[:3], -1)
    return products.reshape(rows, groups, -1, positions, size).sum(3).transpose(2, 0, 1, 3)
