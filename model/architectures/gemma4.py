"""Gemma 4: global layers with wider heads, later layers that read earlier ones' keys and values, a small embedding for
each layer, and in some sizes a mixture of experts beside the feed-forward layer."""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jitney.model.architectures.common import gemma, hf_config, hf_experts, hf_export
from jitney.model.architectures.common.architecture import Architecture
from jitney.model.architectures.common.gguf_rope import LLAMA3_DIVISORS, rope_size, sliding_rope
from jitney.model.architectures.common.hf_rope import layer_ropes, translate_rope
from jitney.model.architectures.common.hyperparameters import (
    MAX_HEAD_SIZE,
    MAX_WIDTH,
    POST_NORMS,
    Hyperparameters,
    periodic,
)
from jitney.model.architectures.common.translation import Translation, constant
from jitney.model.config import Config, Hidden, LayerSpec
from jitney.model.layers.attention import Attention, Heads
from jitney.model.layers.feed_forward import FeedForward
from jitney.model.layers.mixture import Mixture, Routing
from jitney.model.layers.step import Step, split_heads
from jitney.model.metadata import Metadata
from jitney.model.ops.base import Activation
from jitney.model.ops.fusion import Value, evaluated
from jitney.model.state import StateSpec

PERIOD = 6
_NEVER_TURNS = 1e30  # the divisor by which GGUF leaves a pair unrotated
_VALUES_ARE_KEYS = "attention.k_eq_v"  # llama.cpp's converter leaves this out, and the tensors then tell
_DEFAULTS = gemma.DEFAULTS | {
    "hidden_size_per_layer_input": 256,
    "num_hidden_layers": 30,
    "rope_parameters": {
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
    "sliding_window": 512,
    "vocab_size": 262144,
}
# Gemma 4 12B, which takes images and sound without encoders.
_UNIFIED = _DEFAULTS | {"hidden_size_per_layer_input": 0, "max_position_embeddings": 262144, "sliding_window": 1024}


@dataclass(frozen=True)
class SharingAttention(Attention):
    """Attention whose values are normed too."""

    values_are_keys: bool = False  # both come from one projection
    borrows: bool = False  # it reads the keys and values of the last layer of its kind that has its own

    @property
    def state_spec(self) -> StateSpec:
        return StateSpec((replace(super().state_spec.pools[0], layers=int(not self.borrows)),))

    def keys_and_values(self, step: Step, x: Hidden) -> tuple[Heads | None, Heads | None]:
        if self.borrows:
            return None, None
        if self.values_are_keys:
            both = split_heads(step.linear("attn_k", x, self.kv_heads * self.head_size), self.head_size)
            k, v = step.tap("attn.hook_k", both), step.tap("attn.hook_v", both)
        else:
            k, v = (self.project(step, part, x, self.kv_heads) for part in "kv")
        ones = jnp.ones(self.head_size, jnp.float32)
        return self.positioned(step, "k", k), step.ops.norm(v, ones, step.live, epsilon=step.config.epsilon)


@dataclass(frozen=True)
class MixtureBesideDense(Mixture):
    """The dense layer, the router and the experts each norm the residual stream in their own way."""

    dense: FeedForward | None = None

    def __call__(self, step: Step, x: Hidden) -> Value:
        assert self.dense
        routed = self.mix(step, step.norm("pre_ffw_norm_2", x), self.route(step, x))
        dense = self.dense(step, step.norm("ffn_norm", x))
        return step.norm("post_ffw_norm_1", dense) + step.norm("post_ffw_norm_2", routed)

    def route(self, step: Step, x: Hidden) -> Routing:
        experts, shares = super().route(step, step.norm("ffn_gate_inp_norm", x) * x.shape[-1] ** -0.5)
        return experts, shares * jnp.asarray(step.weight("ffn_expert", "scale", self.experts))[experts]


@dataclass(frozen=True)
class LayerEmbedding:
    """What each layer adds last from an embedding of its own, of `size` values. With size 0 there is none."""

    size: int
    activation: Activation

    def __call__(self, step: Step, x: Hidden) -> Hidden:
        if step.layer_input is not None:
            gate = step.activate(step.linear("inp_gate", x, self.size), self.activation)
            x = x + step.norm("post_norm", step.linear("proj", gate * step.layer_input, x.shape[-1]))
        return evaluated(step.scale(x, step.weight("layer_output_scale", "scale", 1)))


@dataclass(frozen=True)
class LayerInputs:
    """Those embeddings: a table's row plus a projection of the token's embedding."""

    size: int

    def __call__(self, step: Step, tokens: Int[Array, "B T"], x: Hidden) -> Float[Array, "B T layers size"]:
        config, width = step.config, step.config.layers * self.size
        rows = step.scale(step.embed("per_layer_token_embd", tokens, config.vocab_size, width), self.size**0.5)
        projected = split_heads(step.linear("per_layer_model_proj", x, width).value * config.width**-0.5, self.size)
        return (step.norm("per_layer_proj_norm", projected) + split_heads(rows, self.size)) * 2**-0.5


def configure(file: Hyperparameters) -> Config:
    activation, windows = file.activation("gelu_tanh"), file.windows(PERIOD)
    sharing = file.layers - file.integer("attention.shared_kv_layers", 0, low=0, high=file.layers - 1)
    if set(windows[:sharing]) != set(windows):
        raise file.refusal("attention.shared_kv_layers", "but then some layers have no keys and values to read")
    kv_heads = file.each_layer("attention.head_count_kv", range(1, file.heads + 1))
    widths = file.each_layer("feed_forward_length", range(1, MAX_WIDTH))
    size = file.integer("embedding_length_per_layer_input", 0, low=0, high=MAX_HEAD_SIZE)
    swa_size, rope = file.head_size("_swa"), file.rope()
    swa_rope = sliding_rope(file, rope_size(file, "rope.dimension_count_swa", swa_size))
    layers: list[LayerSpec] = []
    for n, window in enumerate(windows):
        tied = file.flag(_VALUES_ARE_KEYS, f"blk.{n}.attn_v.weight" not in file.tensors)
        attention = file.attention(
            SharingAttention,
            head_size=swa_size if window else file.head_size(),
            kv_heads=kv_heads[windows.index(window)],
            rope=swa_rope if window else rope,
            scale=1.0,
            window=window,
            norms="each head",
            values_are_keys=tied and not window and n < sharing,
            borrows=n >= sharing,
        )
        layer = LayerSpec(attention, FeedForward(widths[n], activation), norms_after=POST_NORMS)
        if file.raw("expert_count"):
            mixture = file.mixture(MixtureBesideDense, activation="gelu_tanh", dense=layer.feed_forward)
            layer = replace(layer, feed_forward=mixture, norms_before=("attn_norm", None))
        layers.append(replace(layer, last=LayerEmbedding(size, activation)))
    kinds = list(dict.fromkeys(layers))
    layers = [replace(layer, stack=kinds.index(layer)) for layer in layers]
    return gemma.config(file, layers, layer_inputs=LayerInputs(size) if size else None)


def translate(model: Translation) -> None:
    hf, metadata = model.settings, model.metadata
    hf.choice("use_bidirectional_attention", ("vision", False), False)
    gemma.translate(model)
    layers, shared = metadata["block_count"], hf.integer("num_kv_shared_layers", 0, low=0)
    # transformers makes the last layer global, whatever the configuration says.
    sliding = np.array([*hf_config.layer_types(hf, "sliding_attention", periodic(layers, PERIOD))[:-1], False])
    (size, kv_heads), swa_size = _global_heads(hf, sliding), metadata["attention.key_length"]
    wide = hf.flag("use_double_wide_mlp", False) & (np.arange(layers) >= layers - shared)
    if per_layer := hf.integer("hidden_size_per_layer_input", 0, low=0):
        hf.only("vocab_size_per_layer_input", hf.raw("vocab_size"))
    metadata |= {
        "attention.head_count_kv": np.where(sliding, metadata["attention.head_count_kv"], kv_heads).astype(np.int32),
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.key_length_swa": swa_size,
        "attention.value_length_swa": swa_size,
        "attention.shared_kv_layers": shared,
        "attention.sliding_window": hf.integer("sliding_window"),
        "attention.sliding_window_pattern": sliding,
        _VALUES_ARE_KEYS: hf.flag("attention_k_eq_v", False),
        "embedding_length_per_layer_input": per_layer,
        "feed_forward_length": (hf.integer("intermediate_size", high=MAX_WIDTH) << wide).astype(np.int32),
        "rope.dimension_count_swa": swa_size,
    }
    _translate_ropes(model, size)
    if hf.flag("enable_moe_block", False):
        hf_experts.translate_experts(model, "num_experts", chosen_key="top_k_experts")
        hf_experts.stack_experts(
            model, [f"experts.{{}}.{p}_proj.weight" for p in hf_experts.PARTS], metadata["expert_count"]
        )
        metadata["expert_feed_forward_length"] = hf.integer("moe_intermediate_size")


def _global_heads(hf: Metadata, sliding: np.ndarray) -> tuple[int, int]:
    """The global layers' head size and key-value heads, from either of the ways in which transformers writes them."""
    usual = hf.integer("num_key_value_heads")
    if "per_layer_config" not in hf:
        own = hf.integer("num_global_key_value_heads", usual) if hf.flag("attention_k_eq_v", False) else usual
        return hf.integer("global_head_dim", 512, high=MAX_HEAD_SIZE), own
    listed = {key.lstrip("0") or "0": value for key, value in hf.section("per_layer_config").items()}
    last = Metadata(listed, hf.source).section(str(len(sliding) - 1))
    layer = Metadata(last, f"{hf.source} (per_layer_config)")
    found = (
        layer.integer("head_dim", hf.integer("head_dim"), high=MAX_HEAD_SIZE),
        layer.integer("num_key_value_heads", usual),
    )
    if layer.unread() or listed != {str(n): last for n in np.flatnonzero(~sliding) if last}:
        raise hf.refusal("per_layer_config", "but may only give all global layers one head_dim and num_key_value_heads")
    return found


def _translate_ropes(model: Translation, size: int) -> None:
    rope, model.metadata["rope.freq_base_swa"] = layer_ropes(model.settings, None)
    turning = size // 2
    if rope.raw("rope_type") == "proportional":  # the whole head's frequencies, of which only the highest turn
        rope.only("factor", 1)
        rope.number("partial_rotary_factor", 1)
        turning = int((rope.raw("partial_rotary_factor") or 1) * size // 2)
        rope = Metadata({"rope_theta": rope.raw("rope_theta")}, rope.source)
    rope.only("rope_type", "default")
    translate_rope(model, rope)
    model.add(constant(LLAMA3_DIVISORS, np.where(np.arange(size // 2) < turning, 1, _NEVER_TURNS)))


def update(model: Translation) -> None:
    """Checkpoints may hold key and value weights for layers that never use them."""
    layers, shared = (
        model.settings.integer("block_count"),
        model.settings.integer("attention.shared_kv_layers", 0, low=0),
    )
    for layer in model.layers():
        if int(layer.split(".")[1]) >= layers - shared:
            model.drop(rf"{layer}attn_(k|v|k_norm)\.")


def hf_settings(config: Config) -> hf_export.HfSettings:
    full, sliding = hf_export.attention(config), hf_export.attention(config, sliding=True)
    layers: list[Any] = list(config.layer_specs)
    mixture = layers[0].feed_forward if isinstance(layers[0].feed_forward, Mixture) else None
    first, last = (layer.feed_forward.dense if mixture else layer.feed_forward for layer in (layers[0], layers[-1]))
    turning = sum(divisor < _NEVER_TURNS / 2 for divisor in full.rope.divisors) / (full.head_size // 2) or 1.0
    settings = gemma.hf_settings(config, "gemma4_text", "Gemma4") | {
        "head_dim": sliding.head_size,
        "num_key_value_heads": sliding.kv_heads,
        "global_head_dim": full.head_size,
        "num_global_key_value_heads": full.kv_heads,
        "attention_k_eq_v": any(layer.mixer.values_are_keys for layer in layers),
        "num_kv_shared_layers": sum(layer.mixer.borrows for layer in layers),
        "intermediate_size": first.width,
        "hidden_activation": hf_export.activation(first.activation),
        "use_double_wide_mlp": last.width != first.width,
        "hidden_size_per_layer_input": layers[0].last.size,
        "vocab_size_per_layer_input": config.vocab_size,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": sliding.rope.base},
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": full.rope.base,
                "partial_rotary_factor": turning,
            },
        },
    }
    del settings["rope_theta"], settings["rope_scaling"]
    if mixture:
        settings |= {"enable_moe_block": True, "top_k_experts": mixture.chosen}
        settings |= {"num_experts": mixture.experts, "moe_intermediate_size": mixture.width}
    return settings


ARCHITECTURE = Architecture(
    name="gemma4",
    configure=configure,
    model_types={
        "gemma4_text": _DEFAULTS,
        "gemma4": _DEFAULTS,
        "gemma4_unified_text": _UNIFIED,
        "gemma4_unified": _UNIFIED,
    },
    translate=translate,
    hf_settings=hf_settings,
    hf_shapes=hf_experts.fused,
    renames={
        **gemma.RENAMES,
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "layer_scalar": "layer_output_scale.weight",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "experts.down_proj": "ffn_down_exps.weight",
    },
    aliases={"ffn_gate_inp_norm.weight": "ffn_gate_inp.scale", "ffn_expert.weight": "ffn_down_exps.scale"},
    update=update,
    llama_cpp_reads=(
        LLAMA3_DIVISORS,
        "attention.sliding_window",
        "attention.sliding_window_pattern",
        "final_logit_softcapping",
    ),
)
