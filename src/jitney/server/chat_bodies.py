"""The request of a chat completion: its messages and its tools."""

import json
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from jitney.server.bodies import Alternatives, Body, Many, Strict
from jitney.server.errors import ApiError

MOST_MESSAGES = 10_000
MOST_TOOLS = 128


class CalledFunction(Strict):
    name: str
    arguments: dict[str, Any]

    @field_validator("arguments", mode="before")
    @classmethod
    def _decoded(cls, given: Any) -> Any:
        """OpenAI's API has JSON text here, and templates expect the object."""
        return json.loads(given or "{}") if isinstance(given, str) else given


class PastCall(Strict):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class RequestMessage(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None  # the tokenizer checks it
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Annotated[Many[PastCall], Field(default_factory=list, max_length=MOST_TOOLS)]
    tool_call_id: str | None = None

    def for_template(self) -> dict[str, Any]:
        """Some templates skip a role that they do not know, and few know OpenAI's newer name for `system`."""
        message = self.model_dump(exclude_none=True, exclude=None if self.tool_calls else {"tool_calls"})
        if self.tool_calls:
            message.setdefault("content", "")
        return message | {"role": "system" if self.role == "developer" else self.role}


class OfferedFunction(Strict):
    name: Annotated[str, Field(pattern="^[A-Za-z0-9_.-]{1,128}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    @field_validator("parameters")
    @classmethod
    def _describes_an_object(cls, schema: dict[str, Any]) -> dict[str, Any]:
        shapes = isinstance(schema.get("properties", {}), dict) and isinstance(schema.get("required", []), list)
        if schema.get("type", "object") != "object" or not shapes:
            raise ValueError("it must be the JSON Schema of an object")
        return schema


class Tool(Strict):
    type: Literal["function"]
    function: OfferedFunction


class ChatBody(Body):
    messages: Annotated[Many[RequestMessage], Field(max_length=MOST_MESSAGES)]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    chat_template_kwargs: Annotated[dict[str, Any], Field(default_factory=dict)]
    reasoning_effort: str | None = None
    tools: Annotated[Many[Tool], Field(default_factory=list, max_length=MOST_TOOLS)]
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _known_choice(cls, given: Any) -> Any:
        if not (given in ("none", "auto", "required") or isinstance(given, dict)):
            raise ValueError('it must be "none", "auto", "required" or {"type": "function", "function": {"name": ...}}')
        return Tool.model_validate(given) if isinstance(given, dict) else given

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs

    def settings(self) -> dict[str, Any]:
        budgets = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(budgets) > 1:
            raise ApiError(400, "max_tokens and max_completion_tokens differ: give one", param="max_tokens")
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        return {**super().settings(), "max_tokens": next(iter(budgets), None), "top_logprobs": self.top_logprobs}
