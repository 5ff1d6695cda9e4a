import numpy as np
import pytest

from jitney import JitneyError, Span
from jitney.data.records import Record
from jitney.scoring.rows import RowEncoder, prefix_token, rolling_windows, truncated
from support.scoring import model

BOS = 0


def ids(text, **options):
    return model().tokenizer.encode(text, bos=False, **options)


def encode(row, context=64, prefix=BOS, **options):
    return RowEncoder(model().tokenizer, 384, context, prefix, **options).encode(Record(1, row))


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
        ({"tokens": [1]}, "no token"),
        ({"tokens": [1, 384]}, "384"),
        ({"tokens": [1, True]}, "True"),
        ({"messages": [{"role": "user", "content": "hi"}]}, "assistant"),
    ],
)
def test_a_row_that_cannot_be_scored_says_why(row, message):
    with pytest.raises(JitneyError, match=message):
        encode(row)
