"""CSV and TSV: their rows as spreadsheets and scripts save them, and the cells that are safe to give a spreadsheet."""

import csv
import itertools
import logging
import re
from collections.abc import Iterator
from typing import Any

from jitney.data.records import Record
from jitney.model.errors import JitneyError

# What decoding with `surrogateescape` makes of bytes that are not text, and what UTF-16 read as UTF-8 is full of.
NOT_TEXT = re.compile("[\0\udc80-\udcff]")
WRONG_ENCODING = "holds NULs, or bytes that are not text in this encoding: name the file's with --encoding"
LONGEST_CELL = 2**26
# With one column, a spreadsheet leaves commas unquoted wherever its delimiter is a semicolon, and the reverse.
_NO_DELIMITER = "\x1f"
_UNQUOTED = "if the quotes are part of the text, pass --format tsv-unquoted"

# What a spreadsheet would evaluate. A word such as "-", "=" or "-5" is left as it is.
_FORMULA = re.compile(r"\s*(=.*\w|[-+@].*([(|!]|\d[-+*/^]\d))", re.DOTALL)
_log = logging.getLogger("jitney")


def delimited_records(file: str, lines: Iterator[str], kind: str, format_1: bool) -> Iterator[Record]:
    """`kind` is csv, tsv or tsv-unquoted."""
    above, first = next(((at, line) for at, line in enumerate(lines) if line.strip(',;" \t\n')), (0, ""))
    bare = re.sub('"[^"]*"', "", first)
    if declared := re.fullmatch(r'"?sep=(.)"?\n', first):  # Excel's way of naming the delimiter
        above, delimiter = above + 1, declared[1]
    else:
        delimiter = max((_NO_DELIMITER, "," if kind == "csv" else "\t", ",", ";", "\t", "|"), key=bare.count)
        lines = itertools.chain([first], lines)
    # A header written as "a, b" says that the space belongs to the delimiter.
    dialect = {"delimiter": delimiter, "skipinitialspace": bare.count(delimiter) == bare.count(f"{delimiter} ") > 0}
    if kind == "tsv-unquoted":
        dialect = {"delimiter": "\t", "quoting": csv.QUOTE_NONE}
    doubtful = kind == "tsv" and not format_1  # many writers of TSV know no quoting, and nothing in the file tells
    rows = _cells(file, lines, above, f"; {_UNQUOTED}" * doubtful, **dialect)
    header: list[str] = []
    for number, cells, spelling, problem in rows:
        if not header:
            header, header_line, width = _header(f"{file}, line {number}", cells, problem), number, len(cells)
            names = [name.casefold() for name in header]
            unremarked = doubtful and '"' not in first
        elif problem:
            yield Record(number, {}, problem)
        elif not format_1 and _repeats(f"{file}, line {number}", cells, names):
            _log.warning("%s repeats its header, as joined files do: those lines are not rows", file)
        elif len(cells) < len(header) or any(map(str.strip, cells[len(header) :])):
            shape = f"the row has {len(cells)} cells, but the header on line {header_line} has {len(header)}"
            advice = f"the header must come first, and a cell with {dialect['delimiter']!r} or a line break must be in"
            yield Record(number, {}, f"{shape} ({', '.join(map(repr, header))}); {advice} quotes")
        else:
            if doubtful and sum(line.count(delimiter) == width - 1 for line in spelling if line.strip()) > 1:
                raise JitneyError(
                    f"{file}, line {number}: a cell that starts with a quote runs on to line "
                    f"{number + len(spelling) - 1}, over lines that look like rows; {_UNQUOTED}, "
                    "and if they do enclose one cell, --format csv"
                )
            if unremarked and re.search(f'(^|{re.escape(delimiter)})"', spelling[0]):
                _log.warning("%s, line %d: the quotes around a cell are taken off; %s", file, number, _UNQUOTED)
                unremarked = False
            yield Record(number, {name: cell for name, cell in zip(header, cells, strict=False) if name})


def inert(cell: str) -> str:
    """With an apostrophe before it, if a spreadsheet would run it."""
    if not _FORMULA.match(cell):
        return cell
    _log.warning("cells that a spreadsheet would run as a formula start with an added '; only CSV and TSV add one")
    return f"'{cell}"


def _cells(
    file: str, lines: Iterator[str], above: int, advice: str, **dialect: Any
) -> Iterator[tuple[int, list[str], list[str], str | None]]:
    """Of each row that is not blank: where it starts, its cells, the lines that spell it, and its problem."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    lines, spellings = itertools.tee(lines)
    reader = csv.reader(lines, strict=True, **dialect)
    while True:
        before, problem = reader.line_num, None
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            cells = []
            problem = f'a cell that starts with " must end with one, and the quotes inside it must be doubled{advice}'
        number, spelling = above + before + 1, list(itertools.islice(spellings, reader.line_num - before))
        if problem and len(spelling) > 1:  # there is no telling how many rows it has swallowed
            raise JitneyError(f"{file}, line {number}: {problem}")
        if problem or any(map(str.strip, cells)):
            yield number, cells, spelling, f"the row {WRONG_ENCODING}" if any(map(NOT_TEXT.search, cells)) else problem


def _header(place: str, cells: list[str], problem: str | None) -> list[str]:
    if problem:
        raise JitneyError(f"{place}: {problem}")
    names, seen = _names(cells), set()
    for name in filter(None, names):
        if name.casefold() in seen:
            raise JitneyError(f"{place}: the header has two columns named {name!r}")
        seen.add(name.casefold())
    return names


def _repeats(place: str, cells: list[str], header: list[str]) -> bool:
    if cells[0].strip().casefold() not in header:
        return False
    names = [name.casefold() for name in _names(cells)]
    if names != header and sorted(names) == sorted(header):
        raise JitneyError(f"{place}: the header comes again, with its columns in another order; give the files apart")
    return names == header


def _names(cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    while not names[-1]:
        names.pop()
    return names
