"""Adapters for the tiny models, as PEFT writes them. `tests/model/adapters/make_references.py` ran PEFT on them."""

import json
import zlib
from functools import cache
from pathlib import Path

import jax
import numpy as np
from safetensors.numpy import save_file

REFERENCES = Path(__file__).parents[1] / "model" / "adapters" / "data" / "peft.json"
TOKENS = np.random.default_rng(0).integers(3, 384, 13).tolist()
SETTINGS = {"r": 2, "lora_alpha": 3, "rank_pattern": {r"1\..*": 3}, "alpha_pattern": {"v_proj": 5, "mlp.c_fc": 1}}


def settings_for(name):
    return {"peft_type": "LORA", "task_type": "CAUSAL_LM", "use_rslora": name in ("qwen2", "phi3"), **SETTINGS}


def factor(name, shape):
    return np.random.default_rng(zlib.crc32(name.encode())).uniform(-0.1, 0.1, shape).astype(np.float32)


def randomized(adapter):
    return jax.tree.map_with_path(lambda path, leaf: factor(str(path), leaf.shape), adapter)


@cache
def reference(name):
    """The shapes of PEFT's modules as (outputs, rank, inputs), and its log-probabilities of TOKENS."""
    return json.loads(REFERENCES.read_text())[name]


def peft_tensors(name):
    shapes = {
        f"base_model.model.{module}.lora_{letter}.weight": shape
        for module, (outputs, rank, inputs) in reference(name)["modules"].items()
        for letter, shape in (("A", (rank, inputs)), ("B", (outputs, rank)))
    }
    return {key: factor(key, shape) for key, shape in shapes.items()}


def peft_folder(folder, name="llama", tensors=None, **settings):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(settings_for(name) | settings))
    save_file(peft_tensors(name) if tensors is None else tensors, folder / "adapter_model.safetensors")
    return folder
