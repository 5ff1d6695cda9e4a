"""Real chat templates on a small vocabulary, and the conversations that the tests and their references share."""

import re

from jitney.model.text.export import gguf_vocabulary
from support import text
from support.data import shared_file

NAMES = [
    *("cohere2", "deepseek_r1_distill", "deepseekv3_v3", "deepseekv3_v6", "gemma", "gemma3", "gemma4_v5", "gemma4_v10"),
    *("glm4moe", "gptoss", "granite4", "hermes3_tool_use", "lfm2_2_5", "llama3", "llama3_1", "llama3_2"),
    *("ministral3_reasoning", "mistral", "mistral_medium_3_5", "mistral_nemo", "nemotron_3_nano", "olmo3_instruct"),
    *("olmo3_think", "phi3", "phi3_5", "phi4", "phi4_mini", "qwen2_5", "qwen3", "qwen3_5_think", "qwen3_coder"),
    *("qwen3_thinking_2507", "smollm2", "smollm3"),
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
    return shared_file(f"templates/{name}.jinja").read_text(encoding="utf-8")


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
