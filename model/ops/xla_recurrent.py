"""The recurrent operations in `jax.numpy`. They are float32 at either precision, since their errors would add up."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jitney.model.ops.base import DeltaInputs, Live, Place
from jitney.model.state import State

CHUNK = 64
_einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)

Memory = Float[Array, "B H Ck Cv"]


def convolve(
    rounded: Callable[[Array], Array],
    accelerator: bool,
    x: Float[Array, "B T C"],
    filters: Float[Array, "C taps"],
    state: State,
    ring: Place,
    live: Live,
) -> tuple[Float[Array, "B T C"], State]:
    (rows, tokens, _), taps = x.shape, filters.shape[1]
    joined = jnp.concatenate([_recall(accelerator, state, ring), x], axis=1)
    mixed = sum(rounded(joined[:, tap : tap + tokens] * filters[:, tap]) for tap in range(taps))
    counts = _kept_counts(state, ring, live)
    recent = joined[jnp.arange(rows)[:, None, None], counts[..., None] + jnp.arange(taps - 1)]
    return jnp.asarray(mixed), _remember(state, ring, counts, recent)


def delta_rule(
    recur: Callable[[Memory, DeltaInputs, bool], tuple[Array, Array]],
    total: Callable[..., Array],
    accelerator: bool,
    given: DeltaInputs,
    state: State,
    ring: Place,
    live: Live,
) -> tuple[Float[Array, "B T H Cv"], State]:
    queries, keys, values, decay, strength = given

    def unit(x: Array) -> Array:
        scaled = x * lax.rsqrt(total(x, squared=True) + 1e-6)
        return jnp.tile(scaled, (1, 1, values.shape[2] // x.shape[2], 1))

    # With no decay and no strength, padding leaves the memory as it is.
    gates = (jnp.where(live[..., None], gate, 0) for gate in (decay, strength))
    inputs = DeltaInputs(unit(queries) * queries.shape[-1] ** -0.5, unit(keys), values, *gates)
    read, memories = recur(_recall(accelerator, state, ring), inputs, _keeps_each(state, ring, live))
    return read, _remember(state, ring, _kept_counts(state, ring, live), memories)


def recur(
    memory: Memory, given: DeltaInputs, each: bool
) -> tuple[Float[Array, "B T H Cv"], Float[Array, "B kept H Ck Cv"]]:
    inputs = (*given[:3], given.decay[..., None], given.strength[..., None])
    rows, tokens, *head = given.values.shape
    if each or tokens == 1:
        found: tuple[Array, Array]
        _, found = lax.scan(_token, memory, tuple(x.swapaxes(0, 1) for x in inputs))
        read, memories = found
        return read.swapaxes(0, 1), memories.swapaxes(0, 1)
    memory, chunks = _by_chunks(memory, *map(_in_chunks, inputs))
    return chunks.transpose(1, 0, 3, 2, 4).reshape(rows, -1, *head)[:, :tokens], memory[:, None]


def _token(memory: Memory, inputs: tuple[Array, ...]) -> tuple[Memory, tuple[Float[Array, "B H Cv"], Memory]]:
    query, key, value, decay, strength = inputs
    memory = memory * jnp.exp(decay)[..., None]
    correction = (value - _einsum("bhk,bhkv->bhv", key, memory)) * strength
    memory = memory + key[..., None] * correction[..., None, :]
    return memory, (_einsum("bhk,bhkv->bhv", query, memory), memory)


def _in_chunks(x: Float[Array, "B T H C"]) -> Float[Array, "chunks B H CHUNK C"]:
    size = min(CHUNK, x.shape[1])
    padded = jnp.pad(x, ((0, 0), (0, -x.shape[1] % size), (0, 0), (0, 0)))
    return padded.reshape(len(x), -1, size, *x.shape[2:]).transpose(1, 0, 3, 2, 4)


def _unit_lower_inverse(x: Float[Array, "... N N"]) -> Float[Array, "... N N"]:
    """Of the matrix with ones on its diagonal and `x` below, by doubling the blocks that are already inverted.

    On a CPU, `triangular_solve` waits for XLA's threads from one of them, and hangs when all are in it, as on a mesh.
    """
    order = np.arange(x.shape[-1])
    inverse = jnp.broadcast_to(jnp.eye(len(order)), x.shape)
    for level in range((len(order) - 1).bit_length()):
        blocks = order >> level
        joining = jnp.where((blocks[:, None] == blocks + 1) & (blocks % 2 == 0), x, 0)
        inverse -= _einsum("...ij,...jk,...kl->...il", inverse, joining, inverse)
    return inverse


def _by_chunks(
    memory: Memory, queries: Array, keys: Array, values: Array, decay: Array, strength: Array
) -> tuple[Memory, Float[Array, "chunks B H CHUNK Cv"]]:
    """A chunk's corrections depend on one another through a triangular system (Yang et al. 2024).

    They are linear in the memory that the chunk starts from, so all the systems are solved at once, and only two
    products a chunk are left to do in order.
    """
    order = jnp.arange(keys.shape[-2])
    # Each gap's decay is summed on its own: a difference of two large running sums would lose the small gaps.
    gaps = jnp.cumsum(jnp.where(order[:, None] > order, decay, 0), axis=-2)
    between, since_start = jnp.tril(jnp.exp(gaps)), jnp.exp(jnp.cumsum(decay, axis=-2))
    overlaps = strength * between * _einsum("...ik,...jk->...ij", keys, keys)
    targets = strength * jnp.concatenate([since_start * keys, values], axis=-1)
    solved = _einsum("...ij,...jk->...ik", _unit_lower_inverse(overlaps), targets)
    recalling, fresh = jnp.split(solved, [keys.shape[-1]], axis=-1)

    def step(memory: Memory, chunk: tuple[Array, ...]) -> tuple[Memory, tuple[Memory, Array]]:
        recalling, fresh, faded_keys, fade = chunk
        corrections = fresh - _einsum("bhik,bhkv->bhiv", recalling, memory)
        return fade * memory + _einsum("bhjk,bhjv->bhkv", faded_keys, corrections), (memory, corrections)

    chunks = recalling, fresh, keys * between[..., -1, :, None], since_start[..., -1:, :]
    memory, found = lax.scan(step, memory, chunks)
    starts, corrections = found
    within = _einsum("...ij,...jv->...iv", between * _einsum("...ik,...jk->...ij", queries, keys), corrections)
    return memory, since_start * _einsum("...ik,...kv->...iv", queries, starts) + within


def _keeps_each(state: State, ring: Place, live: Live) -> bool:
    return live.shape[1] < state.cache.recurrent[ring.name].shape[2]


def _kept_counts(state: State, ring: Place, live: Live) -> Int[Array, "B kept"]:
    """The numbers of new tokens after which the state is written to the ring. 0 stands for no write."""
    if _keeps_each(state, ring, live):
        return jnp.where(live, jnp.arange(1, live.shape[1] + 1), 0)
    return live.sum(1, keepdims=True)


def _recall(accelerator: bool, state: State, ring: Place) -> Float[Array, "B ..."]:
    array = state.cache.recurrent[ring.name]
    fresh = state.lengths.reshape(-1, *[1] * (array.ndim - 3)) == 0

    def read() -> Array:
        return jnp.where(fresh, 0, array.at[ring.layer, state.slots, state.lengths % array.shape[2]].get(mode="clip"))

    # This read must end before the write. Fused into its users, it would cost a copy of the whole array.
    if accelerator:
        return lax.optimization_barrier(read())
    # A CPU's compiler fuses across a barrier, but not across a branch.
    return lax.cond(fresh.all(), lambda: jnp.zeros((len(fresh), *array.shape[3:]), array.dtype), read)


def _remember(state: State, ring: Place, counts: Int[Array, "B kept"], entries: Float[Array, "B kept ..."]) -> State:
    array = state.cache.recurrent[ring.name]
    slots = jnp.where(counts > 0, state.slots[:, None], array.shape[1])  # an index past the end drops the write
    array = array.at[ring.layer, slots, (state.lengths[:, None] + counts) % array.shape[2]].set(entries, mode="drop")
    return replace(state, cache=replace(state.cache, recurrent={**state.cache.recurrent, ring.name: array}))
