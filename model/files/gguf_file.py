"""Opens a GGUF file, whole or split."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType

from jitney.model.errors import JitneyError
from jitney.model.files.checkpoint import Checkpoint, Tensor
from jitney.model.files.gguf_header import TensorInfo, read_header
from jitney.model.files.shards import shard_names
from jitney.model.files.source import Region, Source, check_regions
from jitney.model.files.tensor_types import FLOAT_TYPES, SUPPORTED_TYPES, stored_dtype


def open_gguf(path: str | Path) -> Checkpoint:
    """Reads the header and checks it against the file. Metadata are Python values, lists of str and NumPy arrays."""
    path = Path(path)
    first = _open_one(path)
    number, count = _place(first)
    if count <= 1:
        return first

    names = shard_names(path.name)
    if len(names) != count or names[number] != path.name:
        raise JitneyError(
            f"{path} is shard {number + 1} of {count}, so its name must end in -{number + 1:05d}-of-{count:05d}.gguf "
            "for the others to be found"
        )
    if number != 0:
        raise JitneyError(f"{path} is shard {number + 1} of {count}: open the first, {path.with_name(names[0])}")
    return _join(first, [path.with_name(name) for name in names])


def _join(first: Checkpoint, paths: list[Path]) -> Checkpoint:
    tensors = dict(first.tensors)
    for number, path in enumerate(paths[1:], 1):
        if not path.exists():
            raise JitneyError(f"shard {number + 1} of {len(paths)} is missing: {path}")
        shard = _open_one(path)
        if _place(shard) != (number, len(paths)) or tensors.keys() & shard.tensors.keys():
            raise JitneyError(f"{path} is not shard {number + 1} of {paths[0].name}: download it again")
        tensors |= shard.tensors
    expected = _integer(first.metadata, "split.tensors.count", len(tensors), paths[0])
    if len(tensors) != expected:
        raise JitneyError(f"the shards of {paths[0]} hold {len(tensors)} tensors, but should hold {expected}")
    metadata = {key: value for key, value in first.metadata.items() if not key.startswith("split.")}
    return Checkpoint(metadata, tensors, tuple(paths))


def _place(shard: Checkpoint) -> tuple[int, int]:
    number, count = (_integer(shard.metadata, key, 0, shard.files[0]) for key in ("split.no", "split.count"))
    if number >= max(count, 1):
        raise JitneyError(f"{shard.files[0]} is damaged: it calls itself shard {number + 1} of {count}")
    return number, count


def _integer(metadata: dict[str, Any], key: str, default: int, path: Path) -> int:
    value = metadata.get(key, default)
    if type(value) is not int or value < 0:
        raise JitneyError(f"{path} is damaged: {key} is not a whole number")
    return value


def _open_one(path: Path) -> Checkpoint:
    source = Source.at(path)
    header = read_header(source)
    alignment = _integer(header.metadata, "general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT, path)
    if alignment.bit_count() != 1:
        raise source.damaged(f"general.alignment is {alignment}, which is not a power of two")
    start = -(-header.size // alignment) * alignment

    tensors, regions = {}, {}
    for entry in header.entries:
        if entry.name in tensors:
            raise source.damaged(f"tensor {entry.name!r} appears twice")
        if entry.offset % alignment:
            raise source.damaged(f"tensor {entry.name!r} is not aligned to {alignment} bytes")
        kind = _type(source, entry)
        regions[entry.name] = _region(source, entry, kind, start)
        tensors[entry.name] = Tensor(entry.name, entry.shape, kind, regions[entry.name])
    check_regions(source, regions)
    return Checkpoint(header.metadata, tensors, (path,))


def _type(source: Source, entry: TensorInfo) -> GGMLQuantizationType:
    if entry.type in SUPPORTED_TYPES or (entry.name, entry.type) == ("d2t", GGMLQuantizationType.I64):  # a head's ids
        return GGMLQuantizationType(entry.type)
    name = next((kind.name for kind in GGMLQuantizationType if kind == entry.type), f"{entry.type} (unknown)")
    raise JitneyError(
        f"tensor {entry.name!r} in {source.path} has type {name}. "
        f"The supported types are {', '.join(kind.name for kind in SUPPORTED_TYPES)}."
    )


def _region(source: Source, entry: TensorInfo, kind: GGMLQuantizationType, start: int) -> Region:
    values, size = gguf.GGML_QUANT_SIZES[kind]
    if 0 in entry.shape or entry.shape[-1] % values:
        raise source.damaged(f"tensor {entry.name!r} has shape {entry.shape}, which no {kind.name} tensor can have")
    if kind in FLOAT_TYPES:
        return Region(source, start + entry.offset, entry.shape, stored_dtype(kind))
    shape = (*entry.shape[:-1], entry.shape[-1] // values * size)
    return Region(source, start + entry.offset, shape, np.dtype(np.uint8))
