"""Qwen3 with a mixture of experts for its feed-forward layer."""

from jitney.model.architectures import qwen2
from jitney.model.architectures.common import hf_experts, hf_export
from jitney.model.architectures.common.architecture import Architecture
from jitney.model.architectures.common.gguf_rope import OWN
from jitney.model.architectures.common.hf_config import translate_decoder, translate_window
from jitney.model.architectures.common.hyperparameters import Hyperparameters
from jitney.model.architectures.common.translation import Translation
from jitney.model.config import Config, LayerSpec


def configure(file: Hyperparameters) -> Config:
    return file.config(file.repeated(LayerSpec(file.attention(norms="each head"), file.mixture())))


def translate(model: Translation) -> None:
    hf = model.settings
    hf.only("decoder_sparse_step", 1)
    hf.only("mlp_only_layers", [])
    translate_decoder(model)
    if hf.flag("use_sliding_window", False):
        translate_window(model)
    hf_experts.translate_experts(model, "num_local_experts", "num_experts")
    model.metadata["expert_feed_forward_length"] = hf.integer("moe_intermediate_size")
    if not hf.flag("norm_topk_prob", False):
        model.metadata[OWN + "normalize_experts"] = False


def hf_settings(config: Config) -> hf_export.HfSettings:
    return {
        **hf_export.decoder(config, "qwen3_moe", "Qwen3Moe"),
        **hf_export.experts(config, "num_experts"),
        "norm_topk_prob": hf_export.feed_forward_of(config).normalized,
        "sliding_window": hf_export.window(config),
        "use_sliding_window": bool(hf_export.window(config)),
    }


ARCHITECTURE = Architecture(
    name="qwen3moe",
    configure=configure,
    model_types={
        "qwen3_moe": {**qwen2.DEFAULTS, "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8}
    },
    translate=translate,
    hf_settings=hf_settings,
    hf_shapes=hf_experts.singly,
    renames=hf_experts.RENAMES,
)
