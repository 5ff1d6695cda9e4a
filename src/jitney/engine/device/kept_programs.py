"""Compiled programs that last from one run to the next. JAX's own cache starts after tracing, which takes longer."""

import copyreg
import os
import threading
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jaxlib
import numpy as np
from jax.experimental.compilation_cache.compilation_cache import reset_cache
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jaxlib.xla_client import get_topology_for_devices

from jitney.engine.device.placement import Placement
from jitney.model.kept.store import remembered
from jitney.model.ops import library

# Serializing is experimental in JAX, and has broken before. A release that it has not been tried on uses JAX's cache.
_TRIED = jax.__version_info__ < (0, 13)
_switching = threading.Lock()
# JAX 0.12 compares this singleton by identity, so it must be stored by name.
if (_layout := getattr(jax.core.ShapedArray((), np.float32), "layout", None)) is not None:
    copyreg.pickle(type(_layout), lambda _: "AutoLayout")


def kept_program(
    placement: Placement, function: Any, static: tuple[Hashable, ...], arguments: tuple[Any, ...], **options: Hashable
) -> Callable[..., Any]:
    """The compiled program: an earlier run's, if there is one."""
    fresh: list[Any] = []

    def serialized() -> tuple[np.ndarray, Any]:
        fresh.append(_compiled_afresh(placement.lower(function, static, arguments, **options)))
        code, _, results = serialize(fresh[0])
        return np.frombuffer(code, np.uint8), results.unflatten([0] * results.num_leaves)

    name, found = f"{function.__module__}.{function.__qualname__}", None
    if _TRIED and placement.keeps_programs and name.startswith("jitney.") and "<" not in name:
        shapes = jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), arguments)
        found = remembered((name, static, options, shapes, _compiler(placement.device)), serialized, lambda: None)
    if fresh:
        return fresh[0]
    if found is None:
        return placement.lower(function, static, arguments, **options).compile(placement.compiler_options or None)
    code, results = found
    library.targets()
    trees = jax.tree.structure((arguments, {})), jax.tree.structure(results)
    return deserialize_and_load(code.tobytes(), *trees, placement.device.client, [placement.device])


def _compiler(device: Any) -> Any:
    """What else decides the machine code. The topology has the processor's features, for a folder that hosts share."""
    settings = {key: repr(value) for key, value in sorted(jax.config.values.items())}
    processor = device.id, get_topology_for_devices([device]).fingerprint(), library.instruction_sets()
    return jaxlib.__version__, os.environ.get("XLA_FLAGS"), settings, processor


def _compiled_afresh(lowered: Any) -> Any:
    """A program that came out of JAX's cache loses its kernels when it is serialized again."""
    with _switching:
        enabled = jax.config.values["jax_enable_compilation_cache"]
        try:
            _use_jax_cache(False)
            return lowered.compile({"xla_embed_ir_in_executable": False})  # any option passes JAX's cache in memory by
        finally:
            _use_jax_cache(enabled)


def _use_jax_cache(enabled: bool) -> None:
    jax.config.update("jax_enable_compilation_cache", enabled)
    reset_cache()
