"""Models of well-known shapes with random weights, which are made up as they are read and so take no memory."""

import functools
import math
import zlib
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.lib.stride_tricks import sliding_window_view

import jitney
from jitney.model import tree
from jitney.model.config import Config, LayerSpec
from jitney.model.files.checkpoint import ByRows, Tensor
from jitney.model.files.tensor_types import stored_dtype
from jitney.model.layers.attention import Attention
from jitney.model.layers.feed_forward import FeedForward
from jitney.model.layers.mixture import Mixture
from jitney.model.rope import Rope

TINY = Path(__file__).parents[2] / "tests/data/tiny-models"
CONTEXT = 8192
SPREAD = 0.02  # of a weight, as transformers initializes it
POOL = 1 << 23  # random values of each type. A row of a matrix is a run of them.
WEIGHT_TYPES = ("BF16", "Q8_0", "Q4_K_M")
EVERY_TYPE = "every type"


def _config(vocabulary: int, width: int, layers: int, heads: tuple[int, int, int], feed_forward: object) -> Config:
    attention = Attention(*heads, heads[2] ** -0.5, Rope(heads[2], 5e5, CONTEXT), interleaved=True)
    return Config("llama", vocabulary, CONTEXT, width, (LayerSpec(attention, feed_forward),) * layers, 1e-5, tied=False)


SHAPES = {
    "tiny": _config(512, 256, 2, (4, 2, 64), FeedForward(256, "silu")),
    "1b": _config(128256, 2048, 16, (32, 8, 64), FeedForward(8192, "silu")),  # Llama 3.2's, with a head of its own
    "8b": _config(128256, 4096, 32, (32, 8, 128), FeedForward(14336, "silu")),  # Llama 3's
    # An eighth of that one's layers and vocabulary, and so of all that a step moves.
    "8b/8": _config(16032, 4096, 4, (32, 8, 128), FeedForward(14336, "silu")),
    "8b/head": _config(128256, 4096, 1, (32, 8, 128), FeedForward(14336, "silu")),  # one layer, and all the rest
    "30b-a3b": _config(151936, 2048, 48, (32, 4, 128), Mixture(128, 8, 768, "silu")),  # Qwen3's
    "30b-a3b/12": _config(12656, 2048, 4, (32, 4, 128), Mixture(128, 8, 768, "silu")),
}


def random_rows(rows: int, tokens: int) -> list[list[int]]:
    return np.random.default_rng(0).integers(3, 384, (rows, tokens)).tolist()


def random_model(shape: str | Config, weights: str) -> jitney.Model:
    """A lazily loaded model. Its tokenizer knows only the first few hundred ids."""
    config = SHAPES[shape] if isinstance(shape, str) else shape
    entries, tensors = list(tree.entries(config)), {}
    for entry in entries:
        for layer, name in enumerate(entry.tensor_names):
            if entry.leaf == "kernel":
                tensors[name] = _matrix(name, entry.shape, _type(weights, entry.name, layer, config.layers))
            else:
                tensors[name] = Tensor(name, entry.shape, Type.F32, functools.partial(np.ones, entry.shape, np.float32))
    built = tree.build(entries, tensors, dense=False, lazy=True)
    return replace(jitney.load(TINY / "llama/model.gguf"), config=config, weights=built)


def _type(weights: str, name: str, layer: int, layers: int) -> Type:
    """Q4_K_M is llama.cpp's mix, in which the head and half of two matrices' layers have six bits.

    EVERY_TYPE is that, with some of each layer's matrices in each of the other types.
    """
    if name.startswith("ffn_gate_inp"):
        return Type.F32
    if weights == EVERY_TYPE:
        weights = {"attn_q": "BF16", "attn_k": "Q8_0", "ffn_gate": "BF16", "ffn_up": "Q8_0"}.get(
            name.split(".")[0], "Q4_K_M"
        )
    if weights != "Q4_K_M":
        return Type[weights]
    finer = not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2
    return Type.Q6_K if name == "output.weight" or (finer and name.startswith(("attn_v", "ffn_down"))) else Type.Q4_K


def _matrix(name: str, shape: tuple[int, ...], kind: Type) -> Tensor:
    def reader():
        blocks = _pool(kind)
        runs = sliding_window_view(blocks.ravel(), shape[-1] // (POOL // len(blocks)) * blocks.shape[1])
        runs = runs[:: blocks.shape[1]]
        starts = np.random.default_rng(zlib.crc32(name.encode())).integers(len(runs), size=math.prod(shape[:-1]))
        return lambda start, stop: runs[starts[start:stop]]

    return Tensor(name, shape, kind, ByRows(shape[:-1], reader))


@functools.cache
def _pool(kind: Type) -> np.ndarray:
    """POOL values as the type stores them, a block to a row."""
    random, (values, size) = np.random.default_rng(0), gguf.GGML_QUANT_SIZES[kind]
    if values == 1:
        return random.normal(0, SPREAD, (POOL, 1)).astype(stored_dtype(kind))
    blocks = random.integers(256, size=(POOL // values, size), dtype=np.uint8)
    # The float16 scales of a block. Q4_K's second one centres its codes on zero.
    scales = blocks[:, {Type.Q8_0: slice(2), Type.Q4_K: slice(4), Type.Q6_K: slice(-2, None)}[kind]].view(np.float16)
    scales[:] = (1, 7.5)[: scales.shape[1]]
    scales *= SPREAD / gguf.quants.dequantize(blocks[:1024], kind).std()
    return blocks
