"""Reads packed weights with `jax.numpy`, one layer's matrix or a few rows at a time."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt32

from jitney.model.weights.layouts import PANEL, Layout
from jitney.model.weights.packed import Matrix, Packed, Panels

Expert = Int[Array, ""] | None
_Decoded = Float[Array, "... K lanes"]


def unpack(weight: Matrix, expert: Expert = None) -> Float[Array, "*experts N K"]:
    """The exact float32 values of the matrix that `weight` points at, or of one of its experts."""
    if not isinstance(weight, Packed):
        return jnp.asarray(weight) if expert is None else jnp.asarray(weight)[expert]
    return weight.restore(_read(weight, partial(_panels, expert), partial(_matrix, weight)), expert)


def unpack_rows(weight: Matrix, ids: Int[Array, "*shape"]) -> Float[Array, "*shape K"]:
    if not isinstance(weight, Packed):
        return jnp.asarray(weight)[ids]

    def select(stack: Array, slot: Array) -> Array:
        panels = stack[slot, ids // PANEL].reshape(*ids.shape, -1, PANEL)
        return jnp.take_along_axis(panels, (ids % PANEL)[..., None, None], axis=-1)

    return weight.restore(_read(weight, select, lambda values: values[..., 0]))


def _panels(expert: Expert, stack: Array, slot: Array) -> Array:
    panels = stack[slot] if expert is None else stack[slot, expert]
    return panels.reshape(*panels.shape[:-1], -1, PANEL)


def _matrix(weight: Packed, values: _Decoded) -> Float[Array, "*experts N K"]:
    return jnp.swapaxes(values, -1, -2).reshape(*values.shape[:-3], -1, weight.shape[-1])[..., : weight.shape[-2], :]


def _read(weight: Packed, select: Callable[[Array, Array], Array], use: Callable[[_Decoded], Array]) -> Array:
    """Decodes the `[..., _, lanes]` pieces that `select` takes from each array of the layer's part.

    `use` runs inside the part's branch, because whatever a branch returns is written to memory.
    """
    part, slot = jnp.asarray(weight.places, jnp.int32)[0 if weight.layer is None else weight.layer]

    def read(panels: Panels) -> Array:
        chosen = jax.tree.map(lambda stack: select(jnp.asarray(stack), slot), panels)
        return use(decode(chosen)[..., : weight.shape[-1], :])

    return lax.switch(part, [partial(read, panels) for panels in weight.parts])


def decode(panels: Panels) -> _Decoded:
    layout, words = panels.layout, panels.codes
    *lead, _, lanes = words.shape
    if layout.name == "F32":
        return words
    if layout.name == "F16":
        return _from_half(words)
    if layout.name == "BF16":
        halves = (words[..., None, :] >> jnp.array([[0], [16]], jnp.uint32)) << 16
        return lax.bitcast_convert_type(halves, jnp.float32).reshape(*lead, -1, lanes)

    groups = layout.span // layout.group
    scales, subscales = stored_steps(panels)
    steps = scales[..., None, :, :]
    if subscales is not None:
        steps = steps * subscales.reshape(*lead, -1, groups, layout.terms, lanes)
    codes = stored_codes(panels)
    if layout.floating:
        levels = from_e4m3(codes)
    else:
        levels = jnp.asarray(layout.codebook, jnp.float32)[codes] if layout.codebook else codes.astype(jnp.float32)
    values = (levels.reshape(*lead, -1, groups, layout.group, lanes) - layout.zero) * steps[..., :1, :]
    return (values + steps[..., 1:, :] if layout.minimum else values).reshape(*lead, -1, lanes)


def stored_steps(panels: Panels) -> tuple[Float[Array, "... spans terms lanes"], Array | None]:
    """The scales, and the subscales `[..., groups, terms, lanes]` if the layout has them."""
    assert panels.scales is not None
    shape = (*panels.codes.shape[:-2], -1, panels.layout.terms, panels.codes.shape[-1])
    subscales = None if panels.subscales is None else panels.subscales.reshape(shape)
    return _scales(panels.layout, panels.scales).reshape(shape), subscales


def stored_codes(panels: Panels) -> UInt32[Array, "... K lanes"]:
    if panels.layout.floating:
        return panels.codes.astype(jnp.uint32)
    *lead, _, lanes = panels.codes.shape
    words = panels.codes.reshape(*lead, -1, panels.layout.bits, lanes)
    codes, below = jnp.uint32(0), 0
    for bits in panels.layout.planes:
        shifts = jnp.arange(0, 8, bits, dtype=jnp.uint32)[:, None] + jnp.arange(0, 32, 8, dtype=jnp.uint32)
        plane = (words[..., below : below + bits, None, None, :] >> shifts[..., None]) & ((1 << bits) - 1)
        codes |= plane.reshape(*lead, -1, lanes) << below
        below += bits
    return codes


def from_e4m3(codes: UInt32[Array, "..."]) -> Float[Array, "..."]:
    """A block with a NaN among its codes has NaN for its scale, so those codes need not be told apart."""
    size = codes & 0x7F
    normal = lax.bitcast_convert_type((size << 20) + (120 << 23), jnp.float32)
    return jnp.where(size < 8, size * 2.0**-9, normal) * jnp.where(codes < 0x80, 1, -1)


def _scales(layout: Layout, stored: Array) -> Array:
    if layout.scale == "exponent":
        return lax.bitcast_convert_type(stored.astype(jnp.uint32) << 23, jnp.float32) / 2
    if layout.scale == "zeroed":
        scales = lax.bitcast_convert_type(stored >> 8 << 8, jnp.float32)
        return jnp.stack([scales, -scales * (stored & 0xFF)], axis=-2)
    return stored if layout.scale == "single" else _from_half(stored)


def _from_half(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float16).astype(jnp.float32)
