"""Decode and prefill against llama.cpp on a mixture of experts with random weights.

    python experiments/performance/mixture.py FOLDER

The layers are those of Qwen3-30B-A3B. There are 6 of its 48, and a vocabulary of 32,000, so that the output head keeps
about its share of a step. The GGUF files, of 2 to 4 GB each, are written to FOLDER unless they are already there.
"""

import argparse
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from contenders import LlamaCpp, Ours
from gguf import GGMLQuantizationType as Type
from timing import alternate, compared

import jitney
from jitney.model.files.checkpoint import Tensor
from jitney.model.files.gguf_writer import write_gguf

WIDTH, INNER, EXPERTS, CHOSEN, HEADS, KV_HEADS, HEAD_SIZE, VOCABULARY = 2048, 768, 128, 8, 32, 4, 128, 32_000
# As llama-quantize mixes them: the experts' type, that of the other matrices, and that of the output head and of half
# the layers' values and down projections.
MIXES = {
    "q4_k_m": (Type.Q4_K, Type.Q4_K, Type.Q6_K),
    "mxfp4": (Type.MXFP4, Type.Q8_0, None),
    "q8_0": (Type.Q8_0, Type.Q8_0, None),
}
_SCALES_AT = {Type.Q8_0: (0,), Type.Q4_K: (0, 2), Type.Q6_K: (208,)}  # bytes into a block
RANDOM = np.random.default_rng(0)


def random_blocks(kind: Type, shape: tuple[int, ...]) -> np.ndarray:
    """Small weights, so that a token's own embedding picks its experts, and all of them are used."""
    values, size = gguf.GGML_QUANT_SIZES[kind]
    count = np.prod(shape) // values
    blocks = RANDOM.bit_generator.random_raw(count * size // 8).view(np.uint8).reshape(count, size)
    if kind == Type.MXFP4:
        blocks[:, 0] = 118
    for at in _SCALES_AT.get(kind, ()):
        blocks[:, at + 1] = blocks[:, at + 1] & 0x80 | 0x04  # about 2 ** -14, of either sign
    return blocks.reshape(*shape[:-1], -1)


def write(path: Path, mix: str, layers: int) -> None:
    def tensor(name: str, kind: Type, *shape: int, size: float = 1.0) -> Tensor:
        def floats() -> np.ndarray:
            return size * (RANDOM.standard_normal(shape, np.float32) if len(shape) > 1 else np.ones(shape, np.float32))

        return Tensor(
            f"{name}.weight", shape, kind, floats if kind == Type.F32 else partial(random_blocks, kind, shape)
        )

    experts, dense, finer = MIXES[mix]
    tensors = [
        tensor("token_embd", Type.F32, VOCABULARY, WIDTH, size=8),
        tensor("output_norm", Type.F32, WIDTH),
        tensor("output", finer or dense, VOCABULARY, WIDTH),
    ]
    for layer in range(layers):
        block, fine = f"blk.{layer}.", finer if layer % 2 else None
        tensors += [
            *(tensor(block + name, Type.F32, WIDTH) for name in ("attn_norm", "ffn_norm")),
            *(tensor(block + name, Type.F32, HEAD_SIZE) for name in ("attn_q_norm", "attn_k_norm")),
            tensor(block + "attn_q", dense, HEADS * HEAD_SIZE, WIDTH),
            tensor(block + "attn_k", dense, KV_HEADS * HEAD_SIZE, WIDTH),
            tensor(block + "attn_v", fine or dense, KV_HEADS * HEAD_SIZE, WIDTH),
            tensor(block + "attn_output", dense, WIDTH, HEADS * HEAD_SIZE),
            tensor(block + "ffn_gate_inp", Type.F32, EXPERTS, WIDTH, size=0.02),
            *(tensor(block + name, experts, EXPERTS, INNER, WIDTH) for name in ("ffn_gate_exps", "ffn_up_exps")),
            tensor(block + "ffn_down_exps", fine or experts, EXPERTS, WIDTH, INNER),
        ]
    settings = {
        "block_count": layers,
        "context_length": 4096,
        "embedding_length": WIDTH,
        "feed_forward_length": CHOSEN * INNER,
        "expert_feed_forward_length": INNER,
        "expert_count": EXPERTS,
        "expert_used_count": CHOSEN,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KV_HEADS,
        "attention.key_length": HEAD_SIZE,
        "attention.value_length": HEAD_SIZE,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
    }
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    kinds = [gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 2, *[gguf.TokenType.BYTE] * 256]
    words = range(VOCABULARY - len(pieces))
    vocabulary = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": pieces + [f"w{word}" for word in words],
        "tokenizer.ggml.token_type": np.array(kinds + [gguf.TokenType.NORMAL] * len(words), np.int32),
    }
    metadata = {f"qwen3moe.{key}": value for key, value in settings.items()}
    write_gguf(path, {"general.architecture": "qwen3moe"} | metadata | vocabulary, tensors)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--mixes", nargs="+", choices=MIXES, default=["q4_k_m"])
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for mix in arguments.mixes:
        path = arguments.folder / f"mixture-{arguments.layers}-{mix}.gguf"
        if not path.exists():
            write(path, mix, arguments.layers)
        ours, theirs = Ours(jitney.load(path)), LlamaCpp(path)
        compared(path.stem, "decode", *alternate(4 * arguments.rounds, ours.decode, theirs.decode).T)
        compared(path.stem, "512-token prefill", *alternate(arguments.rounds, ours.prefill, theirs.prefill).T)
        del ours, theirs
