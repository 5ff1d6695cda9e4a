"""Writes tensors.json beside each configuration here: the names and shapes that transformers builds from it.

Each config.json holds the settings of the published checkpoint that its folder is named after.
Run with the `bench` extra: python tests/data/configs/make.py
"""

import json
import math
import re
from collections import defaultdict
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

for path in sorted(Path(__file__).parent.glob("*/config.json")):
    config = AutoConfig.from_pretrained(path.parent)
    kind = AutoModelForImageTextToText if hasattr(config, "text_config") else AutoModelForCausalLM
    with torch.device("meta"):
        model = kind.from_config(config)
    layers = defaultdict(list)  # in which each tensor occurs; its name has {} for the layer
    for name, tensor in model.state_dict().items():
        if name not in model.all_tied_weights_keys:
            number = re.search(r"(?<=\.)\d+(?=\.)", name)
            pattern = f"{name[: number.start()]}{{}}{name[number.end() :]}" if number else name
            layers[pattern, tuple(tensor.shape)].append(int(number[0]) if number else None)
    rows = ",\n".join(json.dumps([*key, numbers], separators=(",", ":")) for key, numbers in layers.items())
    path.with_name("tensors.json").write_text(f"[\n{rows}\n]\n")
    print(f"{path.parent.name}: {sum(math.prod(shape) * len(n) for (_, shape), n in layers.items()):,} parameters")
