import threading
from contextlib import contextmanager

import openai
import pytest

import jitney
from jitney.engine.device.runner import Runner
from support.data import TINY
from support.serving import PATIENCE_S, serving


@pytest.fixture(scope="module")
def model():
    return jitney.load(TINY / "llama" / "model.gguf")


@pytest.fixture(scope="module")
def session(model):
    """Eight short turns fit the smallest cache, so these tests share a few programs."""
    return jitney.Session(model, precision="exact", context=512)


@pytest.fixture(scope="module")
def server(session):
    with serving(session) as client:
        yield client


@pytest.fixture(scope="module")
def official(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture
def held(monkeypatch):
    """`with held() as steps` stalls the worker before its next program. `steps` gathers each program's live rows."""
    go, steps, run = threading.Event(), [], Runner.run
    go.set()

    def stalled(self, program, sequences, *arguments, **options):
        steps.append(len(sequences))
        assert go.wait(PATIENCE_S)
        return run(self, program, sequences, *arguments, **options)

    @contextmanager
    def hold():
        steps.clear()
        go.clear()
        try:
            yield steps
        finally:
            go.set()

    monkeypatch.setattr(Runner, "run", stalled)
    return hold
