"""FP8: a matrix of E4M3 codes, and a scale for the whole of it, for each row, or for each tile of rows and columns."""

from collections.abc import Sequence

import numpy as np

from jitney.model.files.checkpoint import ByRows, RowReader, Tensor
from jitney.model.files.quantized.parts import FLOATS, Parts, in_blocks
from jitney.model.files.tensor_types import FP8, IRREGULAR_FP8, from_e4m3
from jitney.model.metadata import LARGEST, Metadata

Tile = tuple[int, int]  # the rows and columns that share a scale


def fine_grained(options: Metadata, parts: Parts) -> list[Tensor]:
    options.choice("fmt", ["e4m3"], "e4m3")
    options.choice("expert_dtype", ["fp8"], "fp8")
    options.choice("scale_fmt", ["float", "ue8m0"], "float")  # which only says that the scales are powers of two
    options.choice("activation_scheme", ["dynamic", "static"], "dynamic")
    parts.leave_unrounded("activation_scheme", "activations")
    if "kv_cache_scheme" in options:
        parts.leave_unrounded("kv_cache_scheme", "keys and values")
    parts.drop(".input_scale", "activation_scale", ".k_scale", ".v_scale", ".kv_scale")
    return matrices(parts, [tile_at(options, "weight_block_size") if "weight_block_size" in options else (128, 128)])


def fbgemm(options: Metadata, parts: Parts) -> list[Tensor]:
    options.number("activation_scale_ub", 1200.0)
    parts.leave_unrounded("activation_scale_ub", "activations")
    parts.drop(".input_scale_ub")
    return matrices(parts, [])


def tile_at(options: Metadata, key: str) -> Tile:
    match options.raw(key):
        case [int(rows), int(columns)] if 0 < rows <= LARGEST and 0 < columns <= LARGEST:
            return rows, columns
    raise options.refusal(key, "but must be a list of two positive whole numbers")


def matrices(parts: Parts, tiles: Sequence[Tile]) -> list[Tensor]:
    """`tiles` are those that the settings name."""
    return [_matrix(parts, name, tiles) for name, array in list(parts.left.items()) if array.dtype == "F8_E4M3"]


def _matrix(parts: Parts, name: str, tiles: Sequence[Tile]) -> Tensor:
    codes = parts.take(name, ["F8_E4M3"])
    if len(codes.shape) < 2:
        raise parts.fault(name, "has dtype F8_E4M3, but is no matrix")
    *experts, height, width = codes.shape
    # Both names stand for a factor.
    scale_name = f"{name}_scale" if f"{name}_scale" in parts.left else f"{name}_scale_inv"
    stored = parts.take(scale_name, (*FLOATS, "F8_E8M0"))
    grid = (*stored.shape[len(experts) :], 1, 1)[: max(2, len(stored.shape) - len(experts))]
    grids = {(-(-height // rows), -(-width // columns)): (rows, columns) for rows, columns in tiles}
    grids |= {(1, 1): (height, width), (height, 1): (1, width)}
    if grid not in grids or stored.shape[: len(experts)] != tuple(experts):
        raise parts.fault(scale_name, f"has shape {stored.shape}, which does not fit weights of shape {codes.shape}")
    tile_rows, tile_columns = grids[grid]
    kind = FP8 if width % FP8.values == tile_columns % FP8.values == 0 else IRREGULAR_FP8

    def open_rows() -> RowReader:
        scales = stored().astype(np.float32).reshape(-1, *grid)

        def rows(start: int, stop: int) -> np.ndarray:
            expert, row = np.divmod(np.arange(start, stop), height)
            own = scales[expert, row // tile_rows][:, np.arange(0, width, kind.values) // tile_columns]
            values = codes.rows(start, stop).view(np.uint8)
            if kind == IRREGULAR_FP8:
                return np.multiply(from_e4m3(values), own, order="C").view(np.uint8)
            return in_blocks(own, values.reshape(len(values), -1, FP8.values))

        return rows

    return Tensor(name, codes.shape, kind, ByRows(codes.shape[:-1], open_rows))
