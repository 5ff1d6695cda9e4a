"""Qwen2 and Qwen2.5: llama with biases on queries, keys and values."""

from jitney.model.architectures.common import hf_export
from jitney.model.architectures.common.architecture import Architecture
from jitney.model.architectures.common.hf_config import layer_types, translate_decoder, translate_window
from jitney.model.architectures.common.translation import Translation
from jitney.model.config import LayerSpec

DEFAULTS = {"max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "sliding_window": 4096}


def translate(model: Translation) -> None:
    hf = model.settings
    translate_decoder(model)
    if hf.flag("use_sliding_window", False):
        first = hf.integer("max_window_layers", 28, low=0)
        later = [layer >= first for layer in range(model.metadata["block_count"])]
        translate_window(model, layer_types(hf, "sliding_attention", later))


ARCHITECTURE = Architecture(
    name="qwen2",
    configure=lambda file: file.config(file.repeated(LayerSpec(file.attention(), file.feed_forward()))),
    model_types={"qwen2": DEFAULTS},
    translate=translate,
    hf_settings=lambda config: hf_export.decoder(config, "qwen2", "Qwen2") | hf_export.optional_sliding_layers(config),
    llama_cpp_reads=("attn_q.bias", "attn_k.bias", "attn_v.bias"),
)
