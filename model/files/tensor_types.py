"""The types that a tensor's values are stored in: GGUF's, and a few more for the hub's quantized checkpoints."""

from dataclasses import dataclass

import gguf
import numpy as np
from gguf import GGMLQuantizationType
from jaxtyping import Float32

FLOAT_TYPES = (GGMLQuantizationType.F32, GGMLQuantizationType.F16, GGMLQuantizationType.BF16)
# The gguf package has a class, named after the type, for each type that it can dequantize.
SUPPORTED_TYPES = tuple(kind for kind in GGMLQuantizationType if kind in FLOAT_TYPES or hasattr(gguf.quants, kind.name))


@dataclass(frozen=True)
class HubType:
    """A type that GGUF lacks. As in GGUF, a row is whole blocks, each of so many `values` in so many `bytes`."""

    name: str
    values: int
    bytes: int


# A float32 scale, then 32 codes in E4M3. A value is code * scale.
FP8 = HubType("FP8", 32, 36)
# A float32 scale whose lowest byte is the zero point instead, then 32 codes as in Q4_0.
# A value is (code - zero) * scale.
INT4 = HubType("INT4", 32, 20)
# A matrix of either kind whose scales do not fit those blocks. Its bytes are its float32 values.
IRREGULAR_FP8, IRREGULAR_INT4 = HubType("irregular FP8", 1, 4), HubType("irregular INT4", 1, 4)

TensorType = GGMLQuantizationType | HubType


def row_bytes(kind: TensorType, columns: int) -> int:
    values, size = (kind.values, kind.bytes) if isinstance(kind, HubType) else gguf.GGML_QUANT_SIZES[kind]
    return columns // values * size


def stored_dtype(kind: TensorType) -> np.dtype:
    """The type of the array that `Tensor.read` gives."""
    if kind == GGMLQuantizationType.BF16:
        import ml_dtypes  # It can take seconds to import, which a tokenizer should not wait for.

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype({"F32": np.float32, "F16": np.float16}.get(kind.name, np.uint8))


def to_float32(stored: np.ndarray, kind: TensorType) -> Float32[np.ndarray, "..."]:
    if kind in FLOAT_TYPES:
        return stored.astype(np.float32, copy=False)
    with np.errstate(all="ignore"):  # A damaged scale is reported where the model's output is checked.
        if not isinstance(kind, HubType):
            return gguf.quants.dequantize(stored, kind)
        blocks = np.ascontiguousarray(stored).reshape(-1, kind.bytes)
        scales, codes = blocks[:, :4].view(np.uint32), blocks[:, 4:]
        if kind == FP8:
            values = from_e4m3(codes) * scales.view(np.float32)
        elif kind == INT4:
            levels = np.concatenate([codes & 15, codes >> 4], axis=1, dtype=np.float32) - blocks[:, :1]
            values = levels * (scales >> 8 << 8).view(np.float32)
        else:
            values = blocks.view(np.float32)
        return values.reshape(*stored.shape[:-1], -1)


def from_e4m3(codes: np.ndarray) -> Float32[np.ndarray, "..."]:
    import ml_dtypes

    return np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)[codes]
