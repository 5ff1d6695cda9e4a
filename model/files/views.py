"""Tensors made of the values of others. They keep their stored type, and are read a few rows at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from jitney.model.errors import JitneyError
from jitney.model.files.checkpoint import ByRows, RowReader, Tensor


def rearranged(
    tensor: Tensor, move: Callable[[np.ndarray], np.ndarray], shape: tuple[int, ...] | None = None
) -> Tensor:
    """The same rows in other places. `move` keeps each row whole, whatever its length, and its result takes `shape`."""
    target = shape or tensor.shape
    if len(tensor.shape) < 2:
        return replace(tensor, shape=target, read=lambda: np.ascontiguousarray(move(tensor.read())).reshape(target))

    def sources() -> np.ndarray:
        return move(np.arange(math.prod(tensor.shape[:-1])).reshape(*tensor.shape[:-1], 1)).reshape(-1)

    def open_rows() -> RowReader:
        read, numbers = tensor.row_reader(), sources()

        def rows(start: int, stop: int) -> np.ndarray:
            wanted = numbers[start:stop]
            return read(int(wanted.min()), int(wanted.max()) + 1)[wanted - wanted.min()]

        return rows

    order = tensor.order
    if order is not None:
        experts = sources()[:: target[-2]] // tensor.shape[-2] if order.ndim > 1 else np.zeros(target[:-2], int)
        order = order.reshape(-1, target[-1])[experts.reshape(target[:-2])]
    return replace(tensor, shape=target, read=ByRows(target[:-1], open_rows), order=order)


def take(tensor: Tensor, indices: ArrayLike, axis: int = 0) -> Tensor:
    """As `np.take`. Of a quantized matrix's columns, `indices` must name each once."""
    indices, axis = np.asarray(indices).reshape(-1), axis % max(len(tensor.shape), 1)
    if axis >= len(tensor.shape) or indices.max() >= tensor.shape[axis]:
        raise JitneyError(f"tensor {tensor.name!r} has shape {tensor.shape}, which is less than its settings call for")
    shape = (*tensor.shape[:axis], len(indices), *tensor.shape[axis + 1 :])
    if axis < len(shape) - 1:
        return rearranged(tensor, lambda rows: rows.take(indices, axis), shape)
    if not tensor.quantized:
        return replace(tensor, shape=shape, read=lambda: tensor.read().take(indices, axis))
    if not np.array_equal(np.sort(indices), np.arange(tensor.shape[-1])):
        raise JitneyError(f"tensor {tensor.name!r} is quantized, and its columns cannot be divided")
    return replace(tensor, order=np.argsort(indices).astype(np.int32)[tensor.column_order()])


def stack(name: str, tensors: Sequence[Tensor]) -> Tensor:
    """As `np.stack`, for tensors of one shape and type."""
    first = tensors[0]
    if other := next((tensor for tensor in tensors if (tensor.shape, tensor.type) != (first.shape, first.type)), None):
        raise JitneyError(f"tensors {first.name!r} and {other.name!r} are both in {name}, but differ in shape or type")
    height = math.prod(first.shape[:-1])

    def open_rows() -> RowReader:
        reader = lru_cache(4)(lambda index: tensors[index].row_reader())

        def rows(start: int, stop: int) -> np.ndarray:
            tops = range(start - start % height, stop, height)
            return np.concatenate([reader(top // height)(max(start - top, 0), min(stop - top, height)) for top in tops])

        return rows

    ordered = any(tensor.order is not None for tensor in tensors)
    order = np.stack([tensor.column_order() for tensor in tensors]) if ordered else None
    shape = (len(tensors), *first.shape)
    return Tensor(name, shape, first.type, ByRows(shape[:-1], open_rows), order)
