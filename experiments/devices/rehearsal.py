"""Compiles a measurement's programs ahead of it, side by side, with no weights on the device.

A session compiles one program after another, and on a GPU `xla` takes most of a minute for each at the 8B shape.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest import mock

import jax
import numpy as np
from devices.programs import AbsentPlacement

from jitney.decode.rows import Rows
from jitney.engine.device import programs
from jitney.engine.device.placement import Placement
from jitney.model.state import Cache


def keep_programs(folder: str) -> AbstractContextManager:
    """Within it, programs go to the folder and come from it, under keys that depend on nothing but their shapes."""
    lower = Placement.lower

    def by_shape(placement: Placement, function: Any, static: Any, arguments: Any, **options: Any) -> Any:
        sharding = jax.sharding.SingleDeviceSharding(placement.device)
        return lower(placement, function, static, _absent(arguments, sharding), **options)

    jax.config.update("jax_enable_compilation_cache", True)
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_traceback_in_locations_limit", 0)  # or a Mosaic kernel differs for each caller
    return mock.patch.object(Placement, "lower", by_shape)


def rehearse(actions: Iterable[Callable[[], object]]) -> None:
    """Calls each, on sessions whose programs go into JAX's cache and return ones instead of running."""
    put, compiling = Placement.put, []

    def absent_weights(placement: Placement, weights: Any) -> Any:
        return put(AbsentPlacement(placement.device, placement.backend, placement.threads), weights)

    def pretend(placement: Placement, function: Any, static: Any, arguments: Any, **options: Any) -> Any:
        lowered = placement.lower(function, static, arguments, **options)
        compiling.append(pool.submit(lowered.compile, placement.compiler_options or None))
        return partial(_made_up, lowered.out_info)

    with (
        ThreadPoolExecutor() as pool,
        mock.patch.object(Placement, "put", absent_weights),
        mock.patch.object(programs, "kept_program", pretend),
    ):
        for action in actions:
            action()
    for each in compiling:
        each.result()


def _made_up(results: Any, *arguments: Any) -> Any:
    """Rows come back as they went in, and the record of a burst then gives each one more token."""

    def stand_in(node: Any) -> Any:
        if isinstance(node, Rows):
            return next(argument for argument in arguments if isinstance(argument, Rows))
        return _absent(node) if isinstance(node, Cache) else np.ones(node.shape, node.dtype)

    return jax.tree.map(stand_in, results, is_leaf=lambda node: isinstance(node, Cache | Rows))


def _absent(arrays: Any, sharding: Any = None) -> Any:
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding), arrays)
