"""Checks the messages of a conversation, and puts them in the form in which transformers gives them to a template."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from jitney.model.errors import JitneyError
from jitney.model.text.tool_calls import function_of

Message = Mapping[str, Any]

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
# A closed list, because some templates build a marker from the role: "<|" + role + "|>".
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")


def checked_messages(messages: Sequence[Message]) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages:
        raise JitneyError('messages must be a list of at least one {"role": ..., "content": ...}')
    return [_checked_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def normalized(message: Message) -> Message:
    """Without null fields, which templates would take for values, and with its reasoning under both usual names."""
    fields = {name: value for name, value in message.items() if value is not None}
    reasoning = next((fields[name] for name in REASONING_FIELDS if name in fields), None)
    return fields if reasoning is None else {"thinking": reasoning, **fields, "reasoning_content": reasoning}


def as_json(value: Any, drops_nulls: bool = False) -> Any:
    """With lists in place of the arrays that pandas and Ray put in a row."""
    if isinstance(value, Mapping):
        return {key: as_json(item, drops_nulls) for key, item in value.items() if not (drops_nulls and item is None)}
    if isinstance(value, list | tuple):
        return [as_json(item, drops_nulls) for item in value]
    return as_json(value.tolist(), drops_nulls) if hasattr(value, "tolist") else value


def has_null_parameter(value: Any) -> bool:
    """No JSON Schema has one. It shows that Arrow gave each row's tools and calls the fields of all other rows."""
    if isinstance(value, list):
        return any(map(has_null_parameter, value))
    if not isinstance(value, dict):
        return False
    properties = value.get("properties")
    return (isinstance(properties, dict) and None in properties.values()) or has_null_parameter(list(value.values()))


def quoted_arguments(messages: Sequence[Message]) -> list[str]:
    """How `tojson` writes the arguments of calls that have them as JSON text already, as in OpenAI's files."""
    calls = (call for message in messages for call in message.get("tool_calls") or () if isinstance(call, Mapping))
    given = (function.get("arguments") for function in map(function_of, calls) if isinstance(function, Mapping))
    return [
        json.dumps(arguments, ensure_ascii=False) for arguments in given if arguments and isinstance(arguments, str)
    ]


def _checked_message(message: Message, name: str) -> Message:
    if not isinstance(message, Mapping):
        raise JitneyError(f'{name} must be {{"role": ..., "content": ...}}, got {type(message).__name__}')
    if message.get("role") not in _ROLES:
        raise JitneyError(f"{name} has the role {message.get('role')!r:.80}; the roles are {', '.join(_ROLES)}")
    if wrong := [field for field in REASONING_FIELDS if not isinstance(message.get(field), str | None)]:
        raise JitneyError(f"the {wrong[0]} of {name} must be text")
    if not isinstance(message.get("tool_calls") or None, list | None):
        raise JitneyError(f"the tool_calls of {name} must be a list")
    content = message.get("content")
    if isinstance(content, str) or (content is None and message.get("tool_calls")):
        return message
    if isinstance(content, list | tuple) and all(map(_is_text_part, content)):
        return {**message, "content": "".join(part["text"] for part in content)}
    raise JitneyError(f'{name} needs a content that is text, or a list of {{"type": "text", "text": ...}} parts')


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)
