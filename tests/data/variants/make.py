"""Writes logprobs.npz: what transformers gives, in float32, for each variant of the tiny models.

Run from the repository's root, with the `bench` extra: PYTHONPATH=tests python tests/data/variants/make.py
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from support.variants import COLUMNS, REFERENCES, VARIANTS


def reference(variant, folder):
    kind = AutoModelForImageTextToText if variant.outer else AutoModelForCausalLM
    model, report = kind.from_pretrained(
        variant.write(folder),
        dtype=torch.float32,
        attn_implementation="eager",
        use_kernels=False,
        output_loading_info=True,
    )
    # The image encoder is left out of the folders, and text does not go through it.
    assert all("vis" in name or "multi_modal" in name for name in report["missing_keys"]), report
    with torch.no_grad():
        logits = model(input_ids=torch.tensor(variant.tokens()[None]).long()).logits[0]
    return logits.log_softmax(-1).numpy()[:, COLUMNS]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(REFERENCES, **{name: reference(variant, Path(scratch) / name) for name, variant in VARIANTS.items()})
