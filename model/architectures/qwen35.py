"""Qwen3.5: gated DeltaNet layers, with gated attention in the last layer of each period."""

from collections.abc import Callable, Sequence

import numpy as np

from jitney.model.architectures.common import hf_config, hf_export
from jitney.model.architectures.common.architecture import QKV, Architecture, Fused
from jitney.model.architectures.common.gguf_rope import OWN
from jitney.model.architectures.common.hf_rope import rope_settings, translate_rope
from jitney.model.architectures.common.hyperparameters import MAX_HEAD_SIZE, MAX_HEADS, Hyperparameters, periodic
from jitney.model.architectures.common.translation import Translation, computed, plus_one, squeezed
from jitney.model.config import Config, LayerSpec
from jitney.model.files.checkpoint import Tensor
from jitney.model.files.views import take
from jitney.model.layers.attention import Attention
from jitney.model.layers.deltanet import DeltaNet
from jitney.model.layers.feed_forward import FeedForward
from jitney.model.layers.mixture import Mixture

_RECURRENT = OWN + "recurrent_layers"
LAYER_LISTS = ("attention.recurrent_layers", _RECURRENT)  # keys that say for each block whether it is DeltaNet
DEFAULTS = {
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "partial_rotary_factor": 0.25,
    "rms_norm_eps": 1e-6,
}


def configure(file: Hyperparameters, feed_forward: FeedForward | Mixture | None = None) -> Config:
    file.raw("rope.dimension_sections")  # for text, the sections' positions are all the same
    recurrent = periodic(file.layers, file.integer(key := "full_attention_interval", 4))
    for listed in LAYER_LISTS:
        if listed in file:
            recurrent = file.choices(key := listed, (True, False), file.integer("block_count"))[: file.layers]
    if all(recurrent):
        raise file.refusal(key, f"but one of the {file.layers} layers must have full attention")
    attention: Attention = file.attention(norms="each head", gated=True)
    deltanet, period = _deltanet(file), _period(recurrent)
    feed_forward, norms = feed_forward or file.feed_forward(), ("attn_norm", "post_attention_norm")
    return file.config(
        [
            LayerSpec(
                deltanet if recurs else attention, feed_forward, norms, stack=n % period if period else 1 - recurs
            )
            for n, recurs in enumerate(recurrent)
        ]
    )


def _deltanet(file: Hyperparameters) -> DeltaNet:
    key_heads, value_heads = (file.integer(key, high=MAX_HEADS) for key in ("ssm.group_count", "ssm.time_step_rank"))
    if value_heads % key_heads:
        raise file.refusal("ssm.group_count", f"which does not divide the {value_heads} value heads")
    key_size = file.integer("ssm.state_size", high=MAX_HEAD_SIZE)
    value_size = file.integer(OWN + "ssm_value_size", key_size, high=MAX_HEAD_SIZE)
    file.only("ssm.inner_size", value_heads * value_size)
    return DeltaNet(key_heads, value_heads, key_size, value_size, file.integer("ssm.conv_kernel", low=2, high=16))


def _period(recurrent: list[bool]) -> int:
    """0 if the layers of attention do not come at one interval."""
    period = [*recurrent, False].index(False) + 1
    return period if recurrent == periodic(len(recurrent), period) else 0


def fused(layer: LayerSpec) -> Sequence[Fused]:
    if isinstance(layer.mixer, Attention):
        return (Fused("attn_q", ("attn_q", "attn_gate"), groups=layer.mixer.heads),)
    return QKV, Fused("ssm_conv1d", ("ssm_conv_q", "ssm_conv_k", "ssm_conv_v"))


def translate(model: Translation) -> None:
    hf = model.settings
    hf.only("hidden_act", "silu")
    hf.only("attn_output_gate", True)
    hf.choice("output_gate_type", ("silu", "swish"), "silu")
    hf_config.translate_sizes(model)
    rope = rope_settings(hf)
    sections = rope.integers("mrope_section", 3, range(MAX_HEAD_SIZE)) if "mrope_section" in rope else [11, 11, 10]
    translate_rope(model, rope, partial=True)
    regular = periodic(model.metadata["block_count"], hf.integer("full_attention_interval", 4))
    recurrent = hf_config.layer_types(hf, "linear_attention", regular)
    period = _period(recurrent)
    model.metadata |= {"full_attention_interval": period} if period else {_RECURRENT: np.array(recurrent)}
    key_heads, value_heads = hf.integer("linear_num_key_heads"), hf.integer("linear_num_value_heads")
    key_size, value_size = hf.integer("linear_key_head_dim"), hf.integer("linear_value_head_dim")
    model.metadata |= {
        "rope.dimension_sections": np.array([*sections, 0], np.int32),
        "ssm.conv_kernel": hf.integer("linear_conv_kernel_dim"),
        "ssm.state_size": key_size,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": value_heads * value_size,
    }
    if value_size != key_size:
        model.metadata[OWN + "ssm_value_size"] = value_size
    model.change(r"\.ssm_conv1d\.weight", squeezed)
    model.change(r"\.ssm_a", lambda logs: computed(logs, lambda values: -np.exp(values), lambda rates: np.log(-rates)))
    model.change(r"(?<!ssm_)norm\.weight", plus_one)


def permute(model: Translation) -> None:
    keys = ("ssm.group_count", "ssm.time_step_rank", "ssm.state_size")
    key_heads, value_heads, key_size = (model.metadata[key] for key in keys)
    value_size = model.metadata.get(OWN + "ssm_value_size", key_size)

    def in_turns(size: int, axis: int = 0, start: int = 0) -> Callable[[Tensor], Tensor]:
        """Value heads are grouped by their key head in Hugging Face's order. In GGUF's, key heads take turns."""

        def move(tensor: Tensor) -> Tensor:
            if value_heads % key_heads or tensor.shape[axis : axis + 1] != (start + value_heads * size,):
                return tensor  # to be refused when the settings and shapes are checked
            order = np.arange(value_heads * size).reshape(key_heads, -1, size).swapaxes(0, 1).ravel()
            return take(tensor, np.concatenate([np.arange(start), start + order]), axis)

        return move

    model.change(r"\.(attn_qkv|ssm_conv1d)\.weight", in_turns(value_size, start=2 * key_heads * key_size))
    model.change(r"\.attn_gate\.weight", in_turns(value_size))
    model.change(r"\.ssm_out\.weight", in_turns(value_size, axis=1))
    model.change(r"\.ssm_(alpha\.weight|beta\.weight|dt\.bias|a)", in_turns(1))


def hf_settings(config: Config, model_type: str = "qwen3_5_text", stem: str = "Qwen3_5") -> hf_export.HfSettings:
    mixers = [spec.mixer for spec in config.layer_specs]
    linear = next((mixer for mixer in mixers if isinstance(mixer, DeltaNet)), None)
    settings = hf_export.decoder(config, model_type, stem) | {
        "layer_types": ["linear_attention" if mixer == linear else "full_attention" for mixer in mixers],
        "partial_rotary_factor": hf_export.rotated_share(config),
    }
    if linear is None:
        return settings
    return settings | {
        "linear_num_key_heads": linear.key_heads,
        "linear_num_value_heads": linear.value_heads,
        "linear_key_head_dim": linear.key_size,
        "linear_value_head_dim": linear.value_size,
        "linear_conv_kernel_dim": linear.taps,
    }


def hf_shapes(shapes: hf_export.Shapes) -> hf_export.Shapes:
    return hf_export.unsqueezed(shapes, ".ssm_conv1d.weight")


ARCHITECTURE = Architecture(
    name="qwen35",
    configure=configure,
    model_types={"qwen3_5_text": DEFAULTS, "qwen3_5": DEFAULTS},
    translate=translate,
    hf_settings=hf_settings,
    hf_shapes=hf_shapes,
    permute=permute,
    renames={
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
    },
    fused=fused,
    aliases={"ssm_a.weight": "ssm_a"},
)
