"""Parses the metadata and tensor table of one GGUF file.

`gguf.GGUFReader` takes many seconds over a large vocabulary and trusts the sizes that it reads.
"""

import struct
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from gguf import GGUFValueType

from jitney.model.errors import JitneyError
from jitney.model.files.source import Source

MAX_HEADER_BYTES = 256 << 20  # The largest vocabularies take a tenth of this.
MAX_NAME_BYTES = 65535
MAX_AXES = 4
MAX_NESTING = 4

_FORMATS: dict[int, str] = {
    GGUFValueType.UINT8: "<B",
    GGUFValueType.INT8: "<b",
    GGUFValueType.UINT16: "<H",
    GGUFValueType.INT16: "<h",
    GGUFValueType.UINT32: "<I",
    GGUFValueType.INT32: "<i",
    GGUFValueType.UINT64: "<Q",
    GGUFValueType.INT64: "<q",
    GGUFValueType.FLOAT32: "<f",
    GGUFValueType.FLOAT64: "<d",
    GGUFValueType.BOOL: "<?",
}


@dataclass(frozen=True)
class TensorInfo:
    """A line of the tensor table, as the file states it."""

    name: str
    shape: tuple[int, ...]
    type: int
    offset: int


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    entries: list[TensorInfo]
    size: int


def read_header(source: Source) -> Header:
    source.refuse_stand_ins()
    with source.open() as file:
        return _Parser(source, file).header()


class _Parser:
    def __init__(self, source: Source, file: BinaryIO) -> None:
        self.source, self.file = source, file
        self.position = 0
        self.limit = min(source.size, MAX_HEADER_BYTES)
        self.part = "the header"

    def header(self) -> Header:
        self.signature()
        tensors, keys = self.number("<Q"), self.number("<Q")
        self.require(24 * tensors + 13 * keys)  # the least that so many could take
        metadata = {}
        for _ in range(keys):
            self.part = "the metadata"
            key = self.name()
            if key in metadata:
                raise self.source.damaged(f"metadata key {key[:80]!r} appears twice")
            self.part = f"metadata key {key[:80]!r}"
            metadata[key] = self.value(self.number("<I"))
        self.part = "the tensor table"
        return Header(metadata, [self.entry() for _ in range(tensors)], self.position)

    def signature(self) -> None:
        path, magic = self.source.path, self.take(4)
        if magic != b"GGUF":
            raise JitneyError(
                f"{path} is not a GGUF file: it starts with {magic!r}. Give a GGUF file or a model's folder."
            )
        version = self.number("<I")
        if version in (2 << 24, 3 << 24):
            raise JitneyError(f"{path} is a big-endian GGUF file; only little-endian files are supported")
        if version not in (2, 3):
            raise JitneyError(f"{path} has GGUF version {version}; versions 2 and 3 are supported")

    def entry(self) -> TensorInfo:
        name, axes = self.name(), self.number("<I")
        if not 1 <= axes <= MAX_AXES:
            raise self.source.damaged(f"tensor {name[:80]!r} has {axes} axes")
        shape = [self.number("<Q") for _ in range(axes)]
        return TensorInfo(name, tuple(reversed(shape)), self.number("<I"), self.number("<Q"))

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _FORMATS:
            return self.number(_FORMATS[kind])
        if kind == GGUFValueType.STRING:
            return self.texts(1)[0]
        if kind == GGUFValueType.ARRAY:
            return self.array(self.number("<I"), self.number("<Q"), depth)
        raise self.source.damaged(f"{self.part} has the unknown value type {kind}")

    def array(self, kind: int, count: int, depth: int) -> np.ndarray | list[Any]:
        if kind in _FORMATS:
            dtype = np.dtype(_FORMATS[kind])
            return np.frombuffer(self.take(count * dtype.itemsize), dtype)
        if depth == MAX_NESTING:
            raise self.source.damaged(f"{self.part} nests arrays more than {MAX_NESTING} deep")
        self.require(8 * count)
        if kind == GGUFValueType.STRING:
            return self.texts(count)
        return [self.value(kind, depth + 1) for _ in range(count)]

    def name(self) -> str:
        length = self.number("<Q")
        if length > MAX_NAME_BYTES:
            raise self.source.damaged(f"{self.part} has a name of {length:,} bytes")
        return self.decoded([self.take(length)])[0]

    def texts(self, count: int) -> list[str]:
        """Vocabularies make this the hot loop, so it does without `take`."""
        read, room, size, found = self.file.read, self.limit - self.position, 0, []
        for _ in range(count):
            length = int.from_bytes(read(8), "little")
            size += 8 + length
            if size > room:
                break
            found.append(read(length))
        self.require(size)
        self.position += size
        return self.decoded(found)

    def decoded(self, texts: list[bytes]) -> list[str]:
        try:
            return list(map(bytes.decode, texts))
        except UnicodeDecodeError:
            raise self.source.damaged(f"{self.part} has text that is not UTF-8") from None

    def number(self, layout: str) -> Any:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))[0]

    def take(self, count: int) -> bytes:
        self.require(count)
        self.position += count
        data = self.file.read(count)
        if len(data) < count:
            raise self.source.incomplete(self.part)
        return data

    def require(self, count: int) -> None:
        if self.position + count <= self.limit:
            return
        if self.position + count > self.source.size:
            raise self.source.incomplete(self.part)
        raise self.source.damaged(f"{self.part} would make the header larger than {MAX_HEADER_BYTES >> 20} MiB")
