"""Gemma 3: norms on both sides of each branch, and sliding layers, with their own rope, between global ones."""

import math
from collections.abc import Mapping
from dataclasses import replace

from flax import linen as nn

from jitney.model.architectures.common import hf_config
from jitney.model.architectures.common.architecture import Architecture
from jitney.model.architectures.common.gguf_config import OWN, periodic, read_config, rope_base
from jitney.model.architectures.common.hf_rope import rope_settings, translate_rope
from jitney.model.architectures.common.translation import Translation, plus_one
from jitney.model.config import Config, LayerKind
from jitney.model.files.checkpoint import Tensor
from jitney.model.layers.attention import attention
from jitney.model.layers.basic import Block, Hidden, Linear, Norm, Step
from jitney.model.layers.decoder import decoder_slots
from jitney.model.layers.feed_forward import gated, gated_slots
from jitney.model.layers.slots import Slots, norms
from jitney.model.rope import Rope
from jitney.model.settings import Settings
from jitney.model.state import State

PERIOD = 6
# The releases with images leave most of these out of their text_config.
_DEFAULTS = {
    "head_dim": 256,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "max_position_embeddings": 131072,
    "num_attention_heads": 8,
    "num_hidden_layers": 26,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "rms_norm_eps": 1e-6,
    "rope_local_base_freq": 1e4,
    "rope_theta": 1e6,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


class Gemma3(Block):
    @nn.compact
    def __call__(self, step: Step, x: Hidden, state: State) -> tuple[Hidden, State]:
        heads, state = attention(step, Norm(name="attn_norm")(step, x), state, head_norms=True)
        step = step.past_state()
        x = x + Norm(name="post_attention_norm")(step, Linear(name="attn_output")(step, heads))
        return x + Norm(name="post_ffw_norm")(step, gated(step, Norm(name="ffn_norm")(step, x))), state


def slots(config: Config, kind: LayerKind) -> Slots:
    after = norms(config, "post_attention_norm", "post_ffw_norm")
    return decoder_slots(config, head_norms=True) | gated_slots(config) | after


def _query_scalar(layers: int, width: int, heads: int, head_size: int) -> float:
    """GGUF does not store the queries' scale. The 27B model, known by its depth, is the one exception to the rule."""
    return width / heads if layers == 62 else head_size


def configure(settings: Settings, tensors: Mapping[str, Tensor]) -> Config:
    config = read_config(settings, tensors, activation="gelu_tanh", sliding_period=PERIOD)
    assert config.rope
    scalar = _query_scalar(config.layers, config.width, config.heads, config.head_size)
    return replace(
        config,
        attention_scale=settings.number(OWN + "attention_scale", scalar**-0.5),
        embedding_scale=math.sqrt(config.width),
        sliding_rope=Rope(config.rope.size, rope_base(settings, "rope.freq_base_swa"), False, config.context_length),
    )


def translate(model: Translation) -> None:
    hf, metadata = model.hf, model.metadata
    hf.only("use_bidirectional_attention", False)
    hf.only("attn_logit_softcapping", None)
    hf_config.translate_sizes(model)
    hf_config.translate_activation(model, "hidden_activation", "gelu_pytorch_tanh")
    regular = periodic(metadata["block_count"], hf.integer("sliding_window_pattern", PERIOD))
    hf_config.translate_window(model, hf_config.layer_types(hf, "sliding_attention", regular), PERIOD)

    ropes = Settings(hf.section("rope_parameters"), hf.source)
    ropes.only("rope_type", None)
    translate_rope(model, rope_settings(hf, ropes.section("full_attention") | hf.section("rope_scaling")))
    sliding = rope_settings(hf, {"rope_theta": hf.raw("rope_local_base_freq")} | ropes.section("sliding_attention"))
    sliding.only("rope_type", "default")
    metadata["rope.freq_base_swa"] = rope_base(sliding, "rope_theta")

    sizes = ("block_count", "embedding_length", "attention.head_count", "attention.key_length")
    if (scalar := hf.number("query_pre_attn_scalar")) != _query_scalar(*(metadata[key] for key in sizes)):
        metadata[OWN + "attention_scale"] = scalar**-0.5
    if "final_logit_softcapping" in hf:
        metadata["final_logit_softcapping"] = hf.number("final_logit_softcapping")
    model.change(r"norm\.weight", plus_one)


ARCHITECTURE = Architecture(
    name="gemma3",
    configure=configure,
    slots=slots,
    block=Gemma3,
    model_types={"gemma3_text": _DEFAULTS, "gemma3": _DEFAULTS},
    translate=translate,
    renames={
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    },
    llama_cpp_reads=("attention.sliding_window", "final_logit_softcapping"),
)
