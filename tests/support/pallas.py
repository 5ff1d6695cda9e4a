"""The `pallas` back end's kernels in the interpreter."""

import os

import jax
import pytest

from jitney.model.ops.pallas.ops import PallasOps

needs_gpu_interpreter = pytest.mark.skipif(
    jax.__version_info__ < (0, 12), reason="Mosaic GPU's interpreter needs JAX 0.12, and so Python 3.12"
)
GPU = pytest.param("gpu", marks=[needs_gpu_interpreter, pytest.mark.exhaustive])
PLATFORMS = ["tpu", GPU]
ALL = os.environ.get("JITNEY_TEST_PALLAS") == "all"


def interpreted(platform, precision="exact"):
    return PallasOps(precision, platform=platform, interpret=True)


def cases(quick, others):
    """Parameters, of which `make test` runs only the `quick` ones."""
    return [*quick, *(pytest.param(*case, marks=pytest.mark.exhaustive) for case in others)]


def sampled_unless_all(others, *sample):
    """Exhaustive parameters, of which the `others` run only with `JITNEY_TEST_PALLAS=all`."""
    chosen = dict.fromkeys([*sample, *(others if ALL else ())])
    unasked = pytest.param(None, marks=pytest.mark.skip(reason="slow: set JITNEY_TEST_PALLAS=all"))
    return cases([], [case if isinstance(case, tuple) else (case,) for case in chosen]) or [unasked]
