"""The small programs with which the host rearranges a cache between forwards."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jitney.model.state import Cache

Snapshot = dict[str, Float[Array, "layers ..."]]
Page = tuple[dict[str, Array], dict[str, Array]]  # of the keys and of the values, in each pool
Index = Int[Array, ""]

empty = jax.jit(Cache.empty, static_argnames=("spec", "pages", "slots", "dtype", "ring"))


@partial(jax.jit, static_argnames=("pages", "slots"))
def grown(cache: Cache, *, pages: int, slots: int) -> Cache:
    def pad(x: Array, axis: int, size: int) -> Array:
        return jnp.pad(x, [(0, size - n if i == axis else 0) for i, n in enumerate(x.shape)])

    recurrent = {name: pad(x, 1, slots) for name, x in cache.recurrent.items()}
    keys, values = jax.tree.map(lambda pool: pad(pool, 2, pages), (cache.keys, cache.values))
    return Cache(keys, values, recurrent)


@jax.jit
def read_page(cache: Cache, page: Index) -> Page:
    return jax.tree.map(lambda pool: pool[:, :, page], (cache.keys, cache.values))


@partial(jax.jit, donate_argnames="cache")
def write_page(cache: Cache, page: Index, contents: Page) -> Cache:
    write = partial(jax.lax.dynamic_update_index_in_dim, index=page, axis=2)
    keys, values = jax.tree.map(write, (cache.keys, cache.values), contents)
    return replace(cache, keys=keys, values=values)


@jax.jit
def snapshot(cache: Cache, slot: Index, length: Index) -> Snapshot:
    return {name: x[:, slot, length % x.shape[2]] for name, x in cache.recurrent.items()}


@partial(jax.jit, donate_argnames="cache")
def restore(cache: Cache, slot: Index, length: Index, saved: Snapshot) -> Cache:
    recurrent = {name: x.at[:, slot, length % x.shape[2]].set(saved[name]) for name, x in cache.recurrent.items()}
    return replace(cache, recurrent=recurrent)
