"""Batched generation."""

import signal
from itertools import pairwise

import pytest

import jitney
from jitney.engine.generation import bursts
from support.backends import needs_native
from support.sessions import cache_of, ids, session_of, tiny

SAMPLED = {"max_tokens": 24, "temperature": 1.0, "top_p": 0.9, "repeat_penalty": 1.2, "stop": "e", "logprobs": True}


@needs_native
def test_each_row_equals_its_prompt_alone():
    prompts = [ids(length, length) for length in (1, 140, 17, 5, 64)]
    ended = {}
    turns = session_of().generate_many(prompts, n=2, batch_size=4, seed=0, on_turn=ended.__setitem__, **SAMPLED)
    assert ended == dict(enumerate(turns)) and len({turn.seed for turn in turns}) == 10
    assert {turn.finish_reason for turn in turns} == {"stop", "length"}
    for index, turn in enumerate(turns):
        alone = session_of().generate(prompts[index // 2], seed=turn.seed, **SAMPLED)
        assert (turn.text, turn.tokens, turn.token_logprobs) == (alone.text, alone.tokens, alone.token_logprobs)
    fewer = session_of().generate_many(prompts[:2], batch_size=1, seed=0, **SAMPLED)
    assert [turn.tokens for turn in fewer] == [turns[0].tokens, turns[2].tokens]


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_samples_of_one_prompt_share_its_pages(architecture):
    session = session_of(architecture)
    with session.batch(4) as batch:
        jobs = [batch.submit(ids(100), max_tokens=10, temperature=1, seed=seed, ignore_eos=True) for seed in range(4)]
        batch.step(), batch.step()
        assert cache_of(session).pages.used == 6 + 4
        while batch:
            batch.step()
    assert [job.turn.reused for job in jobs] == [0, 99, 99, 99] and session.batched_prefills == 1


def test_a_finished_row_is_refilled_while_the_others_go_on(monkeypatch):
    monkeypatch.setattr(bursts, "BURST_S", 1e-9)  # in one long burst, the last two would end together
    with session_of().batch(4) as batch:
        jobs = [batch.submit(ids(5, n), max_tokens=n, ignore_eos=True) for n in (100, 2, 2, 2, 3)]
        order = []
        while batch:
            order += batch.step()
    assert order[-2:] == [jobs[4], jobs[0]]


def test_on_xla_the_clock_does_not_decide_when_rows_join(monkeypatch):
    seen = []
    for seconds in (1e-9, 1e3):
        monkeypatch.setattr(bursts, "BURST_S", seconds)
        with session_of(backend="xla").batch(2) as batch:
            jobs, progress = [batch.submit(ids(1, n), max_tokens=n, ignore_eos=True) for n in (14, 3, 12)], []
            while batch:
                batch.step()
                progress.append([len(job.generated) for job in jobs])
        seen.append(progress)
    assert seen[0] == seen[1] and seen[0][-1] == [14, 3, 12]


@needs_native
@pytest.mark.parametrize("draft", [None, pytest.param("llama", marks=pytest.mark.exhaustive)])
def test_a_stream_goes_on_while_a_long_prompt_is_prefilled(monkeypatch, draft):
    monkeypatch.setattr(bursts, "BURST_S", 1e-9)
    with session_of(draft=draft and tiny(draft), spec=draft and "throughput_gate=0").batch(4) as batch:
        stream = batch.submit(ids(5), max_tokens=60, ignore_eos=True)
        while not stream.generated:
            batch.step()
        long, counts = batch.submit(ids(400, 1), max_tokens=3), [len(stream.generated)]
        while not long.generated:
            batch.step()
            counts.append(len(stream.generated))
    assert len(counts) > 4 and all(later > earlier for earlier, later in pairwise(counts))
    assert stream.turn.tokens == session_of().generate(ids(5), max_tokens=counts[-1], ignore_eos=True).tokens


def test_a_bad_prompt_is_named_before_anything_runs():
    session = session_of(context=32)
    with pytest.raises(jitney.JitneyError, match="prompt 1 has 40 tokens"):
        session.generate_many([ids(5), ids(40)])
    assert session.batched_prefills == 0 and session.generate_many([]) == []


def test_ctrl_c_keeps_what_is_done():
    turns = session_of().generate_many(
        [ids(5)],
        n=300,
        batch_size=1,
        max_tokens=3,
        on_turn=lambda index, _: index or signal.raise_signal(signal.SIGINT),
    )
    assert [turn.finish_reason for turn in turns] == ["length"] + ["cancelled"] * 299


@needs_native
def test_a_failing_callback_ends_only_its_own_row():
    with session_of().batch(4) as batch:
        failing, other = batch.submit(ids(5), on_token=lambda _: 1 / 0), batch.submit(ids(6), max_tokens=9)
        with pytest.raises(ZeroDivisionError):
            while batch:
                batch.step()
        while batch:
            batch.step()
    assert failing.turn.finish_reason == "cancelled"
    assert other.turn.tokens == session_of().generate(ids(6), max_tokens=9).tokens
