"""The settings of a turn."""

import json
import math
import operator
import secrets
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from typing import Any

import numpy as np

from jitney.model.errors import JitneyError

MOST_TOP_LOGPROBS = 256
CONSTRAINTS: dict[str, tuple[Any, str]] = {
    "json_schema": (dict | bool, "a dict"),
    "regex": (str, "text"),
    "grammar": (str, "text"),
}
OTHER_NAMES = {  # transformers', vLLM's and llama.cpp's
    **dict.fromkeys(("max_new_tokens", "max_completion_tokens", "n_predict"), "here it is max_tokens"),
    **dict.fromkeys(("stop_token_ids", "eos_token_id"), "here it is stop_tokens"),
    **dict.fromkeys(("n", "num_return_sequences"), "generate_many takes n"),
    "repetition_penalty": "here it is repeat_penalty, which with repeat_last_n=-1 counts every token",
    "stop_strings": "here it is stop",
    "do_sample": "a temperature above 0 samples, and 0 is greedy",
}
_INT32 = 2**31 - 1


@dataclass(frozen=True)
class Settings:
    """The default is greedy, with every other stage off. docs/python.md says in which order the stages run."""

    max_tokens: int | None = 256  # None or -1 for as many as the context allows
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64  # prompt included; -1 for all tokens
    temperature: float = 0.0
    top_k: int = 0  # 0 or -1 is off
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None  # None or -1 for a fresh one, which the result reports
    stop: tuple[str, ...] = ()
    stop_tokens: tuple[int, ...] = ()  # besides the model's own
    ignore_eos: bool = False
    logprobs: bool = False
    top_logprobs: int = 0
    presence_penalty: float = 0.0  # this and the next count only generated tokens
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()  # (id, value); given as pairs or as a mapping
    json_schema: dict[str, Any] | bool | None = field(default=None, hash=False)
    regex: str | None = None
    grammar: str | None = None  # Lark or GBNF

    @staticmethod
    def checked(**given: Any) -> "Settings":
        """Settings from a user's keywords, with a seed."""
        names = [each.name for each in fields(Settings)]
        if unknown := sorted(given.keys() - names):
            hint = OTHER_NAMES.get(unknown[0], f"the settings are {', '.join(names)}")
            raise JitneyError(f"unknown setting {unknown[0]!r}; {hint}")
        s = Settings(**given)
        stop = _several(s.stop)
        if not all(isinstance(text, str) and text for text in stop):
            raise JitneyError(f"stop is {s.stop!r}; each stop string must be text that is not empty")
        s._check_constraint()
        fresh = secrets.randbits(32) if s.temperature else 0
        seed = -1 if s.seed is None else whole("seed", s.seed, -1, 2**64 - 1)
        budget = -1 if s.max_tokens is None else whole("max_tokens", s.max_tokens, -1)
        # In vLLM and in OpenAI's completions, logprobs is the number of alternatives.
        alternatives = (
            s.logprobs if type(s.logprobs) is int and s.logprobs > 1 and not s.top_logprobs else s.top_logprobs
        )
        return replace(
            s,
            max_tokens=None if budget < 0 else budget,
            repeat_penalty=real("repeat_penalty", s.repeat_penalty, 1e-3, 1e3),
            repeat_last_n=whole("repeat_last_n", s.repeat_last_n, -1),
            temperature=real("temperature", s.temperature, 0, 1e6),
            top_k=max(0, whole("top_k", s.top_k, -1)),
            top_p=real("top_p", s.top_p, 0, 1),
            min_p=real("min_p", s.min_p, 0, 1),
            seed=fresh if seed < 0 else seed,
            stop=stop,
            stop_tokens=tuple(whole("a stop token", token, 0) for token in _several(s.stop_tokens)),
            top_logprobs=whole("top_logprobs", alternatives, 0, MOST_TOP_LOGPROBS),
            presence_penalty=real("presence_penalty", s.presence_penalty, -1e3, 1e3),
            frequency_penalty=real("frequency_penalty", s.frequency_penalty, -1e3, 1e3),
            logit_bias=_checked_bias(s.logit_bias),
        )

    @property
    def constraint(self) -> tuple[str, str] | None:
        """Which of CONSTRAINTS is set, and its text."""
        if self.json_schema is not None:
            return "json_schema", json.dumps(self.json_schema, allow_nan=False)
        return next(((name, text) for name in CONSTRAINTS if (text := getattr(self, name)) is not None), None)

    def _check_constraint(self) -> None:
        given = [name for name in CONSTRAINTS if getattr(self, name) is not None]
        if len(given) > 1:
            raise JitneyError(f"a turn takes one constraint, not both {given[0]} and {given[1]}")
        for name in given:
            value, (kind, wanted) = getattr(self, name), CONSTRAINTS[name]
            if not isinstance(value, kind):
                raise JitneyError(f"{name} must be {wanted}, not {type(value).__name__}")
            if self.ignore_eos:
                raise JitneyError(f"ignore_eos does not go with a {name}: a stop token is what ends its answer")
        try:
            json.dumps(self.json_schema, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise JitneyError(f"json_schema is not JSON: {error}") from None

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1

    def for_sample(self, prompt: int, sample: int) -> "Settings":
        """The settings of one row of a batch. Its seed has 53 bits, so that it survives any reader of JSON."""
        state = np.random.SeedSequence(self.seed, spawn_key=(prompt, sample)).generate_state(1, np.uint64)
        return replace(self, seed=int(state[0]) >> 11)


def for_each_prompt(given: dict[str, Any], prompts: int) -> list[Settings]:
    """Checked settings with one seed, from keywords in which a constraint may be a list with an entry for each."""
    lists = {name: given[name] for name in CONSTRAINTS if isinstance(given.get(name), list | tuple)}
    common = Settings.checked(**given | dict.fromkeys(lists))
    for name, entries in lists.items():
        if len(entries) != prompts:
            raise JitneyError(f"{name} lists {len(entries)} entries for {prompts} prompts")
    own = ({name: entries[index] for name, entries in lists.items()} for index in range(prompts))
    return [Settings.checked(**vars(common) | each) if each else common for each in own]


def _several(value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def _checked_bias(given: Any) -> tuple[tuple[int, float], ...]:
    """Ids may be text, as JSON's keys are."""
    bias: dict[int, float] = {}
    for pair in given.items() if isinstance(given, Mapping) else _several(given):
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise JitneyError(f"logit_bias maps token ids to numbers, as in {{15: -2.5}}, not {given!r:.80}")
        key, value = pair
        token = whole("an id in logit_bias", int(key) if isinstance(key, str) and key.isdecimal() else key, 0)
        if token in bias:
            raise JitneyError(f"logit_bias names token {token} twice")
        bias[token] = real(f"the logit_bias of token {token}", value, -math.inf, 1e6)
    return tuple(bias.items())


def checked_processors(given: Any) -> tuple[Any, ...]:
    """One function stands for a list of one, as one stop string does."""
    processors = _several(given)
    for processor in processors:
        if not (callable(processor) and isinstance(processor, Hashable)):
            raise JitneyError(f"a processor is a hashable function of (logits, tokens, length), not {processor!r}")
    return processors


def says_stop(answer: Any) -> bool:
    """Whether a callback returned False: Python's, or the one that comparing NumPy or JAX numbers gives."""
    return answer is False or (getattr(answer, "shape", None) == () and answer.dtype == bool and not answer)


def whole(name: str, value: Any, least: int, most: int = _INT32) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= value <= most:
        raise JitneyError(f"{name} is {value!r}; it must be a whole number from {least} to {most}")
    return operator.index(value)


def checked_ids(values: Sequence[Any], vocabulary: int) -> list[int]:
    ids = values.tolist() if hasattr(values, "tolist") else list(values)
    if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < vocabulary:
        return ids
    if ids and isinstance(ids[0], str | list | tuple):
        raise JitneyError("this is a batch, where one sequence was expected: generate_many and score_many take several")
    return [whole("a token id", token, 0, vocabulary - 1) for token in ids]


def real(name: str, value: Any, least: float, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) <= most:
        raise JitneyError(f"{name} is {value!r}; it must be a number from {least:g} to {most:g}")
    return float(value)
