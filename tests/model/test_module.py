"""`model.module()` as a user of Flax meets it."""

import json

import jax
import numpy as np
import optax
import pytest
from jax.tree_util import Partial

import jitney
from support.data import TINY, every_model
from support.programs import quick_jit
from support.sessions import tiny

TOKENS = np.array([json.loads((TINY / "llama" / "tokens.json").read_text())])
REFERENCE = np.load(TINY / "llama" / "logprobs.npy")


def test_init_and_optax_train_a_model_from_scratch():
    module = jitney.load(TINY / "llama" / "hf").module()
    tokens, optimizer = (np.arange(4)[:, None] + 5 * np.arange(9)) % 31, optax.adam(1e-2)

    def loss(params):
        logits, _ = module.apply({"params": params}, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    @quick_jit
    def step(params, moments):
        value, gradient = jax.value_and_grad(loss)(params)
        updates, moments = optimizer.update(gradient, moments)
        return optax.apply_updates(params, updates), moments, value

    params = quick_jit(module.init)(jax.random.key(0), tokens)["params"]
    moments, losses = quick_jit(optimizer.init)(params), []
    for _ in range(40):
        params, moments, value = step(params, moments)
        losses.append(value)
    assert losses[0] == pytest.approx(np.log(384), abs=0.1) and losses[-1] < 0.1


@pytest.mark.parametrize("name", every_model("gpt2"))
def test_init_gives_the_tree_that_loading_does(name):
    model = tiny(name, "float32")
    params = jax.eval_shape(model.module().init, jax.random.key(0), TOKENS[:, :4])["params"]
    assert jax.tree.map(lambda x: (x.shape, x.dtype), params) == jax.tree.map(
        lambda x: (x.shape, x.dtype), model.weights
    )


def test_a_state_goes_on_from_where_it_was_and_grows(monkeypatch):
    monkeypatch.setattr("jitney.model.room.LEAST_ROOM", 1)
    module, variables, rows = tiny().module(), {"params": tiny().weights}, np.concatenate([TOKENS[:, ::-1], TOKENS])
    first, state = quick_jit(module.apply)(variables, rows[:, :10])
    assert state.table.shape == (2, 2)
    cramped = np.isnan(quick_jit(module.apply)(variables, rows[:, 10:40], state)[0]).any((0, 2))
    assert cramped.tolist() == [False] * 22 + [True] * 8  # under jit it cannot grow
    second, state = module.apply(variables, rows[:, 10:], state)
    found = jax.nn.log_softmax(np.concatenate([first, second], 1))[1]
    np.testing.assert_allclose(found, REFERENCE, rtol=0, atol=1e-4)
    for tokens, message in [
        (np.zeros((2, 65441), int), "65,537 positions are more than"),
        (TOKENS, "has 2 rows"),
        (rows + 384, "from 0 to 383"),
        (TOKENS[0], r"shape \[rows, positions\]"),
    ]:
        with pytest.raises(jitney.JitneyError, match=message):
            module.apply(variables, tokens, state)


def test_grad_goes_through_an_edit_on_packed_weights():
    def steer(vector, x, position):
        return x + vector

    @quick_jit
    @jax.value_and_grad
    def logit(vector):
        edits = {"blocks.0.hook_attn_out": Partial(steer, vector)}
        return tiny().module().apply({"params": tiny().weights}, TOKENS[:, :4], edits=edits)[0][0, -1, 7]

    gradient = np.asarray(logit(np.zeros(64, np.float32))[1])
    step = 0.01 * gradient / np.square(gradient).sum()
    assert (logit(step)[0] - logit(-step)[0]) / 0.02 == pytest.approx(1, rel=0.01)
