"""The hub's quantized checkpoints, against values from their own libraries (tests/data/quantized/make.py)."""

import json
import re
import shutil
import tracemalloc

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from jitney.convert import convert
from jitney.engine.device.placement import place
from jitney.model.errors import JitneyError
from jitney.model.files import views
from jitney.model.files.gguf_file import open_gguf
from jitney.model.files.hf_folder import open_folder
from jitney.model.files.safetensors_file import read_arrays
from jitney.model.loading import load, open_checkpoint
from jitney.model.state import State
from jitney.model.weights.pack import pack
from jitney.model.weights.unpack import unpack
from support.backends import BACKENDS, make_ops
from support.data import TINY
from support.programs import quick_jit

ARRAYS = read_arrays(TINY.parent / "quantized" / "matrices.safetensors")
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "damp_percent": 0.01, "is_marlin_format": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [16, 32]}


def compressed(form, **weights):
    group = {"targets": ["Linear"], "weights": weights | {"dynamic": False, "observer": "minmax"}}
    return {"quant_method": "compressed-tensors", "format": form, "ignore": ["lm_head"], "config_groups": {"g": group}}


# For each case, its settings and the layout that it is packed in.
CASES = {
    "gptq": (GPTQ, "INT4"),
    "gptq-symmetric": (GPTQ | {"group_size": -1, "sym": True}, "Q4_0"),
    "gptq-act-order": (GPTQ | {"group_size": 64, "desc_act": True}, "INT4"),
    "awq": (AWQ, "INT4"),
    "awq-irregular": (AWQ | {"group_size": 16}, "F32"),
    "fp8": (FP8, "FP8"),
    "fp8-tensor": (FP8 | {"weight_block_size": None, "activation_scheme": "static"}, "FP8"),
    "fp8-irregular": (FP8 | {"weight_block_size": [16, 16]}, "F32"),
    "compressed-channel": (compressed("float-quantized", type="float", strategy="channel"), "FP8"),
    "compressed-block": (
        compressed("float-quantized", type="float", strategy="block", block_structure=[24, 64]),
        "FP8",
    ),
    "compressed-symmetric": (compressed("pack-quantized", num_bits=4, group_size=32), "Q4_0"),
    "compressed-asymmetric": (compressed("pack-quantized", num_bits=4, group_size=32, symmetric=False), "INT4"),
    "mxfp4": ({"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}, "MXFP4"),
}


def stored(case):
    arrays = {name.split("/")[1]: array.region() for name, array in ARRAYS.items() if name.startswith(f"{case}/")}
    return arrays, arrays.pop("values")


def write(folder, settings, arrays, config=None):
    (folder / "config.json").write_text(json.dumps((config or {}) | {"quantization_config": settings}))
    save_file(arrays, folder / "model.safetensors")
    return folder


def matrix(folder, case):
    arrays, values = stored(case)
    return open_folder(write(folder, CASES[case][0], arrays)).tensors["m.weight"], values


@pytest.mark.parametrize("case", CASES)
def test_a_matrix_has_the_values_of_its_reference(case, tmp_path):
    tensor, values = matrix(tmp_path, case)
    np.testing.assert_array_equal(tensor.dense(), values)
    np.testing.assert_array_equal(tensor.dense_rows()(3, 21), values.reshape(32, -1)[3:21])
    packed = pack([tensor])
    assert [part.layout.name for part in packed.parts] == [CASES[case][1]]
    np.testing.assert_array_equal(jax.jit(unpack)(packed), values)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", ["gptq-act-order", "awq", "fp8", "mxfp4"])
def test_pallas_multiplies_by_the_values_of_the_reference(case, tmp_path):
    (tensor, values), placement = matrix(tmp_path, case), place("cpu", "pallas", None)
    weight, columns = placement.put_matrix(pack([tensor]), "m"), values.shape[-1]
    experts = np.ones((1, columns, 1), np.int32) if values.ndim == 3 else None
    units, live = np.eye(columns, dtype=np.float32)[None], np.ones((1, columns), bool)
    found = jax.jit(placement.ops("exact").linear)(units, weight, live, experts=experts)
    np.testing.assert_array_equal(found.squeeze().T, values if experts is None else values[1])


@pytest.mark.parametrize("case", ["gptq", "awq"])
def test_what_transformers_and_gptqmodel_add_to_the_settings_changes_no_value(case, tmp_path):
    added = {"damp_percent": 0.1, "act_group_aware": True, "sym": True, "true_sequential": True, "batch_size": 1}
    added |= {"cache_block_outputs": True, "backend": "auto", "pack_dtype": "int32", "method": case}
    arrays, values = stored(case)
    tensors = open_folder(write(tmp_path, CASES[case][0] | added, arrays)).tensors
    np.testing.assert_array_equal(tensors["m.weight"].dense(), values)


def test_the_second_version_of_gptq_stores_its_zero_points_as_they_are(tmp_path):
    arrays, values = stored("gptq-symmetric")
    arrays["m.qzeros"] = np.full((1, 4), 0x88888888, np.uint32).view(np.int32)
    settings = CASES["gptq-symmetric"][0] | {"checkpoint_format": "gptq_v2"}
    np.testing.assert_array_equal(open_folder(write(tmp_path, settings, arrays)).tensors["m.weight"].dense(), values)


@pytest.mark.parametrize("backend", BACKENDS)
def test_experts_and_layers_each_have_their_own_column_order(backend, tmp_path):
    ordered, values = matrix(tmp_path, "gptq-act-order")
    rng, ops, live = np.random.default_rng(0), make_ops(backend), np.ones((1, 5), bool)
    rows, columns = rng.permutation(32)[:20], rng.permutation(96)
    pair = views.stack("pair", [ordered, views.take(ordered, columns, axis=1)])
    layers = [views.take(pair, rows, axis=1), views.take(views.take(pair, [1, 0]), rows, axis=1)]
    expected = np.stack([values, values[:, columns]])[::-1, rows]
    np.testing.assert_array_equal(layers[1].dense(), expected)
    np.testing.assert_array_equal(views.rearranged(ordered, np.asarray, (4, 8, 96)).dense(), values.reshape(4, 8, 96))

    x, experts = rng.standard_normal((1, 5, 96), np.float32), rng.integers(0, 2, (1, 5, 2), np.int32)

    @jax.jit
    def run(stacked, single):
        embedded = ops.embed(single, rows[None, :5], live)
        return ops.linear(x, stacked.at(1), live, experts=experts), ops.linear(x, single, live), embedded

    chosen, plain, embedded = run(pack(layers), pack([ordered]))
    np.testing.assert_allclose(chosen, np.einsum("btk,btcnk->btcn", x, expected[experts]), atol=1e-5)
    np.testing.assert_allclose(plain, x @ values.T, atol=1e-5)
    np.testing.assert_array_equal(embedded[0], values[rows[:5]])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_nan_among_fp8_codes_stays_one(backend, tmp_path):
    arrays, _ = stored("fp8")
    arrays["m.weight"][5, 40] = np.nan
    packed = pack([open_folder(write(tmp_path, FP8, arrays)).tensors["m.weight"]])
    y = jax.jit(make_ops(backend).linear)(np.ones((1, 1, 96), np.float32), packed, np.ones((1, 1), bool))
    assert np.flatnonzero(np.isnan(y)).tolist() == [5]


@pytest.mark.parametrize(
    ("case", "settings", "arrays", "message"),
    [
        ("gptq", {"quant_method": "bitsandbytes"}, {}, "quantization_config.quant_method is 'bitsandbytes'"),
        ("gptq", {"bits": 3}, {}, "bits is 3"),
        ("gptq", {"checkpoint_format": "marlin"}, {}, "checkpoint_format is 'marlin'"),
        ("gptq", {"adapter": {"rank": 8}}, {}, "adapter is"),
        ("gptq", {"dynamic": {"+:.*mlp.*": {"bits": 8}}}, {}, "dynamic is"),
        ("gptq", {"group_size": 64}, {}, r"'m.scales' has shape \(3, 32\), but .* \(2, 32\)"),
        ("gptq", {}, {"m.g_idx": np.full(96, 3, np.int32)}, "names a group outside 0 to 2"),
        ("gptq", {}, {"m.qzeros": None}, "lacks the tensor m.qzeros"),
        ("gptq", {}, {"m.weight": np.zeros((32, 96), np.float32)}, "both quantized and not"),
        ("gptq", FP8 | {"bits": None, "group_size": None, "damp_percent": None}, {}, "has dtype 'I32'"),
        ("gptq", {"method": "qqq"}, {}, "method is 'qqq'"),
        ("awq", {"version": "gemv"}, {}, "version is 'gemv'"),
        ("awq", {"zero_point": False}, {}, "zero_point is False"),
        ("fp8", {"fmt": "e5m2"}, {}, "fmt is 'e5m2'"),
        ("fp8", {"weight_block_size": [128, 128]}, {}, "does not fit weights"),
        ("fp8", {"weight_block_size": [0, 32]}, {}, "weight_block_size is"),
        ("compressed-channel", {"format": "nvfp4-pack-quantized"}, {}, "format is 'nvfp4-pack-quantized'"),
        ("compressed-channel", {"transform_config": {"config_groups": {}}}, {}, "transform_config is"),
        ("compressed-channel", {"sparsity_config": {"format": "sparse-bitmask"}}, {}, "sparsity_config.format is"),
        ("compressed-symmetric", compressed("pack-quantized", num_bits=8), {}, "config_groups.g.weights.num_bits is 8"),
        ("mxfp4", {}, {"m.weight_scales": np.zeros((2, 16, 4), np.uint8)}, "'m.weight_blocks' has shape"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(case, settings, arrays, message, tmp_path):
    arrays = {name: array for name, array in (stored(case)[0] | arrays).items() if array is not None}
    with pytest.raises(JitneyError, match=message):
        open_folder(write(tmp_path, CASES[case][0] | settings, arrays))


def random_parts(method, module, rows, columns, rng):
    def words(*shape):
        return rng.integers(-(2**31), 2**31, shape, np.int32)

    if method == "fp8":
        codes = rng.normal(0, 50, (rows, columns)).astype(ml_dtypes.float8_e4m3fn)
        scales = rng.uniform(1e-3, 2e-3, (-(-rows // 16), columns // 32)).astype(np.float32)
        return {f"{module}.weight": codes, f"{module}.weight_scale_inv": scales}
    parts = {
        "qweight": words(columns // 8, rows),
        "qzeros": words(columns // 32, -(-rows // 8)),
        "scales": rng.uniform(0.01, 0.02, (columns // 32, rows)).astype(np.float16),
        "g_idx": rng.permutation(columns).astype(np.int32) // 32,
        "bias": np.zeros(rows, np.float16),  # as AutoGPTQ saved for modules that have none
    }
    return {f"{module}.{name}": part for name, part in parts.items()}


def logits(model):
    network, ops, tokens = model.network(), make_ops("xla"), np.arange(5, 17, dtype=np.int32)[None]

    @quick_jit
    def run(weights):
        return network.logits(
            ops, weights, network.forward(ops, weights, tokens, State.empty(network.state_spec, 1, 16))[0]
        )

    return run(model.weights)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3moe", GPTQ),
        ("llama", FP8),
        *(pytest.param(name, GPTQ, marks=pytest.mark.exhaustive) for name in ("llama", "phi3", "qwen35", "qwen2")),
    ],
)
def test_a_quantized_model_is_the_model_of_its_values(name, settings, tmp_path):
    """Rows are interleaved, fused tensors split, experts stacked and columns moved while they are still packed."""
    original, rng, arrays = open_folder(TINY / name / "hf"), np.random.default_rng(0), {}
    for key, tensor in original.tensors.items():
        if re.search(r"_proj(_qkv|_z)?\.weight$", key):
            arrays = random_parts(settings["quant_method"], key.removesuffix(".weight"), *tensor.shape, rng) | arrays
        else:
            arrays[key] = tensor.read()
    ours, plain = (shutil.copytree(TINY / name / "hf", tmp_path / each) for each in ("ours", "plain"))
    found = open_folder(write(ours, settings, arrays, original.metadata)).tensors
    write(plain, None, {key: found[key].dense() for key in original.tensors}, original.metadata)

    model, expected = load(ours), open_checkpoint(plain).tensors
    layouts = {
        part.layout.name
        for leaf in jax.tree.leaves(model.weights, lambda x: hasattr(x, "parts"))
        for part in getattr(leaf, "parts", ())
    }
    assert layouts - {"BF16"} == {"FP8" if settings is FP8 else "INT4"}
    assert any("activation_scheme" in notice for notice in model.notices) == (settings is FP8)
    np.testing.assert_allclose(logits(model), logits(load(plain)), atol=1e-4)
    converted = open_gguf(convert(ours, tmp_path / "out.gguf", "f32").path).tensors
    assert converted.keys() == expected.keys()
    for key, tensor in converted.items():
        np.testing.assert_array_equal(tensor.dense(), expected[key].dense())


def test_stacked_experts_are_packed_without_being_in_memory_twice(tmp_path, monkeypatch):
    monkeypatch.setattr("jitney.model.weights.pack.default_threads", lambda: 1)
    rng = np.random.default_rng(0)
    arrays = {k: v for expert in range(64) for k, v in random_parts("gptq", expert, 256, 1024, rng).items()}
    tensors = open_folder(write(tmp_path, GPTQ, arrays)).tensors
    halves = views.take(
        views.stack("all", [tensors[f"{expert}.weight"] for expert in range(64)]), np.r_[:256:2], axis=1
    )
    tracemalloc.start()
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(pack([halves])))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.6 * size
