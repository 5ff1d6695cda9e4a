"""`jitney serve` itself."""

import socket

import pytest

from jitney import Session
from jitney.engine.generation.job import Job
from support.cli import jitney
from support.data import TINY
from support.serving import serve_command

MODEL = TINY / "llama" / "model.gguf"


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("JITNEY_API_KEY", raising=False)


@pytest.fixture
def turns(monkeypatch):
    found, conclude = [], Job.conclude

    def recording(job, *arguments):
        conclude(job, *arguments)
        found.append(job.turn)

    monkeypatch.setattr(Job, "conclude", recording)
    return found


def test_after_warming_up_the_usual_requests_compile_nothing(turns):
    def visit(client):
        turns.clear()
        client.complete(prompt=["Hello there", "Good morning"])
        chat = {"messages": [{"role": "user", "content": "Hi"}], "stop": " "}
        assert client.ask("/v1/chat/completions", chat)[1]["model"] == "model.gguf"

    result = serve_command(visit, MODEL, "--context", 1024, "--precision", "exact")
    assert (result.status, result.out) == (0, "")
    assert "serving model.gguf with a context of 1024 at http://127.0.0.1:" in result.err
    assert [turn.timings.compile_s for turn in turns] == [0, 0, 0]


def test_the_defaults_a_key_from_the_environment_and_speculation(model, turns, monkeypatch):
    expected = Session(model).generate("ab ab ab ab", max_tokens=40)
    monkeypatch.setenv("JITNEY_API_KEY", "sesame")

    def visit(client):
        asked = {"prompt": "ab ab ab ab", "max_tokens": 40, "temperature": 0}
        assert client.ask("/v1/completions", asked)[0] == 401
        _, answer = client.ask("/v1/completions", asked, {"Authorization": "Bearer sesame"})
        assert (answer["model"], answer["choices"][0]["text"]) == ("small", expected.text)
        assert {"context": 4096, "precision": "fast"}.items() <= client.ask("/health")[1].items()

    flags = "--draft", "lookup", "--spec", "throughput_gate=0", "--alias", "small", "--no-warmup", "--batch-size", 1
    assert serve_command(visit, MODEL, *flags).status == 0
    assert turns[-1].speculation.drafted > 0


def test_a_port_in_use_and_an_empty_key_are_refused():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"cannot listen on 127.0.0.1 port {port}" in jitney("serve", MODEL, "--port", port).refusal
    assert "API key" in jitney("serve", MODEL, "--port", 0, "--api-key", "").refusal
