import json
from dataclasses import replace
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jitney.model.loading import load
from jitney.model.state import State
from support.backends import BACKENDS, FASTEST, make_ops, needs_native
from support.data import OWN_MODELS, SHARED_MODELS, every_model, shared_file, tiny_folder
from support.programs import quick_jit
from support.variants import COLUMNS, REFERENCES, VARIANTS, Variant

TOLERANCE = 1e-4


@cache
def tiny(name, file="model.gguf", dtype=None):
    return load(tiny_folder(name) / file, dtype=dtype)


def tokens_of(name):
    return np.array(json.loads((tiny_folder(name) / "tokens.json").read_text()), np.int32)


def reference(name):
    return np.load(tiny_folder(name) / "logprobs.npy")


@partial(jax.jit, static_argnums=(0, 1))
def run(network, ops, weights, tokens, state, counts):
    hidden, state = network.forward(ops, weights, tokens, state, counts)
    return ops.log_softmax(network.logits(ops, weights, hidden), jnp.ones(tokens.shape, bool))[0], state


def empty(network, ops, rows=1, ring=1):
    return State.empty(network.state_spec, rows, 96, ops.cache_dtype, ring)


def feed(model, ops, state, pieces, width, context=None):
    """Runs a piece for each row, padded to `width`. Returns each piece's log-probabilities, and the state."""
    tokens = np.array([np.pad(piece, (0, width - len(piece)), constant_values=7) for piece in pieces], np.int32)
    counts = np.array([len(piece) for piece in pieces], np.int32)
    logprobs, state = run(model.network(context), ops, model.weights, tokens, state, counts)
    return [row[:count] for row, count in zip(np.asarray(logprobs), counts, strict=True)], state


def whole(model, ops, tokens, context=None):
    return feed(model, ops, empty(model.network(), ops), [tokens], len(tokens), context)[0][0]


def assert_matches_transformers(name, backend):
    for file in ("hf", "model.gguf"):
        found = whole(tiny(name, file), make_ops(backend), tokens_of(name))
        np.testing.assert_allclose(found, reference(name), rtol=0, atol=TOLERANCE, err_msg=file)


@needs_native
@pytest.mark.parametrize("name", every_model(*OWN_MODELS))
def test_tiny_models_match_transformers_on_native(name):
    assert_matches_transformers(name, "native")


@pytest.mark.parametrize("name", every_model("llama", "gpt2", "qwen35", "gpt-oss"))
def test_tiny_models_match_transformers_on_xla(name):
    assert_matches_transformers(name, "xla")


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.exhaustive] * (v.base in SHARED_MODELS)) for name, v in VARIANTS.items()],
)
def test_variants_match_transformers(name, tmp_path):
    variant = VARIANTS[name]
    found = whole(load(variant.write(tmp_path)), make_ops(FASTEST), variant.tokens(), variant.context)
    np.testing.assert_allclose(found[:, COLUMNS], np.load(REFERENCES)[name], rtol=0, atol=TOLERANCE)


def test_stories260k_continues_as_llama_cpp_does():
    expected = [403, 407, 261, 378, 432, 383, 286, 261, 376, 298, 315, 421, 395, 317, 426]
    found = whole(load(shared_file("stories260K-f32.gguf")), make_ops(FASTEST), np.array([1, *expected[:-1]]))
    assert found.argmax(-1).tolist() == expected


@needs_native
@pytest.mark.parametrize("name", every_model("llama", "granite", "deepseek2"))
def test_exact_bits_do_not_depend_on_how_tokens_are_fed(name):
    assert_same_bits_however_fed(name, "exact")


@needs_native
@pytest.mark.parametrize("name", ["gemma3", "qwen35"])
def test_fast_bits_do_not_depend_on_how_tokens_are_fed(name):
    assert_same_bits_however_fed(name, "fast")


def assert_same_bits_however_fed(name, precision):
    model, tokens, ops = tiny(name), tokens_of(name), make_ops("native", precision)
    expected = whole(model, ops, tokens)

    state, found = empty(model.network(), ops), []
    for token in tokens[:40]:
        (logprobs,), state = feed(model, make_ops("native", precision, threads=1), state, [[token]], 1)
        found.append(logprobs)
    np.testing.assert_array_equal(np.concatenate(found), expected[:40])

    state, found = empty(model.network(), ops, rows=3), []
    for index, piece in enumerate(np.split(tokens, [1, 1, 18, 51, 53, 86])):
        rows, state = feed(model, ops, state, [tokens[::-1][: 2 * index], piece, tokens[index:9]], 33)
        found.append(rows[1])
    np.testing.assert_array_equal(np.concatenate(found), expected)


def test_moving_a_length_back_undoes_recurrent_and_attention_state():
    model, tokens, ops = tiny("qwen35"), tokens_of("qwen35"), make_ops(FASTEST)
    state, found, done = empty(model.network(), ops, ring=6), [], 0
    for accepted in (0, 3, 5, 0, 1, 4, 2, 5):
        block = np.concatenate([tokens[done : done + accepted], tokens[::-1][: 5 - accepted]])
        (logprobs,), state = feed(model, ops, state, [block], 5)
        done += accepted
        state = replace(state, lengths=jnp.array([done], jnp.int32))
        found.append(logprobs[:accepted])
    np.testing.assert_allclose(np.concatenate(found), reference("qwen35")[:done], rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("name", ["gemma3-images-version-4", "qwen35-images"])
def test_layers_run_alone_give_the_hidden_states(name, tmp_path):
    model, ops = load(VARIANTS[name].write(tmp_path)), make_ops(FASTEST)
    network, weights, tokens = model.network(), model.weights, VARIANTS[name].tokens()[None]
    state = empty(network, ops)
    states, after = jax.jit(network.hidden_states, static_argnums=0)(ops, weights, tokens, state)
    assert states.shape == (7, 1, 96, 64) and after.lengths.tolist() == [96]
    logprobs = jax.nn.log_softmax(network.logits(ops, weights, states[-1]))[0, :, COLUMNS]
    np.testing.assert_allclose(logprobs, np.load(REFERENCES)[name], rtol=0, atol=TOLERANCE)

    x, layer = network.embed(ops, weights, tokens, state), jax.jit(network.layer, static_argnums=(0, 6))
    for index, spec in enumerate(model.config.layer_specs):
        np.testing.assert_allclose(x, states[index], rtol=0, atol=TOLERANCE)
        x, state = layer(ops, weights, tokens, x, state, index, spec)


def test_the_program_does_not_grow_with_depth():
    model, ops = tiny("gemma3", dtype="float32"), make_ops("xla")

    def size(times):
        network = replace(model.network(), config=replace(model.config, layer_specs=model.config.layer_specs * times))
        blocks = jax.tree.map(lambda stack: np.concatenate([stack] * times), model.weights["blocks"])
        arguments = ({**model.weights, "blocks": blocks}, np.zeros((1, 4), np.int32), empty(network, ops))
        return str(jax.make_jaxpr(partial(network.forward, ops))(*arguments)).count(" = ")

    assert size(2) == size(5)


def two_layer_hybrid(tensors):
    kept = {name: array for name, array in tensors.items() if ".1." not in name and ".2." not in name}
    return {name.replace(".3.", ".1."): array for name, array in kept.items()}


@pytest.mark.parametrize(
    "variant",
    [
        Variant("qwen3moe"),
        Variant(
            "qwen35", {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}, two_layer_hybrid
        ),
    ],
    ids=["experts", "hybrid"],
)
def test_grad_and_vmap_work_through_the_forward(variant, tmp_path):
    model, rows = load(variant.write(tmp_path), dtype="float32"), variant.tokens()[:16].reshape(2, 8)
    network = model.network()

    def loss(ops, weights, tokens):
        logprobs, _ = run(network, ops, weights, tokens[None], empty(network, ops), np.array([7], np.int32))
        return -logprobs[0, np.arange(7), tokens[1:]].sum()

    each_row = quick_jit(jax.vmap(jax.grad(partial(loss, make_ops("xla"))), (None, 0)))
    gradient = jax.tree.map(lambda leaf: np.asarray(leaf)[1], each_row(model.weights, rows))
    assert all(np.isfinite(leaf).all() and leaf.any() for leaf in jax.tree.leaves(gradient))

    def along(step):
        moved = jax.tree.map(lambda weight, change: weight + step * change, model.weights, gradient)
        return loss(make_ops(FASTEST), moved, rows[1])

    slope = sum(np.square(leaf).sum() for leaf in jax.tree.leaves(gradient))
    assert (along(0.01 / slope) - along(-0.01 / slope)) / 0.02 == pytest.approx(1, rel=0.01)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_step_does_not_copy_the_recurrent_state(backend):
    model, ops = tiny("qwen35", dtype="float32"), make_ops(backend)
    state = jax.eval_shape(lambda: empty(model.network(), ops, ring=4096))
    step = jax.jit(partial(model.network().forward, ops), donate_argnums=2)
    memory = step.lower(model.weights, np.zeros((1, 1), np.int32), state).compile().memory_analysis()
    assert memory.temp_size_in_bytes < min(4 * array.size for array in state.cache.recurrent.values())


@pytest.mark.parametrize("name", ["qwen3moe", "qwen35"])
def test_the_forward_lowers_for_accelerators(name):
    model, ops = tiny(name), replace(make_ops("xla", "fast"), accelerator=True)
    arguments = (model.weights, np.zeros((2, 70), np.int32), empty(model.network(), ops, rows=2))
    leaves, structure = jax.tree.flatten(arguments)
    forward = jax.jit(lambda *leaves: model.network().forward(ops, *structure.unflatten(leaves))[0])
    exported = jax.export.export(forward, platforms=["cuda", "tpu"])(*leaves)
    assert exported.out_avals[0].shape == (2, 70, 64)
