"""What the kernels of both platforms are given, and the arithmetic that they share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, reduce
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from jitney.model.ops.xla_attention import MASKED
from jitney.model.weights.slabs import BLOCK_COLUMNS, SLAB, Coding, planes, small_float

WEIGHT_TILE = (128, BLOCK_COLUMNS)  # a matrix is padded to a multiple of this
QUERIES = 64  # in a tile of attention


@dataclass(frozen=True)
class Mode:
    exact: bool  # whether products are float32. If not, their operands are rounded to bfloat16
    interpret: bool


class Sight(NamedTuple):
    """Each query sees the positions from `first` through `last`, and so a tile those from `start` through `end`.

    Padding sees nothing, and a tile of nothing else has a `start` of 0 and an `end` of -1.
    """

    layer: Int[Array, "1"]
    table: Int[Array, "B W"]  # each row has the same number of consecutive tiles
    start: Int[Array, "tiles"]
    end: Int[Array, "tiles"]
    first: Int[Array, "tiles QUERIES"]
    last: Int[Array, "tiles QUERIES"]


class Partials(NamedTuple):
    """For each split of the positions: the top score, the sum of `exp(score - top)`, and the values weighed by that."""

    top: Float[Array, "splits tiles G queries 1"]
    total: Float[Array, "splits tiles G queries 1"]
    mixed: Float[Array, "splits tiles G queries Cv"]


class DeltaSteps(NamedTuple):
    """The delta rule's inputs for N heads. `fade` and `strength` are the same in every channel."""

    queries: Float[Array, "N T Ck"]
    keys: Float[Array, "N T Ck"]
    values: Float[Array, "N T Cv"]
    fade: Float[Array, "N T Cv"]
    strength: Float[Array, "N T Cv"]


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def padded(x: Shaped[Array, "..."], *multiples: int, value: int = 0) -> Array:
    """`x` with its last axes padded to these multiples."""
    ends = [(0, -size % multiple) for size, multiple in zip(x.shape[-len(multiples) :], multiples, strict=True)]
    return jnp.pad(x, [(0, 0)] * (x.ndim - len(ends)) + ends, constant_values=value)


def rounded(x: Float[Array, "..."]) -> Array:
    """`x`, behind a selection that no compiler removes.

    XLA fuses a product with a following sum into one multiply-add, which rounds once, at some shapes and not at others.
    A product that has passed through here is rounded by itself at every shape.
    """
    return jnp.where(x == x, x, jnp.nan)


def slab_reader(
    coding: Coding, vector: Callable[[int], Array], word: Callable[[int], Array], spread: Callable[[Array], Array]
) -> Callable[[int], Array]:
    """A function that gives the float32 values of each slab of one block, as `weights/slabs.py` lays it out.

    `vector` loads 16 words of codes for each of the tile's rows, and `word` one word of steps. `spread` repeats a
    value for each row along a slab.
    """
    vector, word = cache(vector), cache(word)

    def cell(load: Callable[[int], Array], bits: int, count: int, index: int) -> Array:
        """One of `count` cells, without a sign."""

        def plane(below: int, width: int) -> Array:
            at, shift = divmod(count * below + index * width, 32)
            own = load(at) >> shift & ((1 << width) - 1)
            return own << below if below else own

        return reduce(jnp.bitwise_or, (plane(*each) for each in planes(bits)))

    @cache
    def scale(term: int) -> Array:
        return _from_half(cell(word, 16, 2, term))

    @cache
    def step(term: int, group: int) -> Array:
        index = sum(coding.step_counts[:term]) + group
        if not coding.subscale_bits:
            return spread(lax.bitcast_convert_type(word(index), jnp.float32))
        subscale = cell(lambda at: word(1 + at), coding.subscale_bits, sum(coding.step_counts), index)
        signed = coding.subscale_bits == 8
        return spread(scale(term) * (small_float(subscale ^ 128, 128) if signed else small_float(subscale)))

    def values(slab: int) -> Array:
        factor, *minimum = (step(term, slab * SLAB // group) for term, group in enumerate(coding.groups))
        return reduce(jnp.add, minimum, coding.levels(cell(vector, coding.bits, SLAB, slab)) * factor)

    return values


def _from_half(bits: Int[Array, "..."]) -> Float[Array, "..."]:
    """A TPU's kernels have no float16, and flush float32's subnormals. An infinity becomes NaN."""
    size = bits & 0x7FFF
    normal = lax.bitcast_convert_type((size << 13) + (112 << 23), jnp.float32)
    value = jnp.where(size < 0x400, small_float(size) * 2.0**-24, jnp.where(size < 0x7C00, normal, jnp.nan))
    return jnp.where(bits == size, value, -value)


def softmax_step(
    scores: Array, visible: Array, top: Array, total: Array, cap: float, spread: Callable[[Array], Array]
) -> tuple[Array, Array, Array, Array]:
    """One block of an online softmax (Milakov and Gimelshein 2018): the shares, the old sums' fade, `top` and `total`.

    For a query that sees none of the block the fade is 1 and the shares are 0, so the block changes no bit.
    """
    scores = jnp.where(visible, cap * jnp.tanh(scores / cap) if cap else scores, MASKED)
    new_top = jnp.maximum(top, scores.max(1, keepdims=top.ndim == 2))
    shares, fade = jnp.where(visible, jnp.exp(scores - spread(new_top)), 0.0), jnp.exp(top - new_top)
    return shares, fade, new_top, total * fade + shares.sum(1, keepdims=top.ndim == 2)
