"""Checks adapters and saved models against transformers with PEFT, starting from a folder and from its GGUF file.

python experiments/match_peft.py tests/data/tiny-models/* [FOLDER[,MODEL.gguf] ...]

A folder with `hf` and `model.gguf` in it stands for those two. Each figure is the largest difference of a
log-probability, and the exit status is 1 if any is over 1e-4.
"""

import argparse
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import peft
import torch
import transformers
from transformers.pytorch_utils import Conv1D

import jitney

LIMIT, RANK = 1e-4, 4
TEXT = "The river rose in the night, and by morning 12 of the 30 boats were gone."
COLUMNS = ("PEFT's adapter here", "Our adapter in PEFT", "Our folder in transformers", "An adapter's own effect")


def pretrained(folder: Path) -> torch.nn.Module:
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    if report["missing_keys"] or report["mismatched_keys"]:
        raise SystemExit(f"{folder}: {report}")
    return model.eval()


@torch.no_grad()
def logprobs(model: torch.nn.Module, tokens: np.ndarray) -> np.ndarray:
    ids = torch.from_numpy(tokens)
    return model(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0].numpy()


def peft_adapter(folder: Path, out: Path, spread: float) -> torch.nn.Module:
    """On every linear layer but the head, with rsLoRA and both kinds of pattern."""
    base = pretrained(folder)
    linear = [name for name, module in base.named_modules() if isinstance(module, torch.nn.Linear | Conv1D)]
    targets = [name for name in linear if base.get_submodule(name) is not base.get_output_embeddings()]
    patterns = {"rank_pattern": {targets[-1]: 2}, "alpha_pattern": {targets[0].rpartition(".")[2]: 1}}
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM", r=RANK, lora_alpha=3, use_rslora=True, target_modules=targets, **patterns
    )
    model = peft.get_peft_model(base, settings).eval()
    for name, weight in model.named_parameters():
        if ".lora_B." in name:
            torch.nn.init.normal_(weight, std=spread)
    model.save_pretrained(out)
    return model


def differences(folder: Path, sources: list[Path], spread: float, scratch: Path) -> Iterator[list[float]]:
    torch.manual_seed(0)
    random, tokenizer = np.random.default_rng(0), transformers.AutoTokenizer.from_pretrained(folder)
    tokens = np.array([tokenizer.encode(TEXT)[:16]])
    expected = logprobs(peft_adapter(folder, scratch / "theirs", spread), tokens)
    for number, source in enumerate(sources):
        model, merged = jitney.load(source, adapter=scratch / "theirs"), scratch / f"merged-{number}"
        adapter = jitney.lora(model, RANK)
        adapter = jax.tree.map(lambda leaf: leaf + random.normal(0, spread / 2, leaf.shape).astype("f"), adapter)
        ours = model.logprobs(tokens, adapter=adapter)
        adapter.save(scratch / "ours")
        model.save(merged, adapter=adapter)
        if transformers.AutoTokenizer.from_pretrained(merged).encode(TEXT) != tokenizer.encode(TEXT):
            raise SystemExit(f"the tokenizer that was saved from {source} gives other ids")
        base = pretrained(folder)
        plain = logprobs(base, tokens)
        pairs = [
            (model.logprobs(tokens), expected),
            (ours, logprobs(peft.PeftModel.from_pretrained(base, scratch / "ours"), tokens)),
            (ours, logprobs(pretrained(merged), tokens)),
            (ours, plain),
        ]
        yield [float(np.abs(first - second).max()) for first, second in pairs]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--spread", type=float, default=0.02, help="of the adapters' random values")
    given, status = parser.parse_args(), 0
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", "fan_in_fan_out")
    print(f"| Loaded from | {' | '.join(COLUMNS)} |\n{'|---' * (1 + len(COLUMNS))}|")
    for name in given.models:
        sources = [Path(each) for each in name.split(",")]
        sources = [sources[0] / "hf", sources[0] / "model.gguf"] if (sources[0] / "hf").is_dir() else sources
        with tempfile.TemporaryDirectory() as scratch:
            found = differences(sources[0], sources, given.spread, Path(scratch))
            for source, row in zip(sources, found, strict=True):
                print(f"| {Path(*source.parts[-2:])} | {' | '.join(f'{gap:.1e}' for gap in row)} |", flush=True)
                status |= not all(gap <= LIMIT for gap in row[:-1])
    return status


if __name__ == "__main__":
    sys.exit(main())
