import json
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from jitney.model.errors import JitneyError
from jitney.model.network import with_edits
from jitney.model.state import State
from jitney.model.taps import fingerprint, kinds_of, matching, parse_edits
from support.backends import FASTEST, make_ops, needs_native
from support.data import every_model, tiny_folder
from support.sessions import tiny
from support.taps import POSITIONS, references, sampled


@partial(jax.jit, static_argnums=(0, 1, 2))
def program(network, ops, kinds, weights, tokens):
    state = State.empty(network.state_spec, *tokens.shape, ops.cache_dtype)
    hidden, _, captured = network.capture(ops, weights, tokens, state, kinds)
    return network.logits(ops, weights, hidden), captured


def run(name, capture=(), edits=None, precision="exact"):
    model, tokens = tiny(name), json.loads((tiny_folder(name) / "tokens.json").read_text())[:POSITIONS]
    weights = with_edits(model.weights, parse_edits(edits, model.tap_shapes))
    return program(model.network(), make_ops(FASTEST, precision), kinds_of(capture), weights, np.array([tokens]))


def unchanged(x, position):
    return x


def added(amount, x, position):
    return x + amount * position


@pytest.mark.parametrize("name", every_model("llama", "gpt2", "gemma3"))
def test_every_tap_is_what_a_hook_in_transformers_sees(name):
    model, expected = tiny(name), references(name)
    assert set(model.taps) == expected.keys()
    captured = jax.device_get(run(name, model.taps)[1])
    for tap, (shape, sample) in expected.items():
        found = np.asarray(captured[tap])[0]
        found = found[..., :POSITIONS] if tap.endswith("pattern") else found
        assert found.shape == shape and shape[1 : 1 + len(model.tap_shapes[tap])] == model.tap_shapes[tap]
        np.testing.assert_allclose(sampled(found), sample, rtol=0, atol=1e-4 * np.abs(sample).max(), err_msg=tap)


@needs_native
@pytest.mark.parametrize("name", every_model("llama", "qwen3moe"))
def test_an_identity_edit_of_every_tap_changes_no_bit(name):
    taps = tiny(name).taps
    edits = {
        f"blocks.*.{kind}" if kind not in taps else kind: unchanged for kind in kinds_of(taps) - {"attn.hook_pattern"}
    }
    precision = "fast" if name == "llama" else "exact"
    np.testing.assert_array_equal(run(name, edits=edits, precision=precision)[0], run(name, precision=precision)[0])


def test_an_edit_changes_its_own_layer_and_a_capture_sees_it():
    taps, amounts = ["blocks.0.attn.hook_q", "blocks.1.attn.hook_q"], np.arange(16, dtype=np.float32)
    before, after = (run("llama", taps, {taps[1]: Partial(added, sign * amounts)}) for sign in (0, 1))
    np.testing.assert_array_equal(after[1][taps[0]], before[1][taps[0]])
    change = np.broadcast_to(np.arange(POSITIONS)[:, None, None] * amounts, (POSITIONS, 4, 16))
    np.testing.assert_allclose((after[1][taps[1]] - before[1][taps[1]])[0], change, atol=1e-4)
    assert (after[0][0, 0] == before[0][0, 0]).all() and (after[0][0, 1:] != before[0][0, 1:]).any(-1).all()


def test_an_edit_of_one_shape_passes_over_layers_of_another():
    tap, model = "blocks.1.attn.hook_z", tiny("gemma4")
    assert model.tap_shapes[tap] == (4, 64) != model.tap_shapes["blocks.0.attn.hook_z"]
    edits = parse_edits({tap: Partial(added, jnp.ones(64))}, model.tap_shapes)
    shape = jax.eval_shape(
        partial(program, model.network(), make_ops(FASTEST), ()),
        with_edits(model.weights, edits),
        np.zeros((1, 2), int),
    )
    assert shape[0].shape == (1, 2, 384)


def test_the_layer_and_bound_arrays_are_data_and_tell_edits_apart():
    def parsed(layer, amount):
        return parse_edits({f"blocks.{layer}.hook_mlp_out": Partial(added, np.float32(amount))}, tiny().tap_shapes)

    edits = [parsed(0, 1), parsed(1, 1), parsed(0, 2)]
    assert len({jax.tree.structure(each) for each in edits}) == 1
    assert len({fingerprint(each) for each in [*edits, parsed(0, 1), ()]}) == 4


def test_globs_name_taps_in_the_order_of_the_forward():
    expected = ["blocks.1.hook_resid_pre", "blocks.1.hook_resid_mid", "blocks.1.hook_resid_post", "hook_embed"]
    assert matching(["blocks.1.hook_resid_*", "hook_embed", "blocks.1.hook_resid_mid"], tiny().taps) == expected


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"blocks.1.hook_resid_pst": unchanged}, "nearest are blocks.1.hook_resid_post"),
        ({"blocks.2.hook_resid_post": unchanged}, "no tap 'blocks.2.hook_resid_post'"),
        ({"blocks.0.attn.hook_pattern": unchanged}, "captured, but not edited"),
        ({"hook_embed": np.ones(64)}, "must be a function"),
        ({"blocks.0.attn.hook_z": lambda x, _: x.ravel()}, r"of shape \(4, 16\), but returns shape \(64,\)"),
        ({"hook_embed": lambda x, _: None}, "returns NoneType"),
        ([unchanged], "must be a dict"),
    ],
)
def test_bad_edits_are_refused(edits, message):
    with pytest.raises(JitneyError, match=message):
        parse_edits(edits, tiny().tap_shapes)
