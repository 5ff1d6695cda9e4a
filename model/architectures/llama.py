"""Llama; Mistral, which adds a sliding window; and Mixtral, whose feed-forward layer is a mixture of experts."""

from jitney.model.architectures.common import hf_config, hf_experts, hf_export
from jitney.model.architectures.common.architecture import Architecture
from jitney.model.architectures.common.gguf_rope import LLAMA3_DIVISORS
from jitney.model.architectures.common.hyperparameters import MAX_EXPERTS, Hyperparameters
from jitney.model.architectures.common.translation import Translation
from jitney.model.config import Config, LayerSpec
from jitney.model.layers.mixture import Mixture

BIASES = tuple(
    f"{name}.bias" for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
)
_EXPERT = [f"block_sparse_moe.experts.{{}}.{part}.weight" for part in ("w1", "w3", "w2")]
_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-6, "sliding_window": 4096}
_MIXTRAL = {
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "sliding_window": None,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}


def configure(file: Hyperparameters) -> Config:
    feed_forward = file.mixture(width_key="feed_forward_length") if file.raw("expert_count") else file.feed_forward()
    return file.config(file.repeated(LayerSpec(file.attention(interleaved=True), feed_forward)))


def translate(model: Translation) -> None:
    hf = model.settings
    hf_config.translate_decoder(model)
    if hf.raw("model_type") != "llama":
        hf.only("layer_types", None)
        hf_config.translate_window(model)
    if hf.raw("model_type") == "mixtral":
        hf_experts.translate_experts(model, "num_experts", "num_local_experts")
        hf_experts.stack_experts(model, _EXPERT, model.metadata["expert_count"])


def update(model: Translation) -> None:
    """The first GGUF files of Mixtral have a tensor for each expert."""
    if count := model.settings.integer("expert_count", 0, low=0, high=MAX_EXPERTS):
        hf_experts.stack_experts(model, [f"ffn_{part}.{{}}.weight" for part in hf_experts.PARTS], count)


def hf_settings(config: Config) -> hf_export.HfSettings:
    window = {"sliding_window": hf_export.window(config)}
    if isinstance(hf_export.feed_forward_of(config), Mixture):
        experts = hf_export.experts(config, "num_local_experts", "intermediate_size")
        return hf_export.decoder(config, "mixtral", "Mixtral") | window | experts
    if hf_export.window(config):
        return hf_export.decoder(config, "mistral", "Mistral") | window
    return hf_export.decoder(config, "llama", "Llama")


ARCHITECTURE = Architecture(
    name="llama",
    configure=configure,
    model_types={
        "llama": {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6},
        "mistral": _MISTRAL,
        "mistral3": _MISTRAL | {"tie_word_embeddings": True},  # the wrapper that also takes images
        "mixtral": _MISTRAL | _MIXTRAL,
    },
    translate=translate,
    hf_settings=hf_settings,
    hf_shapes=lambda shapes: hf_experts.singly(shapes, _EXPERT),
    permute=hf_config.interleave_rope,
    renames={**hf_experts.RENAMES, "block_sparse_moe.gate": "ffn_gate_inp"},
    update=update,
    llama_cpp_reads=(LLAMA3_DIVISORS, *BIASES),
)
