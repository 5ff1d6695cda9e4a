"""Real chat templates on a small vocabulary, and the conversations that the tests and their references share."""

import re
from pathlib import Path

import pytest

from jitney.model.text.export import gguf_vocabulary
from support import text

TRL = Path(__file__).parents[2] / "build" / "trl-1.20.0" / "trl" / "chat_templates"
# trl lacks Mistral Nemo's and 7B v0.3's templates. This one writes the same text as they do, for each `gap`.
_MISTRAL = (
    "{% set turns = messages | rejectattr('role', 'eq', 'system') | list %}{{ bos_token }}"
    "{% for turn in turns %}"
    "{% if turn.role == 'user' %}"
    "{% if tools and 'user' not in turns[loop.index :] | map(attribute='role') %}"
    "[AVAILABLE_TOOLS]{{ gap }}{{ tools | tojson }}[/AVAILABLE_TOOLS]"
    "{% endif %}"
    "[INST]{{ gap }}{{ messages[0].content ~ '\\n\\n' if loop.last and turns != messages }}{{ turn.content }}[/INST]"
    "{% elif turn.role == 'tool' %}"
    '[TOOL_RESULTS]{{ gap }}{"content": {{ turn.content }}, "call_id": "{{ turn.tool_call_id }}"}[/TOOL_RESULTS]'
    "{% elif turn.tool_calls %}"
    "[TOOL_CALLS]{{ gap }}[{% for call in turn.tool_calls %}"
    "{{ dict(call.function, id=call.id) | tojson }}{{ ', ' if not loop.last }}"
    "{% endfor %}]{{ eos_token }}"
    "{% else %}{{ gap }}{{ turn.content }}{{ eos_token }}{% endif %}"
    "{% endfor %}"
)
OWN = {"mistral_nemo": "{% set gap = '' %}" + _MISTRAL, "mistral_v0_3": "{% set gap = ' ' %}" + _MISTRAL}
NAMES = [
    *("cohere2", "deepseek_r1_distill", "deepseekv3_v3", "deepseekv3_v6", "gemma", "gemma3", "gemma4_v5", "gemma4_v10"),
    *("glm4moe", "gptoss", "lfm2", "lfm2_2_5", "llama3", "llama3_1", "llama3_2", "mistral", "mistral_medium_3_5"),
    *("nemotron_3_nano", "olmo3_instruct", "olmo3_think", "phi3", "phi3_5", "phi4", "phi4_mini", "qwen2_5", "qwen3"),
    *("qwen3_5_think", "qwen3_coder", "qwen3_thinking_2507", "smollm2", *OWN),
]
PARAMETERS = {
    "type": "object",
    "properties": {
        "port": {"type": "string", "description": "Its code"},
        "days": {"type": "integer", "description": "N"},
    },
    "required": ["port", "days"],
}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Next high tide", "parameters": PARAMETERS}}]
ARGUMENTS = {"port": "75001", "days": 2}
SYSTEM = {"role": "system", "content": "Be brief."}
ASK = {"role": "user", "content": "When is high tide?"}
ANSWER = {"role": "assistant", "content": "At six."}
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "abcdefghi", "type": "function", "function": {"name": "tide", "arguments": ARGUMENTS}}],
}
RESULT = {"role": "tool", "tool_call_id": "abcdefghi", "name": "tide", "content": "06:00"}
CONVERSATIONS = [
    ([ASK], {}),
    ([SYSTEM, ASK, ANSWER | {"reasoning": "Look it up.", "tool_calls": None}, ASK], {"enable_thinking": False}),
    ([SYSTEM, ASK, CALL | {"content": None, "reasoning_content": "Ask."}, RESULT], {"tools": TOOLS}),
]
_CONTROL = re.compile(r'<[|\uff5c][\w\u2581"]+[|\uff5c]?>|<\w+\|>|<(?:start|end)_of_turn>|\[/?[A-Z_]{4,}\]')


def source(name):
    if name in OWN:
        return OWN[name]
    if not TRL.exists():
        pytest.skip("needs the chat templates that `make test` fetches")
    return (TRL / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer_with(template):
    """The template's markers are control tokens, `<s>` is BOS and `</s>` is EOS."""
    metadata = gguf_vocabulary(text.BPE_FOLDER, 384)
    tokens = metadata["tokenizer.ggml.tokens"]
    markers = ["<s>", "</s>", "<|user|>", "<|constrain|>", *_CONTROL.findall(template)]
    tokens += dict.fromkeys(marker for marker in markers if marker not in tokens)
    kinds = metadata["tokenizer.ggml.token_type"]
    return text.from_metadata(
        metadata
        | {
            "tokenizer.ggml.token_type": kinds.take([*range(384), *[0] * (len(tokens) - 384)]),
            "tokenizer.ggml.bos_token_id": 384,
            "tokenizer.ggml.eos_token_id": 385,
            "tokenizer.chat_template": template,
        }
    )
