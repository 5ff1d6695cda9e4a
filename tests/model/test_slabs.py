"""The device layouts, against the `gguf` package's dequantization."""

import math
from dataclasses import replace

import jax
import numpy as np
import pytest

from jitney.engine.device.transfer import transferred_bytes
from jitney.model.ops.pallas.tiles import slab_reader
from jitney.model.weights.layouts import LAYOUTS
from jitney.model.weights.pack import pack
from jitney.model.weights.slabs import common_layout, lay_out, values
from support.tensors import random_tensor

MIXTURES = [
    "Q4_K Q6_K Q4_K",
    "IQ4_XS Q5_K",
    "Q6_K Q8_0 Q4_1",
    "Q2_K Q3_K",
    "IQ4_NL IQ4_XS",
    "F16 Q4_0",
    "BF16 F16",
    "FP8 Q8_0",
]
QUICK = ["BF16", "Q8_0", "IQ4_NL", "Q4_K Q6_K Q4_K"]


@pytest.mark.parametrize(
    "kinds", [pytest.param(k, marks=() if k in QUICK else pytest.mark.exhaustive) for k in [*LAYOUTS, *MIXTURES]]
)
def test_every_layer_keeps_its_exact_values_and_the_padding_is_zero(kinds):
    columns = 512 if max(LAYOUTS[kind].span for kind in kinds.split()) == 256 else 288
    tensors = [random_tensor(kind, (2, 21, columns), seed) for seed, kind in enumerate(kinds.split())]
    (slabs,) = lay_out(pack(tensors), tile=(8, 256)).parts
    expected = np.zeros((len(tensors), 2, 24, 512), np.float32)
    expected[..., :21, :columns] = [tensor.dense() for tensor in tensors]
    np.testing.assert_array_equal(jax.jit(values)(slabs), expected)


@pytest.mark.parametrize("kinds", ["BF16", pytest.param("Q4_K Q6_K", marks=pytest.mark.exhaustive)])
def test_a_large_layer_is_laid_out_in_pieces(kinds, monkeypatch):
    """Nine panels, two at a time."""
    monkeypatch.setattr("jitney.model.weights.slabs.AT_ONCE", 2 * 16 * 256)
    tensors = [random_tensor(kind, (3, 37, 256), seed) for seed, kind in enumerate(kinds.split())]
    (slabs,) = lay_out(pack(tensors)).parts
    np.testing.assert_array_equal(jax.jit(values)(slabs), [tensor.dense() for tensor in tensors])


@pytest.mark.exhaustive
def test_laying_out_a_large_vocabulary_takes_little_more_memory_than_the_result():
    small = pack([random_tensor("Q6_K", (16, 4096))])
    whole = jax.tree.map(lambda array: jax.ShapeDtypeStruct((1, 8016, array.shape[2]), array.dtype), small)
    memory = jax.jit(lay_out).lower(replace(whole, shape=(128256, 4096))).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2.5 * memory.output_size_in_bytes


@pytest.mark.parametrize(
    ("kinds", "bits"), [("Q8_0", 9), ("Q4_0", 5), ("Q4_K", 4.5), ("Q6_K", 7), ("IQ4_XS", 4.5), ("Q4_K Q6_K", 7)]
)
def test_bits_for_each_weight(kinds, bits):
    shape = (16, 256)
    packed = pack([random_tensor(kind, shape) for kind in kinds.split()])
    arrays = jax.tree.leaves(jax.eval_shape(lay_out, packed))
    assert sum(math.prod(array.shape[1:]) * 32 for array in arrays) == bits * math.prod(shape)
    assert transferred_bytes([packed]) == sum(array.size * 4 for array in arrays)


def test_every_float16_scale_keeps_its_value_in_a_kernel():
    """Real files have subnormal ones. These are Q6_K blocks whose first level and first subscale are 1."""
    scales = np.arange(2**16, dtype=np.uint16).view(np.float16)
    coding, words = common_layout([LAYOUTS["Q6_K"]]), (scales.view(np.uint16).astype(np.int32), np.int32(1))
    read = slab_reader(coding, lambda index: np.int32((1, 0, 2)[index]), words.__getitem__, lambda step: step)
    np.testing.assert_array_equal(read(0), np.where(np.isfinite(scales), scales, np.nan))


def test_a_part_of_a_weight_takes_the_layout_of_the_whole():
    tensor, coding = random_tensor("Q4_K", (16, 256)), common_layout([LAYOUTS["Q4_K"], LAYOUTS["Q6_K"]])
    (slabs,) = lay_out(pack([tensor]), target=coding).parts
    assert slabs.coding == coding
    np.testing.assert_array_equal(jax.jit(values)(slabs)[0], tensor.dense())
