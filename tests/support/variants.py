"""Hugging Face folders made from the tiny models, with other settings or other tensors.

tests/data/variants/make.py runs transformers on each of `VARIANTS`, and keeps its log-probabilities beside itself.
"""

import json
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from safetensors.numpy import save_file

from jitney.model.files.hf_folder import open_folder
from support.data import TINY, tiny_folder

REFERENCES = TINY.parent / "variants" / "logprobs.npz"
COLUMNS = slice(0, None, 48)  # the part of the vocabulary that the references keep
ABSENT = object()


@dataclass(frozen=True)
class Variant:
    base: str
    settings: dict = field(default_factory=dict)
    tensors: Callable = dict
    outer: dict | None = None  # the settings of a multimodal wrapper
    context: int = 96

    def tokens(self):
        return np.array(json.loads((tiny_folder(self.base) / "tokens.json").read_text())[: self.context], np.int32)

    def write(self, folder):
        source = tiny_folder(self.base) / "hf"
        shutil.copytree(source, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
        original = open_folder(source)
        config = {key: value for key, value in (original.metadata | self.settings).items() if value is not ABSENT}
        (folder / "config.json").write_text(json.dumps({**self.outer, "text_config": config} if self.outer else config))
        tensors = self.tensors({name: tensor.dense() for name, tensor in original.tensors.items()})
        arrays = {name: np.ascontiguousarray(array, np.float32) for name, array in tensors.items()}
        save_file(arrays, folder / "model.safetensors", {"format": "pt"})
        return folder


def _rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **settings}}


def _version_4(**settings):
    return {"rope_parameters": ABSENT, "layer_types": ABSENT, "_sliding_window_pattern": ABSENT, **settings}


def _waves(like, phase):
    return 0.3 * np.sin(np.arange(like.size) * 1.7 + phase).reshape(like.shape)


def _biased(tensors):
    matrices = sorted(name for name in tensors if name.endswith("_proj.weight"))
    return tensors | {name[:-6] + "bias": _waves(tensors[name][:, 0], i) for i, name in enumerate(matrices)}


def _first_gpt2(tensors):
    mask = np.tril(np.ones((1, 1, 256, 256)))
    buffers = {f"h.{layer}.attn.bias": mask for layer in range(2)}
    return {name.removeprefix("transformer."): array for name, array in tensors.items()} | buffers


def _fused_experts(tensors):
    fused = {name: array for name, array in tensors.items() if ".experts." not in name}
    for stem in (f"model.layers.{layer}.mlp.experts" for layer in range(2)):
        gate, up, down = (
            np.stack([tensors[f"{stem}.{expert}.{part}_proj.weight"] for expert in range(4)])
            for part in ("gate", "up", "down")
        )
        fused |= {f"{stem}.gate_up_proj": np.concatenate([gate, up], axis=1), f"{stem}.down_proj": down}
    return fused


def _layers(tensors, *originals):
    """These layers of the original, each scaled by its new place."""
    deep = {name: array for name, array in tensors.items() if ".layers." not in name}
    for layer, original in enumerate(originals):
        old, new = f".layers.{original}.", f".layers.{layer}."
        deep |= {name.replace(old, new): array * (1 + layer / 16) for name, array in tensors.items() if old in name}
    return deep


def _hybrid(*originals):
    kinds = ["full_attention" if layer == 3 else "linear_attention" for layer in originals]
    settings = {"num_hidden_layers": len(kinds), "layer_types": kinds}
    return Variant("qwen35", settings, lambda tensors: _layers(tensors, *originals))


def _unified(tensors):
    text = {
        name.replace("model.", "model.language_model."): x for name, x in tensors.items() if "per_layer" not in name
    }
    return text | {"model.vision_embedder.pos_norm.weight": np.ones(8)}


def _renamed(pattern, replacement, extra):
    return lambda tensors: {re.sub(pattern, replacement, name): x for name, x in tensors.items()} | extra


_YARN = {"factor": 8.0, "original_max_position_embeddings": 32}
_FACTORS = {"short_factor": [1 + i / 8 for i in range(6)], "long_factor": [1.0 + 2 * i for i in range(6)]}
_LONGROPE = _version_4(
    rope_scaling={"type": "longrope", **_FACTORS}, partial_rotary_factor=0.75, original_max_position_embeddings=48
)
_LLAMA3 = {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
_GEMMA_SIGHT = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_MISTRAL_SIGHT = {"model_type": "pixtral", "head_dim": 8, **_GEMMA_SIGHT}
_QWEN_SIGHT = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 64}

VARIANTS = {
    "linear": Variant("llama", _rope("linear", factor=4.0)),
    "llama3-version-4": Variant("llama", _version_4(rope_theta=5e4, rope_scaling={"rope_type": "llama3", **_LLAMA3})),
    "yarn-version-4": Variant("qwen2", _version_4(rope_theta=1e4, rope_scaling={"type": "yarn", **_YARN})),
    "yarn-tuned": Variant("llama", _rope("yarn", **_YARN, beta_fast=4, beta_slow=0.5, truncate=False)),
    "yarn-mscale": Variant("qwen3", _rope("yarn", **_YARN, mscale=1.5, mscale_all_dim=0.5)),
    "longrope-short": Variant("phi3", _LONGROPE, context=48),
    "longrope-long": Variant("phi3", _LONGROPE),
    "phi3-window": Variant("phi3", {"sliding_window": 20}),
    "mistral": Variant("llama", {"model_type": "mistral", "sliding_window": 20, **_rope("default")}),
    "llama-biases": Variant("llama", {"attention_bias": True, "mlp_bias": True}, _biased),
    "qwen2-late-window": Variant(
        "qwen2", _version_4(use_sliding_window=True, sliding_window=10, max_window_layers=1, hidden_act="gelu")
    ),
    "gpt2-first-release": Variant("gpt2", {"tie_word_embeddings": ABSENT}, _first_gpt2),
    "experts-fused": Variant(
        "qwen3moe", {"norm_topk_prob": False, "num_local_experts": ABSENT, "num_experts": 4}, _fused_experts
    ),
    "gemma3-capped": Variant("gemma3", {"final_logit_softcapping": 3.0, "query_pre_attn_scalar": 20}),
    "gemma3-images-version-4": Variant(
        "gemma3",
        _version_4(rope_scaling={"rope_type": "linear", "factor": 8.0}, sliding_window_pattern=3, rms_norm_eps=ABSENT),
        _renamed("^", "language_model.", {"multi_modal_projector.mm_soft_emb_norm.weight": np.ones(8)}),
        outer={"model_type": "gemma3", "vision_config": _GEMMA_SIGHT},
    ),
    "granite-biases": Variant("granite", {"attention_bias": True, "mlp_bias": True}, _biased),
    "smollm3-windows": Variant(
        "smollm3", _version_4(rope_theta=1e4, no_rope_layers=[1, 0, 1, 0], use_sliding_window=True, sliding_window=10)
    ),
    "smollm3-listed-windows": Variant(
        "smollm3", {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 10}
    ),
    "olmo3-version-4": Variant("olmo3", _version_4(rope_theta=5e5, rope_scaling={"rope_type": "yarn", **_YARN})),
    "neox-in-sequence": Variant(
        "gptneox", _version_4(use_parallel_residual=False, rotary_pct=0.5, rotary_emb_base=500)
    ),
    "gemma2-uncapped": Variant(
        "gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None, "query_pre_attn_scalar": 20}
    ),
    "mixtral-window": Variant("mixtral", {"sliding_window": 20}),
    "mistral3-images": Variant(
        "mistral3",
        _rope("yarn", **_YARN, mscale=1.0, mscale_all_dim=0.5, llama_4_scaling_beta=0.5),
        _renamed("^", "language_model.", {}),
        outer={"model_type": "mistral3", "tie_word_embeddings": False, "vision_config": _MISTRAL_SIGHT},
    ),
    "gpt-oss-tight": Variant("gpt-oss", {"swiglu_limit": 0.5, "swiglu_alpha": 1.2, **_rope("yarn", **_YARN)}),
    "gemma4-version-5.5": Variant(
        "gemma4-moe", {"per_layer_config": ABSENT, "global_head_dim": 64, "num_global_key_value_heads": 1}
    ),
    "gemma4-unified": Variant(
        "gemma4",
        {"model_type": "gemma4_unified_text", "hidden_size_per_layer_input": ABSENT, "pad_token_id": 0},
        _unified,
        outer={"model_type": "gemma4_unified"},
    ),
    "deepseek-yarn": Variant(
        "deepseek2", {"rope_interleave": False, **_rope("yarn", **_YARN, mscale=1.0, mscale_all_dim=0.7)}
    ),
    "deepseek-v2": Variant(
        "deepseek2",
        {"model_type": "deepseek_v2", "topk_method": "group_limited_greedy", "norm_topk_prob": False},
        lambda tensors: {name: array for name, array in tensors.items() if "e_score" not in name},
    ),
    "lfm2-first-release": Variant(
        "lfm2", _version_4(block_auto_adjust_ff_dim=True, block_ff_dim=130, block_multiple_of=32, rope_theta=1e4)
    ),
    "qwen35-narrow-keys": Variant("qwen35", {"linear_num_key_heads": 4, "linear_key_head_dim": 8}),
    "qwen35-unfinished-period": _hybrid(0, 3, 1),
    "qwen35-irregular": _hybrid(3, 0, 1),
    "qwen35-images": Variant(
        "qwen35",
        {"num_hidden_layers": 6, "layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2},
        lambda tensors: _renamed(
            "^model.",
            "model.language_model.",
            {"model.visual.merger.norm.weight": np.ones(8), "mtp.fc.weight": np.ones((64, 128))},
        )(_layers(tensors, 0, 1, 3, 2, 0, 3)),
        outer={"model_type": "qwen3_5", "vision_config": _QWEN_SIGHT},
    ),
}
