"""The settings of a turn."""

import operator
import secrets
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any

import numpy as np

from jitney.model.errors import JitneyError

MOST_TOP_LOGPROBS = 256
_INT32 = 2**31 - 1


@dataclass(frozen=True)
class Settings:
    """The default is greedy, with every other stage off. The stages run in the order of the fields."""

    max_tokens: int | None = 256  # None for as many as the context allows
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64  # prompt included; -1 for all tokens
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None  # None for a fresh one, which the result reports
    stop: tuple[str, ...] = ()
    stop_tokens: tuple[int, ...] = ()  # besides the model's own
    ignore_eos: bool = False
    logprobs: bool = False
    top_logprobs: int = 0

    @staticmethod
    def checked(**given: Any) -> "Settings":
        """Settings from a user's keywords, with a seed."""
        names = [field.name for field in fields(Settings)]
        if unknown := sorted(given.keys() - names):
            raise JitneyError(f"unknown setting {unknown[0]!r}; the settings are {', '.join(names)}")
        s = Settings(**given)
        stop = _several(s.stop)
        if not all(isinstance(text, str) and text for text in stop):
            raise JitneyError(f"stop is {s.stop!r}; each stop string must be text that is not empty")
        fresh = secrets.randbits(32) if s.temperature else 0
        return replace(
            s,
            max_tokens=None if s.max_tokens is None else whole("max_tokens", s.max_tokens, 0),
            repeat_penalty=real("repeat_penalty", s.repeat_penalty, 1e-3, 1e3),
            repeat_last_n=whole("repeat_last_n", s.repeat_last_n, -1),
            temperature=real("temperature", s.temperature, 0, 1e6),
            top_k=whole("top_k", s.top_k, 0),
            top_p=real("top_p", s.top_p, 0, 1),
            min_p=real("min_p", s.min_p, 0, 1),
            seed=fresh if s.seed is None else whole("seed", s.seed, 0, 2**64 - 1),
            stop=stop,
            stop_tokens=tuple(whole("a stop token", token, 0) for token in _several(s.stop_tokens)),
            top_logprobs=whole("top_logprobs", s.top_logprobs, 0, MOST_TOP_LOGPROBS),
        )

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1

    def for_sample(self, prompt: int, sample: int) -> "Settings":
        """The settings of one row of a batch. Its seed has 53 bits, so that it survives any reader of JSON."""
        state = np.random.SeedSequence(self.seed, spawn_key=(prompt, sample)).generate_state(1, np.uint64)
        return replace(self, seed=int(state[0]) >> 11)


def _several(value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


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
    return [whole("a token id", token, 0, vocabulary - 1) for token in ids]


def real(name: str, value: Any, least: float, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) <= most:
        raise JitneyError(f"{name} is {value!r}; it must be a number from {least:g} to {most:g}")
    return float(value)
