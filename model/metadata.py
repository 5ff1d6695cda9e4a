"""Checked reading of a model's settings, which are untrusted."""

import reprlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jitney.model.errors import JitneyError

LARGEST = 1 << 30  # sizes and positions are int32 on the device


class Metadata:
    """GGUF metadata or a `config.json`. A setting without a default is required, and null counts as absent."""

    def __init__(self, values: Mapping[str, Any], source: str, prefix: str = "") -> None:
        self.values, self.source, self.prefix = values, source, prefix
        self._read: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return self.raw(key) is not None

    def raw(self, key: str) -> Any:
        self._read.add(key)
        value = self.values.get(self.prefix + key)
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else value

    def unread(self) -> list[str]:
        keys = (key.removeprefix(self.prefix) for key in self.values if key.startswith(self.prefix))
        return [key for key in keys if key not in self._read]

    def refusal(self, key: str, reason: str) -> JitneyError:
        return JitneyError(f"{self.source}: {self.prefix}{key} is {reprlib.repr(self.raw(key))}, {reason}")

    def integer(self, key: str, default: int | None = None, *, low: int = 1, high: int = LARGEST) -> int:
        value = self._value(key, default)
        if type(value) is not int or not low <= value <= high:
            raise self.refusal(key, f"but must be a whole number from {low} to {high}")
        return value

    def number(self, key: str, default: float | None = None, *, low: float = 1e-30) -> float:
        """Rounded to float32, as GGUF stores it, so that a folder and its converted file agree."""
        value = self._value(key, default)
        if not _within(value, low):
            raise self.refusal(key, f"but must be a number from {low:g} to 1e+30")
        return float(np.float32(value))

    def numbers(self, key: str, count: int) -> list[float]:
        values = self._value(key, None)
        if not isinstance(values, list) or len(values) != count or not all(_within(x, 1e-30) for x in values):
            raise self.refusal(key, f"but must be a list of {count} positive numbers")
        return values

    def integers(self, key: str, count: int, options: range) -> list[int]:
        values = self._value(key, None)
        if (
            not isinstance(values, list)
            or len(values) != count
            or not all(type(x) is int and x in options for x in values)
        ):
            raise self.refusal(key, f"but must be a list of {count} whole numbers from {options[0]} to {options[-1]}")
        return values

    def flag(self, key: str, default: bool) -> bool:
        return self.choice(key, (True, False), default)

    def choice(self, key: str, options: Collection[Any], default: Any = None) -> Any:
        value = self._value(key, default)
        if not _among(value, options):
            raise self.refusal(key, f"which is not supported. Supported: {', '.join(map(str, options))}")
        return value

    def choices(self, key: str, options: Collection[Any], count: int) -> list[Any]:
        values = self._value(key, None)
        if not isinstance(values, list) or len(values) != count or not all(_among(x, options) for x in values):
            raise self.refusal(key, f"but must be a list of {count} of these: {', '.join(map(str, options))}")
        return values

    def only(self, key: str, neutral: Any) -> None:
        """Refuses a setting that is not implemented, unless it has the value at which it does nothing."""
        if key in self and self.raw(key) != neutral:
            raise self.refusal(key, "which is not supported")

    def section(self, key: str) -> dict[str, Any]:
        value = self._value(key, {})
        if not isinstance(value, dict):
            raise self.refusal(key, "but must be an object")
        return value

    def _value(self, key: str, default: Any) -> Any:
        if key in self:
            return self.raw(key)
        if default is None:
            raise JitneyError(f"{self.source} lacks {self.prefix}{key}")
        return default


def _within(value: Any, low: float) -> bool:
    return type(value) in (int, float) and low <= value <= 1e30


def _among(value: Any, options: Collection[Any]) -> bool:
    return any(type(value) is type(option) and value == option for option in options)
