"""Random tensors of every type."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType

from jitney.model.files.checkpoint import Tensor
from jitney.model.files.tensor_types import FLOAT_TYPES, FP8, INT4, stored_dtype

# Where a block keeps its float16 scales, in bytes, for the types that do not start with their only one.
_SCALES_AT = {
    "Q4_1": (0, 2),
    "Q5_1": (0, 2),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
    "TQ1_0": (52,),
    "TQ2_0": (64,),
}


def _type(name):
    return {"FP8": FP8, "INT4": INT4}.get(name) or GGMLQuantizationType[name]


def _hub_blocks(kind, count, rng):
    blocks = rng.integers(0, 256, (count, kind.bytes), np.uint8)
    scales = rng.uniform(0.5, 1.5, (count, 1)) * rng.choice([-1, 1], (count, 1))
    if kind == FP8:
        blocks[blocks & 0x7F == 0x7F] = 0  # NaN
        blocks[:, :4] = (scales / 100).astype(np.float32).view(np.uint8)
    else:
        blocks[:, 1:4] = (scales / 6).astype(np.float16).astype(np.float32).view(np.uint8)[:, 1:]
        blocks[:, 0] &= 15
    return blocks


def tensor_of(array, type_name, shape=None, name="weight"):
    """Wraps stored values, or stored blocks and their logical `shape`."""
    return Tensor(name, tuple(shape or array.shape), _type(type_name), lambda: array)


def random_tensor(type_name, shape, seed=0):
    """Random blocks, so that every bit matters, with scales of both signs that give weights of about unit size."""
    kind, rng = _type(type_name), np.random.default_rng(seed)
    if kind in FLOAT_TYPES:
        return tensor_of(rng.standard_normal(shape, np.float32).astype(stored_dtype(kind)), type_name)
    if kind in (FP8, INT4):
        return tensor_of(_hub_blocks(kind, np.prod(shape) // 32, rng).reshape(*shape[:-1], -1), type_name, shape)

    stored = rng.integers(0, 256, gguf.quant_shape_to_byte_shape(shape, kind), np.uint8)
    blocks = stored.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
    if type_name == "MXFP4":
        blocks[:, 0] = rng.integers(124, 128, len(blocks))
        return tensor_of(stored, type_name, shape)
    places = _SCALES_AT.get(type_name, (0,))
    scales = rng.uniform(0.5, 1.5, (len(places), len(blocks), 1)) * rng.choice([-1, 1], (len(places), len(blocks), 1))

    def set_scales(factor):
        for at, values in zip(places, scales, strict=True):
            blocks[:, at : at + 2] = (values * factor).astype(np.float16).view(np.uint8)

    set_scales(1)
    set_scales(1 / gguf.quants.dequantize(blocks[:256], kind).std())
    return tensor_of(stored, type_name, shape)
