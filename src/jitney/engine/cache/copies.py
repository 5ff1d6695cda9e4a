"""The small programs with which the host rearranges a cache between forwards."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jitney.model.state import Cache

Snapshot = dict[str, Float[Array, "layers ..."]]
Index = Int[Array, ""]

empty = jax.jit(Cache.empty, static_argnames=("spec", "pages", "slots", "dtype", "ring"))


@partial(jax.jit, static_argnames=("pages", "slots"))
def grown(cache: Cache, *, pages: int, slots: int) -> Cache:
    def pad(x: Array, axis: int, size: int) -> Array:
        return jnp.pad(x, [(0, size - n if i == axis else 0) for i, n in enumerate(x.shape)])

    recurrent = {name: pad(x, 1, slots) for name, x in cache.recurrent.items()}
    return Cache(pad(cache.keys, 2, pages), pad(cache.values, 2, pages), recurrent)


@jax.jit
def read_page(cache: Cache, page: Index) -> tuple[Array, Array]:
    return cache.keys[:, :, page], cache.values[:, :, page]


@partial(jax.jit, donate_argnames="cache")
def write_page(cache: Cache, page: Index, contents: tuple[Array, Array]) -> Cache:
    write = partial(jax.lax.dynamic_update_index_in_dim, index=page, axis=2)
    return replace(cache, keys=write(cache.keys, contents[0]), values=write(cache.values, contents[1]))


@jax.jit
def snapshot(cache: Cache, slot: Index, length: Index) -> Snapshot:
    return {name: x[:, slot, length % x.shape[2]] for name, x in cache.recurrent.items()}


@partial(jax.jit, donate_argnames="cache")
def restore(cache: Cache, slot: Index, length: Index, saved: Snapshot) -> Cache:
    recurrent = {name: x.at[:, slot, length % x.shape[2]].set(saved[name]) for name, x in cache.recurrent.items()}
    return replace(cache, recurrent=recurrent)
