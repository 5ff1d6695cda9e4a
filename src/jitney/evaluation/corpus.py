"""A corpus: a text or a data set's rows, as a protocol wants it, with a record of how it was read."""

import hashlib
import logging
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from jitney import files
from jitney.data.readers import SUFFIXES, format_of, read_records
from jitney.data.records import Record, as_text
from jitney.model.errors import JitneyError

Source = str | os.PathLike[str] | Iterable[str]  # a text, a file, or rows

PROTOCOLS = ("disjoint", "sliding", "llama.cpp", "gptq", "documents")
GPTQ_JOIN = "\n\n"


@dataclass(frozen=True)
class Reading:
    join: str | None = None
    text_column: str | None = None
    format: str | None = None  # by default, what the file's name says
    encoding: str = "utf-8"
    exact_bytes: bool = False


@dataclass(frozen=True)
class Corpus:
    texts: list[str]  # one, except under `documents`
    protocol: str
    source: dict[str, Any]  # where it came from, and what reading it changed

    def record(self) -> dict[str, Any]:
        """For a clean text file, the hash is the file's. Each of several documents comes after its length."""
        digest, size = hashlib.sha256(), 0
        for text in self.texts:
            data = text.encode(errors="surrogatepass")  # the tokenizer refuses a surrogate, if it is ever scored
            digest.update(len(data).to_bytes(8, "little") if self.protocol == "documents" else b"")
            digest.update(data)
            size += len(data)
        return {"sha256": digest.hexdigest(), "bytes": size, "source": self.source}


def read_corpus(source: Source, protocol: str, reading: Reading) -> Corpus:
    _check(protocol, reading)
    if not isinstance(source, Iterable | os.PathLike) or isinstance(source, bytes | dict):
        raise JitneyError(f"a corpus is a string, a pathlib.Path or a list of strings, not {type(source).__name__}")
    path = Path(source) if isinstance(source, os.PathLike) else None
    kind = "rows" if path is None and not isinstance(source, str) else _format(path, reading.format)
    changes: list[str] = []
    if kind == "text":
        if reading.text_column is not None:
            raise JitneyError("plain text has no columns; for a data set, name its --format")
        text = files.read_exactly(path, reading.encoding) if path else str(source)
        if not reading.exact_bytes:
            text, changes = _cleaned(text)
        texts = _from_text(text, protocol, reading.join)
    elif reading.exact_bytes:
        raise JitneyError("--exact-bytes is for plain text, not for a data set's rows")
    else:
        texts = _from_rows(_column(path, kind, reading) if path else _strings(source), protocol, reading.join)
    if not any(texts):
        raise JitneyError(f"{files.name_of(path) if path else 'the text'} is empty: there is nothing to score")
    place = None if path is None or str(path) == files.STDIN else str(path.absolute())
    return Corpus(texts, protocol, {"path": place, **asdict(reading), "changes": changes})


def _check(protocol: str, reading: Reading) -> None:
    if protocol not in PROTOCOLS:
        raise JitneyError(f"the protocol is {protocol!r}; the choices are {', '.join(PROTOCOLS)}")
    if reading.join is None:
        return
    if not isinstance(reading.join, str):
        raise JitneyError(f"join is {reading.join!r}; it must be text")
    if protocol == "documents":
        raise JitneyError("the documents protocol scores each row on its own, so it takes no --join")
    if protocol == "gptq" and reading.join != GPTQ_JOIN:
        raise JitneyError(f"the gptq protocol joins rows with two newlines; for {reading.join!r}, use disjoint")


def _format(path: Path | None, given: str | None) -> str:
    """Any name that is not a data set's is plain text's, since a corpus may be Markdown or source code."""
    if path is None:
        if given not in (None, "text"):
            raise JitneyError(f"a string is plain text, not {given}; give a file as a pathlib.Path")
        return "text"
    suffixes = tuple(suffix for name in SUFFIXES if name != "text" for suffix in SUFFIXES[name])
    return format_of(path, given) if given or path.name.lower().removesuffix(".gz").endswith(suffixes) else "text"


def _cleaned(text: str) -> tuple[str, list[str]]:
    changes = ["the byte order mark was dropped"] if text.startswith(files.BOM) else []
    text, count = re.subn("\r\n?", "\n", text.removeprefix(files.BOM))
    if count:
        changes.append(f"{count:,} CRLF or CR line ends were read as LF")
        logging.getLogger("jitney").warning("%s; --exact-bytes keeps them", changes[-1])
    return text, changes


def _from_text(text: str, protocol: str, join: str | None) -> list[str]:
    if protocol == "gptq":
        # This is how the WikiText data set on the Hugging Face hub was made from the raw files.
        return [GPTQ_JOIN.join(line if line.strip() else "" for line in re.findall("[^\n]*\n|[^\n]+", text))]
    if protocol == "documents" or join is not None:
        return _from_rows(filter(str.strip, text.split("\n")), protocol, join)
    return [text]


def _from_rows(rows: Iterable[str], protocol: str, join: str | None) -> list[str]:
    if protocol == "documents":
        return [row for row in rows if row]
    if protocol != "gptq" and join is None:
        raise JitneyError(
            f"the {protocol} protocol scores one text, and these are a data set's rows: say with --join what goes "
            "between them, such as '\\n\\n', or use the documents protocol"
        )
    return [(GPTQ_JOIN if join is None else join).join(rows)]


def _column(path: Path, kind: str, reading: Reading) -> Iterator[str]:
    for record in read_records(path, encoding=reading.encoding, format=kind):
        try:
            yield _cell(record, reading.text_column or "text")
        except JitneyError as error:
            raise JitneyError(f"{path}, {record.place}: {error}") from error


def _cell(record: Record, column: str) -> str:
    if record.problem:
        raise JitneyError(record.problem)
    if not record.has(column):
        raise JitneyError(f"the row has no field {column!r}; it has {record.listed()}, and --text-column names another")
    return as_text(column, record.get(column))


def _strings(rows: Any) -> Iterator[str]:
    return (as_text(f"row {index}", row) for index, row in enumerate(rows))
