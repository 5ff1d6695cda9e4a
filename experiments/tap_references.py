"""Writes tests/data/taps.npz: a sample of what hooks in transformers see at every tap of the tiny models.

Run from the repository's root, with the `bench` extra and JITNEY_TEST_DATA set:

    PYTHONPATH=tests python experiments/tap_references.py
"""

import json

import numpy as np
import torch
from hooks import EAGER, hooked
from transformers import AutoModelForCausalLM

from support.data import TINY_MODELS, tiny_folder
from support.taps import POSITIONS, REFERENCES, sampled

arrays = {}
for name in TINY_MODELS:
    folder = tiny_folder(name)
    model = AutoModelForCausalLM.from_pretrained(folder / "hf", dtype=torch.float32, **EAGER)
    taps = hooked(model, json.loads((folder / "tokens.json").read_text())[:POSITIONS])
    arrays[f"{name} shapes"] = np.array(json.dumps({tap: value.shape for tap, value in taps.items()}))
    arrays[name] = np.stack([sampled(value) for value in taps.values()])
np.savez_compressed(REFERENCES, **arrays)
