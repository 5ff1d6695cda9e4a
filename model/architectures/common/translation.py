"""A checkpoint on its way to GGUF's conventions. No tensor is read until someone asks for it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType

from jitney.model.errors import JitneyError
from jitney.model.files.checkpoint import Tensor
from jitney.model.metadata import Metadata

_WRAPPERS = re.compile(r"^(?:(?:model|language_model|transformer|gpt_neox)\.)*")
_LAYER = re.compile(r"(?:layers|h)\.(\d{1,9})\.(.+)", re.ASCII)
_BLOCK = re.compile(r"blk\.\d+\.")
# Image and sound encoders, next-token-prediction blocks, and buffers that older releases of transformers saved.
_SKIPPED = re.compile(
    r"(?:vision_tower|audio_tower|multi_modal_projector|embed_vision|embed_audio|visual|mtp)\..*"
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
    names, translation = {**_NAMES, **renames}, Translation(hf, {})
    for original, tensor in tensors.items():
        name, prefix = _WRAPPERS.sub("", original), ""
        if _SKIPPED.fullmatch(name):
            continue
        if layer := _LAYER.fullmatch(name):
            name, prefix = layer[2], f"blk.{layer[1]}."
        module, _, leaf = name.rpartition(".")
        translation.add(
            replace(tensor, name=prefix + names.get(name, f"{names[module]}.{leaf}" if module in names else name))
        )

    found = translation.tensors
    if not hf.flag("tie_word_embeddings", False):
        if found and "output.weight" not in found:
            raise JitneyError(f"{hf.source} has no lm_head.weight, and tie_word_embeddings is not set")
    elif "token_embd.weight" not in found and "output.weight" in found:
        # A saver that drops one of two tied tensors may keep either.
        translation.add(replace(found.pop("output.weight"), name="token_embd.weight"))
    return translation


def reordered(tensor: Tensor, move: Callable[[np.ndarray], np.ndarray], shape: tuple[int, ...] | None = None) -> Tensor:
    """The same values in any other places. That would tear a quantized tensor's blocks, so it becomes float32."""
    plain, target = computed(tensor, np.asarray) if tensor.quantized else tensor, shape or tensor.shape
    return replace(plain, shape=target, read=lambda: np.ascontiguousarray(move(plain.read())).reshape(target))


def transposed(tensor: Tensor) -> Tensor:
    """The last two axes swapped."""
    return reordered(tensor, np.matrix_transpose, (*tensor.shape[:-2], *tensor.shape[:-3:-1]))


def squeezed(filters: Tensor) -> Tensor:
    """A convolution's filters `[C, 1, taps]` without the middle axis."""
    shape = filters.shape
    return reordered(filters, np.ravel, (shape[0], *shape[2:])) if shape[1:2] == (1,) else filters


def computed(tensor: Tensor, function: Callable[[np.ndarray], np.ndarray]) -> Tensor:
    return replace(tensor, type=GGMLQuantizationType.F32, read=lambda: function(tensor.dense()), order=None)


def plus_one(tensor: Tensor) -> Tensor:
    return computed(tensor, lambda values: values + 1)


def constant(name: str, values: Any) -> Tensor:
    array = np.asarray(values, np.float32)
    return Tensor(name, array.shape, GGMLQuantizationType.F32, lambda: array)
