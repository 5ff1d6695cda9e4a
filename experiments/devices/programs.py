"""A session's four programs, compiled for a device that is not there."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies

import jitney
from jitney.decode.loop import decode, prefill
from jitney.decode.scoring import teacher_force
from jitney.engine.device.placement import Placement
from jitney.engine.generation.job import Job
from jitney.engine.generation.rows import rows_of
from jitney.model.files.checkpoint import Tensor
from jitney.model.files.tensor_types import row_bytes, stored_dtype
from jitney.model.state import State
from jitney.model.weights.layouts import PANEL
from jitney.model.weights.pack import pack
from jitney.model.weights.packed import Packed
from jitney.model.weights.unread import Unread
from jitney.spec import PromptLookup
from jitney.spec.loop import Progress, ring_for, speculate
from jitney.spec.settings import SpecSettings

PROGRAMS = ("prefill", "decode", "speculate", "score")
DRAFTS = 4
# These spare the time in which LLVM and ptxas polish each kernel. XLA's passes, whose result is read, still run.
QUICK = {
    "xla_backend_optimization_level": 0,
    "xla_gpu_disable_gpuasm_optimizations": True,
    "xla_llvm_disable_expensive_passes": True,
}
# XLA's GpuTargetConfigProto, with the published figures of the H100 SXM.
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 12 minor: 9 }
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 minor: 0 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 85000000000  memory_bandwidth: 3350000000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""


class AbsentPlacement(Placement):
    """Chooses the back end's operations, layouts and options as for a real device, and sends nothing."""

    @staticmethod
    def of(platform: str, backend: str) -> "AbsentPlacement":
        return AbsentPlacement(SimpleNamespace(platform=platform, compute_capability="9.0"), backend, 1)

    def put_matrix(self, weight: Packed, module: str) -> Any:
        shapes = _packed_shapes(weight) if isinstance(weight, Unread) else weight
        return jax.eval_shape(functools.partial(super().put_matrix, module=module), shapes)

    def _send(self, arrays: Any) -> Any:
        return arrays


@dataclass(frozen=True)
class Call:
    """A program as a function of the weights, the state, which it consumes, and its other arrays."""

    function: Callable[..., Any]
    weights: Any
    state: State
    inputs: tuple[Any, ...]
    tokens: int  # of a row, in one forward
    options: dict[str, Any]  # the compiler's

    def for_h100(self, quick: bool, kernels: Path) -> Any:
        """A `jax.stages.Compiled` that cannot run. Its text and memory analysis are those of XLA's GPU compiler.

        Programs that name the same file of `kernels` compile those that they share only once.
        """
        kept = {"xla_gpu_kernel_cache_file": str(kernels), "xla_gpu_enable_llvm_module_compilation_parallelism": True}
        lowered = self._traced(jax.sharding.SingleDeviceSharding(_h100())).lower()
        return lowered.compile(self.options | kept | (QUICK if quick else {}))

    def for_tpu(self) -> str:
        """The StableHLO, with each kernel lowered to Mosaic. The TPU's own compiler does not run."""
        return self._traced(None).lower(lowering_platforms=("tpu",)).as_text()

    def _traced(self, sharding: Any) -> Any:
        arguments = self.weights, self.state, *self.inputs
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments)
        return jax.jit(self.function, donate_argnums=1).trace(*shapes)


def call_of(model: jitney.Model, placement: Placement, program: str, precision: Any, rows: int, room: int) -> Call:
    """With the shapes that a session gives it. Each row has pages for `room` positions, and chooses greedily."""
    network, ops, tokens = model.network(), placement.ops(precision), min(placement.pass_tokens, room)
    ring = ring_for(DRAFTS) if program == "speculate" else 1
    state = jax.eval_shape(lambda: State.empty(network.state_spec, rows, room, ops.cache_dtype, ring))
    counts, steps = np.zeros(rows, np.int32), np.int32(1)
    if program == "prefill":
        function, inputs = prefill, (np.zeros((rows, tokens), np.int32), counts)
    elif program == "score":
        function = functools.partial(teacher_force, chunk=tokens, head_chunk=max(1, tokens // rows))
        inputs = np.zeros((rows, tokens + 1), np.int32), counts, counts
    elif program == "decode":
        function, inputs, tokens = decode, (_rows(model, rows, room), steps), 1
    else:
        function, tokens = functools.partial(speculate, width=DRAFTS), DRAFTS + 1
        inputs = None, PromptLookup(), Progress.start(_rows(model, rows, room), SpecSettings()), steps
    weights = _placed(model, placement.device.platform, placement.backend)
    return Call(functools.partial(function, network, ops), weights, state, inputs, tokens, placement.compiler_options)


@functools.cache
def _placed(model: jitney.Model, platform: str, backend: str) -> Any:
    return AbsentPlacement.of(platform, backend).put(model.weights)


def _rows(model: jitney.Model, rows: int, room: int) -> Any:
    with jitney.Session(model, device="cpu").batch(1) as batch:
        job: Job = batch.submit([3, 4], max_tokens=1)
        return rows_of([job], rows, room)


def _packed_shapes(weight: Unread) -> Packed:
    """What `pack` would give, from packing one panel of zeros in each layer's type."""
    *experts, rows, columns = weight.shape

    def panel(tensor: Tensor) -> Tensor:
        zeros = np.zeros((PANEL, row_bytes(tensor.type, columns)), np.uint8).view(stored_dtype(tensor.type))
        return Tensor(tensor.name, (PANEL, columns), tensor.type, lambda: zeros)

    def whole(array: np.ndarray) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((len(array), *experts, math.ceil(rows / PANEL), array.shape[-1]), array.dtype)

    return replace(jax.tree.map(whole, pack(list(map(panel, weight.tensors)), narrow=False)), shape=weight.shape)


@functools.cache
def _h100() -> Any:
    return topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1").devices[0]
