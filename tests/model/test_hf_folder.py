import json
import os

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from jitney.model.errors import JitneyError
from jitney.model.files.hf_folder import INDEX, WEIGHTS, open_folder

CONFIG = {"model_type": "llama", "note": "é"}
ARRAYS = {
    "a": np.arange(6, dtype=np.float32).reshape(2, 3),
    "b": np.arange(5, dtype=np.float16) / 4,
    "c": np.arange(12).astype(ml_dtypes.bfloat16).reshape(2, 1, 6),
    "scalar": np.array(-3, np.float32),
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    save_file(ARRAYS, tmp_path / WEIGHTS, {"format": "pt"})
    return tmp_path


@pytest.fixture
def sharded(folder):
    (folder / WEIGHTS).unlink()
    for name, array in ARRAYS.items():
        save_file({name: array}, folder / f"{name}.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": {name: f"{name}.safetensors" for name in ARRAYS}}))
    return folder


@pytest.mark.parametrize(("kind", "files"), [("folder", 2), ("sharded", 5)])
def test_configuration_and_tensors_are_read_back(kind, files, request):
    checkpoint = open_folder(request.getfixturevalue(kind))
    assert (checkpoint.metadata, checkpoint.tensors.keys(), len(checkpoint.files)) == (CONFIG, ARRAYS.keys(), files)
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(checkpoint.tensors[name].read(), array, strict=True)
        np.testing.assert_array_equal(checkpoint.tensors[name].dense(), array.astype(np.float32), strict=True)


def test_a_configuration_saved_with_a_byte_order_mark_is_the_same(folder):
    (folder / "config.json").write_text(json.dumps(CONFIG, ensure_ascii=False), "utf-8-sig")
    assert open_folder(folder).metadata == CONFIG


def test_weights_cut_anywhere_are_incomplete(folder):
    for size in range((folder / WEIGHTS).stat().st_size - 1, -1, -1):
        os.truncate(folder / WEIGHTS, size)
        with pytest.raises(JitneyError, match="is incomplete"):
            open_folder(folder)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (WEIGHTS, "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (WEIGHTS, "<html><body>", "HTML page"),
        (WEIGHTS, "some other file", "not a safetensors file"),
        ("config.json", '{"model_type": "lla', "config.json is incomplete or not JSON"),
        ("config.json", "[" * 100_000, "not JSON"),
        ("config.json", "[]", "JSON object"),
    ],
    ids=range(6),
)
def test_a_file_that_is_something_else_is_named(folder, name, content, message):
    (folder / name).write_text(content)
    with pytest.raises(JitneyError, match=message):
        open_folder(folder)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"dtype": "F8_E5M2"}, "'w' .* dtype 'F8_E5M2'. The supported dtypes are F32, F16, BF16"),
        ({"shape": [2**40]}, "'w' has 8 bytes"),
        ({"shape": [-1, -2]}, "'w' has no valid"),
        ({"shape": "2"}, "'w' has no valid"),
        ({"data_offsets": [-8, 0]}, "'w' has no valid"),
        ({"data_offsets": [4, 12]}, "'w' overlaps"),
    ],
)
def test_a_bad_entry_is_named(folder, entry, message):
    good = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    header = json.dumps({"v": good, "w": good | {"data_offsets": [8, 16]} | entry}).encode()
    (folder / WEIGHTS).write_bytes(len(header).to_bytes(8, "little") + header + bytes(16))
    with pytest.raises(JitneyError, match=message):
        open_folder(folder)


def test_a_saved_causal_mask_is_not_a_weight(folder):
    masks = {"h.0.attn.bias": np.tri(4, dtype=bool), "gpt_neox.layers.0.attention.bias": np.tri(4, dtype=np.uint8)}
    save_file(ARRAYS | masks, folder / WEIGHTS)
    assert open_folder(folder).tensors.keys() == ARRAYS.keys()


def test_a_missing_shard_is_named(sharded):
    (sharded / "b.safetensors").unlink()
    with pytest.raises(JitneyError, match=r"missing: .*b\.safetensors"):
        open_folder(sharded)


def test_an_index_cannot_lead_out_of_its_folder(folder):
    inner = folder / "inner"
    inner.mkdir()
    (inner / "config.json").write_text("{}")
    for place in (f"../{WEIGHTS}", str(folder / WEIGHTS), "..", 3):
        (inner / INDEX).write_text(json.dumps({"weight_map": {"a": place}}))
        with pytest.raises(JitneyError, match="not a file in its own folder"):
            open_folder(inner)


@pytest.mark.parametrize(
    ("name", "message"),
    [("pytorch_model.bin", r"pickles \(pytorch_model.bin\)"), ("m.gguf", "GGUF files: m.gguf"), ("x", "has neither")],
)
def test_a_folder_without_safetensors_says_what_it_has(folder, name, message):
    (folder / WEIGHTS).rename(folder / name)
    with pytest.raises(JitneyError, match=message):
        open_folder(folder)


def test_the_names_of_torchs_wrappers_are_dropped(folder):
    names = ["_orig_mod.a", "0._orig_mod.b", "module.c", "_orig_mod.module.d", "module._orig_mod.e", "0.module.f"]
    names.append("_fsdp_wrapped_module.0._checkpoint_wrapped_module.g")
    save_file(dict.fromkeys(names, ARRAYS["a"]), folder / WEIGHTS)
    assert open_folder(folder).tensors.keys() == {"a", "0.b", "c", "d", "e", "0.module.f", "0.g"}
    save_file({"_orig_mod.a": ARRAYS["a"], "a": ARRAYS["a"]}, folder / WEIGHTS)
    with pytest.raises(JitneyError, match="'a' twice"):
        open_folder(folder)


def test_other_weights_that_the_configuration_names_are_not_passed_over(folder):
    (folder / "config.json").write_text(json.dumps({"transformers_weights": WEIGHTS}))
    assert open_folder(folder).tensors
    (folder / "config.json").write_text(json.dumps({"transformers_weights": "tuned.safetensors"}))
    with pytest.raises(JitneyError, match="transformers_weights"):
        open_folder(folder)


def test_an_adapter_in_the_folder_is_never_passed_over(folder):
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "owner/base"}))
    (folder / "training_args.bin").touch()
    with pytest.raises(JitneyError, match="a model and also an adapter"):
        open_folder(folder)
    (folder / WEIGHTS).unlink()
    with pytest.raises(JitneyError, match=r"an adapter, not a model.*owner/base.*--adapter"):
        open_folder(folder)
