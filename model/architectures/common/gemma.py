"""What the generations of Gemma share: norms on both sides of each branch, and a scaled embedding."""

import math
from collections.abc import Sequence
from typing import Any

from jitney.model.architectures.common import hf_config, hf_export
from jitney.model.architectures.common.gguf_rope import OWN
from jitney.model.architectures.common.hyperparameters import Hyperparameters
from jitney.model.architectures.common.translation import Translation
from jitney.model.config import Config, LayerSpec

RENAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
# The releases with images leave most of these out of their text_config.
DEFAULTS = {
    "head_dim": 256,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "max_position_embeddings": 131072,
    "num_attention_heads": 8,
    "num_hidden_layers": 26,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "rms_norm_eps": 1e-6,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def config(file: Hyperparameters, layers: Sequence[LayerSpec], **fields: Any) -> Config:
    return file.config(layers, embedding_scale=math.sqrt(file.width), **fields)


def attention_scale(file: Hyperparameters, depth_of_27b: int) -> float:
    return _usual_scalar(file.layers == depth_of_27b, file.width, file.heads, file.head_size()) ** -0.5


def _usual_scalar(is_27b: bool, width: int, heads: int, head_size: int) -> float:
    """GGUF does not store query_pre_attn_scalar. The 27B model, known by its depth, is the exception to the rule."""
    return width / heads if is_27b else head_size


def translate(model: Translation) -> None:
    hf = model.settings
    hf_config.translate_sizes(model)
    hf_config.translate_activation(model, "hidden_activation", "gelu_pytorch_tanh")
    if "final_logit_softcapping" in hf:
        model.metadata["final_logit_softcapping"] = hf.number("final_logit_softcapping")


def translate_attention_scale(model: Translation, depth_of_27b: int) -> None:
    layers, width, heads = (model.metadata[key] for key in ("block_count", "embedding_length", "attention.head_count"))
    scalar = model.settings.number("query_pre_attn_scalar")
    if scalar != _usual_scalar(layers == depth_of_27b, width, heads, model.head_size):
        model.metadata[OWN + "attention_scale"] = scalar**-0.5


def hf_settings(config: Config, model_type: str, stem: str) -> hf_export.HfSettings:
    settings = hf_export.decoder(config, model_type, stem, "hidden_activation") | hf_export.sliding_layers(config)
    return settings | {"final_logit_softcapping": config.logit_cap or None}


def hf_scalar(config: Config) -> int:
    """transformers' query_pre_attn_scalar."""
    return round(hf_export.attention(config).scale ** -2)
