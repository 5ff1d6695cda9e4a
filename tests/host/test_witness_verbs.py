"""No verb runs a model without leaving its entry in the witness. New commands and architectures join by themselves."""

import json
import threading

import jax
import numpy as np
import pytest
import typer

import jitney as api
from jitney import witness
from jitney.cli.app import app
from jitney.engine.device.engine import Engine
from jitney.engine.device.runner import Runner
from jitney.model.network import Network
from support.data import TINY
from support.verbs import OTHER_FRONTS, TEXT, VERBS

COMMANDS = sorted(typer.main.get_command(app).commands)
ARCHITECTURES = sorted(folder.name for folder in TINY.iterdir() if folder.is_dir())
# Naming these keeps an invocation from passing because it never reached the model.
RUN_NO_MODEL = {"convert", "inspect", "pull", "show", "tokenize"}


class Spy(threading.local):
    """Notes, in every thread, which sessions run a model, and each forward that is traced outside a runner."""

    def __init__(self, sessions, strays):
        self.sessions, self.strays, self.engine, self.compiling = sessions, strays, None, None

    def install(self, monkeypatch):
        def during(owner, name, field):
            method = getattr(owner, name)

            def spied(instance, *arguments, **keywords):
                before = getattr(self, field)
                setattr(self, field, instance)
                try:
                    return method(instance, *arguments, **keywords)
                finally:
                    setattr(self, field, before)

            monkeypatch.setattr(owner, name, spied)

        def before(owner, name, note):
            method = getattr(owner, name)
            monkeypatch.setattr(owner, name, lambda *given, **named: note() or method(*given, **named))

        during(Engine, "step", "engine")
        during(Runner, "_compiled", "compiling")
        before(Runner, "run", lambda: self.sessions.add(self.engine and self.engine.id))
        for name in ("forward", "hidden_states", "layer"):
            before(Network, name, lambda: None if self.compiling else self.strays.append("a forward"))

    def unwitnessed(self, architecture):
        seen = {entry.session for entry in witness.entries() if entry.architecture == architecture}
        return [*self.strays, *self.sessions - seen]


@pytest.fixture
def spy(monkeypatch):
    found = Spy(set(), [])
    found.install(monkeypatch)
    return found


@pytest.mark.parametrize("verb", [*COMMANDS, *OTHER_FRONTS])
@pytest.mark.parametrize(
    "architecture", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name != "llama")) for name in ARCHITECTURES]
)
def test_a_verb_that_runs_a_model_leaves_its_entry(architecture, verb, spy, tmp_path):
    invocations = VERBS | OTHER_FRONTS
    assert verb in invocations, f"add an invocation of {verb} to tests/support/verbs.py"
    (tmp_path / "text.txt").write_text(TEXT)
    (tmp_path / "rows.jsonl").write_text(json.dumps({"text": TEXT}))
    result = invocations[verb](TINY / architecture / "model.gguf", tmp_path)
    assert result.status == 0, result
    assert bool(spy.sessions) == (verb not in RUN_NO_MODEL)
    assert not spy.unwitnessed(architecture)


def test_a_session_that_leaves_no_entry_is_caught(spy, monkeypatch):
    monkeypatch.setattr(Engine, "witness", lambda *_: None)
    session = api.Session(api.load(TINY / "llama" / "model.gguf"))
    session.generate(TEXT, max_tokens=2)
    assert spy.unwitnessed("llama") == [session.id]


def test_a_forward_outside_a_session_is_caught(spy):
    session = api.Session(api.load(TINY / "llama" / "model.gguf"))

    def forward(runner):
        state = runner.cache.state([runner.cache.open([], 1)], 1)
        jax.eval_shape(lambda: runner.network.forward(runner.ops, runner.weights, np.zeros((1, 1), np.int32), state))

    session._engine.step("fast", forward)
    assert spy.unwitnessed("llama") == ["a forward"]
