"""Conversations to token ids, such that only the template can write a special token."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from jitney.model.errors import JitneyError
from jitney.model.text.markers import Splitter

Message = Mapping[str, Any]

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# A closed list, because some templates build a marker from the role: "<|" + role + "|>".
_ROLES = ("system", "developer", "user", "assistant", "tool")
_NOT_ARGUMENTS = {"self", "messages", "add_generation_prompt", "fallback_chatml", "most", "chat_template"}


@dataclass(frozen=True)
class ChatPrompt:
    tokens: list[int]
    history: int  # How many of the tokens come before the generation header.


class Chat:
    """One conversation, ready for its template.

    While the template runs, each special token spelled in a message is replaced by a run of digits, and it is put
    back only after the template's own markers have been cut out. Other messages reach the template untouched, so
    templates that trim, split or search them behave as they do in transformers.
    """

    def __init__(
        self,
        template: str,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        spellings: Mapping[str, str],
        special_markers: Splitter,
        encode: Callable[..., list[int]],
    ) -> None:
        self._template = template
        self._special_markers = special_markers
        self._encode = encode
        self._now = datetime.now()
        checked = _checked_messages(messages)
        # No message can contain a hash of itself, and digits pass unchanged through case filters and JSON.
        self._tag = str(int.from_bytes(hashlib.sha256(ascii((checked, variables)).encode()).digest()))
        self._hidden: dict[str, str] = {}
        self._messages = self._hide(checked)
        self._variables = {"tools": None, "documents": None, **spellings, **self._hide(variables)}

    def text(self, add_generation_prompt: bool) -> str:
        return self._reveal(self._render(self._messages, add_generation_prompt))

    def prompt(self, add_generation_prompt: bool, most: int | None) -> ChatPrompt:
        tokens = self._encode(self._render(self._messages, add_generation_prompt), self._reveal, most)
        history = self._tokens(self._messages, False) if add_generation_prompt else tokens
        return ChatPrompt(tokens, _shared_length(history, tokens))

    def reply(self) -> tuple[list[int], int]:
        *earlier, last = self._messages
        if last["role"] != "assistant" or not earlier:
            raise JitneyError("the conversation must end in an assistant message that follows another message")
        whole, prompt = self._render(self._messages, False), self._render(earlier, True)
        tokens = self._encode(whole, self._reveal)
        if whole.startswith(prompt):
            return tokens, _shared_length(tokens, self._encode(prompt, self._reveal))
        # This template writes the earlier turns differently once they are answered, so see where other replies diverge.
        others = [self._tokens([*earlier, {"role": "assistant", "content": content}], False) for content in "AB"]
        return tokens, _shared_length(tokens, *others)

    def _tokens(self, messages: list[Message], add_generation_prompt: bool) -> list[int]:
        return self._encode(self._render(messages, add_generation_prompt), self._reveal)

    def _render(self, messages: list[Message], add_generation_prompt: bool) -> str:
        from jitney.model.text.templates import render  # Importing Jinja would slow down every start.

        variables = {**self._variables, "messages": messages, "add_generation_prompt": add_generation_prompt}
        return render(self._template, variables, self._now)

    def _hide(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._hide(key): self._hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._hide(item) for item in value]
        if not isinstance(value, str):
            return value
        parts = []
        for start, end, token in self._special_markers.split(value):
            if token is None:
                parts.append(value[start:end])
            else:
                parts.append(f"{self._tag}{len(self._hidden):09d}")
                self._hidden[parts[-1]] = value[start:end]
        return "".join(parts)

    def _reveal(self, text: str) -> str:
        if not self._hidden:
            return text
        return re.sub(self._tag + "[0-9]{9}", lambda match: self._hidden.get(match[0], match[0]), text)


def checked_arguments(given: Any) -> dict[str, Any]:
    """A user's `chat_template_kwargs`, fit to be keywords of the tokenizer's chat methods. None stands for none."""
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise JitneyError(
            f'chat_template_kwargs must be an object such as {{"enable_thinking": false}}, not {given!r:.80}'
        )
    if taken := sorted(given.keys() & _NOT_ARGUMENTS):
        raise JitneyError(f"chat_template_kwargs cannot set {taken[0]}")
    return dict(given)


def _shared_length(*sequences: list[int]) -> int:
    differing = (index for index, column in enumerate(zip(*sequences, strict=False)) if len(set(column)) > 1)
    return next(differing, min(map(len, sequences)))


def _checked_messages(messages: Sequence[Message]) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages:
        raise JitneyError('messages must be a list of at least one {"role": ..., "content": ...}')
    return [_checked_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _checked_message(message: Message, name: str) -> Message:
    if not isinstance(message, Mapping):
        raise JitneyError(f'{name} must be {{"role": ..., "content": ...}}, got {type(message).__name__}')
    if message.get("role") not in _ROLES:
        raise JitneyError(f"{name} has the role {message.get('role')!r}; the roles are {', '.join(_ROLES)}")
    content = message.get("content")
    if isinstance(content, str) or (content is None and message.get("tool_calls")):
        return message
    if isinstance(content, list | tuple) and all(map(_is_text_part, content)):
        return {**message, "content": "".join(part["text"] for part in content)}
    raise JitneyError(f'{name} needs a content that is text, or a list of {{"type": "text", "text": ...}} parts')


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
