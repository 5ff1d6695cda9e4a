import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from jitney import JitneyError, Span, load_tokenizer
from jitney.data.records import Record
from jitney.scoring.forms import RowEncoder
from jitney.scoring.options import Options
from jitney.scoring.rows import PairEncoder, prefix_token, rolling_windows, truncated
from support.scoring import model

BOS = 0
SENTENCEPIECE = Path(__file__).parents[2] / "model" / "text" / "data" / "spm"


def ids(text, **options):
    return model().tokenizer.encode(text, bos=False, **options)


def encode(row, context=64, prefix=BOS, tokenizer=None, format_1=False, **options):
    settled = Options(context, prefix_token=prefix, token_logprobs=True, **options)
    return RowEncoder(tokenizer or model().tokenizer, 2**16, settled, None, format_1).encode(Record(1, row))


def scored(found):
    return [token for span in found.spans for token in span.tokens[span.first :]]


def test_text_follows_one_prefix_token():
    assert prefix_token(model().tokenizer) == BOS
    found = encode({"text": "a café"})
    assert (found.spans, found.n_bytes) == ([Span([BOS, *ids("a café")])], 7)
    assert encode({"text": "a café"}, prefix=7).spans == [Span([7, *ids("a café")])]
    bare = encode({"text": "a café"}, prefix=None)
    assert (bare.spans, bare.n_bytes, bare.offsets) == ([Span(ids("a café"))], 6, found.offsets[1:])

    spelled = model().tokenizer.decode([BOS], special=True) + "a"
    assert encode({"text": spelled}, parse_special=True).spans == [Span([BOS, *ids("a")])]
    assert (
        encode({"text": spelled}).spans[0].tokens.count(BOS) == 1 < len(encode({"text": spelled}).spans[0].tokens) - 1
    )


def test_a_contexts_trailing_space_moves_to_the_continuation():
    moved = encode({"context": "in ", "continuation": "the night"})
    assert moved == encode({"context": "in", "continuation": " the night"})
    assert moved.spans == [Span(ids("in the night"), len(ids("in")))]
    assert "".join("in the night"[start:end] for start, end in moved.offsets) == " the night"
    assert moved.n_bytes == 10


def test_a_token_across_the_join_still_leaves_one_to_score():
    assert len(ids("a the")) <= len(ids("a th"))
    found = encode({"context": "a th", "continuation": "e"})
    assert (found.spans, found.offsets) == ([Span(ids("a th") + ids("e"), len(ids("a th")))], [(4, 5)])


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_a_pair_scores_exactly_the_bytes_that_it_counts_wherever_it_is_cut(kind):
    tokenizer = model().tokenizer if kind == "bytes" else load_tokenizer(SENTENCEPIECE)
    text = "The cat sat in the night, and then rose."
    for cut in range(1, len(text)):
        found = encode({"context": text[:cut], "continuation": text[cut:]}, tokenizer=tokenizer)
        rest = text[len(text[:cut].rstrip()) :]
        assert b"".join(map(tokenizer.token_bytes, scored(found))).decode() == rest
        assert found.n_bytes == len(rest) == found.offsets[-1][1] - found.offsets[0][0]


def test_format_1_and_the_harness_lose_the_part_of_a_continuation_that_joins_its_context():
    row, tokenizer = {"context": "in th", "continuation": "e night"}, model().tokenizer
    assert tokenizer.decode(scored(encode(row))) == "e night"
    old = encode(row, format_1=True)
    harness = PairEncoder(tokenizer, BOS).encode("in th", "e night")
    assert (tokenizer.decode(scored(old)), old.spans, harness.is_lossy) == (" night", [harness.span], True)


def test_a_named_prefix_token_precedes_a_context():
    for context, continuation in (("a", " b"), (ids("a"), ids(" b"))):
        row, expected = {"context": context, "continuation": continuation}, ids("a b")
        assert encode(row, prefix=7, prefix_contexts=True).spans == [Span([7, *expected], 2)]
        assert encode(row, prefix=7).spans == [Span(expected, 1)]
    tokenizer, row = load_tokenizer(SENTENCEPIECE), {"context": "a", "continuation": " b"}
    bare = tokenizer.encode("a b", bos=False)
    for prefix, lead in ((None, []), (7, [7]), (tokenizer.bos_id, [tokenizer.bos_id])):
        assert encode(row, prefix=prefix, tokenizer=tokenizer, prefix_contexts=True).spans[0].tokens == lead + bare


def test_a_field_that_the_model_does_not_see_is_pointed_out(caplog):
    for unfilled in (None, "", float("nan")):
        assert encode({"context": unfilled, "text": "b"}) == encode({"text": "b"})
    assert not caplog.text
    encode({"context": "a", "text": "b"}, text_column="text"), encode({"prompt": "a", "text": "b"})
    assert "'context', which the model does not see" in caplog.text and "'prompt'" in caplog.text


@pytest.mark.parametrize("form", ["text", "continuation"])
def test_a_huge_row_is_tokenized_only_as_far_as_is_needed(form):
    line = "the river rose in the night. "
    huge, small = ({"context": "a" * (form != "text"), form: line * count} for count in (700_000, 50))
    tracemalloc.start()
    found = encode(huge, long="truncate")
    with pytest.raises(JitneyError, match="at least 20,0"):
        encode(huge)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.spans == encode(small, long="truncate").spans and peak < 4 * len(huge[form])


def test_only_the_end_of_a_long_context_is_kept():
    row = {"context": "the river rose in the night. " * 40, "continuation": "Then"}
    everything = ids(row["context"] + "Then")
    count = len(everything) - len(ids(row["context"].rstrip()))
    for long in ("truncate", "rolling"):
        assert encode(row, long=long).spans == [Span(everything[-65:], 65 - count)]
    with pytest.raises(JitneyError, match=f"has {len(everything)} tokens"):
        encode(row)


def test_ids_get_nothing_added_unless_the_context_is_empty():
    assert encode({"tokens": [5, 6, 7]}).spans == encode({"tokens": "[5, 6, 7]"}).spans == [Span([5, 6, 7])]
    assert encode({"context": [5, 6], "continuation": [7]}).spans == [Span([5, 6, 7], 2)]
    assert encode({"context": [], "continuation": [7]}).spans == [Span([BOS, 7])]
    assert encode({"context": "", "continuation": "a b"}) == encode({"text": "a b"})


def test_ids_may_be_arrays_as_pandas_reads_them_from_parquet():
    assert encode({"text": None, "tokens": np.array([5, 6, 7])}).spans == [Span([5, 6, 7])]
    assert encode({"context": np.array([5, 6]), "continuation": np.array([7, 8])}).spans == [Span([5, 6, 7, 8], 2)]


def test_a_conversation_scores_its_last_message():
    (span,) = encode({"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]}).spans
    assert model().tokenizer.decode(span.tokens[span.first :], special=True) == "yo<|im_end|>\n"


def test_rolling_windows_are_those_of_the_harness():
    # What lm_eval.utils.get_rolling_token_windows gives for the ids 1 to 10, prefix 0 and length 4.
    expected = [Span([0, 1, 2, 3, 4]), Span([4, 5, 6, 7, 8]), Span([6, 7, 8, 9, 10], 3)]
    assert rolling_windows(Span(list(range(11))), 4) == expected


@pytest.mark.parametrize("first", [1, 5, 8, 9, 15, 20])
def test_rolling_windows_score_each_token_once(first):
    windows = rolling_windows(Span(list(range(21)), first), 8)
    assert [token for window in windows for token in window.tokens[window.first :]] == list(range(first, 21))
    assert all(len(window.tokens) == 9 and window.first >= 1 for window in windows)


def test_truncation_drops_context_before_anything_scored():
    assert truncated(Span(list(range(10)), 8), 4) == Span([5, 6, 7, 8, 9], 3)
    assert truncated(Span(list(range(10)), 3), 4) == Span([2, 3, 4, 5, 6], 1)
    text = "the river rose in the night"
    found = encode({"text": text}, context=3, long="truncate")
    assert (found.truncated, found.spans) == (True, [Span([BOS, *ids(text)[:3]])])
    assert found.n_bytes == found.offsets[-1][1] == len(model().tokenizer.decode(ids(text)[:3]))
    assert not encode({"text": text}, context=len(ids(text)), long="truncate").truncated


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": ""}, "empty"),
        ({"text": 5}, "must be text"),
        ({"text": "\ud800"}, "surrogate"),
        ({"text": "a b " * 64}, "--long"),
        ({"sentence": "a"}, "'sentence'.*--text-column"),
        ({"text": "a", "tokens": [1, 2]}, "both text and tokens"),
        ({"context": "a", "continuation": ""}, "empty"),
        ({"context": "a", "continuation": [1]}, "two texts or as two lists"),
        ({"continuation": "a"}, "both context and continuation"),
        ({"context": "a", "text": "b"}, "context beside its text: name it continuation"),
        ({"Context": "a", "tokens": [1, 2]}, "context beside its tokens"),
        ({"system": "a", "messages": [{"role": "assistant", "content": "b"}]}, "system beside its messages"),
        ({"tokens": [1]}, "no token"),
        ({"tokens": [1, 2**16]}, "65536"),
        ({"tokens": [1, True]}, "True"),
        ({"messages": [{"role": "user", "content": "hi"}]}, "assistant"),
    ],
)
def test_a_row_that_cannot_be_scored_says_why(row, message):
    with pytest.raises(JitneyError, match=message):
        encode(row)


def test_a_truncated_reply_is_not_tokenized_to_its_end():
    def truncated(reply):
        messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": reply}]
        return encode({"messages": messages}, long="truncate")

    assert truncated("The ferry left. " * 20_000 + "\ud800") == truncated("The ferry left. " * 500)
