"""Phi-3, Phi-3.5 and Phi-4: llama stored with fused matrices, often with longrope."""

from jitney.model.architectures.common.architecture import QKV, Architecture, Fused
from jitney.model.architectures.common.gguf_rope import LONG_DIVISORS, SHORT_DIVISORS
from jitney.model.architectures.common.hf_config import translate_activation, translate_sizes, translate_window
from jitney.model.architectures.common.hf_rope import rope_settings, translate_rope
from jitney.model.architectures.common.translation import Translation
from jitney.model.config import LayerSpec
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


ARCHITECTURE = Architecture(
    name="phi3",
    configure=lambda file: file.config(file.repeated(LayerSpec(file.attention(), file.feed_forward()))),
    model_types={
        "phi3": {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
    },
    translate=translate,
    renames={"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"},
    fused=lambda layer: (QKV, Fused("ffn_up", ("ffn_gate", "ffn_up"))),
    llama_cpp_reads=(SHORT_DIVISORS, LONG_DIVISORS),
)
