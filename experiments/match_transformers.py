"""Prints how far a model's log-probabilities and taps are from transformers' in float32, on each back end.

    python experiments/match_transformers.py openai-community/gpt2
    python experiments/match_transformers.py --shrink --tokenizer tests/data/tiny-models/llama/hf FOLDER...

The model must have been pulled, and the `bench` extra installed. With `--shrink` a folder needs only a config.json: its
widths are made small and odd, its layers and options are kept, and transformers gives it random weights.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
from hooks import EAGER, hooked
from transformers import AutoConfig, AutoModelForCausalLM

from jitney.model.files.locate import locate
from jitney.model.loading import load
from jitney.model.model import Model
from jitney.model.ops.base import Ops
from jitney.model.ops.native import NativeOps
from jitney.model.ops.xla import XlaOps
from jitney.model.state import State
from jitney.model.taps import kinds_of

TEXT = (
    "The ferry left the harbour at 6:45, and by noon the islands were a grey line behind it. "
    "Nobody on board had checked the weather; the cook, who had, stayed ashore. def main(): return 2 + 2"
)
SMALL = {
    **{"hidden_size": 96, "intermediate_size": 80, "moe_intermediate_size": 48, "shared_expert_intermediate_size": 40},
    **{"num_attention_heads": 6, "num_key_value_heads": 3, "num_global_key_value_heads": 2},
    **{"head_dim": 24, "global_head_dim": 40, "hidden_size_per_layer_input": 8, "block_multiple_of": 16},
    **{"kv_lora_rank": 40, "q_lora_rank": 24, "qk_nope_head_dim": 20, "qk_rope_head_dim": 12, "v_head_dim": 28},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 16, "linear_value_head_dim": 16},
    **{"num_experts": 12, "num_local_experts": 5, "n_routed_experts": 24, "num_experts_per_tok": 3, "top_k_experts": 3},
    **{"vocab_size": 384, "vocab_size_per_layer_input": 384, "sliding_window": 11},
    **{"max_position_embeddings": 256, "original_max_position_embeddings": 32, "num_hidden_layers": 12},
    **{"num_kv_shared_layers": 5, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2},
}


def shrunk(config: dict[str, Any]) -> dict[str, Any]:
    small = {key: shrunk(value) if isinstance(value, dict) else value for key, value in config.items()}
    small |= {key: value for key, value in SMALL.items() if config.get(key)}
    if "layer_types" in small:
        small["layer_types"] = small["layer_types"][: small["num_hidden_layers"]]
    if "kv_lora_rank" in small:
        small["num_key_value_heads"] = small["num_attention_heads"]
    return {key: value for key, value in small.items() if key != "quantization_config"}


def write_shrunk(source: Path, folder: Path) -> Path:
    config = json.loads((source / "config.json").read_text())
    text = json.dumps(shrunk(config.get("text_config", config)))
    (folder / "config.json").write_text(text)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
    for weight in model.state_dict().values():  # so that no norm is all ones, and no bias all zeros
        weight += torch.randn_like(weight) * (0.1 if weight.ndim == 1 else 0.04)
    model.save_pretrained(folder)
    (folder / "config.json").write_text(text)  # as it was published, and not as transformers writes it today
    return folder


def compare(name: str, model: Model, backends: list[Ops]) -> None:
    network, ids = model.network(), model.tokenizer.encode(TEXT)
    reference = AutoModelForCausalLM.from_pretrained(model.path, dtype=torch.float32, **EAGER)
    with torch.no_grad():
        expected = reference(torch.tensor([ids])).logits.double().log_softmax(-1).numpy()
    taps, tokens = hooked(reference, ids), np.array([ids], np.int32)

    def run(ops: Ops, weights: Any) -> Any:
        state = State.empty(network.state_spec, *tokens.shape)
        hidden, _, captured = network.capture(ops, weights, tokens, state, kinds_of(model.taps))
        return ops.log_softmax(network.logits(ops, weights, hidden), tokens >= 0)[0], captured

    for ops in backends:
        logprobs, captured = jax.jit(run, static_argnums=0)(ops, model.weights)
        gaps = np.abs(np.asarray(logprobs) - expected)
        off = {
            tap: np.abs(np.asarray(captured[tap])[0, ..., : taps[tap].shape[-1]] - taps[tap]).max()
            / np.abs(taps[tap]).max()
            for tap in model.taps
        }
        print(
            f"{name} on {ops.name}: {len(ids)} positions, largest difference {gaps.max():.1e}, mean {gaps.mean():.1e};",
            f"{len(off)} taps, within {max(off.values()):.1e} of their largest value ({max(off, key=off.__getitem__)})",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--shrink", action="store_true")
    parser.add_argument("--tokenizer")
    parser.add_argument("--backend", choices=("native", "xla"))
    args = parser.parse_args()
    backends = [ops for ops in (NativeOps(), XlaOps()) if args.backend in (None, ops.name)]
    for name in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            path = write_shrunk(Path(name), Path(scratch)) if args.shrink else locate(name)
            compare(name, load(path, tokenizer=args.tokenizer), backends)


if __name__ == "__main__":
    main()
