"""The parts of a `config.json` for a model that came without one. Saving reads the result back, to check it."""

from typing import Any

import numpy as np

from jitney.model.architectures.common.hf_rope import llama3_divisors
from jitney.model.architectures.common.translation import Shapes
from jitney.model.config import Config
from jitney.model.rope import Rope

HfSettings = dict[str, Any]


def decoder(config: Config, model_type: str, stem: str, activation_key: str = "hidden_act") -> HfSettings:
    """A llama-like decoder, whose class in transformers is `stem` and "ForCausalLM"."""
    mixer, feed_forward = attention(config), feed_forward_of(config)
    return {
        **ends(config, model_type, f"{stem}ForCausalLM"),
        "hidden_size": config.width,
        "num_hidden_layers": config.layers,
        "max_position_embeddings": config.context_length,
        "num_attention_heads": mixer.heads,
        "num_key_value_heads": getattr(mixer, "kv_heads", mixer.heads),
        "head_dim": mixer.head_size,
        "intermediate_size": feed_forward.width,
        activation_key: activation(feed_forward.activation),
        "layer_norm_eps" if config.centred_norms else "rms_norm_eps": config.epsilon,
        "attention_bias": any("attn_output" in spec.biases for spec in config.layer_specs),
        **({"mlp_bias": True} if "ffn_down" in config.layer_specs[0].biases else {}),
        **(rope_keys(mixer.rope) if mixer.rope else {}),
    }


def ends(config: Config, model_type: str, name: str) -> HfSettings:
    named = {"architectures": [name], "model_type": model_type}
    return named | {"vocab_size": config.vocab_size, "tie_word_embeddings": config.tied}


def attention(config: Config, *, sliding: bool = False) -> Any:
    """A layer's attention: if there is such a one, with a rope, and with a window or without."""
    mixers = [spec.mixer for spec in config.layer_specs if spec.mixer.state_spec.pools]
    return max(mixers, key=lambda mixer: (mixer.rope is not None, bool(getattr(mixer, "window", 0)) == sliding))


def feed_forward_of(config: Config, layer: int = 0) -> Any:
    return config.layer_specs[layer].feed_forward


def activation(name: str) -> str:
    return "gelu_pytorch_tanh" if name == "gelu_tanh" else name


def window(config: Config) -> int | None:
    return max(pool.window for pool in config.state_spec.pools) or None


def sliding_layers(config: Config) -> HfSettings:
    kinds = ["sliding" if spec.mixer.state_spec.pools[0].window else "full" for spec in config.layer_specs]
    return {"sliding_window": window(config), "layer_types": [f"{kind}_attention" for kind in kinds]}


def optional_sliding_layers(config: Config) -> HfSettings:
    return {"use_sliding_window": True, **sliding_layers(config)} if window(config) else {}


def experts(config: Config, count_key: str, width_key: str = "moe_intermediate_size") -> HfSettings:
    mixture = feed_forward_of(config, -1)
    return {count_key: mixture.experts, "num_experts_per_tok": mixture.chosen, width_key: mixture.width}


def rotated_share(config: Config) -> float:
    """transformers rounds the rotated size down, so the share errs upward."""
    mixer = attention(config)
    return float(np.ceil(1e4 * mixer.rope.size / mixer.head_size) / 1e4)


def rope_keys(rope: Rope) -> HfSettings:
    """As transformers 4 writes them, which 5 reads too. 4 would pass over 5's form without a word."""
    return {"rope_theta": rope.base, "rope_scaling": _scaling(rope)}


def _scaling(rope: Rope) -> HfSettings | None:
    stretched = {"original_max_position_embeddings": rope.original_context, "attention_factor": rope.gain}
    if rope.yarn:
        turns = {"beta_fast": rope.yarn.fast, "beta_slow": rope.yarn.slow, "truncate": rope.yarn.truncate}
        return {"rope_type": "yarn", "factor": rope.factor, **turns, **stretched}
    if not rope.divisors:
        return {"rope_type": "linear", "factor": rope.factor} if rope.factor != 1 else None
    if not rope.long_divisors:
        # GGUF keeps only what Llama 3's settings lead to. These are the published ones.
        for original in (1 << power for power in range(3, 21)):
            bounds = {"factor": max(rope.divisors), "low_freq_factor": 1.0, "high_freq_factor": 4.0}
            if np.allclose(llama3_divisors(rope.size, rope.base, original, *bounds.values()), rope.divisors, 1e-6):
                return {"rope_type": "llama3", **bounds, "original_max_position_embeddings": original}
    factors = {"short_factor": list(rope.divisors), "long_factor": list(rope.long_divisors or rope.divisors)}
    return {"rope_type": "longrope", **factors, **stretched}


def unsqueezed(shapes: Shapes, ending: str) -> Shapes:
    """Gives a convolution's filters their middle axis."""
    return {name: (shape[0], 1, *shape[1:]) if name.endswith(ending) else shape for name, shape in shapes.items()}
