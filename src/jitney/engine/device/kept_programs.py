"""Traced programs that last from one run to the next. JAX's own cache starts after tracing, which takes longer."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from jitney.engine.device.placement import Placement
from jitney.model.kept.store import remembered
from jitney.model.ops import library


def kept_program(
    placement: Placement, function: Any, static: tuple[Hashable, ...], arguments: tuple[Any, ...], **options: Hashable
) -> Callable[..., Any] | None:
    """The compiled program, or None if it cannot be kept."""
    name = f"{function.__module__}.{function.__qualname__}"
    if not (placement.keeps_programs and name.startswith("jitney.") and "<" not in name):
        return None
    tree: Any
    leaves, tree = jax.tree.flatten(arguments)

    def export() -> tuple[np.ndarray, list[int], Any]:
        traced = function.trace(*static, *arguments, **options)
        donated = [at for at, leaf in enumerate(jax.tree.leaves(traced.args_info)) if leaf.donated]
        flat = jax.jit(lambda *leaves: jax.tree.leaves(function(*static, *tree.unflatten(leaves), **options)))
        own = [jax.export.DisabledSafetyCheck.custom_call(target) for target in library.targets().values()]
        exported = jax.export.export(flat, platforms=["cpu"], disabled_checks=own)(*leaves)
        return np.frombuffer(exported.serialize(), np.uint8), donated, jax.tree.map(lambda _: 0, traced.out_info)

    shapes = tree.unflatten([(leaf.shape, leaf.dtype) for leaf in leaves])
    settings = {key: repr(value) for key, value in sorted(jax.config.values.items())}
    found = remembered((name, static, options, shapes, settings, library.instruction_sets()), export, lambda: None)
    if found is None:
        return None
    serialized, donated, results = found
    library.targets()
    call = jax.jit(jax.export.deserialize(bytearray(serialized)).call, donate_argnums=donated)
    compiled = placement.lower(call, (), tuple(leaves)).compile()
    structure: Any = jax.tree.structure(results)
    return lambda *arguments: structure.unflatten(compiled(*jax.tree.leaves(arguments)))
