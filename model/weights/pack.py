"""Packs a checkpoint's matrices into the layouts that the back ends read.

This is most of the time to the first token. Tensors go from the file to their final arrays in pieces that fit a
core's cache, on every core.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType
from jaxtyping import Float, UInt16

from jitney.model.cores import default_threads
from jitney.model.errors import JitneyError
from jitney.model.files.checkpoint import Tensor
from jitney.model.files.tensor_types import TensorType, to_float32
from jitney.model.weights.aligned import aligned_empty
from jitney.model.weights.layouts import BLOCK, LAYOUTS, PANEL, Layout
from jitney.model.weights.packed import Packed, Panels
from jitney.model.weights.repack import REPACKERS, Blocks, int4_as_q4_0

_PIECE_BYTES = 1 << 19
_NARROWER = {"F16": "BF16", "F32": "BF16", "INT4": "Q4_0"}  # layouts that often hold a type's values as well
_SCALE_TYPES = {"half": np.uint16, "single": np.float32, "exponent": np.uint8, "zeroed": np.uint32}

# The codes of a part, then its scales and subscales if it has them.
_Arrays = list[np.ndarray]


def pack(tensors: Sequence[Tensor], *, narrow: bool = True) -> Packed:
    """Packs one weight of every layer, each `[N, K]` or `[E, N, K]`, into NumPy arrays.

    With `narrow`, an F16 or F32 tensor that holds only bfloat16 values, as most converted models do, is stored as BF16.
    In the same way, symmetric GPTQ becomes Q4_0.
    """
    narrower = _NARROWER if narrow else {}
    layouts = [LAYOUTS.get(narrower.get(tensor.type.name, ""), layout_of(tensor)) for tensor in tensors]
    packed, exact = _pack(tensors, layouts)
    if all(exact):
        return packed
    del packed
    layouts = [
        tried if held else layout_of(tensor) for tensor, tried, held in zip(tensors, layouts, exact, strict=True)
    ]
    return _pack(tensors, layouts)[0]


def pack_array(x: Float[np.ndarray, "L *experts N K"]) -> Packed:
    """Packs dense weights as F32, so that the tree's structure does not depend on their values."""
    tensors = [
        Tensor("array", layer.shape, GGMLQuantizationType.F32, partial(np.asarray, layer, np.float32)) for layer in x
    ]
    return _pack(tensors, [LAYOUTS["F32"]] * len(tensors))[0]


def expanded_types(tensors: Iterable[Tensor]) -> dict[str, int]:
    """For each type that has no layout and so is packed as F32, the bytes that its tensors take in memory."""
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        if tensor.type.name not in LAYOUTS:
            sizes[tensor.type.name] += 4 * math.prod(tensor.shape)
    return dict(sizes)


def layout_of(tensor: Tensor) -> Layout:
    return LAYOUTS.get(tensor.type.name, LAYOUTS["F32"])


def _pack(tensors: Sequence[Tensor], layouts: list[Layout]) -> tuple[Packed, list[bool]]:
    """Also tells which tensors their layout could hold exactly. The others are left unwritten."""
    shape = tensors[0].shape
    for tensor in tensors:
        if tensor.shape != shape or len(shape) not in (2, 3) or 0 in shape:
            raise JitneyError(f"tensor {tensor.name!r} has shape {tensor.shape}, where matrices of one shape belong")

    parts = {layout: _allocate(layout, slots, shape) for layout, slots in Counter(layouts).items()}
    places = [(list(parts).index(layout), layouts[:layer].count(layout)) for layer, layout in enumerate(layouts)]
    targets = [[array[slot] for array in parts[layout]] for layout, (_, slot) in zip(layouts, places, strict=True)]

    threads = default_threads()
    with ThreadPoolExecutor(threads) as pool:
        over_tensors, over_pieces = (pool.map, map) if len(tensors) >= threads else (map, pool.map)
        exact = list(over_tensors(partial(_fill, over_pieces), tensors, layouts, targets))
    ordered = any(tensor.order is not None for tensor in tensors)
    order: Any = np.stack([tensor.column_order() for tensor in tensors]) if ordered else None
    panels = tuple(_panels(layout, *arrays) for layout, arrays in parts.items())
    return Packed(panels, shape, tuple(places), order=order), exact


def _panels(layout: Layout, codes: Any, scales: Any = None, subscales: Any = None) -> Panels:
    return Panels(codes, scales, subscales, layout)


def _allocate(layout: Layout, slots: int, shape: tuple[int, ...]) -> _Arrays:
    *experts, rows, columns = shape

    def field(count: int, dtype: type) -> np.ndarray:
        return aligned_empty((slots, *experts, -(-rows // PANEL), count * PANEL), dtype)

    if layout.name == "BF16":
        return [field(-(-columns // 2), np.uint32)]
    if not layout.planes:
        return [field(columns, np.float32 if layout.name == "F32" else np.uint16)]
    codes = field(columns, np.uint8) if layout.floating else field(columns // BLOCK * layout.bits, np.uint32)
    scales = columns // layout.span * (1 if layout.scale == "zeroed" else layout.terms)
    arrays = [codes, field(scales, _SCALE_TYPES[layout.scale])]
    if layout.span > BLOCK:
        arrays.append(field(columns // layout.group * layout.terms, np.int8))
    return arrays


def _fill(run: Callable[..., Iterable[bool]], tensor: Tensor, layout: Layout, target: _Arrays) -> bool:
    """Packs one tensor, mapping over its pieces with `run`. Stops at a piece that the layout cannot hold."""
    read, rows = tensor.row_reader(), tensor.shape[-2]
    target = [array.reshape(-1, *array.shape[-2:]) for array in target]
    experts, panels, _ = target[0].shape
    step = max(1, _PIECE_BYTES // target[0][0, 0].nbytes)

    def piece(place: tuple[int, int]) -> bool:
        expert, panel = place
        stored = read(expert * rows + panel * PANEL, expert * rows + min((panel + step) * PANEL, rows))
        if missing := -len(stored) % PANEL:
            stored = np.concatenate([stored, np.zeros((missing, stored.shape[1]), stored.dtype)])
        into = [array[expert, panel : panel + step] for array in target]
        if not layout.planes:
            return _write_floats(stored, tensor.type, layout, into[0])
        return _write_blocks(stored, tensor, layout, into)

    return all(run(piece, [(expert, panel) for expert in range(experts) for panel in range(0, panels, step)]))


def _write_blocks(stored: np.ndarray, tensor: Tensor, layout: Layout, target: _Arrays) -> bool:
    blocks = Blocks(stored.reshape(len(stored) // PANEL, PANEL, tensor.shape[-1] // layout.span, -1))
    fields = REPACKERS[layout.name](blocks) if layout.name == tensor.type.name else int4_as_q4_0(blocks)
    if fields is None:
        return False
    for array, field in zip(target, fields, strict=False):
        assert field is not None
        in_order = field.reshape(-1, *blocks.lanes).transpose(1, 2, 0, 3)
        array.reshape(in_order.shape)[...] = in_order.view(array.dtype)
    return True


def _write_floats(stored: np.ndarray, kind: TensorType, layout: Layout, target: np.ndarray) -> bool:
    if layout.name == "BF16":
        halves = _as_bfloat16(stored)
        if halves is None:
            return False
        stored = np.pad(halves, ((0, 0), (0, 1))) if halves.shape[1] % 2 else halves
    elif layout.name == "F32":
        stored = to_float32(stored, kind)
    panels = len(target)
    target.reshape(panels, -1, PANEL)[...] = stored.view(target.dtype).reshape(panels, PANEL, -1).swapaxes(1, 2)
    return True


def _as_bfloat16(values: np.ndarray) -> UInt16[np.ndarray, "rows K"] | None:
    """The bits of the same values in bfloat16, if it has them all."""
    if values.dtype == np.float32:
        bits = values.view(np.uint32)
        return None if np.bitwise_or.reduce(bits, axis=None) & 0xFFFF else (bits >> 16).astype(np.uint16)
    return _narrow_float16(values) if values.dtype == np.float16 else values.view(np.uint16)


def _narrow_float16(values: np.ndarray) -> UInt16[np.ndarray, "rows K"] | None:
    """Normal numbers only need their exponent moved, which is several times faster than NumPy's conversion."""
    bits = values.view(np.uint16).reshape(-1)
    halves = bits & 0x7FFF
    abnormal = np.flatnonzero(halves - 0x0400 >= 0x7800)  # exponent 0, by wrapping around, or 31
    others = _as_bfloat16(bits[abnormal].view(np.float16).astype(np.float32))
    halves[abnormal] = 0
    if others is None or np.bitwise_or.reduce(halves) & 7:
        return None
    halves >>= 3
    halves += (127 - 15) << 7
    halves |= bits & 0x8000
    halves[abnormal] = others
    return halves.reshape(values.shape)
