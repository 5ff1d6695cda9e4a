"""Products with weights in `jax.numpy`, in the forms that an accelerator's compiler runs without copying them."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jitney.model.errors import JitneyError
from jitney.model.weights import slabs
from jitney.model.weights.packed import Matrix, Packed
from jitney.model.weights.unpack import Expert, unpack, unpack_rows
from jitney.model.weights.unread import Unread

# Up to this many rows, summing products as the weights are decoded is quicker than writing the matrix out for a dot.
FUSED_ROWS = 8
FUSED_PAIRS = 2**30  # of products, in one kernel. With more, as of a large vocabulary, XLA writes the matrix out

Product = Callable[[str, Array, Array], Array]  # an einsum


def multiply(
    product: Product, accelerator: bool, x: Float[Array, "... K"], weight: Matrix, expert: Expert = None
) -> Float[Array, "... N"]:
    """`x` times the transpose of the matrix that `weight` points at, or of one of its experts."""
    part = _slabs(weight)
    if part is None:
        return product("...k,nk->...n", x, unpack(weight, expert))
    if accelerator and part.coding and expert is None and len(part.codes) == 1:
        # Where a program spells out its layers, XLA would otherwise decode them all in one kernel before the first.
        part, _ = lax.optimization_barrier((part, lax.stop_gradient(x)))
    index = [_layer(weight)] if expert is None else [_layer(weight), expert]
    rows, columns = weight.shape[-2:]
    stored = jax.tree.map(lambda stack: _taken(stack, index), part)

    def matrix(start: int, end: int) -> Float[Array, "_ K"]:
        return slabs.values(jax.tree.map(lambda array: array[start:end], stored))[:, :columns]

    def summed(start: int, end: int) -> Float[Array, "M _"]:
        piece = matrix(start, end)
        return jnp.stack(_sums_in_pairs([row * piece for row in x.reshape(-1, columns)], axis=1))

    # The vendor's library reads plain floats where they lie, and only a single row is better off without it.
    tokens, most = math.prod(x.shape[:-1]), 1 if part.coding is None and expert is None else FUSED_ROWS
    if accelerator and tokens <= most:
        starts = range(0, rows, FUSED_PAIRS // (columns * -(-tokens // 2)))
        return jnp.hstack([summed(*piece) for piece in pairwise([*starts, rows])]).reshape(*x.shape[:-1], rows)
    return product("...k,nk->...n", x, matrix(0, rows))


def look_up(table: Matrix, ids: Int[Array, "*shape"]) -> Float[Array, "*shape K"]:
    part = _slabs(table)
    if part is None:
        return unpack_rows(table, ids)
    return slabs.values(jax.tree.map(lambda stack: jnp.asarray(stack)[_layer(table), ids], part))[
        ..., : table.shape[-1]
    ]


def sums_of_products(factors: Sequence[Array], shared: Array, axis: int) -> Sequence[Array]:
    """Each `(factor * shared).sum(axis)`, in one reduction.

    That is one kernel, which reads `shared` once and takes in whatever gathers or decodes it. A dot needs it in memory.
    """
    return _sums([factor * shared for factor in factors], axis)


def _sums_in_pairs(products: Sequence[Array], axis: int) -> Sequence[Array]:
    """XLA supposes that each operand of a reduction decodes the weights anew, and for five would rather write them out.

    So two products make one complex operand.
    """
    sums = _sums([*map(lax.complex, products[::2], products[1::2]), *products[len(products) // 2 * 2 :]], axis)
    return [part for each in sums for part in (each.real, each.imag)][: len(products)]


def _sums(operands: Sequence[Array], axis: int) -> Sequence[Array]:
    zeros = tuple(np.zeros((), operand.dtype) for operand in operands)
    return lax.reduce(tuple(operands), zeros, lambda left, right: tuple(map(jnp.add, left, right)), (axis,))


def _slabs(weight: Matrix) -> slabs.Slabs | None:
    if isinstance(weight, Unread):
        raise JitneyError("these weights are still in their file, where only a session reads them: load without lazy")
    part = weight.parts[0] if isinstance(weight, Packed) else None
    return part if isinstance(part, slabs.Slabs) else None


def _layer(weight: Matrix) -> Int[Array, ""] | int:
    return weight.layer if isinstance(weight, Packed) and weight.layer is not None else 0


def _taken(stack: Array, index: Sequence[Int[Array, ""] | int]) -> Array:
    """`stack[*index]` without the test for a negative index, behind which XLA cannot see a loop's counter."""
    starts = [jnp.asarray(at, jnp.int32) for at in (*index, 0, 0)]
    sizes = (*[1] * len(index), *stack.shape[-2:])
    return lax.dynamic_slice(stack, starts, sizes, allow_negative_indices=False).reshape(stack.shape[-2:])
