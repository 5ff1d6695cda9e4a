"""A record of which model ran where, on which ids. It never holds text."""

import struct
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

CAPACITY = 1024
Kind = Literal["generate", "score", "forward"]


@dataclass(frozen=True)
class Entry:
    architecture: str
    kind: Kind
    session: int
    device: str
    digest: int  # of the prompt, or of the scored sequence


_entries: deque[Entry] = deque(maxlen=CAPACITY)
_lock = threading.Lock()


def digest(tokens: Sequence[int]) -> int:
    """FNV-1a, 64 bits, of the ids as little-endian 32-bit integers."""
    value = 0xCBF29CE484222325
    for byte in struct.pack(f"<{len(tokens)}I", *tokens):
        value = (value ^ byte) * 0x100000001B3 & 0xFFFFFFFFFFFFFFFF
    return value


def record(entry: Entry) -> None:
    with _lock:
        _entries.append(entry)


def entries(*, session: int | None = None, tokens: Sequence[int] | None = None) -> list[Entry]:
    """The latest entries of the process, oldest first: all, or those of one session's id, or of one prompt's ids."""
    wanted = None if tokens is None else digest(tokens)
    with _lock:
        return [entry for entry in _entries if session in (None, entry.session) and wanted in (None, entry.digest)]
