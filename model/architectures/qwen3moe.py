"""Qwen3 with a mixture of experts for its feed-forward layer."""

from jitney.model.architectures import qwen2
from jitney.model.architectures.common import hf_experts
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


ARCHITECTURE = Architecture(
    name="qwen3moe",
    configure=configure,
    model_types={
        "qwen3_moe": {**qwen2.DEFAULTS, "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8}
    },
    translate=translate,
    renames=hf_experts.RENAMES,
)
