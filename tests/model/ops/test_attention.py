"""Paged attention, norms and rotary embedding, against float64."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from scipy import special

from jitney.model.ops.base import Place
from jitney.model.state import PoolSpec, State, StateSpec, live_mask
from support.backends import IMPLEMENTATIONS, INSTRUCTION_SETS, make_ops, needs_native
from support.programs import quick_jit

HEADS, GROUPS = 6, 2


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def dirty_state(ops, size, rows, capacity):
    """Pages in a shuffled order, full of what an earlier failure could have left."""
    state = State.empty(StateSpec((PoolSpec("pool", 2, GROUPS, size, size),)), rows, capacity, ops.cache_dtype)
    table = np.random.default_rng(0).permutation(state.table.size).reshape(rows, -1).astype(np.int32)
    return replace(state, table=table, cache=jax.tree.map(lambda pool: np.full_like(pool, np.nan), state.cache))


@partial(quick_jit, static_argnums=0)
def step(ops, state, q, k, v, counts, window):
    mixed, state = ops.attend(q, k, v, state, Place("pool", 1), live_mask(counts, q.shape[1]), scale=0.3, window=window)
    return mixed, state.advanced(counts)


def feed(ops, state, qkv, schedule, window=0, width=48):
    """Feeds each row the counts in `schedule`, a call at a time, and returns each row's results."""
    results = [[] for _ in schedule[0]]
    for counts in schedule:
        positions = np.asarray(state.lengths)[:, None] + np.arange(width)
        chunk = [np.take_along_axis(x, np.minimum(positions, x.shape[1] - 1)[..., None, None], axis=1) for x in qkv]
        mixed, state = step(ops, state, *chunk, np.array(counts, np.int32), window)
        for row, count in enumerate(counts):
            results[row].append(np.asarray(mixed)[row, :count])
    return [np.concatenate(row) for row in results], state


def sequences(size, length):
    return [normal(2, length, heads, size, seed=seed) for seed, heads in enumerate([HEADS, GROUPS, GROUPS])]


def reference(q, k, v, window):
    k, v = (np.repeat(x.astype(np.float64), HEADS // GROUPS, axis=1) for x in (k, v))
    ages = np.arange(len(q))[:, None] - np.arange(len(q))
    scores = np.where((ages >= 0) & (ages < (window or len(q))), np.einsum("thc,shc->hts", q, k) * 0.3, -np.inf)
    return np.einsum("hts,shc->thc", special.softmax(scores, axis=-1), v)


@pytest.mark.parametrize("name", IMPLEMENTATIONS)
@pytest.mark.parametrize(("size", "precision"), [(6, "exact"), (88, "exact"), (88, "fast")])
def test_attention_matches_float64(name, size, precision):
    ops, qkv = make_ops(name, precision), sequences(size, 290)
    stored = [qkv[0], *(x.astype(ops.cache_dtype) for x in qkv[1:])]
    for window in (0, 21):
        found, _ = feed(ops, dirty_state(ops, size, 2, 304), qkv, [(48, 0), (2, 7), *[(48, 30)] * 5], window)
        for row, mixed in enumerate(found):
            np.testing.assert_allclose(mixed, reference(*(x[row, : len(mixed)] for x in stored), window), atol=1e-5)


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_attention_ignores_the_chunking(name, precision):
    qkv = sequences(88, 96)
    for window in (0, 21):
        results = []
        for threads, schedule in [(2, [(48, 48)] * 2), (1, [(1, 1)] * 96), (2, [(5, 48), (43, 1), (47, 0), (1, 47)])]:
            ops = make_ops(name, precision, threads)
            results.append(feed(ops, dirty_state(ops, 88, 2, 304), qkv, schedule, window)[0])
        np.testing.assert_array_equal(results[0], results[1])
        np.testing.assert_array_equal(results[0], results[2])


def read_twice(ops, qkv, options, schedule):
    """One row's results, from the layer that writes and from one that only reads, and the keys that are then held.

    The table's entries for the pages before the window are out of range.
    """
    (_, _, groups, size), window = qkv[1].shape, 21
    pool = PoolSpec("pool", 2, groups, size, 0 if qkv[2] is None else qkv[2].shape[-1])
    state = State.empty(StateSpec((pool,)), 1, 64, ops.cache_dtype)
    state = replace(state, cache=jax.tree.map(lambda pool: np.full_like(pool, np.nan), state.cache))
    attend = partial(ops.attend, place=Place("pool", 1), scale=0.3, window=window, **options)

    @quick_jit
    def run(state, q, k, v, counts):
        first, state = attend(q, k, v, state, live=live_mask(counts, 24))
        second, state = attend(q, None, None, state, live=live_mask(counts, 24))
        return first, second, ops.cached_keys(state, Place("pool", 1)), state.advanced(counts)

    results, pages = [], np.array([[2, 0, 3, 1]], np.int32)
    for count in schedule:
        length = int(state.lengths[0])
        state = replace(state, table=np.where(np.arange(4) < (length - window + 1) // 16, 2**30, pages))
        chunk = jax.tree.map(lambda x, length=length: np.roll(x, -length, axis=1)[:, :24], qkv)
        *both, keys, state = run(state, *chunk, np.array([count], np.int32))
        results.append(np.stack(both)[:, 0, :count])
    return *np.concatenate(results, axis=1), np.asarray(keys)[0]


@pytest.mark.parametrize("name", IMPLEMENTATIONS)
@pytest.mark.parametrize(("latent", "precision"), [(False, "exact"), (True, "exact"), (True, "fast")])
def test_caps_sinks_latent_values_and_shared_keys(name, latent, precision):
    ops, groups, sinks = make_ops(name, precision), 1 if latent else 2, 2 * normal(14, seed=3)
    q, k, v = normal(1, 60, 14, 41), normal(1, 60, groups, 41, seed=1), normal(1, 60, groups, 27, seed=2)
    given, options = ([q, k, None], {"value_size": 27}) if latent else ([q, k, v], {"cap": 2.0, "sinks": sinks})
    first, second, held = read_twice(ops, given, options, [24, 1, 17, 18])

    k, v = (x[0].astype(ops.cache_dtype).astype(np.float64) for x in (k, k[..., :27] if latent else v))
    np.testing.assert_array_equal(held[16:60], k[16:])
    scores, ages = np.einsum("thc,shc->hts", q[0], k.repeat(14 // groups, 1)) * 0.3, np.c_[:60] - np.r_[:60]
    masses = np.exp(scores if latent else 2 * np.tanh(scores / 2)) * ((ages >= 0) & (ages < 21))
    shares = masses / (masses.sum(-1, keepdims=True) + (0 if latent else np.exp(sinks)[:, None, None]))
    np.testing.assert_allclose(first, np.einsum("hts,shc->thc", shares, v.repeat(14 // groups, 1)), atol=1e-5)
    np.testing.assert_allclose(second, first, atol=1e-6)
    if ops.shape_invariant:
        np.testing.assert_array_equal(second, first)
        np.testing.assert_array_equal(read_twice(ops, given, options, [1] * 37 + [23])[0], first)


@pytest.mark.parametrize("name", IMPLEMENTATIONS[:2])
def test_padding_and_overflow_leave_earlier_slots_alone(name):
    ops, qkv = make_ops(name), sequences(6, 40)
    _, before = feed(ops, dirty_state(ops, 6, 2, 32), qkv, [(8, 8)] * 3 + [(3, 3)], width=8)
    (fits, spills), after = feed(ops, before, qkv, [(3, 7)], width=8)
    held = ~np.isnan(before.cache.keys["pool"])
    np.testing.assert_array_equal(
        np.asarray(after.cache.keys["pool"])[held], np.asarray(before.cache.keys["pool"])[held]
    )
    assert (~np.isnan(after.cache.values["pool"])).sum() == (30 + 32) * GROUPS * 6
    assert np.isfinite(fits).all() and np.isfinite(spills[:5]).all() and np.isnan(spills[5:]).all()


@needs_native
def test_a_page_outside_the_pool_is_refused():
    ops = make_ops("native")
    state = dirty_state(ops, 6, 2, 32)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="outside the pool"):
        feed(ops, replace(state, table=state.table + 4), sequences(6, 40), [(8, 8)], width=8)


@pytest.mark.parametrize("name", IMPLEMENTATIONS)
def test_norms_match_float64(name):
    ops, live = make_ops(name), np.ones((2, 3), bool)
    x, weight, bias = normal(2, 3, 4, 37) + 2, normal(37, seed=1), normal(37, seed=2)
    rms, layer = jax.jit(
        lambda x: (
            ops.norm(x, weight, live, epsilon=0.1),
            ops.norm(x, weight, live, epsilon=0.1, bias=bias, centre=True),
        )
    )(x)
    x = x.astype(np.float64)
    np.testing.assert_allclose(rms, x / np.sqrt((x**2).mean(-1, keepdims=True) + 0.1) * weight, atol=2e-6)
    centred = x - x.mean(-1, keepdims=True)
    np.testing.assert_allclose(layer, centred / np.sqrt(x.var(-1, keepdims=True) + 0.1) * weight + bias, atol=2e-6)


@pytest.mark.parametrize("name", IMPLEMENTATIONS)
@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_at_distant_positions_matches_float64(name, interleaved):
    ops, live, positions = make_ops(name, "fast"), np.ones((1, 3), bool), np.array([[3, 8190, 8191]])
    # Powers of two, so that the float32 angles are exact and the comparison can be tight.
    x, frequencies = normal(1, 3, 2, 40), 0.5 ** np.arange(18, dtype=np.float32)
    rotation = ops.rotation(positions, frequencies, live, gain=1.5)
    found = jax.jit(lambda x: ops.rotate(x, rotation, live, interleaved=interleaved))(x)
    a, b = (slice(0, 36, 2), slice(1, 36, 2)) if interleaved else (slice(0, 18), slice(18, 36))
    turned = (
        (x[..., a] + 1j * x[..., b]) * 1.5 * np.exp(1j * positions[..., None, None] * frequencies.astype(np.float64))
    )
    expected = x.copy()
    expected[..., a], expected[..., b] = turned.real, turned.imag
    np.testing.assert_allclose(found, expected, atol=2e-6)
