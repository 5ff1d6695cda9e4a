"""Phi-3, Phi-3.5 and Phi-4: llama stored with fused matrices, often with longrope."""

from jitney.model.architectures.common import hf_export
from jitney.model.architectures.common.architecture import QKV, Architecture, Fused
from jitney.model.architectures.common.gguf_rope import LONG_DIVISORS, SHORT_DIVISORS
from jitney.model.architectures.common.hf_config import translate_activation, translate_sizes, translate_window
from jitney.model.architectures.common.hf_rope import rope_settings, translate_rope
from jitney.model.architectures.common.translation import Translation
from jitney.model.config import Config, LayerSpec
from jitney.model.metadata import Metadata


def translate(model: Translation) -> None:
    hf = model.settings
    translate_sizes(model)
    translate_activation(model, "hidden_act", "silu")
    rope = rope_settings(hf)
    if rope.raw("rope_type") in ("su", "yarn"):  # what the first releases called longrope
        rope = Metadata({**rope.values, "rope_type": "longrope"}, rope.source)
    translate_rope(model, rope, partial=True)
    model.metadata["rope.scaling.original_context_length"] = hf.integer("original_max_position_embeddings")
    model.metadata["attention.sliding_window"] = 0
    translate_window(model)


def hf_settings(config: Config) -> hf_export.HfSettings:
    settings, rope = hf_export.decoder(config, "phi3", "Phi3"), config.ropes[0]
    if scaling := settings["rope_scaling"]:  # Phi-3's first releases have the kind under this key
        scaling["type"] = scaling["rope_type"]
    return settings | {
        "original_max_position_embeddings": rope.original_context,
        "partial_rotary_factor": hf_export.rotated_share(config),
        "sliding_window": hf_export.window(config),
    }


ARCHITECTURE = Architecture(
    name="phi3",
    configure=lambda file: file.config(file.repeated(LayerSpec(file.attention(), file.feed_forward()))),
    model_types={
        "phi3": {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
    },
    translate=translate,
    hf_settings=hf_settings,
    renames={"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"},
    fused=lambda layer: (QKV, Fused("ffn_up", ("ffn_gate", "ffn_up"))),
    llama_cpp_reads=(SHORT_DIVISORS, LONG_DIVISORS),
)
