"""The sampler's operations in `jax.numpy`. None of them sorts the vocabulary."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.random import threefry2x32_p
from jaxtyping import Array, Float, Int, UInt32

from jitney.model.ops.base import Truncation

Total = Callable[[Array], Array]  # the sum along the last axis, which is kept


def penalize(
    logits: Float[Array, "T V"],
    history: Int[Array, "S"],
    lengths: Int[Array, "T"],
    penalty: Float[Array, ""],
    last_n: Int[Array, ""],
) -> Float[Array, "T V"]:
    ages = lengths[:, None] - jnp.arange(history.shape[0])
    ids = jnp.where((ages >= 1) & (ages <= last_n), history, logits.shape[1])
    seen = jnp.zeros(logits.shape, bool).at[jnp.arange(logits.shape[0])[:, None], ids].set(True, mode="drop")
    return jnp.where(seen, jnp.where(logits > 0, logits / penalty, logits * penalty), logits)


def truncate(
    total: Total, rounded: Callable[[Array], Array], logits: Float[Array, "B T V"], settings: Truncation
) -> Float[Array, "B T V"]:
    temperature, top_k, top_p, min_p = (jnp.asarray(x)[:, None, None] for x in jax.tree.leaves(settings))
    greedy = (temperature == 0) | (top_k == 1)
    top = logits.max(-1, keepdims=True)
    best, unlimited = jnp.argmax(logits, axis=-1, keepdims=True), jnp.full_like(top, jnp.inf)

    # A branch writes its operands and results to memory, so only the logits go in, and a number for each comes out.
    def within(limit: Array) -> Array:
        """How far each token lies below the best, in nats, and infinity for those beyond the limit."""
        depth = jnp.abs(top - rounded(logits)) / jnp.where(greedy, 1, temperature)
        return jnp.where(depth > limit, jnp.inf, depth)

    def kept(limit: Array) -> Array:
        depth, others = within(limit), jnp.arange(logits.shape[-1]) != best
        return jnp.where((jnp.exp(-depth) < min_p) | (greedy & others), jnp.inf, depth)

    def by_count(depth: Array) -> Array:
        return _depth_holding(total, depth, jnp.ones_like(depth), top_k)

    def by_mass(depth: Array) -> Array:
        return _depth_holding(total, depth, mass := jnp.exp(-depth), top_p * total(mass))

    def lowered(limit: Array, active: Array, find: Callable[[Array], Array]) -> Array:
        found = lax.cond((active & ~greedy).any(), lambda: find(within(limit)), lambda: limit)
        return jnp.where(active, jnp.minimum(found, limit), limit)

    def limit_and_mass() -> tuple[Array, Array]:
        limit = lowered(lowered(unlimited, top_k > 0, by_count), top_p < 1, by_mass)
        return limit, total(jnp.exp(-kept(limit)))

    limit, mass = lax.cond(greedy.all(), lambda: (unlimited, jnp.ones_like(top)), limit_and_mass)
    return jnp.where(jnp.isfinite(top), -kept(limit) - jnp.log(mass), jnp.nan)


def _depth_holding(total: Total, depth: Float[Array, "B T V"], weights: Float[Array, "B T V"], enough: Array) -> Array:
    """The least depth down to which the weights sum to `enough`, found bit by bit: depths order as their bits do."""
    keys = lax.bitcast_convert_type(depth, jnp.int32)

    def settle(index: Array, found: Array) -> Array:
        trial = found | (jnp.int32(1 << 30) >> index).astype(jnp.int32)
        return jnp.where(total(jnp.where(keys < trial, weights, 0)) < enough, trial, found)

    found = lax.fori_loop(0, 31, settle, jnp.zeros((*depth.shape[:-1], 1), jnp.int32))
    return lax.bitcast_convert_type(jnp.minimum(found, keys.max(-1, keepdims=True)), jnp.float32)


def random_bits(
    seeds: UInt32[Array, "B 2"], counters: Int[Array, "B T"], ids: Int[Array, "V"]
) -> UInt32[Array, "B T V"]:
    """Threefry-2x32 (Salmon et al. 2011) of (id, counter), whatever generator the program has chosen for JAX."""
    words = (seeds[:, :1, None], seeds[:, 1:, None], ids, counters[..., None])
    first, second = threefry2x32_p.bind(*jnp.broadcast_arrays(*(word.astype(jnp.uint32) for word in words)))
    return first ^ second


def gumbel(seeds: UInt32[Array, "B 2"], counters: Int[Array, "B T"], vocabulary: int) -> Float[Array, "B T V"]:
    # Large noise comes from small u, where floats are dense, so that rare tokens keep their true chance.
    u = (random_bits(seeds, counters, jnp.arange(vocabulary)).astype(jnp.float32) + 0.5) * 2.0**-32
    return -jnp.log(-jnp.log1p(-jnp.minimum(u, 1 - 2.0**-24)))
