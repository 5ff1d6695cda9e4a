"""What the GPU kernels share: launching, loading registers, pipelining, and float32 products on 16-bit tensor cores."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jitney.model.ops.pallas.tiles import Mode

Ref = Any
ROWS = 64  # of the left operand of a tensor core's product, and of its result
MATRIX = plgpu.Layout.WGMMA  # how registers hold such a tile
BY_ROW, BY_COLUMN = MATRIX.reduce(1), MATRIX.reduce(0)
_WHOLE = ((),) if "idx" in inspect.signature(plgpu.load).parameters else ()  # JAX 0.10 wants an index


def launch(
    body: Callable[..., None], mode: Mode, results: Any, grid: dict[str, int], scratch: Sequence[Any] = ()
) -> Callable[..., Any]:
    """Each point of the grid is one block of 128 threads. Only its last axis may be longer than 65,535."""
    interpret = None
    if mode.interpret:
        from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

        interpret = InterpretGPUParams()
    return plgpu.kernel(
        body,
        out_type=results,
        scratch_types=scratch,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=interpret,
    )


def shared(shape: tuple[int, ...], dtype: DTypeLike, columns: int) -> Any:
    """Shared memory that can be sliced at multiples of `columns`, swizzled so that its banks do not conflict."""
    size = jnp.dtype(dtype).itemsize
    width = math.gcd(columns, 128 // size)
    return plgpu.SMEM(
        shape, dtype, transforms=(plgpu.TilingTransform((8, width)), plgpu.SwizzleTransform(width * size))
    )


def load(ref: Ref, layout: Any = MATRIX, swizzled: bool = False) -> Array:
    return plgpu.load(ref, *_WHOLE, layout=layout, optimized=swizzled)


def filled(shape: tuple[int, ...], value: float) -> Array:
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), MATRIX if len(shape) == 2 else BY_ROW)


def spread(x: Array, shape: tuple[int, ...], axis: int = 0) -> Array:
    """A tile that has `x` along `axis`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, (axis,)), MATRIX)


@dataclass(frozen=True)
class Pipeline:
    """A ring of buffers, filled `stages` steps ahead of their use. `fetch(step, stage, barrier)` starts the copies."""

    fetch: Callable[[Any, Any, Ref], None]
    barriers: Ref
    stages: int
    steps: Array

    def start(self) -> None:
        pl.loop(0, self.stages)(self._request)

    def wait(self, step: Array) -> Array:
        """The stage that now holds `step`."""
        stage = lax.rem(step, self.stages)
        plgpu.barrier_wait(self.barriers.at[stage])
        return stage

    def release(self, step: Array) -> None:
        """Refills the step's stage. Every product that reads it must have finished."""
        plgpu.commit_smem()
        self._request(step + self.stages)

    def _request(self, step: Array) -> None:
        stage = lax.rem(step, self.stages)
        pl.when(step < self.steps)(lambda: self.fetch(step, stage, self.barriers.at[stage]))


def terms(x: Float[Array, "..."], mode: Mode) -> list[Array]:
    """bfloat16 arrays, largest first, whose sum is `x`: exactly in the exact mode, which takes three for a float32."""
    found = []
    for _ in range(2 if mode.exact and x.dtype != jnp.bfloat16 else 0):
        # Rounded as integers, because XLA drops a conversion to bfloat16 and back.
        x = x.astype(jnp.float32)
        found.append(lax.bitcast_convert_type((lax.bitcast_convert_type(x, jnp.int32) + 0x8000) & -0x10000, x.dtype))
        x -= found[-1]
    return [
        term.astype(jnp.float32).astype(jnp.bfloat16) if term.dtype != jnp.bfloat16 else term for term in (*found, x)
    ]


def add_product(accumulator: Ref, left: Sequence[Any], right: Sequence[Ref]) -> None:
    """Multiplies two sums of `terms`. The three products that lie below a float32's last bit are left out."""
    for i, a in enumerate(left):
        for b in right[: 3 - i]:
            plgpu.wgmma(accumulator, a, b)


def accumulated(shape: tuple[int, ...], add: Callable[[Ref], None]) -> Array:
    """The sum of the products that `add` starts, when they have finished."""

    def run(accumulator: Ref) -> Array:
        add(accumulator)
        return accumulator[...]

    return pl.run_scoped(run, plgpu.ACC(shape, jnp.float32))  # type: ignore[arg-type]
