import random

import numpy as np
import pytest

from jitney.model.errors import JitneyError
from jitney.model.text.export import gguf_vocabulary
from jitney.model.text.loading import load_tokenizer
from jitney.model.text.pretokenizers import PRE_TOKENIZERS
from support import text
from support.data import shared_file

BETWEEN = "\n__ggml_vocab_test__\n"
USUAL = ("gpt-2", "llama-spm")
LLAMA_CPP = text.references()["llama.cpp"]


def changed(metadata, **keys):
    return metadata | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def with_tokens(*pieces, kind=1):
    metadata = text.pair_vocabulary("gpt-2")
    types = np.append(metadata["tokenizer.ggml.token_type"], [kind] * len(pieces))
    return changed(metadata, tokens=[*metadata["tokenizer.ggml.tokens"], *pieces], token_type=types)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name not in USUAL)) for name in text.VOCABULARIES]
)
def test_real_vocabularies_give_llama_cpps_ids(name):
    stem = f"vocab/ggml-vocab-{name}.gguf"
    tokenizer = load_tokenizer(shared_file(stem))
    cases = shared_file(f"{stem}.inp").read_bytes().decode().removesuffix(BETWEEN).split(BETWEEN)
    lines = shared_file(f"{stem}.out").read_text().splitlines()
    assert len(cases) > 40
    for case, line in zip(cases, lines, strict=True):
        ids = tokenizer.encode(case, bos=False)
        assert ids == [int(token) for token in line.split()]
        assert tokenizer.decode(ids) == case
    wiki = shared_file("wiki.test.raw").read_bytes().decode()
    assert text.digest(tokenizer.encode(wiki)) == LLAMA_CPP["wiki"][name]


def test_stories_vocabulary_round_trips():
    tokenizer = load_tokenizer(shared_file("stories260K-f32.gguf"))
    assert tokenizer.encode("Once upon a time") == [1, 403, 407, 261, 378]
    assert tokenizer.decode(tokenizer.encode(text.SAMPLE)) == text.SAMPLE


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_pre_tokenizers_cut_where_llama_cpp_does(pre):
    tokenizers = [text.from_metadata(text.pair_vocabulary(pre, order)) for order in (1, -1)]
    if pre in ("tekken", "pixtral", "gpt-4o", "llama4"):  # where llama.cpp approximates the models' own rules
        tokenizers = [tokenizer.format_1() for tokenizer in tokenizers]
    assert [text.digest(tokenizer.encode(text.SAMPLE)) for tokenizer in tokenizers] == LLAMA_CPP["pre"][pre]


@pytest.mark.parametrize("pre", ["tekken", "pixtral", "gpt-4o", "llama4"])
def test_combining_marks_stay_in_their_word(pre):
    tokenizer = text.from_metadata(text.pair_vocabulary(pre))
    pieces = text.pair_vocabulary(pre)["tokenizer.ggml.tokens"]
    assert pieces[tokenizer.encode("e\u0301", bos=False)[0]] == "e\xcc"


@pytest.mark.parametrize(
    "keys",
    [
        {"tokenizer.ggml.add_eos_token": True},
        {"tokenizer.ggml.add_space_prefix": True},
        {"tokenizer.ggml.suppress_tokens": np.arange(2)},
        {"general.sampling.temp": 0.6},
    ],
)
def test_a_setting_that_is_not_applied_is_named(keys):
    plain = text.pair_vocabulary("gpt-2") | {"tokenizer.ggml.add_eos_token": False}
    assert text.from_metadata(plain).notices == ()
    (notice,) = text.from_metadata(plain | keys).notices
    assert next(iter(keys)) in notice


def test_phi3_markers_swallow_the_whitespace_after_them():
    tokenizer = text.from_metadata(text.phi3_vocabulary())
    assert [tokenizer.encode(text.PHI3_TEXT, parse_special=True)] == LLAMA_CPP["phi-3"]


def test_user_defined_tokens_always_match_and_the_longest_goes_first():
    tokenizer = text.from_metadata(with_tokens("xé ", "é yz", kind=4))
    ids = tokenizer.encode("xé yzxé ")
    assert ids == [*tokenizer.encode("x"), tokenizer.size - 1, tokenizer.size - 2]
    assert tokenizer.decode(ids) == "xé yzxé "


@pytest.mark.parametrize(
    ("pieces", "stops"),
    [
        (["<|end|>", "</s>", "<|fim_pad|>", "<|user|>"], ["<|end|>", "</s>", "<|fim_pad|>"]),
        (["<|end|>", "<|call|>", "<|return|>"], ["<|call|>", "<|return|>"]),
        (["</s>", "<|tool_response>"], ["<|tool_response>"]),
    ],
)
def test_end_of_generation_tokens(pieces, stops):
    metadata = changed(with_tokens(*pieces, kind=4), eot_token_id=5, eom_token_id=6)
    tokenizer = text.from_metadata(metadata)
    spelled = [metadata["tokenizer.ggml.tokens"].index(piece) for piece in stops]
    assert tokenizer.stop_ids == {0, 5, 6, *spelled}
    assert tokenizer.decode(spelled) == ""


def test_harmonys_end_of_a_message_is_no_stop_token_even_as_eot():
    metadata = with_tokens("<|call|>", "<|return|>", "<|end|>", kind=3)
    end = len(metadata["tokenizer.ggml.tokens"]) - 1
    assert text.from_metadata(changed(metadata, eot_token_id=end)).stop_ids == {0, end - 2, end - 1}


def test_a_byte_without_a_token_is_reported():
    metadata = text.pair_vocabulary("gpt-2")
    tokens = ["gone" if piece == "\u0104" else piece for piece in metadata["tokenizer.ggml.tokens"]]
    tokenizer = text.from_metadata(changed(metadata, tokens=tokens))
    with pytest.warns(UserWarning, match="byte 0x04"):
        assert tokenizer.decode(tokenizer.encode("a\x04b")) == "ab"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pre": "novel"}, "'novel' is not known.*tokenizer.json beside.*--tokenizer"),
        ({"model": "bert"}, "'bert' is not supported"),
        ({"tokens": np.arange(3)}, "tokens is missing, or is not a list of strings"),
        ({"token_type": np.ones(3, np.int32)}, "token_type must hold one number for each"),
        ({"eos_token_id": 9999}, "eos_token_id is 9999"),
        ({"add_bos_token": "yes"}, "add_bos_token must be of type bool"),
        ({"merges": ["Hello Hello"]}, "'Hello Hello' does not join"),
        ({"merges": ["q z"]}, "does not join.*qz"),
        ({"merges": ["Hello"]}, "does not join"),
    ],
)
def test_malformed_metadata_is_named(keys, message):
    with pytest.raises(JitneyError, match=message):
        text.from_metadata(changed(text.pair_vocabulary("gpt-2"), **keys))


@pytest.mark.parametrize(("folder", "rows"), [(text.BPE_FOLDER, 384), (text.SPM_FOLDER, 402)], ids=["bpe", "spm"])
def test_damaged_metadata_works_or_is_refused(folder, rows):
    rng = random.Random(0)
    original = gguf_vocabulary(folder, rows)
    strings = ["", " ", "\0", "a", "a b c", "<0x41>", "<s>", "\ud800", "llama", "gpt2", "x" * 9000]
    values = [*strings, None, -5, 7, 2**63, 1.5, True, [], [[1]], ["a"], np.zeros(rows), np.ones((rows, 1), int)]
    refused = 0
    for _ in range(200):
        key = rng.choice(list(original))
        value = original[key]
        if isinstance(value, list | np.ndarray) and rng.random() < 0.8:
            value = value.copy()
            numbers = [np.nan, np.inf, -np.inf, 0] if key.endswith("scores") else range(-1, 8)
            value[rng.randrange(len(value))] = rng.choice(strings if isinstance(value, list) else numbers)
        else:
            value = rng.choice(values)
        try:
            tokenizer = text.from_metadata(original | {key: value})
        except JitneyError:
            refused += 1
            continue
        assert max(tokenizer.encode("Hello world")) < tokenizer.size
        assert tokenizer.decode(range(tokenizer.size), special=True)
    assert 50 < refused < 190


def test_gemma_4_merges_characters_by_rank_and_spells_the_rest_in_bytes():
    pieces = ["<bos>", "<turn|>", "\u2581", "a", "b", "ab", "\u2581a", "\u2581ab", "<0xC3>", "<0xA9>"]
    keys = {"model": "gemma4", "tokens": pieces, "merges": ["a b", "\u2581 a", "\u2581 ab"], "bos_token_id": 0}
    keys |= {"token_type": np.array([3, 4, 1, 1, 1, 1, 1, 1, 6, 6]), "add_bos_token": False}
    tokenizer = text.from_metadata(changed({}, **keys))
    assert tokenizer.encode("ab ab aé<turn|>", parse_special=True) == [0, 5, 7, 6, 8, 9, 1]
    assert (tokenizer.decode([7, 8, 9, 1]), tokenizer.stop_ids) == (" abé", {1})
