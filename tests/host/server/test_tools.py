"""Tools, reasoning and structured output, through the `openai` client. The weights are random, so grammars decide."""

import dataclasses
import json
import re
from contextlib import contextmanager
from functools import cache
from typing import Literal

import openai
import pydantic
import pytest

import jitney
from jitney.decode.constraints import RECENT
from jitney.engine.generation.grammars import matcher_for
from jitney.engine.generation.reply_grammar import reply_constraint
from jitney.model.text.export import gguf_vocabulary
from jitney.server.chat_bodies import ChatBody
from jitney.server.chat_prompts import chat_prompt
from support import templates, text
from support.serving import serving
from support.templates import ASK

HERMES = (
    "{% if tools %}{{ tools | map(attribute='function.name') | join }} <tool_call>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.tool_call_id }}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.arguments.port }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ '<think>\n' if enable_thinking }}{% endif %}"
)
HARMONY = "{{ tools | length if tools }}{{ reasoning_effort }}{# <|channel|>final #}<|start|>assistant"
HARMONY_MARKERS = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>", "<|call|>", "<|return|>"]


class Tide(pydantic.BaseModel):
    port: Literal["Hull", "Leith"]
    high: bool


TIDE = openai.pydantic_function_tool(Tide, name="tide")
CLOCK = {"type": "function", "function": {"name": "clock"}}


@cache
def tokenizer_with(template):
    """The last pieces of the vocabulary become harmony's markers, and `</think>`."""
    metadata = gguf_vocabulary(text.BPE_FOLDER, 384)
    markers = [*HARMONY_MARKERS, "</think>"]
    metadata["tokenizer.ggml.tokens"][-len(markers) :] = markers
    metadata["tokenizer.ggml.token_type"][-len(markers) :] = [3] * len(HARMONY_MARKERS) + [4]
    del metadata["tokenizer.ggml.merges"][-len(markers) :]
    return text.from_metadata(metadata | {"tokenizer.chat_template": template})


@pytest.fixture
def client_for(model):
    @contextmanager
    def open_client(template):
        changed = dataclasses.replace(model, tokenizer=tokenizer_with(template))
        with (
            serving(jitney.Session(changed, precision="exact", context=512)) as server,
            openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client,
        ):
            yield client.chat.completions

    return open_client


def prefer(*tokens):
    return {str(token): 100 - 20 * at for at, token in enumerate(tokens)}


def test_the_parse_helper_gives_an_instance(official):
    answer = official.chat.completions.parse(model="tiny", messages=[ASK], response_format=Tide, max_tokens=60)
    assert isinstance(answer.choices[0].message.parsed, Tide)
    (closing,) = tokenizer_with("x").encode("}")
    answer = official.chat.completions.create(
        model="tiny", messages=[ASK], response_format={"type": "json_object"}, logit_bias=prefer(closing), max_tokens=9
    )
    assert answer.choices[0].message.content == "{}"


@pytest.mark.exhaustive
def test_penalties_and_bias_are_those_of_generate(session, server):
    settings = {
        "max_tokens": 12,
        "temperature": 0,
        "presence_penalty": 1.5,
        "frequency_penalty": 2,
        "logit_bias": {"47": 3},
    }
    found = server.complete(prompt="The ferry left", **settings)["choices"][0]["text"]
    assert found == session.generate("The ferry left", **settings).text
    assert found != session.generate("The ferry left", max_tokens=12).text


def test_other_servers_parameters(session, server):
    off = {"cache_prompt": True, "skip_special_tokens": True, "min_tokens": 0, "top_k": -1}
    ask = {"prompt": "The ferry left", "max_tokens": 12, "temperature": 0}
    turn = session.generate(**ask, repeat_penalty=1.5, repeat_last_n=-1)
    assert server.complete(**ask, **off, repetition_penalty=1.5)["choices"][0]["text"] == turn.text
    assert turn.text != session.generate(**ask).text
    assert server.complete(**ask, stop_token_ids=turn.tokens[:1])["usage"]["completion_tokens"] == 1
    assert server.ask("/v1/completions", ask | {"repetition_penalty": 1.5, "repeat_last_n": 4})[0] == 400


def test_seed_minus_one_is_a_fresh_seed(server):
    assert len({server.complete(prompt="The", seed=-1, max_tokens=8)["choices"][0]["text"] for _ in range(3)}) == 3


def test_a_two_turn_call(client_for):
    with client_for(HERMES) as chat:
        ask = {"model": "tiny", "tools": [TIDE, CLOCK], "seed": 1, "max_tokens": 150}
        first = chat.parse(**ask | {"tools": [TIDE]}, messages=[ASK], tool_choice="required", parallel_tool_calls=False)
        (call,), message = first.choices[0].message.tool_calls, first.choices[0].message
        assert (first.choices[0].finish_reason, message.content) == ("tool_calls", None)
        result = {"role": "tool", "tool_call_id": call.id, "content": "06:00"}
        second = chat.create(**ask, messages=[ASK, message, result], logit_bias=prefer(2))
    written = (
        f"tideclock <tool_call><|im_start|>user\n{ASK['content']}<|im_end|>\n<|im_start|>assistant\n"
        f"{call.function.parsed_arguments.port}<|im_end|>\n<|im_start|>tool\n{call.id}06:00<|im_end|>\n"
        "<|im_start|>assistant\n"
    )
    assert second.usage.prompt_tokens == len(tokenizer_with(HERMES).encode(written, parse_special=True))
    assert (second.choices[0].finish_reason, second.choices[0].message.tool_calls) == ("stop", None)


@pytest.mark.parametrize(
    "template",
    [
        HERMES,
        HARMONY,
        '{# tools "parameters" <|start_header_id|> #}Llama',
        "{# tools <tool_call> <parameter= #}Qwen3.5",
        "{# tools [TOOL_CALLS] [ARGS] #}Mistral",
        "{# tools [TOOL_CALLS] #}Nemo",
    ],
    ids=["hermes", "harmony", "llama", "xml", "mistral", "mistral list"],
)
def test_a_named_call_streams_as_it_is_whole(client_for, template):
    end = tokenizer_with(template).control_id("<|end|>")
    named = {"type": "function", "function": {"name": "tide"}}
    ask = {"model": "tiny", "messages": [ASK], "tools": [CLOCK, TIDE], "tool_choice": named, "seed": 3}
    with client_for(template) as chat:
        whole = chat.create(**ask, logit_bias=prefer(end), max_tokens=200).choices[0]
    with client_for(template) as chat:
        chunks = [chunk.choices[0] for chunk in chat.create(**ask, logit_bias=prefer(end), max_tokens=200, stream=True)]
    (call,) = whole.message.tool_calls
    (streamed,) = [part for chunk in chunks for part in chunk.delta.tool_calls or ()]
    assert (call.function.name, whole.message.content) == ("tide", None)
    assert Tide.model_validate_json(call.function.arguments)
    assert (streamed.index, streamed.function.to_dict()) == (0, call.function.to_dict())
    assert not any(chunk.delta.content for chunk in chunks)
    assert whole.finish_reason == chunks[-1].finish_reason == "tool_calls"


def test_reasoning_is_free_and_apart_and_the_answer_is_constrained(client_for):
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    (letter,) = tokenizer_with(HERMES).encode("z")
    ask = {"model": "tiny", "messages": [ASK], "temperature": 0, "max_tokens": 90}
    # The letter leads until its penalty hands the lead to the marker that ends the reasoning.
    ask |= {"logit_bias": {str(letter): 100, "383": 95}, "frequency_penalty": 2}
    with client_for(HERMES) as chat:
        message = chat.parse(**ask, response_format=Tide, extra_body=thinking).choices[0].message
        for more in ({"regex": "[ab]{3}"}, {"grammar": 'root ::= [ab] "aa"'}):
            deltas = [chunk.choices[0].delta for chunk in chat.create(**ask, extra_body=thinking | more, stream=True)]
            assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == message.reasoning_content
            assert re.fullmatch("[ab]{3}", "".join(delta.content or "" for delta in deltas))
    assert re.fullmatch("z+", message.reasoning_content)
    assert json.loads(message.content) == message.parsed.model_dump()


@pytest.mark.exhaustive
def test_a_session_keeps_harmonys_channels_out_of_the_text(model):
    tokenizer = tokenizer_with(HARMONY)
    session = jitney.Session(dataclasses.replace(model, tokenizer=tokenizer), precision="exact", context=512)
    bias = prefer(tokenizer.control_id("<|end|>"))
    turn = session.generate([ASK], regex="six", logit_bias=bias, max_tokens=60)
    assert tokenizer.decode(turn.tokens[:-1], special=True).endswith("<|channel|>final<|message|>six")
    assert (turn.text, turn.finish_reason) == ("six", "stop")


@pytest.mark.parametrize(
    ("template", "more", "message"),
    [
        ("plain", {"tools": [TIDE]}, "has no tools"),
        ("plain", {"messages": [ASK, templates.CALL, templates.RESULT]}, "no place for a message's tool_calls"),
        (HERMES, {"tool_choice": "required"}, "a tool that tools does not have"),
        (HERMES, {"tools": [TIDE], "tool_choice": CLOCK}, "a tool that tools does not have"),
        (HERMES, {"tools": [TIDE], "tool_choice": "any"}, "it must be"),
        (HERMES, {"reasoning_effort": "low"}, "does not use 'reasoning_effort'"),
        ("{# tools <|tool_call> #}Gemma", {"tools": [CLOCK], "tool_choice": "required"}, "cannot be enforced"),
        (
            HERMES,
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {"type": "null"}}}}},
            "cannot be enforced.*not",
        ),
    ],
    ids=range(8),
)
def test_what_cannot_be_honoured_is_refused(client_for, template, more, message):
    with client_for(template) as chat, pytest.raises(openai.BadRequestError, match=message):
        chat.create(**{"model": "tiny", "messages": [ASK]} | more)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_coder", "llama3_1", "mistral_medium_3_5"])
def test_the_grammar_admits_what_a_real_template_writes(name):
    tokenizer = templates.tokenizer_with(templates.source(name))
    prompt = tokenizer.encode_chat([ASK], tools=templates.TOOLS)
    (call,) = templates.CALL["tool_calls"]
    wrong = call | {"function": {"name": "tide", "arguments": {"port": "75001", "days": "many"}}}

    def admits(message, must_call):
        form = dataclasses.replace(prompt.reply, apart=True, one_call=True, must_call=must_call)
        matcher = matcher_for(reply_constraint(form, None, tokenizer), tokenizer, tokenizer.size, 0, tokenizer.stop_ids)
        tokens, first = tokenizer.encode_reply([ASK, message], tools=templates.TOOLS)
        for count, token in enumerate(tokens[first:]):
            mask = matcher.allowed(count, ([0] * RECENT + tokens[first : first + count])[-RECENT:])
            allowed = bool(mask[token // 32] >> token % 32 & 1)
            if not allowed or token in tokenizer.stop_ids:
                return allowed

    messages = [templates.CALL, templates.ANSWER, templates.CALL | {"tool_calls": [wrong]}]
    assert [admits(message, False) for message in messages] == [True, True, False]
    assert [admits(message, True) for message in messages] == [True, False, False]


def test_an_earlier_call_goes_into_the_content_where_the_template_expects_it_there():
    tokenizer = tokenizer_with("{# tools <tool_call> #}{{ messages[1].content }}")
    body = ChatBody.parse(json.dumps({"messages": [ASK, templates.CALL, templates.RESULT]}).encode())
    written = '<tool_call>\n{"name": "tide", "arguments": {"port": "75001", "days": 2}}\n</tool_call>'
    assert tokenizer.decode(chat_prompt(body, tokenizer, 500, {}).tokens) == written


def test_a_huge_prompt_is_refused_before_it_is_all_tokenized(server):
    huge = "The ferry left. " * 200_000
    for path, body in [
        ("completions", {"prompt": huge}),
        ("chat/completions", {"messages": [ASK | {"content": huge}]}),
    ]:
        status, answer = server.ask(f"/v1/{path}", body)
        assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")
        assert int(re.search(r"at least ([\d,]+)", answer["error"]["message"])[1].replace(",", "")) < 20_000
