"""Reads the parts of a model from GGUF metadata, with llama.cpp's defaults."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar, get_args

from jitney.model.architectures.common.gguf_rope import OWN, read_rope
from jitney.model.config import Config, LayerSpec
from jitney.model.errors import JitneyError
from jitney.model.files.checkpoint import Tensor
from jitney.model.layers.attention import Attention
from jitney.model.layers.feed_forward import FeedForward
from jitney.model.layers.mixture import Mixture
from jitney.model.metadata import Metadata
from jitney.model.ops.base import Activation
from jitney.model.rope import Rope

MAX_LAYERS = MAX_HEADS = MAX_HEAD_SIZE = MAX_EXPERTS = 4096
MAX_WIDTH = 1 << 20
POST_NORMS = ("post_attention_norm", "post_ffw_norm")
AnyAttention = TypeVar("AnyAttention", bound=Attention)
AnyMixture = TypeVar("AnyMixture", bound=Mixture)

# Settings that change the output, with the value at which each does nothing. That one is taken in any architecture.
_NEUTRAL = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attention.scale": 0,
    "attention.shared_kv_layers": 0,
    "attention.sliding_window": 0,
    "attention.temperature_scale": 0,
    "attn_logit_softcapping": 0,
    "embedding_scale": 1,
    "expert_count": 0,
    "expert_gating_func": 1,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_shared_count": 0,
    "expert_used_count": 0,
    "expert_weights_scale": 1,
    "logit_scale": 1,
    "residual_scale": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
}
# Settings that the tensors' shapes repeat, or that a text forward does not depend on.
_INFORMATIVE = re.compile(
    r"(expert_(shared_)?)?feed_forward_length|pooling_type|rope\.scaling\.finetuned|tensor_data_layout|vocab_size"
    r"|(vision|audio|mm)\..*|.*_token_id"
    r"|use_parallel_residual"  # GPT-NeoX's alone, but older converters wrote it as true for Qwen1.5 and others too
)
# Any other setting that nothing has read is refused if its name is about the arithmetic, and is noticed otherwise.
_ARITHMETIC = re.compile(
    r"rope|attention|attn|expert|moe|ssm|conv|scal|cap|clamp|norm|epsilon|logit|activation|swiglu|window|layer|jitney"
)


class Hyperparameters(Metadata):
    """The keys under one architecture's prefix. An architecture builds its layers from these parts."""

    def __init__(self, values: Mapping[str, Any], source: str, architecture: str, tensors: Mapping[str, Tensor]):
        super().__init__(values, source, f"{architecture}.")
        self.architecture, self.tensors = architecture, tensors
        blocks = self.integer("block_count", high=MAX_LAYERS)
        # Blocks past the last layer predict further tokens, which ordinary decoding does without.
        self.layers = blocks - self.integer("nextn_predict_layers", 0, low=0, high=blocks - 1)
        self.width = self.integer("embedding_length", high=MAX_WIDTH)
        self.heads = self.integer("attention.head_count", high=MAX_HEADS)
        self.context = self.integer("context_length")

    def head_size(self, suffix: str = "") -> int:
        size = self.integer(f"attention.key_length{suffix}", self.width // self.heads, high=MAX_HEAD_SIZE)
        self.only(f"attention.value_length{suffix}", size)
        return size

    def rope(self, **options: Any) -> Rope:
        return read_rope(self, self.tensors, self.head_size(), **options)

    def attention(self, kind: type[AnyAttention] = Attention, **fields: Any) -> AnyAttention:  # type: ignore[assignment]
        """`fields` are the architecture's own, in place of the usual ones."""
        size = fields.pop("head_size", None) or self.head_size()
        kv_heads = fields.pop("kv_heads", None) or self.integer("attention.head_count_kv", self.heads)
        if self.heads % kv_heads:
            raise self.refusal("attention.head_count_kv", f"which does not divide the {self.heads} query heads")
        scale = self.number(OWN + "attention_scale", fields.pop("scale", size**-0.5))
        return kind(
            self.heads, kv_heads, size, scale, fields.pop("rope") if "rope" in fields else self.rope(), **fields
        )

    def activation(self, usual: Activation = "silu") -> Activation:
        return self.choice(OWN + "activation", get_args(Activation), usual)

    def feed_forward(self, activation: Activation = "silu", *, gated: bool = True) -> FeedForward:
        return FeedForward(self.integer("feed_forward_length", high=MAX_WIDTH), self.activation(activation), gated)

    def mixture(
        self,
        kind: type[AnyMixture] = Mixture,  # type: ignore[assignment]
        *,
        width_key: str = "expert_feed_forward_length",
        activation: Activation = "silu",
        **fields: Any,
    ) -> AnyMixture:
        experts = self.integer("expert_count", high=MAX_EXPERTS)
        chosen, width = self.integer("expert_used_count", high=experts), self.integer(width_key, high=MAX_WIDTH)
        fields.setdefault("normalized", self.flag(OWN + "normalize_experts", True))
        return kind(experts, chosen, width, self.activation(activation), **fields)

    def each_layer(self, key: str, options: range) -> list[int]:
        """A setting that is one number, or a list with one for each layer."""
        if isinstance(self.raw(key), list):
            return self.integers(key, self.integer("block_count"), options)[: self.layers]
        return [self.integer(key, low=options.start, high=options.stop - 1)] * self.layers

    def windows(self, period: int = 0, default: int = 0) -> list[int]:
        """Each layer's window. The last layer of every `period` has none; if that is 0, every layer has it."""
        window, key = self.integer("attention.sliding_window", default, low=0), "attention.sliding_window_pattern"
        if isinstance(self.raw(key), list):
            sliding = self.choices(key, (True, False), self.layers)
        else:
            sliding = periodic(self.layers, self.integer(key, period, low=0))
        if window >= self.context and not period:  # as in the files of Phi-3.5 and Phi-4-mini
            window = 0
        return [window * slides for slides in sliding]

    def repeated(self, layer: LayerSpec, period: int = 0, window: int = 0, **sliding: Any) -> list[LayerSpec]:
        """`layer` at every depth. Where there is a window, its attention has that, and the fields in `sliding`."""
        return [
            replace(layer, mixer=replace(layer.mixer, window=own, **sliding)) if own else layer  # type: ignore[type-var]
            for own in self.windows(period, window)
        ]

    def config(self, layers: Sequence[LayerSpec], *, centred_norms: bool = False, **fields: Any) -> Config:
        if "logit_cap" not in fields:
            fields["logit_cap"] = self.number("final_logit_softcapping", 0, low=0)
        return Config(
            architecture=self.architecture,
            vocab_size=self._vocab_size(),
            context_length=self.context,
            width=self.width,
            layer_specs=tuple(layers),
            epsilon=self.number(f"attention.layer_norm_{'' if centred_norms else 'rms_'}epsilon"),
            tied="output.weight" not in self.tensors,
            centred_norms=centred_norms,
            **fields,
        )

    def unknown(self) -> list[str]:
        """The keys that nothing has read. Refuses those that could change the numbers."""
        unknown = []
        for key in self.unread():
            if key in _NEUTRAL:
                self.only(key, _NEUTRAL[key])
            elif not _INFORMATIVE.fullmatch(key):
                if _ARITHMETIC.search(key):
                    raise self.refusal(key, "which could change the model's output, and Jitney does not apply it")
                unknown.append(key)
        return unknown

    def _vocab_size(self) -> int:
        table = self.tensors.get("token_embd.weight")
        if table is None:
            raise JitneyError(
                f"{self.source} lacks the tensor token_embd.weight" + ("" if self.tensors else ": it has no weights")
            )
        if len(table.shape) != 2 or not table.shape[0]:
            raise JitneyError(f"{self.source}: token_embd.weight has shape {table.shape}, but must be a matrix")
        return table.shape[0]


def periodic(layers: int, period: int) -> list[bool]:
    """True for all but the last layer of each period."""
    return [not period or (layer + 1) % period != 0 for layer in range(layers)]
