"""DeepSeek-V2, V3 and R1: latent attention, and after a few dense layers experts that are chosen group by group."""

from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jitney.model.architectures.common import hf_config, hf_experts, hf_export
from jitney.model.architectures.common.architecture import Architecture
from jitney.model.architectures.common.gguf_rope import OWN, read_rope, scaling_factor
from jitney.model.architectures.common.hf_rope import rope_settings, translate_rope
from jitney.model.architectures.common.hyperparameters import MAX_EXPERTS, MAX_HEAD_SIZE, MAX_WIDTH, Hyperparameters
from jitney.model.architectures.common.translation import Translation, transposed
from jitney.model.config import Config, Hidden, LayerSpec
from jitney.model.files.views import rearranged
from jitney.model.layers.latent_attention import LatentAttention
from jitney.model.layers.mixture import Mixture, Routing
from jitney.model.layers.step import Step
from jitney.model.rope import yarn_gain

SOFTMAX, SIGMOID = 1, 2  # GGUF's expert_gating_func
_STRENGTH = "rope.scaling.yarn_log_multiplier"  # a tenth of transformers' mscale_all_dim
_SIZES = {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_V2 = {"max_position_embeddings": 2048, "n_routed_experts": 64, "n_shared_experts": 2, "topk_method": "greedy"}
_V3 = {
    "first_k_dense_replace": 3,
    "max_position_embeddings": 4096,
    "n_group": 8,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_experts_per_tok": 8,
    "routed_scaling_factor": 2.5,
    "topk_group": 4,
}


@dataclass(frozen=True)
class GroupedMixture(Mixture):
    """The experts come from the best few groups. V2 ranks a group by its best softmax, and V3 by its two best sigmoids,
    to which it adds a bias that counts for the choice alone."""

    sigmoid: bool = False
    groups: int = 1
    chosen_groups: int = 1
    factor: float = 1.0  # on the shares

    def route(self, step: Step, x: Hidden) -> Routing:
        logits = step.linear("ffn_gate_inp", x, self.experts).value
        if self.sigmoid:
            scores = step.ops.activate(logits, "sigmoid", step.live)
            ranks = scores + step.weight("exp_probs_b", "bias", self.experts)
        else:
            order, ordered = step.ops.route(logits, step.live, chosen=self.experts, normalize=False)
            ranks = scores = jnp.put_along_axis(jnp.zeros_like(logits), order, ordered, -1, inplace=False)
        experts = lax.top_k(self._in_best_groups(ranks) if self.groups > self.chosen_groups else ranks, self.chosen)[1]
        shares = jnp.take_along_axis(scores, experts, -1)
        # Padding's shares may all be 0, where the quotient's gradient is NaN.
        total = jnp.where(step.live[..., None], _total(shares) + 1e-20, 1)
        return experts, (shares / total if self.normalized else shares) * self.factor

    def _in_best_groups(self, ranks: Float[Array, "B T E"]) -> Float[Array, "B T E"]:
        grouped = ranks.reshape(*ranks.shape[:2], self.groups, -1)
        best = lax.top_k(_total(lax.top_k(grouped, 1 + self.sigmoid)[0])[..., 0], self.chosen_groups)[1]
        kept = (best[..., None] == jnp.arange(self.groups)).any(-2)
        return jnp.where(kept[..., None], grouped, -jnp.inf).reshape(ranks.shape)


def _total(x: Float[Array, "... n"]) -> Float[Array, "... 1"]:
    """Added one by one, since the order of XLA's own sum depends on the shape."""
    return sum(jnp.split(x, x.shape[-1], -1))  # type: ignore[return-value]


def configure(file: Hyperparameters) -> Config:
    attention = _attention(file)
    dense = file.integer("leading_dense_block_count", 0, low=0)
    layers = [LayerSpec(attention, file.feed_forward())] * min(dense, file.layers)
    return file.config(layers + [LayerSpec(attention, _mixture(file), stack=1)] * (file.layers - dense))


def _attention(file: Hyperparameters) -> LatentAttention:
    keys = ("attention.key_length_mla", "attention.value_length_mla", "attention.kv_lora_rank")
    head_size, value_size, latent = (file.integer(key, high=MAX_HEAD_SIZE) for key in keys)
    factor, strength = scaling_factor(file), 10 * file.number(_STRENGTH, 0, low=0)
    # YaRN's gain goes into the scale, so that it reaches the channels that are not rotated too.
    rope = read_rope(file, file.tensors, head_size - 1, gain=1 if strength else None)
    file.only("attention.head_count_kv", 1)
    file.only("attention.key_length", latent + rope.size)
    file.only("attention.value_length", latent)
    rank = file.integer("attention.q_lora_rank", 0, low=0, high=MAX_WIDTH)
    scale, interleaved = yarn_gain(factor, strength) ** 2 / head_size**0.5, file.flag(OWN + "interleaved", True)
    return LatentAttention(file.heads, head_size, value_size, latent, rank, scale, rope, interleaved)


def _mixture(file: Hyperparameters) -> GroupedMixture:
    file.raw(OWN + "group_by_best")
    groups = file.integer("expert_group_count", 1, high=MAX_EXPERTS)
    mixture = file.mixture(
        GroupedMixture,
        normalized=file.flag("expert_weights_norm", False),
        sigmoid=file.choice("expert_gating_func", (SOFTMAX, SIGMOID), SOFTMAX) == SIGMOID,
        groups=groups,
        chosen_groups=file.integer("expert_group_used_count", groups, high=groups),
        factor=file.number("expert_weights_scale", 0, low=0) or 1.0,
    )
    size, left = divmod(mixture.experts, groups)
    if left or size * mixture.chosen_groups < mixture.chosen or size < 1 + mixture.sigmoid:
        raise file.refusal("expert_group_count", f"which does not suit {mixture.chosen} of {mixture.experts} experts")
    return replace(mixture, shared_width=mixture.width * file.integer("expert_shared_count", 0, low=0, high=64))


def translate(model: Translation) -> None:
    hf, metadata = model.settings, model.metadata
    hf_config.translate_sizes(model)
    hf_config.translate_activation(model, "hidden_act", "silu")
    rotated = hf.integer("qk_rope_head_dim", high=MAX_HEAD_SIZE)
    metadata |= {
        "attention.key_length": hf.integer("qk_nope_head_dim") + rotated,
        "attention.value_length": hf.integer("v_head_dim"),
        "attention.kv_lora_rank": hf.integer("kv_lora_rank"),
        "attention.q_lora_rank": hf.integer("q_lora_rank", 0, low=0),
    }
    rope = rope_settings(hf)
    scaled = rope.choice("rope_type", ("default", "yarn"), "default") == "yarn"
    if scaled and (strength := rope.number("mscale_all_dim", 0, low=0)):
        metadata[_STRENGTH] = strength / 10
    translate_rope(model, rope, size=rotated, gain=1 if _STRENGTH in metadata else None)
    if hf.raw("model_type") == "deepseek_v3" and not hf.flag("rope_interleave", True):
        metadata[OWN + "interleaved"] = False
    for further in range(hf.integer("num_nextn_predict_layers", 0, low=0, high=16)):
        model.drop(rf"blk\.{metadata['block_count'] + further}\.")
    _translate_experts(model)


def _translate_experts(model: Translation) -> None:
    hf, third = model.settings, model.settings.raw("model_type") == "deepseek_v3"
    hf.only("moe_layer_freq", 1)
    hf.only("scoring_func", "sigmoid" if third else "softmax")
    method = hf.choice("topk_method", ("noaux_tc",) if third else ("greedy", "group_limited_greedy"), "noaux_tc")
    if not third:
        hf.only("norm_topk_prob", False)  # transformers ignores it, and DeepSeek's own code does not
    hf_experts.translate_experts(model, "n_routed_experts")
    model.metadata |= {
        "leading_dense_block_count": hf.integer("first_k_dense_replace", 0, low=0),
        "expert_feed_forward_length": hf.integer("moe_intermediate_size"),
        "expert_shared_count": hf.integer("n_shared_experts", 0, low=0),
        "expert_gating_func": SIGMOID if third else SOFTMAX,
        "expert_weights_norm": hf.flag("norm_topk_prob", False),
        "expert_weights_scale": hf.number("routed_scaling_factor", 1),
    }
    if method != "greedy":
        model.metadata |= {
            "expert_group_count": hf.integer("n_group"),
            "expert_group_used_count": hf.integer("topk_group"),
        }
    if method == "group_limited_greedy":  # llama.cpp ranks groups as V3 does
        model.metadata[OWN + "group_by_best"] = True


def update(model: Translation) -> None:
    """Folders and older GGUF files have one matrix from the latent vector to all heads' keys and values."""
    file = model.settings
    suffix = "_mla" if "attention.key_length_mla" in file else ""
    heads, latent = file.integer("attention.head_count"), file.integer("attention.kv_lora_rank")
    keys, values, rotated = map(
        file.integer, (f"attention.key_length{suffix}", f"attention.value_length{suffix}", "rope.dimension_count")
    )
    if not suffix:
        model.metadata |= {
            "attention.head_count_kv": 1,
            "attention.key_length": latent + rotated,
            "attention.value_length": latent,
            "attention.key_length_mla": keys,
            "attention.value_length_mla": values,
        }
    plain = keys - rotated
    for layer in model.layers():
        both = model.tensors.get(name := f"{layer}attn_kv_b.weight")
        if both and both.shape == (heads * (plain + values), latent):
            del model.tensors[name]
            by_head = rearranged(both, np.asarray, (heads, plain + values, latent))
            k = transposed(rearranged(by_head, lambda rows: rows[:, :plain], (heads, plain, latent)))
            v = rearranged(by_head, lambda rows: rows[:, plain:], (heads, values, latent))
            model.add(replace(k, name=f"{layer}attn_k_b.weight"))
            model.add(replace(v, name=f"{layer}attn_v_b.weight"))


def hf_settings(config: Config) -> hf_export.HfSettings:
    attention, mixture = hf_export.attention(config), hf_export.feed_forward_of(config, -1)
    rope, dense = attention.rope, sum(not isinstance(spec.feed_forward, Mixture) for spec in config.layer_specs)
    if dense == config.layers:  # the settings of experts are then required, and unused
        mixture = GroupedMixture(1, 1, mixture.width, mixture.activation, sigmoid=True)
    version = 3 if mixture.sigmoid else 2
    settings: hf_export.HfSettings = hf_export.decoder(config, f"deepseek_v{version}", f"DeepseekV{version}") | {
        "head_dim": rope.size,
        "qk_rope_head_dim": rope.size,
        "qk_nope_head_dim": attention.head_size - rope.size,
        "v_head_dim": attention.value_size,
        "kv_lora_rank": attention.latent_size,
        "q_lora_rank": attention.query_rank or None,
        "rope_interleave": attention.interleaved,
        "first_k_dense_replace": dense,
        "n_routed_experts": mixture.experts,
        "num_experts_per_tok": mixture.chosen,
        "moe_intermediate_size": mixture.width,
        "n_shared_experts": mixture.shared_width // mixture.width,
        "topk_method": "noaux_tc" if mixture.sigmoid else "group_limited_greedy" if mixture.groups > 1 else "greedy",
        "n_group": mixture.groups,
        "topk_group": mixture.chosen_groups,
        "norm_topk_prob": mixture.normalized,
        "routed_scaling_factor": mixture.factor,
    }
    if rope.yarn and rope.factor > 1:
        gain = (attention.scale * attention.head_size**0.5) ** 0.5
        settings["rope_scaling"]["mscale_all_dim"] = round((gain - 1) / (yarn_gain(rope.factor) - 1), 6)
    return settings


def hf_shapes(shapes: hf_export.Shapes) -> hf_export.Shapes:
    shapes = hf_experts.singly(shapes)
    for name in [name for name in shapes if name.endswith(".attn_k_b.weight")]:
        (heads, latent, plain), (_, values, _) = shapes.pop(name), shapes.pop(name.replace("_k_b", "_v_b"))
        shapes[name.replace("_k_b", "_kv_b")] = heads * (plain + values), latent
    return shapes


ARCHITECTURE = Architecture(
    name="deepseek2",
    configure=configure,
    model_types={
        "deepseek_v2": {"rms_norm_eps": 1e-6, **_SIZES, **_V2},
        "deepseek_v3": {"rms_norm_eps": 1e-6, **_SIZES, **_V3},
    },
    translate=translate,
    hf_settings=hf_settings,
    hf_shapes=hf_shapes,
    renames={
        **hf_experts.RENAMES,
        **{f"mlp.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in hf_experts.PARTS},
        "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
        "self_attn.q_a_proj": "attn_q_a",
        "self_attn.q_a_layernorm": "attn_q_a_norm",
        "self_attn.q_b_proj": "attn_q_b",
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
        "self_attn.kv_a_layernorm": "attn_kv_a_norm",
        "self_attn.kv_b_proj": "attn_kv_b",
    },
    update=update,
    llama_cpp_reads=(_STRENGTH,),
)
