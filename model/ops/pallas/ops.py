"""The `pallas` back end: `xla`, with kernels for every sum whose order XLA would choose by the shape of the call."""

import importlib
from dataclasses import dataclass
from functools import reduce
from types import ModuleType
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jitney.model.errors import JitneyError
from jitney.model.ops.base import DeltaInputs, Live, Place, Precision
from jitney.model.ops.pallas import attention, matmul, tiles
from jitney.model.ops.pallas.tiles import WEIGHT_TILE, DeltaSteps, Mode, padded
from jitney.model.ops.xla import XlaOps
from jitney.model.state import State
from jitney.model.weights import slabs
from jitney.model.weights.packed import Matrix, Packed
from jitney.model.weights.slabs import Slabs

_LONGEST_SUM = 8192  # values that a kernel sums at once


@dataclass(frozen=True)
class PallasOps(XlaOps):
    """Runs the kernels written for `platform`: compiled, or with `interpret` on a CPU.

    What is left to XLA is elementwise, or picks values without adding them, and so has one result at any shape.
    """

    name: ClassVar[str] = "pallas"
    shape_invariant: ClassVar[bool] = True
    uses_xla_matmul: ClassVar[bool] = False
    accelerator: bool = True
    platform: Literal["gpu", "tpu"] = "gpu"
    interpret: bool = False

    @property
    def kernels(self) -> ModuleType:
        """Imported on first use, since Mosaic is slow to import."""
        return importlib.import_module(f"{__package__}.{self.platform}")

    @property
    def mode(self) -> Mode:
        return Mode(self.precision == "exact", self.interpret)

    def lay_out(self, weight: Packed) -> Packed:
        weight = slabs.lay_out(weight, WEIGHT_TILE)
        if self.platform == "gpu":
            return weight
        # A TPU's kernels cannot load float16.
        return jax.tree.map(lambda array: array.astype(jnp.float32) if array.dtype == jnp.float16 else array, weight)

    def multiply(
        self,
        x: Float[Array, "B T ... K"],
        weight: Matrix,
        live: Live,
        experts: Int[Array, "B T chosen"] | None,
        plus: Float[Array, "B T ... N"] | None = None,
    ) -> Float[Array, "B T ... N"]:
        if not isinstance(weight, Packed):
            weight = Packed((Slabs(padded(jnp.asarray(weight)[None], *WEIGHT_TILE), None, None),), weight.shape)
        # A session has laid its weights out already. Any others are copied on every call.
        return matmul.multiply(self.kernels, self.mode, x, self.lay_out(weight), live, experts, plus)

    def multiply_and_add(
        self, x: Float[Array, "B T ... K"], weight: Matrix, live: Live, plus: Float[Array, "B T ... N"]
    ) -> Float[Array, "B T ... N"]:
        return self.multiply(x, weight, live, None, plus)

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
        return attention.read(self.kernels, self.mode, queries, sinks, state, place, live, window, cap, value_size)

    def recur(
        self, memory: Float[Array, "B H Ck Cv"], inputs: DeltaInputs, each: bool
    ) -> tuple[Float[Array, "B T H Cv"], Float[Array, "B kept H Ck Cv"]]:
        """A token at a time even in a prefill, since a chunked form sums in another order than decoding does."""
        gates = (jnp.broadcast_to(x[..., None], inputs.values.shape) for x in (jnp.exp(inputs.decay), inputs.strength))
        steps = DeltaSteps(*(x.swapaxes(1, 2).reshape(-1, x.shape[1], x.shape[3]) for x in (*inputs[:3], *gates)))
        results = self.kernels.delta_rule(memory.reshape(-1, *memory.shape[2:]), steps, each, self.mode)
        read, memories = (x.reshape(*memory.shape[:2], *x.shape[1:]).swapaxes(1, 2) for x in results)
        return read, memories

    def total(self, x: Float[Array, "... C"], squared: bool = False) -> Float[Array, "... 1"]:
        if x.shape[-1] > _LONGEST_SUM:
            # Adding its pieces is elementwise, so XLA does it in order, and need not write out what it adds.
            terms = padded(tiles.rounded(jnp.square(x) if squared else x), _LONGEST_SUM)
            return self.total(reduce(jnp.add, jnp.split(terms, terms.shape[-1] // _LONGEST_SUM, axis=-1)))
        rows = padded(x.reshape(-1, x.shape[-1]), 128)
        return self.kernels.row_sums(rows, squared, self.mode).reshape(*x.shape[:-1], 1)

    def rounded(self, x: Float[Array, "..."]) -> Array:
        return tiles.rounded(x)


def pallas_ops(precision: Precision, device: Any) -> PallasOps:
    """A CPU interprets the TPU's kernels, which Pallas does many times faster than the GPU's."""
    if device.platform == "tpu" and getattr(device, "device_kind", "").startswith(("TPU v2", "TPU v3", "TPU v4")):
        raise JitneyError(
            f"the pallas back end needs the vector memory of a TPU v5 or later, and this is {device.device_kind}: "
            "use the xla one"
        )
    if device.platform != "gpu":
        return PallasOps(precision, platform="tpu", interpret=device.platform != "tpu")
    if getattr(device, "compute_capability", None) != "9.0":
        raise JitneyError(
            f"the pallas back end needs an NVIDIA Hopper GPU, such as an H100, and this is {device.device_kind}: "
            "use the xla one"
        )
    return PallasOps(precision, platform="gpu")
