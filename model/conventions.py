"""Brings any checkpoint to one form, that of llama.cpp's converter, so that the rest of loading is one path."""

from functools import partial
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType

from jitney.model.architectures import ARCHITECTURES
from jitney.model.architectures.common import translation
from jitney.model.architectures.common.architecture import Architecture
from jitney.model.architectures.common.hf_config import check_biases
from jitney.model.architectures.common.hf_experts import split_fused_experts
from jitney.model.architectures.common.translation import Translation
from jitney.model.files.checkpoint import Checkpoint, Tensor
from jitney.model.files.draft_heads import holds_draft_head, is_draft_head, not_a_model
from jitney.model.files.gguf_file import open_gguf
from jitney.model.files.hf_folder import open_folder
from jitney.model.metadata import Metadata

# What Ollama's files hold beside the text model: encoders of images and sound, and a next-token head.
_BESIDE_THE_MODEL = r"(v|a|mm|mtp)\."


def open_model(path: Path, *, own_adapter: bool = False) -> Checkpoint:
    """A GGUF file or a Hugging Face folder. Nothing has yet checked its tensors against its settings."""
    file = None if path.is_dir() else open_gguf(path)
    if is_draft_head(file.metadata) if file else holds_draft_head(path):
        raise not_a_model(path)
    if file:
        return updated(file)
    return updated(translated(open_folder(path, own_adapter=own_adapter), str(path)))


def translated(folder: Checkpoint, source: str) -> Checkpoint:
    """A Hugging Face folder in GGUF's conventions. Without tensors, its settings are enough for a `Config`."""
    by_type = {name: architecture for architecture in ARCHITECTURES.values() for name in architecture.model_types}
    # A checkpoint that also takes images keeps its text model's settings apart, but the head is the wrapper's.
    outer = Metadata(folder.metadata, source)
    inner, outer_type = outer.section("text_config"), outer.choice("model_type", by_type)
    model_type = Metadata(inner, source).choice("model_type", by_type, outer_type)
    architecture = by_type[model_type]
    defaults = {**by_type[outer_type].model_types[outer_type], **architecture.model_types[model_type]}
    tied = {key: outer.raw(key) for key in ("tie_word_embeddings",) if key in outer}
    hf = Metadata({**defaults, **outer.values, **inner, **tied, "model_type": model_type}, source)
    hf.only("is_causal", True)
    model = translation.start(hf, folder.tensors, architecture.renames)
    architecture.translate(model)
    architecture.permute(model)
    check_biases(model)
    if not folder.tensors:
        _outline_ends(model)
    if "per_layer_config" in hf.unread():
        hf.only("per_layer_config", {})
    metadata = {f"{architecture.name}.{key}": value for key, value in model.metadata.items()}
    metadata = {"general.architecture": architecture.name, **metadata}
    return Checkpoint(metadata, model.tensors, folder.files, (*folder.notices, *model.notices))


def _outline_ends(model: Translation) -> None:
    """GGUF tells the vocabulary's size, and whether the head is tied, by these tensors."""
    shape = model.settings.integer("vocab_size"), model.metadata["embedding_length"]
    for name in ("token_embd", "output")[: 2 - model.settings.flag("tie_word_embeddings", False)]:
        model.add(Tensor(f"{name}.weight", shape, GGMLQuantizationType.F32, partial(np.zeros, shape, np.float32)))


def updated(checkpoint: Checkpoint) -> Checkpoint:
    """The text model alone, in the one form that its architecture reads, whichever converter wrote it."""
    architecture = architecture_of(checkpoint)
    prefix = f"{architecture.name}."
    own = {key.removeprefix(prefix): value for key, value in checkpoint.metadata.items() if key.startswith(prefix)}
    model = Translation(Metadata(checkpoint.metadata, source_of(checkpoint), prefix), dict(checkpoint.tensors), own)
    model.drop(_BESIDE_THE_MODEL)
    split_fused_experts(model)
    architecture.update(model)
    metadata = {key: value for key, value in checkpoint.metadata.items() if not key.startswith(prefix)}
    metadata |= {prefix + key: value for key, value in model.metadata.items()}
    return Checkpoint(metadata, model.tensors, checkpoint.files, (*checkpoint.notices, *model.notices))


def architecture_of(checkpoint: Checkpoint) -> Architecture:
    general = Metadata(checkpoint.metadata, source_of(checkpoint), "general.")
    if general.raw("type") == "adapter":
        raise general.refusal("type", "so it is no model. Give its base model, and this file as --adapter")
    general.only("type", "model")
    return ARCHITECTURES[general.choice("architecture", ARCHITECTURES)]


def source_of(checkpoint: Checkpoint) -> str:
    if not checkpoint.files:
        return "the model"
    first = checkpoint.files[0]
    return str(first.parent if first.name == "config.json" else first)
