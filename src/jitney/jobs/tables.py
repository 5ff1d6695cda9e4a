"""Writes a job's rows, which are kept as JSON Lines while it runs, in the format that the output's name asks for."""

import csv
import io
import itertools
import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from jitney.data.delimited import inert
from jitney.data.readers import named_format
from jitney.data.storage import File
from jitney.model.errors import JitneyError

ROW_GROUP_BYTES = 2**23  # of JSON, which is what Parquet holds in memory at a time
WORD_COLUMNS = ("word_index", "word", "logprob", "surprisal", "raw_logprob")

# A result's columns, each with the name of its Arrow type, or None if its values decide. Copied ones follow them.
Columns = Mapping[str, str | None]
Rows = Iterable[dict[str, Any]]


@dataclass(frozen=True)
class OutputFormat:
    kind: str = "jsonl"  # or csv, tsv or parquet
    compression: str | None = None

    @staticmethod
    def of(file: File, given: str | None = None) -> "OutputFormat":
        """What the name says, or else the suffix that is `given`. Any other name gets JSON Lines."""
        kind = named_format(file)
        if kind == "arrow" or (kind == "parquet" and file.compression) or file.name.lower().endswith((".xls", ".xlsx")):
            raise JitneyError(f"cannot write {file}: an output is .jsonl or .csv, which may be compressed, or .parquet")
        named = OutputFormat("jsonl" if kind in (None, "text") else str(kind), file.compression)
        asked = OutputFormat.of(file.beside(f"x.{given}")) if given else named
        if named != asked and (kind not in (None, "text") or file.compression):
            raise JitneyError(f"--output-format is {given}, but the name {file} says otherwise")
        return asked

    def write(self, lines: Path, columns: Columns, file: BinaryIO) -> None:
        """The same rows always give the same bytes."""
        from fsspec.compression import compr

        undated = {"mtime": 0, "filename": ""} if self.compression == "gzip" else {}
        with compr[self.compression](file, mode="wb", **undated) if self.compression else nullcontext(file) as stream:
            if self.kind == "jsonl":
                with lines.open("rb") as rows:
                    shutil.copyfileobj(rows, stream)
            elif self.kind == "parquet":
                _write_parquet(lines, columns, stream)
            else:
                _write_delimited(lines, columns, stream, "," if self.kind == "csv" else "\t")


def _groups(lines: Path, columns: Columns) -> Iterator[list[dict[str, Any]]]:
    unflagged = {"truncated": False} if "truncated" in columns else {}
    with lines.open("rb") as file:
        while group := file.readlines(ROW_GROUP_BYTES):
            yield [unflagged | json.loads(line) for line in group]


def _write_delimited(lines: Path, columns: Columns, stream: BinaryIO, delimiter: str) -> None:
    def rows() -> Rows:
        found = itertools.chain.from_iterable(_groups(lines, columns))
        return _word_rows(found, columns) if "words" in columns else found

    leading = ["id", *WORD_COLUMNS, "error"] if "words" in columns else columns
    names = list(dict.fromkeys(itertools.chain(leading, itertools.chain.from_iterable(rows()))))
    text = io.TextIOWrapper(stream, "utf-8", "backslashreplace", newline="")
    writer = csv.writer(text, delimiter=delimiter)
    writer.writerow(map(_cell, names))
    writer.writerows([_cell(row.get(name)) for name in names] for row in rows())
    text.detach()


def _word_rows(rows: Rows, columns: Columns) -> Rows:
    for row in rows:
        shared = {
            name: value for name, value in row.items() if name not in columns or name in ("id", "error", "truncated")
        }
        words = [{"word_index": index} | word for index, word in enumerate(row.get("words") or [])]
        yield from (shared | word for word in words or [{}])


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return inert(value)
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value


def _write_parquet(lines: Path, columns: Columns, stream: BinaryIO) -> None:
    import pyarrow
    import pyarrow.parquet

    types = {name: pyarrow.type_for_alias(kind or "null") for name, kind in columns.items()}
    spelled: set[str] = set()  # the columns that no one type holds, which become text
    for group in _groups(lines, columns):
        for name in dict.fromkeys(itertools.chain.from_iterable(group)):
            found = _widened(types.get(name, pyarrow.null()), [row.get(name) for row in group])
            spelled |= {name} if found is None else set()
            types[name] = pyarrow.string() if name in spelled else found
    convert: dict[str, Callable[[Any], Any]] = {name: _as_text if name in spelled else _as_is for name in types}
    schema = pyarrow.schema(types.items())
    with pyarrow.parquet.ParquetWriter(stream, schema) as writer:
        for group in _groups(lines, columns):
            writer.write_table(pyarrow.table({n: [convert[n](row.get(n)) for row in group] for n in types}, schema))


def _widened(kind: Any, values: list[Any]) -> Any:
    """The type that holds both `kind` and the values, if Parquet has one."""
    import pyarrow
    import pyarrow.parquet

    try:
        schemas = [pyarrow.schema([("column", each)]) for each in (kind, pyarrow.array(values).type)]
        schema = pyarrow.unify_schemas(schemas, promote_options="permissive")
        pyarrow.parquet.write_table(schema.empty_table(), io.BytesIO())
    except (pyarrow.ArrowException, OverflowError, UnicodeError):
        return None
    return schema.field(0).type


def _as_is(value: Any) -> Any:
    return value


def _as_text(value: Any) -> str | None:
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    return None if value is None else json.dumps(value)
