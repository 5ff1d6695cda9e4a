import json
import re
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import psutil
import pytest

from jitney.model.convertible import convertible
from jitney.model.errors import JitneyError
from jitney.model.files.gguf_file import open_gguf
from jitney.model.files.gguf_writer import write_gguf
from jitney.model.loading import load, open_checkpoint, read_config
from jitney.model.saving import checkpoint_of
from jitney.model.text.loading import load_tokenizer
from jitney.model.weights.packed import Packed
from jitney.model.weights.unpack import unpack
from support.data import TINY, TINY_MODELS, tiny_folder
from support.tensors import random_tensor, tensor_of
from support.variants import ABSENT, VARIANTS, Variant


def rewritten(folder, name, metadata=None, tensors=None):
    """A tiny model's GGUF file with some metadata and tensors replaced, or `ABSENT`."""
    original = open_gguf(tiny_folder(name) / "model.gguf")
    kept = {key: value for key, value in (original.metadata | (metadata or {})).items() if value is not ABSENT}
    stored = [replace(t, name=key) for key, t in (original.tensors | (tensors or {})).items() if t is not ABSENT]
    write_gguf(folder / "model.gguf", kept, stored)
    return folder / "model.gguf"


def ones(*shape):
    return tensor_of(np.ones(shape, np.float32), "F32")


def assert_same_tensors(found, expected, rtol=0):
    assert found.tensors.keys() == expected.tensors.keys()
    for name, tensor in expected.tensors.items():
        assert found.tensors[name].shape == tensor.shape
        np.testing.assert_allclose(found.tensors[name].dense(), tensor.dense(), rtol=rtol, err_msg=name)


@pytest.mark.parametrize("name", TINY_MODELS)
def test_a_folder_becomes_what_llama_cpps_converter_wrote(name):
    found, expected = (open_checkpoint(tiny_folder(name) / file) for file in ("hf", "model.gguf"))
    assert_same_tensors(found, expected, rtol=1e-6)
    prefix = expected.metadata["general.architecture"]
    # Jitney writes YaRN's settings and the pattern of windows only where they are not llama.cpp's defaults.
    for key in (key for key in expected.metadata if key.startswith(prefix) and not key.endswith("vocab_size")):
        if key in found.metadata or not re.search(r"yarn_(beta|attn)|window_pattern", key):
            np.testing.assert_array_equal(found.metadata[key], expected.metadata[key], err_msg=key)
    convertible(found)


@pytest.mark.parametrize("name", TINY_MODELS)
def test_saving_undoes_loading(name):
    model = load(tiny_folder(name) / "model.gguf", dtype="float32")
    assert_same_tensors(checkpoint_of(model, model.weights), open_checkpoint(model.path))


@pytest.mark.parametrize("name", TINY_MODELS)
def test_matrices_and_nothing_else_are_kernels(name):
    packed, dense = (load(tiny_folder(name) / "hf", dtype=dtype) for dtype in (None, "float32"))
    for path, leaf in jax.tree.leaves_with_path(packed.weights, is_leaf=lambda node: isinstance(node, Packed)):
        assert isinstance(leaf, Packed) == (path[-1].key == "kernel")
    assert all(leaf.dtype == np.float32 for leaf in jax.tree.leaves(dense.weights))
    assert all(leaf.ctypes.data % 64 == 0 for leaf in jax.tree.leaves((packed.weights, dense.weights)))
    depths = {len(layers) for layers in dense.config.stacks.values()}
    assert {len(leaf) for leaf in jax.tree.leaves(dense.weights["blocks"])} == depths
    assert not packed.notices


def test_loading_starts_no_back_end():
    script = "import sys; from jitney.model.loading import load; load(sys.argv[1]).network().state_spec"
    # Any attempt to start a back end fails on this platform.
    command = [sys.executable, "-c", f"import os; os.environ['JAX_PLATFORMS'] = 'none'; {script}", TINY / "qwen35/hf"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_fused_quantized_matrices_are_split_and_stay_packed(tmp_path):
    fused = {f"blk.{i}.attn_qkv.weight": random_tensor(kind, (128, 64), i) for i, kind in enumerate(["Q4_0", "Q8_0"])}
    keys = load(rewritten(tmp_path, "phi3", tensors=fused)).weights["blocks"]["attn_k"]["kernel"]
    assert [part.layout.name for part in keys.parts] == ["Q4_0", "Q8_0"]
    for layer, tensor in enumerate(fused.values()):
        np.testing.assert_allclose(jax.jit(unpack)(keys.at(np.int32(layer))), tensor.dense()[64:96], rtol=1e-6)


def test_types_without_a_packed_form_and_unknown_settings_are_noticed(tmp_path):
    blocks = np.zeros((384, 36), np.uint8)
    path = rewritten(tmp_path, "llama", {"llama.novel": 3}, {"output.weight": tensor_of(blocks, "NVFP4", (384, 64))})
    dense, unknown = load(path).notices
    assert "NVFP4" in dense and "0.1 MB" in dense
    assert "llama.novel" in unknown


def test_weights_that_would_outgrow_the_memory_as_float32_are_refused(tmp_path, monkeypatch):
    for name in ("virtual_memory", "swap_memory"):
        monkeypatch.setattr(psutil, name, lambda: SimpleNamespace(total=384 * 64))
    head = tensor_of(np.zeros((384, 36), np.uint8), "NVFP4", (384, 64))
    with pytest.raises(JitneyError, match=r"NVFP4 weights have no packed form.*Q4_K_M"):
        load(rewritten(tmp_path, "llama", tensors={"output.weight": head}))


def test_a_file_that_names_no_pre_tokenizer_is_noticed_unless_a_tokenizer_is_given(tmp_path):
    path = rewritten(tmp_path, "llama", {"tokenizer.ggml.pre": ABSENT})
    (notice,) = load(path).notices
    assert "names no pre-tokenizer" in notice and "--tokenizer" in notice
    assert not load(path, tokenizer=TINY / "llama" / "hf").notices
    with pytest.warns(UserWarning, match="names no pre-tokenizer"):
        load_tokenizer(path)


def test_a_window_that_spans_the_context_is_no_window(tmp_path):
    path = rewritten(tmp_path, "phi3", {"phi3.attention.sliding_window": 262144})
    assert read_config(path) == read_config(TINY / "phi3" / "hf")
    convertible(open_checkpoint(path))


def test_a_wrappers_settings_do_not_replace_its_text_models(tmp_path):
    wrapped = Variant("gemma3", outer={"model_type": "gemma3", "sliding_window": 3, "hidden_size": None})
    assert read_config(wrapped.write(tmp_path)) == read_config(TINY / "gemma3" / "hf")


def test_a_key_that_older_converters_wrote_for_every_architecture_changes_nothing(tmp_path):
    model = load(rewritten(tmp_path, "qwen2", {"qwen2.use_parallel_residual": True}))
    assert (model.config, model.notices) == (load(TINY / "qwen2" / "model.gguf").config, ())


def test_ollamas_gemma_3_has_the_settings_of_the_published_model(tmp_path):
    keys = {
        "rope.global.freq_base": 5e5,
        "rope.local.freq_base": 2e4,
        "rope.freq_base": ABSENT,
        "rope.freq_base_swa": ABSENT,
    }
    model = load(rewritten(tmp_path, "gemma3", {f"gemma3.{key}": value for key, value in keys.items()}))
    assert [rope.base for rope in model.config.ropes] == [2e4, 5e5] and not model.notices
    assert model.metadata["gemma3.rope.freq_base"] == 5e5  # which is what `convert` writes
    with pytest.raises(JitneyError, match=r"rope.global.freq_base is 7.0, but rope.freq_base is"):
        load(rewritten(tmp_path, "gemma3", {"gemma3.rope.global.freq_base": 7.0}))

    # The sizes that take images name no rope at all, and hold their image encoder.
    absent = dict.fromkeys((key for key in model.metadata if "rope" in key or "epsilon" in key), ABSENT)
    model = load(rewritten(tmp_path, "gemma3", absent | {"gemma3.vision.block_count": 27}, {"v.patch.weight": ones(4)}))
    assert [(rope.base, rope.factor) for rope in model.config.ropes] == [(1e4, 1), (1e6, 8)]
    assert "rope.scaling.factor 8.0" in model.notices[0]


def test_older_gguf_files_of_mixtures_load_as_the_newer_do(tmp_path):
    tensors = {}
    for name, tensor in open_gguf(tiny_folder("mixtral") / "model.gguf").tensors.items():
        if name.endswith("_exps.weight"):
            each = {name.replace("_exps", f".{n}"): tensor_of(rows, "F32") for n, rows in enumerate(tensor.dense())}
            tensors |= {name: ABSENT, **each}
    old = open_checkpoint(rewritten(tmp_path, "mixtral", tensors=tensors))
    assert_same_tensors(old, open_checkpoint(tiny_folder("mixtral") / "model.gguf"))

    gates = {f"blk.{n}.ffn_gate_inp_shexp.weight": ones(64) for n in range(4)}
    assert read_config(rewritten(tmp_path, "qwen35moe", tensors=gates)) == read_config(tiny_folder("qwen35moe") / "hf")


def test_rope_settings_that_transformers_passes_over_are_noticed(tmp_path):
    variant = Variant("qwen2", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "attn_factor": 0.9}})
    assert load(variant.write(tmp_path)).notices == (
        "as in transformers, these rope settings are not applied: 'attn_factor'",
    )


def test_next_token_prediction_blocks_are_skipped(tmp_path):
    metadata = {"qwen35.block_count": 5, "qwen35.nextn_predict_layers": 1}
    metadata["qwen35.attention.recurrent_layers"] = np.arange(5) < 3
    extra = {"blk.4.nextn.eh_proj.weight": ones(64, 128), "blk.4.attn_norm.weight": ones(64)}
    model, plain = load(rewritten(tmp_path, "qwen35", metadata, extra)), load(TINY / "qwen35" / "model.gguf")
    assert (model.config, model.notices) == (plain.config, ())
    jax.tree.map(np.testing.assert_array_equal, model.weights, plain.weights)
    with pytest.raises(JitneyError, match=r"recurrent_layers.*must have full attention"):
        load(rewritten(tmp_path, "qwen35", {"qwen35.attention.recurrent_layers": np.ones(4, bool)}))


def test_mlp_bias_may_show_in_shared_experts_alone(tmp_path):
    def one_biased_mixture(tensors):
        kept = {
            key.replace("layers.1.", "layers.0."): x
            for key, x in tensors.items()
            if not re.search(r"layers\.[^1]", key)
        }
        return kept | {"model.layers.0.mlp.shared_experts.down_proj.bias": np.arange(64)}

    settings = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "mlp_bias": True}
    model = load(Variant("deepseek2", settings, one_biased_mixture).write(tmp_path))
    np.testing.assert_array_equal(model.weights["blocks"]["ffn_down_shexp"]["bias"], [np.arange(64)])


def test_only_longrope_makes_the_network_depend_on_the_context(tmp_path):
    model, plain = load(VARIANTS["longrope-long"].write(tmp_path)), load(TINY / "phi3" / "hf")
    assert (model.default_context, plain.default_context) == (48, 256)
    assert model.network() == model.network(48) != model.network(49)
    assert hash(plain.network()) == hash(plain.network(1000))


@pytest.mark.parametrize(
    ("name", "lost"),
    [
        ("mistral", "sliding_window"),
        ("phi3-window", "sliding_window"),
        ("yarn-tuned", "yarn_beta_fast"),
        ("qwen2-late-window", "activation"),
        ("experts-fused", "normalize_experts"),
        ("gemma3-capped", "attention_scale"),
        ("qwen35-narrow-keys", "ssm_value_size"),
        ("qwen35-irregular", "recurrent_layers"),
    ],
)
def test_what_llama_cpp_would_run_differently_is_not_convertible(name, lost, tmp_path):
    with pytest.raises(JitneyError, match=lost):
        convertible(open_checkpoint(VARIANTS[name].write(tmp_path)))


def without(name):
    return lambda tensors: {key: array for key, array in tensors.items() if key != name}


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        (Variant("llama", {"model_type": "mamba"}), "'mamba', which is not supported. Supported: llama"),
        (Variant("llama", {"quantization_config": {"quant_method": "bitsandbytes"}}), "quantization_config"),
        (Variant("llama", {"hidden_act": "relu2"}), "hidden_act is 'relu2'"),
        (Variant("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}), "rope_type is 'dynamic'"),
        (Variant("llama", {"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        (Variant("llama", {"num_key_value_heads": 3}), "does not divide"),
        (Variant("llama", {"num_hidden_layers": 1}), r"has the tensor 'blk\.1\."),
        (Variant("llama", {"intermediate_size": 95}), r"ffn_down.weight has shape \(64, 96\).*\(64, 95\)"),
        (Variant("llama", tensors=without("lm_head.weight")), "no lm_head.weight"),
        (Variant("llama", tensors=lambda found: found | {"score.weight": np.ones((2, 64))}), "'score.weight'"),
        (Variant("qwen2", tensors=without("model.layers.1.self_attn.k_proj.bias")), "lacks the tensor blk.1.attn_k.b"),
        (Variant("llama", {"attention_bias": True}), "attention_bias is True, but the checkpoint has no such biases"),
        (Variant("llama", {"per_layer_config": {"1": {"head_dim": 8}}}), "per_layer_config"),
        (Variant("olmo3", {"rope_parameters": {"rope_type": "yarn", "factor": 8}}), "one entry for full_attention"),
        (Variant("lfm2", {"conv_bias": True}), "conv_bias"),
        (Variant("gemma4", {"use_bidirectional_attention": "all"}), "use_bidirectional_attention is 'all'"),
        (Variant("gemma4", {"per_layer_config": {"3": {"head_dim": 64}}}), "per_layer_config"),
        (Variant("gemma4", {"num_kv_shared_layers": 3}), "no keys and values to read"),
        (Variant("deepseek2", {"scoring_func": "softmax"}), "scoring_func"),
        (Variant("deepseek2", {"n_group": 3}), "does not suit 2 of 8 experts"),
        (Variant("gpt2", {"scale_attn_by_inverse_layer_idx": True}), "scale_attn_by_inverse_layer_idx"),
        (Variant("qwen3moe", {"mlp_only_layers": [0]}), "mlp_only_layers"),
        (Variant("qwen3moe", {"num_experts_per_tok": 5}), "expert_used_count is 5"),
        (Variant("gemma3", {"use_bidirectional_attention": True}), "use_bidirectional_attention"),
        (Variant("phi3", {"rope_scaling": {"type": "longrope", "short_factor": [1]}}), "list of 8 positive"),
        (Variant("qwen35", {"layer_types": ["linear_attention"] * 4}), "must have full attention"),
        (Variant("qwen35", {"output_gate_type": "sigmoid"}), "output_gate_type is 'sigmoid'"),
    ],
)
def test_folders_are_refused_by_name(variant, message, tmp_path):
    with pytest.raises(JitneyError, match=message):
        load(variant.write(tmp_path))


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "'mamba', which is not supported"),
        ({"general.type": "adapter"}, {}, "general.type is 'adapter'"),
        ({"llama.expert_count": 8}, {}, "lacks llama.expert_used_count"),
        ({"llama.rope.local.freq_base": 500.0}, {}, "llama.rope.local.freq_base is 500.0, which could change"),
        ({"llama.attention.scale": 0.5}, {}, "llama.attention.scale is 0.5"),
        ({"llama.attention.causal": False}, {}, "attention.causal"),
        ({"llama.rope.scaling.type": "ntk"}, {}, "'ntk'"),
        ({"llama.rope.dimension_count": 32}, {}, "from 2 to 16"),
        ({"llama.block_count": 2**31}, {}, "from 1 to 4096"),
        ({"llama.embedding_length": ABSENT}, {}, "lacks llama.embedding_length"),
        ({}, {"rope_freqs.weight": ones(9)}, r"rope_freqs.weight of shape \(8,\)"),
        ({}, {"rope_freqs.weight": tensor_of(np.zeros(8, np.float32), "F32")}, "positive"),
        ({}, {"blk.0.attn_sinks.weight": ones(4)}, "blk.0.attn_sinks.weight"),
        ({}, {"blk.1.ffn_up.weight": ABSENT}, "lacks the tensor blk.1.ffn_up.weight"),
    ],
)
def test_gguf_files_are_refused_by_name(metadata, tensors, message, tmp_path):
    with pytest.raises(JitneyError, match=message):
        load(rewritten(tmp_path, "llama", metadata, tensors))


def test_other_dtypes_are_refused():
    with pytest.raises(JitneyError, match="'int8'"):
        load(TINY / "llama" / "hf", dtype="int8")


SWEPT = [
    *("yarn-tuned", "longrope-long", "gpt2-first-release", "experts-fused", "gemma3-capped", "qwen35-narrow-keys"),
    *(
        "smollm3-windows",
        "neox-in-sequence",
        "gpt-oss-tight",
        "gemma4-version-5.5",
        "deepseek-yarn",
        "lfm2-first-release",
    ),
]


@pytest.mark.parametrize("name", ["llama3-version-4", *(pytest.param(n, marks=pytest.mark.exhaustive) for n in SWEPT)])
def test_any_value_of_any_setting_opens_or_is_refused(name, tmp_path):
    path = VARIANTS[name].write(tmp_path) / "config.json"
    config, refused = json.loads(path.read_text()), 0
    tables = [config, *(value for value in config.values() if isinstance(value, dict))]
    for table, key in [(each, key) for each in tables for key in each]:
        original = table[key]
        for value in (None, 0, 1, 10**400, 2**30, float("nan"), "x", [[]], {"a": 1}):
            table[key] = value
            path.write_text(json.dumps(config))
            try:
                open_checkpoint(tmp_path)
            except JitneyError:
                refused += 1
        table[key] = original
    assert refused > 50
