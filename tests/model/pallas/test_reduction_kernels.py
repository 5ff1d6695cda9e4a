"""The kernels for row sums and the delta rule, and the operations that are built on them."""

import jax
import numpy as np
import pytest

from jitney.model.ops.base import DeltaInputs, Place, Truncation
from jitney.model.ops.xla import XlaOps
from jitney.model.state import State, StateSpec
from support.pallas import PLATFORMS, interpreted


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def row_operations(ops, x):
    """Every operation that takes one token at a time, for the last row of `x`."""
    live, short, vector = np.ones(x.shape[:2], bool), x[..., :37], normal(37, seed=1)
    settings = Truncation(*(np.full(len(x), value) for value in (0.7, 50, 0.9, 0.0)))
    heads = x[..., :120].reshape(*live.shape, 3, 40)
    rotation = ops.rotation((x[..., 0] ** 2 * 999).astype(np.int32), vector[:18], live, gain=1.3)
    experts, shares = ops.route(short, live, chosen=3, normalize=True)
    results = {
        "rms": ops.norm(short, vector, live, epsilon=0.1) + short,
        "layer": ops.norm(short, vector, live, epsilon=0.1, bias=vector, centre=True),
        "rotate": ops.rotate(heads, rotation, live, interleaved=False),
        "experts": experts,
        "mix": ops.mix(heads, shares, x[..., :40], live),
        "gelu": ops.activate(short, "gelu_tanh", live) + short,
        "decay": ops.decay(short, vector, vector, live),
        "cap": ops.soft_cap(short, live, cap=3.0) + short,
        "log_softmax": ops.log_softmax(x, live)[0],
        "truncate": ops.truncate(x[..., :200], settings, live),
    }
    return {name: result[-1] for name, result in results.items()}


@pytest.mark.parametrize("platform", PLATFORMS)
def test_row_operations_match_xla_and_ignore_the_other_rows(platform):
    run, x = jax.jit(row_operations, static_argnums=0), normal(9, 1, 9000)
    expected, alone, among = run(XlaOps(), x[-1:]), *(run(interpreted(platform), x[-rows:]) for rows in (1, 9))
    for name, found in alone.items():
        np.testing.assert_allclose(found, expected[name], atol=3e-6, err_msg=name)
        np.testing.assert_array_equal(among[name], found, err_msg=name)


@pytest.mark.parametrize("platform", PLATFORMS)
def test_recurrences_match_xla_and_ignore_the_chunking(platform):
    spec = StateSpec((), (("conv", 1, (3, 21)), ("delta", 1, (2, 19, 83))))
    gates = -np.exp(normal(1, 7, 2, seed=3)), np.abs(normal(1, 7, 2, seed=4)) / 3
    sequence = normal(1, 7, 21), DeltaInputs(*normal(2, 1, 7, 1, 19), normal(1, 7, 2, 83), *gates)

    def step(ops, state, x, inputs):
        live = np.ones(x.shape[:2], bool)
        mixed, state = ops.convolve(x, normal(21, 4), state, Place("conv", 0), live)
        read, state = ops.delta_rule(inputs, state, Place("delta", 0), live)
        return jax.numpy.concatenate([mixed, read.reshape(*live.shape, -1)], axis=-1)[0], state.advanced(x.shape[1])

    def feed(ops, *counts):
        """A call of fewer than four tokens keeps the state after each."""
        state, results = State.empty(spec, 1, 16, ring=4), []
        for start, count in zip(np.cumsum([0, *counts]), counts, strict=False):
            chunk = jax.tree.map(lambda x, start=start, count=count: x[:, start : start + count], sequence)
            result, state = jax.jit(step, static_argnums=0)(ops, state, *chunk)
            results.append(result)
        return np.concatenate(results)

    found = feed(interpreted(platform), 4, 3)
    np.testing.assert_allclose(found, feed(XlaOps(), 7), atol=2e-6)
    np.testing.assert_array_equal(feed(interpreted(platform), 3, 1, 3), found)


def test_a_tpu_takes_a_long_recurrence_in_runs():
    gates = -np.abs(normal(1, 300, 2, seed=3)) / 9, np.abs(normal(1, 300, 2, seed=4)) / 3
    given = normal(1, 2, 8, 8), DeltaInputs(*normal(3, 1, 300, 2, 8) / 3, *gates)
    found, expected = (jax.jit(ops.recur, static_argnums=2)(*given, False) for ops in (interpreted("tpu"), XlaOps()))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-6)
