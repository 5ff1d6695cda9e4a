"""Finds the native library and calls its operations through `jax.ffi`."""

import ctypes
import os
from collections.abc import Sequence
from functools import cache
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from jitney.model import ops
from jitney.model.errors import JitneyError

OPERATIONS = (
    *("embed", "linear", "activate", "norm", "rotation", "rotate", "attend", "route", "mix", "convolve", "decay"),
    *("delta_rule", "soft_cap", "log_softmax", "penalize", "truncate", "draw", "excess"),
)
_ABSENT = np.zeros(0, np.int8)


@cache
def library() -> ctypes.CDLL | None:
    """The library, or None if Jitney was installed without a compiler. `JITNEY_LIBRARY` names another build of it."""
    if other := os.environ.get("JITNEY_LIBRARY"):
        return ctypes.CDLL(other)
    # An editable install spreads this package over two folders.
    paths = (Path(folder, "libjitney_kernels.so") for folder in ops.__path__)
    return next((ctypes.CDLL(str(path)) for path in paths if path.is_file()), None)


def instruction_sets() -> tuple[str, ...]:
    """The instruction sets that this processor can run, the fastest last."""
    found = library()
    if found is None:
        raise JitneyError("the native back end is missing: install a C++ compiler and reinstall Jitney")
    found.jitney_instruction_set.restype = ctypes.c_char_p
    return tuple(name.decode() for name in takewhile(bool, map(found.jitney_instruction_set, count())))


def default_instruction_set() -> str:
    """The fastest one, unless `JITNEY_ISA` names another."""
    available = instruction_sets()
    chosen = os.environ.get("JITNEY_ISA") or available[-1]
    if chosen not in available:
        raise JitneyError(f"JITNEY_ISA is {chosen!r}, but this processor runs only {', '.join(available)}")
    return chosen


@cache
def targets() -> dict[str, str]:
    """Registers the handlers with XLA, and gives the name that it knows each operation by."""
    names = {operation: f"jitney_{operation}" for operation in OPERATIONS}
    for name in names.values():
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library(), name)), platform="cpu")
    return names


def call(
    operation: str,
    results: Sequence[jax.ShapeDtypeStruct],
    inputs: Sequence[ArrayLike | None],
    attributes: dict[str, Any],
    in_place: int = 0,
) -> Sequence[Array]:
    """Calls a handler. The last `in_place` results are the memory of the last `in_place` inputs."""
    aliases = {len(inputs) - back: len(results) - back for back in range(1, in_place + 1)}
    typed = {
        name: np.float32(value) if isinstance(value, float) else np.asarray(value, np.int64)[()]
        for name, value in attributes.items()
    }
    handler = jax.ffi.ffi_call(targets()[operation], results, input_output_aliases=aliases)
    return handler(*(_ABSENT if value is None else value for value in inputs), **typed)
