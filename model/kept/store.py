"""A folder of values, each in a file that is named by the hash of all that it was made from.

A file is complete before it has its name, and is never written again. So processes can share the folder, and mapping a
file is safe, even if it is deleted meanwhile.
"""

import hashlib
import json
import math
import mmap
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from jitney.model import IMPORTED_NS
from jitney.model.errors import JitneyError
from jitney.model.kept.plain import NotPlain, from_plain, to_plain

T = TypeVar("T")
DEFAULT_GB = 20
# A file's times move in steps, of 2 seconds at most. Within one, it could change again and show no sign.
SETTLING_NS = 2_000_000_000
_ALIGNMENT = 64


def remembered(key: Any, make: Callable[[], T], otherwise: Callable[[], Any] | None = None) -> T:
    """`make()`, or what it gave an earlier run of the same code with the same `key`.

    Without `JITNEY_CACHE_DIR`, or with a key that is not plain, this returns `otherwise()`, by default `make()`.
    """
    path = _path(key)
    if path is None:
        return (otherwise or make)()
    with suppress(OSError, ValueError, TypeError, LookupError, NotPlain):  # absent or damaged
        return _read(path)
    value = make()
    with suppress(OSError, NotPlain):  # keeping it only saves time
        _write(path, value)
    return value


def versions(files: Iterable[Path], read_ns: int) -> Any:
    """A key for the contents of `files`, which were read after the time `read_ns`. It is not plain if that is in doubt.

    It has the time of the last change of status, which no program can set back.
    """
    try:
        found = [(name, os.stat(name)) for name in sorted(map(os.path.abspath, files))]
    except OSError as error:
        return error
    if any(status.st_ctime_ns > read_ns - SETTLING_NS for _, status in found):
        return NotPlain("a file has only just changed")
    return [(name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in found]


def _path(key: Any) -> Path | None:
    folder, arrays = os.environ.get("JITNEY_CACHE_DIR"), list[np.ndarray]()
    if not folder or not _limit():
        return None
    try:
        text = json.dumps([_code(), to_plain(key, arrays)])
    except NotPlain:
        return None
    return None if arrays else Path(folder, f"{hashlib.sha256(text.encode()).hexdigest()}.kept")


def _limit() -> float:
    given = os.environ.get("JITNEY_CACHE_GB") or DEFAULT_GB
    with suppress(ValueError):
        if float(given) >= 0:
            return float(given) * 1e9
    raise JitneyError(f"JITNEY_CACHE_GB is {given!r}; it must be a number of gigabytes, or 0 for no cache")


@cache
def _code() -> Any:
    import flax
    import gguf
    import jax

    # These lie apart in an editable install.
    packages = filter(None, map(find_spec, ("jitney", "jitney.model", "jitney.decode", "jitney.spec")))
    folders = [Path(folder) for package in packages for folder in package.submodule_search_locations or ()]
    files = {file for folder in folders for file in folder.rglob("*.py")}
    sources = versions([*files, Path(gguf.__file__)], IMPORTED_NS)
    plain = to_plain([sources, sys.version, flax.__version__, jax.__version__, np.__version__], [])
    return hashlib.sha256(json.dumps(plain).encode()).hexdigest()


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


def _read(path: Path) -> Any:
    """A line of JSON, then the arrays."""
    with path.open("rb") as file:
        plain, shapes = json.loads(file.readline())
        offset, arrays = _padded(file.tell()), []
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    for dtype, shape in shapes:
        arrays.append(np.frombuffer(memory, dtype, math.prod(shape), offset).reshape(shape))
        offset += _padded(arrays[-1].nbytes)
    if offset != len(memory):
        raise ValueError("the file has the wrong size")
    with suppress(OSError):
        os.utime(path)
    return from_plain(plain, arrays)


def _write(path: Path, value: Any) -> None:
    arrays: list[np.ndarray] = []
    header = json.dumps([to_plain(value, arrays), [(array.dtype.str, array.shape) for array in arrays]])
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _make_room(path.parent, len(header) + sum(array.nbytes for array in arrays)):
        return
    unfinished = path.with_name(f"{uuid.uuid4().hex}.kept")  # one that a killed process leaves is evicted in its turn
    try:
        with unfinished.open("xb") as file:
            for part in (f"{header}\n".encode(), *(np.ascontiguousarray(array).data for array in arrays)):
                file.write(part)  # type: ignore[arg-type]
                file.write(bytes(-file.tell() % _ALIGNMENT))
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def _make_room(folder: Path, size: int) -> bool:
    """Deletes the files that were used longest ago. The folder takes at most half of the space that is free for it."""
    files = sorted(((file, file.stat()) for file in folder.glob("*.kept")), key=lambda pair: pair[1].st_mtime_ns)
    held = sum(status.st_size for _, status in files)
    limit = min(_limit(), (shutil.disk_usage(folder).free + held) / 2)
    if size > limit:
        return False
    for file, status in files:
        if held + size <= limit:
            break
        file.unlink(missing_ok=True)
        held -= status.st_size
    return True
