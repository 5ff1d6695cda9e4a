"""Granite: llama, with multipliers on the embedding, the attention scores, the branches and the logits."""

from jitney.model.architectures import llama
from jitney.model.architectures.common import hf_config, hf_export
from jitney.model.architectures.common.architecture import Architecture
from jitney.model.architectures.common.hyperparameters import Hyperparameters
from jitney.model.architectures.common.translation import Translation
from jitney.model.config import Config, LayerSpec
from jitney.model.layers.attention import Attention

_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


def configure(file: Hyperparameters) -> Config:
    scores, embedding, residual, logits = (file.number(key, 0, low=0) for key in _MULTIPLIERS)  # 0 is unset
    rope = file.rope()
    rotates = file.flag("rope.scaling.finetuned", True)  # Granite's files use this key to turn rope off
    attention: Attention = file.attention(
        rope=rope if rotates else None, interleaved=True, scale=scores or file.head_size() ** -0.5
    )
    layer = LayerSpec(attention, file.feed_forward(), residual_scale=residual or 1.0)
    return file.config([layer] * file.layers, embedding_scale=embedding or 1.0, logit_scale=1 / (logits or 1))


def translate(model: Translation) -> None:
    hf_config.translate_decoder(model)
    model.metadata |= {key: model.settings.number(name, 1) for key, name in _MULTIPLIERS.items()}


def hf_settings(config: Config) -> hf_export.HfSettings:
    values = hf_export.attention(config).scale, config.embedding_scale, config.layer_specs[0].residual_scale
    multipliers = zip(_MULTIPLIERS.values(), (*values, 1 / config.logit_scale), strict=True)
    return hf_export.decoder(config, "granite", "Granite") | dict(multipliers)


ARCHITECTURE = Architecture(
    name="granite",
    configure=configure,
    model_types={"granite": {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6}},
    translate=translate,
    hf_settings=hf_settings,
    permute=hf_config.interleave_rope,
    llama_cpp_reads=llama.BIASES,
)
