"""Conversations as text, such that only the template can write a special token."""

import hashlib
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from jitney.model.errors import JitneyError
from jitney.model.text.markers import Splitter
from jitney.model.text.messages import Message, quoted_arguments
from jitney.model.text.reply_format import ReplyFormat

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_NOT_ARGUMENTS = {"self", "messages", "add_generation_prompt", "fallback_chatml", "limit", "most", "chat_template"}
_MOST_NOTICES = 100


@dataclass(frozen=True)
class ChatPrompt:
    tokens: list[int]
    history: int  # How many of the tokens come before the generation header.
    reply: ReplyFormat | None = None  # How the model will lay out its answer.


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
    ) -> None:
        self.template, self.spellings, self.special_markers = template, spellings, special_markers
        self._now = datetime.now()
        # No message can contain a hash of itself, and digits pass unchanged through case filters and JSON.
        self._tag = str(int.from_bytes(hashlib.sha256(repr((messages, variables)).encode()).digest()[:10]))
        self._stand_ins: dict[str, str] = {}
        self.messages: list[Message] = self._hide(messages)
        self._variables = self._hide(variables)

    def render(self, messages: Sequence[Message], add_generation_prompt: bool) -> str:
        """The template's text for `self.messages` or a variation of them, with typed markers still hidden."""
        from jitney.model.text.templates import render  # Importing Jinja would slow down every start.

        variables = {"tools": None, "documents": None, **self.spellings, **self._variables}
        variables |= {"messages": messages, "add_generation_prompt": add_generation_prompt}
        return render(self.template, variables, self._now)

    def reveal(self, text: str) -> str:
        for spelling, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, spelling)
        return text

    def landmark(self, number: int) -> str:
        """A text that the conversation does not hold, by which to find a place in what the template writes."""
        return f"{self._tag}1{number:07d}"

    def omissions(self, messages: Sequence[Message], add_generation_prompt: bool) -> Iterator[str]:
        """A sentence on each kind of input that never reaches the prompt for `messages`."""
        for name, value in self._variables.items():
            if value not in (None, []) and name != "strftime_now" and name not in self.template:
                yield f"the model's chat template does not use {name!r:.80}, so that changes nothing"
        if "tool_calls" not in self.template and any(message.get("tool_calls") for message in messages):
            yield "the model's chat template leaves a message's tool_calls out of the prompt"
        # Only these are ever skipped by real templates, and most conversations are spared another rendering.
        doubtful = {at for at, message in enumerate(messages) if message["role"] not in ("user", "assistant")}
        if doubtful:
            marked = [{**m, "content": self.landmark(at)} if at in doubtful else m for at, m in enumerate(messages)]
            written = set(re.findall(self._tag + "1[0-9]{7}", self.render(marked, add_generation_prompt)))
            for role in sorted({messages[at]["role"] for at in doubtful if self.landmark(at) not in written}):
                yield f"the model's chat template leaves a {role} message out of the prompt"

    def misquoting(self, text: str) -> str | None:
        if not any(quoted in text for quoted in quoted_arguments(self.messages)):
            return None
        return (
            "a call's arguments are JSON text, and the model's chat template writes them as one quoted string, "
            "which the model would not. Give them as an object"
        )

    def _hide(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._hide(key): self._hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._hide(item) for item in value]
        if isinstance(value, str):
            for marker in self.special_markers.present(value):
                stand_in = self._stand_ins.setdefault(marker.text, f"{self._tag}0{len(self._stand_ins):07d}")
                value = value.replace(marker.text, stand_in)
        return value


class Notices:
    """Logs each sentence once, since a job would otherwise repeat it for every row."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def give(self, sentence: str) -> None:
        if sentence not in self._given and len(self._given) < _MOST_NOTICES:
            self._given.add(sentence)
            logging.getLogger("jitney").warning("%s", sentence)


def checked_arguments(given: Any) -> dict[str, Any]:
    """A user's `chat_template_kwargs`, fit to be keywords of the tokenizer's chat methods. None stands for none."""
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        example = '{"enable_thinking": false}'
        raise JitneyError(f"chat_template_kwargs must be an object such as {example}, not {given!r:.80}")
    if taken := sorted(given.keys() & _NOT_ARGUMENTS):
        raise JitneyError(f"chat_template_kwargs cannot set {taken[0]}")
    for name in ("tools", "documents"):
        value = given.get(name)
        if value is not None and not (isinstance(value, list | tuple) and all(isinstance(x, Mapping) for x in value)):
            raise JitneyError(f"{name} must be a list of JSON objects, not {value!r:.80}")
    # A template takes the text "false" for true.
    if not isinstance(given.get("enable_thinking"), bool | None):
        raise JitneyError(f"enable_thinking must be true or false, not {given['enable_thinking']!r:.80}")
    return dict(given)


def shared_length(*sequences: Sequence[Any]) -> int:
    differing = (index for index, column in enumerate(zip(*sequences, strict=False)) if len(set(column)) > 1)
    return next(differing, min(map(len, sequences)))
