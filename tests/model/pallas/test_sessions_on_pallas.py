"""Sessions on the TPU's kernels, in the interpreter. With `JITNEY_TEST_PALLAS=all` every tiny model is tried."""

import json
from collections import defaultdict
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from jitney import JitneyError, Session, Span
from jitney.model.ops.pallas.ops import pallas_ops
from support.data import TINY_MODELS, tiny_folder
from support.pallas import ALL, sampled_unless_all
from support.sessions import ids, session_of, tiny
from support.speculation import Scripted
from support.taps import POSITIONS, references, sampled

START = 7  # a prompt of one token needs no prefill, which would be one more program for each batch
TURN = {"max_tokens": POSITIONS, "ignore_eos": True, "logprobs": True}
FOUR_DRAFTS = "max_draft=4,adaptive=0,throughput_gate=0"


def tokens_and_logprobs(name):
    return json.loads((tiny_folder(name) / "tokens.json").read_text()), np.load(tiny_folder(name) / "logprobs.npy")


def scored_logits(session, sequence):
    rows = []
    session.forget_prefix()
    session.score(sequence, on_logits=lambda _, logits: rows.append(logits))
    return np.stack(rows)


def last_of(session, rows):
    """The turn after START in the last row of a batch, and the logits that followed each of its beginnings."""
    seen = defaultdict(list)

    def note(logits, tokens, length):
        seen[tuple(tokens[:length].tolist())].append(np.array(logits))

    def watch(logits, tokens, length):
        jax.debug.callback(note, logits, tokens, length)
        return logits

    session.forget_prefix()
    with session.batch(rows, processors=[watch]) as batch:
        jobs = [batch.submit([START + row], **TURN) for row in reversed(range(rows))]
        while batch:
            batch.step()
    jax.effects_barrier()
    turn = jobs[-1].turn
    return turn, [seen[(START, *turn.tokens[:count])] for count in range(len(turn.tokens))]


@pytest.mark.parametrize("name", sampled_unless_all(TINY_MODELS, "gpt-oss"))
def test_tiny_models_match_transformers(name):
    session, (tokens, expected) = session_of(name, backend="pallas"), tokens_and_logprobs(name)
    np.testing.assert_allclose(log_softmax(scored_logits(session, tokens), -1), expected[:-1], rtol=0, atol=1e-4)
    assert session.route.backend == "pallas" and session.shape_invariant


@pytest.mark.parametrize(
    ("name", "precision"),
    sampled_unless_all([*((name, "exact") for name in TINY_MODELS), ("qwen35moe", "fast")], ("llama", "fast")),
)
def test_logits_have_the_same_bits_decoded_in_any_batch_verified_or_scored(name, precision):
    session = session_of(name, backend="pallas", precision=precision)
    found = {f"decoded among {rows}": last_of(session, rows) for rows in ((1, 2, 8, 64) if ALL else (1, 64))}
    answer = found["decoded among 1"][0].tokens
    text, lengths = np.array([START, *answer, *ids(95 - len(answer))], np.int32), np.arange(96, dtype=np.int32)
    options = {"draft": Scripted(text, np.full_like(text, 4), (lengths + 3) % 7), "spec": FOUR_DRAFTS}
    found["verified among 5"] = last_of(session_of(name, backend="pallas", precision=precision, **options), 5)
    assert found["verified among 5"][0].speculation.accepted > 4

    scored = scored_logits(session_of(name, backend="pallas", precision=precision), text.tolist())[: len(answer)]
    assert np.isfinite(scored).all()
    for way, (turn, logits) in found.items():
        assert turn.tokens == answer, way
        for expected, (first, *_) in zip(scored, logits, strict=True):
            np.testing.assert_array_equal(first, expected, err_msg=way)


@pytest.mark.parametrize("name", sampled_unless_all(["qwen35moe", "deepseek2", "gpt2"], "llama"))
def test_taps_match_transformers_and_change_no_bit(name):
    session, (tokens, _), expected = session_of(name, backend="pallas"), tokens_and_logprobs(name), references(name)
    unchanged = {tap: lambda x, _: x for tap in ("blocks.*.hook_mlp_out", "blocks.*.hook_attn_out")}
    run = session.forward(tokens[:POSITIONS], capture="*", edits=unchanged)
    for tap, (_, sample) in expected.items():
        found = sampled(np.asarray(run.activations[tap]))
        np.testing.assert_allclose(found, sample, rtol=0, atol=1e-4 * np.abs(sample).max(), err_msg=tap)
    np.testing.assert_array_equal(run.logits, scored_logits(session, tokens)[:POSITIONS])


@pytest.mark.parametrize("name", sampled_unless_all(["llama", "qwen35moe"]))
def test_a_mesh_matches_transformers_and_keeps_the_bits(name):
    session = Session(tiny(name), backend="pallas", precision="exact", mesh="data=2,model=2")
    tokens, expected = tokens_and_logprobs(name)
    turn = session.generate_many([ids(1), ids(1, seed=1), tokens[:20]], **TURN)[-1]
    session.forget_prefix()
    scores, again = session.score_many([tokens[:34], Span(tokens[:20] + turn.tokens, 20)])
    np.testing.assert_allclose(scores.token_logprobs, expected[np.arange(33), tokens[1:34]], rtol=0, atol=1e-4)
    assert again.token_logprobs.tolist() == turn.token_logprobs and session.shape_invariant


@pytest.mark.parametrize(
    ("device", "message"),
    [
        (SimpleNamespace(platform="gpu", compute_capability="8.0", device_kind="NVIDIA A100"), "Hopper .* NVIDIA A100"),
        (SimpleNamespace(platform="tpu", device_kind="TPU v4"), "v5 or later, and this is TPU v4"),
    ],
)
def test_a_device_that_the_kernels_do_not_suit_is_refused(device, message):
    with pytest.raises(JitneyError, match=message):
        pallas_ops("exact", device)
