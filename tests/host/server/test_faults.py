"""Bad requests, clients that leave, a full queue and a failing device."""

import gc
import json
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from jitney.engine.device.runner import Runner
from jitney.engine.generation.job import Job
from jitney.model.errors import ComputeError
from jitney.model.text.tokenizer import Tokenizer
from jitney.server.gate import MOST_BODY_BYTES
from support.serving import eventually, serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
LONG = {"prompt": "a b", "max_tokens": 400, "ignore_eos": True}
MALFORMED = [
    (TEXT, b"", "not JSON"),
    (TEXT, b'{"prompt": "a"', "not JSON"),
    (TEXT, b'{"prompt": "\xff"}', "not JSON"),
    (TEXT, b'{"prompt": "\\ud800"}', "not JSON"),
    (TEXT, b'{"prompt": "a", "temperature": NaN}', "not JSON"),
    (TEXT, b"[" * 50_000, "not JSON"),
    (TEXT, b"[]", "JSON object"),
    (TEXT, b'{"prompt": "a", "top_p": 1e999}', "top_p"),
    (TEXT, {}, "prompt"),
    (TEXT, {"prompt": []}, "0 tokens"),
    (TEXT, {"prompt": ""}, "0 tokens"),
    (TEXT, {"prompt": [1, "a"]}, "list of token ids"),
    (TEXT, {"prompt": [True]}, "list of token ids"),
    (TEXT, {"prompt": [[1], [10**30]]}, "token id"),
    (TEXT, {"prompt": [-1], "echo": True, "logprobs": 1}, "token id"),
    (TEXT, {"prompt": [1] * 512}, "context of 512"),
    (TEXT, {"prompt": "a", "temperature": -1}, "temperature"),
    (TEXT, {"prompt": "a", "temperature": 10**400}, "temperature"),
    (TEXT, {"prompt": "a", "max_tokens": "4"}, "max_tokens"),
    (TEXT, {"prompt": "a", "max_tokens": 2**40}, "max_tokens"),
    (TEXT, {"prompt": "a", "logprobs": 21}, "logprobs"),
    (TEXT, {"prompt": "a", "stop": [""], "stream": True}, "stop"),
    (TEXT, {"prompt": "a", "stop": ["x"] * 33}, "stop"),
    (TEXT, {"prompt": "a", "seed": 2**64}, "seed"),
    (TEXT, {"prompt": ["a", "b"], "n": 17}, "limit of 32"),
    (TEXT, {"prompt": "a", "best_of": 2}, "'best_of' is not supported, except as 1"),
    (TEXT, {"prompt": "a", "suffix": "z"}, "'suffix' is not supported"),
    (TEXT, {"prompt": "a", "logit_bias": {"384": 5}}, "an id in logit_bias"),
    (TEXT, {"prompt": "a", "mirostat": 2}, "'mirostat' is not supported"),
    (CHAT, {**HI, "frequency_penalty": "much"}, "frequency_penalty"),
    (CHAT, {**HI, "functions": [{"name": "f"}]}, "'functions' is not supported"),
    (CHAT, {**HI, "tools": [{"type": "function"}]}, "tools.0.function"),
    (CHAT, {**HI, "response_format": {"type": "json_schema"}}, "go together"),
    (CHAT, {**HI, "chat_template_kwargs": {"bos_token": "x"}}, "does not use 'bos_token'"),
    (CHAT, {**HI, "max_completion_tokens": 5}, "differ"),
    (CHAT, {**HI, "top_logprobs": 2}, "needs logprobs"),
    (CHAT, {"messages": []}, "at least one"),
    (CHAT, {"messages": ["Hi"]}, "messages.0"),
    (CHAT, {"messages": [{"role": "function", "content": "4"}]}, "messages.0.role"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "content that is text"),
]


def pages_in_use(session):
    session.forget_prefix()
    (runner,) = session._engine._runners.values()
    return runner.cache.pages.used + runner.cache.sequences


def live_jobs():
    gc.collect()
    return sum(type(thing) is Job for thing in gc.get_objects())


@pytest.mark.parametrize(("path", "body", "cause"), MALFORMED, ids=range(len(MALFORMED)))
def test_a_bad_request_is_refused_with_its_cause(server, path, body, cause):
    status, answer = server.ask(path, body)
    assert (status, answer["error"]["type"]) == (400, "invalid_request_error")
    assert answer["error"].keys() == {"message", "type", "param", "code"}
    assert cause in answer["error"]["message"]


def test_the_official_client_understands_refusals(official, server):
    with pytest.raises(openai.BadRequestError) as refused:
        official.completions.create(model="tiny", prompt="a", suffix="z")
    assert (refused.value.param, refused.value.code) == ("suffix", "unsupported_parameter")
    with pytest.raises(openai.NotFoundError, match="only model here is"):
        official.models.retrieve("other")
    with pytest.raises(openai.NotFoundError, match="POST /v1/embeddings"):
        official.embeddings.create(model="tiny", input="a")
    assert server.ask(TEXT)[0] == 405


def test_the_body_is_bounded_with_or_without_a_stated_length(server):
    body = b'{"prompt": "a", "max_tokens": 0}'.ljust(MOST_BODY_BYTES)
    assert [server.ask(TEXT, given)[0] for given in (body, body + b" ", iter([body, b" "]))] == [200, 413, 413]


def test_a_key_guards_everything_but_health_and_without_one_web_pages_are_refused(server, session):
    page = {"Origin": "http://127.0.0.1:1"}
    assert server.ask(CHAT, HI, page)[0] == 403
    with serving(session, api_key="sesame") as guarded:
        for given in ("", "Bearer", "Bearer sesam", "Basic sesame", "Bearer sésame"):
            status, answer = guarded.ask(CHAT, HI, {"Authorization": given})
            assert (status, answer["error"]["code"]) == (401, "invalid_api_key")
        assert [guarded.ask(path)[0] for path in ("/v1/models", "/health")] == [401, 200]
        assert guarded.ask(CHAT, HI, {"Authorization": "Bearer sesame", **page})[0] == 200


def test_a_full_queue_answers_429_until_there_is_room(server, held):
    with held():
        waiting = server.send(TEXT, {"prompt": "a b", "n": 32, "max_tokens": 2})
        server.await_in_flight(32)
        status, answer = server.ask(CHAT, HI)
    assert (status, answer["error"]["type"]) == (429, "rate_limit_error")
    assert len(json.load(waiting.getresponse())["choices"]) == 32
    waiting.close()
    server.await_in_flight(0)
    assert server.ask(CHAT, HI)[0] == 200


@pytest.mark.parametrize("extra", [{}, {"stream": True}, {"prompt": [7] * 500, "echo": True, "logprobs": 1}])
def test_a_client_that_leaves_frees_its_row(server, session, held, extra):
    with held() as steps:
        connection = server.send(TEXT, LONG | extra)
        eventually(lambda: steps)
        connection.close()
        server.await_in_flight(0)
    server.complete(prompt="a", max_tokens=0)  # answered after the step that was held
    assert len(steps) == 1 + ("echo" in extra)  # scoring sends a chunk before it reads the one before
    assert pages_in_use(session) == 0


def test_the_event_loop_answers_while_a_prompt_is_tokenized(server, monkeypatch):
    encode_chat, seen = Tokenizer.encode_chat, []

    def asking(*arguments, **options):
        seen.append(server.ask("/health")[0])
        return encode_chat(*arguments, **options)

    monkeypatch.setattr(Tokenizer, "encode_chat", asking)
    assert (server.ask(CHAT, HI)[0], seen) == (200, [200])


def test_a_failed_step_fails_its_requests_and_the_server_goes_on(server, official, session, monkeypatch):
    def fail(*_, **__):
        raise ComputeError("the fuse blew")

    before = server.complete(prompt="a b", seed=1)["choices"]
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "run", fail)
        for extra in ({}, {"echo": True, "logprobs": 1}):
            status, answer = server.ask(TEXT, LONG | extra)
            assert (status, answer["error"]["type"]) == (500, "server_error")
        with pytest.raises(openai.APIError, match="the fuse blew"):
            list(official.completions.create(model="tiny", prompt="a b", stream=True))
    assert server.complete(prompt="a b", seed=1)["choices"] == before
    assert pages_in_use(session) == 0


@pytest.mark.exhaustive
def test_500_mixed_requests_leave_no_error_no_page_and_no_memory(server, session, capfd, caplog):
    oversized = b" " * (MOST_BODY_BYTES + 1)

    def visit(seed):
        rng = random.Random(seed)
        valid = {"prompt": rng.choices(range(3, 300), k=rng.randint(1, 20)), "max_tokens": rng.randint(0, 20)}
        valid |= {"seed": seed, "stream": rng.random() < 0.5, **rng.choice([{}, {"echo": True, "logprobs": 1}])}
        kind = rng.choices(["valid", "malformed", "oversized", "abandoned", "cut"], [8, 6, 1, 4, 1])[0]
        path, body, headers = {
            "valid": (*rng.choice([(TEXT, valid), (CHAT, HI)]), {}),
            "malformed": (*rng.choice(MALFORMED)[:2], {}),
            "oversized": (TEXT, oversized, {}),
            "abandoned": (TEXT, valid | {"max_tokens": 28}, {}),
            "cut": (TEXT, b'{"prompt"', {"Content-Length": "100"}),
        }[kind]
        connection = server.send(path, body, headers)
        try:
            if kind == "cut" or (kind == "abandoned" and not (valid["stream"] and rng.random() < 0.7)):
                return kind, None
            response = connection.getresponse()
            assert b'"server_error"' not in (response.readline() if kind == "abandoned" else response.read())
            return kind, response.status
        finally:
            connection.close()

    def after(seeds):
        with ThreadPoolExecutor(6) as pool:
            outcomes.update(pool.map(visit, seeds))
        server.await_in_flight(0)
        eventually(lambda: pages_in_use(session) == 0 and live_jobs() <= jobs + 2)
        return sys.getallocatedblocks(), psutil.Process().memory_info().rss

    outcomes, jobs = Counter(), live_jobs()
    (blocks, resident), (later_blocks, later_resident) = after(range(200)), after(range(200, 500))
    assert outcomes.total() == 500
    expected = {("valid", 200), ("malformed", 400), ("oversized", 413), ("abandoned", 200), ("abandoned", None)}
    assert outcomes.keys() == {*expected, ("cut", None)}
    # The witness is still filling up, by a few blocks a request.
    assert later_blocks - blocks < 300 * 10
    assert later_resident - resident < 32 << 20
    assert "Traceback" not in capfd.readouterr().err and not caplog.records
