"""The attention kernels, against `xla`, which is itself tested against float64."""

from dataclasses import dataclass, replace
from functools import partial

import jax
import numpy as np
import pytest

from jitney.model.ops.base import Place
from jitney.model.ops.pallas.tpu.attention import MOST_ENTRIES
from jitney.model.ops.xla import XlaOps
from jitney.model.state import PAGE, PoolSpec, State, StateSpec, live_mask
from support.pallas import PLATFORMS, cases, interpreted

LENGTH, PAGES = 300, 19


@dataclass(frozen=True)
class Heads:
    count: int
    groups: int
    key_size: int
    value_size: int
    window: int = 0
    cap: float = 0.0
    sinks: bool = False
    latent: bool = False


WINDOWED = Heads(6, 2, 48, 32, window=70, cap=2.0, sinks=True)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@partial(jax.jit, static_argnums=(0, 1))
def step(ops, heads, state, q, k, v, counts):
    options = {"window": heads.window, "cap": heads.cap, "sinks": normal(heads.count) if heads.sinks else None}
    options |= {"value_size": heads.value_size * heads.latent, "scale": heads.key_size**-0.5}
    live = live_mask(counts, q.shape[1])
    return ops.attend(q, k, None if heads.latent else v, state, Place("pool", 1), live, **options)


def attend(ops, heads, starts, counts, width, entries=PAGES):
    """Rows of one sequence, each of which holds its first `start` tokens and is given `count` more.

    Pages are shuffled, unused slots hold NaN, and the table's entries before the window are out of range.
    """
    sizes = (heads.count, heads.key_size), (heads.groups, heads.key_size), (heads.groups, heads.value_size)
    qkv, starts = [normal(LENGTH, *size, seed=seed) for seed, size in enumerate(sizes)], np.array(starts, np.int32)
    table = np.random.default_rng(0).permutation(len(starts) * PAGES).reshape(-1, PAGES).astype(np.int32)
    pools = [np.full((2, heads.groups, table.size, PAGE, x.shape[-1]), np.nan, ops.cache_dtype) for x in qkv[1:]]
    for pool, x in zip(pools, qkv[1:], strict=True):
        for pages, start in zip(table, starts, strict=True):
            pool[1, :, pages[np.arange(start) // PAGE], np.arange(start) % PAGE] = x[:start]
    if heads.window:
        table[np.arange(PAGES) < (starts[:, None] - heads.window + 1) // PAGE] = 2**20
    state = State.empty(StateSpec((PoolSpec("pool", 2, heads.groups, 1, 1),)), len(starts), PAGES * PAGE)
    table = np.pad(table, [(0, 0), (0, entries - PAGES)])
    state = replace(state, table=table, lengths=starts).with_pool("pool", *pools)
    new = [x[np.minimum(starts[:, None] + np.arange(width), LENGTH - 1)] for x in qkv]
    mixed, _ = step(ops, heads, state, *new, np.array(counts, np.int32))
    return np.asarray(mixed), np.asarray(live_mask(np.array(counts), width))


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize(
    ("heads", "precision"),
    cases(
        [(WINDOWED, "exact")],
        [
            (Heads(3, 1, 80, 80), "fast"),
            (Heads(2, 2, 6, 6, window=5), "exact"),
            (Heads(3, 1, 576, 512, latent=True), "exact"),
            (Heads(3, 1, 40, 24, latent=True), "fast"),
        ],
    ),
)
def test_attention_matches_xla_and_has_one_result_for_any_chunking(platform, heads, precision):
    ops = interpreted(platform, precision)
    starts, counts = [250, 100, 0], [30, 0, 7]
    found, live = attend(ops, heads, starts, counts, width=30)
    expected, _ = attend(XlaOps(), heads, starts, counts, width=30)
    np.testing.assert_allclose(found[live], expected[live], atol=3e-6 if precision == "exact" else 2e-2)
    assert np.isfinite(found).all()

    decoded, _ = attend(ops, heads, [251, 279], [1, 1], width=1)
    np.testing.assert_array_equal(decoded[:, 0], found[0, [1, 29]])


@pytest.mark.exhaustive
def test_tables_too_large_for_a_tpus_scalar_memory_change_no_bit():
    arguments = interpreted("tpu"), WINDOWED, [250, 100, 0], [30, 0, 7], 30
    np.testing.assert_array_equal(attend(*arguments, entries=MOST_ENTRIES // 2)[0], attend(*arguments)[0])


@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_token_past_the_table_is_nan(platform):
    found, _ = attend(interpreted(platform), WINDOWED, [290, 0, 0], [30, 0, 0], width=30)
    assert np.isfinite(found[0, :14]).all() and np.isnan(found[0, 14:]).all()
