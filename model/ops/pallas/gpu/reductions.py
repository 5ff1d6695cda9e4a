"""The sums that XLA would take in an order that depends on the batch."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from jitney.model.ops.pallas.gpu import mosaic
from jitney.model.ops.pallas.gpu.mosaic import BY_COLUMN, BY_ROW, ROWS, Ref
from jitney.model.ops.pallas.tiles import DeltaSteps, Mode, padded, rounded


@partial(jax.jit, static_argnums=(1, 2))
def row_sums(x: Float[Array, "M C"], squared: bool, mode: Mode) -> Float[Array, "M"]:
    """One block holds a row in its registers. C is a multiple of its 128 threads."""

    def row_sum(x: Ref, sums: Ref) -> None:
        row = lax.axis_index("row")
        values = x[row]
        sums[row] = jnp.sum(values * values if squared else values)

    return mosaic.launch(row_sum, mode, jax.ShapeDtypeStruct(x.shape[:1], jnp.float32), {"row": len(x)})(x)


@partial(jax.jit, static_argnums=(2, 3))
def delta_rule(
    memory: Float[Array, "N Ck Cv"], steps: DeltaSteps, keep_each: bool, mode: Mode
) -> tuple[Float[Array, "N T Cv"], Float[Array, "N kept Ck Cv"]]:
    """A block keeps 64 value channels of a memory in its registers, transposed, so that each sum is within a warp."""
    (heads, key_size, value_size), tokens = memory.shape, steps.keys.shape[1]
    memory = padded(memory.swapaxes(1, 2), ROWS, 8)
    steps = DeltaSteps(*(padded(x, multiple) for x, multiple in zip(steps, (8, 8, ROWS, ROWS, ROWS), strict=True)))
    spread = partial(mosaic.spread, shape=(ROWS, memory.shape[2]))

    def delta_rule(memory: Ref, steps: DeltaSteps, read: Ref, memories: Ref) -> None:
        head, channels = lax.axis_index("head"), pl.ds(lax.axis_index("channels") * ROWS, ROWS)

        def step(token: Array, memory: Array) -> Array:
            query, key = (spread(mosaic.load(x.at[head, token], BY_COLUMN), axis=1) for x in steps[:2])
            value, fade, strength = (mosaic.load(x.at[head, token, channels], BY_ROW) for x in steps[2:])
            # Where two products are added, the compiler would choose anew for each shape which one to fuse.
            memory = rounded(memory * spread(fade))
            memory += key * spread((value - rounded(key * memory).sum(1)) * strength)
            read[head, token, channels] = rounded(query * memory).sum(1)
            if keep_each:
                memories[head, token, channels] = memory
            return memory

        last = lax.fori_loop(0, tokens, step, mosaic.load(memory.at[head, channels]))
        if not keep_each:
            memories[head, 0, channels] = last

    results = [
        jax.ShapeDtypeStruct(shape, jnp.float32)
        for shape in (steps.values.shape, (heads, tokens if keep_each else 1, *memory.shape[1:]))
    ]
    grid = {"channels": memory.shape[1] // ROWS, "head": heads}
    read, memories = mosaic.launch(delta_rule, mode, results, grid)(memory, steps)
    return read[..., :value_size], memories[..., :value_size, :key_size].swapaxes(2, 3)
