"""The `native` back end: C++ kernels for the CPU, whose results do not depend on the shape of the call."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int, UInt32

from jitney.model.cores import default_threads
from jitney.model.ops import library
from jitney.model.ops.base import Activation, DeltaInputs, Live, Ops, Place, Truncation
from jitney.model.state import PAGE, State
from jitney.model.weights.layouts import LAYOUTS, PANEL
from jitney.model.weights.packed import Matrix, Packed, Panels, arranged

ACTIVATIONS = get_args(Activation)  # numbered as in `native/kernels.h`


@dataclass(frozen=True)
class NativeOps(Ops):
    """`fast` rounds activations: to int8 for quantized weights, and for BF16 ones to bfloat16 if the CPU has it."""

    name: ClassVar[str] = "native"
    shape_invariant: ClassVar[bool] = True
    skips_padding: ClassVar[bool] = True
    threads: int = field(default_factory=default_threads)
    instruction_set: str = field(default_factory=library.default_instruction_set)

    @property
    def cache_dtype(self) -> DTypeLike:
        return jnp.float32 if self.precision == "exact" else jnp.float16

    def call(
        self,
        operation: str,
        results: Sequence[jax.ShapeDtypeStruct],
        *inputs: ArrayLike | None,
        in_place: int = 0,
        **attributes: Any,
    ) -> Sequence[Array]:
        common = {"threads": self.threads, "isa": library.instruction_sets().index(self.instruction_set)}
        return library.call(operation, results, inputs, attributes | common, in_place)

    def embed(self, table: Matrix, ids: Int[Array, "B T"], live: Live) -> Float[Array, "B T D"]:
        buffers, description = _weight(table)
        (rows,) = self.call("embed", [floats(*ids.shape, table.shape[-1])], live, ints(ids), *buffers, **description)
        return table.restore(rows) if isinstance(table, Packed) else rows

    def linear(
        self,
        x: Float[Array, "B T ... K"],
        weight: Matrix,
        live: Live,
        *,
        bias: Float[Array, "*E N"] | None = None,
        activation: Activation = "identity",
        times: Float[Array, "B T ... N"] | None = None,
        plus: Float[Array, "B T ... N"] | None = None,
        experts: Int[Array, "B T chosen"] | None = None,
    ) -> Float[Array, "B T ... N"]:
        shape = (*(x.shape[:-1] if experts is None else experts.shape), weight.shape[-2])
        buffers, description = _weight(weight)
        (y,) = self.call(
            "linear",
            [floats(*live.shape, math.prod(shape[2:-1]), shape[-1])],
            live,
            _heads(arranged(x, weight, experts)),
            None if bias is None else bias.reshape(-1, shape[-1]),
            *(None if term is None else _heads(jnp.broadcast_to(term, shape)) for term in (times, plus)),
            experts,
            *buffers,
            activation=ACTIVATIONS.index(activation),
            fast=self.precision == "fast",
            **description,
        )
        return y.reshape(shape)

    def activate(self, x: Float[Array, "B T ... N"], activation: Activation, live: Live) -> Float[Array, "B T ... N"]:
        flat = x.reshape(*live.shape, -1)
        (y,) = self.call("activate", [floats(*flat.shape)], live, flat, activation=ACTIVATIONS.index(activation))
        return y.reshape(x.shape)

    def norm(
        self,
        x: Float[Array, "B T ... C"],
        weight: Float[Array, "C"],
        live: Live,
        *,
        epsilon: float,
        bias: Float[Array, "C"] | None = None,
        centre: bool = False,
    ) -> Float[Array, "B T ... C"]:
        heads = _heads(x)
        (y,) = self.call(
            "norm", [floats(*heads.shape)], live, heads, weight, bias, epsilon=float(epsilon), centre=centre
        )
        return y.reshape(x.shape)

    def rotation(
        self, positions: Int[Array, "B T"], frequencies: Float[Array, "R"], live: Live, *, gain: float = 1.0
    ) -> Float[Array, "B T 2 R"]:
        result = floats(*positions.shape, 2, len(frequencies))
        return self.call("rotation", [result], live, ints(positions), frequencies, gain=float(gain))[0]

    def rotate(
        self, x: Float[Array, "B T H C"], rotation: Float[Array, "B T 2 R"], live: Live, *, interleaved: bool
    ) -> Float[Array, "B T H C"]:
        return self.call("rotate", [floats(*x.shape)], live, x, rotation, interleaved=interleaved)[0]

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
        pools = state.cache.keys[place.name], state.cache.values[place.name]
        result = floats(*queries.shape[:3], value_size or pools[1].shape[-1])
        mixed, *written = self.call(
            "attend",
            [result, *(jax.ShapeDtypeStruct(pool.shape, pool.dtype) for pool in pools)],
            *(live, queries, keys, values),
            *map(ints, (state.table_of(place.name), state.lengths, place.layer, window)),
            sinks,
            *pools,
            in_place=2,
            scale=float(scale),
            cap=float(cap),
        )
        return mixed, state.with_pool(place.name, *written)

    def cached_keys(self, state: State, place: Place) -> Float[Array, "B S G C"]:
        pages = state.cache.keys[place.name][place.layer, :, state.table_of(place.name)]
        rows, width, groups, _, size = pages.shape
        by_channel = pages.reshape(rows, width, groups, size, PAGE)  # the order inside a page of keys
        return by_channel.transpose(0, 1, 4, 2, 3).reshape(rows, -1, groups, size).astype(jnp.float32)

    def route(
        self, scores: Float[Array, "B T E"], live: Live, *, chosen: int, normalize: bool
    ) -> tuple[Int[Array, "B T chosen"], Float[Array, "B T chosen"]]:
        results = [jax.ShapeDtypeStruct((*live.shape, chosen), jnp.int32), floats(*live.shape, chosen)]
        experts, shares = self.call("route", results, live, scores, normalize=normalize)
        return experts, shares

    def mix(
        self,
        outputs: Float[Array, "B T chosen D"],
        shares: Float[Array, "B T chosen"],
        plus: Float[Array, "B T D"],
        live: Live,
    ) -> Float[Array, "B T D"]:
        return self.call("mix", [floats(*plus.shape)], live, outputs, shares, plus)[0]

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
        return self._recur("convolve", x.shape, state, ring, live, x, filters, activation=ACTIVATIONS.index(activation))

    def decay(
        self, x: Float[Array, "B T H"], bias: Float[Array, "H"], rate: Float[Array, "H"], live: Live
    ) -> Float[Array, "B T H"]:
        return self.call("decay", [floats(*x.shape)], live, x, bias, rate)[0]

    def delta_rule(
        self, inputs: DeltaInputs, state: State, ring: Place, live: Live
    ) -> tuple[Float[Array, "B T H Cv"], State]:
        return self._recur("delta_rule", inputs.values.shape, state, ring, live, *inputs)

    def soft_cap(self, logits: Float[Array, "B T V"], live: Live, *, cap: float) -> Float[Array, "B T V"]:
        return self.call("soft_cap", [floats(*logits.shape)], live, logits, cap=float(cap))[0]

    def _recur(
        self, operation: str, shape: tuple[int, ...], state: State, ring: Place, *inputs: ArrayLike, **attributes: Any
    ) -> tuple[Array, State]:
        held, places = state.cache.recurrent[ring.name], map(ints, (state.slots, state.lengths, ring.layer))
        y, held = self.call(
            operation, [floats(*shape), floats(*held.shape)], *inputs, *places, held, in_place=1, **attributes
        )
        return y, replace(state, cache=replace(state.cache, recurrent={**state.cache.recurrent, ring.name: held}))

    def log_softmax(self, logits: Float[Array, "B T V"], live: Live) -> tuple[Float[Array, "B T V"], Int[Array, "B T"]]:
        results = [floats(*logits.shape), jax.ShapeDtypeStruct(live.shape, jnp.int32)]
        logprobs, best = self.call("log_softmax", results, live, logits)
        return logprobs, best

    def penalize(
        self,
        logits: Float[Array, "B T V"],
        history: Int[Array, "B S"],
        lengths: Int[Array, "B T"],
        penalty: Float[Array, "B"],
        last_n: Int[Array, "B"],
        live: Live,
    ) -> Float[Array, "B T V"]:
        inputs = (live, logits, ints(history), ints(lengths), penalty, ints(last_n))
        return self.call("penalize", [floats(*logits.shape)], *inputs)[0]

    def truncate(self, logits: Float[Array, "B T V"], settings: Truncation, live: Live) -> Float[Array, "B T V"]:
        return self.call("truncate", [floats(*logits.shape)], live, logits, *jax.tree.leaves(settings))[0]

    def draw(
        self, logprobs: Float[Array, "B T V"], seeds: UInt32[Array, "B 2"], counters: Int[Array, "B T"], live: Live
    ) -> Int[Array, "B T"]:
        result = jax.ShapeDtypeStruct(live.shape, jnp.int32)
        return self.call("draw", [result], live, logprobs, seeds, ints(counters))[0]

    def excess(self, first: Float[Array, "B T V"], second: Float[Array, "B T V"], live: Live) -> Float[Array, "B T V"]:
        return self.call("excess", [floats(*first.shape)], live, first, second)[0]


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def ints(values: ArrayLike) -> Array:
    return jnp.asarray(values, jnp.int32)


def _heads(x: Float[Array, "B T ... C"]) -> Float[Array, "B T H C"]:
    return x.reshape(*x.shape[:2], -1, x.shape[-1])


def _weight(weight: Matrix) -> tuple[list[ArrayLike | None], dict[str, Any]]:
    """The buffers and attributes that `read_weight` in `native/linear.cc` expects."""
    packed = weight if isinstance(weight, Packed) else _packed_in_graph(weight)
    buffers: list[ArrayLike | None] = [np.int32(0) if packed.layer is None else ints(packed.layer)]
    for part in packed.parts:
        buffers += [part.codes, part.scales, part.subscales]
    layouts = [list(LAYOUTS).index(part.layout.name) for part in packed.parts]
    places = [number for part, slot in packed.places for number in (part, slot, layouts[part])]
    *experts, n, k = packed.shape
    return buffers, {"n": n, "k": k, "experts": math.prod(experts), "places": places}


def _packed_in_graph(weight: Float[Array, "*experts N K"]) -> Packed:
    """A copy on every call. Sessions pack dense weights once, and do not come this way."""
    *experts, n, k = weight.shape
    padded = jnp.pad(weight, [*[(0, 0)] * len(experts), (0, -n % PANEL), (0, 0)])
    codes = jnp.swapaxes(padded.reshape(*experts, -1, PANEL, k), -1, -2).reshape(1, *experts, -1, k * PANEL)
    return Packed((Panels(codes, None, None, LAYOUTS["F32"]),), weight.shape)
