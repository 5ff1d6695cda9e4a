"""GPT-2: learned positions, layer norms, and a plain feed-forward layer."""

from jitney.model.architectures.common import hf_export
from jitney.model.architectures.common.architecture import QKV, Architecture
from jitney.model.architectures.common.gguf_rope import OWN
from jitney.model.architectures.common.hf_config import translate_activation
from jitney.model.architectures.common.hyperparameters import Hyperparameters
from jitney.model.architectures.common.translation import Translation, transposed
from jitney.model.config import Config, LayerSpec

BIASES = ("attn_qkv.bias", "attn_output.bias", "ffn_up.bias", "ffn_down.bias")


def configure(file: Hyperparameters) -> Config:
    layer = LayerSpec(file.attention(rope=None), file.feed_forward("gelu_tanh", gated=False))
    return file.config(file.repeated(layer), centred_norms=True, learned_positions=True)


def translate(model: Translation) -> None:
    hf = model.settings
    hf.only("scale_attn_by_inverse_layer_idx", False)
    hf.only("add_cross_attention", False)
    width = hf.integer("n_embd", 768)
    model.metadata |= {
        "block_count": hf.integer("n_layer", 12),
        "context_length": hf.integer("n_positions", 1024),
        "embedding_length": width,
        "feed_forward_length": hf.integer("n_inner", 4 * width),
        "attention.head_count": hf.integer("n_head", 12),
        "attention.layer_norm_epsilon": hf.number("layer_norm_epsilon", 1e-5),
    }
    if not hf.flag("scale_attn_weights", True):
        model.metadata[OWN + "attention_scale"] = 1.0
    translate_activation(model, "activation_function", "gelu_new")
    # transformers' Conv1D has a row for each input, unless it is quantized.
    model.change(r"\.(attn_qkv|attn_output|ffn_up|ffn_down)\.weight", lambda w: w if w.quantized else transposed(w))


def hf_settings(config: Config) -> hf_export.HfSettings:
    attention, feed_forward = hf_export.attention(config), hf_export.feed_forward_of(config)
    return hf_export.ends(config, "gpt2", "GPT2LMHeadModel") | {
        "n_layer": config.layers,
        "n_positions": config.context_length,
        "n_embd": config.width,
        "n_inner": feed_forward.width,
        "n_head": attention.heads,
        "layer_norm_epsilon": config.epsilon,
        "scale_attn_weights": attention.scale != 1,
        "activation_function": hf_export.activation(feed_forward.activation),
    }


def hf_shapes(shapes: hf_export.Shapes) -> hf_export.Shapes:
    return {name: shape[::-1] if name.startswith("blk.") else shape for name, shape in shapes.items()}


ARCHITECTURE = Architecture(
    name="gpt2",
    configure=configure,
    model_types={"gpt2": {"tie_word_embeddings": True, "vocab_size": 50257}},
    translate=translate,
    hf_settings=hf_settings,
    hf_shapes=hf_shapes,
    hf_layers="transformer.h",
    renames={
        "wte": "token_embd",
        "wpe": "position_embd",
        "ln_1": "attn_norm",
        "attn.c_attn": "attn_qkv",
        "attn.c_proj": "attn_output",
        "ln_2": "ffn_norm",
        "mlp.c_fc": "ffn_up",
        "mlp.c_proj": "ffn_down",
        "ln_f": "output_norm",
    },
    fused=lambda layer: (QKV,),
    llama_cpp_reads=BIASES,
)
