import random

import pytest

from jitney.model.errors import JitneyError
from jitney.model.text import piecewise
from jitney.model.text.export import gguf_vocabulary
from jitney.model.text.loading import load_tokenizer
from jitney.model.text.piecewise import TooManyTokens
from support import text
from support.data import shared_file
from support.templates import ASK

SWALLOWING = {"2": {"content": "<|im_end|>", "special": True, "lstrip": True, "rstrip": True}}
SOURCES = {
    "bpe json": lambda _: load_tokenizer(text.BPE_FOLDER),
    "swallowing": lambda folder: load_tokenizer(
        text.copy_tokenizer(text.BPE_FOLDER, folder, tokenizer_config={"added_tokens_decoder": SWALLOWING})
    ),
    "llama 3": lambda _: text.from_metadata(text.pair_vocabulary("llama-bpe")),
    "gpt-4o": lambda _: text.from_metadata(text.pair_vocabulary("gpt-4o")),
    "spm gguf": lambda _: text.from_metadata(gguf_vocabulary(text.SPM_FOLDER, 402)),
    "spm json": lambda _: load_tokenizer(text.SPM_FOLDER),
    "real bpe": lambda _: load_tokenizer(shared_file("vocab/ggml-vocab-starcoder.gguf")),
    "real spm": lambda _: load_tokenizer(shared_file("vocab/ggml-vocab-llama-spm.gguf")),
}
RUNS = [
    " ",
    "\n",
    " \n",
    "a",
    "ll",
    "=",
    "12345",
    "你好",
    "🦙",
    "e\u0301",
    "<tool>",
    "<|im_end|>",
    "</s>",
    "Hello world",
]


@pytest.fixture(scope="module", params=SOURCES)
def tokenizer(request, tmp_path_factory):
    return SOURCES[request.param](tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def small_windows(monkeypatch):
    def shrink():
        monkeypatch.setattr(piecewise, "BLOCK", 400)
        monkeypatch.setattr(piecewise, "MARGIN", 64)

    return shrink


def test_stretches_join_to_the_whole(tokenizer, small_windows):
    rng = random.Random(0)
    parts = [*RUNS, text.SAMPLE[:300]]
    texts = ["".join((rng.choice(parts) * 900)[: rng.choice([1, 9, 70, 900])] for _ in range(16)) for _ in range(12)]
    texts += ["a \n" + " " * 900 + "\n" + " " * 900 + "<|im_end|>" + " " * 900 + "b"]
    whole = [tokenizer.encode_with_offsets(content, parse_special=True) for content in texts]
    small_windows()
    for content, (ids, spans) in zip(texts, whole, strict=True):
        chunks = (content[at : at + 333] for at in range(0, len(content), 333))
        found = list(tokenizer.encode_piecewise(chunks, parse_special=True))
        assert "".join(stretch.text for stretch in found) == content
        assert [token for stretch in found for token in stretch.ids] == ids
        assert [span for stretch in found for span in stretch.spans] == spans


def test_no_run_is_tokenized_at_once(tokenizer, monkeypatch):
    monkeypatch.setattr(piecewise, "BLOCK", 2000)
    for run in RUNS:
        content = "x\n" + (run * 7000)[:7000]
        assert max(len(stretch.text) for stretch in tokenizer.encode_piecewise(content)) <= 4000, run


def test_only_what_is_needed_is_read():
    tokenizer = load_tokenizer(text.BPE_FOLDER)
    start = "The ferry left at nine. " * 5000
    content = start + "\ud800"
    ids, spans = tokenizer.encode_with_offsets(start[:200])
    assert tokenizer.encode(content, limit=9) == ids[:9]
    assert tokenizer.encode_with_offsets(content, limit=9) == (ids[:9], spans[:9])
    with pytest.raises(TooManyTokens, match="has at least"):
        tokenizer.encode(content, most=9)
    with pytest.raises(TooManyTokens, match="has at least"):
        tokenizer.encode_chat([{"role": "user", "content": content}], most=9)
    whole, first = tokenizer.encode_reply([ASK, {"role": "assistant", "content": start[:200]}])
    cut = tokenizer.encode_reply([ASK, {"role": "assistant", "content": content}], limit=9)
    assert cut == (whole[: first + 9], first)
    with pytest.raises(JitneyError, match="character 120000 is the lone surrogate"):
        tokenizer.encode(content)
    assert tokenizer.encode(start[:200], most=len(ids)) == ids
    with pytest.raises(TooManyTokens, match=f"has {len(ids)} tokens"):
        tokenizer.encode(start[:200], most=len(ids) - 1)
