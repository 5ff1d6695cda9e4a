"""OLMo 2, whose norms follow the branches, and OLMo 3, which adds sliding layers. GGUF calls both olmo2."""

from jitney.model.architectures.common import hf_config, hf_export
from jitney.model.architectures.common.architecture import Architecture
from jitney.model.architectures.common.gguf_rope import sliding_rope
from jitney.model.architectures.common.hf_rope import layer_ropes, translate_rope
from jitney.model.architectures.common.hyperparameters import POST_NORMS, Hyperparameters
from jitney.model.architectures.common.translation import Translation
from jitney.model.config import Config, LayerSpec

PERIOD = 4
_DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}


def configure(file: Hyperparameters) -> Config:
    rope = file.rope()
    layer = LayerSpec(file.attention(rope=rope, norms="all heads"), file.feed_forward(), (None, None), POST_NORMS)
    return file.config(file.repeated(layer, PERIOD, rope=sliding_rope(file, rope.size, rope.base)))


def translate(model: Translation) -> None:
    hf = model.settings
    if hf.raw("model_type") == "olmo2":
        hf_config.translate_decoder(model)
        return
    hf_config.translate_sizes(model)
    hf_config.translate_activation(model, "hidden_act", "silu")
    hf_config.translate_sliding_layers(model, PERIOD)
    rope, model.metadata["rope.freq_base_swa"] = layer_ropes(hf, hf.raw("rope_theta"))
    translate_rope(model, rope)


def hf_settings(config: Config) -> hf_export.HfSettings:
    if not hf_export.window(config):
        return hf_export.decoder(config, "olmo2", "Olmo2")
    settings = hf_export.decoder(config, "olmo3", "Olmo3") | hf_export.sliding_layers(config)
    # transformers 5 gives rope_theta to the global layers alone, so each kind of layer names its own too.
    bases = {
        "full_attention": settings["rope_theta"],
        "sliding_attention": hf_export.attention(config, sliding=True).rope.base,
    }
    ropes = {kind: {"rope_type": "default", "rope_theta": base} for kind, base in bases.items()}
    ropes["full_attention"] |= settings["rope_scaling"] or {}
    return settings | {"rope_parameters": ropes}


ARCHITECTURE = Architecture(
    name="olmo2",
    configure=configure,
    model_types={"olmo2": _DEFAULTS, "olmo3": _DEFAULTS | {"rope_theta": 5e5, "sliding_window": 4096}},
    translate=translate,
    hf_settings=hf_settings,
    renames={"post_attention_layernorm": "post_attention_norm", "post_feedforward_layernorm": "post_ffw_norm"},
    llama_cpp_reads=("attention.sliding_window",),
)
