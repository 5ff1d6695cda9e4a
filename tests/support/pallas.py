"""The `pallas` back end's kernels in the interpreter."""

import jax
import pytest

from jitney.model.ops.pallas.ops import PallasOps

needs_gpu_interpreter = pytest.mark.skipif(
    jax.__version_info__ < (0, 12), reason="Mosaic GPU's interpreter needs JAX 0.12, and so Python 3.12"
)
GPU = pytest.param("gpu", marks=[needs_gpu_interpreter, pytest.mark.exhaustive])
PLATFORMS = ["tpu", GPU]


def interpreted(platform, precision="exact"):
    return PallasOps(precision, platform=platform, interpret=True)


def cases(quick, others):
    """Parameters, of which `make test` runs only the `quick` ones."""
    return [*quick, *(pytest.param(*case, marks=pytest.mark.exhaustive) for case in others)]
