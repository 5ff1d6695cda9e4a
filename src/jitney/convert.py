"""Converts a model to a GGUF file that llama.cpp runs too."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
from gguf import GGMLQuantizationType as Type

from jitney.model.convertible import convertible
from jitney.model.errors import JitneyError
from jitney.model.files.checkpoint import Checkpoint, Tensor
from jitney.model.files.gguf_writer import write_gguf
from jitney.model.files.locate import locate
from jitney.model.files.tensor_types import FLOAT_TYPES, stored_dtype
from jitney.model.heads.mtp import with_mtp
from jitney.model.loading import open_checkpoint
from jitney.model.plan import configured
from jitney.model.text.export import gguf_vocabulary

FILE_TYPES = {
    "f32": gguf.LlamaFileType.ALL_F32,
    "f16": gguf.LlamaFileType.MOSTLY_F16,
    "bf16": gguf.LlamaFileType.MOSTLY_BF16,
    "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
    "q4_0": gguf.LlamaFileType.MOSTLY_Q4_0,
}
_HALF = float(np.finfo(np.float16).max)
# A quantized block's scale is a float16.
_LARGEST = {
    Type.F16: _HALF,
    Type.BF16: float(ml_dtypes.finfo(ml_dtypes.bfloat16).max),
    Type.Q8_0: 127 * _HALF,
    Type.Q4_0: 8 * _HALF,
}
# Matrices that llama.cpp's converter leaves in float32, as it does vectors and all that is not named ".weight".
_ALWAYS_F32 = (
    "_norm.weight",
    "ffn_gate_inp.weight",
    "ffn_gate_inp_shexp.weight",
    "position_embd.weight",
    "conv1d.weight",
    "conv.weight",
)
_PIECE_VALUES = 1 << 16


@dataclass(frozen=True)
class Conversion:
    path: Path
    notices: tuple[str, ...]


def convert(
    model: str | Path, out: str | Path, type: str = "f16", progress: Callable[[int, int], None] | None = None
) -> Conversion:
    """Writes `out` whole or not at all. `progress` receives the bytes of tensors written and their total."""
    if type not in FILE_TYPES:
        raise JitneyError(f"cannot convert to {type!r}. The types are {', '.join(FILE_TYPES)}.")
    source, out, wanted = locate(model), Path(out).expanduser(), Type[type.upper()]
    checkpoint = open_checkpoint(source)
    _check_destination(out, source, checkpoint)
    notices = list(convertible(checkpoint))
    if source.is_dir():
        checkpoint = with_mtp(checkpoint, source, configured(checkpoint)[0], notices.append)

    metadata = checkpoint.metadata | {
        "general.file_type": int(FILE_TYPES[type]),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }
    if source.is_dir():
        metadata |= gguf_vocabulary(source, checkpoint.tensors["token_embd.weight"].shape[0], notices.append)
    tensors = [_converted(name, tensor, wanted) for name, tensor in checkpoint.tensors.items()]
    done, total = 0, sum(tensor.nbytes for tensor in tensors)

    def written(tensor: Tensor) -> None:
        nonlocal done
        done += tensor.nbytes
        if progress:
            progress(done, total)

    write_gguf(out, metadata, tensors, written)
    return Conversion(out, (*notices, *_notices(checkpoint, tensors, wanted)))


def _check_destination(out: Path, source: Path, checkpoint: Checkpoint) -> None:
    if not out.exists():
        return
    if not out.is_file():
        raise JitneyError(f"cannot write {out}: it is not a regular file")
    inputs = [
        *checkpoint.files,
        *source.glob("*.json"),
        *source.glob("*.model"),
        *source.glob("*.jinja"),
        source / "merges.txt",
    ]
    if any(file.exists() and out.samefile(file) for file in inputs):
        raise JitneyError(f"{out} is part of the model being converted: choose another name")


def _converted(name: str, tensor: Tensor, wanted: Type) -> Tensor:
    if len(tensor.shape) < 2 or not name.endswith(".weight") or name.endswith(_ALWAYS_F32):
        kind = Type.F32
    else:
        kind = Type.F16 if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted
    return Tensor(name, tensor.shape, kind, tensor.read if kind == tensor.type else partial(_encode, tensor, kind))


def _encode(tensor: Tensor, kind: Type) -> np.ndarray:
    result = np.empty(gguf.quant_shape_to_byte_shape(tensor.shape, kind), np.uint8)
    rows, read = result.reshape(-1, result.shape[-1]), tensor.dense_rows()
    step = max(1, _PIECE_VALUES // tensor.shape[-1])
    for start in range(0, len(rows), step):
        piece = rows[start : start + step]
        values = read(start, start + len(piece)).reshape(1, -1)
        if kind in _LARGEST and not (peak := np.abs(values).max()) <= _LARGEST[kind]:
            remedy = "Convert to bf16 or f32." if np.isfinite(peak) else "The model is damaged."
            raise JitneyError(f"tensor {tensor.name!r} has a value of size {peak:g}, beyond {kind.name}. {remedy}")
        with np.errstate(all="ignore"):  # A block too small to invert gets the scale 0, whatever its codes.
            piece[...] = gguf.quants.quantize(values, kind).view(np.uint8).reshape(piece.shape)
    return result.view(stored_dtype(kind))


def _notices(checkpoint: Checkpoint, tensors: list[Tensor], wanted: Type) -> tuple[str, ...]:
    notices = []
    if halves := [tensor.name for tensor in tensors if tensor.type not in (wanted, Type.F32)]:
        notices.append(
            f"{len(halves)} of the tensors, such as {halves[0]}, are F16: "
            f"their rows do not divide into {wanted.name}'s blocks"
        )
    changed = {checkpoint.tensors[tensor.name].type for tensor in tensors} - {wanted, *FLOAT_TYPES}
    if changed and wanted not in FLOAT_TYPES:
        names = ", ".join(sorted(kind.name for kind in changed))
        notices.append(f"the model was already quantized ({names}), so converting its original would lose less")
    return tuple(notices)
