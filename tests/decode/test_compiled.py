"""Reads the programs that XLA is given and the ones that it makes, and puts them through JAX's transformations."""

import json
import math
import re
from dataclasses import replace
from functools import cache, partial

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jitney import load
from jitney.decode.loop import decode, prefill
from jitney.decode.scoring import teacher_force
from jitney.engine.device.placement import Placement
from jitney.model import tree
from jitney.model.config import LayerSpec
from jitney.model.layers.feed_forward import FeedForward
from jitney.model.network import Network
from jitney.model.ops.base import Place
from jitney.model.ops.xla import XlaOps
from jitney.model.state import PAGE, Cache, PoolSpec, State, StateSpec
from jitney.model.weights.packed import Packed
from support.backends import BACKENDS, make_ops
from support.data import TINY
from support.programs import PROGRAMS, UNOPTIMIZED, greedy_rows, inputs_of, quick_jit
from support.tensors import tensor_of

WIDTH, INNER, LAYERS = 512, 1024, 24
DENSE_MATRIX = 4 * WIDTH * INNER  # bytes, of the largest
TOKENS = np.array(json.loads((TINY / "llama" / "tokens.json").read_text()), np.int32)
REFERENCE = np.load(TINY / "llama" / "logprobs.npy")


@cache
def tiny():
    return load(TINY / "llama" / "model.gguf", dtype="float32")


@cache
def quantized(layers=LAYERS):
    """A Q8_0 llama of zeros. As in Q4_K_M files, `ffn_down` has one type in some layers and another in the rest."""
    attention = replace(tiny().config.layer_specs[0].mixer, heads=32, kv_heads=8)
    config = replace(
        tiny().config, width=WIDTH, layer_specs=(LayerSpec(attention, FeedForward(INNER, "silu")),) * layers
    )

    def zeros(name, entry, layer):
        if entry.leaf != "kernel":
            return tensor_of(np.zeros(entry.shape, np.float32), "F32")
        kind = ("Q4_K", "Q6_K")[layer % 2] if "ffn_down" in name else "Q8_0"
        stored = gguf.quant_shape_to_byte_shape(entry.shape, gguf.GGMLQuantizationType[kind])
        return tensor_of(np.zeros(stored, np.uint8), kind, entry.shape)

    entries = list(tree.entries(config))
    tensors = {name: zeros(name, e, layer) for e in entries for layer, name in enumerate(e.tensor_names)}
    return Network(config), tree.build(entries, tensors, dense=False)


def call_of(program, ops, *, layers=LAYERS, tokens=8, positions=512, laid_out=False):
    """The program as a function of its arrays, and those. The pool is far larger than the one row needs."""
    (network, weights), (inputs, options) = quantized(layers), inputs_of(program, 1, tokens)
    if laid_out:
        weights = jax.tree.map(
            lambda leaf: jax.eval_shape(ops.lay_out, leaf) if isinstance(leaf, Packed) else leaf,
            weights,
            is_leaf=lambda node: isinstance(node, Packed),
        )
    state = jax.eval_shape(lambda: State.empty(network.state_spec, 1, positions, ops.cache_dtype))
    state = replace(state, cache=jax.eval_shape(lambda: Cache.empty(network.state_spec, 8192, 1, ops.cache_dtype)))
    return partial(PROGRAMS[program], network, ops, **options), (weights, state, *inputs)


def compiled(program, ops, **sizes):
    call, arguments = call_of(program, ops, **sizes)
    return call.func.lower(*call.args, *arguments, **call.keywords).compile(UNOPTIMIZED), arguments


@cache
def exported(program, precision, platforms=("cuda", "tpu"), **sizes):
    """The StableHLO. With several platforms it branches on which one it runs."""
    call, arguments = call_of(program, XlaOps(precision, accelerator=True), **sizes)
    leaves, structure = jax.tree.flatten(arguments)
    flat = jax.jit(lambda *leaves: jax.tree.leaves(call(*structure.unflatten(leaves))))
    return jax.export.export(flat, platforms=platforms)(*leaves).mlir_module()


def lines_with(operation, text):
    return [line for line in text.splitlines() if f"stablehlo.{operation} " in line]


def nbytes(arrays):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(arrays))


@pytest.mark.parametrize("program", PROGRAMS)
def test_accelerators_multiply_in_the_precision_asked_for(program):
    exact, fast = (lines_with("dot_general", exported(program, precision)) for precision in ("exact", "fast"))
    assert len(exact) == len(fast) >= 2
    assert all("precision = [HIGHEST, HIGHEST]" in dot and "bf16" not in dot for dot in exact)
    assert all(re.search(r"\(tensor<\w+xbf16>, tensor<\w+xbf16>\) -> tensor<\w+xf32>", dot) for dot in fast)


@pytest.mark.parametrize("program", PROGRAMS)
def test_nothing_is_left_to_chance_on_a_gpu(program):
    """A scatter that adds would use atomics, whose order varies. These only assign."""
    bodies = re.findall(r'"stablehlo\.scatter".*\n.*\n\s*(\S+)', exported(program, "fast"))
    assert set(bodies) == {"stablehlo.return"}


def test_a_gpu_is_compiled_for_without_autotuning():
    class Gpu:
        platform = "gpu"

    options = Placement(Gpu(), "xla", 1).compiler_options
    assert options.items() >= {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}.items()
    jax.jit(jnp.negative).lower(1.0).compile(options)  # XLA refuses an option that it does not know


def test_an_accelerator_decodes_without_dense_matrices_or_a_branch_for_a_layers_type():
    text = exported("decode", "fast", ("cuda",), laid_out=True)
    assert not lines_with("dot_general", text)
    assert text.count('"stablehlo.case"') == 3  # the sampler's: whether any row samples, and its two cuts


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_weights_stay_packed_arguments_and_the_cache_stays_in_place(backend, precision, program):
    executable, (weights, state, *_) = compiled(program, make_ops(backend, precision))
    memory = executable.memory_analysis()
    assert memory.argument_size_in_bytes > nbytes(weights) * 0.98 + nbytes(state.cache) and nbytes(weights) > 50e6
    constants = re.findall(r"= \w+\[([\d,]*)\]\S* constant\(", executable.as_text())
    assert 0 < sum(8 * math.prod(map(int, re.findall(r"\d+", shape))) for shape in constants) < 1e6
    assert memory.alias_size_in_bytes >= nbytes(state.cache)
    # One layer's matrices, dense, are 4.25 of these; one layer's keys are 16 or more.
    assert memory.temp_size_in_bytes < 5 * DENSE_MATRIX < nbytes(state.cache.keys) / LAYERS / 3


@pytest.mark.parametrize("accelerator", [False, True])
def test_attention_at_8k_tokens_makes_no_full_score_matrix(accelerator):
    ops, length = XlaOps("exact", accelerator=accelerator), 8192
    state = jax.eval_shape(lambda: State.empty(StateSpec((PoolSpec("attention", 1, 1, 16, 16),)), 1, length))
    heads, live = np.zeros((1, length, 1, 16), np.float32), np.ones((1, length), bool)
    attend = jax.jit(partial(ops.attend, place=Place("attention", 0), live=live, scale=1.0)).lower(
        heads, heads, heads, state
    )
    assert attend.compile(UNOPTIMIZED).memory_analysis().temp_size_in_bytes < 4 * length**2 / 8


def test_the_program_does_not_grow_with_depth():
    def operations(layers):
        return exported("decode", "fast", layers=layers).count("stablehlo.")

    assert operations(2) == operations(32) == operations(64)


@pytest.mark.parametrize("window", [0, 2100])
def test_wide_blocks_and_gradients_see_the_right_positions(window):
    """Equal keys make attention a mean, here over three of an accelerator's blocks."""
    length, ops = 4500, XlaOps("exact", accelerator=True)
    empty = State.empty(StateSpec((PoolSpec("attention", 1, 1, 1, 1),)), 1, 8192)
    held, new = np.random.default_rng(0).random(8192, np.float32), np.zeros((1, 1, 1, 1), np.float32)

    def mean(values):
        state = replace(empty, cache=replace(empty.cache, values={"attention": values.reshape(1, 1, -1, PAGE, 1)}))
        state = state.advanced(length - 1)
        return ops.attend(new, new, new, state, Place("attention", 0), np.ones((1, 1), bool), scale=1.0, window=window)[
            0
        ].sum()

    shares = np.zeros(8192)
    shares[length - (window or length) : length - 1] = 1 / (window or length)
    found, gradient = quick_jit(lambda x: (mean(x), jax.grad(mean)(x)))(held)
    assert found == pytest.approx(shares @ held, rel=1e-5)
    np.testing.assert_allclose(gradient, shares, rtol=1e-5)


def test_vmap_works_through_every_program():
    network, ops = tiny().network(), XlaOps()

    def run(weights, tokens):
        state = State.empty(network.state_spec, 1, 32)
        state = prefill(network, ops, weights, state, tokens[None, :4], np.array([4], np.int32))
        scores, state = teacher_force(network, ops, weights, state, tokens[None, 4:13], chunk=4)
        (_, burst), _ = decode(network, ops, weights, state, greedy_rows(tokens[None], 13), 3)
        return scores.logprobs[0], burst.tokens[0, 0]

    rows = np.stack([TOKENS[20:36], TOKENS[:16]])
    logprobs, tokens = quick_jit(jax.vmap(run, (None, 0)))(tiny().weights, rows)
    np.testing.assert_allclose(logprobs[1], REFERENCE[np.arange(4, 12), TOKENS[5:13]], rtol=0, atol=1e-4)
    assert tokens[1] == REFERENCE[12].argmax() and not np.allclose(logprobs[0], logprobs[1])


def test_grad_through_the_scoring_scan_matches_finite_differences():
    network, weights = tiny().network(), tiny().weights

    @quick_jit
    @jax.value_and_grad
    def loss(weights):
        state = State.empty(network.state_spec, 1, 512)  # two blocks of attention
        return -teacher_force(network, XlaOps(), weights, state, TOKENS[None, :13], chunk=4)[0].logprobs.sum()

    value, gradient = jax.device_get(loss(weights))
    assert value == pytest.approx(-REFERENCE[np.arange(12), TOKENS[1:13]].sum(), abs=1e-3)
    leaves, structure = jax.tree.flatten(weights)
    for index, slope in enumerate(jax.tree.leaves(gradient)):
        step = 0.01 * slope / np.square(slope).sum()  # which should change the loss by 0.01
        moved = ([*leaves[:index], leaves[index] + sign * step, *leaves[index + 1 :]] for sign in (1, -1))
        above, below = (loss(structure.unflatten(each))[0] for each in moved)
        assert (above - below) / 0.02 == pytest.approx(1, rel=0.01)
