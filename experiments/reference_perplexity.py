"""Checks Jitney's perplexities on the WikiText-2 test set against transformers' in float32.

python experiments/reference_perplexity.py wiki.test.raw FOLDER [--backend xla] [--precision fast] [--only f16 gpt2]

SmolLM2-135M-Instruct, gpt2 and pythia-70m must have been pulled. FOLDER holds smollm2-135m-f16.gguf, from `jitney
convert --type f16`, and smollm2-135m-q8_0.gguf and smollm2-135m-q4_k_m.gguf, which `llama-quantize` makes of it. The
expected figures are transformers 5.27's, on dequantized weights. With --transformers, which needs torch, those of the
disjoint protocol are measured anew, and the two tokenizers are compared on the whole text.
"""

import argparse
import math
import sys
from pathlib import Path

import jitney

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_CPP = {"protocol": "llama.cpp", "context": 512, "windows": 8}
ROWS = {
    "safetensors": (SMOL, LLAMA_CPP, 2040, 19.11208),
    "f16": ("smollm2-135m-f16.gguf", LLAMA_CPP, 2040, 19.11208),
    "q8_0": ("smollm2-135m-q8_0.gguf", LLAMA_CPP, 2040, 19.15983),
    "q4_k_m": ("smollm2-135m-q4_k_m.gguf", LLAMA_CPP, 2040, 20.03721),
    "disjoint": (SMOL, {"protocol": "disjoint", "context": 2048, "windows": 2}, 4094, 14.97967),
    "gpt2": ("openai-community/gpt2", {"protocol": "sliding", "context": 1024, "windows": 8}, 4607, 25.10346),
    "pythia": ("EleutherAI/pythia-70m", {"protocol": "disjoint", "context": 2048, "windows": 24}, 49128, 48.54431),
}
TOLERANCES = {"exact": 1e-4, "fast": 5e-3}


def from_transformers(model: jitney.Model, text: str, context: int, windows: int) -> float:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ids = AutoTokenizer.from_pretrained(model.path)(text).input_ids
    if ids != model.tokenizer.encode(text):
        sys.exit("the tokenizers give the text different ids")
    theirs = AutoModelForCausalLM.from_pretrained(model.path, dtype=torch.float32)
    with torch.inference_mode():
        blocks = torch.tensor(ids[: context * windows]).view(windows, 1, context)
        perplexity = math.exp(sum(theirs(block, labels=block).loss.item() for block in blocks) / windows)
    print(f"transformers gives the same {len(ids):,} ids, and a perplexity of {perplexity:.5f}", flush=True)
    return perplexity


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--backend", default="native")
    parser.add_argument("--precision", default="exact", choices=TOLERANCES)
    parser.add_argument("--only", nargs="+", default=list(ROWS), choices=ROWS)
    parser.add_argument("--transformers", action="store_true")
    given, misses = parser.parse_args(), 0
    for row in given.only:
        name, protocol, tokens, expected = ROWS[row]
        model = jitney.load(given.folder / name if name.endswith(".gguf") else name)
        if given.transformers and protocol["protocol"] == "disjoint":
            expected = from_transformers(model, given.text.read_text("utf-8"), protocol["context"], protocol["windows"])
        found = jitney.perplexity(model, given.text, backend=given.backend, precision=given.precision, **protocol)
        gap = found.perplexity / expected - 1
        missed = found.tokens != tokens or abs(gap) > TOLERANCES[given.precision]
        misses += missed
        print(
            f"{row:12}{given.backend} {given.precision}  {found.tokens} tokens  {found.perplexity:.5f} +/- "
            f"{found.stderr:.5f}  expected {expected:.5f}  off by {gap:+.1e}  {'MISS' if missed else 'ok'}",
            flush=True,
        )
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
