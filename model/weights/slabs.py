"""The layouts of a weight on a GPU or TPU, shared by the `xla` and `pallas` back ends.

Every layer of a weight has the same layout, so reading one needs no branch. Every array ends in an axis of the N
output rows and one along the K columns, so a mesh divides either by slicing.

Floats are a plain `[N, K]` matrix. Quantized weights are cut into blocks of 256 columns, the last padded with zeros,
and a block into 16 slabs of 16 consecutive columns. For each row and block there are two runs of 32-bit words:

- `codes` has `bits / 2` vectors of 16 words. Word `i` of a vector holds column `i` of several slabs, the first in the
  lowest bits, so one shift and one mask take a whole slab out of a vector. A 6-bit code is a plane of its low four bits
  followed by a plane of its high two.
- `steps` has a float32 step for each group of columns, one term after the other. A K-quant's steps are instead a scale
  times a subscale: one word has each term's float16 scale, and the subscales follow. They are int8, or unsigned and in
  two planes like 6-bit codes. Zeros fill the run to a multiple of 16 bytes, which a GPU's copies need.

A weight is `level * step[0] + step[1]`, where `step[1]` is absent without a minimum. The level is `code - zero`,
`codebook[code]`, or the code read as an E4M3 float. The values are exactly those of the file.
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
AT_ONCE = 2**24  # values that `lay_out` converts together. Each takes about 8 bytes meanwhile
_FLOATS = {"BF16": jnp.bfloat16, "F16": jnp.float16, "F32": jnp.float32}


@dataclass(frozen=True)
class Coding:
    """A quantized layout."""

    bits: int  # 2, 4, 6 or 8
    zero: int
    codebook: tuple[int, ...]  # empty, or the 16 levels of a 4-bit code, each within int8
    groups: tuple[int, ...]  # the columns that share a step, for each term: two with a minimum, and otherwise one
    subscale_bits: int  # 6 or 8, or 0 if the steps are stored whole
    floating: bool = False

    @property
    def step_counts(self) -> tuple[int, ...]:
        """In a block, for each term."""
        return tuple(BLOCK_COLUMNS // group for group in self.groups)

    @property
    def step_words(self) -> int:
        steps = sum(self.step_counts)
        return -(-(1 + steps * self.subscale_bits // 32 if self.subscale_bits else steps) // 4) * 4

    def levels(self, codes: Int32[Array, "..."]) -> Float[Array, "..."]:
        """Made of shifts and selections alone, so that it runs inside any kernel and fuses with what reads it."""
        if self.floating:
            return unpack.from_e4m3(codes)
        zero = self.zero
        if self.codebook:
            quads = (np.array(self.codebook) + 128).astype(np.uint8).view("<i4").tolist()
            low, high = (jnp.where(codes & 4 == 0, quads[at], quads[at + 1]) for at in (0, 2))
            codes, zero = jnp.where(codes < 8, low, high) >> ((codes & 3) << 3) & 0xFF, 128
        return small_float(codes, zero)


def small_float(counts: Int32[Array, "..."], zero: int = 0) -> Float[Array, "..."]:
    """`counts - zero`, as the mantissa of 2^23. A GPU converts integers at an eighth of the rate at which it adds."""
    return lax.bitcast_convert_type(counts | 0x4B000000, jnp.float32) - (2.0**23 + zero)


def planes(bits: int) -> tuple[tuple[int, int], ...]:
    """For cells of so many bits: each plane's lowest bit, and its width."""
    return ((0, 4), (4, 2)) if bits == 6 else ((0, bits),)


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

    vectors = slabs.codes.reshape(*leading, -1, coding.bits // 2, SLAB)
    levels = coding.levels(_cells(vectors, coding.bits, SLAB))
    scale, *minimum = (
        jnp.repeat(steps, SLAB // steps.shape[-2], axis=-2)
        for steps in _steps(coding, slabs.steps.reshape(*leading, -1, coding.step_words, 1))
    )
    return reduce(jnp.add, minimum, levels * scale).reshape(*leading, -1)


def _steps(coding: Coding, words: Int32[Array, "... words 1"]) -> list[Float[Array, "... groups 1"]]:
    """Those of each term."""
    count, ends = sum(coding.step_counts), np.cumsum(coding.step_counts[:-1], dtype=int)
    if not coding.subscale_bits:
        return jnp.split(lax.bitcast_convert_type(words[..., :count, :], jnp.float32), ends, axis=-2)
    scales = lax.bitcast_convert_type(_cells(words, 16, 2).astype(jnp.uint16), jnp.float16).astype(jnp.float32)
    subscales = jnp.split(_cells(words[..., 1:, :], coding.subscale_bits, count) << 24 >> 24, ends, axis=-2)
    return [scales[..., term, None, :] * own for term, own in enumerate(subscales)]


def common_layout(layouts: Sequence[Layout]) -> Coding | DTypeLike:
    """The smallest coding, or else float type, that holds every value of all the `layouts`."""
    if not all(layout.planes for layout in layouts) or len({layout.floating for layout in layouts}) > 1:
        return _FLOATS[layouts[0].name] if len(set(layouts)) == 1 else jnp.float32
    signed = [layout for layout in layouts if not layout.minimum]
    terms = [layouts, [layout for layout in layouts if layout.minimum]]
    groups = tuple(min(layout.group for layout in having) for having in terms if having)
    # Every K-quant with a minimum has subscales of at most six bits, and without a sign.
    subscale_bits = (8 if signed else 6) if all(layout.span == BLOCK_COLUMNS for layout in layouts) else 0
    levels = {_levels(layout) for layout in layouts}
    if len(levels) == 1 and layouts[0].codebook:
        return Coding(4, 0, levels.pop(), groups, subscale_bits, layouts[0].floating)
    lowest, highest = min(map(min, levels)), max(map(max, levels))
    bits = 2 * math.ceil((highest - lowest).bit_length() / 2)
    return Coding(bits, -lowest, (), groups, subscale_bits, layouts[0].floating)


def bits_for_each(target: Coding | DTypeLike) -> float:
    """That a weight takes in the layout."""
    if isinstance(target, Coding):
        return target.bits + 32 * target.step_words / BLOCK_COLUMNS
    return 8 * jnp.dtype(target).itemsize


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
    """Converts a layer at a time, straight into its place, and a large one a few panels at a time."""
    *experts, rows, columns = weight.shape
    convert = partial(_convert, columns=columns, multiple=tile[1], target=target)

    def by_row(array: Shaped[Array, "panels PANEL _"]) -> Shaped[Array, "*experts N _"]:
        array = array.reshape(*experts, -1, array.shape[-1])[..., :rows, :]
        return jnp.pad(array, [(0, 0)] * len(experts) + [(0, -rows % tile[0]), (0, 0)])

    def converted(part: Panels, slot: Array | int) -> Slabs:
        panels = jax.tree.map(lambda array: array[slot].reshape(-1, array.shape[-1]), part)
        count = max(1, AT_ONCE // (PANEL * columns))
        found = convert(panels) if len(panels.codes) <= count else lax.map(convert, panels, batch_size=count)
        return jax.tree.map(by_row, found)

    def add_part(stack: Slabs, index: int) -> Slabs:
        places = jnp.array([(layer, slot) for layer, (part, slot) in enumerate(weight.places) if part == index])

        def add_layer(stack: Slabs, place: Array) -> tuple[Slabs, None]:
            layer = converted(weight.parts[index], place[1])
            return jax.tree.map(lambda array, new: array.at[place[0]].set(new), stack, layer), None

        return lax.scan(add_layer, stack, places)[0]

    one = jax.eval_shape(partial(converted, slot=0), weight.parts[0])
    empty = jax.tree.map(lambda array: jnp.zeros((len(weight.places), *array.shape), array.dtype), one)
    return reduce(add_part, sorted({part for part, _ in weight.places}), empty)


def _convert(panels: Panels, columns: int, multiple: int, target: Coding | DTypeLike) -> Slabs:
    """Each panel becomes PANEL rows, whose columns are padded to the `multiple`."""
    layout = panels.layout
    panels = jax.tree.map(lambda array: array.reshape(*array.shape[:-1], -1, PANEL), panels)
    multiple = math.lcm(multiple, BLOCK_COLUMNS) if isinstance(target, Coding) else multiple

    def by_row(array: Shaped[Array, "*panels _ PANEL"], have: int = 1, want: int = 1) -> Array:
        """`array` has an entry for every `have` columns. The result is padded, and has one for every `want`."""
        array = jnp.repeat(jnp.swapaxes(array, -1, -2), have // want, axis=-1)[..., : -(-columns // want)]
        missing = (columns + -columns % multiple) // want - array.shape[-1]
        return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, missing)])

    if not isinstance(target, Coding):
        return Slabs(by_row(unpack.decode(panels)).astype(target), None, None)

    def by_block(
        steps: Shaped[Array, "*panels _ terms PANEL"], have: int, wanted: Sequence[int]
    ) -> Shaped[Array, "*panels PANEL blocks cells 1"]:
        """The terms in turn, each with an entry for every `wanted[term]` columns. One that is absent is zero."""
        terms = [steps[..., 0, :], steps[..., 1, :] if layout.minimum else jnp.zeros_like(steps[..., 0, :])]
        rows = [(by_row(term, have, want), BLOCK_COLUMNS // want) for term, want in zip(terms, wanted, strict=False)]
        return jnp.concatenate([row.reshape(*row.shape[:-1], -1, count, 1) for row, count in rows], axis=-2)

    scales, subscales = unpack.stored_steps(panels)
    if target.subscale_bits:
        assert subscales is not None and panels.scales is not None
        halves = by_block(panels.scales.reshape(scales.shape).astype(jnp.int32), layout.span, [layout.span] * 2)
        small = by_block(subscales.astype(jnp.int32), layout.group, target.groups)
        steps = jnp.concatenate([_words(halves, 16), _words(small, target.subscale_bits)], axis=-2)
    else:
        steps = scales if subscales is None else jnp.repeat(scales, layout.span // layout.group, axis=-3) * subscales
        steps = lax.bitcast_convert_type(by_block(steps, layout.group, target.groups), jnp.int32)
    steps = jnp.pad(steps[..., 0], [(0, 0)] * (steps.ndim - 2) + [(0, target.step_words - steps.shape[-2])])

    codes = unpack.stored_codes(panels).astype(jnp.int32)
    if not target.codebook:
        codes = (jnp.array(_levels(layout))[codes] if layout.codebook else codes - layout.zero) + target.zero
    codes = _words(by_row(codes).reshape(*steps.shape[:-1], SLAB, SLAB), target.bits)
    leading = steps.shape[:-2]
    return Slabs(codes.reshape(*leading, -1), steps.reshape(*leading, -1), target)


def _words(cells: Int32[Array, "... cells lanes"], bits: int) -> Int32[Array, "... words lanes"]:
    """Packs the low `bits` of consecutive cells, the first lowest, a plane at a time."""

    def plane(below: int, width: int) -> Array:
        own = cells.reshape(*cells.shape[:-2], -1, 32 // width, cells.shape[-1]) >> below & ((1 << width) - 1)
        return (own << jnp.arange(0, 32, width, dtype=jnp.int32)[:, None]).sum(-2)

    return jnp.concatenate([plane(*each) for each in planes(bits)], axis=-2)


def _cells(words: Int32[Array, "... words lanes"], bits: int, count: int) -> Int32[Array, "... count lanes"]:
    """Undoes `_words`, which was given `count` cells. They come back without a sign."""

    def plane(below: int, width: int) -> Array:
        own = words[..., count * below // 32 : count * (below + width) // 32, None, :]
        cells = own >> np.arange(0, 32, width, dtype=np.int32)[:, None] & ((1 << width) - 1)
        return cells.reshape(*words.shape[:-2], count, -1) << below

    return reduce(jnp.bitwise_or, (plane(*each) for each in planes(bits)))
