"""Streams the rows of JSON Lines, CSV, TSV, Parquet and plain text files."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jitney import files
from jitney.data.records import Record
from jitney.model.errors import JitneyError

SUFFIXES = {
    "jsonl": (".jsonl", ".ndjson", ".json"),
    "csv": (".csv",),
    "tsv": (".tsv", ".tab"),
    "parquet": (".parquet", ".pq"),
    "text": (".txt", ".text", ".raw", ".tokens", ""),
}
LONGEST_LINE = 2**26  # characters
# What decoding with `surrogateescape` makes of bytes that are not text, and what UTF-16 read as UTF-8 is full of.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_WRONG_ENCODING = "holds NULs, or bytes that are not text in this encoding: name the file's with --encoding"
# With one column, a spreadsheet leaves commas unquoted wherever its delimiter is a semicolon, and the reverse.
_NO_DELIMITER = "\x1f"


def format_of(path: Path, given: str | None = None) -> str:
    """`given`, or else what the file's name says."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    found = given or next((name for name, suffixes in SUFFIXES.items() if suffix in suffixes), None)
    if found is None or found not in SUFFIXES:
        cause = f"the format is {given!r}" if given else f"the name {path.name} does not say how to read the file"
        raise JitneyError(f"{cause}; --format takes {', '.join(SUFFIXES)}")
    return found


def read_records(path: Path, *, encoding: str = "utf-8", format: str | None = None) -> Iterator[Record]:
    """The rows of a file, without the blank ones. A line of plain text is `{"text": line}`, and a cell is a string."""
    kind = format_of(path, format)
    try:
        if kind == "parquet":
            yield from _parquet(path)
        elif kind in ("csv", "tsv"):
            yield from _table(path, _lines(path, encoding), "," if kind == "csv" else "\t")
        else:
            yield from _line_records(_lines(path, encoding), kind == "jsonl")
    except OSError as error:
        raise JitneyError(f"cannot read {path}: {error.strerror or error}") from error
    except UnicodeError as error:
        raise JitneyError(f"{path} is not {encoding} text ({error}); name its encoding with --encoding") from error


def _lines(path: Path, encoding: str) -> Iterator[str]:
    """Lines end at LF, CRLF or CR, all of which become LF, and not at Unicode's other separators."""
    with files.opened(path) as raw:
        try:
            text = io.TextIOWrapper(raw, encoding, "surrogateescape")
        except LookupError:
            raise JitneyError(f"unknown encoding {encoding!r}; examples are utf-8, cp1252 and utf-16") from None
        with text:
            for number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE), ""), 1):
                if len(line) == LONGEST_LINE:
                    raise JitneyError(f"{path}, line {number}: the line is longer than {LONGEST_LINE:,} characters")
                yield line.removeprefix(files.BOM)  # not only on the first: files get concatenated


def _line_records(lines: Iterable[str], is_json: bool) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if _NOT_TEXT.search(line):
            yield Record(number, {}, f"the line {_WRONG_ENCODING}")
        elif line.strip():
            yield _json_record(number, line) if is_json else Record(number, {"text": line.removesuffix("\n")})


def _json_record(number: int, line: str) -> Record:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg} at column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        return Record(number, {}, f"the line is not JSON ({cause}); JSON Lines has one whole object on each line")
    if not isinstance(value, dict):
        return Record(number, {}, 'the line is not an object such as {"text": ...}; JSON Lines has one on each line')
    return Record(number, value)


def _table(path: Path, lines: Iterator[str], usual: str) -> Iterator[Record]:
    above, first = next(((at, line) for at, line in enumerate(lines) if line.strip(',;" \t\n')), (0, ""))
    bare = re.sub('"[^"]*"', "", first)
    if declared := re.fullmatch(r'"?sep=(.)"?\n', first):  # Excel's way of naming the delimiter
        above, delimiter = above + 1, declared[1]
    else:
        delimiter = max((_NO_DELIMITER, usual, ",", ";", "\t", "|"), key=bare.count)
        lines = itertools.chain([first], lines)
    # A header written as "a, b" says that the space belongs to the delimiter.
    spaced = bare.count(delimiter) == bare.count(f"{delimiter} ") > 0
    header: list[str] = []
    for number, cells, problem in _cells(path, lines, above, delimiter=delimiter, skipinitialspace=spaced):
        if not header:
            header, header_line = _header(f"{path}, line {number}", cells, problem), number
        elif problem:
            yield Record(number, {}, problem)
        elif len(cells) < len(header) or any(map(str.strip, cells[len(header) :])):
            shape = f"the row has {len(cells)} cells, but the header on line {header_line} has {len(header)}"
            advice = f"the header must come first, and a cell with {delimiter!r} or a line break must be in quotes"
            yield Record(number, {}, f"{shape} ({', '.join(map(repr, header))}); {advice}")
        else:
            yield Record(number, {name: cell for name, cell in zip(header, cells, strict=False) if name})


def _cells(path: Path, lines: Iterator[str], above: int, **dialect: Any) -> Iterator[tuple[int, list[str], str | None]]:
    """The line, the cells and the problem of each row that is not blank."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    reader = csv.reader(lines, strict=True, **dialect)
    while True:
        number = above + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            problem = 'a cell that starts with " must end with one, and the quotes inside it must be doubled'
            if above + reader.line_num > number:  # there is no telling how many rows it has swallowed
                raise JitneyError(f"{path}, line {number}: {problem}") from None
            yield number, [], problem
        else:
            if any(map(str.strip, cells)):
                yield number, cells, f"the row {_WRONG_ENCODING}" if any(map(_NOT_TEXT.search, cells)) else None


def _header(place: str, cells: list[str], problem: str | None) -> list[str]:
    if problem:
        raise JitneyError(f"{place}: {problem}")
    names, seen = [cell.strip() for cell in cells], set()
    while not names[-1]:
        names.pop()
    for name in filter(None, names):
        if name.casefold() in seen:
            raise JitneyError(f"{place}: the header has two columns named {name!r}")
        seen.add(name.casefold())
    return names


def _parquet(path: Path) -> Iterator[Record]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise JitneyError("reading Parquet needs pyarrow: pip install 'jitney[parquet]'") from None
    try:
        # Given a name, pyarrow would take one that looks like an address for a remote file.
        with path.open("rb") as raw, pyarrow.parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(256, use_threads=False) for row in batch.to_pylist())
            yield from (Record(index, row, unit="row") for index, row in enumerate(rows))
    except pyarrow.ArrowException as error:
        raise JitneyError(f"cannot read {path} as Parquet: {error}") from error
