"""A row of a user's file, and the values of its fields."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from jitney.model.errors import JitneyError


@dataclass(frozen=True)
class Record:
    """One row. If it could not be read, `problem` says why, and the rows after it are still good."""

    line: int  # where it starts, from 1; or where there are no lines, its index
    fields: Mapping[str, Any]
    problem: str | None = None
    unit: str = "line"

    @property
    def place(self) -> str:
        return f"{self.unit} {self.line}"

    def listed(self) -> str:
        return ", ".join(map(repr, self.fields)) or "none"

    def name(self, wanted: str) -> str | None:
        """The row's own spelling of a field's name, which may differ in case."""
        if wanted in self.fields:
            return wanted
        folded = wanted.casefold()
        return next((name for name in self.fields if str(name).casefold() == folded), None)

    def get(self, wanted: str) -> Any:
        name = self.name(wanted)
        return None if name is None else self.fields[name]

    def filled(self, names: Iterable[str]) -> list[str]:
        """Those of `names` that have a value, or else the first that is there at all.

        A table that mixes forms of row has nulls or empty cells in the columns of the others.
        """
        present = [name for name in names if self.name(name)]
        return [name for name in present if _is_filled(self.get(name))] or present[:1]


def as_text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise JitneyError(f"{name} must be text, not {_kind(value)}")
    return value


def as_list(name: str, value: Any) -> list[Any]:
    """A cell of a table spells its list in JSON."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise JitneyError(f"{name} must be a list, or a list spelled in JSON") from None
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple):
        raise JitneyError(f"{name} must be a list, not {_kind(value)}")
    return list(value)


def spelled(value: Any) -> str:
    """What JSON has no type for, such as Parquet's bytes, dates and decimals."""
    return value.hex() if isinstance(value, bytes) else value.isoformat() if hasattr(value, "isoformat") else str(value)


def _is_filled(value: Any) -> bool:
    """An array would answer a comparison element by element."""
    return bool(value) if isinstance(value, str) else value is not None


def _kind(value: Any) -> str:
    return "null" if value is None else type(value).__name__
