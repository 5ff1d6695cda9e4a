"""The sums that XLA would take in an order that depends on the batch."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from jitney.model.ops.pallas.tiles import DeltaSteps, Mode, padded
from jitney.model.ops.pallas.tpu import mosaic
from jitney.model.ops.pallas.tpu.mosaic import LANES, Ref

_ROWS = 32  # in a tile of sums
_RUN = 256  # tokens of the delta rule that vector memory holds at once


@partial(jax.jit, static_argnums=(1, 2))
def row_sums(x: Float[Array, "M C"], squared: bool, mode: Mode) -> Float[Array, "M"]:
    def row_sum(x: Ref, sums: Ref) -> None:
        sums[...] = (x[...] * x[...] if squared else x[...]).sum(1, keepdims=True)

    tiled = padded(x, _ROWS, 1)
    given, returned = (pl.BlockSpec((_ROWS, columns), lambda tile: (tile, 0)) for columns in (x.shape[1], 1))
    result, grid = jax.ShapeDtypeStruct((len(tiled), 1), jnp.float32), (len(tiled) // _ROWS,)
    call = mosaic.launch(row_sum, mode, result, grid, num_scalar_prefetch=0, in_specs=[given], out_specs=returned)
    return call(tiled)[: len(x), 0]


@partial(jax.jit, static_argnums=(2, 3))
def delta_rule(
    memory: Float[Array, "N Ck Cv"], steps: DeltaSteps, keep_each: bool, mode: Mode
) -> tuple[Float[Array, "N T Cv"], Float[Array, "N kept Ck Cv"]]:
    """A step of the grid takes one head through a run of its tokens."""
    (heads, key_size, value_size), tokens = memory.shape, steps.keys.shape[1]
    memory, steps = padded(memory, LANES, LANES), DeltaSteps(*(padded(x, LANES) for x in steps))
    run = tokens if keep_each else min(tokens, _RUN)

    def delta_rule(count: Ref, initial: Ref, steps: DeltaSteps, read: Ref, memories: Ref) -> None:
        def step(token: Array, memory: Array) -> Array:
            query, key, value, fade, strength = (x[pl.ds(token, 1), :] for x in steps)
            query, key = (jnp.broadcast_to(x, memory.shape[::-1]).T for x in (query, key))
            memory *= fade
            memory += key * ((value - (key * memory).sum(0, keepdims=True)) * strength)
            read[pl.ds(token, 1), :] = (query * memory).sum(0, keepdims=True)
            if keep_each:
                memories[token] = memory
            return memory

        done = pl.program_id(1) * run

        @pl.when(done == 0)
        def begin() -> None:
            memories[0] = initial[...]

        last = lax.fori_loop(0, jnp.minimum(count[0] - done, run), step, memories[0])
        if not keep_each:
            memories[0] = last

    def own(array: Array | jax.ShapeDtypeStruct) -> pl.BlockSpec:
        return pl.BlockSpec((None, *array.shape[1:]), lambda head, *_: (head, *[0] * (array.ndim - 1)))

    def in_runs(array: Array | jax.ShapeDtypeStruct) -> pl.BlockSpec:
        return pl.BlockSpec((None, run, array.shape[2]), lambda head, step, _: (head, step, 0))

    shapes = steps.values.shape, (heads, tokens if keep_each else 1, *memory.shape[1:])
    results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    specs = {
        "in_specs": [own(memory), jax.tree.map(in_runs, steps)],
        "out_specs": [in_runs(results[0]), own(results[1])],
    }
    call = mosaic.launch(delta_rule, mode, results, (heads, pl.cdiv(tokens, run)), num_scalar_prefetch=1, **specs)
    read, memories = call(mosaic.opaque(tokens)[None], memory, steps)
    return read[..., :value_size], memories[..., :key_size, :value_size]
