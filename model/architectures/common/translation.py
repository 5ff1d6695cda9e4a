"""A checkpoint on its way to GGUF's conventions. No tensor is read until someone asks for it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType

from jitney.model.errors import JitneyError
from jitney.model.files.checkpoint import Tensor
from jitney.model.files.numbered import Elementwise, Numbered
from jitney.model.metadata import Metadata

Shapes = dict[str, tuple[int, ...]]  # of tensors, by GGUF's names
_WRAPPERS = re.compile(r"^(?:(?:model|language_model|transformer|gpt_neox)\.)*")
_LAYER = re.compile(r"(?:layers|h)\.(\d{1,9})\.(.+)", re.ASCII)
_BLOCK = re.compile(r"blk\.\d+\.")
# Image and sound encoders, next-token-prediction blocks, and buffers that older releases of transformers saved.
_SKIPPED = re.compile(
    r"(?:vision_tower|audio_tower|multi_modal_projector|vision_embedder|embed_vision|embed_audio|visual|mtp)\..*"
    r"|.*rotary_emb\.inv_freq|(?:h|layers)\.\d+\.(?:attn|attention)\.(?:masked_)?bias"
)
_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


@dataclass
class Translation:
    """`tensors` have their GGUF names already. `metadata`'s keys lack the architecture's prefix."""

    settings: Metadata  # as the checkpoint has them
    tensors: dict[str, Tensor]
    metadata: dict[str, Any] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    @property
    def head_size(self) -> int:
        usual = self.metadata["embedding_length"] // self.metadata["attention.head_count"]
        return self.metadata.get("attention.key_length", usual)

    def layers(self) -> list[str]:
        """How the names of each layer's tensors start, such as "blk.0."."""
        return list(dict.fromkeys(found[0] for name in self.tensors if (found := _BLOCK.match(name))))

    def drop(self, pattern: str) -> None:
        """Leaves out the tensors whose names start with `pattern`."""
        self.tensors = {name: tensor for name, tensor in self.tensors.items() if not re.match(pattern, name)}

    def change(self, pattern: str, transform: Callable[[Tensor], Tensor]) -> None:
        """Transforms the tensors whose names end in `pattern`. Shapes are checked afterwards, before any is read."""
        for name in filter(re.compile(f"{pattern}$").search, self.tensors):
            self.tensors[name] = transform(self.tensors[name])

    def add(self, tensor: Tensor) -> None:
        if tensor.name in self.tensors:
            raise JitneyError(f"{self.settings.source} has two tensors that are both {tensor.name}")
        self.tensors[tensor.name] = tensor


def start(hf: Metadata, tensors: Mapping[str, Tensor], renames: Mapping[str, str]) -> Translation:
    """Renames the tensors. One with an unknown name keeps it, and is refused later."""
    translation = Translation(hf, {})
    for original, tensor in tensors.items():
        if name := gguf_name(original, renames):
            translation.add(replace(tensor, name=name))

    found = translation.tensors
    if not hf.flag("tie_word_embeddings", False):
        if found and "output.weight" not in found:
            raise JitneyError(f"{hf.source} has no lm_head.weight, and tie_word_embeddings is not set")
    elif "token_embd.weight" not in found and "output.weight" in found:
        # A saver that drops one of two tied tensors may keep either.
        translation.add(replace(found.pop("output.weight"), name="token_embd.weight"))
    return translation


def gguf_name(original: str, renames: Mapping[str, str]) -> str | None:
    """None for a tensor that is no part of the text model."""
    names, name, prefix = {**_NAMES, **renames}, _WRAPPERS.sub("", original), ""
    if _SKIPPED.fullmatch(name):
        return None
    if layer := _LAYER.fullmatch(name):
        name, prefix = layer[2], f"blk.{layer[1]}."
    module, _, leaf = name.rpartition(".")
    return prefix + names.get(name, f"{names[module]}.{leaf}" if module in names else name)


def hf_name(name: str, renames: Mapping[str, str], hf_layers: str) -> str:
    """The inverse of `gguf_name`."""
    names, prefix = {ours: theirs for theirs, ours in {**_NAMES, **renames}.items()}, hf_layers.rpartition(".")[0] + "."
    if block := _BLOCK.match(name):
        name, prefix = name[block.end() :], hf_layers + block[0].removeprefix("blk")
    module, _, leaf = name.rpartition(".")
    return prefix * (module != "output") + names.get(name, f"{names.get(module, module)}.{leaf}")


def reordered(tensor: Tensor, move: Callable[[np.ndarray], np.ndarray], shape: tuple[int, ...] | None = None) -> Tensor:
    """The same values in any other places. That would tear a quantized tensor's blocks, so it becomes float32."""
    plain, target = computed(tensor, np.asarray, np.asarray) if tensor.quantized else tensor, shape or tensor.shape
    return replace(plain, shape=target, read=lambda: np.ascontiguousarray(move(plain.read())).reshape(target))


def transposed(tensor: Tensor) -> Tensor:
    """The last two axes swapped."""
    return reordered(tensor, np.matrix_transpose, (*tensor.shape[:-2], *tensor.shape[:-3:-1]))


def squeezed(filters: Tensor) -> Tensor:
    """A convolution's filters `[C, 1, taps]` without the middle axis."""
    shape = filters.shape
    return reordered(filters, np.ravel, (shape[0], *shape[2:])) if shape[1:2] == (1,) else filters


def computed(tensor: Tensor, function: Elementwise, inverse: Elementwise) -> Tensor:
    """`function` of each value. Saving a model applies `inverse`."""
    if isinstance(tensor, Numbered):
        return replace(tensor, inverses=(inverse, *tensor.inverses))
    return replace(tensor, type=GGMLQuantizationType.F32, read=lambda: function(tensor.dense()), order=None)


def plus_one(tensor: Tensor) -> Tensor:
    return computed(tensor, lambda values: values + 1, lambda values: values - 1)


def constant(name: str, values: Any) -> Tensor:
    array = np.asarray(values, np.float32)
    return Tensor(name, array.shape, GGMLQuantizationType.F32, lambda: array)
