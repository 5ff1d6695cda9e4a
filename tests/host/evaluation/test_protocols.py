import itertools
import math
import re
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

import jitney
from jitney.data import storage
from jitney.evaluation import statistics
from jitney.evaluation.corpus import Corpus, Reading
from jitney.evaluation.protocols import Protocol, windows_of
from jitney.model.text import piecewise
from support.evaluation import CORPUS, LLAMA
from support.text import SPM_FOLDER

TOKENIZER = jitney.load_tokenizer(LLAMA)
DIGITS = "012345678901234567890"  # a token each


def planned(text, name, context, stride=None, windows=None, tokenizer=TOKENIZER, **options):
    protocol = Protocol(name, context, stride, windows, **options).settled(tokenizer, usual=256, most=256)
    found = list(windows_of(protocol, tokenizer, [text] if isinstance(text, str) else text))
    totals = {name: sum(getattr(window, name) for window in found) for name in ("scored", "words", "bytes")}
    return SimpleNamespace(windows=found, tokens=totals["scored"], **totals)


def targets(found):
    return [token for window in found.windows for token in window.ids[window.first :]]


@pytest.mark.parametrize("stride", [1, 3, 4, 7])
def test_sliding_scores_each_token_after_the_first_once(stride):
    found, ids = planned(DIGITS, "sliding", 8, stride), TOKENIZER.encode(DIGITS)
    assert len(ids) == 21
    assert targets(found) == ids[1:]
    assert [window.ids.tolist() for window in found.windows] == [
        ids[at * stride : at * stride + 8] for at in range(len(found.windows))
    ]
    assert (found.tokens, found.bytes) == (20, 20)


@pytest.mark.parametrize(
    ("name", "context", "windows", "scored"),
    [
        ("disjoint", 8, None, "1234567" + "9012345"),
        ("disjoint", 8, 1, "1234567"),
        ("disjoint", 7, 9, "123456" + "890123" + "567890"),
        ("disjoint", 64, None, DIGITS[1:]),
        ("sliding", 64, None, DIGITS[1:]),
        ("sliding", 8, 2, DIGITS[1:12]),
        ("llama.cpp", 8, None, "567" + "345"),
        ("llama.cpp", 7, None, "456" + "123" + "890"),
    ],
)
def test_which_tokens_count(name, context, windows, scored):
    found = planned(DIGITS, name, context, windows=windows)
    assert TOKENIZER.decode(targets(found)) == scored
    assert found.bytes == len(scored)


def test_default_contexts():
    def context(name, usual):
        return Protocol(name).settled(TOKENIZER, usual=usual, most=8192).context

    assert [context("disjoint", 4096), context("sliding", 1024), context("llama.cpp", 4096)] == [2048, 1024, 512]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((DIGITS, "sliding", 8, 8), "less than the context, 8"),
        ((DIGITS, "disjoint", 8, 4), "belongs to the sliding protocol"),
        ((DIGITS, "disjoint", 257), "257, but the model takes at most 256"),
        ((DIGITS, "llama.cpp", None), "512, but the model takes at most 256"),
        ((DIGITS, "llama.cpp", 2), "from 3"),
        ((DIGITS, "llama.cpp", 11), "21 tokens.*needs 22"),
        ((DIGITS, "disjoint", 8, None, 0), "windows is 0"),
        (("7", "disjoint", 8), "too short"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(jitney.JitneyError, match=message):
        planned(*arguments)


def test_bytes_and_words_are_the_texts_own_whatever_the_tokenizer_adds():
    """This tokenizer adds a BOS and a leading space, and cuts characters into bytes."""
    text = CORPUS.read_text("utf-8")
    found = planned(text, "sliding", 5, 2, tokenizer=jitney.load_tokenizer(SPM_FOLDER))
    assert (found.bytes, found.words) == (len(text.encode()), len(re.split(r"\s+", text)))


def test_gptq_rebuilds_the_data_sets_rows_from_a_raw_file():
    rows = ["", " = A = \n", "", " b\u2028c \n", "d"]
    for source in (" \n = A = \n\n b\u2028c \nd", rows):
        assert "".join(Corpus(source, "gptq", Reading()).texts) == "\n\n = A = \n\n\n\n\n b\u2028c \n\n\nd"


@pytest.mark.parametrize("name", ["sliding", "disjoint", "llama.cpp"])
def test_a_text_that_arrives_in_pieces_gets_the_windows_of_the_whole(name):
    tokenizer, text = jitney.load_tokenizer(SPM_FOLDER), CORPUS.read_text("utf-8") * 120 + "\U0001f600\n"
    found = planned([text[at : at + 999] for at in range(0, len(text), 999)], name, 200, tokenizer=tokenizer)
    text = text.removesuffix("\n") if name == "llama.cpp" else text
    ids, spans = tokenizer.encode_with_offsets(text)
    assert len(text) > 2 * piecewise.BLOCK
    assert len(found.windows) == (math.ceil(len(ids) / 100) - 1 if name == "sliding" else len(ids) // 200)
    for at, window in enumerate(found.windows):
        start = at * (100 if name == "sliding" else 200)
        assert window.ids[1:].tolist() == ids[start + 1 : start + 200]
        left, right = spans[start + window.first - 1][1], spans[start + len(window.ids) - 1][1]
        assert window.bytes == len(text[left:right].encode())
        assert window.words == len(re.compile(r"(?<!\s)\s").findall(text, left, right)) + (right == len(text))


def test_no_more_text_is_tokenized_than_the_windows_need():
    pieces = itertools.repeat(DIGITS * 1000, 1000)
    assert planned(pieces, "disjoint", 8, windows=4).tokens == 28
    assert len(list(pieces)) > 990


@pytest.mark.parametrize("name", ["disjoint", "sliding", "documents"])
def test_bos_on_every_window_scores_the_same_tokens(name):
    usual, every = (
        planned(DIGITS, name, 8, prefix_token=1),
        planned(DIGITS, name, 8, prefix_token=1, bos_every_window=True),
    )
    assert [window.ids[0] == 1 for window in usual.windows] == [True] + [False] * (len(usual.windows) - 1)
    assert [window.ids.tolist() for window in every.windows] == [[1, *window.ids[1:]] for window in usual.windows]
    assert TOKENIZER.decode(targets(every)) == ("0123456" + "8901234" if name == "disjoint" else DIGITS)


def test_a_line_end_that_two_pieces_share_is_one(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(b"a" * (storage.PIECE - 1) + b"\r\nb\r")
    corpus = Corpus(path, "documents", Reading())
    assert list(map(len, corpus.texts)) == [storage.PIECE - 1, 1]
    assert corpus.record()["source"]["changes"] == ["2 CRLF or CR line ends were read as LF"]


@pytest.mark.parametrize("count", [2, 3, 8, 29])
def test_an_interval_from_few_windows_is_students(count):
    passages = list(np.random.default_rng(count).normal(-3, 0.5, (count, 1)) + np.zeros(50))
    expected = stats.ttest_1samp([passage.mean() for passage in passages], 0).confidence_interval()
    assert statistics.interval(passages) == pytest.approx(tuple(expected))


@pytest.mark.parametrize("count", [2, 5])
def test_the_interval_covers_the_truth_with_unequal_documents(count):
    random = np.random.default_rng(0)

    def covers():
        low, high = statistics.interval(
            [random.normal(random.normal(-3, 0.3), 2, random.integers(20, 200)) for _ in range(count)]
        )
        return low < -3 < high

    assert 0.92 < np.mean([covers() for _ in range(400)]) < 0.99


def test_the_mean_is_over_tokens_not_over_windows():
    found = statistics.figures([np.full(1, -4.0), np.full(9, -1.0)], words=2, size=26)
    assert found.perplexity == pytest.approx(3.669, abs=5e-4)
    assert (found.nll, found.tokens) == (13, 10)
    assert found.word_perplexity == pytest.approx(math.exp(6.5))
    assert (found.byte_perplexity, found.bits_per_byte) == pytest.approx((math.exp(0.5), 0.5 / math.log(2)))


def test_the_interval_resamples_whole_passages():
    random = np.random.default_rng(1)
    passages = [random.normal(random.normal(-3, 0.5), 0.1, random.integers(5, 200)) for _ in range(60)]
    sums, counts = np.array([p.sum() for p in passages]), np.array([len(p) for p in passages])
    expected = stats.bootstrap(
        (sums, counts), lambda s, n, axis: s.sum(axis) / n.sum(axis), paired=True, method="percentile", rng=random
    )
    found = statistics.figures(passages, 1, 1)
    assert -np.log(found.interval[::-1]) == pytest.approx(np.array(expected.confidence_interval), abs=0.012)
    assert found == statistics.figures(passages, 1, 1)


def test_figures_that_cannot_be_had():
    found = statistics.figures([np.array([-800.0], np.float32)], words=0, size=4)
    assert (found.perplexity, found.stderr, found.interval, found.word_perplexity) == (math.inf, None, None, None)
    assert found.byte_perplexity == pytest.approx(math.exp(200))


@pytest.mark.parametrize(
    ("protocol", "join", "expected"),
    [("gptq", None, "   a long line\n\n\n\n\n\n\n  b"), ("disjoint", "|", "   a long line|  b")],
)
def test_a_line_is_streamed_too(tmp_path, monkeypatch, protocol, join, expected):
    monkeypatch.setattr("jitney.files.PIECE", 2)
    (path := tmp_path / "text.txt").write_text("   a long line\n   \n\n  b")
    pieces = list(Corpus(path, protocol, Reading(join)).texts)
    assert "".join(pieces) == expected and max(map(len, pieces)) == 2
    assert list(Corpus(path, "documents", Reading()).texts) == ["   a long line", "  b"]


def test_a_field_that_the_model_does_not_see_is_not_dropped_in_silence(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text('{"Context": "The", "text": " cat", "prompt": null}\n')
    with pytest.raises(jitney.JitneyError, match="line 1: the row has a context beside its text"):
        Corpus(path, "documents", Reading())
    for corpus in (
        Corpus(path, "documents", Reading(text_column="text")),
        Corpus(path, "documents", Reading(), format_1=True),
    ):
        assert list(corpus.texts) == [" cat"]
        assert corpus.notices == ["rows have a field 'context', which the model does not see: only 'text' is scored"]
