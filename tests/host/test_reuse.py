"""Prefix reuse and checkpoints: every result equals a cold session's."""

import random

import jax
import pytest

import jitney
from jitney.engine.cache.pages import Pages
from jitney.engine.device.runner import Runner
from support.backends import needs_native
from support.sessions import cache_of, ids, session_of

pytestmark = needs_native
SETTINGS = {"max_tokens": 9, "temperature": 1.0, "seed": 5, "logprobs": True, "ignore_eos": True}


def checked(session, prompt, **settings):
    """A turn, after comparing it bit for bit with a cold session's."""
    turn = session.generate(prompt, **SETTINGS | settings)
    cold = jitney.Session(session.model, precision="exact").generate(prompt, **SETTINGS | settings)
    assert (turn.text, turn.tokens, turn.token_logprobs) == (cold.text, cold.tokens, cold.token_logprobs)
    assert cold.reused == 0
    return turn


def fail_after_running(patch, calls):
    run, left = Runner.run, iter(range(calls, -1, -1))

    def failing(*arguments, **options):
        result = run(*arguments, **options)
        if not next(left):
            raise jax.errors.JaxRuntimeError("INTERNAL: injected")
        return result

    patch.setattr(Runner, "run", failing)


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "qwen35"])
@pytest.mark.parametrize("seed", range(3))
def test_random_sequences_of_turns(architecture, seed, monkeypatch):
    rng, session, prompt, reply, reused = random.Random(seed), session_of(architecture), ids(30), [], 0
    for _ in range(40):
        action = rng.choice(["extend", "extend", "edit", "repeat", "shorten", "cancel", "stop", "fail", "forget"])
        fresh, settings = ids(rng.randint(1, 20), rng.randrange(1000)), {}
        if action == "extend":
            prompt = (prompt + reply + fresh)[:200]
        elif action == "edit":
            at = rng.randrange(len(prompt))
            prompt = [*prompt[:at], fresh[0], *prompt[at + 1 :]]
        elif action == "shorten":
            prompt = prompt[: rng.randint(1, len(prompt))]
        elif action == "cancel":
            settings = {"on_token": lambda token: token.id % 3 != 0, "max_tokens": 40}
        elif action == "stop":
            settings = {"stop": list("aeiou"), "max_tokens": 40}
        elif action == "forget":
            session.forget_prefix()
        elif action == "fail":
            with monkeypatch.context() as patch, pytest.raises(jitney.ComputeError, match="injected"):
                fail_after_running(patch, rng.randrange(2))
                session.generate(prompt + fresh, **SETTINGS)
        turn = checked(session, prompt, **settings)
        assert turn.reused == 0 or action not in ("fail", "forget")
        reply, reused = turn.tokens, reused + turn.reused
    assert reused > 200
    session.forget_prefix()
    assert cache_of(session).pages.used == 0


@pytest.mark.parametrize(("architecture", "shorter"), [("llama", 28), ("gemma3", 28), ("qwen35", 0)])
def test_a_full_hit_and_a_shorter_prompt(architecture, shorter):
    session = session_of(architecture)
    assert [checked(session, ids(30)[:length]).reused for length in (30, 30, 29)] == [0, 29, shorter]


def test_a_sliding_window_still_holds_its_prefix():
    session = session_of("gemma3")
    checked(session, ids(60))
    assert checked(session, ids(60)[:10] + ids(5, 1)).reused == 10


def test_an_edited_reply_resumes_where_the_history_ended():
    session, question = session_of("qwen35"), [{"role": "user", "content": "Which way to the station?"}]
    history = session.model.tokenizer.encode_chat(question).history
    checked(session, question)
    edited = [*question, {"role": "assistant", "content": "Left."}, {"role": "user", "content": "Far?"}]
    assert [checked(session, messages).reused for messages in (question, edited)] == [history, history]


def test_a_checkpoint_over_rewritten_positions_is_dropped():
    session, other = session_of("qwen35"), [7, *ids(30)[1:]]
    assert [checked(session, prompt).reused for prompt in (ids(30), other, ids(30))] == [0, 0, 0]


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_a_growing_conversation_prefills_only_its_new_tokens(architecture):
    session, prompt = session_of(architecture), []
    for index in range(10):
        turn = checked(session, prompt + ids(12, index))
        assert turn.reused == max(0, len(prompt) - 1)
        prompt += ids(12, index) + turn.tokens


def test_the_pool_grows_under_a_held_prefix():
    session = session_of()
    checked(session, ids(500))
    assert checked(session, ids(500) + ids(30, 1)).reused == 500
    assert cache_of(session).pages.capacity == 64


def test_running_out_of_pages_changes_nothing():
    pages = Pages()
    pages.grow(3)
    held = pages.take(2)
    with pytest.raises(jitney.ComputeError, match="2 are needed and 1 are free"):
        pages.take(2)
    assert held + pages.take(1) == [0, 1, 2]
