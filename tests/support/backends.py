"""The back ends that this installation can test."""

import pytest

from jitney.model.ops import library
from jitney.model.ops.native import NativeOps
from jitney.model.ops.xla import XlaOps

needs_native = pytest.mark.skipif(library.library() is None, reason="installed without a C++ compiler")
FASTEST = "native" if library.library() else "xla"
INSTRUCTION_SETS = library.instruction_sets() if library.library() else ()
BACKENDS = ["xla", pytest.param("native", marks=needs_native)]
# The xla back end, and the native one on every instruction set of this processor.
IMPLEMENTATIONS = ["xla", *INSTRUCTION_SETS]


def make_ops(implementation, precision="exact", threads=2):
    if implementation == "xla":
        return XlaOps(precision)
    if implementation == "native":
        return NativeOps(precision, threads)
    return NativeOps(precision, threads, implementation)
