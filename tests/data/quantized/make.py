"""Writes a small quantized matrix in each of the hub's formats, and its values according to that format's own library.

    python tests/data/quantized/make.py

Needs torch, transformers, compressed-tensors, and the source of auto-gptq 0.7.1 and autoawq 0.2.9 (`pip install
--no-deps`). Each array is named CASE/NAME, and CASE/values holds the float32 values `[..., outputs, inputs]`.
"""

import importlib.util
import runpy
from pathlib import Path

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import dequantize
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import _convert_moe_packed_tensors

N, K = 32, 96


def module_of(package, path):
    """One file of a package whose whole no longer imports."""
    return runpy.run_path(str(Path(importlib.util.find_spec(package).origin).parent / path))


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape).int()


def scales(*shape, dtype=torch.float16):
    return (torch.rand(shape) / 10 + 0.01).to(dtype)


def e4m3():
    codes = torch.arange(N * K).remainder(256)[torch.randperm(N * K)].to(torch.uint8).reshape(N, K)
    return torch.where(codes & 0x7F == 0x7F, 0, codes).view(torch.float8_e4m3fn)


def gptq(file, group, groups, zeros):
    layer = module_of("auto_gptq", f"nn_modules/qlinear/{file}.py")["QuantLinear"](4, group, K, N, False)
    layer.qweight, layer.g_idx, layer.qzeros = words(K // 8, N), groups.int(), zeros
    parts = {"qweight": layer.qweight, "qzeros": zeros, "scales": scales(len(zeros), N), "g_idx": layer.g_idx}
    layer.scales = parts["scales"].float()
    return {f"m.{name}": part for name, part in parts.items()} | {"values": layer(torch.eye(K)).T}


def awq(group):
    parts = {"m.qweight": words(K, N // 8), "m.qzeros": words(K // group, N // 8), "m.scales": scales(K // group, N)}
    codes, zeros, steps = parts.values()
    values = module_of("awq", "utils/packing_utils.py")["dequantize_gemm"](codes, zeros, steps.float(), 4, group)
    return parts | {"values": values.T}


def fine_grained(*grid):
    codes, steps = e4m3(), scales(*grid, dtype=torch.float32)
    values = Fp8Dequantize(None)._dequantize_one(codes, steps, torch.float32)
    return {"m.weight": codes, "m.weight_scale_inv": steps, "values": values}


def compressed_fp8(grid, **settings):
    codes, steps = e4m3(), scales(*grid, dtype=torch.bfloat16)
    values = dequantize(codes, steps.float(), args=QuantizationArgs(type="float", **settings))
    return {"m.weight": codes, "m.weight_scale": steps, "values": values}


def compressed_int4(symmetric):
    codes, zeros = (torch.randint(-8, 8, (N, width), dtype=torch.int8) for width in (K, 3))
    steps, settings = (
        scales(N, 3, dtype=torch.bfloat16),
        QuantizationArgs(num_bits=4, group_size=32, symmetric=symmetric),
    )
    parts = {
        "m.weight_packed": pack_to_int32(codes, 4),
        "m.weight_scale": steps,
        "m.weight_shape": torch.tensor([N, K]),
    }
    if not symmetric:
        parts["m.weight_zero_point"] = pack_to_int32(zeros, 4, packed_dim=0)
    return parts | {"values": dequantize(codes, steps.float(), None if symmetric else zeros, settings)}


def mxfp4():
    codes = torch.randint(0, 256, (2, N // 2, 3, 16), dtype=torch.uint8)
    exponents = torch.randint(90, 140, codes.shape[:-1], dtype=torch.uint8)
    values = _convert_moe_packed_tensors(codes, exponents, dtype=torch.float32).transpose(1, 2)
    return {"m.weight_blocks": codes, "m.weight_scales": exponents, "values": values}


if __name__ == "__main__":
    torch.manual_seed(0)
    in_order = torch.arange(K)
    cases = {
        "gptq": gptq("qlinear_cuda_old", 32, in_order // 32, words(3, N // 8)),
        "gptq-symmetric": gptq("qlinear_cuda_old", -1, in_order // K, torch.full((1, N // 8), 0x77777777).int()),
        # This class does not wrap a stored zero point of 15 around to 0, so there is none.
        "gptq-act-order": gptq("qlinear_cuda", 64, torch.randperm(K) // 64, words(2, N // 8) & 0x7EDB7EDB),
        "awq": awq(32),
        "awq-irregular": awq(16),
        "fp8": fine_grained(2, 3),
        "fp8-tensor": fine_grained(),
        "fp8-irregular": fine_grained(2, 6),
        "compressed-channel": compressed_fp8((N, 1), strategy="channel"),
        "compressed-block": compressed_fp8((2, 2), strategy="block", block_structure=[24, 64]),
        "compressed-symmetric": compressed_int4(True),
        "compressed-asymmetric": compressed_int4(False),
        "mxfp4": mxfp4(),
    }
    arrays = {f"{case}/{name}": x.contiguous() for case, parts in cases.items() for name, x in parts.items()}
    save_file(arrays, Path(__file__).with_name("matrices.safetensors"))
