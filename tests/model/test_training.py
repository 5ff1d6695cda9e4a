"""`model.logprobs`: the sampler's values, the reference's gradients, and memory that does not grow with depth."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import optax
import pytest
from gguf import GGMLQuantizationType, quants

import jitney
from jitney import JitneyError
from jitney.model import training
from jitney.model.files.gguf_file import open_gguf
from jitney.model.files.gguf_writer import write_gguf
from jitney.model.network import Network
from jitney.model.ops import differentiable
from jitney.model.ops.native import NativeOps
from jitney.model.outline import weight_shapes
from jitney.model.weights.pack import pack_array
from support.adapters import factor, randomized
from support.backends import needs_native
from support.programs import quick_jit
from support.sessions import compilations, ids, tiny

pytestmark = needs_native
PROMPTS, NEW, WIDTH = [ids(5), ids(9, seed=1)], 12, 24
SLOW = pytest.mark.exhaustive


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    """The tiny llama in Q8_0, for which the two precisions multiply differently."""
    file, kind = open_gguf(tiny().path), GGMLQuantizationType.Q8_0
    tensors = [
        replace(t, type=kind, read=lambda t=t: quants.quantize(t.dense(), kind)) if len(t.shape) == 2 else t
        for t in file.tensors.values()
    ]
    write_gguf(path := tmp_path_factory.mktemp("quantized") / "model.gguf", file.metadata, tensors)
    return jitney.load(path)


def sampled(session, seed):
    """Padded rows, which positions were sampled, and the sampler's log-probabilities there."""
    turns = session.generate_many(PROMPTS, max_tokens=NEW, temperature=0.8, seed=seed, logprobs=True, ignore_eos=True)
    tokens, mask, expected = np.zeros((2, WIDTH), np.int32), np.zeros((2, WIDTH), bool), np.zeros((2, WIDTH), "f")
    for row, (prompt, turn) in enumerate(zip(PROMPTS, turns, strict=True)):
        start, end = len(prompt), len(prompt) + NEW
        tokens[row, :end], mask[row, start:end] = [*prompt, *turn.tokens], True
        expected[row, start:end] = turn.token_logprobs
    return tokens, mask[:, 1:], expected[:, 1:]


def assert_close_trees(found, expected):
    for (path, one), other in zip(jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True):
        assert np.linalg.norm(one - other) < 1e-4 * np.linalg.norm(other), path


@pytest.mark.parametrize("precision", ["fast", pytest.param("exact", marks=SLOW)])
def test_the_trainer_has_the_samplers_bits_through_ten_steps(quantized, precision):
    session, optimizer = jitney.Session(quantized, precision=precision), optax.adam(1e-2)

    @jax.jit
    def step(adapter, state, tokens, mask):
        def loss(adapter):
            found = quantized.logprobs(tokens, adapter=adapter, mask=mask, precision=precision)
            return -found.sum(), found

        gradient, found = jax.grad(loss, has_aux=True)(adapter)
        change, state = optimizer.update(gradient, state)
        return optax.apply_updates(adapter, change), state, found

    def round_of(adapter, state, seed):
        session.set_adapter(adapter)
        tokens, mask, expected = sampled(session, seed)
        adapter, state, found = step(adapter, state, tokens, mask)
        np.testing.assert_array_equal(found, expected)
        return adapter, state, expected.sum()

    adapter = jitney.lora(quantized, rank=4, targets=["attn_q", "attn_v", "ffn_gate", "ffn_down"])
    adapter, state, first = round_of(adapter, jax.tree.map(np.asarray, optimizer.init(adapter)), 0)
    with compilations() as compiled:
        for _ in range(10):
            adapter, state, last = round_of(adapter, state, 0)
    assert last > first + 10
    assert not compiled


@SLOW
def test_an_adapters_gradient_over_packed_weights_is_the_xla_back_ends(quantized, monkeypatch):
    monkeypatch.setattr(differentiable, "_BLOCK_VALUES", 5000)  # 384 rows of the head in five blocks, with one over
    adapter, tokens = randomized(jitney.lora(quantized, rank=2, targets=["attn_k", "output"])), [ids(70), ids(70, 1)]
    weights = np.random.default_rng(0).normal(size=(2, 69))

    def gradient(backend):
        logprobs = partial(quantized.logprobs, tokens, backend=backend, remat=backend == "native")
        return quick_jit(jax.grad(lambda own: (weights * logprobs(adapter=own)).sum()))(adapter)

    assert_close_trees(gradient("native"), gradient("xla"))


@SLOW
def test_the_gradient_of_dense_weights_is_the_flax_modules():
    model, tokens = tiny("qwen2", "float32"), np.array([ids(9)])

    def plain(weights):
        logits = model.module().apply({"params": weights}, tokens)[0]
        return -optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).sum()

    found = quick_jit(jax.grad(lambda own: model.logprobs(tokens, weights=own, remat=False).sum()))(model.weights)
    assert_close_trees(found, quick_jit(jax.grad(plain))(model.weights))


@SLOW
def test_a_gradient_keeps_one_vector_a_layer_and_no_logits():
    tokens, config = np.zeros((8, 129), np.int32), tiny().config

    def kept(layers, vocabulary):
        """Bytes that the forward pass leaves for the backward one, apart from the weights."""
        network = Network(replace(config, layer_specs=config.layer_specs[:1] * layers, vocab_size=vocabulary))

        def pull_back(weights):
            wanted = tokens[:, 1:] == 0
            return jax.vjp(lambda own: training.sequence_logprobs(network, NativeOps(), own, tokens, wanted), weights)[
                1
            ]

        def size(tree):
            return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))

        weights = weight_shapes(network.config)
        return size(jax.eval_shape(pull_back, weights)) - size(weights)

    vectors = 4 * 8 * 128 * config.width
    assert vectors <= (kept(12, 384) - kept(4, 384)) / 8 < 1.1 * vectors
    assert kept(4, 50000) <= kept(4, 384)


def test_packed_weights_have_no_gradient():
    """JAX itself refuses those that are packed as integers."""

    def total(head):
        return tiny().logprobs([ids(4)], weights=tiny().weights | {"output": {"kernel": head}}).sum()

    with pytest.raises(JitneyError, match="train an adapter"):
        jax.grad(total)(pack_array(factor("head", (1, 384, 64))))


@pytest.mark.parametrize(
    ("tokens", "keywords", "message"),
    [
        ([3, 4], {}, r"shape \[rows, positions\]"),
        ([[3]], {}, "from 2 to"),
        ([[3, 384]], {}, "from 0 to 383"),
        ([[3, 4]], {"mask": [[True, True]]}, r"result has \(1, 1\)"),
        ([[3, 4]], {"adapter": "folder"}, "not a str"),
        ([[3, 4]], {"weights": {}}, "must be an array"),
        ([[3, 4]], {"precision": "bf16"}, "exact, fast"),
    ],
)
def test_a_mistake_is_named(tokens, keywords, message):
    with pytest.raises(JitneyError, match=message):
        tiny().logprobs(tokens, **keywords)


def test_another_models_adapter_is_refused():
    with pytest.raises(JitneyError, match="for a qwen2 model"):
        tiny().logprobs([ids(4)], adapter=jitney.lora(tiny("qwen2")))
