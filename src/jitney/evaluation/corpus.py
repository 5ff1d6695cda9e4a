"""A corpus: a text or a data set's rows, streamed as a protocol wants it, with a record of how it was read."""

import hashlib
import itertools
import logging
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from jitney import files
from jitney.data import inputs
from jitney.data.readers import BOM, format_of, named_format, read_records
from jitney.data.records import Record, as_text
from jitney.data.storage import File, locate
from jitney.model.errors import JitneyError

Location = os.PathLike[str] | File
Source = str | Location | Iterable[Location] | Iterable[str]  # a text, files, or rows
Pieces = Iterable[str]  # of one text or one row

PROTOCOLS = ("disjoint", "sliding", "llama.cpp", "gptq", "documents")
GPTQ_JOIN = "\n\n"


@dataclass(frozen=True)
class Reading:
    join: str | None = None
    text_column: str | None = None
    format: str | None = None  # by default, what the file's name says
    encoding: str = "utf-8"
    exact_bytes: bool = False


class Corpus:
    """`texts` can be read once. Under `documents` it gives the documents, and otherwise the pieces of one text.

    With `format_1`, files are read by the rules that results of that format were made with.
    """

    def __init__(self, source: Source, protocol: str, reading: Reading, *, format_1: bool = False) -> None:
        _check(protocol, reading)
        self.protocol, self._reading, self.format_1 = protocol, reading, format_1
        self.notices: list[str] = []
        self._places = _places(source)
        self._files = inputs.find(self._places, reading.format)
        self._digest, self._bytes, self._enough = hashlib.sha256(), 0, False
        self._marks = self._line_ends = 0  # the byte order marks that were dropped, and the line ends that changed
        texts = self._hashed(self._shaped(source))
        if (first := next(texts, None)) is None:
            name = inputs.listed([place.label for place in self._places]) or "the text"
            raise JitneyError(f"{name} is empty: there is nothing to score")
        self.texts = itertools.chain([first], texts)

    @property
    def share_read(self) -> float:
        """An estimate, which is too high for a compressed file, and 1 where the size is unknown."""
        return min(1.0, self._bytes / max(1, sum(file.size or 0 for file in self._files)))

    def record(self) -> dict[str, Any]:
        """Reads to the end of the file that is open, so that for a clean text file the hash is the file's."""
        self._enough = True
        for _ in self.texts:
            pass
        changes = ["the byte order mark was dropped"] * bool(self._marks)
        changes += [f"{self._line_ends:,} CRLF or CR line ends were read as LF"] * bool(self._line_ends)
        urls = [place.url for place in self._places if not place.is_stream]
        source = {"path": urls[0] if len(urls) == 1 else urls or None, **asdict(self._reading), "changes": changes}
        return {"sha256": self._digest.hexdigest(), "bytes": self._bytes, "source": source}

    def note(self, notice: str) -> None:
        if notice not in self.notices:
            self.notices.append(notice)
            logging.getLogger("jitney").warning("%s", notice)

    def _hashed(self, texts: Iterable[str]) -> Iterator[str]:
        """Each of several documents comes after its length."""
        for text in filter(None, texts):
            data = text.encode(errors="surrogatepass")  # the tokenizer refuses a surrogate, if it is ever scored
            self._digest.update(len(data).to_bytes(8, "little") if self.protocol == "documents" else b"")
            self._digest.update(data)
            self._bytes += len(data)
            yield text

    def _shaped(self, source: Any) -> Iterable[str]:
        join = GPTQ_JOIN if self.protocol == "gptq" else self._reading.join
        self._by_rows = self.protocol == "documents" or join is not None
        if self._files:
            wanted = itertools.takewhile(lambda _: not self._enough, self._files)
            rows: Iterable[Pieces] = itertools.chain.from_iterable(map(self._from_file, wanted))
        elif isinstance(source, str):
            if self._reading.format not in (None, "text"):
                raise JitneyError(f"a string is plain text, not {self._reading.format}; give a file as a pathlib.Path")
            rows = self._from_text([source])
        else:
            rows = self._from_rows(as_text(f"row {index}", row) for index, row in enumerate(source))
        if self.protocol == "documents":
            return map("".join, rows)
        joined = (itertools.chain([join or ""] * bool(index), row) for index, row in enumerate(rows))
        return itertools.chain.from_iterable(joined)

    def _from_file(self, file: File) -> Iterable[Pieces]:
        """Any name that is not a data set's is plain text's, since a corpus may be Markdown or source code."""
        reading = self._reading
        kind = format_of(file, reading.format or named_format(file) or "text")
        if kind == "text":
            return self._from_text(files.text_pieces(file, reading.encoding))
        records = read_records(file, encoding=reading.encoding, format=kind, format_1=self.format_1)
        return self._from_rows(map(self._text_of, records))

    def _text_of(self, record: Record) -> str:
        """A field that was meant to be seen by the model must not be passed over in silence."""
        column = self._reading.text_column
        text = record.text(column or "text")
        for name, notice in record.unseen(column or "text").items():
            if name == "context" and not column and not self.format_1:
                raise record.refusal(
                    "the row has a context beside its text: pass --text-column text to score the text alone, or "
                    "name it continuation and use `jitney score`"
                )
            self.note(notice)
        return text

    def _from_text(self, pieces: Pieces) -> Iterable[Pieces]:
        if self._reading.text_column is not None:
            raise JitneyError("plain text has no columns; for a data set, name its --format")
        pieces = pieces if self._reading.exact_bytes else self._cleaned(pieces)
        if self.protocol == "gptq":
            # This is how the WikiText data set on the Hugging Face hub was made from the raw files.
            return (line or () for line in _lines(pieces))
        if self._by_rows:
            return ((part.removesuffix("\n") for part in line) for line in _lines(pieces) if line)
        return [pieces]

    def _from_rows(self, rows: Iterable[str]) -> Iterable[Pieces]:
        if self._reading.exact_bytes:
            raise JitneyError("--exact-bytes is for plain text, not for a data set's rows")
        if not self._by_rows:
            raise JitneyError(
                f"the {self.protocol} protocol scores one text, and these are a data set's rows: say with --join what "
                "goes between them, such as '\\n\\n', or use the documents protocol"
            )
        return ([row] for row in rows)

    def _cleaned(self, pieces: Iterable[str]) -> Iterator[str]:
        after_return = False
        for index, piece in enumerate(pieces):
            if not index and piece.startswith(BOM):
                piece, self._marks = piece[1:], self._marks + 1
            text, count = re.subn("\r\n?", "\n", piece.removeprefix("\n") if after_return else piece)
            if count:
                self.note("CRLF and CR line ends are read as LF; --exact-bytes keeps them")
            after_return, self._line_ends = piece.endswith("\r"), self._line_ends + count
            yield text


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


def _places(source: Any) -> list[File]:
    """None for a text or rows."""
    several = source if isinstance(source, list | tuple) and source else [source]
    if all(isinstance(place, os.PathLike | File) for place in several):
        return list(map(locate, several))
    if isinstance(source, str):
        inputs.refuse_file_name(source)
    elif isinstance(source, Iterable) and not isinstance(source, bytes):
        inputs.check_rows(source)
    else:
        raise JitneyError(f"a corpus is a string, a pathlib.Path or a list of either, not {type(source).__name__}")
    return []


def _lines(pieces: Pieces) -> Iterator[Pieces | None]:
    """Each with its newline, or None if it is blank. Read each before the next: a line may be a whole large file."""
    parts = (part[0] for piece in pieces for part in re.finditer("[^\n]*\n|[^\n]+", piece))

    def from_part(part: str) -> Iterator[str]:
        yield part
        while not part.endswith("\n") and (part := next(parts, "")):
            yield part

    for line in map(from_part, parts):
        start = []
        for part in line:
            start.append(part)
            if part.strip():
                yield itertools.chain(start, line)
                break
        else:
            yield None
