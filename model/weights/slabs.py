"""The layouts of a weight on a GPU or TPU, shared by the `xla` and `pallas` back ends.

Every layer of a weight has the same layout, so reading one needs no branch. Every array ends in an axis of the N
output rows and one along the K columns, so a mesh divides either by slicing.

Floats are a plain `[N, K]` matrix. Quantized weights are cut into blocks of 256 columns, the last padded with zeros,
and a block into 16 slabs of 16 consecutive columns. For each row and block there are two runs of 32-bit words:

- `codes` has `bits / 2` vectors of 16 words. Word `i` of a vector holds column `i` of several slabs, the first in the
  lowest bits, so one shift and one mask take a whole slab out of a vector. A 6-bit code is a plane of its low four bits
  followed by a plane of its high two.
- `steps` has the float32 scales `[terms, 256 / span]`. If `group` is less than `span`, the int8 subscales
  `[terms, 256 / group]` follow, four to a word. Zeros fill it to a multiple of 16 bytes, which a GPU's copies need.

A weight is `level * step[0] + step[1]`, where `step = scale * subscale` and `step[1]` is absent without a minimum. The
level is `code - zero`, `codebook[code]`, or the code read as an E4M3 float. The values are exactly those of the file.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32, Shaped

from jitney.model.weights import unpack
from jitney.model.weights.layouts import PANEL, Layout
from jitney.model.weights.packed import Packed, Panels

SLAB = 16  # columns in a slab, and slabs in a block
BLOCK_COLUMNS = SLAB * SLAB
_FLOATS = {"BF16": jnp.bfloat16, "F16": jnp.float16, "F32": jnp.float32}


@dataclass(frozen=True)
class Coding:
    """A quantized layout."""

    bits: int  # 2, 4, 6 or 8
    zero: int
    codebook: tuple[int, ...]  # empty, or the 16 levels of a 4-bit code, each within int8
    group: int  # columns that share a step
    span: int  # columns that share a scale
    terms: int  # 2 with a minimum, and otherwise 1
    floating: bool = False

    @property
    def planes(self) -> tuple[int, ...]:
        return (4, 2) if self.bits == 6 else (self.bits,)

    @property
    def scale_words(self) -> int:
        return self.terms * BLOCK_COLUMNS // self.span

    @property
    def subscale_words(self) -> int:
        return self.terms * BLOCK_COLUMNS // self.group // 4 if self.group < self.span else 0

    @property
    def step_words(self) -> int:
        return -(-(self.scale_words + self.subscale_words) // 4) * 4

    def levels(self, codes: Int32[Array, "..."]) -> Float[Array, "..."]:
        """Made of shifts and selections alone, so that it runs inside any kernel and fuses with what reads it."""
        if self.floating:
            return unpack.from_e4m3(codes)
        zero = self.zero
        if self.codebook:
            quads = (np.array(self.codebook) + 128).astype(np.uint8).view("<i4").tolist()
            low, high = (jnp.where(codes & 4 == 0, quads[at], quads[at + 1]) for at in (0, 2))
            codes, zero = jnp.where(codes < 8, low, high) >> ((codes & 3) << 3) & 0xFF, 128
        # A code becomes the mantissa of 2^23. A GPU converts integers at an eighth of the rate at which it adds.
        return lax.bitcast_convert_type(codes | 0x4B000000, jnp.float32) - (2.0**23 + zero)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Slabs:
    """The one part of a `Packed` that is laid out for a device. Floats have no `steps` and no `coding`."""

    codes: Shaped[Array, "*leading N _"]
    steps: Int32[Array, "*leading N _"] | None
    coding: Coding | None = field(metadata={"static": True})


def values(slabs: Slabs) -> Float[Array, "*leading N K"]:
    """The float32 values, with any padding. The leading axes may have been indexed, and rows gathered."""
    coding, leading = slabs.coding, slabs.codes.shape[:-1]
    if coding is None or slabs.steps is None:
        return slabs.codes.astype(jnp.float32)

    def cells(words: Array, bits: int) -> Array:
        """The `bits`-wide cells of each word, along a new axis before the last. They keep their sign."""
        return words[..., None, :] << (32 - bits - np.arange(0, 32, bits, dtype=np.int32))[:, None] >> (32 - bits)

    def for_each_slab(steps: Array) -> Array:
        steps = steps.reshape(*steps.shape[:-1], coding.terms, -1, 1)
        return jnp.broadcast_to(steps, (*steps.shape[:-1], SLAB // steps.shape[-2])).reshape(*steps.shape[:-2], SLAB, 1)

    vectors, codes, below = slabs.codes.reshape(*leading, -1, coding.bits // 2, SLAB), jnp.int32(0), 0
    for bits in coding.planes:
        plane = cells(vectors[..., below // 2 : (below + bits) // 2, :], bits) & ((1 << bits) - 1)
        codes |= plane.reshape(*leading, -1, SLAB, SLAB) << below
        below += bits
    words = slabs.steps.reshape(*leading, -1, coding.step_words)
    steps = for_each_slab(lax.bitcast_convert_type(words[..., : coding.scale_words], jnp.float32))
    if coding.subscale_words:
        subscales = cells(words[..., coding.scale_words : coding.scale_words + coding.subscale_words, None], 8)
        steps *= for_each_slab(subscales.reshape(*words.shape[:-1], -1))
    scaled = coding.levels(codes) * steps[..., 0, :, :]
    return (scaled + steps[..., 1, :, :] if coding.terms == 2 else scaled).reshape(*leading, -1)


def common_layout(layouts: Sequence[Layout]) -> Coding | DTypeLike:
    """The smallest coding, or else float type, that holds every value of all the `layouts`."""
    if not all(layout.planes for layout in layouts) or len({layout.floating for layout in layouts}) > 1:
        return _FLOATS[layouts[0].name] if len(set(layouts)) == 1 else jnp.float32
    group, terms = min(layout.group for layout in layouts), max(layout.terms for layout in layouts)
    two_levels = all(layout.group < layout.span for layout in layouts)
    span = min(layout.span for layout in layouts) if two_levels else group
    levels = {_levels(layout) for layout in layouts}
    if len(levels) == 1 and layouts[0].codebook:
        return Coding(4, 0, levels.pop(), group, span, terms, layouts[0].floating)
    lowest, highest = min(map(min, levels)), max(map(max, levels))
    bits = 2 * math.ceil((highest - lowest).bit_length() / 2)
    return Coding(bits, -lowest, (), group, span, terms, layouts[0].floating)


def lay_out(weight: Packed, tile: tuple[int, int] = (1, 1), target: Coding | DTypeLike | None = None) -> Packed:
    """The same weight with one part of `Slabs`, whose N and K are padded with zeros to multiples of `tile`.

    `target` is by default the `common_layout` of the weight's own layers. Give that of the whole weight to lay out
    some of its layers, rows or experts at a time.
    """
    if isinstance(weight.parts[0], Slabs):
        return weight
    target = target or common_layout([part.layout for part in weight.parts])
    places = tuple((0, layer) for layer in range(len(weight.places)))
    return replace(weight, parts=(_stack(replace(weight, layer=None), tile, target),), places=places)


def _levels(layout: Layout) -> tuple[int, ...]:
    """The level of each code."""
    return tuple(code - layout.zero for code in layout.codebook or range(2**layout.bits))


@partial(jax.jit, static_argnums=(1, 2))
def _stack(weight: Packed, tile: tuple[int, int], target: Coding | DTypeLike) -> Slabs:
    """Converts a layer at a time, straight into its place, so that no more than a layer is ever unpacked."""

    def converted(part: Panels, slot: Array | int) -> Slabs:
        return _convert(jax.tree.map(lambda array: array[slot], part), weight.shape[-2:], tile, target)

    def add_part(stack: Slabs, index: int) -> Slabs:
        places = jnp.array([(layer, slot) for layer, (part, slot) in enumerate(weight.places) if part == index])

        def add_layer(stack: Slabs, place: Array) -> tuple[Slabs, None]:
            layer = converted(weight.parts[index], place[1])
            return jax.tree.map(lambda array, new: array.at[place[0]].set(new), stack, layer), None

        return lax.scan(add_layer, stack, places)[0]

    one = jax.eval_shape(partial(converted, slot=0), weight.parts[0])
    empty = jax.tree.map(lambda array: jnp.zeros((len(weight.places), *array.shape), array.dtype), one)
    return reduce(add_part, sorted({part for part, _ in weight.places}), empty)


def _convert(panels: Panels, shape: tuple[int, ...], tile: tuple[int, int], target: Coding | DTypeLike) -> Slabs:
    """One layer."""
    layout, (rows, columns) = panels.layout, shape
    panels = jax.tree.map(lambda array: array.reshape(*array.shape[:-1], -1, PANEL), panels)
    multiple = math.lcm(tile[1], BLOCK_COLUMNS) if isinstance(target, Coding) else tile[1]

    def by_row(array: Shaped[Array, "*experts panels _ PANEL"], have: int = 1, want: int = 1) -> Array:
        """`array` has an entry for every `have` columns. The result is padded, and has one for every `want`."""
        array = jnp.swapaxes(array, -1, -2).reshape(*array.shape[:-3], -1, array.shape[-2])
        array = jnp.repeat(array, have // want, axis=-1)[..., :rows, : -(-columns // want)]
        padding = (0, -rows % tile[0]), (0, (columns + -columns % multiple) // want - array.shape[-1])
        return jnp.pad(array, [(0, 0)] * (array.ndim - 2) + list(padding))

    if not isinstance(target, Coding):
        return Slabs(by_row(unpack.decode(panels)).astype(target), None, None)

    def by_block(steps: Shaped[Array, "*experts panels _ terms PANEL"], have: int, want: int) -> Array:
        terms = [by_row(steps[..., term, :], have, want) for term in range(layout.terms)]
        terms += [jnp.zeros_like(terms[0])] * (target.terms - layout.terms)
        return jnp.concatenate([term.reshape(*term.shape[:-1], -1, BLOCK_COLUMNS // want) for term in terms], axis=-1)

    scales, subscales = unpack.stored_steps(panels)
    if target.subscale_words:
        assert subscales is not None
        small = by_block(subscales.astype(jnp.int32), layout.group, target.group)
        fields = [
            by_block(scales, layout.span, target.span),
            _words(small.reshape(*small.shape[:-1], -1, 1), 8)[..., 0],
        ]
    else:
        steps = scales if subscales is None else jnp.repeat(scales, layout.span // layout.group, axis=-3) * subscales
        fields = [by_block(steps, layout.group, target.group)]
    filling = jnp.zeros((*fields[0].shape[:-1], target.step_words - target.scale_words - target.subscale_words))
    steps = jnp.concatenate([lax.bitcast_convert_type(words, jnp.int32) for words in (*fields, filling)], axis=-1)

    codes = unpack.stored_codes(panels).astype(jnp.int32)
    if not target.codebook:
        codes = (jnp.array(_levels(layout))[codes] if layout.codebook else codes - layout.zero) + target.zero
    codes = by_row(codes).reshape(*steps.shape[:-1], SLAB, SLAB)
    planes = [_words(codes >> 4 * index, bits) for index, bits in enumerate(target.planes)]
    leading = steps.shape[:-2]
    return Slabs(jnp.concatenate(planes, axis=-2).reshape(*leading, -1), steps.reshape(*leading, -1), target)


def _words(cells: Int32[Array, "... cells lanes"], bits: int) -> Int32[Array, "... words lanes"]:
    """Packs the low `bits` of consecutive cells, the first lowest."""
    cells = cells.reshape(*cells.shape[:-2], -1, 32 // bits, cells.shape[-1]) & ((1 << bits) - 1)
    return (cells << jnp.arange(0, 32, bits, dtype=jnp.int32)[:, None]).sum(-2)
