"""MXFP4 as gpt-oss stores it: `NAME_blocks`, with 16 bytes for every 32 columns, and `NAME_scales`, their exponents."""

import numpy as np
from gguf import GGMLQuantizationType

from jitney.model.files.checkpoint import ByRows, Tensor
from jitney.model.files.quantized.parts import Parts, in_blocks, in_halves
from jitney.model.metadata import Metadata


def matrices(options: Metadata, parts: Parts) -> list[Tensor]:
    return [_matrix(parts, name) for name in parts.stems("_blocks")]


def _matrix(parts: Parts, name: str) -> Tensor:
    scales = parts.take(f"{name}_scales", ["U8"], (None, None, None))
    codes = parts.take(f"{name}_blocks", ["U8"], (*scales.shape, 16))
    leading, blocks = scales.shape[:-1], scales.shape[-1]

    def rows(start: int, stop: int) -> np.ndarray:
        pairs = codes.rows(start * blocks, stop * blocks).reshape(stop - start, -1)
        return in_blocks(scales.rows(start, stop), in_halves(pairs))

    return Tensor(name, (*leading, 32 * blocks), GGMLQuantizationType.MXFP4, ByRows(leading, lambda: rows))
