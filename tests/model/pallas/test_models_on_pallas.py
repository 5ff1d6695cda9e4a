"""Whole models on the GPU's kernels, without a session, whose chunks would take that interpreter many minutes."""

import json
from functools import partial

import jax
import numpy as np
import pytest

from jitney.model.state import State
from jitney.model.weights.packed import Packed
from support.data import TINY_MODELS, tiny_folder
from support.pallas import interpreted, needs_gpu_interpreter, sampled_unless_all
from support.sessions import ids, tiny
from support.taps import POSITIONS

pytestmark = needs_gpu_interpreter


@partial(jax.jit, static_argnums=(0, 1))
def forward(network, ops, weights, tokens, state):
    hidden, state = network.forward(ops, weights, tokens, state)
    logits = network.logits(ops, weights, hidden)
    return (logits, ops.log_softmax(logits, np.ones(tokens.shape, bool))[0]), state


def runner(name, ops):
    """A function that feeds rows of tokens `width` at a time, and gives the last row's logits and log-probabilities."""
    model, is_packed = tiny(name), lambda node: isinstance(node, Packed)
    weights = jax.tree.map(
        lambda leaf: ops.lay_out(leaf) if is_packed(leaf) else leaf, model.weights, is_leaf=is_packed
    )

    def run(rows, width):
        network, rows, results = model.network(), np.array(rows, np.int32), []
        state = State.empty(network.state_spec, *rows.shape, ops.cache_dtype, ring=6)
        for start in range(0, rows.shape[1], width):
            result, state = forward(network, ops, weights, rows[:, start : start + width], state)
            results.append(np.stack(result)[:, -1])
        return np.concatenate(results, axis=1)

    return run


@pytest.mark.parametrize("name", sampled_unless_all(TINY_MODELS, "llama"))
def test_tiny_models_match_transformers(name):
    tokens = json.loads((tiny_folder(name) / "tokens.json").read_text())[:POSITIONS]
    _, logprobs = runner(name, interpreted("gpu"))([tokens], POSITIONS)
    np.testing.assert_allclose(logprobs, np.load(tiny_folder(name) / "logprobs.npy")[:POSITIONS], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", sampled_unless_all(TINY_MODELS))
def test_logits_have_the_same_bits_in_any_batch_decoded_verified_or_scored(name):
    run, tokens = runner(name, interpreted("gpu", "fast")), ids(10)
    scored = run([tokens], width=10)
    assert np.isfinite(scored).all()
    np.testing.assert_array_equal(run([tokens], width=5), scored, err_msg="verified")
    for rows in (1, 2, 5, 8, 64):
        decoded = run([*(ids(2, seed) for seed in range(1, rows)), tokens[:2]], width=1)
        np.testing.assert_array_equal(decoded, scored[:, :2], err_msg=f"decoded among {rows} rows")
