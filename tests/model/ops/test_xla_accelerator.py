"""The forms that the `xla` back end takes on a GPU or TPU, run on the CPU against float64."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from scipy import special

from jitney.model.ops import xla_experts, xla_matmul
from jitney.model.ops.base import Place
from jitney.model.ops.xla import XlaOps
from jitney.model.state import PAGE, PoolSpec, State, StateSpec, live_mask
from jitney.model.weights.pack import pack
from support.programs import quick_jit
from support.tensors import random_tensor

OPS = XlaOps("exact", accelerator=True)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize(("types", "columns"), [(("Q8_0", "Q5_0"), 96), (("BF16", "BF16"), 7)])
def test_products_and_embeddings_of_each_layer(types, columns, monkeypatch):
    monkeypatch.setattr(xla_matmul, "FUSED_PAIRS", 3 * 24 * columns)  # five rows then take two pieces
    tensors = [random_tensor(kind, (40, columns), seed=seed) for seed, kind in enumerate(types)]
    weight, x, ids = OPS.lay_out(pack(tensors)), normal(1, 9, columns), np.array([[39, 0, 17]])

    @quick_jit
    def run(weight, x):
        products = [OPS.linear(x[:, :rows], weight, np.ones((1, rows), bool)) for rows in (1, 5, 9)]
        return products, OPS.embed(weight, ids, ids >= 0)

    for layer, tensor in enumerate(tensors):
        (products, rows), dense = run(weight.at(np.int32(layer)), x), tensor.dense().astype(np.float64)
        np.testing.assert_array_equal(rows, dense[ids])
        for found in products:
            np.testing.assert_allclose(found, x[:, : found.shape[1]] @ dense.T, rtol=0, atol=1e-4)


@pytest.mark.parametrize("tokens", [2, 13, 40])  # a tile for each pair, low tiles and high ones
def test_experts_however_the_tokens_fall(tokens, monkeypatch):
    monkeypatch.setattr(xla_experts, "UNPACKED_VALUES", 4 * 24 * 32)  # all the tiles of two tokens, and not of more
    tensor, x = random_tensor("BF16", (5, 24, 32)), normal(1, tokens, 32)
    weight, dense = OPS.lay_out(pack([tensor])), tensor.dense().astype(np.float64)
    linear = quick_jit(lambda x, experts: OPS.linear(x, weight, np.ones((1, tokens), bool), experts=experts))
    spread = np.random.default_rng(0).random((1, tokens, 5)).argsort(-1)[..., :2]
    for experts in (spread, np.broadcast_to([4, 1], spread.shape)):
        expected = np.einsum("btk,btcnk->btcn", x, dense[experts])
        np.testing.assert_allclose(linear(x, experts.astype(np.int32)), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("tokens", [3, 20])  # summed as the pages are read, and by dots
def test_attention_reads_only_what_each_row_sees(tokens):
    """Every other position is NaN. The longest row spans three blocks, and its window starts inside a page."""
    lengths, counts, window, room = np.array([2500, 0, 37, 90]), np.array([tokens, 2, 1, 0]), 2100, 4096
    keys, values, queries = normal(4, room, 2, 8), normal(4, room, 2, 8, seed=1), normal(4, tokens, 4, 8, seed=2)
    sinks, positions = normal(4, seed=3), np.arange(room)
    seen = (positions < (lengths + counts)[:, None]) & (positions > lengths[:, None] - window)
    state = State.empty(StateSpec((PoolSpec("pool", 1, 2, 8, 8),)), 4, room)
    pools = (np.where(seen[..., None, None], x, np.nan).transpose(2, 0, 1, 3) for x in (keys, values))
    state = replace(state.with_pool("pool", *(x.reshape(1, 2, -1, PAGE, 8) for x in pools)), lengths=lengths)

    attend = partial(OPS.attend, scale=0.5, window=window, cap=3.0, sinks=sinks)
    found = quick_jit(lambda q, state: attend(q, None, None, state, Place("pool", 0), live_mask(counts, tokens))[0])
    found = np.asarray(found(queries, state))
    assert np.isfinite(found).all()
    for row, token in zip(*np.nonzero(np.arange(tokens) < counts[:, None]), strict=True):
        span = slice(max(0, lengths[row] + token + 1 - window), lengths[row] + token + 1)
        k, v = (np.repeat(x[row, span].astype(np.float64), 2, axis=1) for x in (keys, values))
        scores = 3 * np.tanh(np.einsum("hc,shc->sh", queries[row, token], k) * 0.5 / 3)
        shares = special.softmax(np.vstack([scores, sinks]), axis=0)[:-1]
        np.testing.assert_allclose(found[row, token], np.einsum("sh,shc->hc", shares, v), rtol=0, atol=1e-5)


def test_grad_and_vmap_go_through_a_fused_product():
    tensor, x = random_tensor("Q8_0", (40, 64)), normal(2, 1, 3, 64)
    weight = OPS.lay_out(pack([tensor]))
    found = quick_jit(jax.vmap(jax.grad(lambda x: (OPS.linear(x, weight, np.ones((1, 3), bool)) ** 2).sum() / 2)))(x)
    dense = tensor.dense().astype(np.float64)
    np.testing.assert_allclose(found, x @ dense.T @ dense, rtol=1e-4, atol=1e-4)
