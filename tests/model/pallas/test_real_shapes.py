"""The kernels at real models' sizes, lowered: Mosaic checks their layouts, and on a GPU their shared memory."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shape

from jitney.model.ops.base import DeltaInputs, Place
from jitney.model.ops.pallas.ops import PallasOps
from jitney.model.state import PoolSpec, State, StateSpec
from jitney.model.weights.pack import pack
from support.pallas import cases
from support.tensors import random_tensor

pytestmark = pytest.mark.parametrize("platform", ["gpu", "tpu"])
LIVE = Shape((32, 5), bool)


def floats(*shape):
    return Shape((*LIVE.shape, *shape), jnp.float32)


def assert_lowers(platform, function, *arguments):
    lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda" if platform == "gpu" else "tpu",))
    assert ("mosaic_gpu" if platform == "gpu" else "tpu_custom_call") in lowered.as_text()


@pytest.mark.parametrize(
    ("heads", "groups", "size", "latent", "precision"),
    cases(
        [(32, 8, 128, 0, "exact")],
        [
            *[(heads, 1, size, 0, "exact") for heads, size in ((71, 64), (1, 80), (1, 96), (8, 256))],
            (32, 4, 512, 0, "fast"),
            (128, 1, 576, 512, "exact"),
            (40, 1, 288, 256, "fast"),
        ],
    ),
)
def test_attention(platform, heads, groups, size, latent, precision):
    ops, spec = PallasOps(precision, platform=platform), PoolSpec("pool", 2, groups, size, 0 if latent else size)
    state = jax.eval_shape(lambda: State.empty(StateSpec((spec,)), 32, 4096, ops.cache_dtype))

    def attend(q, k, state, live):
        return ops.attend(q, k, None if latent else k, state, Place("pool", 1), live, scale=0.1, value_size=latent)

    assert_lowers(platform, attend, floats(heads, size), floats(groups, size), state, LIVE)


@pytest.mark.parametrize(
    ("kind", "columns", "precision"),
    cases([("Q8_0", 896, "fast")], [("MXFP4", 2880, "fast"), ("Q6_K", 28672, "exact"), ("F16", 576, "exact")]),
)
def test_matmul(platform, kind, columns, precision):
    ops = PallasOps(precision, platform=platform)
    weight = jax.eval_shape(ops.lay_out, pack([random_tensor(kind, (200, columns))]))
    assert_lowers(platform, ops.linear, floats(columns), weight, LIVE)


@pytest.mark.exhaustive
def test_reductions(platform):
    ops, inputs = PallasOps(platform=platform), DeltaInputs(*[floats(32, 128)] * 3, *[floats(32)] * 2)
    assert_lowers(platform, partial(ops.recur, each=True), Shape((32, 32, 128, 128), jnp.float32), inputs)
    assert_lowers(platform, ops.log_softmax, floats(151936), LIVE)
