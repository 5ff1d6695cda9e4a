"""The small programs with which the host rearranges a cache between forwards."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jitney.model.state import Cache, StateSpec

Indices = Int[Array, "N"]

empty = jax.jit(Cache.empty, static_argnames=("spec", "pages", "slots", "dtype", "ring", "window_pages"))


@partial(jax.jit, static_argnames=("spec", "pages", "window_pages", "slots", "replicas"))
def grown(cache: Cache, *, spec: StateSpec, pages: int, window_pages: int, slots: int, replicas: int) -> Cache:
    """Each replica's part of an array grows at its own end."""

    def pad(x: Array, axis: int, size: int) -> Array:
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        parts = x.reshape(*before, replicas, x.shape[axis] // replicas, *after)
        room = [(0, size // replicas - n if i == axis + 1 else 0) for i, n in enumerate(parts.shape)]
        return jnp.pad(parts, room).reshape(*before, size, *after)

    sizes = {pool.name: window_pages if pool.window else pages for pool in spec.pools}
    keys, values = ({name: pad(x, 2, sizes[name]) for name, x in each.items()} for each in (cache.keys, cache.values))
    return Cache(keys, values, {name: pad(x, 1, slots) for name, x in cache.recurrent.items()})


# These take arrays of indices. On a mesh, XLA would gather a whole pool on every device to slice it at a single one.


@partial(jax.jit, static_argnames="pools")
def read_pages(cache: Cache, pages: Indices, *, pools: tuple[str, ...]) -> Cache:
    keys, values = ({name: each[name][:, :, pages] for name in pools} for each in (cache.keys, cache.values))
    return Cache(keys, values, {})


@partial(jax.jit, donate_argnames="cache")
def write_pages(cache: Cache, pages: Indices, contents: Cache) -> Cache:
    def written(pools: dict[str, Array], new: dict[str, Array]) -> dict[str, Array]:
        return pools | {name: pools[name].at[:, :, pages].set(array) for name, array in new.items()}

    return replace(cache, keys=written(cache.keys, contents.keys), values=written(cache.values, contents.values))


@jax.jit
def snapshot(cache: Cache, slot: Int[Array, "1 1"], length: Int[Array, ""]) -> Cache:
    return Cache({}, {}, {name: x[:, slot, length % x.shape[2]] for name, x in cache.recurrent.items()})


@partial(jax.jit, donate_argnames="cache")
def restore(cache: Cache, slot: Int[Array, "1 1"], length: Int[Array, ""], saved: Cache) -> Cache:
    arrays = {
        name: x.at[:, slot, length % x.shape[2]].set(saved.recurrent[name]) for name, x in cache.recurrent.items()
    }
    return replace(cache, recurrent=arrays)
