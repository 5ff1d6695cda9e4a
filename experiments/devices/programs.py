"""A session's four programs, compiled for a device that is not there."""

import functools
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jitney
from jitney.decode.loop import decode, prefill
from jitney.decode.scoring import teacher_force
from jitney.engine.device.mesh import MeshPlacement, mesh_shape
from jitney.engine.device.placement import Placement
from jitney.engine.generation.job import Job
from jitney.engine.generation.rows import rows_of
from jitney.model.files.checkpoint import Tensor
from jitney.model.files.tensor_types import row_bytes, stored_dtype
from jitney.model.ops.mesh import cache_specs
from jitney.model.state import Cache, State
from jitney.model.weights.layouts import PANEL
from jitney.model.weights.pack import pack
from jitney.model.weights.packed import Packed
from jitney.model.weights.sharding import DATA, MODEL, Divided, divide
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

    def put_matrix(self, weight: Packed, module: str) -> Any:
        shapes = _packed_shapes(weight) if isinstance(weight, Unread) else weight
        return jax.eval_shape(functools.partial(super().put_matrix, module=module), shapes)

    def sharding(self, node: Any) -> Any:
        """That of an array, or a tree of them for a `Divided` weight or a `Cache`."""
        device = jax.sharding.SingleDeviceSharding(*_h100s(1)) if self.device.platform == "gpu" else None
        return jax.tree.map(lambda _: device, node)

    def trace(self, function: Any, static: tuple[Any, ...], arguments: tuple[Any, ...], **options: Any) -> Any:
        return function.trace(*static, *arguments, **options)

    def _send(self, arrays: Any) -> Any:
        return arrays


class AbsentMesh(AbsentPlacement, MeshPlacement):
    trace = MeshPlacement.trace

    def sharding(self, node: Any) -> Any:
        specs = cache_specs(self.mesh, node) if isinstance(node, Cache) else getattr(node, "specs", PartitionSpec)()
        return jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), specs)

    def _send_matrix(self, weight: Packed, module: str) -> Packed:
        return divide(weight, module, self.mesh)


@functools.cache
def absent(platform: str, backend: str, mesh: str | None) -> AbsentPlacement:
    """A mesh of TPUs is lowered for as one of CPUs, of which JAX must have enough."""
    device = _Device(platform)
    if mesh is None:
        return AbsentPlacement(device, backend, 1)
    shape = mesh_shape(mesh)
    devices = _h100s(math.prod(shape)) if platform == "gpu" else jax.devices("cpu")[: math.prod(shape)]
    return AbsentMesh(device, backend, 1, Mesh(np.reshape(devices, shape), (DATA, MODEL)))


@dataclass(frozen=True)
class _Device:
    platform: str
    compute_capability: str = "9.0"


@dataclass(frozen=True)
class Call:
    """A program with its arguments, of which only the shapes and shardings exist."""

    placement: AbsentPlacement
    traced: Any
    weights: Any
    state: State
    tokens: int  # of a row, in one forward

    def for_h100(self, quick: bool, kernels: Path) -> Any:
        """A `jax.stages.Compiled` that cannot run. Its text and memory analysis are those of XLA's GPU compiler.

        Programs that name the same file of `kernels` compile those that they share only once.
        """
        kept = {"xla_gpu_kernel_cache_file": str(kernels), "xla_gpu_enable_llvm_module_compilation_parallelism": True}
        return self.traced.lower().compile(self.placement.compiler_options | kept | (QUICK if quick else {}))

    def for_tpu(self) -> str:
        """The StableHLO, with each kernel lowered to Mosaic. The TPU's own compiler does not run."""
        return self.traced.lower(lowering_platforms=("tpu",)).as_text()


def call_of(
    model: jitney.Model, placement: AbsentPlacement, program: str, precision: Any, rows: int, room: int
) -> Call:
    """With the shapes that a session gives it. Each copy of the model has `rows`, with pages for `room` positions.

    They choose greedily.
    """
    network, ops, replicas = model.network(), placement.ops(precision), placement.replicas
    tokens, ring = min(placement.pass_tokens // replicas, room), ring_for(DRAFTS) if program == "speculate" else 1
    options, head_chunk, rows = {}, max(1, tokens // rows), rows * replicas
    state = jax.eval_shape(lambda: State.empty(network.state_spec, rows, room, ops.cache_dtype, ring))
    counts, steps = np.zeros(rows, np.int32), np.int32(1)
    if program == "prefill":
        function, inputs = prefill, (np.zeros((rows, tokens), np.int32), counts)
    elif program == "score":
        function, inputs = teacher_force, (np.zeros((rows, tokens + 1), np.int32), counts, counts)
        options = {"chunk": tokens, "head_chunk": head_chunk}
    elif program == "decode":
        function, inputs, tokens = decode, (_rows(model, rows, room), steps), 1
    else:
        function, options, tokens = speculate, {"width": DRAFTS}, DRAFTS + 1
        inputs = None, PromptLookup(), Progress.start(_rows(model, rows, room), SpecSettings()), steps

    def abstract(node: Any) -> Any:
        return jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            node,
            placement.sharding(node),
        )

    arguments = _placed(model, placement), replace(state, replicas=replicas), *inputs
    arguments = jax.tree.map(abstract, arguments, is_leaf=lambda node: isinstance(node, Cache | Divided))
    return Call(placement, placement.trace(function, (network, ops), arguments, **options), *arguments[:2], tokens)


@functools.cache
def _placed(model: jitney.Model, placement: Placement) -> Any:
    return placement.put(model.weights)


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
def _h100s(count: int) -> list[Any]:
    return topologies.get_topology_desc(platform="cuda", target_config=H100, topology=f"1x1x{count}").devices
