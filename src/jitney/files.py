"""The one place where a user's text file becomes text, and the check of a place to write."""

import codecs
import io
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from jitney.data.readers import BOM
from jitney.data.storage import PIECE, Place, locate, opened
from jitney.data.storage import STANDARD as STDIN
from jitney.model.errors import JitneyError


def read_text(path: Place, encoding: str = "utf-8") -> str:
    """A file, or standard input for `-`, without its byte order mark. Line ends become "\\n"."""
    return read_exactly(path, encoding).removeprefix(BOM).replace("\r\n", "\n").replace("\r", "\n")


def read_exactly(path: Place, encoding: str = "utf-8") -> str:
    """Every character of a file, or of standard input for `-`."""
    return "".join(text_pieces(path, encoding))


def text_pieces(path: Place, encoding: str = "utf-8") -> Iterator[str]:
    """The characters of `read_exactly`, a piece at a time."""
    file, offset, data = locate(path), 0, b" "
    with _decoding(file.label, encoding):
        data.decode(encoding, "ignore")  # the incremental decoders include ones that give no text, such as hex
        decoder = codecs.getincrementaldecoder(encoding)()
    with opened(file) as stream:
        while data:
            data = stream.read(PIECE)
            with _decoding(file.label, encoding, offset - len(decoder.getstate()[0])):
                text = decoder.decode(data, final=not data)
            # UTF-16 without a byte order mark is valid UTF-8, with a NUL beside each letter.
            if not offset and "\0" in text[:4] and codecs.lookup(encoding).name == "utf-8":
                raise JitneyError(
                    f"{file} begins with NUL bytes: if it is text, name its --encoding, such as utf-16-le"
                )
            offset += len(data)
            if text:
                yield text


def stdin_lines(encoding: str = "utf-8") -> Iterator[str]:
    """The lines of standard input as they arrive, without their ends or a byte order mark."""
    with _decoding(name_of(STDIN), encoding):
        for line in io.TextIOWrapper(sys.stdin.buffer, encoding):
            yield line.removeprefix(BOM).removesuffix("\n")


def check_destination(path: Path, others: Iterable[str | Path | None]) -> None:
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


def name_of(path: str | Path) -> str:
    return "standard input" if str(path) == STDIN else str(path)


@contextmanager
def _decoding(name: str, encoding: str, offset: int = 0) -> Iterator[None]:
    try:
        yield
    except LookupError as error:
        raise JitneyError(f"--encoding is {encoding!r}, which is not a known text encoding") from error
    except UnicodeError as error:
        cause = str(error)
        if isinstance(error, UnicodeDecodeError):
            cause = f"byte 0x{error.object[error.start]:02x} at offset {offset + error.start} cannot be decoded"
        raise JitneyError(
            f"{name} is not {encoding} text: {cause}. If it is text, name its --encoding, such as cp1252 or utf-16."
        ) from error
