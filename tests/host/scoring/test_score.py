"""`jitney.score`, and the batches under it."""

import json
import math
import random
import tracemalloc
from dataclasses import replace

import jax
import numpy as np
import pytest

import jitney
from jitney import JitneyError, Session
from jitney.decode.scoring import teacher_force
from jitney.model.network import Network
from jitney.model.ops.xla import XlaOps
from jitney.model.state import State
from support.backends import BACKENDS, make_ops, needs_native
from support.data import TINY
from support.scoring import mixed_rows, model

TOKENS = json.loads((TINY / "llama" / "tokens.json").read_text())
REFERENCE = np.load(TINY / "llama" / "logprobs.npy")


@pytest.mark.parametrize("batch_size", [1, 2, 8])
def test_rows_match_transformers_and_padding_is_not_scored(batch_size):
    lengths = [3, 17, 40, 40, 17, 3]
    found = jitney.score(model(), [{"tokens": TOKENS[:n]} for n in lengths], batch_size=batch_size, token_logprobs=True)
    for index, (row, n) in enumerate(zip(found, lengths, strict=True)):
        assert (row["id"], row["n_tokens"], row["token_ids"]) == (index, n - 1, TOKENS[1:n])
        np.testing.assert_allclose(row["token_logprobs"], REFERENCE[np.arange(n - 1), TOKENS[1:n]], atol=1e-4)
        assert row["logprob"] == math.fsum(row["token_logprobs"])


def test_top_logprobs_and_is_greedy_match_transformers():
    best = np.argsort(-REFERENCE[9])[:2].tolist()
    rows = [{"context": TOKENS[:10], "continuation": [token]} for token in best]
    first, second = jitney.score(model(), rows, top_logprobs=2, batch_size=1)
    assert (first["is_greedy"], second["is_greedy"]) == (True, False)
    assert first["top_logprobs"] == [[[token, pytest.approx(REFERENCE[9, token], abs=1e-4)] for token in best]]


def test_a_long_row_rolls_or_is_truncated():
    def one(row, **options):
        return jitney.score(model(), [row], token_logprobs=True, **options)[0]

    rolled, cut = (one({"tokens": TOKENS[:21]}, context=8, long=long) for long in ("rolling", "truncate"))
    windows = [
        one({"context": TOKENS[a:b], "continuation": TOKENS[b:c]}) for a, b, c in ((0, 1, 9), (8, 9, 17), (12, 17, 21))
    ]
    assert rolled["token_logprobs"] == pytest.approx([x for row in windows for x in row["token_logprobs"]], abs=1e-5)
    assert (rolled["n_tokens"], "truncated" in rolled) == (20, False)
    assert cut == windows[0] | {"truncated": True}


@needs_native
@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_a_rows_bits_depend_on_neither_order_nor_sharing(name):
    rows = [row | {"id": index} for index, row in enumerate([*mixed_rows(19), {"tokens": TOKENS[:40] * 5}])]
    session, alone = Session(model(name)), []
    for row in rows:
        session.forget_prefix()
        alone += jitney.score(session, [row], token_logprobs=True)
    for order in (rows, random.Random(0).sample(rows, len(rows))):
        found = jitney.score(session, order, token_logprobs=True, batch_size=4)
        assert sorted(found, key=lambda row: row["id"]) == alone


def test_fields_are_copied_and_bad_rows_named():
    rows = [{"Sentence": "a b", "key": "k", "label": 1}, {"key": "j", "label": 2}]
    options = {"text_column": "sentence", "id_column": "key", "keep_columns": ["label"], "batch_size": 1}
    good, bad = jitney.score(model(), rows, keep_going=True, **options)
    assert good == jitney.score(model(), ["a b"])[0] | {"id": "k", "label": 1}
    assert (bad["id"], bad["label"], bad["error"][:6], "logprob" in bad) == ("j", 2, "row 1:", False)
    with pytest.raises(JitneyError, match="row 1: the row has no field 'sentence'"):
        jitney.score(model(), rows, **options)
    with pytest.raises(JitneyError, match="cannot copy 'logprob'"):
        jitney.score(model(), [{"text": "a", "logprob": 0}], keep_columns="all", keep_going=True)
    with pytest.raises(JitneyError, match="list of dicts"):
        jitney.score(model(), "one text")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_log_softmax_keeps_its_precision_over_a_large_vocabulary(backend, precision):
    logprobs, _ = make_ops(backend, precision).log_softmax(np.ones((1, 1, 151_936), np.float32), np.ones((1, 1), bool))
    np.testing.assert_allclose(logprobs, -11.9312, atol=5e-5)


def temporaries(ops, rows, length, **sizes):
    """The bytes that scoring needs with a 152k vocabulary. Nothing is allocated."""
    dense = jitney.load(TINY / "llama" / "model.gguf", dtype="float32")
    network = Network(replace(dense.config, vocab_size=151_936))
    weights = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(tuple(151_936 if n == 384 else n for n in x.shape), x.dtype), dense.weights
    )
    state = jax.eval_shape(lambda: State.empty(network.state_spec, rows, length))
    tokens = jax.ShapeDtypeStruct((rows, length + 1), np.int32)
    compiled = teacher_force.lower(network, ops, weights, state, tokens, **sizes).compile()
    return compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("backend", BACKENDS)
def test_8192_tokens_of_a_large_vocabulary_need_under_a_gigabyte(backend):
    assert 128 * 151_936 * 4 < temporaries(make_ops(backend), 1, 8192, chunk=128) < 10**9


def test_a_full_token_budget_holds_no_array_of_tokens_by_vocabulary():
    assert temporaries(XlaOps("exact"), 16, 512, chunk=512, head_chunk=32) < 10**9 < 16 * 512 * 151_936 * 4


def test_a_block_of_truncated_rows_does_not_hold_their_texts():
    size, options = 2**20, {"context": 16, "long": "truncate", "word_logprobs": True, "batch_size": 4}
    session = jitney.Session(model())
    expected = jitney.score(session, ["the " * 20], **options)[0]["words"]
    tracemalloc.start()
    rows = jitney.score(session, ("the " * (size // 4) for _ in range(32)), **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows[-1]["words"] == expected and peak < 8 * size
