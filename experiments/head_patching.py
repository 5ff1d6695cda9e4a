"""Patches each of GPT-2's 144 heads on an indirect-object prompt (Wang et al. 2022), here and with hooks in torch.

    python experiments/head_patching.py openai-community/gpt2 [--plot docs/head-patching.png]

The model must have been pulled, and the `bench` extra installed. docs/interpretability.md explains `patched`.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import torch
from jax.tree_util import Partial
from transformers import AutoModelForCausalLM

import jitney

CLEAN = "When John and Mary went to the store, John gave a drink to"
CORRUPT = "When John and Mary went to the store, Mary gave a drink to"


def patched(model: jitney.Model) -> np.ndarray:
    session = jitney.Session(model, precision="exact")
    (mary,), (john,) = model.tokenizer.encode(" Mary"), model.tokenizer.encode(" John")
    clean = session.forward(CLEAN, capture="blocks.*.attn.hook_z").activations

    def patch(source, head, z, position):
        return z.at[head].set(source[position, head])

    def effect(tap, head):
        logits = session.forward(CORRUPT, edits={tap: Partial(patch, clean[tap], head)}).logits[-1]
        return logits[mary] - logits[john]

    return np.array([[effect(tap, head) for head in range(12)] for tap in clean])


@torch.no_grad()
def patched_in_torch(model: jitney.Model) -> np.ndarray:
    """A head's result is its 64 columns of what enters `attn.c_proj`."""
    reference = AutoModelForCausalLM.from_pretrained(model.path, dtype=torch.float32)
    mary, john = model.tokenizer.encode(" Mary John")
    projections, clean = [block.attn.c_proj for block in reference.transformer.h], {}

    def run(text, module, hook):
        with module.register_forward_pre_hook(hook):
            logits = reference(torch.tensor([model.tokenizer.encode(text)]), logits_to_keep=1).logits[0, -1]
        return float(logits[mary] - logits[john])

    def patch(columns):
        def hook(module, inputs):
            inputs[0][..., columns] = clean[module][..., columns]

        return hook

    for module in projections:
        run(CLEAN, module, lambda module, inputs: clean.update({module: inputs[0].clone()}))
    return np.array([[run(CORRUPT, m, patch(slice(64 * h, 64 * h + 64))) for h in range(12)] for m in projections])


def plot(effects: np.ndarray, path: Path) -> None:
    from matplotlib import pyplot as plt

    change = effects - np.median(effects)
    plt.figure(figsize=(5, 4), layout="constrained")
    plt.imshow(change, cmap="RdBu", vmin=-abs(change).max(), vmax=abs(change).max())
    plt.colorbar(label="change in logit(Mary) - logit(John)")
    plt.xlabel("head")
    plt.ylabel("layer")
    plt.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    model, compiled = jitney.load(args.model), []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, **about: compiled.append(about["fun_name"]) if "backend_compile" in event else None
    )
    effects = patched(model)
    print(f"programs compiled: {len(compiled)} ({', '.join(compiled)})")
    print(f"logit differences from {effects.min():.3f} to {effects.max():.3f}, median {np.median(effects):.3f}")
    order = np.argsort(effects, axis=None)
    print("lowest and highest heads:", [f"{n // 12}.{n % 12}" for n in (*order[:2], *order[-5:])])
    print(f"largest difference from torch: {np.abs(effects - patched_in_torch(model)).max():.1e}")
    if args.plot:
        plot(effects, args.plot)


if __name__ == "__main__":
    main()
