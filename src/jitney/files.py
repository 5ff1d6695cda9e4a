"""The one place where a user's text file becomes text, and the check of a place to write."""

import codecs
import gzip
import io
import os
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import BinaryIO, cast

from jitney.model.errors import JitneyError

STDIN = "-"
BOM = "\ufeff"


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """A file's bytes, unpacked if its name ends in `.gz`."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield cast(BinaryIO, file)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise JitneyError(f"cannot read {path}: {error}") from error


def read_text(path: str | Path, encoding: str = "utf-8") -> str:
    """A file, or standard input for `-`, without its byte order mark. Line ends become "\\n"."""
    return read_exactly(path, encoding).removeprefix(BOM).replace("\r\n", "\n").replace("\r", "\n")


def read_exactly(path: str | Path, encoding: str = "utf-8") -> str:
    """Every character of a file, or of standard input for `-`."""
    with nullcontext(sys.stdin.buffer) if str(path) == STDIN else opened(Path(path)) as file:
        data, name = file.read(), name_of(path)
    with _decoding(name, encoding):
        text = data.decode(encoding)
    # UTF-16 without a byte order mark is valid UTF-8, with a NUL beside each letter.
    if "\0" in text[:4] and codecs.lookup(encoding).name == "utf-8":
        raise JitneyError(f"{name} begins with NUL bytes: if it is text, name its --encoding, such as utf-16-le")
    return text


def stdin_lines(encoding: str = "utf-8") -> Iterator[str]:
    """The lines of standard input as they arrive, without their ends or a byte order mark."""
    with _decoding(name_of(STDIN), encoding):
        for line in io.TextIOWrapper(sys.stdin.buffer, encoding):
            yield line.removeprefix(BOM).removesuffix("\n")


def check_destination(path: Path, others: Iterable[str | Path | None], *, overwrite: bool = True) -> None:
    """Refuses, before the work is done, a file that cannot be written or that is one of the command's `others`."""
    for other in (Path(name) for name in others if name is not None):
        if path.samefile(other) if path.exists() and other.exists() else path.resolve() == other.resolve():
            raise JitneyError(f"cannot write {path}: the command uses that file for something else")
    if path.is_dir():
        raise JitneyError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise JitneyError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise JitneyError(f"cannot write {path}: permission denied")
    if os.path.lexists(path) and not overwrite:
        raise JitneyError(f"{path} exists: choose another name, or pass --overwrite")


def name_of(path: str | Path) -> str:
    return "standard input" if str(path) == STDIN else str(path)


@contextmanager
def _decoding(name: str, encoding: str) -> Iterator[None]:
    try:
        yield
    except LookupError as error:
        raise JitneyError(f"--encoding is {encoding!r}, which is not a known text encoding") from error
    except UnicodeError as error:
        cause = str(error)
        if isinstance(error, UnicodeDecodeError):
            cause = f"byte 0x{error.object[error.start]:02x} at offset {error.start} cannot be decoded"
        raise JitneyError(
            f"{name} is not {encoding} text: {cause}. If it is text, name its --encoding, such as cp1252 or utf-16."
        ) from error
