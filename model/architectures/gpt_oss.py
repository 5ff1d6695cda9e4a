"""gpt-oss: attention with sinks, sliding and global in turn, and experts with biases and a clamped gate."""

from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np

from jitney.model.architectures.common import hf_config, hf_experts, hf_export
from jitney.model.architectures.common.architecture import Architecture
from jitney.model.architectures.common.gguf_rope import OWN
from jitney.model.architectures.common.hf_rope import rope_settings, translate_rope
from jitney.model.architectures.common.hyperparameters import Hyperparameters
from jitney.model.architectures.common.translation import Translation, transposed
from jitney.model.config import Config, LayerSpec
from jitney.model.errors import JitneyError
from jitney.model.files.checkpoint import Tensor
from jitney.model.files.views import take
from jitney.model.layers.mixture import Mixture
from jitney.model.layers.step import Step
from jitney.model.ops.fusion import Pending, Value

PERIOD = 2
_GATE = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}
_BIASED = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
_DEFAULTS = {
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "num_experts_per_tok": 4,
    "num_key_value_heads": 8,
    "num_local_experts": 128,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
    "rope_theta": 150000.0,
    "sliding_window": 128,
}


@dataclass(frozen=True)
class ClampedMixture(Mixture):
    alpha: float = 1.0
    limit: float = np.inf

    def gated(self, step: Step, gate: Pending, up: Pending) -> Value:
        clamped = jnp.minimum(gate.value, self.limit)
        return step.activate(self.alpha * clamped, "sigmoid") * clamped * (up.value.clip(-self.limit, self.limit) + 1)


def configure(file: Hyperparameters) -> Config:
    alpha, limit = (file.number(OWN + key, usual) for key, usual in _GATE.items())
    rope = file.rope(truncate=False)
    file.only("rope.freq_base_swa", rope.base)
    mixture = file.mixture(ClampedMixture, alpha=alpha, limit=limit)
    layer = LayerSpec(file.attention(rope=rope, sinks=True), mixture, ("attn_norm", "post_attention_norm"))
    return file.config(file.repeated(layer, PERIOD))


def translate(model: Translation) -> None:
    hf, metadata = model.settings, model.metadata
    hf_config.translate_sizes(model)
    hf_config.translate_sliding_layers(model, PERIOD)
    translate_rope(model, rope_settings(hf))
    if metadata.get("rope.scaling.type") == "yarn" and metadata.pop(OWN + "yarn_truncate", True):
        metadata[OWN + "yarn_truncate"] = True
    hf_experts.translate_experts(model, "num_experts", "num_local_experts")
    metadata["expert_feed_forward_length"] = hf.integer("intermediate_size")
    metadata |= {
        OWN + key: hf.number(key) for key, usual in _GATE.items() if hf.number(key, usual) != np.float32(usual)
    }
    # Float experts are stored as [in, out]; MXFP4 ones already have a row for each output.
    model.change(r"_exps\.weight", lambda experts: experts if experts.quantized else transposed(experts))
    for name in [name for name in model.tensors if ".ffn_gate_up_exps." in name]:
        both = model.tensors.pop(name)
        for first, part in enumerate(("gate", "up")):
            model.add(replace(_alternate(both, first), name=name.replace("gate_up", part)))


def _alternate(both: Tensor, first: int) -> Tensor:
    """Gate and up take turns along the outputs."""
    if len(both.shape) < 2 or not both.shape[1] or both.shape[1] % 2:
        raise JitneyError(f"{both.name} has shape {both.shape}, but must have an even number of outputs")
    return take(both, np.arange(first, both.shape[1], 2), axis=1)


def hf_settings(config: Config) -> hf_export.HfSettings:
    settings, mixture = hf_export.decoder(config, "gpt_oss", "GptOss"), hf_export.feed_forward_of(config)
    return {
        **settings,
        **hf_export.sliding_layers(config),
        **hf_export.experts(config, "num_local_experts", "intermediate_size"),
        **dict(zip(_GATE, (mixture.alpha, mixture.limit), strict=True)),
        "rope_scaling": settings["rope_scaling"] or {"rope_type": "default"},
    }


def hf_shapes(shapes: hf_export.Shapes) -> hf_export.Shapes:
    return {
        name: (shape[0], *shape[:0:-1]) if len(shape) == 3 else shape
        for name, shape in hf_experts.fused(shapes).items()
    }


ARCHITECTURE = Architecture(
    name="gpt-oss",
    configure=configure,
    model_types={"gpt_oss": _DEFAULTS},
    translate=translate,
    hf_settings=hf_settings,
    hf_shapes=hf_shapes,
    renames={
        **hf_experts.RENAMES,
        "mlp.experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
        "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
        "mlp.router": "ffn_gate_inp",
        "post_attention_layernorm": "post_attention_norm",
        "self_attn.sinks": "attn_sinks.weight",
    },
    llama_cpp_reads=("attention.sliding_window", *(f"{name}.bias" for name in _BIASED)),
    llama_cpp_differs="llama.cpp rounds the ends of YaRN's range, which gpt-oss does not, so its logits will differ",
)
