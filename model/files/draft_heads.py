"""Tells a draft head's files from a model's. Its settings may otherwise look like llama's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jitney.model.errors import JitneyError
from jitney.model.files.gguf_file import open_gguf
from jitney.model.files.hf_folder import CONFIG, read_json


def holds_draft_head(path: Path) -> bool:
    if path.is_file():
        return is_draft_head(open_gguf(path).metadata)
    return (path / CONFIG).exists() and is_draft_head(read_json(path / CONFIG))


def not_a_model(path: Path) -> JitneyError:
    return JitneyError(f"{path} holds a draft head, not a model. Give its target, and this as --draft")


def is_draft_head(settings: Mapping[str, Any]) -> bool:
    """From GGUF metadata or a `config.json`."""
    named = f"{settings.get('general.architecture')} {settings.get('architectures')}".lower()
    return "eagle3" in named or "draft_vocab_size" in settings or "speculators_model_type" in settings
