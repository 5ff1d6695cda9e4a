"""Compiles ahead of time, so that compiling is timed apart from running and can be done before a turn."""

import time
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

import jax

from jitney.engine.device.kept_programs import kept_program
from jitney.engine.device.placement import Placement


class Programs:
    """Runs jitted functions on one placement. Keywords are static arguments, and so are those in `static`."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self.compile_s = 0.0

    def compile(self, function: Any, *arguments: Any, static: tuple[Hashable, ...] = (), **options: Hashable) -> Any:
        leaves, tree = jax.tree.flatten(arguments)
        shapes = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        entry = _entry(function, self._placement, static, tuple(options.items()), tree, shapes)
        if not entry:
            start = time.perf_counter()
            entry.append(kept_program(self._placement, function, static, arguments, **options))
            self.compile_s += time.perf_counter() - start
        return entry[0]

    def run(self, function: Any, *arguments: Any, **options: Hashable) -> Any:
        """Returns finished results: a device reports its errors only when they are waited for."""
        return jax.block_until_ready(self.compile(function, *arguments, static=(), **options)(*arguments))


@lru_cache(maxsize=256)
def _entry(*key: Hashable) -> list[Callable[..., Any]]:
    """A place for one compiled program, shared by all sessions."""
    return []
