"""Turns: admission, budgets, stops, sampling and timings."""

import time
from dataclasses import replace
from threading import Event
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jitney
from jitney import JitneyError
from jitney.engine.generation import bursts
from support.backends import BACKENDS, needs_native
from support.data import shared_file
from support.sessions import cache_of, compilations, ids, session_of, tiny

PROMPT = ids(20)
FREE = {"ignore_eos": True}


def logits_after(session, tokens, first):
    found = []
    session.score(jitney.Span(tokens, first), on_logits=lambda _, logits: found.append(logits))
    return np.array(found, np.float64)


def test_a_trained_model_gives_the_published_greedy_ids():
    session = jitney.Session(jitney.load(shared_file("stories260K-f32.gguf")), precision="exact")
    turn = session.generate([1], max_tokens=15)
    assert turn.tokens == [403, 407, 261, 378, 432, 383, 286, 261, 376, 298, 315, 421, 395, 317, 426]
    assert "".join(session.stream("Once upon a time", max_tokens=5)) == ", there was a little"


@pytest.mark.parametrize(("prompt", "count"), [("", 0), ([], 0), (ids(32), 32), (ids(50), 50)])
def test_a_prompt_without_room_is_refused_with_both_numbers(prompt, count):
    with pytest.raises(JitneyError, match=f"has {count} tokens; with a context of 32"):
        session_of(context=32).stream(prompt)


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([5, 384], {}, "token id is 384"),
        ([5, -1], {}, "token id is -1"),
        ([5, 1.5], {}, "token id is 1.5"),
        (b"bytes", {}, "not bytes"),
        (PROMPT, {"temperature": -1}, "temperature is -1"),
        (PROMPT, {"temperature": float("nan")}, "temperature is nan"),
        (PROMPT, {"top_p": 1.5}, "top_p is 1.5"),
        (PROMPT, {"max_tokens": -2}, "max_tokens is -2"),
        (PROMPT, {"seed": 2**64}, "seed is"),
        (PROMPT, {"stop": [""]}, "stop string"),
        (PROMPT, {"stop_tokens": [384]}, "token id is 384"),
        (PROMPT, {"stop": 5}, "stop is 5"),
        (PROMPT, {"stop_tokens": 384}, "token id is 384"),
        (PROMPT, {"timeout": "soon"}, "timeout is 'soon'"),
        (PROMPT, {"processors": ["greedy"]}, "a processor is .* not 'greedy'"),
        (PROMPT, {"temprature": 1}, "unknown setting 'temprature'"),
    ],
)
def test_bad_input_is_named(prompt, settings, message):
    with pytest.raises(JitneyError, match=message):
        session_of().generate(prompt, **settings)


@pytest.mark.parametrize(
    "options", [{"backend": "cuda"}, {"device": "tpu"}, {"precision": "half"}, {"threads": 0}, {"context": 10**6}]
)
def test_bad_session_options_are_named(options):
    with pytest.raises(JitneyError, match=str(*options.values())):
        session_of(**options)


@pytest.mark.parametrize("error", [RuntimeError("Unknown backend cpu"), AssertionError()])
def test_platforms_that_leave_out_the_cpu_are_refused_with_the_remedy(error, monkeypatch):
    model = tiny()
    monkeypatch.setattr(jax, "local_devices", Mock(side_effect=error))
    monkeypatch.setattr(jax, "config", Mock(jax_platforms="cuda"))
    with pytest.raises(JitneyError, match="JAX_PLATFORMS=cuda,cpu"):
        jitney.Session(model)


def test_budgets_are_exact_and_the_context_is_told_apart():
    session = session_of(context=28)
    whole = session.generate(PROMPT, max_tokens=None, **FREE)
    assert (len(whole.tokens), whole.finish_reason) == (8, "context")
    for budget in range(10):
        turn = session.generate(PROMPT, max_tokens=budget, **FREE)
        assert turn.tokens == whole.tokens[:budget]
        assert turn.finish_reason == ("length" if budget <= 8 else "context")


def test_a_turn_reserves_only_what_it_can_reach():
    session, held = session_of(), []
    session.generate(PROMPT, max_tokens=45, on_token=lambda _: held.append(cache_of(session).pages.used), **FREE)
    assert session.context == 65536 and set(held) == {4} and cache_of(session).pages.capacity == 32


def test_a_stop_token_ends_the_turn_but_is_input_in_the_prompt():
    session = session_of()
    free = session.generate(PROMPT, max_tokens=6, **FREE)
    for token in free.tokens:
        turn = session.generate(PROMPT, max_tokens=6, stop_tokens=[token, PROMPT[-1]], **FREE)
        assert turn.tokens == free.tokens[: free.tokens.index(token) + 1] and turn.finish_reason == "stop"
        assert turn.text == tiny().tokenizer.decode(turn.tokens[:-1])


def spell(tokens):
    def processor(logits, _, length):
        return jnp.where(jnp.arange(len(logits)) == jnp.array(tokens)[length - len(PROMPT)], 0, -jnp.inf)

    return processor


def test_text_stops_and_streams():
    session, tokenizer = session_of(), tiny().tokenizer
    spelled = [token for piece in "aé😀ENDb" for token in tokenizer.encode(piece)] + [tokenizer.eos_id]
    options = {"processors": [spell(spelled)]}
    for settings, text, count in [
        ({}, "aé😀ENDb", len(spelled)),
        ({"stop": "END"}, "aé😀", len(spelled) - 2),
        ({"stop": ["Dbc", "z"]}, "aé😀ENDb", len(spelled)),
    ]:
        stream = session.stream(PROMPT, **options, **settings)
        assert "".join(stream) == stream.turn.text == text
        assert (stream.turn.tokens, stream.turn.finish_reason) == (spelled[:count], "stop")
    cut = session.generate(PROMPT, max_tokens=len(spelled) - 3, stop="END", **options)
    assert (cut.text, cut.finish_reason) == ("aé😀EN", "length")
    assert len(session.generate(PROMPT, max_tokens=len(spelled) + 2, **options, **FREE).tokens) == len(spelled) + 2


def test_a_stop_string_that_spells_a_special_token_stops_there():
    start = tiny().tokenizer.control_id("<|im_start|>")
    turn = session_of().generate(PROMPT, stop="<|im_start|>", logit_bias={start: 100}, max_tokens=5)
    assert (turn.tokens, turn.text, turn.finish_reason) == ([start], "", "stop")


def test_messages_go_through_the_chat_template():
    messages = [{"role": "user", "content": "hi"}]
    expected = session_of().generate(
        "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n", max_tokens=4, parse_special=True
    )
    turn = session_of().generate(messages, max_tokens=4)
    assert (turn.prompt_tokens, turn.tokens) == (expected.prompt_tokens, expected.tokens)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_stages_run_in_order(backend):
    def favour(logits, tokens, length):
        return logits.at[tokens[length - 1]].add(2.0)

    session = session_of(backend=backend)
    settings = {"repeat_penalty": 1.7, "repeat_last_n": 8, "temperature": 0.7, "top_k": 30, "top_p": 0.8, "min_p": 0.1}
    turn = session.generate(PROMPT, max_tokens=40, seed=3, logprobs=True, processors=[favour], **settings, **FREE)
    tokens = PROMPT + turn.tokens
    for at, logits in enumerate(logits_after(session, tokens, len(PROMPT)), len(PROMPT)):
        assert turn.token_logprobs[at - len(PROMPT)] == pytest.approx(special.log_softmax(logits)[tokens[at]], abs=1e-4)
        seen = list(set(tokens[at - 8 : at]))
        logits[seen] = np.where(logits[seen] > 0, logits[seen] / 1.7, logits[seen] * 1.7)
        logits[tokens[at - 1]] += 2
        order = np.argsort(-logits)[:30]
        probs = special.softmax(logits[order] / 0.7)
        kept = (np.cumsum(probs) - probs < 0.8) & (probs >= 0.1 * probs[0])
        expected = dict(zip(order[kept], np.log(probs[kept] / probs[kept].sum()), strict=True))
        assert turn.sampling_logprobs[at - len(PROMPT)] == pytest.approx(expected[tokens[at]], abs=1e-4)


def test_seeds_repeat_whatever_the_bursts(monkeypatch):
    session, settings = session_of(), {"max_tokens": 80, "temperature": 1.0, **FREE}
    first = session.generate(PROMPT, **settings)
    assert session.generate(PROMPT, seed=first.seed + 2**32, **settings).tokens != first.tokens
    for seconds in (1e-9, 1e9):
        monkeypatch.setattr(bursts, "BURST_S", seconds)
        assert session.generate(PROMPT, seed=first.seed, **settings).tokens == first.tokens


@pytest.mark.parametrize(
    "watcher", [{}, {"on_token": id}, {"stop": "never"}, {"timeout": 600}, {"cancel": Event()}, None]
)
@pytest.mark.parametrize(("step_s", "watched", "unwatched"), [(0.05, 1, 4), (0.0125, 4, 8), (0.05 / 12, 12, 12)])
def test_bursts_are_long_only_when_nobody_is_waiting(monkeypatch, watcher, step_s, watched, unwatched):
    session, decode, counts = session_of(), bursts.Bursts.decode, []
    session._engine.step_s = Mock(get=lambda *_: step_s, __setitem__=Mock())

    def counted(*arguments):
        burst = decode(*arguments)
        counts.append(int(burst.counts[0]))
        return burst

    monkeypatch.setattr(bursts.Bursts, "decode", counted)
    if watcher is None:
        list(session.stream(PROMPT, max_tokens=25, **FREE))
    else:
        session.generate(PROMPT, max_tokens=25, **watcher, **FREE)
    steps = unwatched if watcher == {} else watched
    assert counts == [1] + [steps] * (24 // steps)


def test_top_k_one_is_greedy():
    greedy = session_of().generate(PROMPT, max_tokens=12, **FREE).tokens
    assert session_of().generate(PROMPT, max_tokens=12, temperature=5, top_k=1, **FREE).tokens == greedy
    assert session_of().generate(PROMPT, max_tokens=12, temperature=5, top_p=0, **FREE).tokens == greedy


@needs_native
@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_generated_logprobs_equal_scored_ones_bit_for_bit(precision):
    session = session_of(precision=precision)
    turn = session.generate(PROMPT, max_tokens=30, temperature=1, seed=1, logprobs=True, top_logprobs=3, **FREE)
    scores = session_of(precision=precision).score(jitney.Span(PROMPT + turn.tokens, len(PROMPT)), top_logprobs=3)
    assert turn.token_logprobs == scores.token_logprobs.tolist()
    np.testing.assert_array_equal(turn.top_logprobs, np.stack([scores.top_ids, scores.top_logprobs], axis=-1))


def test_lengths_and_settings_compile_nothing_after_one_turn():
    session = jitney.Session(tiny("qwen2"), context=200)
    session.prepare_turn(ids(7))
    with compilations() as compiled:
        for length in range(1, 101):
            settings = {"temperature": length / 50, "top_k": length, "top_p": length / 100, "repeat_penalty": 1.1}
            turn = session.generate(
                ids(length, length % 3), max_tokens=length % 5 + 1, stop_tokens=[length], **settings
            )
            assert turn.timings.compile_s == 0
    assert compiled == []
    with compilations() as compiled:
        session.generate(PROMPT, max_tokens=1, processors=[lambda logits, *_: logits])
    assert compiled


def test_each_verb_has_its_default_precision():
    session = jitney.Session(tiny())
    assert session.generate(PROMPT, max_tokens=1).route.precision == "fast"
    assert session.score(PROMPT).logprob == session_of().score(PROMPT).logprob
    assert session.route.precision == "exact"


def test_prefill_is_timed_apart_from_compiling_and_callbacks():
    session, called = session_of(), []
    before = time.perf_counter()
    turn = session.generate(ids(300), max_tokens=2, on_token=lambda _: called.append(time.perf_counter()))
    t = turn.timings
    assert before < t.prefill_started < t.prefill_ended < called[0]
    assert 0 < t.prefill_s <= t.prefill_ended - t.prefill_started
    assert session.batched_prefills == 3


@pytest.mark.parametrize("backend", BACKENDS)
def test_nan_logits_are_an_error_and_never_text(backend):
    model, delivered = tiny(), []
    weights = model.weights | {"output_norm": jax.tree.map(lambda x: x * np.nan, model.weights["output_norm"])}
    session = jitney.Session(replace(model, weights=weights), precision="exact", backend=backend)
    for verb in (lambda: session.generate(PROMPT, on_token=delivered.append), lambda: session.score(PROMPT)):
        with pytest.raises(jitney.ComputeError, match="NaN"):
            verb()
    assert delivered == []


def test_processors_that_leave_nothing_are_an_error():
    with pytest.raises(JitneyError, match="no token to choose"):
        session_of().generate(PROMPT, processors=[lambda logits, *_: logits - jnp.inf])
    with pytest.raises(JitneyError, match="a processor returned shape"):
        session_of().generate(PROMPT, processors=lambda logits, *_: logits[1:])
