"""GPT-NeoX and Pythia: layer norms, rope on a part of each head, and branches that read the same input."""

import numpy as np

from jitney.model.architectures import gpt2
from jitney.model.architectures.common import hf_config, hf_export
from jitney.model.architectures.common.architecture import QKV, Architecture
from jitney.model.architectures.common.hf_rope import rope_settings, translate_rope
from jitney.model.architectures.common.hyperparameters import Hyperparameters
from jitney.model.architectures.common.translation import Translation
from jitney.model.config import Config, LayerSpec
from jitney.model.files.views import rearranged
from jitney.model.metadata import Metadata


def configure(file: Hyperparameters) -> Config:
    parallel = file.flag("use_parallel_residual", True)
    layer = LayerSpec(file.attention(), file.feed_forward("gelu", gated=False), parallel=parallel)
    return file.config([layer] * file.layers, centred_norms=True)


def translate(model: Translation) -> None:
    hf, metadata = model.settings, model.metadata
    hf_config.translate_sizes(model, "layer_norm_eps")
    metadata["attention.layer_norm_epsilon"] = metadata.pop("attention.layer_norm_rms_epsilon")
    metadata["use_parallel_residual"] = hf.flag("use_parallel_residual", True)
    hf_config.translate_activation(model, "hidden_act", "gelu")
    older = {"rope_theta": hf.raw("rotary_emb_base"), "partial_rotary_factor": hf.raw("rotary_pct")}
    translate_rope(model, rope_settings(Metadata({**hf.values, **older}, hf.source)), partial=True)


def permute(model: Translation) -> None:
    size = model.head_size

    def by_part(rows: np.ndarray) -> np.ndarray:
        """Hugging Face has each head's query, key and value together; GGUF has all queries first."""
        return rows.reshape(-1, 3, size, *rows.shape[1:]).swapaxes(0, 1)

    model.change(r"\.attn_qkv\.(weight|bias)", lambda tensor: rearranged(tensor, by_part))


def hf_settings(config: Config) -> hf_export.HfSettings:
    return hf_export.decoder(config, "gpt_neox", "GPTNeoX") | {
        "use_parallel_residual": config.layer_specs[0].parallel,
        "rotary_emb_base": config.ropes[0].base,
        "rotary_pct": hf_export.rotated_share(config),
    }


ARCHITECTURE = Architecture(
    name="gptneox",
    configure=configure,
    model_types={
        "gpt_neox": {"hidden_act": "gelu", "layer_norm_eps": 1e-5, "max_position_embeddings": 2048, "rotary_pct": 0.25}
    },
    translate=translate,
    hf_settings=hf_settings,
    permute=permute,
    hf_layers="gpt_neox.layers",
    renames={
        "embed_in": "token_embd",
        "embed_out": "output",
        "final_layer_norm": "output_norm",
        "attention.query_key_value": "attn_qkv",
        "attention.dense": "attn_output",
        "mlp.dense_h_to_4h": "ffn_up",
        "mlp.dense_4h_to_h": "ffn_down",
    },
    fused=lambda layer: (QKV,),
    llama_cpp_reads=gpt2.BIASES,
)
