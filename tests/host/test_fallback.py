"""The guard and the fallback, with a second virtual device standing in for an accelerator."""

import itertools
import threading

import jax
import numpy as np
import pytest

import jitney
from jitney import witness
from jitney.engine.device import guard, placement
from jitney.engine.device.placement import Placement
from jitney.engine.device.runner import Runner
from jitney.model.ops.xla import XlaOps
from support.sessions import ids, session_of, tiny

PROMPT = ids(300)
SETTINGS = {"max_tokens": 100, "ignore_eos": True}


@pytest.fixture(scope="module")
def undisturbed():
    return session_of(device="cpu").generate(PROMPT, **SETTINGS)


@pytest.fixture(autouse=True)
def accelerator(monkeypatch):
    monkeypatch.setattr(placement, "preferred_device", lambda: jax.devices()[1])


def fail(monkeypatch, program, call, error):
    """Makes the accelerator's `call`th run of `program` consume its cache and then fail."""
    run, calls = Runner.run, itertools.count(1)

    def failing(runner, function, *arguments, **options):
        result = run(runner, function, *arguments, **options)
        if not runner.placement.is_host and function.__name__ == program and next(calls) == call:
            runner.cache.arrays.keys["attention"].delete()
            raise error
        return result

    monkeypatch.setattr(Runner, "run", failing)


def test_a_failed_pallas_device_does_not_give_way_to_the_interpreter(monkeypatch, undisturbed):
    put = Placement.put

    def failing(self, weights):
        if not self.is_host:
            raise MemoryError
        return put(self, weights)

    monkeypatch.setattr(Placement, "put", failing)
    turn = session_of(backend="pallas").generate(PROMPT, **SETTINGS)
    assert (turn.tokens, turn.route.backend) == (undisturbed.tokens, undisturbed.route.backend)


def test_a_healthy_accelerator_serves_and_is_judged_once(monkeypatch, undisturbed):
    judge, probes = guard.judge, []
    monkeypatch.setattr(guard, "judge", lambda *arguments: (probes.append(arguments[2]), judge(*arguments)))
    session = session_of()
    session.prepare_turn(PROMPT, **SETTINGS)
    assert [len(probe) for probe in probes] == [16]
    turn = session.generate(PROMPT, **SETTINGS)
    assert (turn.tokens, turn.route.device, turn.route.backend) == (undisturbed.tokens, "cpu:1", "xla")
    assert len(probes) == 1 and not turn.route.notices


@pytest.mark.parametrize(
    ("program", "error"),
    [
        ("prefill", jax.errors.JaxRuntimeError("INTERNAL: injected")),
        ("decode", jax.errors.JaxRuntimeError("INTERNAL: injected")),
        ("decode", ValueError("RESOURCE_EXHAUSTED: injected")),
    ],
)
def test_a_failure_moves_the_turn_to_the_cpu(program, error, monkeypatch, caplog, undisturbed):
    fail(monkeypatch, program, 2, error)
    session, delivered = session_of(), []
    turn = session.generate(PROMPT, on_token=lambda token: delivered.append(token.id), **SETTINGS)
    assert turn.tokens == delivered == undisturbed.tokens and turn.text == undisturbed.text
    assert turn.reused == 0 and turn.route.device == session.route.device == "cpu"
    assert "injected" in session.notices[0] and session.notices[0] in caplog.text
    assert [entry.device for entry in witness.entries(session=session.id)] == ["cpu:1", "cpu"]


def test_a_walk_resumes_on_the_cpu_without_repeating_a_position(monkeypatch):
    fail(monkeypatch, "teacher_force_logits", 3, MemoryError())
    session, indices = session_of(), []
    scores = session.score(PROMPT, on_logits=lambda index, _: indices.append(index))
    assert indices == list(range(1, 300)) and session.route.device == "cpu"
    np.testing.assert_allclose(scores.token_logprobs, session_of(device="cpu").score(PROMPT).token_logprobs, atol=1e-4)


@pytest.mark.parametrize("options", [lambda: {"device": jax.devices()[1]}, lambda: {"fallback": False}])
def test_a_named_device_stops_with_the_reason_and_recovers(options, monkeypatch, undisturbed):
    fail(monkeypatch, "decode", 2, jax.errors.JaxRuntimeError("INTERNAL: injected"))
    session = session_of(**options())
    with pytest.raises(jitney.ComputeError, match="cpu:1 failed: INTERNAL: injected"):
        session.generate(PROMPT, **SETTINGS)
    turn = session.generate(PROMPT, **SETTINGS)
    assert (turn.tokens, turn.reused, turn.route.device) == (undisturbed.tokens, 0, "cpu:1")


@pytest.mark.parametrize("corrupt", [False, True])
def test_the_guard_passes_bfloat16_and_rejects_a_corrupted_layer(corrupt, monkeypatch):
    put, ops = Placement.put, Placement.ops

    def put_badly(self, weights):
        if corrupt and not self.is_host:
            weights = jax.tree.map(np.array, weights)
            weights["blocks"]["attn_output"]["kernel"][1] = weights["blocks"]["attn_output"]["kernel"][1, ::-1].copy()
        return put(self, weights)

    monkeypatch.setattr(Placement, "put", put_badly)
    monkeypatch.setattr(Placement, "ops", lambda self, p: ops(self, p) if self.is_host else XlaOps(p, accelerator=True))
    session = jitney.Session(tiny(dtype="float32"), precision="fast")
    session.prepare_turn([5], max_tokens=0)
    assert session.route.device == ("cpu" if corrupt else "cpu:1")
    assert any("differ from the CPU's" in notice for notice in session.notices) == corrupt


def test_without_the_native_library_the_cpu_says_that_it_uses_xla(monkeypatch, caplog):
    monkeypatch.setattr("jitney.model.ops.library.library", lambda: None)
    session = session_of(device="cpu")
    assert session.route.backend == "xla" and "without a C++ compiler" in session.notices[0] in caplog.text
    with pytest.raises(jitney.JitneyError, match="native back end is missing"):
        session_of(backend="native")


def test_the_witness_keeps_the_latest_digests():
    # Published FNV-1a values: of nothing, and of the bytes "foob".
    assert witness.digest([]) == 0xCBF29CE484222325 and witness.digest([0x626F6F66]) == 0xDD120E790C2512AF
    session = session_of(device="cpu")
    session.generate(PROMPT, max_tokens=1)
    session.score(PROMPT[:9])
    assert witness.entries(session=session.id, tokens=PROMPT[:9]) == [
        witness.Entry("llama", "score", session.id, "cpu", witness.digest(PROMPT[:9]))
    ]
    assert [entry.kind for entry in witness.entries(session=session.id)] == ["generate", "score"]

    def flood():
        for number in range(600):
            witness.record(witness.Entry("llama", "score", 0, "cpu", number))
            witness.entries(session=0)

    threads = [threading.Thread(target=flood) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(witness.entries(session=0)) == len(witness.entries()) == 1024
