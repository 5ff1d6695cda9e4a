"""Lists the tensors of one safetensors file. The `safetensors` package would map it; `source` says why we do not."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jitney.model.errors import JitneyError
from jitney.model.files.checkpoint import Tensor
from jitney.model.files.source import Region, Source, check_regions
from jitney.model.files.tensor_types import FLOAT_TYPES, stored_dtype

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
MAX_AXES = 8
_TYPES = {kind.name: kind for kind in FLOAT_TYPES}
# The dtypes that quantized matrices are stored in, and NumPy's names for them.
_PART_DTYPES = {"U8": "uint8", "I32": "int32", "I64": "int64", "F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu"}
_PART_DTYPES["BOOL"] = "bool"  # a draft head marks the tokens of its vocabulary
# Older releases of transformers saved these constants, as booleans or integers, among the weights.
_CONSTANTS = (".attn.bias", ".attention.bias", ".position_ids")


class StoredArray(NamedTuple):
    dtype: str  # as the format spells it
    region: Region


def read_tensors(path: Path) -> dict[str, Tensor]:
    return float_tensors(read_arrays(path))


def read_arrays(path: Path) -> dict[str, StoredArray]:
    source = Source.at(path)
    table, start = _header(source)
    arrays = {}
    for name, entry in table.items():
        if name == "__metadata__":
            continue
        dtype, shape, (begin, end) = _fields(source, name, entry)
        if dtype not in _TYPES and name.endswith(_CONSTANTS):
            continue
        if dtype not in _TYPES | _PART_DTYPES:
            raise _unsupported(name, dtype, path)
        region = Region(source, start + begin, shape, _numpy_dtype(dtype))
        if region.end != start + end:
            raise source.damaged(f"tensor {name!r} has {end - begin} bytes, which is wrong for {dtype} {shape}")
        arrays[name] = StoredArray(dtype, region)
    check_regions(source, {name: array.region for name, array in arrays.items()})
    return arrays


def float_tensors(arrays: dict[str, StoredArray]) -> dict[str, Tensor]:
    for name, (dtype, region) in arrays.items():
        if dtype not in _TYPES:
            raise _unsupported(name, dtype, region.source.path)
    return {name: Tensor(name, region.shape, _TYPES[dtype], region) for name, (dtype, region) in arrays.items()}


def _numpy_dtype(dtype: str) -> np.dtype:
    if dtype in _TYPES:
        return stored_dtype(_TYPES[dtype])
    import ml_dtypes  # noqa: F401  It gives NumPy the names of the 8-bit floats.

    return np.dtype(_PART_DTYPES[dtype])


def _unsupported(name: str, dtype: str, path: Path) -> JitneyError:
    return JitneyError(
        f"tensor {name!r} in {path} has dtype {dtype!r}. The supported dtypes are {', '.join(_TYPES)}, "
        "and those of the quantization that quantization_config in config.json describes."
    )


def _header(source: Source) -> tuple[dict[str, Any], int]:
    source.refuse_stand_ins()
    with source.open() as file:
        length = int.from_bytes(file.read(8), "little")
        if length > MAX_HEADER_BYTES:
            raise JitneyError(f"{source.path} is not a safetensors file: its header would take {length:,} bytes")
        if 8 + length > source.size:
            raise source.incomplete("the header")
        text = file.read(length)
    try:
        table = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise source.damaged(f"its header is not JSON ({error})") from error
    if not isinstance(table, dict):
        raise source.damaged("its header is not a JSON object")
    return table, 8 + length


def _fields(source: Source, name: str, entry: Any) -> tuple[str, tuple[int, ...], tuple[int, int]]:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(begin), int(end)]} if (
            begin >= 0 and len(shape) <= MAX_AXES and all(type(size) is int and size > 0 for size in shape)
        ):
            return dtype, tuple(shape), (begin, end)
    raise source.damaged(f"tensor {name!r} has no valid dtype, shape and offsets")
