"""Brings queries into tiles that share a key-value head, and merges what the kernel found for them."""

from functools import reduce
from types import ModuleType

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jitney.model.ops.base import Live, Place
from jitney.model.ops.pallas.tiles import QUERIES, Mode, Partials, Sight, padded, rounded
from jitney.model.ops.xla_attention import bounds
from jitney.model.state import PAGE, State


def read(
    kernels: ModuleType,
    mode: Mode,
    queries: Float[Array, "B T H C"],
    sinks: Float[Array, "H"] | None,
    state: State,
    place: Place,
    live: Live,
    window: Int[Array, ""] | int,
    cap: float,
    value_size: int,
) -> Float[Array, "B T H Cv"]:
    """Blocks start at fixed positions, so a query meets the same blocks in the same order whatever shares its tile."""
    keys, values = state.cache.keys[place.name], None if value_size else state.cache.values[place.name]
    (rows, tokens, heads, size), groups, table = queries.shape, keys.shape[1], state.table_of(place.name)
    sharing, (first, last, beyond) = heads // groups, bounds(state, place, live, window)

    def for_each_query(bound: Int[Array, "B T"], nothing: int) -> Int[Array, "tiles QUERIES"]:
        return padded(jnp.repeat(bound, sharing, axis=1), QUERIES, value=nothing).reshape(-1, QUERIES)

    first, last = for_each_query(first, table.shape[1] * PAGE), for_each_query(last, -1)
    start, end = jnp.where(last.max(1) < 0, 0, first.min(1)), last.max(1)
    sight = Sight(jnp.full(1, place.layer, jnp.int32), table, start, end, first, last)

    grouped = queries.reshape(rows, tokens, groups, sharing, size).swapaxes(1, 2).reshape(rows, groups, -1, size)
    tiled = padded(grouped, QUERIES, 1).reshape(rows, groups, -1, QUERIES, size).swapaxes(1, 2)
    used, channels = min(tokens * sharing, QUERIES), value_size or state.cache.values[place.name].shape[-1]
    partials = kernels.attend(tiled.reshape(-1, *tiled.shape[2:]), keys, values, sight, used, channels, cap, mode)

    def by_token(x: Float[Array, "splits tiles G used C"]) -> Float[Array, "splits B T H C"]:
        splits, channels = len(x), x.shape[-1]
        x = x.reshape(splits, rows, -1, *x.shape[2:]).swapaxes(2, 3).reshape(splits, rows, groups, -1, channels)
        x = x[..., : tokens * sharing, :].reshape(splits, rows, groups, tokens, sharing, channels)
        return x.swapaxes(2, 3).reshape(splits, rows, tokens, heads, channels)

    return jnp.where(beyond[..., None, None], jnp.nan, _merge(Partials(*map(by_token, partials)), sinks))


def _merge(partials: Partials, sinks: Float[Array, "H"] | None) -> Float[Array, "B T H Cv"]:
    sunk = -jnp.inf if sinks is None else sinks[:, None]
    top = reduce(jnp.maximum, partials.top, sunk)
    total, mixed = (reduce(jnp.add, rounded(jnp.exp(partials.top - top) * sums)) for sums in partials[1:])
    total += rounded(jnp.exp(sunk - top))
    return rounded(mixed / jnp.where(total == 0, 1, total))
