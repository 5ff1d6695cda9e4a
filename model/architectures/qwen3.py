"""Qwen3: each head's queries and keys are normed before they are rotated."""

from jitney.model.architectures import qwen2
from jitney.model.architectures.common import hf_export
from jitney.model.architectures.common.architecture import Architecture
from jitney.model.architectures.common.hyperparameters import Hyperparameters
from jitney.model.config import Config, LayerSpec


def configure(file: Hyperparameters) -> Config:
    return file.config(file.repeated(LayerSpec(file.attention(norms="each head"), file.feed_forward())))


ARCHITECTURE = Architecture(
    name="qwen3",
    configure=configure,
    model_types={"qwen3": {**qwen2.DEFAULTS, "head_dim": 128}},
    translate=qwen2.translate,
    hf_settings=lambda config: hf_export.decoder(config, "qwen3", "Qwen3") | hf_export.optional_sliding_layers(config),
)
