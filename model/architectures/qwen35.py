"""Qwen3.5: gated DeltaNet layers, with gated attention in the last layer of each period."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
from flax import linen as nn

from jitney.model.architectures.common import hf_config
from jitney.model.architectures.common.architecture import Architecture
from jitney.model.architectures.common.gguf_config import MAX_HEAD_SIZE, OWN, periodic, read_config
from jitney.model.architectures.common.hf_rope import rope_settings, translate_rope
from jitney.model.architectures.common.translation import Translation, computed, plus_one, rearranged
from jitney.model.config import Config, DeltaNet, LayerKind
from jitney.model.files.checkpoint import Tensor
from jitney.model.layers.attention import attention, attention_slots
from jitney.model.layers.basic import Block, Hidden, Linear, Norm, Step
from jitney.model.layers.deltanet import deltanet, deltanet_slots
from jitney.model.layers.feed_forward import gated, gated_slots
from jitney.model.layers.slots import Slots, linear, norms
from jitney.model.settings import Settings
from jitney.model.state import State

_DEFAULTS = {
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


class Qwen35(Block):
    @nn.compact
    def __call__(self, step: Step, x: Hidden, state: State) -> tuple[Hidden, State]:
        normed = Norm(name="attn_norm")(step, x)
        if self.kind == "deltanet":
            x, state = deltanet(step, normed, state, plus=x)
        else:
            heads, state = attention(step, normed, state, head_norms=True)
            heads = Linear(name="attn_gate")(step, normed, activation="sigmoid", times=heads)
            x = Linear(name="attn_output")(step, heads, plus=x)
        step = step.past_state()
        return gated(step, Norm(name="post_attention_norm")(step, x), plus=x), state


def slots(config: Config, kind: LayerKind) -> Slots:
    shared = norms(config, "attn_norm", "post_attention_norm") | gated_slots(config)
    if kind == "deltanet":
        return shared | deltanet_slots(config)
    each_head = {"attn_q": config.head_size, "attn_gate": config.head_size}
    queries = linear("attn_q", each_head, config.width, groups=config.heads)
    return shared | attention_slots(config, head_norms=True) | queries


def configure(settings: Settings, tensors: Mapping[str, Tensor]) -> Config:
    settings.only("attention.sliding_window", 0)
    settings.raw("rope.dimension_sections")  # for text, the sections' positions are all the same
    config, period = read_config(settings, tensors), settings.integer("full_attention_interval", 4)
    if (key := "attention.recurrent_layers") in settings:  # Later converters list the layers too.
        listed = settings.choices(key, (True, False), settings.integer("block_count"))
        period = _period(settings, key, listed[: config.layers])
    if config.layers % period:
        raise settings.refusal("full_attention_interval", f"but the {config.layers} layers must be whole periods")
    key_heads, value_heads = settings.integer("ssm.group_count"), settings.integer("ssm.time_step_rank")
    if value_heads % key_heads:
        raise settings.refusal("ssm.group_count", f"which does not divide the {value_heads} value heads")
    key_size = settings.integer("ssm.state_size", high=MAX_HEAD_SIZE)
    value_size = settings.integer(OWN + "ssm_value_size", key_size, high=MAX_HEAD_SIZE)
    settings.only("ssm.inner_size", value_heads * value_size)
    net = DeltaNet(key_heads, value_heads, key_size, value_size, settings.integer("ssm.conv_kernel", low=2, high=16))
    kinds: list[LayerKind] = ["deltanet" if early else "attention" for early in periodic(config.layers, period)]
    return replace(config, layer_kinds=tuple(kinds), period=period, deltanet=net)


def _period(settings: Settings, key: str, recurrent: list[bool]) -> int:
    period = [*recurrent, False].index(False) + 1
    if len(recurrent) % period or recurrent != periodic(len(recurrent), period):
        raise settings.refusal(key, "but must repeat a period that ends in its one layer of full attention")
    return period


def translate(model: Translation) -> None:
    hf = model.hf
    hf.only("hidden_act", "silu")
    hf.only("attn_output_gate", True)
    hf.choice("output_gate_type", ("silu", "swish"), "silu")
    hf_config.translate_sizes(model)
    rope = rope_settings(hf)
    translate_rope(model, rope, partial=True)
    layers = model.metadata["block_count"]
    recurrent = hf_config.layer_types(
        hf, "linear_attention", periodic(layers, hf.integer("full_attention_interval", 4))
    )
    period = _period(hf, "layer_types", recurrent)

    key_heads, value_heads = hf.integer("linear_num_key_heads"), hf.integer("linear_num_value_heads")
    key_size, value_size = hf.integer("linear_key_head_dim"), hf.integer("linear_value_head_dim")
    sections = rope.choices("mrope_section", range(MAX_HEAD_SIZE), 3) if "mrope_section" in rope else [11, 11, 10]
    model.metadata |= {
        "full_attention_interval": period,
        "rope.dimension_sections": np.array([*sections, 0], np.int32),
        "ssm.conv_kernel": hf.integer("linear_conv_kernel_dim"),
        "ssm.state_size": key_size,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": value_heads * value_size,
    }
    if value_size != key_size:
        model.metadata[OWN + "ssm_value_size"] = value_size

    def reordered(size: int, axis: int = 0, start: int = 0) -> Callable[[Tensor], Tensor]:
        """Value heads are grouped by their key head in Hugging Face's order. In GGUF's, key heads take turns."""

        def move(values: np.ndarray) -> np.ndarray:
            order = np.arange(value_heads * size).reshape(key_heads, -1, size).swapaxes(0, 1).ravel()
            return values.take(np.concatenate([np.arange(start), start + order]), axis)

        return lambda tensor: rearranged(tensor, move)

    model.change(r"\.ssm_conv1d\.weight", _squeezed)
    model.change(r"\.(attn_qkv|ssm_conv1d)\.weight", reordered(value_size, start=2 * key_heads * key_size))
    model.change(r"\.attn_gate\.weight", reordered(value_size))
    model.change(r"\.ssm_out\.weight", reordered(value_size, axis=1))
    model.change(r"\.ssm_(alpha\.weight|beta\.weight|dt\.bias|a)", reordered(1))
    model.change(r"\.ssm_a", lambda logs: computed(logs, lambda values: -np.exp(values)))
    model.change(r"(?<!ssm_)norm\.weight", plus_one)


def _squeezed(filters: Tensor) -> Tensor:
    shape = filters.shape
    return rearranged(filters, np.ravel, (shape[0], *shape[2:])) if shape[1:2] == (1,) else filters


ARCHITECTURE = Architecture(
    name="qwen35",
    configure=configure,
    slots=slots,
    block=Qwen35,
    model_types={"qwen3_5_text": _DEFAULTS, "qwen3_5": _DEFAULTS},
    translate=translate,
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
)
