"""Divides a conversation into what a model would have seen, and the reply that it would have written.

A template renders a finished conversation for training, and that is not the prompt followed by the reply: it may drop
the system text, insert empty reasoning or append EOS. So the prompt is rendered on its own, as for generation, and
only the last turn is taken from the finished conversation.
"""

import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from jitney.model.errors import JitneyError
from jitney.model.text.chat import Chat, shared_length
from jitney.model.text.messages import REASONING_FIELDS, Message
from jitney.model.text.reply_format import Reasoning, reasoning_of

_SKIPS_REASONING = (
    "the model would reason before this reply, but the reply has no reasoning and is scored where that would begin. "
    'Give the message a reasoning_content, or set the chat template\'s "enable_thinking" to false'
)


class ScoredReply(NamedTuple):
    context: str
    text: str
    notice: str | None


def scored_reply(chat: Chat, stop_ids: Collection[int]) -> ScoredReply:
    """Reasoning in a field of the message is context. Reasoning spelled in its content is scored, as content."""
    earlier, last = _divided(chat)
    if last.get("tool_calls") and "tool_calls" not in chat.template:
        raise JitneyError(
            "the model's chat template has no place for the reply's tool_calls: write them as its content"
        )
    reasoning, turns = reasoning_of(chat.template), _Turns(chat, earlier)
    prompt = chat.render(earlier, True)
    answer = {name: value for name, value in last.items() if name not in REASONING_FIELDS}
    inline = ""
    if found := re.match(rf".*{re.escape(reasoning.closing)}\s*", answer.get("content", ""), re.DOTALL):
        inline, answer["content"] = found[0], answer["content"][found.end() :]

    empty_block, text = reasoning.split(turns.written(answer))
    if (content := answer.get("content", "").strip()) and content not in text and content in empty_block:
        empty_block, text = "", empty_block + text  # Harmony writes the content before a call as reasoning.
    # What stands before any content, such as harmony's channel, is context. A space belongs to the first word.
    lead, _, closing = reasoning.split(turns.written_around_content())[1].partition(turns.landmark)
    lead = lead.rstrip() if text.startswith(lead.rstrip()) else ""
    text = text[len(lead) :]
    if text.endswith(closing):
        text = text[: len(text) - len(closing)] + _closing_marker(chat, turns, closing, stop_ids)

    is_open = reasoning.is_open(prompt)
    if inline:
        if is_open and inline.lstrip().startswith(reasoning.opening):
            inline = inline.lstrip().removeprefix(reasoning.opening).lstrip("\n")
        return ScoredReply(prompt, inline + lead + text, None)
    if "reasoning_content" in last:
        return ScoredReply(_after_reasoning(prompt, last, reasoning, turns) + lead, text, None)
    would_reason = is_open or (bool(empty_block) and not reasoning.is_closed(prompt))
    return ScoredReply(prompt + lead, text, _SKIPS_REASONING if would_reason else None)


def format_1_reply(chat: Chat, encode: Callable[[str], list[int]]) -> tuple[list[int], int]:
    """The finished conversation, scored from where it leaves the prompt: the rule of results of format 1."""
    earlier, _ = _divided(chat)
    whole, prompt = chat.render(chat.messages, False), chat.render(earlier, True)
    others = [prompt]
    if not whole.startswith(prompt):
        others = [chat.render([*earlier, {"role": "assistant", "content": content}], False) for content in "AB"]
    tokens = encode(whole)
    return tokens, shared_length(tokens, *map(encode, others))


class _Turns:
    """What the template writes for an assistant's turn after `earlier`, from the end of the generation header on."""

    def __init__(self, chat: Chat, earlier: list[Message]) -> None:
        self._chat, self.landmark = chat, chat.landmark(0)
        # Turns before the last can change once they are answered, so texts are compared from the end of that one.
        self._start = chat.landmark(1)
        self._earlier = [*earlier[:-1], {**earlier[-1], "content": earlier[-1].get("content", "") + self._start}]
        self._header = reasoning_of(chat.template).without_prefill(self._ending([], True))
        self._probe = self._ending([{"role": "assistant", "content": self.landmark}], False)
        if self.landmark not in self._probe:
            raise JitneyError("the model's chat template leaves out the assistant's last message")
        if not self._probe.startswith(self._header):
            self._header = self._probe.partition(self.landmark)[0]

    def written(self, message: Message) -> str:
        text = self._ending([message], False)
        if not text.startswith(self._header):
            raise JitneyError("the model's chat template gives no sign of where the assistant's last message begins")
        return text[len(self._header) :]

    def written_around_content(self) -> str:
        return self._probe[len(self._header) :]

    def after_content_if_continued(self) -> str:
        return self._ending([{"role": "assistant", "content": self.landmark}], True).partition(self.landmark)[2]

    def _ending(self, more: list[Message], add_generation_prompt: bool) -> str:
        return self._chat.render([*self._earlier, *more], add_generation_prompt).rpartition(self._start)[2]


def _divided(chat: Chat) -> tuple[list[Message], Message]:
    *earlier, last = chat.messages
    if last["role"] != "assistant" or not earlier:
        raise JitneyError("the conversation must end in an assistant message that follows another message")
    return earlier, last


def _closing_marker(chat: Chat, turns: _Turns, closing: str, stop_ids: Collection[int]) -> str:
    """Of what follows the content, the marker that ends the turn and its line: not what ends a training example."""
    eos = chat.spellings.get("eos_token", "")
    marker = closing.removesuffix(eos)
    if marker != closing and marker.strip():
        continued = turns.after_content_if_continued()
        if continued.startswith(marker) and not continued.startswith(closing):
            closing = marker
    ends = (end for _, end, token in chat.special_markers.split(closing) if token in stop_ids)
    return closing[: len(closing) - len(closing[next(ends, len(closing)) :].lstrip())]


def _after_reasoning(prompt: str, message: Message, reasoning: Reasoning, turns: _Turns) -> str:
    """The prompt and the message's reasoning, as the template writes that, or else as the prompt invites it."""
    thought = message["reasoning_content"]
    block, _ = reasoning.split(turns.written(message))
    if block and thought.strip() in block:
        return reasoning.without_prefill(prompt) + block
    if reasoning.is_open(prompt):
        return f"{prompt}{thought}\n{reasoning.closing}\n\n"
    if thought.strip():
        raise JitneyError("the model's chat template has no place for the reply's reasoning: remove that field")
    return prompt
