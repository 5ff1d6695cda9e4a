"""Translates the settings that most `config.json` files have, as transformers 4 and 5 write them."""

import numpy as np

from jitney.model.architectures.common.gguf_rope import OWN
from jitney.model.architectures.common.hf_rope import rope_settings, translate_rope
from jitney.model.architectures.common.hyperparameters import MAX_HEAD_SIZE, MAX_LAYERS, periodic
from jitney.model.architectures.common.translation import Translation
from jitney.model.files.views import rearranged
from jitney.model.metadata import Metadata
from jitney.model.ops.base import Activation

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
_BIASED = {"attention_bias": (".attn_output.bias",), "mlp_bias": (".ffn_down.bias", ".ffn_down_shexp.bias")}


def translate_decoder(model: Translation) -> None:
    """A llama-like decoder: its sizes, its activation and its rope."""
    translate_sizes(model)
    translate_activation(model, "hidden_act", "silu")
    translate_rope(model, rope_settings(model.settings))


def translate_sizes(model: Translation, epsilon_key: str = "rms_norm_eps") -> None:
    hf = model.settings
    width, heads = hf.integer("hidden_size"), hf.integer("num_attention_heads")
    head_size = hf.integer("head_dim", width // heads, high=MAX_HEAD_SIZE)
    model.metadata |= {
        "block_count": hf.integer("num_hidden_layers", high=MAX_LAYERS),
        "context_length": hf.integer("max_position_embeddings"),
        "embedding_length": width,
        "attention.head_count": heads,
        "attention.head_count_kv": hf.integer("num_key_value_heads", heads),
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": hf.number(epsilon_key),
    }
    if "intermediate_size" in hf:
        model.metadata["feed_forward_length"] = hf.integer("intermediate_size")


def check_biases(model: Translation) -> None:
    """transformers would drop a bias that the configuration denies, and make up one that the checkpoint lacks."""
    for key, endings in _BIASED.items():
        present = any(name.endswith(endings) for name in model.tensors)
        if model.layers() and model.settings.flag(key, present) != present:
            raise model.settings.refusal(key, f"but the checkpoint has {'such' if present else 'no such'} biases")


def interleave_rope(model: Translation) -> None:
    """Hugging Face rotates rows (i, i + pairs) of a head together. Some GGUF architectures make them neighbours."""
    pairs = model.head_size // 2

    def move(rows: np.ndarray) -> np.ndarray:
        return rows.reshape(-1, 2, pairs, *rows.shape[1:]).swapaxes(1, 2)

    model.change(r"\.attn_[qk]\.(weight|bias)", lambda tensor: rearranged(tensor, move))


def translate_activation(model: Translation, key: str, usual: str) -> None:
    activation = _ACTIVATIONS[model.settings.choice(key, _ACTIVATIONS, usual)]
    if activation != _ACTIVATIONS[usual]:
        model.metadata[OWN + "activation"] = activation


def translate_window(model: Translation, sliding: list[bool] | None = None, usual_period: int = 0) -> None:
    """`sliding` marks the layers that have the window, by default all. A window that spans the context is no window.

    `usual_period` is the pattern that GGUF assumes for the architecture.
    """
    window, layers = model.settings.integer("sliding_window", 0, low=0), model.metadata["block_count"]
    sliding = sliding or [True] * layers
    if not window or not any(sliding) or (window >= model.metadata["context_length"] and not usual_period):
        return
    model.metadata["attention.sliding_window"] = window
    if sliding != periodic(layers, usual_period):
        period = 0 if all(sliding) else sliding.index(False) + 1
        regular = sliding == periodic(layers, period)
        model.metadata["attention.sliding_window_pattern"] = period if regular else np.array(sliding)


def layer_types(hf: Metadata, kind: str, default: list[bool]) -> list[bool]:
    """Which layers are of `kind`, rather than full attention."""
    if "layer_types" not in hf:
        return default
    return [name == kind for name in hf.choices("layer_types", (kind, "full_attention"), len(default))]


def translate_sliding_layers(model: Translation, period: int, usual_period: int | None = None) -> None:
    """For a model whose `layer_types`, or else whose `period`, says which layers have the window."""
    sliding = layer_types(model.settings, "sliding_attention", periodic(model.metadata["block_count"], period))
    model.metadata["attention.sliding_window"] = 0
    translate_window(model, sliding, usual_period or period)
