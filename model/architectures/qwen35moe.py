"""Qwen3.5 with a mixture of experts, beside a shared expert that has a gate of its own."""

from dataclasses import replace

import numpy as np

from jitney.model.architectures import qwen35
from jitney.model.architectures.common import hf_experts, hf_export
from jitney.model.architectures.common.hyperparameters import MAX_WIDTH, Hyperparameters
from jitney.model.architectures.common.translation import Translation, reordered
from jitney.model.config import Config

_DEFAULTS = qwen35.DEFAULTS | {
    "moe_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "num_key_value_heads": 2,
    "shared_expert_intermediate_size": 512,
}


def configure(file: Hyperparameters) -> Config:
    shared = file.integer("expert_shared_feed_forward_length", high=MAX_WIDTH)
    return qwen35.configure(file, file.mixture(shared_width=shared, shared_gate=True))


def translate(model: Translation) -> None:
    hf = model.settings
    hf.only("mlp_only_layers", [])
    qwen35.translate(model)
    hf_experts.translate_experts(model, "num_experts")
    model.metadata["expert_feed_forward_length"] = hf.integer("moe_intermediate_size")
    model.metadata["expert_shared_feed_forward_length"] = hf.integer("shared_expert_intermediate_size")


def update(model: Translation) -> None:
    """Quantizing a file leaves the shared expert's gate, a matrix of one row, as a vector."""
    model.change(
        r"\.ffn_gate_inp_shexp\.weight",
        lambda gate: reordered(gate, np.ravel, (1, *gate.shape)) if len(gate.shape) == 1 else gate,
    )


def hf_settings(config: Config) -> hf_export.HfSettings:
    return {
        **qwen35.hf_settings(config, "qwen3_5_moe_text", "Qwen3_5Moe"),
        **hf_export.experts(config, "num_experts"),
        "shared_expert_intermediate_size": hf_export.feed_forward_of(config).shared_width,
    }


ARCHITECTURE = replace(
    qwen35.ARCHITECTURE,
    name="qwen35moe",
    configure=configure,
    model_types={"qwen3_5_moe_text": _DEFAULTS, "qwen3_5_moe": _DEFAULTS},
    translate=translate,
    hf_settings=hf_settings,
    hf_shapes=lambda shapes: hf_experts.singly(qwen35.hf_shapes(shapes)),
    renames={
        **qwen35.ARCHITECTURE.renames,
        **hf_experts.RENAMES,
        **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in hf_experts.PARTS},
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    },
    update=update,
)
