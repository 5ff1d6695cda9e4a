"""Files wherever they lie: on a disk, behind an fsspec URL, or on standard input."""

import hashlib
import io
import os
import posixpath
import sys
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from jitney.model.errors import JitneyError

T = TypeVar("T")

STANDARD = "-"  # standard input, or standard output
PIECE = 2**20
PAUSES_S = (0.1, 0.3, 1, 3, 10)  # between the attempts to reach a remote file, each of which its client may repeat
_LASTING = (FileNotFoundError, PermissionError, NotADirectoryError, IsADirectoryError, ValueError, NotImplementedError)


@dataclass(frozen=True)
class File:
    """A place in a file system. `size` and `stamp` are known once it has been found there."""

    fs: Any  # fsspec's, or None for standard input
    path: str  # as `fs` spells it
    label: str  # as the user would
    name: str  # within the folder or pattern that it was found in
    size: int | None = None
    stamp: str | None = None  # changes when the file does
    is_copy: bool = False  # of a stream, for the time of a job

    def __str__(self) -> str:
        return self.label

    @property
    def local(self) -> Path | None:
        return Path(self.path) if getattr(self.fs, "local_file", False) and "file" in self.fs.protocol else None

    @property
    def url(self) -> str:
        """What finds it again from another working folder."""
        if self.is_copy or self.fs is None:
            return STANDARD
        return self.path if self.local else self.label

    @property
    def is_stream(self) -> bool:
        """Whether it can be read only once."""
        return self.fs is None or bool(self.local and (self.local.is_fifo() or self.local.is_char_device()))

    @property
    def is_folder(self) -> bool:
        """Whether it is spelled as one, with a last slash, or is one on this machine."""
        return self.label.partition("::")[0].endswith("/") or bool(self.local and self.local.is_dir())

    @property
    def compression(self) -> str | None:
        from fsspec.utils import infer_compression

        return infer_compression({".zstd": ".zst", ".gzip": ".gz"}.get(Path(self.name).suffix, self.name))

    @property
    def plain_name(self) -> str:
        """Without the suffix of its compression."""
        return self.name.rpartition(".")[0] if self.compression else self.name

    @property
    def plain_path(self) -> str:
        return _without_query(self.path)

    def beneath(self, name: str) -> "File":
        """The file with this relative name, if this is a folder."""
        head, chain, tail = self.label.partition("::")
        return File(self.fs, posixpath.join(self.path, name), posixpath.join(head, name) + chain + tail, name)

    def beside(self, suffix: str) -> "File":
        return File(self.fs, self.path + suffix, self.label + suffix, self.name + suffix)

    def described(self, info: Mapping[str, Any]) -> "File":
        marks = (info.get(key) for key in ("ETag", "etag", "generation", "mtime", "last_modified", "LastModified"))
        mark = next(filter(None, marks), None)
        return replace(self, size=info.get("size"), stamp=mark and f"{info.get('size')} {mark}")

    def info(self) -> Mapping[str, Any] | None:
        """fsspec's description, or None if nothing is there."""
        try:
            return self.attempt("read", self.fs.info, self.path)
        except JitneyError as error:
            if isinstance(error.__cause__, FileNotFoundError):
                return None
            raise

    def attempt(self, verb: str, action: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """Calls `action` until a remote file system's passing faults have passed."""
        pauses = iter(() if self.local else PAUSES_S)
        while True:
            try:
                return action(*arguments, **options)
            except Exception as error:  # each file system has its own
                if isinstance(error, _LASTING) or (pause := next(pauses, None)) is None:
                    raise JitneyError(f"cannot {verb} {self}: {_cause(error)}") from error
            time.sleep(pause)

    def read(self) -> bytes | None:
        """All the bytes of a small file, or None if it is not there."""
        return self.attempt("read", self.fs.cat_file, self.path) if self.info() else None

    def remove(self) -> None:
        if self.info():
            self.attempt("remove", self.fs.rm_file, self.path)

    def receive(self, draft: Path) -> None:
        """Moves a finished local file here. Readers see all of it or none."""
        if self.local:
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            self.local.parent.mkdir(parents=True, exist_ok=True)
            draft.replace(self.local)
            return
        if self.fs.async_impl:  # the object stores, where an upload appears only when it is complete
            self.attempt("write", self.fs.put_file, str(draft), self.path)
        else:
            folder, name = posixpath.split(self.path)
            self.attempt("write", self.fs.makedirs, folder, exist_ok=True)
            self.attempt("write", self.fs.put_file, str(draft), f"{folder}/.{name}.new")
            self.attempt("write", self.fs.mv, f"{folder}/.{name}.new", self.path)
        draft.unlink()

    def digest(self) -> str:
        """What `sha256sum` prints."""
        with opened(self, unpack=False) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[arg-type, call-overload]


Place = File | str | os.PathLike[str]


def locate(place: Place) -> File:
    """A path, a URL, or `-`. Nothing need be there."""
    if isinstance(place, File):
        return place
    given = os.fspath(place)
    if given == STANDARD:
        return File(None, STANDARD, "standard input", "")
    import fsspec

    if "://" not in given:
        return File(fsspec.filesystem("file"), os.path.abspath(given), given, os.path.basename(given))
    try:
        fs, path = fsspec.url_to_fs(given)
    except Exception as error:  # an unknown protocol, a missing package, or an archive that cannot be opened
        raise JitneyError(f"cannot reach {given}: {_cause(error)}") from error
    fs.invalidate_cache()
    return File(fs, path, given, posixpath.basename(_without_query(path)))


@contextmanager
def opened(place: Place, *, unpack: bool = True) -> Iterator[BinaryIO]:
    """A file's bytes, unpacked as its name says. Whatever fails inside the block is taken for a fault of the file."""
    file = locate(place)
    try:
        with ExitStack() as stack:
            raw: Any = sys.stdin.buffer
            if file.fs is not None:
                raw = stack.enter_context(file.local.open("rb") if file.local else io.BufferedReader(_Remote(file)))
            yield stack.enter_context(_unpacked(file, raw)) if unpack and file.compression else raw
    except (JitneyError, MemoryError):
        raise
    except Exception as error:  # each decompressor has its own
        raise JitneyError(f"cannot read {file}: {_cause(error)}") from error


def _without_query(path: str) -> str:
    return path.partition("?")[0] if "://" in path else path


def _unpacked(file: File, raw: Any) -> Any:
    from fsspec.compression import compr

    if not raw.peek(1):  # gzip would take what a failed download leaves for an empty text
        raise EOFError("the file is empty")
    if file.compression != "zip":
        return compr[file.compression](raw, mode="rb")
    archive = zipfile.ZipFile(raw)
    names = [name for name in archive.namelist() if not (name.endswith("/") or name.startswith("__MACOSX/"))]
    if len(names) != 1:
        raise JitneyError(f"{file} holds {len(names)} files: name those to read, as in 'zip://*.jsonl::{file}'")
    return archive.open(names[0])


class _Remote(io.RawIOBase):
    """After a failed read, it opens the file again where it was."""

    def __init__(self, file: File) -> None:
        self._file, self._at = file, 0
        self._open: Any = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        size = self._file.attempt("read", self._file.fs.size, self._file.path) if whence == os.SEEK_END else 0
        self._at = offset + (self._at if whence == os.SEEK_CUR else size)
        return self._at

    def readinto(self, buffer: Any) -> int:
        data = self._file.attempt("read", self._read, len(buffer))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)

    def close(self) -> None:
        if self._open is not None:
            self._open.close()
        super().close()

    def _read(self, count: int) -> bytes:
        handle, self._open = self._open or self._file.fs.open(self._file.path, "rb", block_size=8 * PIECE), None
        if handle.tell() != self._at:
            handle.seek(self._at)
        data, self._open = handle.read(count), handle
        return data


def _cause(error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        return "No such file or directory"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
