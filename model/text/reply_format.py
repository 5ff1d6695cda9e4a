"""How chat models lay out a reply: where they reason, and how they call tools. The chat template tells which way."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from jitney.model.text.tool_calls import CallSyntax, Tools, call_syntax_of


class Reasoning(NamedTuple):
    """The markers around the reasoning that comes before an answer."""

    opening: str
    closing: str

    def split(self, turn: str) -> tuple[str, str]:
        """The block of reasoning that a turn begins with, if any, and the rest."""
        found = re.match(rf"\s*(?:{self._opening}.*?)?{self._closing}\n*", turn, re.DOTALL)
        end = found.end() if found else 0
        return turn[:end], turn[end:]

    def is_open(self, prompt: str) -> bool:
        """Whether the generation prompt has begun the reasoning for the model."""
        return prompt.rstrip().endswith(self.opening.rstrip())

    def is_closed(self, prompt: str) -> bool:
        """Whether the generation prompt has ended it, so that the model answers at once."""
        return self != HARMONY and prompt.rstrip().endswith(self.closing)

    def without_prefill(self, prompt: str) -> str:
        """The generation prompt without whatever it writes of the reasoning."""
        if self.is_closed(prompt):
            prompt = prompt.rstrip().removesuffix(self.closing)
        return prompt.rstrip().removesuffix(self.opening.rstrip()) if self.is_open(prompt) else prompt

    @property
    def _opening(self) -> str:
        return re.escape(self.opening)

    @property
    def _closing(self) -> str:
        return re.escape(self.closing)


THINK = Reasoning("<think>", "</think>")
# gpt-oss. A reply is several messages, each with a header that names its channel and may name a tool.
HARMONY = Reasoning("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")
_BY_SIGN = {
    "<|channel|>final": HARMONY,
    "<|channel>": Reasoning("<|channel>thought\n", "<channel|>"),  # Gemma 4
    "[THINK]": Reasoning("[THINK]", "[/THINK]"),  # Mistral
}


def reasoning_of(template: str) -> Reasoning:
    return next((reasoning for sign, reasoning in _BY_SIGN.items() if sign in template), THINK)


@dataclass(frozen=True)
class ReplyFormat:
    """What can follow one generation prompt."""

    reasoning: Reasoning
    is_reasoning: bool  # The prompt has begun the reasoning.
    may_reason: bool  # The model provides for reasoning, and the prompt has not ended it.
    calls: CallSyntax | None  # None unless tools are offered, and in a known way.
    tools: Tools
    # Whether reasoning and calls are taken out of the text. `<think>` is text, and can stay; other markers are not.
    apart: bool
    must_call: bool = False
    one_call: bool = False  # at most

    @staticmethod
    def after(prompt: str, template: str, tools: Tools | None, has_think_token: bool) -> "ReplyFormat":
        reasoning = reasoning_of(template)
        provided = reasoning != THINK or (has_think_token and "think>" in template)
        may_reason = provided and not reasoning.is_closed(prompt)
        calls = call_syntax_of(template) if tools else None
        return ReplyFormat(reasoning, reasoning.is_open(prompt), may_reason, calls, tools or (), reasoning != THINK)
