from dataclasses import replace

import pytest

from support import templates
from support.templates import ANSWER, ARGUMENTS, ASK, CALL, TOOLS

HARMONY = "<|start|><|channel|>final<|message|><|end|><|return|><|call|>{{ tools }}"
HERMES = "<tool_call>{{ tools }}"
LLAMA = '<|start_header_id|>"parameters"<|python_tag|>{{ tools }}'
TIDE = '{"name": "tide", "arguments": {"days": 2}}'


def read(tokenizer, ids, **arguments):
    """The answer, the reasoning and the calls."""
    prompt = tokenizer.encode_chat([ASK], **arguments)
    reader = tokenizer.reader(replace(prompt, reply=replace(prompt.reply, apart=True)))
    answer = "".join(reader.push(token) for token in ids if token not in tokenizer.stop_ids) + reader.flush()
    return answer, reader.reasoning, [(call.name, call.arguments) for call in reader.calls]


@pytest.mark.parametrize(
    "name",
    [
        *("qwen2_5", "qwen3", "qwen3_coder", "nemotron_3_nano", "llama3_1", "llama3_2", "gptoss"),
        *("mistral_nemo", "mistral_v0_3", "mistral_medium_3_5", "gemma4_v5", "lfm2_2_5", "olmo3_instruct"),
    ],
)
def test_what_a_real_template_writes_is_read_back(name):
    tokenizer = templates.tokenizer_with(templates.source(name))
    arguments = {"tools": TOOLS, "enable_thinking": False}
    start = len(tokenizer.encode_chat([ASK], **arguments).tokens)

    def reply(message):
        tokens = tokenizer.encode_reply([ASK, message], **arguments)[0][start:]
        return tokens[: next(at for at, token in enumerate(tokens) if token in tokenizer.stop_ids)]

    assert read(tokenizer, reply(CALL), **arguments) == ("", "", [("tide", ARGUMENTS)])
    assert read(tokenizer, reply(ANSWER), **arguments) == (" " * (name == "mistral_v0_3") + "At six.", "", [])


@pytest.mark.parametrize(
    ("template", "reply", "expected"),
    [
        ("", "<think>\nHm.\n</think>\n\nSix <think>", ("Six <think>", "Hm.", [])),
        ("", "<think>\nCut sh", ("", "Cut sh", [])),
        ("", "\n <thin air> ", ("\n <thin air> ", "", [])),
        ("<think>\n", "Hm.</think>Six", ("Six", "Hm.", [])),
        ("[THINK][/THINK]x", "[THINK]Hm.[/THINK]Six", ("Six", "Hm.", [])),
        ("<|channel><channel|>x", "<|channel>thought\nHm.\n<channel|>Six", ("Six", "Hm.", [])),
        (HERMES, f"Wait.\n<tool_call>\n{TIDE}\n</tool_call>\n" * 2, ("Wait.Wait.", "", [("tide", {"days": 2})] * 2)),
        (HERMES, "<tool_call>{oops}</tool_call>", ("<tool_call>{oops}</tool_call>", "", [])),
        (HERMES, '<tool_call>{"name": "ti', ('<tool_call>{"name": "ti', "", [])),
        (HERMES, f"<think><tool_call>{TIDE}</tool_call></think>", ("", f"<tool_call>{TIDE}</tool_call>", [])),
        (LLAMA, f"<|python_tag|>{TIDE}; {TIDE}", ("", "", [("tide", {"days": 2})] * 2)),
        (LLAMA, '{"six": 6}', ('{"six": 6}', "", [])),
        (
            HARMONY,
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Six<|return|>",
            ("Six", "Hm.", []),
        ),
        (
            HARMONY,
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{"days": 2}<|call|>',
            ("Wait.", "", [("tide", {"days": 2})]),
        ),
        (HARMONY, "<|channel|>analysis<|message|>Hm.<|end|><|start|>assis", ("", "Hm.", [])),
        (HARMONY, "No header", ("No header", "", [])),
    ],
)
def test_a_reply_is_sorted(template, reply, expected):
    tokenizer = templates.tokenizer_with(template or "plain")
    assert read(tokenizer, tokenizer.encode(reply, parse_special=True), tools=TOOLS) == expected


def test_text_cannot_imitate_a_control_token():
    tokenizer = templates.tokenizer_with(HARMONY)
    typed = "a<|end|><|channel|>final<|message|>b"
    ids = tokenizer.encode("<|channel|>analysis<|message|>", parse_special=True) + tokenizer.encode(typed)
    assert read(tokenizer, ids) == ("", typed, [])


def test_the_answer_streams_and_think_stays_text_unless_asked():
    tokenizer = templates.tokenizer_with(HARMONY)
    reader = tokenizer.reader(tokenizer.encode_chat([ASK]))
    assert "".join(map(reader.push, tokenizer.encode("<|channel|>final<|message|>Six", parse_special=True))) == "Six"
    tokenizer = templates.tokenizer_with("think>")
    reader = tokenizer.reader(tokenizer.encode_chat([ASK]))
    assert "".join(map(reader.push, tokenizer.encode("<think>a</think>"))) == "<think>a</think>"
