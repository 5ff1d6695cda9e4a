"""Host arrays that JAX can use where they lie."""

import math

import numpy as np
from numpy.typing import DTypeLike

_ALIGNMENT = 64  # bytes. On the CPU, `jax.device_put` shares an array that is aligned to this instead of copying it.


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
