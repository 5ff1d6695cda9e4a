"""Peak memory and time of `jitney generate` on checkpoints in the hub's quantized formats, with random weights.

    python experiments/performance/hub_memory.py FOLDER

The layers are those of Llama 3.1 8B, and for MXFP4 those of gpt-oss-20b, as many as make a file of about 2 GB. Each
checkpoint is written to FOLDER, measured and deleted.
"""

import argparse
import json
import math
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from footprint import peak_memory
from timing import table

TINY = Path(__file__).parents[2] / "tests/data/tiny-models/llama/hf"  # for its tokenizer and other settings
VOCABULARY, GROUP = 32_000, 128
LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
GPT_OSS = {"hidden_size": 2880, "intermediate_size": 2880, "num_attention_heads": 64, "num_key_value_heads": 8}
GPT_OSS |= {"head_dim": 64, "num_local_experts": 32, "num_experts_per_tok": 4, "layer_types": ["full_attention"] * 4}
GPT_OSS |= {"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"], "attention_bias": True}
GPT_OSS |= {"sliding_window": 128, "rope_parameters": {"rope_type": "default", "rope_theta": 150_000}}
INT4 = {"bits": 4, "group_size": GROUP}
FORMATS = {
    "fp8": (8, {"fmt": "e4m3", "weight_block_size": [GROUP, GROUP]}),
    "gptq": (14, INT4 | {"desc_act": True, "sym": False}),
    "awq": (14, INT4 | {"version": "gemm", "zero_point": True}),
    "mxfp4": (4, {}),
}
NOISE = np.random.default_rng(0).integers(0, 256, 1 << 20, np.uint8)
# A tensor's type, its shape, and values that are repeated to fill it.
Part = tuple[str, tuple[int, ...], np.ndarray]


def floats(*shape: int) -> Part:
    return "BF16", shape, NOISE.view(np.uint16) & 0x807F | 0x3C00


def matrix(method: str, rows: int, columns: int) -> dict[str, Part]:
    if method == "mxfp4":
        return {"weight": floats(rows, columns), "bias": floats(rows)}
    if method == "fp8":
        scales = "F32", (rows // GROUP, columns // GROUP), np.float32([1e-2])
        return {"weight": ("F8_E4M3", (rows, columns), NOISE & 0xBF), "weight_scale_inv": scales}
    words, groups = NOISE.view(np.int32), columns // GROUP
    parts = {"qzeros": ("I32", (groups, rows // 8), words), "scales": ("F16", (groups, rows), np.float16([1e-3]))}
    if method == "awq":
        return parts | {"qweight": ("I32", (columns, rows // 8), words)}
    order = "I32", (columns,), np.arange(groups, dtype=np.int32)
    return parts | {"qweight": ("I32", (columns // 8, rows), words), "g_idx": order}


def layer(method: str, config: dict) -> dict[str, Part]:
    width, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    queries, keys = heads * config["head_dim"], config["num_key_value_heads"] * config["head_dim"]
    sizes = {"q": (queries, width), "k": (keys, width), "v": (keys, width), "o": (width, queries)}
    shapes = {f"self_attn.{name}_proj": shape for name, shape in sizes.items()}
    parts = {f"{name}_layernorm.weight": floats(width) for name in ("input", "post_attention")}
    if experts := config.get("num_local_experts"):
        parts |= {"self_attn.sinks": floats(heads), "mlp.router.weight": floats(experts, width)}
        parts["mlp.router.bias"] = floats(experts)
        for name, rows, columns in (("gate_up", 2 * inner, width), ("down", width, inner)):
            parts[f"mlp.experts.{name}_proj_blocks"] = "U8", (experts, rows, columns // 32, 16), NOISE
            parts[f"mlp.experts.{name}_proj_scales"] = "U8", (experts, rows, columns // 32), np.uint8([118])
            parts[f"mlp.experts.{name}_proj_bias"] = floats(experts, rows)
    else:
        shapes |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
    return parts | {f"{name}.{key}": part for name in shapes for key, part in matrix(method, *shapes[name]).items()}


def write(folder: Path, method: str) -> int:
    """Returns the size of the weights' file, which is written without being in memory."""
    shutil.copytree(TINY, folder, dirs_exist_ok=True)
    layers, settings = FORMATS[method]
    config = json.loads((folder / "config.json").read_text()) | {"head_dim": 128, "tie_word_embeddings": False}
    config |= (GPT_OSS if method == "mxfp4" else LLAMA) | {"num_hidden_layers": layers, "vocab_size": VOCABULARY}
    config["quantization_config"] = settings | {"quant_method": method}
    (folder / "config.json").write_text(json.dumps(config))
    parts = {f"{name}.weight": floats(VOCABULARY, config["hidden_size"]) for name in ("model.embed_tokens", "lm_head")}
    parts["model.norm.weight"] = floats(config["hidden_size"])
    parts |= {f"model.layers.{n}.{name}": part for name, part in layer(method, config).items() for n in range(layers)}
    header, end = {}, 0
    for name, (dtype, shape, values) in parts.items():
        start, end = end, end + math.prod(shape) * values.itemsize
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}
    with (folder / "model.safetensors").open("wb") as file:
        text = json.dumps(header).encode()
        file.write(len(text).to_bytes(8, "little") + text)
        for _, shape, values in parts.values():
            run = np.tile(values, max(1, len(NOISE) // values.nbytes))
            for left in range(math.prod(shape), 0, -len(run)):
                file.write(run[:left].data)
        return file.tell()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    arguments, rows = parser.parse_args(), []
    for method in arguments.formats:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            size, start = write(Path(folder), method), time.perf_counter()
            peak, seconds = peak_memory(Path(folder), 2), time.perf_counter() - start
        rows.append((method, f"{size / 1e9:.2f}", f"{peak / 1e9:.2f}", f"{seconds:.0f}"))
        print(*rows[-1], flush=True)
    print(table(("Format", "File, GB", "Peak with KV, GB", "Load and two tokens, s"), rows))
