"""Where tests find their data."""

import os
from pathlib import Path

import pytest

TINY = Path(__file__).parents[1] / "data" / "tiny-models"
OWN_MODELS = sorted(folder.name for folder in TINY.iterdir())
# The other tiny models are kept outside the repository.
SHARED_MODELS = [
    *("deepseek2", "gemma2", "gemma4", "gemma4-moe", "gpt-oss", "gptneox", "granite"),
    *("lfm2", "mistral3", "mixtral", "olmo2", "olmo3", "qwen35moe", "smollm3"),
]
TINY_MODELS = OWN_MODELS + SHARED_MODELS


def tiny_folder(name):
    return TINY / name if name in OWN_MODELS else shared_file(f"tiny-models/{name}")


def every_model(*quick):
    """All tiny models as parameters, of which `make test` runs only those named."""
    return [pytest.param(name, marks=() if name in quick else pytest.mark.exhaustive) for name in TINY_MODELS]


def shared_file(name):
    """A public test file that is kept outside the repository."""
    folder = os.environ.get("JITNEY_TEST_DATA")
    if not folder or not (Path(folder) / name).exists():
        pytest.skip(f"{name} is not in the repository: set JITNEY_TEST_DATA to the folder that holds it")
    return Path(folder) / name


def real_model(name):
    """The hub id of a real model, which must have been pulled."""
    if os.environ.get("JITNEY_TEST_REAL") != "1":
        pytest.skip(f"needs real weights: run `jitney pull {name}` and set JITNEY_TEST_REAL=1")
    return name
