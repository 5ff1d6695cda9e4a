"""The hub's quantized checkpoints. Each matrix is stored as several arrays, and presented as one tensor.

It has the name that the unquantized model gives it, and a row for each output. Which matrices are quantized is read
from the arrays, so the settings that list modules need no applying.
"""

from collections.abc import Callable
from typing import Any

from jitney.model.files.checkpoint import Tensor
from jitney.model.files.quantized import compressed_tensors, fp8, int4, mxfp4
from jitney.model.files.quantized.parts import Parts, ignore, refuse_unread, section
from jitney.model.files.safetensors_file import StoredArray, float_tensors
from jitney.model.metadata import Metadata

_METHODS: dict[str, Callable[[Metadata, Parts], list[Tensor]]] = {
    "awq": int4.awq,
    "compressed-tensors": compressed_tensors.matrices,
    "fbgemm_fp8": fp8.fbgemm,
    "fp8": fp8.fine_grained,
    "gptq": int4.gptq,
    "mxfp4": mxfp4.matrices,
}
# These list modules, or choose among transformers' own kernels.
_WITHOUT_EFFECT = ("modules_to_not_convert", "modules_to_convert", "ignored_layers", "dequantize", "backend")


def assemble(
    config: dict[str, Any], arrays: dict[str, StoredArray], source: str
) -> tuple[dict[str, Tensor], tuple[str, ...]]:
    """A folder's tensors, quantized or not, and notices of what Jitney does in another way than `config` asks."""
    settings = Metadata(config, source)
    if "quantization_config" not in settings:
        settings = section(settings, "text_config")
    if "quantization_config" not in settings:
        return float_tensors(arrays), ()
    options, parts = section(settings, "quantization_config"), Parts(dict(arrays), source)
    matrices = _METHODS[options.choice("quant_method", _METHODS)](options, parts)
    ignore(options, *_WITHOUT_EFFECT)
    refuse_unread(options)
    tensors = float_tensors(parts.left)
    for matrix in matrices:
        if tensors.setdefault(matrix.name, matrix) is not matrix:
            raise parts.fault(matrix.name, "is there both quantized and not")
    return tensors, tuple(dict.fromkeys(parts.notices))
