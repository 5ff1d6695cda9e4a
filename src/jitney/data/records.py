"""A row of a user's file, and the values of its fields."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import isnan
from typing import Any

from jitney.model.errors import JitneyError

# Names under which data sets keep what comes before or after a text.
_SURROUNDINGS = ("context", "system", "prompt", "prefix", "completion", "response", "tools")
_ABSENT = object()


@dataclass(frozen=True)
class Record:
    """One row. If it could not be read, `problem` says why, and the rows after it are still good."""

    line: int  # where it starts, from 1; or where there are no lines, its index
    fields: Mapping[str, Any]
    problem: str | None = None
    unit: str = "line"
    file: str | None = None
    among: str | None = None  # the file's own name, if the row is read among those of others

    @property
    def place(self) -> str:
        """For an error row, which stays the same when the files move."""
        return f"{self.among}, {self.unit} {self.line}" if self.among else f"{self.unit} {self.line}"

    def refusal(self, cause: object) -> JitneyError:
        return JitneyError(f"{self.file}, {self.unit} {self.line}: {cause}" if self.file else f"{self.place}: {cause}")

    def listed(self) -> str:
        return ", ".join(map(repr, self.fields)) or "none"

    def has(self, name: str) -> bool:
        return _field(self.fields, name) is not _ABSENT

    def get(self, name: str) -> Any:
        """The case of a name does not matter, and `meta.body` is the field `body` of the field `meta`."""
        value = _field(self.fields, name)
        return None if value is _ABSENT else value

    def holds(self, name: str) -> bool:
        """Whether the field has a value. A table that mixes forms of row has nulls, NaN or empty cells in others."""
        value = self.get(name)
        if isinstance(value, float):
            return not isnan(value)
        return bool(value) if isinstance(value, str) else value is not None

    def text(self, name: str) -> str:
        """The text in a field, or a refusal that names the file and the line."""
        try:
            if self.problem:
                raise JitneyError(self.problem)
            if not self.has(name):
                raise JitneyError(
                    f"the row has no field {name!r}; it has {self.listed()}, and --text-column names another"
                )
            return as_text(name, self.get(name))
        except JitneyError as error:
            raise self.refusal(error) from error

    def decoded(self, name: str) -> Any:
        """The object in a field, which a cell of a table spells in JSON, or None."""
        value = self.get(name) if self.holds(name) else None
        try:
            return json.loads(value) if isinstance(value, str) else value
        except (ValueError, RecursionError):
            raise JitneyError(f"{name} must be an object, or an object spelled in JSON") from None

    def filled(self, names: Iterable[str]) -> list[str]:
        """Those of `names` that have a value, or else the first that is there at all."""
        present = list(filter(self.has, names))
        return list(filter(self.holds, present)) or present[:1]

    def unseen(self, scored: str, beside: str | None = None) -> dict[str, str]:
        """The fields that seem meant for the model, each with a notice, if it sees only `scored` and `beside`."""
        names = {str(name).casefold() for name in self.fields} - {scored.casefold(), beside}
        return {
            name: f"rows have a field {name!r}, which the model does not see: only {scored!r} is scored"
            for name in _SURROUNDINGS
            if name in names and self.holds(name)
        }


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


def _field(fields: Any, name: str) -> Any:
    if not isinstance(fields, Mapping):
        return _ABSENT
    if name in fields:
        return fields[name]
    folded = str(name).casefold()
    for own in fields:
        if str(own).casefold() == folded:
            return fields[own]
    outer, dot, inner = str(name).partition(".")
    return _field(_field(fields, outer), inner) if dot else _ABSENT


def _kind(value: Any) -> str:
    return "null" if value is None else type(value).__name__
