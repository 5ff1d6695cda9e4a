"""The small programs with which the host rearranges a cache between forwards."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jitney.model.state import Cache, StateSpec

Snapshot = dict[str, Float[Array, "layers ..."]]
Page = dict[str, tuple[Array, Array]]  # its keys and its values, by pool
Index = Int[Array, ""]

empty = jax.jit(Cache.empty, static_argnames=("spec", "pages", "slots", "dtype", "ring", "window_pages"))


@partial(jax.jit, static_argnames=("spec", "pages", "window_pages", "slots"))
def grown(cache: Cache, *, spec: StateSpec, pages: int, window_pages: int, slots: int) -> Cache:
    def pad(x: Array, axis: int, size: int) -> Array:
        return jnp.pad(x, [(0, size - n if i == axis else 0) for i, n in enumerate(x.shape)])

    sizes = {pool.name: window_pages if pool.window else pages for pool in spec.pools}
    keys, values = ({name: pad(x, 2, sizes[name]) for name, x in each.items()} for each in (cache.keys, cache.values))
    return Cache(keys, values, {name: pad(x, 1, slots) for name, x in cache.recurrent.items()})


@partial(jax.jit, static_argnames="pools")
def read_page(cache: Cache, page: Index, *, pools: tuple[str, ...]) -> Page:
    return {name: (cache.keys[name][:, :, page], cache.values[name][:, :, page]) for name in pools}


@partial(jax.jit, donate_argnames="cache")
def write_page(cache: Cache, page: Index, contents: Page) -> Cache:
    write = partial(jax.lax.dynamic_update_index_in_dim, index=page, axis=2)
    keys = {name: write(cache.keys[name], new) for name, (new, _) in contents.items()}
    values = {name: write(cache.values[name], new) for name, (_, new) in contents.items()}
    return replace(cache, keys=cache.keys | keys, values=cache.values | values)


@jax.jit
def snapshot(cache: Cache, slot: Index, length: Index) -> Snapshot:
    return {name: x[:, slot, length % x.shape[2]] for name, x in cache.recurrent.items()}


@partial(jax.jit, donate_argnames="cache")
def restore(cache: Cache, slot: Index, length: Index, saved: Snapshot) -> Cache:
    recurrent = {name: x.at[:, slot, length % x.shape[2]].set(saved[name]) for name, x in cache.recurrent.items()}
    return replace(cache, recurrent=recurrent)
