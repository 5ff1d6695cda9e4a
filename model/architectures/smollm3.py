"""SmolLM3: llama, with no rope in every fourth layer."""

import numpy as np

from jitney.model.architectures.common import hf_config, hf_export
from jitney.model.architectures.common.architecture import Architecture
from jitney.model.architectures.common.gguf_rope import OWN
from jitney.model.architectures.common.hyperparameters import Hyperparameters, periodic
from jitney.model.architectures.common.translation import Translation
from jitney.model.config import Config, LayerSpec
from jitney.model.layers.attention import Attention

PERIOD = 4
_ROTATES = OWN + "rope_layers"
_DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 4, "rms_norm_eps": 1e-6, "rope_theta": 2e6}


def configure(file: Hyperparameters) -> Config:
    rope, feed_forward = file.rope(), file.feed_forward()
    rotates = file.choices(_ROTATES, (True, False), file.layers) if _ROTATES in file else periodic(file.layers, PERIOD)
    attention: list[Attention] = [
        file.attention(rope=rope if has_rope else None, interleaved=True, window=window)
        for has_rope, window in zip(rotates, file.windows(), strict=True)
    ]
    return file.config([LayerSpec(mixer, feed_forward) for mixer in attention])


def translate(model: Translation) -> None:
    hf = model.settings
    hf_config.translate_decoder(model)
    layers = model.metadata["block_count"]
    rotates = periodic(layers, hf.integer("no_rope_layer_interval", PERIOD))
    if "no_rope_layers" in hf:  # despite the name, 1 marks a layer with rope
        rotates = [bool(mark) for mark in hf.choices("no_rope_layers", (0, 1, False, True), layers)]
    if rotates != periodic(layers, PERIOD):
        model.metadata[_ROTATES] = np.array(rotates)
    # transformers masks by layer_types, and use_sliding_window only fills those in.
    usual = [hf.flag("use_sliding_window", False) and not has_rope for has_rope in rotates]
    hf_config.translate_window(model, hf_config.layer_types(hf, "sliding_attention", usual))


def hf_settings(config: Config) -> hf_export.HfSettings:
    rotates = {"no_rope_layers": [int(spec.mixer.rope is not None) for spec in config.layer_specs]}
    return hf_export.decoder(config, "smollm3", "SmolLM3") | hf_export.optional_sliding_layers(config) | rotates


ARCHITECTURE = Architecture(
    name="smollm3",
    configure=configure,
    model_types={"smollm3": _DEFAULTS | {"tie_word_embeddings": True}},
    translate=translate,
    hf_settings=hf_settings,
    permute=hf_config.interleave_rope,
)
