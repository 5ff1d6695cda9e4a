"""Longest-match lookup, and trimmed draft models."""

import jax
import numpy as np
import pytest

from jitney import Session
from jitney.model.ops.xla import XlaOps
from jitney.spec import Request
from jitney.spec.suffix import GAP, EarlierTurns, SuffixLookup
from jitney.spec.trimming import trimmed
from support import sessions
from support.backends import FASTEST, make_ops, needs_native
from support.speculation import PROMPT, blurred, tiny

SAMPLED = {"max_tokens": 60, "temperature": 1.0, "seed": 1, "ignore_eos": True, "logprobs": True}


def searched(earlier, own, most):
    text, best = [*earlier, GAP, *own], (0, 0)
    for start in (at for at, token in enumerate(text) if token != GAP):
        match = 0
        while match < min(32, len(own), start) and text[start - match - 1] == own[-match - 1]:
            match += 1
        best = max(best, (match, start))
    following = [*text[best[1] :], GAP]
    return following[: min(best[0] and 2 * best[0] - 1, 3 + best[0] // 4, most, following.index(GAP))]


def test_drafts_follow_the_latest_longest_match():
    random = np.random.default_rng(0)
    earlier, tokens, lengths = random.integers(-1, 4, 300), random.integers(0, 5, (50, 60)), random.integers(1, 61, 50)
    earlier[:240], lengths[:4], room = tokens[:4].ravel(), (45, 9, 17, 22), random.integers(5, 12, 50)
    room[:4] = 11

    def propose(drafter):
        return drafter.propose(Request(tokens, lengths, 0 * room, 10, 5, XlaOps(), None, (), 0, room), None)[0]

    draft = jax.device_get(jax.jit(propose)(SuffixLookup(earlier, 1, 9)))
    expected = [searched(earlier, tokens[row, :n].tolist(), min(9, room[row])) for row, n in enumerate(lengths)]
    assert [row[:count].tolist() for row, count in zip(draft.tokens, draft.counts, strict=True)] == expected
    assert len(set(map(len, expected))) > 5


@pytest.mark.parametrize(
    ("draft", "spec"),
    [
        ("suffix", "max_draft=2"),
        ("suffix", "min_confidence=0.5"),
        ("lookup", "max_copy=2"),
        ("lookup", "draft_vocab=9"),
    ],
)
def test_a_setting_that_the_drafter_does_not_read_gets_a_notice(draft, spec):
    (notice,) = (notice for notice in Session(tiny(), draft=draft, spec=spec).route.notices if "no effect" in notice)
    assert notice.startswith(spec.partition("=")[0])


@needs_native
@pytest.mark.parametrize(("spec", "rows", "gated"), [(None, 1, False), (None, 2, True), ("throughput_gate=1", 1, True)])
def test_one_rows_copies_are_gated_only_on_request(spec, rows, gated):
    session = Session(tiny(), draft="suffix", spec=spec)
    gate = session._engine.step("fast", lambda runner: session._speculator._gate(runner, dict.fromkeys(range(rows))))
    assert (gate is not None) == gated


def test_a_chats_history_is_remembered_once():
    turns = EarlierTurns()
    for turn in (range(100), range(105), range(50), [7, 7]):
        turns.add(turn)
    assert turns.tokens[turns.tokens != GAP].tolist() == [*range(100), *range(68, 105), 7, 7]


@needs_native
@pytest.mark.parametrize("draft", ["suffix", pytest.param("model", marks=pytest.mark.exhaustive)])
def test_an_earlier_turn_is_copied_and_the_text_is_plain_samplings(draft):
    options = {"draft": "suffix", "spec": "throughput_gate=0"}
    if draft == "model":
        options = {"draft": blurred(tiny(), 0.5), "spec": "throughput_gate=0,copy_match=4,draft_vocab=200"}
    plain, session = Session(tiny()).generate(PROMPT, **SAMPLED), Session(tiny(), **options)
    first, second = (session.generate(PROMPT, **SAMPLED) for _ in range(2))
    session.forget_prefix()
    third = session.generate(PROMPT, **SAMPLED)
    with session.batch(4) as batch:
        jobs = [batch.submit(prompt, **SAMPLED) for prompt in (PROMPT[:5], PROMPT)]
        while batch:
            batch.step()
    for turn in (first, second, third, jobs[1].turn):
        assert (turn.tokens, turn.token_logprobs) == (plain.tokens, plain.token_logprobs)
    assert second.reused and second.speculation.rounds == 6  # of 11 tokens each
    assert third.speculation == first.speculation and first.speculation.rounds > 20
    assert first.speculation.accepted or draft == "suffix"


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_a_trimmed_model_has_the_same_logits_for_its_ids(dtype):
    model, ops = sessions.tiny("llama", dtype), make_ops(FASTEST)
    short, ids = trimmed(model, 40, [383])
    assert ids.tolist() == [*range(48), *range(368, 384)]
    hidden = np.random.default_rng(0).normal(size=(1, 2, 64)).astype(np.float32)
    whole, kept = (jax.jit(m.network().logits, static_argnums=0)(ops, m.weights, hidden) for m in (model, short))
    np.testing.assert_allclose(kept, np.asarray(whole)[..., ids], atol=1e-6)
