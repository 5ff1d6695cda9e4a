"""Tensors that hold their elements' numbers. Sent through a translation, they show where it takes each element."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from gguf import GGMLQuantizationType

from jitney.model.files.checkpoint import ByRows, Tensor

Elementwise = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Numbered(Tensor):
    """It passes for float32, but reading it gives integers. `inverses` undo, in turn, what was computed of it."""

    inverses: tuple[Elementwise, ...] = ()


def numbered(name: str, shape: tuple[int, ...], first: int = 0) -> Numbered:
    """Its elements count up from `first`."""
    width = shape[-1] if shape else 1

    def rows(start: int, stop: int) -> np.ndarray:
        return np.arange(first + start * width, first + stop * width).reshape(-1, width)

    return Numbered(name, shape, GGMLQuantizationType.F32, ByRows(shape[:-1], lambda: rows))
