"""Reads the file of `generate --prompts`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jitney.cli import output
from jitney.data.readers import read_records
from jitney.data.records import Record, as_list
from jitney.model.errors import JitneyError

if TYPE_CHECKING:
    from jitney.model.text.chat import ChatPrompt
    from jitney.model.text.tokenizer import Tokenizer

_SOURCES = ("prompt", "messages", "text")


@dataclass(frozen=True)
class PromptRow:
    id: Any
    place: str
    prompt: str | list[Any]  # text, or messages

    def encode(self, tokenizer: "Tokenizer", context: int, parse_special: bool) -> "list[int] | ChatPrompt":
        """The ids, so that whatever is wrong with them is reported with the row's line."""
        with _at(self.place):
            chat = None if isinstance(self.prompt, str) else tokenizer.encode_chat(self.prompt)
            ids = chat.tokens if chat else tokenizer.encode(str(self.prompt), parse_special=parse_special)
            if len(ids) >= context:
                raise JitneyError(
                    f"the prompt has {len(ids)} tokens, and a context of {context} leaves no room to answer"
                )
        return chat or ids


def read_prompts(path: Path, encoding: str, format: str | None, opening: list[Any], chat: bool) -> list[PromptRow]:
    """With `chat`, text becomes a user's message. `opening` goes before every conversation."""
    rows: list[PromptRow] = []
    unused: dict[str, None] = {}
    for number, record in enumerate(read_records(path, encoding=encoding, format=format)):
        place = f"{path}, {record.place}"
        with _at(place):
            prompt = _prompt(record, opening, chat)
        rows.append(PromptRow(number if record.get("id") in (None, "") else record.get("id"), place, prompt))
        unused |= {name: None for name in record.fields if name.casefold() not in (*_SOURCES, "id")}
    if not rows:
        raise JitneyError(f"{path} holds no prompts")
    if unused:
        output.note(f"notice: these fields of {path} are not used: {', '.join(unused)}")
    return rows


def _prompt(record: Record, opening: list[Any], chat: bool) -> str | list[Any]:
    if record.problem:
        raise JitneyError(record.problem)
    found = record.filled(_SOURCES)
    if len(found) != 1:
        raise JitneyError(f"a row needs exactly one of the fields prompt, text and messages; it has {record.listed()}")
    value = record.get(found[0])
    if found == ["messages"]:
        if not (value := as_list("messages", value)):
            raise JitneyError('messages must be a list of at least one {"role": ..., "content": ...}')
        if opening and isinstance(value[0], dict) and value[0].get("role") == "system":
            raise JitneyError("the row has a system message, and --system gives another")
        return [*opening, *value]
    if not isinstance(value, str) or not value:
        raise JitneyError("the prompt must be text that is not empty")
    if opening and not chat:
        raise JitneyError("the row is plain text, for which --system needs --chat")
    return [*opening, {"role": "user", "content": value}] if chat else value


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except JitneyError as error:
        raise JitneyError(f"{place}: {error}") from error
