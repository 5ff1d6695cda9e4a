"""A placement on several devices: rows are divided along the mesh's `data` axis, and weights along `model`."""

import math
import re
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import jax
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jitney.engine.device.placement import Placement, place, preferred_device
from jitney.model.errors import JitneyError
from jitney.model.ops.base import Ops, Precision
from jitney.model.ops.mesh import MeshOps, cache_specs
from jitney.model.state import Cache
from jitney.model.weights.packed import Packed
from jitney.model.weights.sharding import DATA, MODEL, distribute, send


@dataclass(frozen=True)
class MeshPlacement(Placement):
    """`device` is this process's first."""

    mesh: Mesh

    @property
    def name(self) -> str:
        return f"{self.device.platform} mesh {DATA}={self.replicas},{MODEL}={self.mesh.shape[MODEL]}"

    @property
    def is_host(self) -> bool:
        return False

    @property
    def replicas(self) -> int:
        return self.mesh.shape[DATA]

    @property
    def processes(self) -> int:
        return len({device.process_index for device in self.mesh.devices.flat})

    def ops(self, precision: Precision) -> Ops:
        local: Any = super().ops(precision)
        return MeshOps(precision, local.accelerator, local=local, mesh=self.mesh)

    def lower(self, function: Any, static: tuple[Hashable, ...], arguments: tuple[Any, ...], **options: Any) -> Any:
        return self.trace(function, static, arguments, **options).lower()

    def trace(self, function: Any, static: tuple[Hashable, ...], arguments: tuple[Any, ...], **options: Any) -> Any:
        """A cache leaves a program divided as it came. Other results are gathered, so that every process has them."""
        everywhere = NamedSharding(self.mesh, PartitionSpec())

        def returned(node: Any) -> Any:
            if not isinstance(node, Cache):
                return everywhere
            return jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), cache_specs(self.mesh, node))

        traced = function.trace(*static, *arguments, **options)
        donated = [any(leaf.donated for leaf in jax.tree.leaves(argument)) for argument in traced.args_info[0]]
        return jax.jit(
            lambda *given: function(*static, *given, **options),
            in_shardings=jax.tree.map(lambda x: getattr(x, "sharding", everywhere), arguments),
            out_shardings=jax.tree.map(returned, traced.out_info, is_leaf=lambda node: isinstance(node, Cache)),
            donate_argnums=[index for index, given in enumerate(donated) if given],
        ).trace(*arguments)

    def _send(self, arrays: Any) -> Any:
        return send(arrays, self.mesh, PartitionSpec())

    def _send_matrix(self, weight: Packed, module: str) -> Packed:
        return distribute(weight, module, self.mesh)


def place_on_mesh(mesh: str, device: Any, backend: str, threads: int | None) -> MeshPlacement:
    """`mesh` is like "data=4,model=2". An axis that it leaves out has size 1."""
    shape = mesh_shape(mesh)
    if backend == "native":
        raise JitneyError("a mesh needs the xla or the pallas back end: the native one runs on a single device")
    if isinstance(device, jax.Device):
        raise JitneyError(f"with a mesh, the device is a kind such as 'gpu', not the single device {device}")
    first = place(device, "xla" if backend == "auto" else backend, threads)
    devices, needed = jax.devices(first.device.platform), math.prod(shape)
    counts = f"the mesh {mesh} has {needed} devices, and JAX finds {len(devices)} of kind {first.device.platform}"
    if needed > len(devices):
        raise JitneyError(counts)
    if needed < len(devices) and jax.process_count() > 1:
        raise JitneyError(f"{counts} in {jax.process_count()} processes: a mesh across processes must use them all")
    if jax.process_count() > 1 and first.device.platform == "cpu":
        # Under JAX 0.12.1, CPU processes wait for each other for ever if their programs record different call stacks.
        jax.config.update("jax_traceback_in_locations_limit", 0)
    try:
        grid = mesh_utils.create_device_mesh(shape, devices[:needed], allow_split_physical_axes=True)
    except (AssertionError, NotImplementedError, ValueError) as error:
        raise JitneyError(f"{counts}, but their links do not form it: {error}") from error
    return MeshPlacement(first.device, first.backend, first.threads, Mesh(grid, (DATA, MODEL), (AxisType.Auto,) * 2))


def sends_weights(device: Any, mesh: str | None) -> bool:
    """Whether a session there keeps a copy of the weights of its own, so that a model for it is best loaded lazily."""
    kind = preferred_device() if device in ("auto", None) else device
    return mesh is not None or getattr(kind, "platform", kind) != "cpu"


def mesh_shape(mesh: str) -> tuple[int, int]:
    axes = [re.fullmatch(rf"\s*({DATA}|{MODEL})\s*=\s*([1-9][0-9]{{0,8}})\s*", axis) for axis in str(mesh).split(",")]
    sizes = {axis[1]: int(axis[2]) for axis in axes if axis}
    if len(sizes) != len(axes):
        raise JitneyError(f"the mesh is {mesh!r}; give the size of {DATA}, {MODEL} or both, as in 'data=4,model=2'")
    return sizes.get(DATA, 1), sizes.get(MODEL, 1)
