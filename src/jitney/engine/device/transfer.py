"""Takes a weight to a device a layer at a time, so that neither the host nor the device ever holds more beside it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jitney.model.ops.base import Ops
from jitney.model.weights.apart import Apart
from jitney.model.weights.layouts import Layout
from jitney.model.weights.pack import layout_of, pack
from jitney.model.weights.packed import Packed, Panels, is_packed
from jitney.model.weights.slabs import bits_for_each, common_layout
from jitney.model.weights.unread import Unread


def transfer(weight: Packed, ops: Ops, send: Callable[[Packed], Packed], apart: bool) -> Packed | Apart:
    """`weight` as `ops` lays it out, stacked or else `apart`. `send` moves a part of it from the host to the device."""
    layers = (jax.block_until_ready(_lay_out(ops, send(layer))) for layer in _layers(weight))
    if apart:
        return Apart(tuple(layers))
    count, first = len(weight.places), next(layers)
    arrays = _with_room(_arrays(first), count) if count > 1 else _arrays(first)
    for number, layer in enumerate(layers, 1):
        arrays = _insert(arrays, _arrays(layer), np.int32(number))
    return replace(first, parts=arrays[0], order=arrays[1], places=tuple((0, number) for number in range(count)))


def transferred_bytes(weights: Any) -> int:
    """The size of a weight tree once it is laid out, apart from padding. That can be far more than its file's."""

    def size(leaf: Any) -> float:
        if not isinstance(leaf, Packed):
            return leaf.nbytes
        return len(leaf.places) * math.prod(leaf.shape) * bits_for_each(common_layout(_layouts_of(leaf))) / 8

    return round(sum(map(size, jax.tree.leaves(weights, is_leaf=is_packed))))


def _layouts_of(weight: Packed) -> Sequence[Layout]:
    """Each layout that a layer has, once."""
    if isinstance(weight, Unread):
        return list(dict.fromkeys(map(layout_of, weight.tensors)))
    return [part.layout for part in weight.parts]


def _layers(weight: Packed) -> Iterator[Packed]:
    """The other layers' layouts come along as empty parts, so that all are laid out alike."""
    layouts = _layouts_of(weight)
    order: Any
    for number, (part, slot) in enumerate(weight.places):
        if isinstance(weight, Unread):
            tensor, ordered = weight.tensors[number], any(each.order is not None for each in weight.tensors)
            panels, order = pack([tensor], narrow=False).parts[0], tensor.column_order()[None] if ordered else None
        else:
            panels = jax.tree.map(lambda stack, slot=slot: stack[slot : slot + 1], weight.parts[part])
            order = None if weight.order is None else weight.order[number : number + 1]
        nothing: Any = None
        others = [Panels(nothing, None, None, layout) for layout in layouts if layout != panels.layout]
        yield Packed((panels, *others), weight.shape, order=order)


def _arrays(weight: Packed) -> Any:
    return weight.parts, weight.order


@partial(jax.jit, static_argnums=0)
def _lay_out(ops: Ops, weight: Packed) -> Packed:
    return ops.lay_out(weight)


@partial(jax.jit, static_argnums=1)
def _with_room(first: Any, layers: int) -> Any:
    return jax.tree.map(lambda array: jnp.pad(array, [(0, layers - 1)] + [(0, 0)] * (array.ndim - 1)), first)


@partial(jax.jit, donate_argnums=0)
def _insert(stacks: Any, layer: Any, number: Any) -> Any:
    return jax.tree.map(lambda stack, array: lax.dynamic_update_slice_in_dim(stack, array, number, 0), stacks, layer)
