import json

import numpy as np
import pytest

from jitney.model.errors import JitneyError
from jitney.model.files.gguf_file import open_gguf
from jitney.model.text.export import gguf_vocabulary
from jitney.model.text.loading import load_tokenizer
from jitney.model.text.pretokenizers import GPT2
from support import text
from support.data import TINY
from support.text import BPE_FOLDER, SPM_FOLDER, copy_tokenizer

REFERENCES = text.references()
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
DIGITS = {"type": "Digits", "individual_digits": True}


def test_metadata_equals_that_of_llama_cpps_converter():
    theirs = open_gguf(TINY / "llama" / "model.gguf").metadata
    ours = gguf_vocabulary(BPE_FOLDER, 384)
    assert ours.pop("tokenizer.ggml.add_bos_token") is False
    np.testing.assert_equal(ours, {key: value for key, value in theirs.items() if key.startswith("tokenizer.")})


@pytest.mark.parametrize(("kind", "folder"), [("bpe", BPE_FOLDER), ("spm", SPM_FOLDER)])
def test_an_exported_file_tokenizes_alike_here_in_llama_cpp_and_in_transformers(tmp_path, kind, folder):
    tokenizer = load_tokenizer(text.write_vocabulary(tmp_path / "model.gguf", gguf_vocabulary(folder, 416)))
    contents = text.TEXTS + text.MARKED_TEXTS * (kind == "spm")
    ids = [tokenizer.encode(content, parse_special=True) for content in contents]
    assert ids[: len(text.TEXTS)] == REFERENCES["transformers"][kind]["texts"]
    theirs = REFERENCES["llama.cpp"][f"exported {kind}"]
    # llama.cpp doubles a BOS that the text spells.
    assert ids == [tokens[tokens[:2] == [1, 1] :] for tokens in theirs]
    assert (tokenizer.size, tokenizer.decode([415], special=True)) == (416, "")


def test_a_tokenizer_model_is_exported_with_its_scores(tmp_path):
    tokenizer = text.from_metadata(gguf_vocabulary(copy_tokenizer(SPM_FOLDER, tmp_path, ["tokenizer.json"]), 400))
    assert [tokenizer.encode(content) for content in text.TEXTS] == REFERENCES["transformers"]["spm"]["texts"]


@pytest.mark.parametrize(("steps", "name"), [([BYTE_LEVEL], "gpt-2"), ([DIGITS, BYTE_LEVEL], "smollm")])
def test_the_pre_tokenizer_is_recognised(tmp_path, steps, name):
    copy_tokenizer(BPE_FOLDER, tmp_path, tokenizer={"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}})
    assert gguf_vocabulary(tmp_path, 384)["tokenizer.ggml.pre"] == name


def test_llama_3_is_recognised(tmp_path):
    spec = json.loads((BPE_FOLDER / "tokenizer.json").read_text().replace(r"|\\p{N}|", r"|\\p{N}{1,3}|"))
    spec["model"]["ignore_merges"] = True
    metadata = gguf_vocabulary(copy_tokenizer(BPE_FOLDER, tmp_path, tokenizer=spec), 384)
    assert metadata["tokenizer.ggml.pre"] == "llama-bpe"


def test_a_split_that_keeps_only_its_matches_is_recognised_if_it_matches_everything(tmp_path):
    spec = json.loads((BPE_FOLDER / "tokenizer.json").read_text().replace(r"|\\p{N}|", r"|\\p{N}{1,3}|"))
    split = spec["pre_tokenizer"]["pretokenizers"][0]
    split |= {"behavior": "Removed", "invert": True}
    metadata = gguf_vocabulary(copy_tokenizer(BPE_FOLDER, tmp_path, tokenizer=spec), 384)
    assert metadata["tokenizer.ggml.pre"] == "dbrx"
    assert text.from_metadata(metadata).encode(text.SAMPLE) == load_tokenizer(tmp_path).encode(text.SAMPLE)
    split["pattern"]["Regex"] = GPT2
    with pytest.raises(JitneyError, match="has the step"):
        gguf_vocabulary(copy_tokenizer(BPE_FOLDER, tmp_path, tokenizer=spec), 384)


def test_phi3s_markers_still_swallow_whitespace_once_exported(tmp_path):
    def entry(content, rstrip):
        return {"content": content, "special": True, "rstrip": rstrip}

    added = {2: entry("</s>", True), 400: entry("<|user|>", True), 402: entry("<|endoftext|>", False)}
    copy_tokenizer(SPM_FOLDER, tmp_path, tokenizer_config={"added_tokens_decoder": added})
    exported = text.from_metadata(gguf_vocabulary(tmp_path, 403))
    assert [exported.encode(text.PHI3_TEXT, parse_special=True)] == REFERENCES["llama.cpp"]["phi-3"]


def test_every_stop_token_is_kept(tmp_path):
    copy_tokenizer(BPE_FOLDER, tmp_path, generation_config={"eos_token_id": [2, 1, 7]})
    assert text.from_metadata(gguf_vocabulary(tmp_path, 384)).stop_ids == {0, 1, 2, 7}


@pytest.mark.parametrize(
    ("change", "rows", "message"),
    [
        ({"pre_tokenizer": BYTE_LEVEL | {"use_regex": False}}, 384, "none of those"),
        ({"pre_tokenizer": BYTE_LEVEL | {"add_prefix_space": True}}, 384, "has the step"),
        ({"normalizer": {"type": "Lowercase"}}, 384, "normalizes"),
        ({}, 300, "384 tokens.*only 300"),
    ],
)
def test_what_gguf_cannot_express_is_refused(tmp_path, change, rows, message):
    with pytest.raises(JitneyError, match=message):
        gguf_vocabulary(copy_tokenizer(BPE_FOLDER, tmp_path, tokenizer=change), rows)
