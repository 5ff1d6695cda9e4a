"""Where a session's arrays live, and which back end computes on them."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

import jax
import numpy as np

from jitney.engine.buckets import ACCELERATOR_CHUNK, CPU_CHUNK
from jitney.engine.device.transfer import transfer
from jitney.model.cores import default_threads
from jitney.model.errors import JitneyError
from jitney.model.network import Weights
from jitney.model.ops import library
from jitney.model.ops.base import Ops, Precision
from jitney.model.ops.native import NativeOps
from jitney.model.ops.pallas.ops import pallas_ops
from jitney.model.ops.xla import XlaOps
from jitney.model.weights.pack import pack, pack_array
from jitney.model.weights.packed import Packed, is_packed
from jitney.model.weights.unread import Unread

DEVICES = ("auto", "cpu", "gpu", "tpu")
BACKENDS = ("auto", "native", "pallas", "xla")
MOST_THREADS = 256
# Autotuning picks a GPU's kernels by timing them, so two runs may sum in different orders. Without it XLA's own matmuls
# get the smallest tile, so they are left to cuBLAS. Merging the products of one input would copy their weights.
GPU_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False, "xla_gpu_dot_merger_threshold_mb": 0}
LEAST_APART = 1 << 21  # values in a matrix. Copying a smaller one costs about as much as a launch.
NO_KERNELS = "Jitney was installed without a C++ compiler, so it uses the xla back end, which is much slower on a CPU"


@dataclass(frozen=True)
class Placement:
    """One device, and a back end for it."""

    device: Any
    backend: str
    threads: int

    @property
    def name(self) -> str:
        return self.device.platform if self.device.id == 0 else f"{self.device.platform}:{self.device.id}"

    @property
    def is_host(self) -> bool:
        """Whether this is the CPU that everything else is judged against and falls back to."""
        return self.device == host_device()

    @property
    def replicas(self) -> int:
        """How many copies of the model share the rows of a batch."""
        return 1

    @property
    def processes(self) -> int:
        return 1

    @property
    def pass_tokens(self) -> int:
        """How many tokens a forward needs to be bound by arithmetic rather than by reading the weights."""
        return self.replicas * (CPU_CHUNK if self.device.platform == "cpu" else ACCELERATOR_CHUNK)

    @property
    def compiler_options(self) -> dict[str, Any]:
        return GPU_OPTIONS if self.device.platform == "gpu" else {}

    @property
    def keeps_programs(self) -> bool:
        """Whether compiled programs are kept for later runs, which works for one CPU device."""
        return type(self) is Placement and self.backend == "native"

    def ops(self, precision: Precision) -> Ops:
        if self.backend == "native":
            return NativeOps(precision, self.threads)
        if self.backend == "pallas":
            return pallas_ops(precision, self.device)
        return XlaOps(precision, accelerator=self.device.platform != "cpu")

    def lower(self, function: Any, static: tuple[Hashable, ...], arguments: tuple[Any, ...], **options: Any) -> Any:
        with jax.default_device(self.device):
            return function.lower(*static, *arguments, **options)

    def put(self, weights: Weights) -> Weights:
        """The weights on the device, each matrix in the layout of its back end."""
        ops = self.ops("exact")

        def one(path: tuple[Any, ...], leaf: Any) -> Any:
            if path[-1].key != "kernel":
                return self._send(leaf)
            if not isinstance(leaf, Packed):
                if ops.reads_panels and ops.uses_xla_matmul:
                    return self._send(leaf)
                leaf = pack_array(np.asarray(leaf) if path[0].key == "blocks" else np.asarray(leaf)[None])
            return self.put_matrix(leaf, path[-2].key)

        placed = jax.tree.map_with_path(one, weights, is_leaf=is_packed)
        return jax.block_until_ready(placed)

    def put_matrix(self, weight: Packed, module: str) -> Any:
        ops = self.ops("exact")
        if ops.reads_panels:
            return self._send(pack(weight.tensors) if isinstance(weight, Unread) else weight)
        # XLA would copy a layer out of its stack at every step. It gathers experts in place.
        large = len(weight.shape) == 2 and len(weight.places) > 1 and math.prod(weight.shape) >= LEAST_APART
        apart = large and self.device.platform == "gpu" and ops.uses_xla_matmul
        return transfer(weight, ops, partial(self._send_matrix, module=module), apart)

    def read(self, results: Any) -> Any:
        return jax.tree.map(np.asarray, results)

    def _send(self, arrays: Any) -> Any:
        return jax.device_put(arrays, self.device)

    def _send_matrix(self, weight: Packed, module: str) -> Packed:
        return self._send(weight)


def host_device() -> Any:
    return _first_device("cpu")


def preferred_device() -> Any:
    return _first_device(None)


def place(device: Any, backend: str, threads: int | None) -> Placement:
    """`device` is one of DEVICES or a `jax.Device`."""
    if backend not in BACKENDS:
        raise JitneyError(f"the back end is {backend!r}; the choices are {', '.join(BACKENDS)}")
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= MOST_THREADS):
        raise JitneyError(f"threads is {threads!r}; it must be from 1 to {MOST_THREADS}")
    found = _find("cpu" if device == "auto" and backend == "native" else device)
    if backend == "auto":
        backend = "native" if found == host_device() and library.library() else "xla"
    if backend == "native":
        if found.platform != "cpu":
            raise JitneyError(f"the native back end runs only on the CPU, not on {found.platform}: use the xla one")
        library.default_instruction_set()
    if backend == "pallas":
        pallas_ops("exact", found)  # refuses a GPU that its kernels are not written for
    return Placement(found, backend, threads or default_threads())


def fallback_backend(asked: str) -> str:
    """A CPU only interprets the pallas kernels, which would take hours."""
    return "auto" if asked == "pallas" else asked


def check_precision(precision: str | None) -> None:
    if precision is not None and precision not in get_args(Precision):
        raise JitneyError(f"the precision is {precision!r}; the choices are {', '.join(get_args(Precision))}")


def _find(device: Any) -> Any:
    if isinstance(device, jax.Device):
        return device
    if device not in DEVICES:
        raise JitneyError(f"the device is {device!r}; the choices are {', '.join(DEVICES)}")
    return preferred_device() if device == "auto" else _first_device(device)


def _first_device(platform: str | None) -> Any:
    try:
        return jax.local_devices(backend=platform)[0]
    except (RuntimeError, AssertionError) as error:  # JAX asserts when it has skipped every platform that is allowed
        message = f"JAX finds no {platform or 'usable'} device: {str(error) or 'no platform started'}"
        allowed = jax.config.jax_platforms  # type: ignore[attr-defined]
        if allowed and "cpu" not in allowed.split(","):
            message += f". Jitney needs the CPU beside any accelerator: set JAX_PLATFORMS={allowed},cpu"
        raise JitneyError(message) from error
