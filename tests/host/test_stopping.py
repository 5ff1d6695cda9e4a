"""Every way to end a turn early, and threads that share a session."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jitney.engine.device.runner import Runner
from support.backends import needs_native
from support.sessions import cache_of, ids, session_of

PROMPT = ids(20)
LONG = {"max_tokens": 100, "ignore_eos": True}


@pytest.fixture(scope="module")
def whole():
    return session_of().generate(PROMPT, **LONG).tokens


def interrupt(*_):
    signal.raise_signal(signal.SIGINT)


def raise_interrupt(_):
    raise KeyboardInterrupt


def set_from_another_thread(event):
    thread = threading.Thread(target=event.set)
    thread.start()
    thread.join()


@pytest.mark.parametrize(
    "end", [lambda _: False, lambda _: np.False_, set_from_another_thread, interrupt, raise_interrupt]
)
def test_an_ended_turn_returns_its_tokens_and_the_session_goes_on(end, whole):
    session, event, seen = session_of(), threading.Event(), []

    def on_token(token):
        seen.append(token.id)
        return end(event) if len(seen) == 5 else None

    turn = session.generate(PROMPT, on_token=on_token, cancel=event, **LONG)
    assert (turn.tokens, turn.finish_reason, seen) == (whole[:5], "cancelled", whole[:5])
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert session.generate(PROMPT, **LONG).tokens == whole


@pytest.mark.parametrize("end", [threading.Event.set, interrupt])
def test_a_turn_ends_between_prefill_chunks(end, monkeypatch):
    session, event, prefill = session_of(), threading.Event(), Runner.prefill
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "prefill", lambda *arguments: (prefill(*arguments), end(event))[0])
        turn = session.generate(ids(400), max_tokens=3, cancel=event)
    assert (turn.tokens, turn.finish_reason, session.batched_prefills) == ([], "cancelled", 1)
    again = session.generate(ids(400), max_tokens=3)
    assert again.reused == 128 and again.tokens == session_of().generate(ids(400), max_tokens=3).tokens


def test_a_deadline_ends_the_turn(monkeypatch, whole):
    clock = [0.0]
    monkeypatch.setattr("jitney.engine.generation.job.time.monotonic", lambda: clock[0])
    turn = session_of().generate(PROMPT, timeout=2.5, on_token=lambda _: clock.__setitem__(0, clock[0] + 1), **LONG)
    assert (turn.tokens, turn.finish_reason) == (whole[:3], "cancelled")


def test_a_failing_callback_or_an_abandoned_stream_leaks_nothing():
    session = session_of()
    with pytest.raises(ZeroDivisionError):
        session.generate(PROMPT, on_token=lambda _: 1 / 0, **LONG)
    next(session.stream(PROMPT, **LONG))
    closed = session.stream(PROMPT, **LONG)
    first = next(closed)
    closed.close()
    assert closed.turn.finish_reason == "cancelled" and closed.turn.text.startswith(first)
    session.forget_prefix()
    assert cache_of(session).pages.used == 0


@needs_native
@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_threads_on_one_session_take_turns(architecture):
    def work(session, index):
        prompt = PROMPT + ids(10 * index, index)
        session.forget_prefix()
        return session.generate(prompt, **LONG).tokens, session.score(prompt).logprob

    shared = session_of(architecture)
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda index: work(shared, index), range(9)))
    assert found == [work(session_of(architecture), index) for index in range(9)]
