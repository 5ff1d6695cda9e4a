"""Reading, applying and saving adapters, against what transformers with PEFT gave."""

import json
import os
import pickle

import gguf
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jitney
from jitney import JitneyError
from jitney.convert import convert
from jitney.model.adapters.adapter import factors_for
from support.adapters import TOKENS, factor, peft_folder, peft_tensors, randomized, reference
from support.data import TINY, every_model, tiny_folder
from support.programs import quick_jit
from support.sessions import tiny

LLAMA = TINY / "llama" / "model.gguf"
Q = "base_model.model.model.layers.1.self_attn.q_proj"
# Each takes seconds to compile, so by default these few stand for their kinds of layer.
_CHOSEN = os.environ.get("JITNEY_TEST_GRADIENTS", "qwen35moe gemma4 deepseek2").split()
DIFFERENTIATED = ["llama", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in _CHOSEN)]


def changes(adapter):
    """What is added to each matrix."""
    factors = factors_for(adapter.base.config, adapter)
    return jax.tree.map(
        lambda pair: pair["lora_b"]["kernel"] @ pair["lora_a"]["kernel"], factors, is_leaf=lambda node: "lora_a" in node
    )


def assert_same_changes(found, expected):
    """A module that only one of them has must be unchanged."""
    found, expected = (dict(jax.tree.leaves_with_path(changes(adapter))) for adapter in (found, expected))
    for path in found.keys() | expected.keys():
        np.testing.assert_allclose(found.get(path, 0), expected.get(path, 0), atol=1e-7, err_msg=str(path))


@pytest.mark.parametrize("name", DIFFERENTIATED)
def test_values_and_gradients_are_pefts(name, tmp_path):
    """With padding, which must leave both alone. `experiments/match_peft.py` compares every model's values."""
    model = jitney.load(tiny_folder(name) / "model.gguf", adapter=peft_folder(tmp_path, name))
    mask = np.arange(len(TOKENS) + 2)[None] < len(TOKENS) - 1

    def total(adapter, weights):
        logprobs = model.logprobs([[*TOKENS, 0, 0, 0]], adapter=adapter, weights=weights, mask=mask)
        return logprobs.sum(), logprobs[0]

    gradient, logprobs = quick_jit(jax.grad(total, has_aux=True))(model.adapter, model.weights)
    np.testing.assert_allclose(logprobs, [*reference(name)["logprobs"], 0, 0, 0], atol=1e-4)
    # A part of the lora_B of DeepSeek's kv_b_proj becomes a lora_a.
    own = [
        np.ravel(leaf)
        for path, leaf in jax.tree.leaves_with_path(gradient)
        if path[-1].key == ("lora_a" if path[-2].key == "attn_k_b" else "lora_b")
    ]
    assert np.linalg.norm(np.concatenate(own)) == pytest.approx(reference(name)["lora_b_gradient_norm"], rel=1e-3)


@pytest.mark.parametrize("name", every_model("llama", "phi3", "qwen35", "gpt2"))
def test_a_saved_adapter_has_the_tensors_that_were_read(name, tmp_path):
    model = jitney.load(tiny_folder(name) / "hf", adapter=peft_folder(tmp_path / "in", name))
    model.adapter.save(tmp_path / "out")
    saved, expected = load_file(tmp_path / "out" / "adapter_model.safetensors"), peft_tensors(name)
    assert saved.keys() == expected.keys()
    for key in saved:
        np.testing.assert_array_equal(saved[key], expected[key])
    model.adapter.save(tmp_path / "out.gguf")
    for path in ("out", "out.gguf"):
        assert_same_changes(
            jitney.load(tiny_folder(name) / "model.gguf", adapter=tmp_path / path).adapter, model.adapter
        )


@pytest.mark.parametrize(("name", "targets"), [("phi3", ["attn_q", "attn_v", "ffn_up"]), ("qwen35", None)])
def test_parts_of_a_fused_matrix_that_were_trained_apart_are_saved_as_one(name, targets, tmp_path):
    adapter = randomized(jitney.lora(tiny(name), rank=2, alpha=3, targets=targets))
    adapter.save(tmp_path)
    assert_same_changes(jitney.load(tiny(name).path, adapter=tmp_path).adapter, adapter)


def test_a_new_adapter_has_only_its_factors_as_leaves_and_is_seeded():
    adapter, again, other = (jitney.lora(tiny(), 4, 8, ["attn_v"], seed) for seed in (0, 0, 1))
    a, b = jax.tree.leaves(pickle.loads(pickle.dumps(adapter)))
    assert (a.shape, b.shape, b.any()) == ((2, 4, 64), (2, 32, 4), False)
    assert 0.1 < abs(a).max() <= 64**-0.5
    assert [np.array_equal(a, jax.tree.leaves(each)[0]) for each in (again, other)] == [True, False]


def write_lora_gguf(path, tensors, architecture="llama", alpha=6.0):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", alpha)
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return path


def test_a_lora_gguf_is_scaled_by_alpha_over_its_rank_and_not_permuted(tmp_path):
    a, b = factor("a", (4, 64)).astype(np.float16), factor("b", (64, 4))
    tensors = {"blk.1.attn_q.weight.lora_a": a, "blk.1.attn_q.weight.lora_b": b}
    found = changes(jitney.load(LLAMA, adapter=write_lora_gguf(tmp_path / "a.gguf", tensors)).adapter)
    np.testing.assert_allclose(found["blocks"]["attn_q"], [np.zeros((64, 64)), 1.5 * b @ a], atol=1e-7)

    with pytest.raises(JitneyError, match="'qwen2', but the model's is 'llama'"):
        jitney.load(LLAMA, adapter=write_lora_gguf(tmp_path / "b.gguf", tensors, "qwen2"))
    with pytest.raises(JitneyError, match="token_embd, which is not a linear layer"):
        pair = {"token_embd.weight.lora_a": a, "token_embd.weight.lora_b": factor("b", (384, 4))}
        jitney.load(LLAMA, adapter=write_lora_gguf(tmp_path / "c.gguf", pair))
    with pytest.raises(JitneyError, match="--adapter"):
        jitney.load(tmp_path / "a.gguf")
    with pytest.raises(JitneyError, match="not an adapter"):
        jitney.load(LLAMA, adapter=LLAMA)


@pytest.mark.parametrize(
    "setting",
    [
        {"peft_type": "IA3"},
        {"task_type": "SEQ_CLS"},
        {"use_dora": True},
        {"bias": "all"},
        {"lora_bias": True},
        {"modules_to_save": ["lm_head"]},
        {"init_lora_weights": "pissa"},
        {"alora_invocation_tokens": [5]},
        {"target_parameters": ["mlp.experts.down_proj"]},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"a_later_variant": {"on": 1}},
        {"rank_pattern": {"(.*)*x": 2}},
        {"alpha_pattern": {"[": 2}},
        {"lora_alpha": "16"},
    ],
    ids=str,
)
def test_a_setting_that_is_not_applied_is_refused_by_name(setting, tmp_path):
    with pytest.raises(JitneyError, match=next(iter(setting))):
        jitney.load(LLAMA, adapter=peft_folder(tmp_path, **setting))


def pair(module, outputs=64, rank=3, inputs=64):
    return {
        f"{module}.lora_A.weight": factor("a", (rank, inputs)),
        f"{module}.lora_B.weight": factor("b", (outputs, rank)),
    }


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({}, "changes nothing"),
        (pair(Q, outputs=32), r"another model.*\(32, 64\)"),
        (pair(Q, rank=2), "the rank 3, but it has 2"),
        (pair(Q.replace(".1.", ".7."), rank=2), "blk.7.attn_q, of 2 layers"),
        (pair(Q.replace("self_attn.q_proj", "mlp.experts.0.up_proj")), "experts.0.up_proj, which is not a linear"),
        (pair(Q) | pair(Q.replace("model.layers", "layers")), "twice"),
        ({f"{Q}.lora_A.weight": factor("a", (3, 64))}, "two factors"),
        (pair(Q) | {f"{Q}.lora_A.weight": np.full((3, 64), np.nan, np.float32)}, "not finite"),
        (pair(Q) | {"base_model.model.model.embed_tokens.lora_embedding_A": factor("a", (2, 384))}, "lora_embedding_A"),
        (pair(Q) | {"base_model.model.lm_head.base_layer.weight": factor("w", (384, 64))}, "replaces lm_head.weight"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(tensors, message, tmp_path):
    with pytest.raises(JitneyError, match=message):
        jitney.load(LLAMA, adapter=peft_folder(tmp_path, tensors=tensors))


def test_pefts_copy_of_the_head_is_accepted_and_an_image_encoders_factors_are_noticed(tmp_path):
    copy = {"base_model.model.lm_head.base_layer.weight": tiny(dtype="float32").weights["output"]["kernel"]}
    tensors = pair(Q) | copy | pair("base_model.model.model.vision_tower.fc", rank=2)
    assert "vision_tower.fc" in jitney.load(LLAMA, adapter=peft_folder(tmp_path, tensors=tensors)).notices[0]
    quantized = convert(LLAMA, tmp_path / "q4.gguf", "q4_0").path
    assert "taken for a copy" in jitney.load(quantized, adapter=peft_folder(tmp_path, tensors=tensors)).notices[0]


def test_an_adapter_beside_the_weights_applies_when_it_is_named(tmp_path):
    folder = peft_folder(tmp_path)
    for file in (TINY / "llama" / "hf").iterdir():
        (folder / file.name).symlink_to(file)
    with pytest.raises(JitneyError, match="--adapter"):
        jitney.load(folder)
    assert jitney.load(folder, adapter=folder).adapter
    with pytest.raises(JitneyError, match=r"holds config\.json"):
        jitney.lora(tiny()).save(folder)
    assert json.loads((folder / "adapter_config.json").read_text())["r"] == 2


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"rank": 0}, "rank"),
        ({"alpha": -1}, "alpha"),
        ({"targets": ["q_proj"]}, "attn_q"),
        ({"targets": []}, "targets"),
    ],
)
def test_lora_refuses_what_it_cannot_make(keywords, message):
    with pytest.raises(JitneyError, match=message):
        jitney.lora(tiny(), **keywords)
