"""Gemma 2: sliding and global layers in turn, with soft limits on the attention scores and on the logits."""

from jitney.model.architectures.common import gemma, hf_config, hf_export
from jitney.model.architectures.common.architecture import Architecture
from jitney.model.architectures.common.gguf_rope import OWN
from jitney.model.architectures.common.hf_rope import rope_settings, translate_rope
from jitney.model.architectures.common.hyperparameters import POST_NORMS, Hyperparameters
from jitney.model.architectures.common.translation import Translation, plus_one
from jitney.model.config import Config, LayerSpec
from jitney.model.layers.attention import Attention

PERIOD, DEPTH_OF_27B = 2, 46
_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}


def configure(file: Hyperparameters) -> Config:
    scores, logits = (file.number(OWN + key, file.number(key, cap, low=0), low=0) for key, cap in _CAPS.items())
    rope = file.rope()
    file.only("rope.freq_base_swa", rope.base)
    attention: Attention = file.attention(rope=rope, scale=gemma.attention_scale(file, DEPTH_OF_27B), cap=scores)
    layer = LayerSpec(attention, file.feed_forward("gelu_tanh"), norms_after=POST_NORMS)
    return gemma.config(file, file.repeated(layer, PERIOD, window=4096), logit_cap=logits)


def translate(model: Translation) -> None:
    hf = model.settings
    hf.only("use_bidirectional_attention", False)
    gemma.translate(model)
    gemma.translate_attention_scale(model, DEPTH_OF_27B)
    hf_config.translate_sliding_layers(model, PERIOD)
    translate_rope(model, rope_settings(hf))
    for key in _CAPS:  # GGUF cannot turn these off
        model.metadata |= {key: hf.number(key)} if key in hf else {OWN + key: 0.0}
    model.change(r"norm\.weight", plus_one)


def hf_settings(config: Config) -> hf_export.HfSettings:
    cap = hf_export.attention(config).cap or None
    scores = {"attn_logit_softcapping": cap, "query_pre_attn_scalar": gemma.hf_scalar(config)}
    return gemma.hf_settings(config, "gemma2", "Gemma2") | scores


ARCHITECTURE = Architecture(
    name="gemma2",
    configure=configure,
    model_types={"gemma2": gemma.DEFAULTS | _CAPS | {"max_position_embeddings": 8192, "vocab_size": 256000}},
    translate=translate,
    hf_settings=hf_settings,
    renames=gemma.RENAMES,
    llama_cpp_reads=("attention.sliding_window", "final_logit_softcapping"),
)
