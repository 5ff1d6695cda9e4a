"""Whole models in the interpreter. With `JITNEY_TEST_PALLAS=all` every tiny model runs on both platforms' kernels."""

import json
import os
from functools import partial

import jax
import numpy as np
import pytest

from jitney.model.state import State
from jitney.model.weights.packed import Packed
from support.data import TINY_MODELS, tiny_folder
from support.pallas import interpreted, needs_gpu_interpreter
from support.sessions import ids, tiny


def models(*chosen):
    """`chosen` are like "llama on tpu"."""
    every = [f"{name} on {platform}" for platform in ("tpu", "gpu") for name in TINY_MODELS]
    return [
        pytest.param(*case.split(" on "), marks=[pytest.mark.exhaustive, *[needs_gpu_interpreter] * ("on gpu" in case)])
        for case in (every if os.environ.get("JITNEY_TEST_PALLAS") == "all" else chosen)
    ]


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


@pytest.mark.parametrize(
    ("name", "platform"), models("gpt-oss on tpu", "gemma4-moe on tpu", "deepseek2 on tpu", "llama on gpu")
)
def test_tiny_models_match_transformers(name, platform):
    tokens = json.loads((tiny_folder(name) / "tokens.json").read_text())
    _, logprobs = runner(name, interpreted(platform))([tokens], len(tokens))
    np.testing.assert_allclose(logprobs, np.load(tiny_folder(name) / "logprobs.npy"), rtol=0, atol=1e-4)


@pytest.mark.parametrize("precision", ["exact", "fast"] if os.environ.get("JITNEY_TEST_PALLAS") == "all" else ["fast"])
@pytest.mark.parametrize(("name", "platform"), models("qwen35moe on tpu"))
def test_logits_have_the_same_bits_in_any_batch_decoded_verified_or_scored(name, platform, precision):
    run, tokens = runner(name, interpreted(platform, precision)), ids(10)
    scored = run([tokens], width=10)
    assert np.isfinite(scored).all()
    np.testing.assert_array_equal(run([tokens], width=5), scored, err_msg="verified")
    for rows in (1, 2, 5, 8, 64):
        length = 2 if platform == "gpu" and rows > 1 else 10  # the GPU's interpreter takes seconds a token
        decoded = run([*(ids(length, seed) for seed in range(1, rows)), tokens[:length]], width=1)
        np.testing.assert_array_equal(decoded, scored[:, :length], err_msg=f"decoded among {rows} rows")
