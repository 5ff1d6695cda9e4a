import json
from datetime import date
from functools import cache, partial

import pyarrow
import pytest

from jitney.model.errors import JitneyError
from support import templates, text
from support.templates import ANSWER, ASK, CALL, SYSTEM, TOOLS

TRANSFORMERS = json.loads((text.DATA / "templates.json").read_text())
OPENAI_CALL = CALL | {"tool_calls": [{"function": {"name": "tide", "arguments": json.dumps(templates.ARGUMENTS)}}]}
# What is scored of the reply "At six.", where that is not "At six.<|im_end|>\n".
SCORED = {
    "cohere2": "At six.<|END_RESPONSE|><|END_OF_TURN_TOKEN|>",
    "glm4moe": "At six.",
    "gptoss": "At six.<|return|>",
    "phi4": "At six.<|im_end|>",
    "phi4_mini": "At six.<|end|>",
    **dict.fromkeys(("phi3", "phi3_5"), "At six.<|end|>\n"),
    **dict.fromkeys(("gemma", "gemma3"), "At six.<end_of_turn>\n"),
    **dict.fromkeys(("gemma4_v5", "gemma4_v10"), "At six.<turn|>\n"),
    **dict.fromkeys(("llama3", "llama3_1", "llama3_2"), "At six.<|eot_id|>"),
    **dict.fromkeys(("mistral", "mistral_v0_3"), " At six.</s>"),
    **dict.fromkeys(("mistral_medium_3_5", "mistral_nemo"), "At six.</s>"),
    **dict.fromkeys(("olmo3_instruct", "olmo3_think"), "At six.</s>"),
    **dict.fromkeys(("deepseek_r1_distill", "deepseekv3_v3", "deepseekv3_v6"), "At six.<\uff5cend▁of▁sentence\uff5c>"),
}


@cache
def tokenizer_of(name):
    return templates.tokenizer_with(templates.source(name))


def divided(name, messages, **arguments):
    tokens, first = tokenizer_of(name).encode_reply(messages, **arguments)
    return tuple(tokenizer_of(name).decode(part, special=True) for part in (tokens[:first], tokens[first:]))


@pytest.mark.parametrize("name", templates.NAMES)
def test_templates_render_as_in_transformers(name):
    for (messages, arguments), expected in zip(templates.CONVERSATIONS, TRANSFORMERS[name], strict=True):
        render = partial(tokenizer_of(name).render_chat, messages, strftime_now=date(2025, 1, 2).strftime, **arguments)
        if expected is None:
            with pytest.raises(JitneyError):
                render()
        else:
            assert text.digest(render()) == expected


@pytest.mark.parametrize("name", templates.NAMES)
def test_a_reply_is_its_content_and_closing_marker_after_the_generation_prompt(name):
    tokenizer = tokenizer_of(name)
    opening = [] if name == "gemma" else [SYSTEM]
    for earlier in ([*opening, ASK], [*opening, ASK, ANSWER, ASK]):
        for arguments in ({"tools": TOOLS}, {"tools": TOOLS, "enable_thinking": False}):
            tokens, first = tokenizer.encode_reply([*earlier, ANSWER], **arguments)
            lead = tokenizer.encode("<|channel|>final<|message|>" * (name == "gptoss"), parse_special=True)
            assert tokens[:first] == tokenizer.encode_chat(earlier, **arguments).tokens + lead
            assert tokenizer.decode(tokens[first:], special=True) == SCORED.get(name, "At six.<|im_end|>\n")


@pytest.mark.parametrize(("name", "gap"), [("mistral_nemo", ""), ("mistral_v0_3", " ")])
def test_mistrals_system_text_reaches_a_scored_reply_but_not_under_format_1(name, gap):
    assert divided(name, [SYSTEM, ASK, ANSWER])[0] == f"<s>[INST]{gap}Be brief.\n\nWhen is high tide?[/INST]"
    old = tokenizer_of(name).format_1()
    assert old.encode_reply([SYSTEM, ASK, ANSWER]) == old.encode_reply([ASK, ANSWER])


@pytest.mark.parametrize(
    ("name", "scored"),
    [("qwen3", "<think>\n\n</think>\n\nAt six.<|im_end|>\n"), ("phi3", "At six.<|end|>\n</s>")],
)
def test_format_1_keeps_its_rule_and_its_digest(name, scored):
    old = tokenizer_of(name).format_1()
    tokens, first = old.encode_reply([ASK, ANSWER])
    assert (old.decode(tokens[first:], special=True), old.digest) == (scored, tokenizer_of(name).digest)


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("qwen3", "assistant\n<think>\nHm.\n</think>\n\n"),
        ("qwen3_5_think", "assistant\n<think>\nHm.\n</think>\n\n"),
        ("deepseek_r1_distill", "\uff5c><think>\nHm.\n</think>\n\n"),
        ("gemma4_v10", "model\n<|channel>thought\nHm.\n<channel|>"),
        ("mistral_medium_3_5", "[/INST][THINK]Hm.[/THINK]"),
        ("gptoss", "assistant<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_reasoning_in_its_own_field_is_context(name, ending):
    context, scored = divided(name, [ASK, ANSWER | {"reasoning_content": "Hm."}])
    assert context.endswith(ending)
    assert scored == divided(name, [ASK, ANSWER])[1]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "deepseek_r1_distill"])
def test_reasoning_in_the_content_is_scored(name):
    context, scored = divided(name, [ASK, ANSWER | {"content": "<think>\nHm.\n</think>\n\nAt six."}])
    assert context == tokenizer_of(name).render_chat([ASK])
    assert (context + scored).count("<think>\nHm.\n</think>\n\nAt six.<") == (context + scored).count("<think>") == 1


def test_a_part_of_the_reply_that_the_template_would_drop_is_refused():
    with pytest.raises(JitneyError, match="no place for the reply's tool_calls"):
        divided("smollm2", [ASK, CALL], tools=TOOLS)
    with pytest.raises(JitneyError, match="no place for the reply's reasoning"):
        divided("llama3_1", [ASK, ANSWER | {"reasoning_content": "Hm."}])


@pytest.mark.parametrize(
    ("name", "scored"),
    [
        ("qwen3", '<tool_call>\n{"name": "tide", "arguments": {"port": "75001", "days": 2}}\n</tool_call><|im_end|>\n'),
        ("llama3_1", '{"name": "tide", "parameters": {"port": "75001", "days": 2}}<|eot_id|>'),
        ("gptoss", ' to=functions.tide<|channel|>commentary json<|message|>{"port": "75001", "days": 2}<|call|>'),
    ],
)
def test_a_call_of_a_tool_is_scored(name, scored):
    assert divided(name, [ASK, CALL], tools=TOOLS) == (tokenizer_of(name).render_chat([ASK], tools=TOOLS), scored)


@pytest.mark.parametrize(
    ("name", "messages", "arguments", "notice"),
    [
        ("qwen3", [ASK, ANSWER], {}, "has no reasoning"),
        ("qwen3_5_think", [ASK, ANSWER], {}, "has no reasoning"),
        ("qwen3", [ASK, ANSWER], {"enable_thinking": False}, None),
        ("qwen3_5_think", [ASK, ANSWER], {"enable_thinking": False}, None),
        ("llama3_1", [ASK, OPENAI_CALL], {"tools": TOOLS}, "one quoted string"),
        ("qwen3", [ASK, OPENAI_CALL], {"tools": TOOLS, "enable_thinking": False}, None),
        ("phi3", [ASK, ANSWER], {"tools": TOOLS}, "does not use 'tools'"),
        ("phi3", [ASK, ANSWER, templates.RESULT, ANSWER], {}, "leaves a tool message out"),
        ("mistral_nemo", [SYSTEM, ASK, CALL, templates.RESULT, ANSWER], {}, "leaves a system message out"),
    ],
)
def test_what_would_mislead_gets_one_notice(caplog, name, messages, arguments, notice):
    tokenizer = templates.tokenizer_with(templates.source(name))
    for _ in range(2):
        tokenizer.encode_reply(messages, **arguments)
    assert [notice in message for message in caplog.messages] == [True] * bool(notice)


def test_rows_from_arrow_and_pandas_are_scored_as_they_were_written():
    clock = {"name": "clock", "parameters": {"type": "object", "properties": {"zone": {"type": "string"}}}}
    calls = [{"name": "tide", "arguments": {"port": "Hull"}}, {"name": "clock", "arguments": {"zone": "UTC"}}]
    rows = [
        {"messages": [ASK, CALL | {"tool_calls": [{"function": call}]}], "tools": tools}
        for call, tools in zip(calls, (TOOLS, [{"type": "function", "function": clock}]), strict=True)
    ]
    table = pyarrow.Table.from_pylist(rows)
    for stored in (table.to_pylist(), table.to_pandas().to_dict("records")):
        assert [divided("qwen2_5", **row) for row in stored] == [divided("qwen2_5", **row) for row in rows]
    nullable = [{"name": "f", "parameters": {"properties": {"x": {"default": None}}}}]
    assert '"default": null' in divided("qwen2_5", [ASK, ANSWER], tools=nullable)[0]


def test_tools_without_an_end_are_refused():
    endless = {}
    endless["items"] = endless
    with pytest.raises(JitneyError, match="nested too deeply"):
        tokenizer_of("mistral_nemo").encode_chat([ASK], tools=[endless])
