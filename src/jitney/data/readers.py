"""Streams the rows of JSON Lines, CSV, TSV, Parquet, Arrow and plain text files."""

import io
import json
import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, Literal, get_args

from jitney.data.delimited import NOT_TEXT, WRONG_ENCODING, delimited_records
from jitney.data.records import Record
from jitney.data.storage import PIECE, File, Place, locate, opened
from jitney.model.errors import JitneyError

FormatName = Literal["jsonl", "csv", "tsv", "tsv-unquoted", "parquet", "arrow", "text"]

SUFFIXES = {
    "jsonl": (".jsonl", ".ndjson", ".json"),
    "csv": (".csv",),
    "tsv": (".tsv", ".tab"),
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow", ".feather"),
    "text": (".txt", ".text", ".raw", ".tokens"),
}
BOM = "\ufeff"
LONGEST_LINE = 2**26  # characters
ARROW_ROWS = 256  # that become Python objects at a time


def named_format(file: File) -> str | None:
    """What the file's name says."""
    suffix = Path(file.plain_name).suffix.lower()
    return next((name for name, suffixes in SUFFIXES.items() if suffix in suffixes), None)


def format_of(place: Place, given: str | None = None) -> str:
    """`given`, or else what the file's name says. A name without a suffix says text, and a pipe holds JSON Lines."""
    file = locate(place)
    unnamed = "jsonl" if file.is_stream else None if Path(file.plain_name).suffix else "text"
    found = given or named_format(file) or unnamed
    if found is None or found not in get_args(FormatName):
        cause = f"the format is {given!r}" if given else f"the name {file} does not say how to read the file"
        raise JitneyError(f"{cause}; --format takes {', '.join(get_args(FormatName))}")
    return found


def check_encoding(encoding: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)  # `codecs` also knows some that give no text, such as hex
    except LookupError:
        raise JitneyError(f"unknown encoding {encoding!r}; examples are utf-8, cp1252 and utf-16") from None


def read_records(
    place: Place, *, encoding: str = "utf-8", format: str | None = None, format_1: bool = False
) -> Iterator[Record]:
    """The rows of a file, without the blank ones. A line of plain text is `{"text": line}`, and a cell is a string.

    With `format_1` they are the rows that results in that format were made from, misread ones included.
    """
    file = locate(place)
    kind = format_of(file, format)
    with opened(file) as stream:
        if kind in ("parquet", "arrow"):
            records = _arrow_records(file, stream, kind)
        elif kind == "jsonl":
            records = _json_records(_lines(file, stream, encoding), format_1, file.is_stream and not format)
        elif kind == "text":
            records = _text_records(file, _lines(file, stream, encoding), guessed=not format)
        else:
            records = delimited_records(file.label, _lines(file, stream, encoding), kind, format_1)
        yield from (replace(record, file=file.label) for record in records)


def read_files(files: Sequence[File], encoding: str, format: str | None, format_1: bool = False) -> Iterator[Record]:
    """The rows of each file in turn. Where there are several, a row's place includes its file's name."""
    for file, name in zip(files, _names_among(files), strict=True):
        for record in read_records(file, encoding=encoding, format=format, format_1=format_1):
            yield replace(record, among=name) if len(files) > 1 else record


def _names_among(files: Sequence[File]) -> list[str]:
    """Within the folder that they share: the same whether a folder, a pattern or a receipt has named them."""
    paths = {file: file.plain_path for file in files if not (file.is_stream or file.is_copy)}
    shared = "".join(os.path.commonprefix(list(paths.values())).rpartition("/")[:2])  # noqa: RUF071 (URLs too)
    return [paths[file].removeprefix(shared) if file in paths else file.name for file in files]


def _lines(file: File, stream: BinaryIO, encoding: str) -> Iterator[str]:
    """Lines end at LF, CRLF or CR, all of which become LF, and not at Unicode's other separators."""
    check_encoding(encoding)
    try:
        with io.TextIOWrapper(stream, encoding, "surrogateescape") as text:
            for number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE), ""), 1):
                if len(line) == LONGEST_LINE:
                    raise JitneyError(f"{file}, line {number}: the line is longer than {LONGEST_LINE:,} characters")
                yield line.removeprefix(BOM)  # not only on the first: files get concatenated
    except UnicodeError as error:
        raise JitneyError(f"{file} is not {encoding} text ({error}); name its encoding with --encoding") from error


def _text_records(file: File, lines: Iterable[str], guessed: bool) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if guessed and number == 1 and line.startswith('{"') and line.rstrip().endswith("}"):
            logging.getLogger("jitney").warning(
                "%s looks like JSON Lines, but is read as text, braces and all: --format jsonl reads its fields", file
            )
        if NOT_TEXT.search(line):
            yield Record(number, {}, f"the line {WRONG_ENCODING}")
        elif line.strip():
            yield Record(number, {"text": line.removesuffix("\n")})


def _json_records(lines: Iterable[str], format_1: bool, guessed: bool) -> Iterator[Record]:
    decode = json.JSONDecoder(object_pairs_hook=None if format_1 else _object).decode
    advice = ", and --format names another format" * guessed
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            if NOT_TEXT.search(line):
                raise JitneyError(f"the line {WRONG_ENCODING}")
            if not isinstance(value := decode(line), dict):
                raise JitneyError(
                    f'the line is not an object such as {{"text": ...}}; JSON Lines has one on each line{advice}'
                )
        except JitneyError as error:
            yield Record(number, {}, str(error))
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg} at column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            problem = f"the line is not JSON ({cause}); JSON Lines has one whole object on each line{advice}"
            yield Record(number, {}, problem)
        else:
            yield Record(number, value)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise JitneyError(f"the line has two fields named {_repeated(name for name, _ in pairs)!r}")
    return found


def _repeated(names: Iterable[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


def _arrow_records(file: File, stream: BinaryIO, kind: str) -> Iterator[Record]:
    import pyarrow

    done = 0
    try:
        for batch in _batches(io.BytesIO(stream.read()) if file.is_stream or file.compression else stream, kind):
            if name := _repeated(batch.schema.names):
                raise JitneyError(f"{file} has two columns named {name!r}")
            for start in range(0, len(batch), ARROW_ROWS):
                rows = batch.slice(start, ARROW_ROWS).to_pylist()
                yield from (Record(index, row, unit="row") for index, row in enumerate(rows, done))
                done += len(rows)
    except pyarrow.ArrowException as error:
        raise JitneyError(f"cannot read {file} as {kind.title()}: {error}") from error


def _batches(stream: BinaryIO, kind: str) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    if kind == "parquet":
        with pyarrow.parquet.ParquetFile(stream, buffer_size=PIECE, pre_buffer=False) as parquet:
            yield from parquet.iter_batches(ARROW_ROWS, use_threads=False)
        return
    is_feather = stream.read(6) == b"ARROW1"  # `datasets` saves Arrow's streaming format, which has no such mark
    stream.seek(0)
    if is_feather:
        feather = pyarrow.ipc.open_file(stream)
        yield from map(feather.get_batch, range(feather.num_record_batches))
    else:
        yield from pyarrow.ipc.open_stream(stream)
