"""The `xla` back end: plain `jax.numpy`. It is the reference, and what runs on GPU and TPU."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, UInt32

from jitney.model.ops import xla_attention, xla_experts, xla_matmul, xla_recurrent, xla_sampling
from jitney.model.ops.base import Activation, DeltaInputs, Live, Ops, Place, Truncation
from jitney.model.state import State
from jitney.model.weights import slabs
from jitney.model.weights.packed import Matrix, Packed, arranged

ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "identity": lambda x: x,
    "silu": jax.nn.silu,
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "gelu": partial(jax.nn.gelu, approximate=False),
    "sigmoid": jax.nn.sigmoid,
    "relu": jax.nn.relu,
}


@dataclass(frozen=True)
class XlaOps(Ops):
    """`fast` multiplies in bfloat16 on an `accelerator`. A CPU gains nothing from that, so only its KV is 16-bit."""

    name: ClassVar[str] = "xla"
    uses_xla_matmul: ClassVar[bool] = True
    accelerator: bool = False

    @property
    def reads_panels(self) -> bool:  # type: ignore[override]
        return not self.accelerator

    @property
    def cache_dtype(self) -> DTypeLike:
        if self.precision == "exact":
            return jnp.float32
        # XLA's CPU scatter copies a whole bfloat16 pool.
        return jnp.bfloat16 if self.accelerator else jnp.float16

    def product(self, subscripts: str, a: Array, b: Array) -> Array:
        """An einsum with a float32 result. HIGHEST keeps a GPU from using TF32 and a TPU from using bfloat16."""
        if self.precision == "fast" and self.accelerator:
            a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
            return jnp.einsum(subscripts, a, b, preferred_element_type=jnp.float32)
        return jnp.einsum(subscripts, a.astype(jnp.float32), b.astype(jnp.float32), precision=lax.Precision.HIGHEST)

    def total(self, x: Float[Array, "... C"], squared: bool = False) -> Float[Array, "... 1"]:
        """The sum of the values, or of their squares. Every sum along a token's own values is taken here."""
        return (jnp.square(x) if squared else x).sum(-1, keepdims=True)

    def rounded(self, x: Float[Array, "..."]) -> Array:
        """Marks a product that a sum may follow. A shape-invariant subclass keeps the two from being fused."""
        return x

    def multiply(
        self, x: Float[Array, "B T ... K"], weight: Matrix, live: Live, experts: Int[Array, "B T chosen"] | None
    ) -> Float[Array, "B T ... N"]:
        times = partial(xla_matmul.multiply, self.product, self.accelerator)
        if experts is None:
            return times(x, weight)
        return xla_experts.through_experts(times, self.accelerator, x, weight, experts)

    def multiply_and_add(
        self, x: Float[Array, "B T ... K"], weight: Matrix, live: Live, plus: Float[Array, "B T ... N"]
    ) -> Float[Array, "B T ... N"]:
        """How a branch's last matrix joins the residual stream. A subclass may do it in one kernel."""
        return self.multiply(x, weight, live, None) + self.rounded(plus)

    def lay_out(self, weight: Packed) -> Packed:
        return slabs.lay_out(weight)

    def embed(self, table: Matrix, ids: Int[Array, "B T"], live: Live) -> Float[Array, "B T D"]:
        rows = self.look_up(_as_stored(table), jnp.where(live, ids, 0))
        return table.restore(rows) if isinstance(table, Packed) else rows

    def look_up(self, table: Matrix, ids: Int[Array, "B T"]) -> Float[Array, "B T D"]:
        return xla_matmul.look_up(table, ids)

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
        x, weight = arranged(x, weight, experts), _as_stored(weight)
        if plus is not None and bias is None and activation == "identity" and times is None and experts is None:
            return self.multiply_and_add(x, weight, live, plus)
        y = self.multiply(x, weight, live, experts)
        if bias is not None:
            y = y + (bias if experts is None else jnp.asarray(bias)[experts])
        y = y if activation == "identity" else self.activate(y, activation, live)
        y = y if times is None else self.rounded(y * times)
        return y if plus is None else y + self.rounded(plus)

    def activate(self, x: Float[Array, "B T ... N"], activation: Activation, live: Live) -> Float[Array, "B T ... N"]:
        return self.rounded(ACTIVATIONS[activation](self.rounded(x)))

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
        def mean(x: Array, squared: bool = False) -> Array:
            return self.rounded(self.total(x, squared) / x.shape[-1])

        x = self.rounded(x) - mean(x) if centre else x
        y = self.rounded(self.rounded(self.rounded(x) * lax.rsqrt(mean(x, squared=True) + epsilon)) * weight)
        return y if bias is None else y + bias

    def rotation(
        self, positions: Int[Array, "B T"], frequencies: Float[Array, "R"], live: Live, *, gain: float = 1.0
    ) -> Float[Array, "B T 2 R"]:
        angles = positions.astype(jnp.float32)[..., None] * frequencies
        return self.rounded(jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=-2) * gain)

    def rotate(
        self, x: Float[Array, "B T H C"], rotation: Float[Array, "B T 2 R"], live: Live, *, interleaved: bool
    ) -> Float[Array, "B T H C"]:
        cos, sin, pairs = rotation[:, :, None, 0], rotation[:, :, None, 1], rotation.shape[-1]
        head, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
        a, b = (head[..., 0::2], head[..., 1::2]) if interleaved else (head[..., :pairs], head[..., pairs:])
        a_cos, a_sin, b_cos, b_sin = (self.rounded(half * part) for half in (a, b) for part in (cos, sin))
        turned = jnp.stack([a_cos - b_sin, b_cos + a_sin], axis=-1 if interleaved else -2)
        return jnp.concatenate([turned.reshape(head.shape), rest], axis=-1)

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
        if keys is not None:
            state = xla_attention.write(state, place, keys, values, live)
        return self.read(self.rounded(queries * scale), sinks, state, place, live, window, cap, value_size), state

    def read(
        self,
        queries: Float[Array, "B T H C"],
        sinks: Float[Array, "H"] | None,
        state: State,
        place: Place,
        live: Live,
        window: Int[Array, ""] | int,
        cap: float,
        value_size: int,
    ) -> Float[Array, "B T H Cv"]:
        """The half of `attend` that follows the write. The queries are already scaled."""
        reader = xla_attention.Reader(self.product, self.accelerator, cap, value_size)
        return xla_attention.read(reader, queries, sinks, state, place, live, window)

    def cached_keys(self, state: State, place: Place) -> Float[Array, "B S G C"]:
        pages = state.cache.keys[place.name][place.layer, :, state.table_of(place.name)]
        return jnp.swapaxes(pages, 2, 3).reshape(len(pages), -1, *pages.shape[2::2]).astype(jnp.float32)

    def route(
        self, scores: Float[Array, "B T E"], live: Live, *, chosen: int, normalize: bool
    ) -> tuple[Int[Array, "B T chosen"], Float[Array, "B T chosen"]]:
        _, experts = lax.top_k(scores, chosen)
        # A NaN may sort last, so it is carried over from the maximum.
        below = self._below_best(scores)
        masses = jnp.exp(jnp.take_along_axis(below, experts, axis=-1))
        return experts, self.rounded(masses / self.total(masses if normalize else jnp.exp(below)))

    def mix(
        self,
        outputs: Float[Array, "B T chosen D"],
        shares: Float[Array, "B T chosen"],
        plus: Float[Array, "B T D"],
        live: Live,
    ) -> Float[Array, "B T D"]:
        return reduce(jnp.add, jnp.unstack(self.rounded(outputs * shares[..., None]), axis=2)) + self.rounded(plus)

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
        mixed, state = xla_recurrent.convolve(self.rounded, self.accelerator, x, filters, state, ring, live)
        return self.activate(mixed, activation, live), state

    def decay(
        self, x: Float[Array, "B T H"], bias: Float[Array, "H"], rate: Float[Array, "H"], live: Live
    ) -> Float[Array, "B T H"]:
        return self.rounded(rate * jax.nn.softplus(x + bias))

    def delta_rule(
        self, inputs: DeltaInputs, state: State, ring: Place, live: Live
    ) -> tuple[Float[Array, "B T H Cv"], State]:
        return xla_recurrent.delta_rule(self.recur, self.total, self.accelerator, inputs, state, ring, live)

    def recur(
        self, memory: xla_recurrent.Memory, inputs: DeltaInputs, each: bool
    ) -> tuple[Float[Array, "B T H Cv"], Float[Array, "B kept H Ck Cv"]]:
        """The delta rule's outputs, and the memory after `each` token or else after the last.

        Every value head has its own scaled query and key, and padding has no decay and no strength.
        """
        return xla_recurrent.recur(memory, inputs, each)

    def soft_cap(self, logits: Float[Array, "B T V"], live: Live, *, cap: float) -> Float[Array, "B T V"]:
        return self.rounded(cap * jnp.tanh(logits / cap))

    def log_softmax(self, logits: Float[Array, "B T V"], live: Live) -> tuple[Float[Array, "B T V"], Int[Array, "B T"]]:
        shifted = self._below_best(logits)
        logprobs = shifted - self.rounded(jnp.log(self.total(jnp.exp(shifted))))
        return logprobs, jnp.argmax(logits, axis=-1).astype(jnp.int32)

    def _below_best(self, x: Float[Array, "... C"]) -> Float[Array, "... C"]:
        return self.rounded(x) - lax.stop_gradient(x.max(-1, keepdims=True))

    def penalize(
        self,
        logits: Float[Array, "B T V"],
        history: Int[Array, "B S"],
        lengths: Int[Array, "B T"],
        penalty: Float[Array, "B"],
        last_n: Int[Array, "B"],
        live: Live,
    ) -> Float[Array, "B T V"]:
        return jax.vmap(xla_sampling.penalize)(logits, history, lengths, penalty, last_n)

    def truncate(self, logits: Float[Array, "B T V"], settings: Truncation, live: Live) -> Float[Array, "B T V"]:
        return xla_sampling.truncate(self.total, self.rounded, logits, settings)

    def excess(self, first: Float[Array, "B T V"], second: Float[Array, "B T V"], live: Live) -> Float[Array, "B T V"]:
        return jnp.where(first <= second, -jnp.inf, first + jnp.log(-jnp.expm1(second - first)))

    def draw(
        self, logprobs: Float[Array, "B T V"], seeds: UInt32[Array, "B 2"], counters: Int[Array, "B T"], live: Live
    ) -> Int[Array, "B T"]:
        # Under `vmap`, JAX cannot lower Threefry for a CPU if its counter is batched and its key is not.
        seeds = seeds + 0 * counters[:, :1].astype(jnp.uint32)
        noise = xla_sampling.gumbel(seeds, counters, logprobs.shape[-1])
        return jnp.argmax(logprobs + noise, axis=-1).astype(jnp.int32)


def _as_stored(weight: Matrix) -> Matrix:
    """The matrix with its columns in the order in which they lie."""
    return replace(weight, order=None) if isinstance(weight, Packed) else weight
