"""The requests that the server takes. Types are checked here; the session checks the ranges of its own settings."""

import json
from abc import abstractmethod
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic_core
from pydantic import BaseModel, ConfigDict, FailFast, Field, ValidationError, field_validator, model_validator

from jitney.server.errors import ApiError

T = TypeVar("T")
Many = Annotated[list[T], FailFast()]  # a million wrong items make one error, not a million
Alternatives = Annotated[int, Field(ge=0, le=20)]
Stop = Annotated[str, Field(max_length=256)]

# Features that an endpoint lacks, with the values that leave them off.
_OFF: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "suffix": ("",),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "annotations": ([],),
    "modalities": (["text"],),
    # vLLM's and llama.cpp's, which their clients send with every request
    **dict.fromkeys(("include_stop_str_in_output", "continue_final_message", "use_beam_search"), (False,)),
    **dict.fromkeys(("skip_special_tokens", "add_generation_prompt"), (True,)),
    **dict.fromkeys(("min_tokens", "mirostat"), (0,)),
    **dict.fromkeys(("length_penalty", "typical_p"), (1,)),
}
# Parameters that cannot change an answer, and what clients leave in a message that they send back.
_IGNORED = {
    "cache_prompt",
    "include_obfuscation",
    "index",
    "metadata",
    "parallel_tool_calls",
    "parsed",
    "parsed_arguments",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
_SETTINGS = {"temperature", "top_p", "top_k", "min_p", "repeat_penalty", "repeat_last_n", "stop", "ignore_eos"}
_SETTINGS |= {"frequency_penalty", "presence_penalty", "logit_bias", "regex", "grammar"}


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _supported(cls, given: Any) -> Any:
        """Null means the default, as it does for OpenAI."""
        if not isinstance(given, dict):
            return given
        present = {name: value for name, value in given.items() if value is not None}
        known = {field.alias or name for name, field in cls.model_fields.items()} | _IGNORED
        for name, value in present.items():
            if name not in known and value not in _OFF.get(name, ()):
                only = f", except as {' or '.join(map(json.dumps, _OFF[name]))}" if name in _OFF else ""
                message = f"{name[:80]!r} is not supported{only}"
                raise ApiError(400, message, param=name[:80], code="unsupported_parameter")
        return present


class StreamOptions(Strict):
    include_usage: bool = False


class NamedSchema(Strict):
    name: str = ""
    description: str = ""
    definition: Annotated[dict[str, Any], Field(alias="schema")]
    strict: bool = True  # Every schema is enforced.


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def constraint(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ApiError(400, "the type json_schema and the field json_schema go together", param="response_format")
        if self.json_schema is not None:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class Body(Strict):
    """What both endpoints share."""

    model: str = ""
    n: Annotated[int, Field(ge=1)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64
    stop: Annotated[Many[Stop], Field(max_length=32)] = []
    stop_token_ids: Annotated[Many[int], Field(max_length=32)] = []
    repetition_penalty: float = 1.0  # transformers' and vLLM's, which counts every token
    ignore_eos: bool = False
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[str, float] = {}
    response_format: ResponseFormat = ResponseFormat(type="text")
    regex: str | None = None
    grammar: str | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _listed_stop(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @classmethod
    def parse(cls, body: bytearray) -> Self:
        try:
            return cls.model_validate(pydantic_core.from_json(body, allow_inf_nan=False, cache_strings=False))
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            if not first["loc"]:
                raise ApiError(400, "the body must be a JSON object") from None
            place, message = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
            raise ApiError(400, f"{place}: {message}", param=str(first["loc"][0])) from None
        except ValueError as error:
            raise ApiError(400, f"the body is not JSON: {error}") from None

    @property
    def choices(self) -> int:
        return self.n

    @property
    @abstractmethod
    def wants_logprobs(self) -> bool: ...

    def settings(self) -> dict[str, Any]:
        """The keywords of `Settings`. Clients of llama.cpp and vLLM send the seed -1 for a fresh one."""
        seed = None if self.seed is None or self.seed == -1 else self.seed % 2**64
        settings = self.model_dump(include=_SETTINGS)
        if self.repetition_penalty != 1:
            if self.repeat_penalty != 1 or "repeat_last_n" in self.model_fields_set:
                message = "repetition_penalty takes the place of repeat_penalty and repeat_last_n: give it or them"
                raise ApiError(400, message, param="repetition_penalty")
            settings |= {"repeat_penalty": self.repetition_penalty, "repeat_last_n": -1}
        schema = self.response_format.constraint()
        return settings | {"seed": seed, "stop_tokens": self.stop_token_ids, "json_schema": schema}


class CompletionBody(Body):
    prompt: list[Any]  # each is text or ids
    max_tokens: int = 16
    logprobs: Alternatives | None = None
    echo: bool = False
    parse_special: bool = False

    @field_validator("prompt", mode="before")
    @classmethod
    def _listed_prompt(cls, given: Any) -> Any:
        if isinstance(given, str) or _is_ids(given):
            return [given]
        if isinstance(given, list) and all(isinstance(item, str) or _is_ids(item) for item in given):
            return given
        raise ValueError("it must be text, a list of token ids, or a list of either")

    @property
    def choices(self) -> int:
        return len(self.prompt) * self.n

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs is not None

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "max_tokens": self.max_tokens, "top_logprobs": self.logprobs or 0}


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) <= {int}
