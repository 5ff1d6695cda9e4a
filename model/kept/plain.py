"""Jitney's own values as JSON, with their arrays apart. Unlike a pickle, it can name only Jitney's records."""

import sys
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np


class NotPlain(Exception):
    """A value that has no such form: a user's function, for one."""


def to_plain(value: Any, arrays: list[np.ndarray]) -> Any:
    """Equal for equal values, in any process. The value's arrays are appended to `arrays`."""

    def each(items: Any) -> list[Any]:
        return [to_plain(item, arrays) for item in items]

    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in (tuple, list):
        return [kind.__name__, *each(value)]
    if kind is dict:
        return ["dict", *each(value.items())]
    if kind is frozenset:
        return ["frozenset", *sorted(each(value), key=repr)]
    if kind is np.ndarray and value.dtype.kind in "biuf":
        arrays.append(value)
        return ["array", len(arrays) - 1]
    if isinstance(value, np.dtype | type(jnp.float32)):
        return ["dtype", np.dtype(value).name]
    if _is_record(value) and _record(value.__module__, value.__qualname__) is value:
        return ["class", value.__module__, value.__qualname__]
    if _is_record(kind) and _record(kind.__module__, kind.__qualname__) is kind:
        own = value._asdict() if hasattr(value, "_asdict") else {f.name: getattr(value, f.name) for f in fields(value)}
        return ["record", kind.__module__, kind.__qualname__, to_plain(own, arrays)]
    raise NotPlain(kind.__name__)


def from_plain(plain: Any, arrays: Sequence[np.ndarray]) -> Any:
    match plain:
        case ["array", index]:
            return arrays[index]
        case ["dtype", name]:
            return np.dtype(name)
        case ["class", module, name]:
            return _record(module, name)
        case ["record", module, name, own]:
            return _record(module, name)(**from_plain(own, arrays))
        case [kind, *items]:
            build: Any = {"tuple": tuple, "list": list, "dict": dict, "frozenset": frozenset}[kind]
            return build(from_plain(item, arrays) for item in items)
    return plain


def _is_record(kind: Any) -> bool:
    return isinstance(kind, type) and (is_dataclass(kind) or hasattr(kind, "_fields"))


def _record(module: str, name: str) -> Any:
    kind = getattr(sys.modules.get(module), name, None)
    if not (_is_record(kind) and kind.__module__.startswith("jitney.")):
        raise NotPlain(name)
    return kind
