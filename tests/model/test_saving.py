"""Saved models load as themselves. `experiments/match_peft.py` loads them in transformers."""

import json
import shutil

import jax
import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file

import jitney
from jitney import JitneyError
from jitney.model.files.gguf_file import open_gguf
from jitney.model.files.gguf_writer import write_gguf
from jitney.model.files.hf_folder import open_folder
from jitney.model.text.to_folder import write_tokenizer
from support.adapters import peft_folder, peft_tensors
from support.data import TINY, every_model, shared_file, tiny_folder
from support.sessions import tiny
from support.text import SAMPLE
from support.variants import VARIANTS

CHAT = [{"role": "user", "content": SAMPLE}]
QUICK_VARIANTS = ("yarn-tuned", "experts-fused", "gemma3-images-version-4")


def assert_saved_with_other_weights(model, path):
    halved = jax.tree.map(lambda leaf: leaf / 2, model.weights)
    model.save(path, weights=halved)
    again = jitney.load(path, dtype="float32")
    # transformers keeps some scales less one, and some rates as their logarithms.
    jax.tree.map(lambda *both: np.testing.assert_allclose(*both, rtol=3e-7, atol=1e-7), again.weights, halved)
    assert again.tokenizer.encode_chat(CHAT) == model.tokenizer.encode_chat(CHAT)
    assert again.tokenizer.stop_ids == model.tokenizer.stop_ids
    return again


@pytest.mark.parametrize("source", ["hf", "model.gguf"])
@pytest.mark.parametrize("name", every_model("llama", "gpt2", "qwen35", "qwen3moe"))
def test_a_saved_folder_has_the_tensors_that_transformers_wrote(name, source, tmp_path):
    jitney.load(tiny_folder(name) / source).save(tmp_path)
    found, expected = (open_folder(path) for path in (tmp_path, tiny_folder(name) / "hf"))
    assert found.metadata["architectures"] == expected.metadata["architectures"]
    assert found.tensors.keys() == expected.tensors.keys()
    for key, tensor in expected.tensors.items():
        np.testing.assert_allclose(found.tensors[key].dense(), tensor.dense(), rtol=1e-6, atol=1e-7, err_msg=key)


@pytest.mark.parametrize("name", every_model("llama", "phi3"))
def test_new_weights_survive_every_way_between_the_two_forms(name, tmp_path):
    model = first = jitney.load(tiny_folder(name) / "hf", dtype="float32")
    for path in ("folder", "from-folder.gguf", "from-gguf.gguf"):
        model = assert_saved_with_other_weights(model, tmp_path / path)
        assert model.config == first.config
    assert_saved_with_other_weights(model, tmp_path / "from-gguf")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK_VARIANTS else pytest.mark.exhaustive) for name in VARIANTS]
)
def test_unusual_settings_survive_a_gguf_file_and_a_folder(name, tmp_path):
    model = first = jitney.load(VARIANTS[name].write(tmp_path / "hf"), dtype="float32")
    for path in ("folder", "model.gguf"):
        model = assert_saved_with_other_weights(model, tmp_path / path)
        assert model.config == first.config
    assert_saved_with_other_weights(model, tmp_path / "from-gguf")  # which checks the settings itself


def test_llama_3s_rope_is_written_as_it_was_published(tmp_path):
    jitney.load(VARIANTS["llama3-version-4"].write(tmp_path / "hf")).save(tmp_path / "model.gguf")
    jitney.load(tmp_path / "model.gguf").save(tmp_path / "out")
    found, expected = (json.loads((tmp_path / name / "config.json").read_text()) for name in ("out", "hf"))
    for key in ("rope_scaling", "rope_theta", "rms_norm_eps"):
        assert found[key] == expected[key]


def test_a_setting_that_transformers_lacks_is_refused(tmp_path):
    file = open_gguf(tiny().path)
    write_gguf(tmp_path / "a.gguf", file.metadata | {"llama.final_logit_softcapping": 3.0}, list(file.tensors.values()))
    with pytest.raises(JitneyError, match=r"logit_cap is 3\.0"):
        jitney.load(tmp_path / "a.gguf").save(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_adapter_is_merged_in_transformers_order(tmp_path):
    jitney.load(tiny().path, adapter=peft_folder(tmp_path / "adapter")).save(tmp_path / "out")
    module, factors = "model.layers.1.self_attn.q_proj", peft_tensors("llama")
    a, b = (factors[f"base_model.model.{module}.lora_{letter}.weight"] for letter in "AB")
    found, base = (load_file(path / "model.safetensors") for path in (tmp_path / "out", TINY / "llama" / "hf"))
    np.testing.assert_allclose(found[f"{module}.weight"], base[f"{module}.weight"] + 3 / 3 * b @ a, atol=1e-7)


def test_nothing_is_overwritten_that_would_be_lost_or_misread(tmp_path):
    own = shutil.copytree(TINY / "llama" / "hf", tmp_path / "own", copy_function=shutil.copyfile)
    model = jitney.load(own)
    with pytest.raises(JitneyError, match="where the model was loaded from"):
        model.save(own)
    with pytest.raises(JitneyError, match="holds adapter_config"):
        model.save(peft_folder(tmp_path / "adapter"))
    assert len(list((tmp_path / "adapter").iterdir())) == 2
    with pytest.raises(JitneyError, match="token_embd/kernel must be an array"):
        model.save(tmp_path / "out", weights=model.weights | {"token_embd": {"kernel": np.ones(3)}})
    with pytest.raises(JitneyError, match="cannot write"):
        model.save(own / "config.json" / "below")


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["llama-spm", "starcoder"])
def test_a_gguf_tokenizer_that_is_saved_gives_llama_cpps_ids(name, tmp_path):
    file = shared_file(f"vocab/ggml-vocab-{name}.gguf")
    write_tokenizer(open_gguf(file).metadata, tmp_path)
    pipeline, ours = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")), jitney.load_tokenizer(tmp_path)
    texts = file.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    for text, line in zip(texts, file.with_suffix(".gguf.out").read_text().splitlines(), strict=True):
        ids = list(map(int, line.split()))
        assert pipeline.encode(text, add_special_tokens=False).ids == ids
        assert pipeline.decode(ids) == text
        assert pipeline.encode(text).ids == ours.encode(text) == [1] * (name == "llama-spm") + ids


@pytest.mark.exhaustive
def test_olmo_3s_sliding_layers_name_their_own_rope(tmp_path):
    """Without that, transformers 5 gives them its default base."""
    tiny("olmo3").save(tmp_path)
    found, expected = (open_folder(path).metadata for path in (tmp_path, tiny_folder("olmo3") / "hf"))
    assert found["rope_parameters"]["sliding_attention"] == expected["rope_parameters"]["sliding_attention"]
