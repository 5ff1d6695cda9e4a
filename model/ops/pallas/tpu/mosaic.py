"""What the TPU kernels share."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from jitney.model.ops.pallas.tiles import Mode

Ref = Any
LANES = 128
_VECTOR_MEMORY = 60 * 2**20  # bytes, for tiles as wide as the widest matrix. A v5p has 64 MiB


def launch(body: Callable[..., None], mode: Mode, results: Any, grid: tuple[Any, ...], **specs: Any) -> Any:
    """The first axis of the grid is parallel, and the others run in order."""
    semantics = (pltpu.PARALLEL, *[pltpu.ARBITRARY] * (len(grid) - 1))
    return pl.pallas_call(
        body,
        results,
        grid_spec=pltpu.PrefetchScalarGridSpec(grid=(opaque(grid[0]), *grid[1:]), **specs),
        compiler_params=pltpu.CompilerParams(dimension_semantics=semantics, vmem_limit_bytes=_VECTOR_MEMORY),
        interpret=mode.interpret,
    )


def opaque(count: int) -> Array:
    """The interpreter turns a grid into a loop. If XLA saw that it runs once, it would fuse it with its neighbours."""
    return lax.optimization_barrier(jnp.int32(count))


def product(a: Float[Array, "M K"], b: Array, mode: Mode, transposed: bool = False) -> Float[Array, "M N"]:
    dtype, precision = (jnp.float32, lax.Precision.HIGHEST) if mode.exact else (jnp.bfloat16, lax.Precision.DEFAULT)
    axes = (((1,), (int(transposed),)), ((), ()))
    return lax.dot_general(a.astype(dtype), b.astype(dtype), axes, precision, preferred_element_type=jnp.float32)
