"""`--word-logprobs`. words.json holds what the wordsprobability package gives, from experiments/word_surprisal.py."""

import csv
import json
import math
from pathlib import Path

import numpy as np
import pytest

import jitney
from support.scoring import model, score, write_rows

REFERENCE = json.loads((Path(__file__).parent / "words.json").read_text())
TEXTS = [" ".join(word for word, *_ in words) for words in REFERENCE]


def words(row, name="llama", **options):
    return jitney.score(model(name), [row], word_logprobs=True, batch_size=4, **options)[0]["words"]


def test_surprisals_are_those_of_wordsprobability():
    rows = jitney.score(model("gpt2"), TEXTS, word_logprobs=True, batch_size=4)
    for row, expected in zip(rows, REFERENCE, strict=True):
        found = [[word["word"], word["surprisal"], word["raw_logprob"] / -math.log(2)] for word in row["words"]]
        assert found == [pytest.approx(word, abs=1e-4) for word in expected]
        assert math.fsum(word["raw_logprob"] for word in row["words"]) == pytest.approx(row["logprob"], abs=1e-9)


def test_a_line_break_ends_a_word_too():
    tokenizer, seen = model().tokenizer, []
    ids = [tokenizer.bos_id, *tokenizer.encode("a\nb", bos=False), 0]
    jitney.Session(model()).score(ids, on_logits=lambda _, logits: seen.append(logits - np.logaddexp.reduce(logits)))

    def mass(at, starts):
        chosen = [n for n in range(384) if starts(tokenizer.token_bytes(n)[:1]) or n == tokenizer.eos_id]
        return np.logaddexp.reduce(seen[at][chosen])

    after_a = mass(1, bytes.isspace)
    a = seen[0][ids[1]] + after_a - np.logaddexp(mass(0, lambda start: start != b" "), seen[0][tokenizer.eos_id])
    b = seen[1][ids[2]] + seen[2][ids[3]] + mass(3, lambda start: start == b" ") - after_a
    assert [word["logprob"] for word in words("a\nb")] == pytest.approx([a, b], abs=1e-4)


def test_a_word_has_one_score_however_its_row_is_framed():
    text, close = "the river rose in the night", lambda found: [pytest.approx(word, abs=1e-5) for word in found]
    whole, count = words(text), len(model().tokenizer.encode(text, bos=False))
    pair = {"context": "the river ", "continuation": "rose in the night"}
    assert words(pair, prefix_token=model().tokenizer.bos_id) == close(whole[2:])
    cut = words(text, context=count - 1, long="truncate")
    assert cut == close(whole[:-1])
    filling = words(text, context=count)
    assert filling[:-1] == cut and filling[-1]["raw_logprob"] == pytest.approx(whole[-1]["raw_logprob"], abs=1e-5)
    assert [word["logprob"] is None for word in words(text, prefix_token=None)] == [True] + [False] * 5
    with pytest.raises(jitney.JitneyError, match="needs a text"):
        words({"tokens": [1, 2]})


def test_a_csv_has_one_word_a_row(tmp_path):
    rows = [{"item": 1, "text": 'Say "NA", - then'}, {"item": 2, "text": ""}]
    score(
        write_rows(tmp_path / "in.jsonl", rows),
        tmp_path / "o.csv",
        "--word-logprobs",
        "--keep-columns",
        "item",
        "--keep-going",
    )
    with (tmp_path / "o.csv").open(newline="") as file:
        header, *found, bad = csv.reader(file)
    assert header == ["id", "word_index", "word", "logprob", "surprisal", "raw_logprob", "error", "item"]
    assert found == [["0", str(at), *map(str, word.values()), "", "1"] for at, word in enumerate(words(rows[0]))]
    assert bad[:6] == ["1", "", "", "", "", ""] and "empty" in bad[6]
