"""Matmul and embedding lookup, against float64 on the `gguf` package's dequantization."""

from dataclasses import replace
from functools import partial
from typing import get_args

import jax
import numpy as np
import pytest
from scipy import special

from jitney.model.ops.base import Activation
from jitney.model.weights.layouts import LAYOUTS
from jitney.model.weights.pack import pack
from support.backends import IMPLEMENTATIONS, INSTRUCTION_SETS, make_ops, needs_native
from support.programs import quick_jit
from support.tensors import random_tensor

N = 70


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def everything(x):
    return np.ones(x.shape[:2], bool)


@pytest.fixture(scope="module", params=list(LAYOUTS))
def weight(request):
    tensor = random_tensor(request.param, (N, 512 if LAYOUTS[request.param].planes else 301), seed=1)
    return pack([tensor]), tensor.dense().astype(np.float64)


def test_every_layout_holds_the_exact_values(weight):
    packed, dense = weight
    ids = np.arange(N, dtype=np.int32)[None]
    found = quick_jit(lambda w: [make_ops(name).embed(w, ids, everything(ids))[0] for name in IMPLEMENTATIONS])(packed)
    for rows in found:
        np.testing.assert_allclose(rows, dense, rtol=2**-23, atol=2**-24 * np.abs(dense).max())


def test_products_match_float64(weight):
    packed, dense = weight
    x = normal(1, 17, dense.shape[1])
    cases = [("xla", "exact"), *((name, precision) for name in INSTRUCTION_SETS for precision in ("exact", "fast"))]
    found = quick_jit(lambda w, x: [make_ops(*case).linear(x, w, everything(x)) for case in cases])(packed, x)
    expected = x @ dense.T
    for case, y in zip(cases, found, strict=True):
        error = np.linalg.norm(y - expected) / np.linalg.norm(expected)
        # Rounding normal activations to int8 costs about 0.55%, or 0.7% where pairs are bounded too.
        assert error < (1e-6 if case[1] == "exact" else 1e-2), case


@needs_native
def test_a_row_ignores_the_other_rows_and_the_threads(weight):
    packed, dense = weight
    x = normal(1, 150, dense.shape[1])

    @quick_jit
    def run(w, x, live):
        return [
            [make_ops(name, precision, threads).linear(x, w, live) for threads in (1, 2)]
            for name in INSTRUCTION_SETS
            for precision in ("exact", "fast")
        ]

    whole = [np.asarray(one) for one, _ in run(packed, x, everything(x))]
    for count in (1, 2, 5, 8, 9, 13, 64, 150):
        live = (np.random.default_rng(count).permutation(150) < count)[None]
        for expected, found in zip(whole, run(packed, x, live), strict=True):
            for y in found:
                np.testing.assert_array_equal(y, np.where(live[..., None], expected, 0))


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
@pytest.mark.parametrize("kind", ["Q8_0", "Q6_K", "Q5_0", "Q4_K", "IQ4_NL"])
def test_integer_sums_do_not_overflow_at_the_extremes(name, kind):
    packed = pack([random_tensor(kind, (16, 256), seed=2)])
    part = packed.parts[0]
    packed = replace(packed, parts=(replace(part, codes=np.full_like(part.codes, 0xFFFFFFFF)),))
    x = np.stack([np.ones(256), -np.ones(256)]).astype(np.float32)[None]
    exact, fast = (make_ops(name, precision).linear(x, packed, everything(x)) for precision in ("exact", "fast"))
    np.testing.assert_allclose(fast, exact, rtol=1e-2)


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_rounding_does_not_hide_a_broken_activation(name, poison):
    x = normal(1, 2, 64)
    x[0, 1, 37] = poison
    y = make_ops(name, "fast").linear(x, pack([random_tensor("Q8_0", (16, 64), seed=0)]), everything(x))
    assert np.isfinite(y[0, 0]).all() and np.isnan(y[0, 1]).all()


@pytest.mark.parametrize("name", IMPLEMENTATIONS)
def test_bias_activation_and_residual(name):
    activations = {
        "identity": lambda y: y,
        "silu": lambda y: y * special.expit(y),
        "sigmoid": special.expit,
        "relu": lambda y: np.maximum(y, 0),
        "gelu": lambda y: y * special.ndtr(y),
        "gelu_tanh": lambda y: y * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3))) / 2,
    }
    x, w, bias, times, plus = normal(2, 3, 8), normal(21, 8), normal(21), normal(2, 3, 21), normal(2, 3, 21, seed=1)
    bias[:2] = 200, -200
    terms = {"bias": bias, "times": times, "plus": plus}
    found = quick_jit(
        lambda x: {a: make_ops(name).linear(x, w, everything(x), activation=a, **terms) for a in activations}
    )(x)
    for activation, reference in activations.items():
        expected = reference(x.astype(np.float64) @ w.T + bias) * times + plus
        np.testing.assert_allclose(found[activation], expected, rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_what_is_fused_has_the_bits_of_what_is_not(name):
    ops, x, w, other = make_ops(name), normal(2, 3, 8), normal(21, 8), normal(2, 3, 21, seed=1)
    linear = partial(ops.linear, weight=w, live=everything(x), bias=normal(21))

    @jax.jit
    def pairs(x, other):
        y = linear(x)
        activated = [(linear(x, activation=a), ops.activate(y, a, everything(x))) for a in get_args(Activation)]
        return [*activated, (linear(x, times=other), y * other), (linear(x, plus=other), y + other)]

    for fused, apart in pairs(x, other):
        np.testing.assert_array_equal(fused, apart)


@pytest.mark.parametrize("name", IMPLEMENTATIONS)
@pytest.mark.parametrize("inputs", [(2, 9, 64), (2, 9, 3, 64), (1, 1, 64)])
def test_chosen_experts_of_layers_stored_in_different_types(name, inputs):
    tensors = [random_tensor(kind, (5, 20, 64), seed) for seed, kind in enumerate(["Q4_0", "Q8_0", "Q4_0"])]
    x, packed, bias = normal(*inputs), pack(tensors), normal(5, 20)
    experts = np.random.default_rng(0).integers(0, 5, (*inputs[:2], 3), np.int32)
    run = quick_jit(lambda w, layer: make_ops(name).linear(x, w.at(layer), everything(x), bias=bias, experts=experts))
    for layer, tensor in enumerate(tensors):
        expected = np.einsum("btck,btcnk->btcn", x if x.ndim == 4 else x[:, :, None], tensor.dense()[experts])
        np.testing.assert_allclose(run(packed, layer), expected + bias[experts], atol=2e-6 * np.abs(expected).max())


@needs_native
def test_the_kernels_check_sizes_and_indices():
    ops, x, packed = make_ops("native"), normal(1, 1, 64), pack([random_tensor("Q8_0", (16, 64), seed=0)])
    live = everything(x)
    for broken, message in [
        (lambda: ops.linear(x, replace(packed, shape=(4096, 64)), live), "does not match its shape"),
        (lambda: ops.linear(x, replace(packed, places=((0, 1),)), live), "does not match its shape"),
        (lambda: ops.linear(x[..., :32], packed, live), "wrong shape"),
        (lambda: ops.linear(x, packed.at(1), live), "layer is out of range"),
        (lambda: ops.linear(x, packed, live, experts=np.array([[[1]]], np.int32)), "expert is out of range"),
        (lambda: ops.embed(packed, np.array([[16]]), live), "outside the embedding table"),
    ]:
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
            broken().block_until_ready()
