"""LFM2: gated short convolutions, with attention in some layers."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from jitney.model.architectures.common import hf_config, hf_export
from jitney.model.architectures.common.architecture import Architecture, Fused
from jitney.model.architectures.common.hf_rope import rope_settings, translate_rope
from jitney.model.architectures.common.hyperparameters import Hyperparameters
from jitney.model.architectures.common.translation import Translation, squeezed
from jitney.model.config import Config, Hidden, LayerSpec
from jitney.model.layers.step import Step
from jitney.model.metadata import Metadata
from jitney.model.ops.base import Place
from jitney.model.ops.fusion import Value, evaluated
from jitney.model.state import State, StateSpec

_INPUTS = ("shortconv_b", "shortconv_c", "shortconv_x")
_DEFAULTS = {
    "block_ffn_dim_multiplier": 1.0,
    "intermediate_size": 12288,
    "max_position_embeddings": 128000,
    "norm_eps": 1e-5,
    "num_key_value_heads": 8,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True)
class ShortConvolution:
    """`out(C * convolve(B * x))`, where B, C and x are projections of the input."""

    width: int
    taps: int

    kind: ClassVar[str] = "convolution"
    rope: ClassVar[None] = None

    @property
    def state_spec(self) -> StateSpec:
        return StateSpec((), ((self.kind, 1, (self.taps - 1, self.width)),))

    def __call__(self, step: Step, x: Hidden, state: State) -> tuple[Value, State]:
        b, c, y = (step.linear(name, x, self.width) for name in _INPUTS)
        filters, place = step.weight("shortconv", "filter", self.width, self.taps), Place(self.kind, step.index)
        mixed, state = step.ops.convolve(evaluated(b * y), filters, state, place, step.live, activation="identity")
        return step.linear("shortconv_out", c * mixed, self.width), state


def configure(file: Hyperparameters) -> Config:
    convolution = ShortConvolution(file.width, file.integer("shortconv.l_cache", low=2, high=16))
    counts, feed_forward = file.each_layer("attention.head_count_kv", range(file.heads + 1)), file.feed_forward()
    if len(set(counts) - {0}) != 1:
        raise file.refusal(
            "attention.head_count_kv", "but must be 0 in convolution layers and one number in the others"
        )
    attention = LayerSpec(file.attention(kv_heads=max(counts), norms="each head"), feed_forward, stack=1)
    return file.config([attention if count else LayerSpec(convolution, feed_forward) for count in counts])


def translate(model: Translation) -> None:
    hf, metadata = model.settings, model.metadata
    hf.only("conv_bias", False)
    hf_config.translate_sizes(model, "norm_eps")
    translate_rope(model, rope_settings(hf))
    layers, attending = range(metadata["block_count"]), hf.raw("full_attn_idxs")
    if not isinstance(attending, list | None):
        raise hf.refusal("full_attn_idxs", "but must be a list of layers")
    convolves = hf_config.layer_types(hf, "conv", [attending is not None and n not in attending for n in layers])
    metadata["attention.head_count_kv"] = np.where(convolves, 0, metadata["attention.head_count_kv"]).astype(np.int32)
    metadata |= {"feed_forward_length": _inner_width(hf), "shortconv.l_cache": hf.integer("conv_L_cache", 3)}
    model.change(r"\.shortconv\.conv\.weight", squeezed)


def _inner_width(hf: Metadata) -> int:
    width = hf.integer("block_ff_dim" if "block_ff_dim" in hf else "intermediate_size")
    if not hf.flag("block_auto_adjust_ff_dim", True):
        return width
    if "block_ffn_dim_multiplier" not in hf:
        return 2 * width // 3
    hf.number("block_ffn_dim_multiplier")
    multiple = hf.integer("block_multiple_of", 256)
    return -(-int(hf.raw("block_ffn_dim_multiplier") * (2 * width // 3)) // multiple) * multiple


def hf_settings(config: Config) -> hf_export.HfSettings:
    settings, mixers = hf_export.decoder(config, "lfm2", "Lfm2"), [spec.mixer for spec in config.layer_specs]
    settings["norm_eps"] = settings.pop("rms_norm_eps")
    return settings | {
        "layer_types": ["conv" if isinstance(mixer, ShortConvolution) else "full_attention" for mixer in mixers],
        "conv_L_cache": next((mixer.taps for mixer in mixers if isinstance(mixer, ShortConvolution)), 3),
        "block_auto_adjust_ff_dim": False,
    }


ARCHITECTURE = Architecture(
    name="lfm2",
    configure=configure,
    model_types={"lfm2": _DEFAULTS, "lfm2_vl": _DEFAULTS},
    translate=translate,
    hf_settings=hf_settings,
    hf_shapes=lambda shapes: hf_export.unsqueezed(shapes, ".shortconv.conv.weight"),
    renames={
        "embedding_norm": "token_embd_norm",
        "operator_norm": "attn_norm",
        "ffn_norm": "ffn_norm",
        "conv.in_proj": "shortconv.in_proj",
        "conv.conv": "shortconv.conv",
        "conv.out_proj": "shortconv.out_proj",
        "self_attn.q_layernorm": "attn_q_norm",
        "self_attn.k_layernorm": "attn_k_norm",
        "self_attn.out_proj": "attn_output",
        "feed_forward.w1": "ffn_gate",
        "feed_forward.w3": "ffn_up",
        "feed_forward.w2": "ffn_down",
    },
    fused=lambda layer: (Fused("shortconv.in_proj", _INPUTS),) if isinstance(layer.mixer, ShortConvolution) else (),
    aliases={
        "output_norm.weight": "token_embd_norm.weight",
        "shortconv.weight": "shortconv.conv.weight",
        "shortconv_out.weight": "shortconv.out_proj.weight",
    },
)
