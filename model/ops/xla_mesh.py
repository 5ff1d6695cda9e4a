"""The `xla` back end on a mesh of devices.

The operations that touch a matrix or the cache run under `shard_map`, each device on its own part. XLA partitions
what lies between them, and so has only activations to move.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from jitney.model.ops import xla_attention, xla_recurrent
from jitney.model.ops.base import Activation, DeltaInputs, Live, Place
from jitney.model.ops.xla import XlaOps
from jitney.model.state import Cache, State
from jitney.model.weights.sharding import DATA, MODEL, Divided
from jitney.model.weights.unpack import unpack_rows


def cache_specs(mesh: Mesh, cache: Any) -> Any:
    """A `Cache` of PartitionSpecs, which divide it by head where the heads divide.

    Any row may hold any page or slot, so nothing is divided by row. Each replica along `data` writes every row's new
    keys and values, and reads its own rows'. A DeltaNet memory is rewritten whole for each token, so it has no
    replicas if that can be helped.
    """

    def by_head(array: Any, axis: int, *choices: tuple[str, ...]) -> P:
        fitting = (names for names in choices if array.shape[axis] % _size(mesh, names) == 0)
        return P(*[None] * axis, next(fitting, None))

    pools: Any = {name: by_head(array, 1, (MODEL,)) for name, array in cache.keys.items()}
    recurrent: Any = {
        name: by_head(array, 3, (MODEL, DATA), (MODEL,)) if name == "deltanet" else P()
        for name, array in cache.recurrent.items()
    }
    return Cache(pools, pools, recurrent)


@dataclass(frozen=True)
class MeshOps(XlaOps):
    """Takes the weights that `sharding.distribute` returns."""

    mesh: Mesh = field(kw_only=True)

    def embed(self, table: Any, ids: Int[Array, "B T"], live: Live) -> Float[Array, "B T D"]:
        def look_up(ids: Array, table: Divided) -> Array:
            piece = table.piece(self.mesh.shape[MODEL])
            if table.cut is None:
                return unpack_rows(piece, ids)
            owner, row = jnp.divmod(ids, piece.shape[-2])
            return lax.psum(jnp.where((owner == lax.axis_index(MODEL))[..., None], unpack_rows(piece, row), 0), MODEL)

        return self._by_rows(look_up, (jnp.where(live, ids, 0), P(DATA)), (table, table.specs()), P(DATA))

    def multiply(
        self, x: Float[Array, "B T ... K"], weight: Any, live: Live, experts: Int[Array, "B T chosen"] | None
    ) -> Float[Array, "B T ... N"]:
        def local(inputs: tuple[Array, Array | None], weight: Divided) -> Array:
            y = XlaOps.multiply(self, inputs[0], weight.piece(self.mesh.shape[MODEL]), live, inputs[1])
            return lax.psum(y, MODEL) if weight.cut == "columns" else y

        def spec(axes: int, divided: bool) -> P:
            return P(DATA, *[None] * (axes - 2), MODEL if divided else None)

        inputs = (x, experts), (spec(x.ndim, weight.cut == "columns"), P(DATA))
        result = spec(x.ndim if experts is None else 4, weight.cut == "rows")
        return self._by_rows(local, inputs, (weight, weight.specs()), result)

    def attend(
        self,
        queries: Float[Array, "B T H C"],
        keys: Float[Array, "B T G C"] | None,
        values: Float[Array, "B T G Cv"] | None,
        state: State,
        place: Place,
        live: Live,
        *,
        scale: float,
        window: Int[Array, ""] | int = 0,
        cap: float = 0.0,
        sinks: Float[Array, "H"] | None = None,
        value_size: int = 0,
    ) -> tuple[Float[Array, "B T H Cv"], State]:
        specs = self._state_specs(state)
        heads = specs.cache.keys[place.name][1]
        layer, new = jnp.asarray(place.layer), P(None, None, heads)
        reader = xla_attention.Reader(self.product, self.accelerator, cap, value_size)

        def write(state: State, layer: Array, keys: Array, values: Array | None, live: Live) -> State:
            return xla_attention.write(state, Place(place.name, layer), keys, values, live)

        def read(rows: tuple[Array, ...], shared: tuple[Cache, Array, Array, Array | None]) -> Array:
            (queries, live, *own), (cache, layer, window, sinks) = rows, shared
            return xla_attention.read(
                reader, queries, sinks, State(cache, *own), Place(place.name, layer), live, window
            )

        if keys is not None:
            state = self._on_each(write, (specs, P(), new, new, P()), specs)(state, layer, keys, values, live)
        rows = (
            (queries * scale, live, state.table_of(place.name), state.slots, state.lengths),
            (P(DATA, None, heads), *[P(DATA)] * 4),
        )
        shared = (state.cache, layer, jnp.asarray(window), sinks), (specs.cache, P(), P(), P(heads))
        return self._by_rows(read, rows, shared, P(DATA, None, heads)), state

    def convolve(
        self,
        x: Float[Array, "B T C"],
        filters: Float[Array, "C taps"],
        state: State,
        ring: Place,
        live: Live,
        *,
        activation: Activation = "silu",
    ) -> tuple[Float[Array, "B T C"], State]:
        def local(x: Array, filters: Array, state: State, layer: Array, live: Live) -> tuple[Array, State]:
            return xla_recurrent.convolve(
                self.rounded, self.accelerator, x, filters, state, Place(ring.name, layer), live
            )

        specs = self._state_specs(state)
        convolve = self._on_each(local, (P(), P(), specs, P(), P()), (P(), specs))
        mixed, state = convolve(x, filters, state, ring.layer, live)
        return self.activate(mixed, activation, live), state

    def delta_rule(
        self, inputs: DeltaInputs, state: State, ring: Place, live: Live
    ) -> tuple[Float[Array, "B T H Cv"], State]:
        def local(inputs: DeltaInputs, state: State, layer: Array, live: Live) -> tuple[Array, State]:
            return XlaOps.delta_rule(self, inputs, state, Place(ring.name, layer), live)

        specs = self._state_specs(state)
        heads = P(None, None, specs.cache.recurrent[ring.name][3])
        # Each value head goes to its device with a copy of its key head.
        copies = (1, 1, inputs.values.shape[2] // inputs.keys.shape[2], 1)
        inputs = inputs._replace(queries=jnp.tile(inputs.queries, copies), keys=jnp.tile(inputs.keys, copies))
        return self._on_each(local, (heads, specs, P(), P()), (heads, specs))(inputs, state, ring.layer, live)

    def penalize(self, logits: Float[Array, "B T V"], *settings: Any, **named: Any) -> Float[Array, "B T V"]:
        # The sampler starts here. Its many sums over the vocabulary would each cross the devices.
        whole = lax.with_sharding_constraint(logits, NamedSharding(self.mesh, P(P.UNCONSTRAINED, None, None)))
        return super().penalize(whole, *settings, **named)

    def _state_specs(self, state: State) -> Any:
        everywhere: Any = P()
        return replace(jax.tree.map(lambda _: everywhere, state), cache=cache_specs(self.mesh, state.cache))

    def _on_each(self, function: Callable[..., Any], given: Any, returned: Any) -> Callable[..., Any]:
        return jax.shard_map(function, mesh=self.mesh, in_specs=given, out_specs=returned, check_vma=False)

    def _by_rows(self, function: Callable[..., Array], rows: tuple[Any, Any], rest: tuple[Any, Any], out: P) -> Array:
        """`function(rows, rest)`, each given with its specs. Rows of zeros make the batch divide among the replicas."""
        count = len(jax.tree.leaves(rows[0])[0])
        padding = (0, -count % self.mesh.shape[DATA])
        padded = jax.tree.map(lambda x: jnp.pad(x, [padding] + [(0, 0)] * (x.ndim - 1)), rows[0])
        return self._on_each(function, (rows[1], rest[1]), out)(padded, rest[0])[:count]


def _size(mesh: Mesh, names: tuple[str, ...]) -> int:
    return math.prod(mesh.shape[name] for name in names)
