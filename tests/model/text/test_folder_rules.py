"""Whatever a folder says about text is applied, or named in a refusal or a notice, in loading and in converting."""

import json
import pickle
import random
from functools import partial

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors

from jitney.model.errors import JitneyError
from jitney.model.text.export import gguf_vocabulary
from jitney.model.text.loading import tokenizer_for
from jitney.model.text.pretokenizers import PRE_TOKENIZERS
from support import text
from support.text import BPE_FOLDER, SPM_FOLDER, copy_tokenizer

OTHER_FILES = text.references()["other files"]
HI = [{"role": "user", "content": "Hi"}]
USUAL = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
load = partial(tokenizer_for, metadata=None)


def with_parts(source, folder, config=None, **parts):
    """Copies a tokenizer with parts of its pipeline replaced, and returns the pipeline."""
    copy_tokenizer(source, folder, tokenizer_config=config or {})
    pipeline = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for name, part in parts.items():
        setattr(pipeline, name, part)
    pipeline.save(str(folder / "tokenizer.json"))
    return pipeline


def surrounding(single):
    return processors.TemplateProcessing(single=single, special_tokens=[("<|endoftext|>", 0), ("<|im_start|>", 1)])


def converted(folder, rows=None):
    notices = []
    return text.from_metadata(gguf_vocabulary(folder, rows or load(folder).size, notices.append)), " ".join(notices)


@pytest.mark.parametrize(
    "steps",
    [
        [],
        [
            decoders.Strip(" ", 1, 0),
            decoders.Replace("\n ", "\n"),
            decoders.Replace("ll", "l"),
            decoders.Replace("l ", ""),
        ],
    ],
)
def test_the_decoder_is_applied_as_text_streams(tmp_path, steps):
    pipeline = with_parts(SPM_FOLDER, tmp_path, decoder=decoders.Sequence(USUAL + steps))
    tokenizer, rng = load(tmp_path), random.Random(0)
    for _ in range(50):
        ids = tokenizer.encode("".join(rng.choices(["\n", " ", "l", "Hello", "é"], k=12)), bos=False)
        assert tokenizer.decode(ids) == pipeline.decode(ids)
    with pytest.raises(JitneyError, match="its decoder changes the text"):
        converted(tmp_path)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"decoder": decoders.Sequence([decoders.ByteLevel(), decoders.Replace(Regex("a+"), "")])}, "decoder.*Regex"),
        ({"decoder": decoders.BPEDecoder()}, "decoder.*BPEDecoder"),
        ({"decoder": decoders.Fuse()}, "decoder does not undo"),
        ({"post_processor": surrounding("<|endoftext|> <|im_start|> $A")}, r"post_processor.*\[0, 1\]"),
        ({"post_processor": processors.RobertaProcessing(("a", 5), ("b", 6))}, "RobertaProcessing"),
    ],
)
def test_a_step_that_cannot_be_applied_is_refused(tmp_path, parts, message):
    with_parts(BPE_FOLDER, tmp_path, **parts)
    for use in (load, converted):
        with pytest.raises(JitneyError, match=message):
            use(tmp_path)


@pytest.mark.parametrize("named", [None, "<|endoftext|>"])
def test_a_text_starts_with_the_post_processors_token(tmp_path, named):
    pipeline = with_parts(BPE_FOLDER, tmp_path, {"bos_token": named}, post_processor=surrounding("<|im_start|> $A"))
    assert load(tmp_path).encode("Hi") == converted(tmp_path)[0].encode("Hi") == pipeline.encode("Hi").ids
    assert load(tmp_path).format_1().encode("Hi") == [0] * bool(named) + pipeline.encode("Hi").ids[1:]


@pytest.mark.parametrize(
    ("parts", "files", "name"),
    [
        (
            {"post_processor": surrounding("<|endoftext|> $A")},
            {"tokenizer_config": {"add_bos_token": False}},
            "add_bos",
        ),
        ({}, {"tokenizer_config": {"add_bos_token": True}}, "add_bos_token"),
        ({"post_processor": surrounding("$A <|endoftext|>")}, {}, "post_processor"),
        ({}, {"tokenizer_config": {"add_eos_token": True}}, "add_eos_token"),
        ({}, {"tokenizer_config": {"add_prefix_space": True}}, "add_prefix_space"),
        ({}, {"tokenizer_config": {"auto_map": {"AutoTokenizer": ["own.Own", None]}}}, "auto_map"),
        ({}, {"tokenizer_config": {"split_special_tokens": True}}, "split_special_tokens"),
        ({}, {"tokenizer_config": {"fix_mistral_regex": True}}, "fix_mistral_regex"),
        ({}, {"tokenizer_config": {"additional_special_tokens": ["<absent>"]}}, "<absent>"),
        ({}, {"generation_config": {"suppress_tokens": [5], "top_p": 1.0}}, "json's suppress_tokens=[5]"),
        ({}, {"generation_config": {"repetition_penalty": 1.1}}, "repetition_penalty=1.1"),
    ],
)
def test_a_setting_that_is_not_applied_is_named(tmp_path, parts, files, name):
    with_parts(BPE_FOLDER, tmp_path / "a", **parts)
    folder = copy_tokenizer(tmp_path / "a", tmp_path / "b", **files)
    (notice,) = load(folder).notices
    assert name in notice
    assert notice in converted(folder)[1]
    assert load(BPE_FOLDER).notices == ()


def test_a_stale_eos_in_config_json_is_no_stop_token(tmp_path):
    copy_tokenizer(BPE_FOLDER, tmp_path, config={"eos_token_id": 243})
    assert load(tmp_path).stop_ids == converted(tmp_path)[0].stop_ids == {0, 2}
    (tmp_path / "generation_config.json").unlink()
    assert load(tmp_path).stop_ids == {0, 2, 243}


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("rule", ["lstrip", "rstrip", "single_word"])
def test_an_added_tokens_rule_is_applied_and_converting_names_it(tmp_path, rule, special):
    pipeline = with_parts(BPE_FOLDER, tmp_path)
    pipeline.add_tokens([AddedToken("ferry!", special=special, normalized=False, **{rule: True})])
    pipeline.save(str(tmp_path / "tokenizer.json"))
    content = "a  ferry!  ferry!x, éferry! (ferry!)"
    assert load(tmp_path).encode(content, parse_special=True) == pipeline.encode(content).ids
    assert f"the {rule} rule of added tokens such as 'ferry!'" in converted(tmp_path)[1]


def test_nfc_survives_converting(tmp_path):
    with_parts(BPE_FOLDER, tmp_path, normalizer=normalizers.NFC())
    tokenizer, notices = converted(tmp_path)
    assert tokenizer.encode("cafe\u0301") == load(tmp_path).encode("cafe\u0301") == tokenizer.encode("caf\xe9")
    assert "llama.cpp does not" in notices


def test_a_template_sees_every_special_token(tmp_path):
    config = {"sep_token": {"content": "<|im_start|>"}, "extra_special_tokens": {"own_token": "<|im_end|>"}}
    copy_tokenizer(BPE_FOLDER, tmp_path, tokenizer_config=config)
    (tmp_path / "chat_template.jinja").write_text("\n{{ sep_token }}{{ messages[0].content }}{{ own_token }}")
    folder = load(tmp_path)
    for tokenizer in (folder, converted(tmp_path)[0]):
        assert tokenizer.encode_chat(HI).tokens == folder.encode("\n<|im_start|>Hi<|im_end|>", parse_special=True)
    assert folder.format_1().render_chat(HI) == "\nHi"
    assert folder.format_1().digest != folder.digest


@pytest.mark.parametrize("in_files", [False, True])
def test_tools_choose_the_tool_use_template(tmp_path, in_files):
    listed = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "{{ tools | length }}"}]
    copy_tokenizer(BPE_FOLDER, tmp_path, ["*.jinja"], tokenizer_config={} if in_files else {"chat_template": listed})
    if in_files:
        (tmp_path / "chat_template.jinja").write_text("plain")
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools | length }}")
    for tokenizer in (load(tmp_path), converted(tmp_path)[0]):
        assert [tokenizer.render_chat(HI, tools=tools) for tools in (None, [], [{}])] == ["plain", "0", "1"]


@pytest.mark.parametrize("name", text.CLASSES)
def test_vocab_and_merges_give_transformers_ids(tmp_path, name):
    folder = text.write_vocab_and_merges(tmp_path, name)
    tokenizer = load(folder)
    assert [text.digest(tokenizer.encode(text.SAMPLE)), tokenizer.bos_id, tokenizer.eos_id] == OTHER_FILES[name]
    assert converted(folder)[0].encode(text.SAMPLE) == tokenizer.encode(text.SAMPLE)


def test_vocab_and_merges_are_refused_where_the_splitting_is_unknown(tmp_path):
    with pytest.raises(JitneyError, match=r"tokenizer_class \(NovelTokenizer\)"):
        load(text.write_vocab_and_merges(tmp_path, "NovelTokenizer"))


def test_tekken_json_gives_transformers_ids(tmp_path):
    for tokenizer in (load(text.write_tekken(tmp_path)), converted(tmp_path)[0]):
        first, *rest = tokenizer.encode(text.SAMPLE)
        assert (first, text.digest(rest), tokenizer.stop_ids) == (1, OTHER_FILES["tekken"], {2})


def with_patterns(folder, patterns, *more, **model):
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    spec = json.loads(
        with_parts(BPE_FOLDER, folder, pre_tokenizer=pre_tokenizers.Sequence([*splits, *more, to_bytes])).to_str()
    )
    (folder / "tokenizer.json").write_text(json.dumps(spec | {"model": spec["model"] | model}))
    return spec["model"]


def test_llama_3s_rule_in_a_mistral_tokenizer_is_named(tmp_path):
    with_patterns(tmp_path, [r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|\p{L}+"])
    assert load(tmp_path).notices == ()
    pipeline = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    pipeline.add_special_tokens(["[INST]"])
    pipeline.save(str(tmp_path / "tokenizer.json"))
    assert "tekken.json" in load(tmp_path).notices[0]


def test_deepseeks_pre_tokenizers_are_recognised(tmp_path):
    letters = PRE_TOKENIZERS["deepseek-llm"].patterns[1]
    punctuation = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
    patterns = ["[\r\n]", letters, punctuation, r"\s+$", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"]
    with_patterns(tmp_path, patterns, pre_tokenizers.Digits(individual_digits=True))
    assert gguf_vocabulary(tmp_path, 384)["tokenizer.ggml.pre"] == "deepseek-llm"
    with_patterns(tmp_path, [one.replace(r"\r\n", "\r\n") for one in PRE_TOKENIZERS["deepseek-v3"].patterns])
    assert gguf_vocabulary(tmp_path, 384)["tokenizer.ggml.pre"] == "deepseek-v3"


def test_gpt_oss_converts_while_its_ignore_merges_changes_nothing(tmp_path):
    model = with_patterns(tmp_path, PRE_TOKENIZERS["gpt-4o"].patterns, ignore_merges=True)
    assert gguf_vocabulary(tmp_path, 384)["tokenizer.ggml.pre"] == "gpt-4o"
    with_patterns(tmp_path, PRE_TOKENIZERS["gpt-4o"].patterns, ignore_merges=True, merges=model["merges"][:-9])
    with pytest.raises(JitneyError, match="ignore_merges"):
        gguf_vocabulary(tmp_path, 384)


@pytest.mark.parametrize("folder", [BPE_FOLDER, SPM_FOLDER])
def test_a_tokenizer_can_be_pickled(folder):
    for tokenizer in (load(folder), converted(folder)[0]):
        copy = pickle.loads(pickle.dumps(tokenizer))
        for content in text.MARKED_TEXTS:
            assert (copy.encode(content), copy.digest) == (tokenizer.encode(content), tokenizer.digest)
