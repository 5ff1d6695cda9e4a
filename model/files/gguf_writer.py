"""Writes a checkpoint as a GGUF file, one tensor at a time."""

import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGUFValueType

from jitney.model.errors import JitneyError
from jitney.model.files.checkpoint import Tensor


def write_gguf(
    path: Path, metadata: dict[str, Any], tensors: Sequence[Tensor], written: Callable[[Tensor], None] | None = None
) -> None:
    """`path` gets the whole file or stays as it was."""
    try:
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
            partial = Path(folder) / path.name
            with closing(gguf.GGUFWriter(partial, metadata["general.architecture"])) as writer:
                _write_header(writer, metadata, tensors)
                for tensor in tensors:
                    writer.write_tensor_data(np.ascontiguousarray(tensor.read()).view(np.uint8))
                    if written:
                        written(tensor)
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
    except OSError as error:
        raise JitneyError(f"cannot write {path}: {error.strerror or error}") from error


def _write_header(writer: gguf.GGUFWriter, metadata: dict[str, Any], tensors: Sequence[Tensor]) -> None:
    for key, value in metadata.items():
        if key in ("general.architecture", "general.alignment"):  # the writer's own business
            continue
        if not isinstance(value, list | tuple | np.ndarray):
            writer.add_key_value(key, value, _scalar_type(value))
        elif len(value):  # The writer takes no empty array, and to llama.cpp a missing one means the same.
            items, kind = _array(key, value)
            writer.add_key_value(key, items, GGUFValueType.ARRAY, kind)
    for tensor in tensors:
        stored = gguf.GGMLQuantizationType[tensor.type.name]
        shape = gguf.quant_shape_to_byte_shape(tensor.shape, stored)
        writer.add_tensor_info(tensor.name, shape, np.dtype(np.uint8), tensor.nbytes, stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()


def _scalar_type(value: Any) -> GGUFValueType:
    """llama.cpp wants its counts as uint32 and its other numbers as float32."""
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) is not int:
        return GGUFValueType.get_type(value)
    if value >= 0:
        return GGUFValueType.UINT32 if value < 1 << 32 else GGUFValueType.UINT64
    return GGUFValueType.INT32 if value >= -(1 << 31) else GGUFValueType.INT64


def _array(key: str, values: Any) -> tuple[list[Any], GGUFValueType]:
    if isinstance(values[0], list | np.ndarray):
        raise JitneyError(f"metadata key {key!r} holds nested arrays, which llama.cpp does not read")
    if isinstance(values[0], str):
        return list(values), GGUFValueType.STRING
    numbers = np.asarray(values)
    if numbers.dtype.kind == "b":
        return numbers.tolist(), GGUFValueType.BOOL
    if numbers.dtype.kind == "f":
        return numbers.tolist(), GGUFValueType.FLOAT32
    if isinstance(values, np.ndarray) and numbers.dtype != np.int64:
        return numbers.tolist(), GGUFValueType[numbers.dtype.name.upper()]
    return numbers.tolist(), GGUFValueType.INT32 if (numbers == numbers.astype(np.int32)).all() else GGUFValueType.INT64
