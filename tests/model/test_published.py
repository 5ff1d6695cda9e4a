"""The configurations of published checkpoints, without their weights. tests/data/configs/make.py lists the tensors."""

import json
import math

import pytest
from gguf import GGMLQuantizationType

from jitney.model.conventions import translated, updated
from jitney.model.files.checkpoint import Checkpoint, Tensor
from jitney.model.plan import plan_of
from support.cli import jitney
from support.data import TINY

CONFIGS = TINY.with_name("configs")
PUBLISHED = sorted(path.parent.name for path in CONFIGS.glob("*/config.json"))


def inspected(path, *flags):
    return jitney("inspect", path, "--json", *flags).json


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", PUBLISHED)
def test_the_module_declares_the_tensors_that_transformers_builds(name):
    folder = CONFIGS / name
    config, rows = (json.loads((folder / file).read_text()) for file in ("config.json", "tensors.json"))
    shapes = {pattern.format(layer): shape for pattern, shape, layers in rows for layer in layers}
    tensors = {key: Tensor(key, tuple(shape), GGMLQuantizationType.BF16, None) for key, shape in shapes.items()}
    plan = plan_of(updated(translated(Checkpoint(config, tensors, ()), name)))  # refuses any that is missing or left
    assert not plan.notices
    text = sum(math.prod(shape) for key, shape in shapes.items() if "text_config" not in config or is_text(key))
    assert sum(math.prod(entry.shape) * len(entry.tensor_names) for entry in plan.entries) == text

    found = inspected(folder)
    assert found["loads"] and found["from_configuration_alone"]
    # A configuration alone does not show the biases.
    assert found["parameters"] == text - sum(
        math.prod(e.shape) * len(e.tensor_names) for e in plan.entries if e.optional
    )


def is_text(name):
    return "language_model" in name or name == "lm_head.weight"


def test_inspect_gives_the_memory_of_published_checkpoints():
    # The weights' files have 13.76 GB. Half of the 24 layers see only 128 positions. They keep three such windows, each
    # with 64 positions before it and a page of slack, and a chunk of 128: 752 positions, in a pool of 1,024.
    memory = inspected(CONFIGS / "gpt-oss-20b/config.json", "--context", 4096)["memory"]
    assert memory["weights"] == pytest.approx(13.76e9, rel=0.01)
    assert memory["cache_exact"] == 2 * memory["cache_fast"] == 12 * (4096 + 1024) * 1024 * 4
    # Latent attention keeps 512 + 64 values for each position and layer. 163,840 positions take a pool of 2**18.
    assert inspected(CONFIGS / "DeepSeek-V3.1")["memory"]["cache_fast"] == 2**18 * 61 * 576 * 2


def test_inspect_needs_no_weights_to_tell_what_loading_would(tmp_path):
    folder = TINY / "qwen35" / "hf"
    config = json.loads((folder / "config.json").read_text())
    alone, whole = inspected(folder / "config.json"), inspected(folder)
    assert alone["memory"] == whole["memory"] and alone["parameters"] == whole["parameters"]
    assert "Jitney can run this model, as far as" in jitney("inspect", folder / "config.json").out
    for change, cause in [
        ({"model_type": "mamba"}, "'mamba', which is not supported"),
        ({"hidden_act": "relu2"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
    ]:
        (tmp_path / "config.json").write_text(json.dumps(config | change))
        found = inspected(tmp_path)
        assert not found["loads"] and cause in found["problems"][0]
