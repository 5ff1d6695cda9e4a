"""The matmul kernels, against float64 on the `gguf` package's dequantization and against `xla`."""

from functools import partial

import jax
import ml_dtypes
import numpy as np
import pytest

from jitney.model.ops.xla import XlaOps
from jitney.model.weights.pack import pack
from support.pallas import PLATFORMS, cases, interpreted
from support.tensors import random_tensor


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@partial(jax.jit, static_argnums=0, static_argnames="activation")
def linear(ops, x, weight, layer, live=None, activation="identity", **terms):
    return ops.linear(
        x, weight.at(layer), np.ones(x.shape[:2], bool) if live is None else live, activation=activation, **terms
    )


def stack(ops, kinds, shape):
    tensors = [random_tensor(kind, shape, seed) for seed, kind in enumerate(kinds.split())]
    return ops.lay_out(pack(tensors)), [tensor.dense() for tensor in tensors]


def as_multiplied(x, precision):
    return (x if precision == "exact" else x.astype(ml_dtypes.bfloat16)).astype(np.float64)


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize(
    ("kinds", "precision"),
    cases(
        [("Q4_K Q6_K", "exact"), ("BF16", "fast")],
        [
            *[(kinds, "exact") for kinds in ("F32", "F16", "BF16")],
            *[(kinds, "fast") for kinds in ("F16", "Q8_0", "Q4_1", "Q2_K", "Q4_K", "Q6_K", "IQ4_XS")],
            *[(kinds, "exact") for kinds in ("FP8", "MXFP4", "INT4")],
        ],
    ),
)
def test_products_match_float64(platform, kinds, precision):
    """These types have between them every width of code and every kind of step."""
    ops, x = interpreted(platform, precision), normal(1, 3, 300 if kinds in ("F32", "F16", "BF16") else 512)
    weight, layers = stack(ops, kinds, (70, x.shape[-1]))
    for layer, dense in enumerate(layers):
        expected = as_multiplied(x, precision) @ as_multiplied(dense, precision).T
        assert np.linalg.norm(linear(ops, x, weight, layer) - expected) < 5e-7 * np.linalg.norm(expected)


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize(("kind", "precision"), cases([("BF16", "fast")], [("BF16", "exact"), ("Q8_0", "fast")]))
def test_a_token_ignores_the_others_and_its_place(platform, kind, precision):
    """On a GPU these matrices have uneven splits of several steps, which run side by side only for few tokens.

    Only for many does the kernel add the residual, and 150 tokens end in a short tile.
    """
    ops, x = interpreted(platform, precision), normal(1, 150, 2304)
    weight, _ = stack(ops, kind, (20, x.shape[-1]))
    plus = normal(1, 150, 20, seed=1)
    whole = np.asarray(linear(ops, x, weight, 0)) + plus
    for count in (1, 20, 64, 150):
        found = linear(ops, x[:, -count:], weight, 0, plus=plus[:, -count:])
        np.testing.assert_array_equal(found, whole[:, -count:])


@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_tile_of_padding_is_skipped(platform):
    ops, x, live = interpreted(platform, "fast"), normal(1, 150, 32), np.arange(150)[None] < 5
    x[0, 128:] = np.nan
    y = np.asarray(linear(ops, x, stack(ops, "BF16", (20, 32))[0], 0, live))
    assert y[0, :5].all() and not y[0, 128:].any()


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize(("each", "kinds"), cases([(False, "BF16 BF16")], [(True, "Q4_0 Q8_0")]))
def test_experts_match_xla_and_ignore_the_other_tokens(platform, each, kinds):
    """One expert has several tiles of tokens, and one has none."""
    ops, x, bias = interpreted(platform), normal(2, 30, *[3] * each, 64), normal(5, 20)
    weight, layers = stack(ops, kinds, (5, 20, 64))
    experts = np.random.default_rng(0).choice(5, (2, 30, 3), p=[0.05, 0.6, 0, 0.3, 0.05]).astype(np.int32)
    live = np.arange(30) < np.array([[30], [11]])
    run = partial(linear, ops, weight=weight, layer=1, bias=bias, activation="silu")
    found = np.asarray(run(x, live=live, experts=experts))
    expected = XlaOps().linear(x, layers[1], live, bias=bias, activation="silu", experts=experts)
    np.testing.assert_allclose(found[live], expected[live], atol=2e-5)
    assert np.isfinite(found).all()
    np.testing.assert_array_equal(run(x[1:, 7:8], experts=experts[1:, 7:8]), found[1:, 7:8])
