"""The official client's view of the server, against the session's own verbs and transformers' log-probabilities."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jitney.server.worker import Worker
from support.data import TINY
from support.serving import eventually

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

PROMPT = "The river rose in the night."
MESSAGES = [{"role": "user", "content": "Hi"}]
SAMPLED = {"max_tokens": 12, "seed": 7}


def test_chat_is_the_sessions_turn_at_temperature_one(official, session):
    turn = session.generate(MESSAGES, temperature=1, top_logprobs=3, logprobs=True, **SAMPLED)
    answer = official.chat.completions.create(model="any", messages=MESSAGES, logprobs=True, top_logprobs=3, **SAMPLED)
    (choice,), usage = answer.choices, answer.usage
    assert (answer.model, choice.message.role, choice.message.content) == ("tiny", "assistant", turn.text)
    assert (choice.finish_reason, usage.prompt_tokens, usage.completion_tokens) == ("length", turn.prompt_tokens, 12)
    entries, spell = choice.logprobs.content, session.model.tokenizer.token_bytes
    assert [bytes(entry.bytes) for entry in entries] == [spell(token) for token in turn.tokens]
    assert [entry.logprob for entry in entries] == pytest.approx(turn.token_logprobs, abs=1e-4)
    assert [bytes(top.bytes) for top in entries[0].top_logprobs] == [spell(id_) for id_, _ in turn.top_logprobs[0]]


@pytest.mark.parametrize("logprobs", [False, True])
def test_a_streamed_chat_joins_to_the_whole_one(official, logprobs):
    asked = {"model": "tiny", "messages": MESSAGES, "n": 2, "logprobs": logprobs, **SAMPLED}
    whole = official.chat.completions.create(**asked)
    with official.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        pieces = [event for event in stream if event.type == "content.delta"]
        joined = stream.current_completion_snapshot
    assert len(pieces) > 8
    assert whole.choices[0].message.content != whole.choices[1].message.content
    assert joined.usage.total_tokens == whole.usage.total_tokens == whole.usage.prompt_tokens + 24
    for found, expected in zip(joined.choices, whole.choices, strict=True):
        assert (found.message.role, found.message.content) == ("assistant", expected.message.content)
        assert (found.finish_reason, found.logprobs) == (expected.finish_reason, expected.logprobs)


def test_a_chat_without_a_budget_runs_to_the_end_of_the_context(official):
    answer = official.chat.completions.create(model="tiny", messages=MESSAGES, extra_body={"ignore_eos": True})
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (512, "length")


def test_developer_is_system_and_an_answer_can_be_sent_back(official):
    def reply(role, *later):
        messages = [{"role": role, "content": [{"type": "text", "text": "Be brief."}]}, *MESSAGES, *later]
        return official.chat.completions.create(model="tiny", messages=messages, max_completion_tokens=4, seed=1)

    first = reply("system")
    assert reply("developer").choices == first.choices
    second = reply("system", first.choices[0].message.model_dump(), *MESSAGES)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 1


def test_many_prompts_of_text_and_ids_are_generate_many(official, session):
    prompts = [PROMPT, [5, 6, 7]]
    turns = session.generate_many(prompts, n=2, temperature=1, top_k=20, **SAMPLED)
    answer = official.completions.create(model="tiny", prompt=prompts, n=2, extra_body={"top_k": 20}, **SAMPLED)
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(turn.text for turn in turns))
    assert answer.usage.prompt_tokens == turns[0].prompt_tokens + 3


def test_a_stop_string_ends_the_text_streamed_or_not(official):
    asked = {"model": "tiny", "prompt": PROMPT, "seed": 3}
    full = official.completions.create(**asked)
    assert full.usage.completion_tokens == 16
    text = full.choices[0].text
    stop = text[8:12]
    (choice,) = official.completions.create(**asked, stop=stop).choices
    parts = [chunk.choices[0] for chunk in official.completions.create(**asked, stop=[stop], stream=True)]
    assert choice.text == "".join(part.text for part in parts) == text[: text.index(stop)]
    assert [choice.finish_reason] == [part.finish_reason for part in parts if part.finish_reason] == ["stop"]


def test_echo_gives_transformers_log_probabilities(official):
    ids = json.loads((TINY / "llama" / "tokens.json").read_text())
    reference = np.load(TINY / "llama" / "logprobs.npy")
    answer = official.completions.create(model="tiny", prompt=ids, echo=True, logprobs=1, max_tokens=1, temperature=0)
    found = answer.choices[0].logprobs
    assert found.token_logprobs[0] is found.top_logprobs[0] is None
    expected = [*reference[np.arange(len(ids) - 1), ids[1:]], reference[-1].max()]
    assert found.token_logprobs[1:] == pytest.approx(expected, abs=1e-4)
    assert [max(top.values()) for top in found.top_logprobs[1:]] == pytest.approx(reference.max(1), abs=1e-4)
    assert answer.usage.prompt_tokens_details.cached_tokens == len(ids) - 1


@pytest.mark.parametrize("max_tokens", [0, 9])
def test_echoed_tokens_lie_at_their_offsets_streamed_or_not(official, max_tokens):
    prompt = "é😀 " + PROMPT
    asked = {"model": "tiny", "prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": max_tokens, "seed": 5}
    (choice,) = official.completions.create(**asked).choices
    table = choice.logprobs.model_dump()
    assert choice.text.startswith(prompt) and "bytes:\\xf0" in table["tokens"]
    in_prompt = zip(table["tokens"][: len(table["tokens"]) - max_tokens], table["text_offset"], strict=False)
    assert all(token.startswith("bytes:") or prompt.startswith(token, at) for token, at in in_prompt)
    assert table["text_offset"] == sorted(table["text_offset"])
    assert max_tokens == 0 or table["text_offset"][-max_tokens] == len(prompt)
    parts = [chunk.choices[0] for chunk in official.completions.create(**asked, stream=True)]
    assert "".join(part.text for part in parts) == choice.text
    assert {key: [item for part in parts for item in getattr(part.logprobs, key)] for key in table} == table


def test_a_prompt_of_one_token_has_nothing_to_score(server):
    (choice,) = server.complete(prompt=[9], echo=True, logprobs=1, max_tokens=0)["choices"]
    assert choice["logprobs"]["token_logprobs"] == [None]


def test_a_spelled_control_token_stays_text_unless_asked(server):
    def count(**extra):
        return server.complete(prompt="a<|im_end|>", max_tokens=0, **extra)["usage"]["prompt_tokens"]

    assert count() > count(parse_special=True) + 2


def test_what_is_off_or_cannot_change_the_answer_is_accepted(server):
    neutral = {"frequency_penalty": 0.0, "logit_bias": {}, "best_of": 1, "suffix": None, "user": "u", "stop": None}
    plain = server.complete(prompt=PROMPT, seed=-2)["choices"]
    assert server.complete(prompt=PROMPT, seed=-2, **neutral)["choices"] == plain


def test_models_and_health(official, server):
    assert [card.id for card in official.models.list()] == [official.models.retrieve("tiny").id] == ["tiny"]
    status, health = server.ask("/health")
    assert (status, health["status"], health["precision"], health["context"]) == (200, "ok", "exact", 512)


def test_eight_concurrent_requests_share_steps_and_answer_as_they_do_alone(server, held, monkeypatch):
    def text(seed):
        return server.complete(prompt=PROMPT[: 10 + seed], seed=seed, max_tokens=30)["choices"][0]["text"]

    alone = [text(seed) for seed in range(8)]
    submitted, submit = [], Worker.submit
    monkeypatch.setattr(Worker, "submit", lambda *arguments: submitted.append(submit(*arguments)))
    with ThreadPoolExecutor(8) as pool:
        with held() as steps:
            together = pool.map(text, range(8))
            eventually(lambda: len(submitted) == 8)
        assert list(together) == alone
    assert len(set(alone)) == 8
    assert max(steps) == 8
