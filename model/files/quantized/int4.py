"""4-bit integers, with a scale and a zero point for each group of columns.

They come as GPTQ (Frantar et al. 2023), AWQ (Lin et al. 2024) and compressed-tensors' packed form.
All put eight codes in a 32-bit word, each in an order of its own.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt8

from jitney.model.files.checkpoint import ByRows, RowReader, Tensor
from jitney.model.files.quantized.parts import FLOATS, Parts, ignore, in_blocks, in_halves
from jitney.model.files.source import Region
from jitney.model.files.tensor_types import INT4, IRREGULAR_INT4
from jitney.model.metadata import Metadata

_IN_TURN = (0, 1, 2, 3, 4, 5, 6, 7)  # which of a word's nibbles holds each of its eight codes
_AWQ_TURN = (0, 4, 1, 5, 2, 6, 3, 7)
# These say how the codes were found, or tune the kernels of other programs. transformers, GPTQModel and AutoRound write
# them for both methods.
_WITHOUT_EFFECT = """
    act_group_aware amp autoround_version batch_size block_name_to_quantize cache_block_outputs damp_auto_increment
    damp_percent dataset desc_act disable_exllama enable_minmax_tuning enable_norm_bias_tuning
    enable_quanted_input exllama_config gradient_accumulate_steps hyb_act iters lm_head low_gpu_mem_usage lr
    max_input_length meta minmax_lr model_file_base_name model_name_or_path model_seqlen
    module_name_preceding_first_block modules_in_block_to_quantize mse nsamples pad_token_id provider scale_dtype seqlen
    static_groups sym to_quant_block_names tokenizer true_sequential use_cuda_fp16 use_exllama
"""
_AWQ_WITHOUT_EFFECT = ("do_fuse", "fuse_max_seq_len", "modules_to_fuse")


class Grouped(NamedTuple):
    """A matrix's arrays once they are read. `pairs` gives rows of bytes, each the codes of two neighbouring columns."""

    pairs: RowReader
    scales: Float[np.ndarray, "N groups"]
    zeros: UInt8[np.ndarray, "N groups"]


def gptq(options: Metadata, parts: Parts) -> list[Tensor]:
    options.choice("bits", [4])
    _check_shared(options)
    formats = ["gptq", "gptq_v2"]
    version = options.choice("checkpoint_format", formats, options.choice("format", formats, "gptq"))
    group = group_size(options)
    modules = parts.stems(".qweight")
    biases = [f"{module}.bias" for module in modules]
    if all(name in parts.left for name in biases):
        # Older releases of AutoGPTQ saved zeros for each module that has no bias.
        for name in biases:
            if not parts.left[name].region().any():
                del parts.left[name]
    return [_gptq_matrix(parts, module, group, version == "gptq") for module in modules]


def awq(options: Metadata, parts: Parts) -> list[Tensor]:
    options.choice("bits", [4], 4)
    _check_shared(options)
    options.choice("zero_point", [True], True)
    for key in ("version", "format", "checkpoint_format"):
        options.choice(key, ["gemm", "GEMM"], "gemm")
    ignore(options, *_AWQ_WITHOUT_EFFECT)
    group = group_size(options)
    return [_awq_matrix(parts, module, group) for module in parts.stems(".qweight")]


def _check_shared(options: Metadata) -> None:
    options.only("method", options.raw("quant_method"))  # GPTQModel writes both
    options.choice("pack_dtype", ["int32"], "int32")
    options.choice("data_type", ["int"], "int")
    ignore(options, *_WITHOUT_EFFECT.split())
    if any(each not in ({}, {"bits": 4}) for each in options.section("dynamic").values()):
        raise options.refusal("dynamic", "but may only leave modules out")


def group_size(options: Metadata) -> int | None:
    """None for a whole row."""
    return None if options.raw("group_size") == -1 else options.integer("group_size", 128)


def _gptq_matrix(parts: Parts, module: str, group: int | None, first_version: bool) -> Tensor:
    """A word of `qweight` holds eight columns. The first version stores each zero point less one, modulo 16."""
    codes = parts.take(f"{module}.qweight", ["I32"], (None, None))
    width, height = 8 * codes.shape[0], codes.shape[1]
    count = -(-width // (group or width))
    scales = parts.take(f"{module}.scales", FLOATS, (count, height))
    zeros = parts.take(f"{module}.qzeros", ["I32"], (count, -(-height // 8)))

    def read() -> Grouped:
        words = codes().T
        points = (_unpacked(zeros().T, _IN_TURN)[:height] + first_version) & 15
        return Grouped(lambda start, stop: words[start:stop].copy().view(np.uint8), scales().T, points)

    return _matrix(module, height, _groups(parts, f"{module}.g_idx", width, group), scales, read)


def _awq_matrix(parts: Parts, module: str, group: int | None) -> Tensor:
    """A word of `qweight` holds eight rows."""
    codes = parts.take(f"{module}.qweight", ["I32"], (None, None))
    width, height = codes.shape[0], 8 * codes.shape[1]
    if width % 2:
        raise parts.fault(f"{module}.qweight", "has an odd number of inputs")
    count = -(-width // (group or width))
    scales = parts.take(f"{module}.scales", FLOATS, (count, height))
    zeros = parts.take(f"{module}.qzeros", ["I32"], (count, height // 8))

    def pairs(words: np.ndarray, start: int, stop: int) -> np.ndarray:
        return _paired(_unpacked(words[start // 8 : -(-stop // 8)], _AWQ_TURN)[start % 8 :][: stop - start])

    def read() -> Grouped:
        return Grouped(partial(pairs, codes().T), scales().T, _unpacked(zeros().T, _AWQ_TURN))

    return _matrix(module, height, np.arange(width) // (group or width), scales, read)


def packed_matrix(parts: Parts, module: str, sizes: list[int | None]) -> Tensor:
    """compressed-tensors' form, with one of the group `sizes`. Without zero points of its own, they are all 8."""
    codes = parts.take(f"{module}.weight_packed", ["I32"], (None, None))
    height, width = codes.shape[0], 8 * codes.shape[1]
    if parts.take(f"{module}.weight_shape", ["I64", "I32"], (2,))().tolist() != [height, width]:
        raise parts.fault(f"{module}.weight_shape", f"is not ({height}, {width}), the shape of the packed weights")
    scales = parts.take(f"{module}.weight_scale", FLOATS, (height, None))
    fitting = [size for size in sizes if -(-width // (size or width)) == scales.shape[1]]
    if not fitting:
        raise parts.fault(f"{module}.weight_scale", f"has shape {scales.shape}, which fits no group_size")
    name = f"{module}.weight_zero_point"
    zeros = parts.take(name, ["I32"], (-(-height // 8), scales.shape[1])) if name in parts.left else None

    def read() -> Grouped:
        points = _unpacked(zeros(), _IN_TURN)[:height] if zeros else np.full(scales.shape, 8, np.uint8)
        return Grouped(lambda start, stop: codes.rows(start, stop).view(np.uint8), scales(), points)

    return _matrix(module, height, _groups(parts, f"{module}.weight_g_idx", width, fitting[0]), scales, read)


def _groups(parts: Parts, name: str, width: int, size: int | None) -> Int[np.ndarray, "K"]:
    """Each column's group. With act-order the array `name` scatters them."""
    in_order = np.arange(width) // (size or width)
    if name not in parts.left:
        return in_order
    groups = parts.take(name, ["I32", "I64"], (width,))()
    if groups.min() < 0 or groups.max() > in_order[-1]:
        raise parts.fault(name, f"names a group outside 0 to {in_order[-1]}")
    return groups


def _matrix(
    module: str, height: int, groups: Int[np.ndarray, "K"], scales: Region, load: Callable[[], Grouped]
) -> Tensor:
    """Sorts the columns by group, so that a block has one scale."""
    width, order = len(groups), np.argsort(groups, kind="stable").astype(np.int32)
    blocks = groups[order][: width - width % INT4.values].reshape(-1, INT4.values)
    # A zero point takes the place of the last 8 bits of a float32 scale.
    regular = blocks.size == width and (blocks == blocks[:, :1]).all() and scales.dtype.itemsize == 2
    scattered = order if regular and (np.diff(groups) < 0).any() else None
    owners = blocks[:, 0].copy() if regular else groups

    def open_rows() -> RowReader:
        matrix = load()

        def rows(start: int, stop: int) -> np.ndarray:
            steps, zeros = (x[start:stop].take(owners, axis=1) for x in (matrix.scales, matrix.zeros))
            pairs, steps = matrix.pairs(start, stop), steps.astype(np.float32)
            if not regular:
                return ((_unpaired(pairs).astype(np.float32) - zeros) * steps).view(np.uint8)
            pairs = pairs if scattered is None else _paired(_unpaired(pairs).take(scattered, axis=1))
            return in_blocks(steps.view(np.uint32) | zeros, in_halves(pairs))

        return rows

    kind = INT4 if regular else IRREGULAR_INT4
    return Tensor(f"{module}.weight", (height, width), kind, ByRows((height,), open_rows), scattered)


def _unpacked(words: Int[np.ndarray, "rows columns"], turn: tuple[int, ...]) -> UInt8[np.ndarray, "8*rows columns"]:
    words = np.ascontiguousarray(words)
    return np.stack([(words >> 4 * place).astype(np.uint8) for place in turn], axis=1).reshape(8 * len(words), -1) & 15


def _paired(codes: UInt8[np.ndarray, "rows K"]) -> UInt8[np.ndarray, "rows K/2"]:
    both = codes.view(np.uint16)
    return (both | both >> 4).astype(np.uint8)


def _unpaired(pairs: UInt8[np.ndarray, "rows K/2"]) -> UInt8[np.ndarray, "rows K"]:
    both = pairs.astype(np.uint16)
    return ((both | both << 4) & 0x0F0F).view(np.uint8)
