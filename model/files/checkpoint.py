"""The one description of a model's files, in GGUF's terms, whichever format they are in."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType
from jaxtyping import Float32

from jitney.model.files.source import Region

FLOAT_TYPES = (GGMLQuantizationType.F32, GGMLQuantizationType.F16, GGMLQuantizationType.BF16)
# The gguf package has a class, named after the type, for each type that it can dequantize.
SUPPORTED_TYPES = tuple(kind for kind in GGMLQuantizationType if kind in FLOAT_TYPES or hasattr(gguf.quants, kind.name))


@dataclass(frozen=True)
class Tensor:
    """A tensor that has not been read yet. `shape` is in NumPy's order.

    `read()` gives an array of `shape` for the float types, and uint8 `[..., bytes per row]` for the quantized ones.
    Any thread may call it.
    """

    name: str
    shape: tuple[int, ...]
    type: GGMLQuantizationType
    read: Callable[[], np.ndarray]

    @property
    def nbytes(self) -> int:
        values, size = gguf.GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // values * size

    def dense(self) -> Float32[np.ndarray, "..."]:
        return to_float32(self.read(), self.type)

    def row_reader(self) -> Callable[[int, int], np.ndarray]:
        """A function from `(start, stop)` to those rows of `read()`, with all leading axes merged into one.

        A tensor that lies in a file as it is never has to be in memory whole.
        """
        if isinstance(self.read, Region):
            return self.read.rows
        whole = self.read()
        rows = whole.reshape(-1, whole.shape[-1])
        return lambda start, stop: np.ascontiguousarray(rows[start:stop])


@dataclass(frozen=True)
class Checkpoint:
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]
    files: tuple[Path, ...]
    notices: tuple[str, ...] = ()


def stored_dtype(kind: GGMLQuantizationType) -> np.dtype:
    """The type of the array that `Tensor.read` gives."""
    if kind == GGMLQuantizationType.BF16:
        import ml_dtypes  # It can take seconds to import, which a tokenizer should not wait for.

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype({"F32": np.float32, "F16": np.float16}.get(kind.name, np.uint8))


def to_float32(stored: np.ndarray, kind: GGMLQuantizationType) -> Float32[np.ndarray, "..."]:
    if kind in FLOAT_TYPES:
        return stored.astype(np.float32, copy=False)
    with np.errstate(all="ignore"):  # A damaged scale is reported where the model's output is checked.
        return gguf.quants.dequantize(stored, kind)
