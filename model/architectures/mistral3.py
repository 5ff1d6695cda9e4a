"""Ministral 3 and its kin: llama, with queries that grow each time the position passes the original context."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from jitney.model.architectures.common import hf_config, hf_export
from jitney.model.architectures.common.architecture import Architecture
from jitney.model.architectures.common.gguf_rope import scaling_factor
from jitney.model.architectures.common.hf_rope import rope_settings, translate_rope
from jitney.model.architectures.common.hyperparameters import Hyperparameters
from jitney.model.architectures.common.translation import Translation
from jitney.model.config import Config, LayerSpec
from jitney.model.layers.attention import Attention, Heads
from jitney.model.layers.step import Step
from jitney.model.rope import yarn_gain

_STRENGTH = "rope.scaling.yarn_log_multiplier"
_MOST_SPANS = 1 << 16
_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


@dataclass(frozen=True)
class TemperedAttention(Attention):
    """Llama 4's attention temperature: a query is scaled by `1 + beta * log(1 + position // span)`."""

    beta: float = 0.0
    span: int = 1

    def positioned(self, step: Step, part: str, x: Heads) -> Heads:
        x = super().positioned(step, part, x)
        if part != "q" or not self.beta:
            return x
        # A table, since XLA's logarithm does not give the same bits in every program.
        factors = 1 + self.beta * np.log1p(np.arange(step.config.context_length // self.span + 1))
        return x * jnp.asarray(factors, jnp.float32)[step.tap.positions // self.span][..., None, None]


def _gain(factor: float, strength: float) -> float:
    return yarn_gain(factor) / yarn_gain(factor, strength)


def configure(file: Hyperparameters) -> Config:
    rope = file.rope(gain=_gain(scaling_factor(file), file.number(_STRENGTH, 0, low=0)))
    if file.context > _MOST_SPANS * rope.original_context:
        raise file.refusal("context_length", f"which is over {_MOST_SPANS} times the original context")
    beta = file.number("attention.temperature_scale", 0, low=0)
    attention = file.attention(TemperedAttention, rope=rope, interleaved=True, beta=beta, span=rope.original_context)
    return file.config(file.repeated(LayerSpec(attention, file.feed_forward())))


def translate(model: Translation) -> None:
    hf = model.settings
    hf.only("layer_types", None)
    hf_config.translate_sizes(model)
    hf_config.translate_activation(model, "hidden_act", "silu")
    hf_config.translate_window(model)
    rope, gain = rope_settings(hf), None
    if beta := rope.number("llama_4_scaling_beta", 0, low=0):
        model.metadata["attention.temperature_scale"] = beta
        model.metadata["rope.scaling.original_context_length"] = rope.integer("original_max_position_embeddings")
    if rope.raw("rope_type") == "yarn" and (strength := rope.number("mscale_all_dim", 0, low=0)):
        model.metadata[_STRENGTH], gain = strength, _gain(rope.number("factor"), strength)
    translate_rope(model, rope, gain=gain)


def hf_settings(config: Config) -> hf_export.HfSettings:
    settings, attention = hf_export.decoder(config, "ministral3", "Ministral3"), hf_export.attention(config)
    rope = {"rope_type": "default", "rope_theta": settings.pop("rope_theta"), **(settings.pop("rope_scaling") or {})}
    rope |= {"llama_4_scaling_beta": attention.beta, "original_max_position_embeddings": attention.span}
    return settings | {"rope_parameters": rope, "sliding_window": hf_export.window(config)}


ARCHITECTURE = Architecture(
    name="mistral3",
    configure=configure,
    model_types={
        "ministral3": {
            "head_dim": 128,
            "max_position_embeddings": 262144,
            "num_key_value_heads": 8,
            "rms_norm_eps": 1e-5,
            "rope_parameters": _ROPE,
            "sliding_window": None,
        }
    },
    translate=translate,
    hf_settings=hf_settings,
    permute=hf_config.interleave_rope,
    llama_cpp_reads=(_STRENGTH,),
)
