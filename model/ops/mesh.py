"""A back end on a mesh of devices.

The operations that touch a matrix or the cache run under `shard_map`, each device on its own part. XLA partitions
what lies between them, and so has only activations to move.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jitney.model.ops.base import Activation, DeltaInputs, Live, Place, Truncation
from jitney.model.ops.xla import XlaOps
from jitney.model.state import Cache, State
from jitney.model.weights.sharding import DATA, MODEL, Divided

Given = tuple[Any, Any]  # a tree of arguments, and their PartitionSpecs


def cache_specs(mesh: Mesh, cache: Any, data: str | None = DATA) -> Any:
    """A `Cache` of PartitionSpecs: pages and slots are divided along `data`, and heads along `model` if they divide."""

    def along(name: str | None, size: int) -> str | None:
        return name if name and size % mesh.shape[name] == 0 else None

    def pool(array: Any) -> P:
        return P(None, along(MODEL, array.shape[1]), along(data, array.shape[2]))

    def recurrent(name: str, array: Any) -> P:
        heads = along(MODEL, array.shape[3]) if name == "deltanet" else None
        if array.shape[1] == 1:  # a checkpoint of one slot, of which the replicas each keep a part
            return P(None, None, None, heads, *[None] * (array.ndim - 5), along(data, array.shape[-1]))
        return P(None, along(data, array.shape[1]), None, heads)

    pools: Any = {name: pool(array) for name, array in cache.keys.items()}
    return Cache(pools, pools, {name: recurrent(name, array) for name, array in cache.recurrent.items()})  # type: ignore[misc]


@dataclass(frozen=True)
class MeshOps(XlaOps):
    """Runs `local` on each device. Takes the weights that `sharding.distribute` returns."""

    reads_panels: ClassVar[bool] = False
    local: XlaOps = field(kw_only=True)
    mesh: Mesh = field(kw_only=True)

    @property
    def shape_invariant(self) -> bool:  # type: ignore[override]
        return self.local.shape_invariant

    @property
    def uses_xla_matmul(self) -> bool:  # type: ignore[override]
        return self.local.uses_xla_matmul

    @property
    def cache_dtype(self) -> DTypeLike:
        return self.local.cache_dtype

    def rounded(self, x: Float[Array, "..."]) -> Array:
        return self.local.rounded(x)

    def total(self, x: Float[Array, "... C"], squared: bool = False) -> Float[Array, "... 1"]:
        if not self.shape_invariant:  # the order is then XLA's to choose, and it need not gather the values
            return super().total(x, squared)
        return self._by_rows(lambda x, _: self.local.total(x, squared), (x, P(DATA)), ((), ()), P(DATA))

    def lay_out(self, weight: Any) -> Divided:
        def local(weight: Divided) -> Any:
            return self.local.lay_out(weight.piece(self.mesh.shape[MODEL])).parts

        spec = weight.spec(weight.parts[0].codes)
        parts = jax.shard_map(local, mesh=self.mesh, in_specs=(weight.specs(),), out_specs=spec, check_vma=False)(
            weight
        )
        return replace(weight, parts=parts, places=tuple((0, layer) for layer in range(len(weight.places))))

    def look_up(self, table: Any, ids: Int[Array, "B T"]) -> Float[Array, "B T D"]:
        def local(ids: Array, table: Divided) -> Array:
            piece = table.piece(self.mesh.shape[MODEL])
            if table.cut is None:
                return self.local.look_up(piece, ids)
            owner, row = jnp.divmod(ids, piece.shape[-2])
            rows = self.local.look_up(piece, row)
            return lax.psum(jnp.where((owner == lax.axis_index(MODEL))[..., None], rows, 0), MODEL)

        return self._by_rows(local, (ids, P(DATA)), (table, table.specs()), P(DATA))

    def multiply(
        self, x: Float[Array, "B T ... K"], weight: Any, live: Live, experts: Int[Array, "B T chosen"] | None
    ) -> Float[Array, "B T ... N"]:
        def local(inputs: tuple[Array, Live, Array | None], weight: Divided) -> Array:
            y = self.local.multiply(inputs[0], weight.piece(self.mesh.shape[MODEL]), *inputs[1:])
            if weight.cut != "columns":
                return y
            # The order of a `psum` depends on the size of what it sums.
            return reduce(jnp.add, lax.all_gather(y, MODEL)) if self.shape_invariant else lax.psum(y, MODEL)

        def spec(axes: int, divided: bool) -> P:
            return P(DATA, *[None] * (axes - 2), MODEL if divided else None)

        inputs = (x, live, experts), (spec(x.ndim, weight.cut == "columns"), P(DATA), P(DATA))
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
        window: Int[Array, ""] | int = 0,
        sinks: Float[Array, "H"] | None = None,
        **static: Any,
    ) -> tuple[Float[Array, "B T H Cv"], State]:
        def local(new: Any, state: State, place: Place, live: Live, shared: Any) -> tuple[Array, State]:
            q, k, v = new
            return self.local.attend(q, k, v, state, place, live, window=shared[0], sinks=shared[1], **static)

        heads = cache_specs(self.mesh, state.cache).keys[place.name][1]
        shared = (jnp.asarray(window), sinks), (P(), P(heads))
        return self._with_state(local, (queries, keys, values), heads, state, place, live, shared)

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
        def local(x: Array, state: State, ring: Place, live: Live, filters: Array) -> tuple[Array, State]:
            return self.local.convolve(x, filters, state, ring, live, activation=activation)

        return self._with_state(local, x, None, state, ring, live, (filters, P()))

    def delta_rule(
        self, inputs: DeltaInputs, state: State, ring: Place, live: Live
    ) -> tuple[Float[Array, "B T H Cv"], State]:
        # Each value head goes to its device with a copy of its key head.
        copies = (1, 1, inputs.values.shape[2] // inputs.keys.shape[2], 1)
        inputs = inputs._replace(queries=jnp.tile(inputs.queries, copies), keys=jnp.tile(inputs.keys, copies))
        heads = cache_specs(self.mesh, state.cache).recurrent[ring.name][3]
        return self._with_state(lambda *given: self.local.delta_rule(*given[:4]), inputs, heads, state, ring, live)

    def truncate(self, logits: Float[Array, "B T V"], settings: Truncation, live: Live) -> Float[Array, "B T V"]:
        # Its many sums over the vocabulary would each cross the devices.
        whole = lax.with_sharding_constraint(logits, NamedSharding(self.mesh, P(P.UNCONSTRAINED, None, None)))
        return super().truncate(whole, settings, live)

    def _with_state(
        self,
        function: Callable[..., tuple[Array, State]],
        new: Any,
        heads: str | None,
        state: State,
        place: Place,
        live: Live,
        shared: Given = ((), ()),
    ) -> tuple[Array, State]:
        """`function(new, state, place, live, shared)`. The third axis of `new` and of the result is along `heads`."""
        data = DATA if state.replicas > 1 else None  # or else any row may hold any page, and every replica has them all
        specs, by_head = cache_specs(self.mesh, state.cache, data), P(data, None, heads)

        def local(rows: Any, rest: Any) -> tuple[Array, Cache]:
            (new, own, live), (cache, layer, shared) = rows, rest
            result, after = function(new, replace(own, cache=cache), Place(place.name, layer), live, shared)
            return result, after.cache

        rows = (new, replace(state, cache=Cache({}, {}, {})), live)
        rest = (state.cache, jnp.asarray(place.layer), shared[0])
        given = ((by_head, P(data), P(data)), (specs, P(), shared[1]))
        run = jax.shard_map(local, mesh=self.mesh, in_specs=given, out_specs=(by_head, specs), check_vma=False)
        result, cache = run(_padded(rows, state.replicas), rest)
        return result[: len(live)], replace(state, cache=cache)

    def _by_rows(self, function: Callable[..., Array], rows: Given, rest: Given, out: P) -> Array:
        run = jax.shard_map(function, mesh=self.mesh, in_specs=(rows[1], rest[1]), out_specs=out, check_vma=False)
        return run(_padded(rows[0], self.mesh.shape[DATA]), rest[0])[: len(jax.tree.leaves(rows[0])[0])]


def _padded(rows: Any, replicas: int) -> Any:
    """With rows of zeros that make the batch divide among the replicas."""
    return jax.tree.map(lambda x: jnp.pad(x, [(0, -len(x) % replicas)] + [(0, 0)] * (x.ndim - 1)), rows)
