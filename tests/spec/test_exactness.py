"""Speculation through a session gives what plain decoding gives."""

from dataclasses import replace
from functools import cache

import jax.numpy as jnp
import numpy as np
import pytest

from jitney import Session, load
from jitney.engine.generation.bursts import Bursts
from support.backends import needs_native
from support.data import real_model
from support.speculation import PROMPT, blurred, resized, scripted, tiny

pytestmark = needs_native

LONG = {"max_tokens": 90, "ignore_eos": True, "logprobs": True}
SAMPLED = {"temperature": 0.9, "top_k": 50, "top_p": 0.95, "repeat_penalty": 1.2, "seed": 5}
PROMPTS = [PROMPT, PROMPT[:3], PROMPT * 8, [5], PROMPT[::-1], PROMPT * 8]
EAGER = "throughput_gate=0,min_yield=0,adaptive=0"
NAPS = "yield_rounds=3,min_yield=15,gate_reprobe=4"


@cache
def plain(name="llama"):
    return Session(tiny(name))


def outcome(turn):
    return turn.tokens, turn.text, turn.finish_reason, turn.token_logprobs, turn.sampling_logprobs


def is_mixed(turn):
    return 0 < turn.speculation.accepted < turn.speculation.drafted


@pytest.mark.parametrize("draft", ["lookup", "model"])
def test_greedy_equals_plain_with_and_without_penalties(draft):
    session = Session(tiny(), draft=blurred(tiny()) if draft == "model" else draft, spec="throughput_gate=0")
    turns = [session.generate(PROMPT, repeat_penalty=penalty, **LONG) for penalty in (1, 0.9)]
    for turn, penalty in zip(turns, (1, 0.9), strict=True):
        assert outcome(turn) == outcome(plain().generate(PROMPT, repeat_penalty=penalty, **LONG))
        assert is_mixed(turn)
        assert turn.speculation.rounds + turn.speculation.accepted == 90
    assert turns[0].tokens != turns[1].tokens


@pytest.mark.parametrize("settings", [{}, SAMPLED], ids=["greedy", "sampled"])
@pytest.mark.parametrize("spec", ["", EAGER, NAPS])
def test_coupled_batches_equal_plain(settings, spec):
    options = {"batch_size": 4, **LONG, **settings}
    turns = Session(tiny(), draft=blurred(tiny()), verify="coupled", spec=spec).generate_many(PROMPTS, **options)
    assert list(map(outcome, turns)) == list(map(outcome, plain().generate_many(PROMPTS, **options)))
    # The gate is on in two of these, so only each row's first rounds are sure to draft.
    assert is_mixed(turns[0])


def test_rejection_gives_one_text_at_any_burst_size_alone_or_batched(monkeypatch):
    found, spec, options = [], "yield_rounds=6,min_yield=2,gate_reprobe=4", {**LONG, **SAMPLED, "max_tokens": 60}
    for rounds in (1, 3, 50):
        monkeypatch.setattr(Bursts, "steps", lambda *_, rounds=rounds: np.int32(rounds))
        session = Session(tiny(), draft=blurred(tiny()), spec=spec)
        batched = session.generate_many(PROMPTS, batch_size=4, **options)
        alone = [
            session.generate(prompt, **options | {"seed": turn.seed})
            for prompt, turn in zip(PROMPTS, batched, strict=True)
        ]
        assert all(map(is_mixed, alone))
        assert any(turn.speculation.rounds > turn.speculation.drafting_rounds + 4 for turn in alone)
        found += [[(outcome(turn), turn.speculation) for turn in turns] for turns in (batched, alone)]
    assert all(other == found[0] for other in found)


@pytest.mark.parametrize("settings", [{}, SAMPLED], ids=["greedy", "sampled"])
@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_a_model_drafting_for_itself_is_always_right_also_after_rests(name, settings):
    session = Session(tiny(name), draft=tiny(name), spec=f"{NAPS},throughput_gate=0")
    counts = session.generate(PROMPT, **LONG, **settings).speculation
    assert counts.accepted == counts.drafted > 30
    assert counts.rounds - counts.drafting_rounds >= 4 + 8 + 16


def test_a_stop_token_inside_an_accepted_block_ends_the_turn():
    session = Session(tiny(), draft=tiny(), spec=EAGER)
    options = {"repeat_penalty": 5, "ignore_eos": True}
    tokens = plain().generate(PROMPT, max_tokens=6, **options).tokens
    assert len(set(tokens)) == 6
    for index, token in enumerate(tokens):
        turn = session.generate(PROMPT, stop_tokens=[token], **options)
        assert (turn.tokens, turn.finish_reason) == (tokens[: index + 1], "stop")
        assert turn.speculation.accepted == turn.speculation.drafted == [1, 2, 3, 4, 4, 5][index]


def test_a_stop_string_inside_an_accepted_block_ends_the_turn():
    text = plain().generate(PROMPT, **LONG).text
    options = {"stop": [text[4:7]], **LONG}
    turn = Session(tiny(), draft=tiny(), spec=EAGER).generate(PROMPT, **options)
    assert outcome(turn) == outcome(plain().generate(PROMPT, **options))
    assert turn.finish_reason == "stop"


def test_the_budget_is_met_exactly():
    session, tokens = Session(tiny(), draft=tiny(), spec=EAGER), plain().generate(PROMPT, **LONG).tokens
    for budget in range(8):
        turn = session.generate(PROMPT, max_tokens=budget, ignore_eos=True)
        assert (turn.tokens, turn.finish_reason) == (tokens[:budget], "length")
        assert turn.speculation.rounds == -(-budget // 5)


def test_a_draft_with_a_wider_head_and_a_shorter_context():
    session = Session(tiny(), draft=resized(tiny(), 448, context_length=32), context=64, spec=EAGER)
    for prompt, accepted in ((PROMPT, 11), (PROMPT * 2, 0)):
        turn = session.generate(prompt, max_tokens=None, ignore_eos=True)
        assert turn.tokens == plain().generate(prompt, max_tokens=64 - len(prompt), ignore_eos=True).tokens
        assert (turn.finish_reason, turn.speculation.accepted, turn.speculation.rejected) == ("context", accepted, 0)
    assert "the draft's context is 32 tokens" in session.notices[-1]


def test_a_target_with_a_wider_head():
    wide, prompt = resized(tiny(), 448), [447, *PROMPT]
    turn = Session(wide, draft=tiny(), verify="coupled", spec=EAGER).generate(prompt, **LONG, **SAMPLED)
    assert outcome(turn) == outcome(Session(wide).generate(prompt, **LONG, **SAMPLED))
    assert is_mixed(turn) and max(turn.tokens) >= 384


@pytest.mark.parametrize("name", ["gemma3", "qwen35"])
@pytest.mark.parametrize(("rounds", "accepted"), [([(4, 0)], 0), ([(4, 3), (0, 0), (4, 0)], 45)])
def test_rejected_tokens_leave_no_trace_in_a_window_or_a_recurrent_state(name, rounds, accepted):
    expected = plain(name).generate(PROMPT, **LONG)
    turn = Session(tiny(name), draft=scripted(expected.tokens, rounds), spec=EAGER).generate(PROMPT, **LONG)
    assert outcome(turn) == outcome(expected)
    assert turn.speculation.accepted == accepted


def test_a_recurrent_draft_rolls_back_too():
    """Its proposals are those of a draft that starts afresh at every round."""
    draft, expected = blurred(tiny("qwen35"), 0.05), plain("qwen35").generate(PROMPT, **LONG | {"max_tokens": 40})
    fresh, made, accepted = Session(draft), 0, 0
    while made < 39:
        fresh.forget_prefix()
        guess = fresh.generate(PROMPT + expected.tokens[:made], max_tokens=min(4, 39 - made), ignore_eos=True).tokens
        right = int(np.cumprod(np.equal(guess, expected.tokens[made : made + len(guess)])).sum())
        made, accepted = made + right + 1, accepted + right
    turn = Session(tiny("qwen35"), draft=draft, spec=EAGER).generate(PROMPT, **LONG | {"max_tokens": 40})
    assert outcome(turn) == outcome(expected)
    assert is_mixed(turn) and turn.speculation.accepted == accepted


def test_processors_see_the_drafts_before_them_and_alternatives_are_the_targets():
    def count_up(logits, tokens, length):
        return jnp.where(jnp.arange(len(logits)) == tokens[length - 1] + 1, 0.0, -jnp.inf)

    session = Session(tiny(), draft=blurred(tiny()), spec=EAGER)
    turn = session.generate([10, 20], max_tokens=20, top_logprobs=2, processors=[count_up])
    assert turn.tokens == list(range(21, 41))
    assert turn.speculation.rounds == 4
    for length in (0, 3, 19):
        assert turn.top_logprobs[length][0] == tuple(
            getattr(plain().generate([10, 20, *turn.tokens[:length]], max_tokens=1, logprobs=True), name)[0]
            for name in ("tokens", "token_logprobs")
        )


def test_a_broken_draft_proposes_nothing():
    weights = tiny().weights
    norm = {name: np.full_like(leaf, np.nan) for name, leaf in weights["output_norm"].items()}
    turn = Session(tiny(), draft=replace(tiny(), weights=weights | {"output_norm": norm})).generate(PROMPT, **LONG)
    assert outcome(turn) == outcome(plain().generate(PROMPT, **LONG))
    assert (turn.speculation.drafted, turn.speculation.acceptance_rate) == (0, 1)


@pytest.mark.parametrize("draft", ["lookup", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_models_equal_plain_in_batches_with_the_gate_on(draft):
    model = load(real_model("HuggingFaceTB/SmolLM2-360M-Instruct"))
    session = Session(model, draft=draft if draft == "lookup" else load(real_model(draft)), verify="coupled")
    prompts = ["def fibonacci(n):", "One fish, two fish, red fish, blue fish. One fish,", "The capital of Peru"]
    for settings in ({}, SAMPLED):
        options = {**LONG, "max_tokens": 48, **settings}
        turns = session.generate_many(prompts, **options)
        assert list(map(outcome, turns)) == list(map(outcome, Session(model).generate_many(prompts, **options)))
        assert settings or any(map(is_mixed, turns))
