"""The one description of a model's files, in GGUF's terms, whichever format they are in."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float32, Int32

from jitney.model.files.source import Region
from jitney.model.files.tensor_types import FLOAT_TYPES, TensorType, row_bytes, to_float32

# From `(start, stop)` to those rows of a tensor, with all leading axes merged into one.
RowReader = Callable[[int, int], np.ndarray]


@dataclass(frozen=True)
class ByRows:
    """A tensor's `read` that can also give a few rows alone. `leading` is its shape but for the last axis."""

    leading: tuple[int, ...]
    open: Callable[[], RowReader]

    def __call__(self) -> np.ndarray:
        return self.open()(0, math.prod(self.leading)).reshape(*self.leading, -1)


@dataclass(frozen=True)
class Tensor:
    """A tensor that has not been read yet. `shape` is in NumPy's order.

    `read()` gives an array of `shape` for the float types, and uint8 `[..., bytes per row]` for the quantized ones.
    Any thread may call it. With an `order`, the stored column `j` is the matrix's column `order[..., j]`.
    """

    name: str
    shape: tuple[int, ...]
    type: TensorType
    read: Callable[[], np.ndarray]
    order: Int32[np.ndarray, "*experts K"] | None = field(default=None, compare=False)

    @property
    def quantized(self) -> bool:
        return self.type not in FLOAT_TYPES

    @property
    def nbytes(self) -> int:
        return row_bytes(self.type, math.prod(self.shape))

    def dense(self) -> Float32[np.ndarray, "..."]:
        if self.order is None:
            return to_float32(self.read(), self.type)
        return self.dense_rows()(0, math.prod(self.shape[:-1])).reshape(self.shape)

    def row_reader(self) -> RowReader:
        """For the rows of `read()`. A tensor that lies in a file never has to be in memory whole."""
        if isinstance(self.read, Region):
            return self.read.rows
        if isinstance(self.read, ByRows):
            return self.read.open()
        whole = self.read()
        rows = whole.reshape(-1, whole.shape[-1])
        return lambda start, stop: np.ascontiguousarray(rows[start:stop])

    def dense_rows(self) -> RowReader:
        """For the rows of `dense()`."""
        stored = self.row_reader()
        places = None if self.order is None else np.argsort(self.order).reshape(-1, self.shape[-1])

        def read(start: int, stop: int) -> np.ndarray:
            values = to_float32(stored(start, stop), self.type)
            if places is None:
                return values
            return np.take_along_axis(values, places[np.arange(start, stop) // self.shape[-2]], axis=1)

        return read

    def column_order(self) -> Int32[np.ndarray, "*experts K"]:
        """`order`, spelled out even where the columns are in their own."""
        order = np.arange(self.shape[-1], dtype=np.int32) if self.order is None else self.order
        return np.broadcast_to(order, (*self.shape[:-2], self.shape[-1]))


@dataclass(frozen=True)
class Checkpoint:
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]
    files: tuple[Path, ...]
    notices: tuple[str, ...] = ()
