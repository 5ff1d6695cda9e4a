"""Writes tensors.json beside each published configuration: the names and shapes that transformers builds from it.

Run with the `bench` extra: python tests/data/configs/make.py FOLDER, which holds NAME/config.json for each.
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

for path in sorted(Path(sys.argv[1]).glob("*/config.json")):
    config = AutoConfig.from_pretrained(path.parent)
    kind = AutoModelForImageTextToText if hasattr(config, "text_config") else AutoModelForCausalLM
    with torch.device("meta"):
        model = kind.from_config(config)
    tied = model.all_tied_weights_keys
    shapes = {name: list(tensor.shape) for name, tensor in model.state_dict().items() if name not in tied}
    path.with_name("tensors.json").write_text(json.dumps(shapes))
