"""Gemma 3: sliding layers, with their own rope, between global ones."""

from jitney.model.architectures.common import gemma, hf_config, hf_export
from jitney.model.architectures.common.architecture import Architecture
from jitney.model.architectures.common.gguf_rope import sliding_rope
from jitney.model.architectures.common.hf_rope import layer_ropes, translate_rope
from jitney.model.architectures.common.hyperparameters import POST_NORMS, Hyperparameters
from jitney.model.architectures.common.translation import Translation, plus_one
from jitney.model.config import Config, LayerSpec
from jitney.model.layers.attention import Attention

PERIOD, DEPTH_OF_27B = 6, 62
_DEFAULTS = gemma.DEFAULTS | {"rope_local_base_freq": 1e4, "rope_theta": 1e6, "vocab_size": 262208}
_OLLAMA_KEYS = {"rope.global.freq_base": "rope.freq_base", "rope.local.freq_base": "rope.freq_base_swa"}
_EPSILON = "attention.layer_norm_rms_epsilon"


def configure(file: Hyperparameters) -> Config:
    rope = file.rope()
    attention: Attention = file.attention(rope=rope, scale=gemma.attention_scale(file, DEPTH_OF_27B), norms="each head")
    layer = LayerSpec(attention, file.feed_forward("gelu_tanh"), norms_after=POST_NORMS)
    return gemma.config(file, file.repeated(layer, PERIOD, rope=sliding_rope(file, rope.size)))


def translate(model: Translation) -> None:
    hf = model.settings
    hf.only("use_bidirectional_attention", False)
    hf.only("attn_logit_softcapping", None)
    gemma.translate(model)
    gemma.translate_attention_scale(model, DEPTH_OF_27B)
    hf_config.translate_sliding_layers(model, hf.integer("sliding_window_pattern", PERIOD), PERIOD)
    rope, model.metadata["rope.freq_base_swa"] = layer_ropes(hf, hf.raw("rope_local_base_freq"))
    translate_rope(model, rope)
    model.change(r"norm\.weight", plus_one)


def update(model: Translation) -> None:
    """Ollama's files have their own keys for the ropes, and leave out what Ollama knows of the published models."""
    file, metadata = model.settings, model.metadata
    for theirs, ours in _OLLAMA_KEYS.items():
        if theirs in file and metadata.setdefault(ours, metadata.pop(theirs)) != file.raw(theirs):
            raise file.refusal(theirs, f"but {ours} is {file.raw(ours)}")
    assumed: dict[str, object] = {_EPSILON: 1e-6, "rope.freq_base": 1e6}
    if "vision.block_count" in file and not {"rope.scaling.type", "rope.scaling.factor"} & metadata.keys():
        assumed |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}  # in every size that takes images
    if missing := {key: value for key, value in assumed.items() if key not in metadata}:
        metadata |= missing
        listed = ", ".join(f"{key} {value}" for key, value in missing.items())
        model.notices.append(f"the file lacks settings, for which those of the published Gemma 3 are used: {listed}")


def hf_settings(config: Config) -> hf_export.HfSettings:
    return gemma.hf_settings(config, "gemma3_text", "Gemma3") | {
        "query_pre_attn_scalar": gemma.hf_scalar(config),
        "rope_local_base_freq": hf_export.attention(config, sliding=True).rope.base,
    }


ARCHITECTURE = Architecture(
    name="gemma3",
    configure=configure,
    model_types={"gemma3_text": _DEFAULTS, "gemma3": _DEFAULTS},
    translate=translate,
    hf_settings=hf_settings,
    renames=gemma.RENAMES,
    update=update,
    llama_cpp_reads=("attention.sliding_window", "final_logit_softcapping"),
)
