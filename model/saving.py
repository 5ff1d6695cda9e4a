"""Turns a weight tree back into a checkpoint, and writes that as a GGUF file or a Hugging Face folder."""

import logging
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from gguf import GGMLQuantizationType

from jitney.model import tree
from jitney.model.adapters.factors import NAMES
from jitney.model.architectures.common.gguf_rope import rope_tensors
from jitney.model.architectures.common.translation import constant
from jitney.model.convertible import convertible
from jitney.model.errors import JitneyError
from jitney.model.files.checkpoint import Checkpoint, Tensor
from jitney.model.files.gguf_writer import write_gguf
from jitney.model.folder_saving import save_folder
from jitney.model.heads.mtp import with_mtp
from jitney.model.network import Weights
from jitney.model.text.export import gguf_vocabulary
from jitney.model.text.loading import tokenizer_for
from jitney.model.weights.packed import Packed
from jitney.model.weights.unpack import unpack

if TYPE_CHECKING:
    from jitney.model.model import Model

_notice = partial(logging.getLogger("jitney").warning, "%s")
_unpack = jax.jit(unpack)


def save(model: "Model", path: Path, weights: Weights) -> None:
    if path.exists() and any(own.exists() and path.samefile(own) for own in (model.path, *model.files_with_adapter)):
        raise JitneyError(f"{path} is where the model was loaded from: choose another name")
    if model.config.tied and NAMES[0] in tree.subtree(weights, ["token_embd"]):
        raise JitneyError("the adapter changes the head, which is tied to the embedding: save the adapter by itself")
    checkpoint = checkpoint_of(model, weights)
    _check_tokenizer(model, path)
    if path.suffix == ".gguf":
        checkpoint = with_mtp(checkpoint, model.path, model.config, _notice)
        _save_gguf(model, path, checkpoint)
    else:
        save_folder(model, path, checkpoint.tensors)
    further = f"{model.config.architecture}.nextn_predict_layers"
    if model.metadata.get(further) and further not in checkpoint.metadata:
        _notice(f"{path} does not get the next-token head that {model.path} has")


def checkpoint_of(model: "Model", weights: Weights) -> Checkpoint:
    """`model` with other weights, into which any adapter's factors are merged. Every tensor is F32."""
    config = model.config
    tensors = {name: constant(name, values) for name, values in rope_tensors(config).items()}
    for entry in tree.entries(config):
        modules = [tree.subtree(weights, (*entry.path, module)) for module in entry.parts]
        for layer, name in enumerate(entry.tensor_names):
            read = partial(_fused, modules, entry, layer)
            tensors[name] = Tensor(name, entry.shape, GGMLQuantizationType.F32, read)

    prefix = f"{config.architecture}."
    stale = ("general.file_type", "split.", "quantize.", prefix + "nextn_predict_layers")
    metadata = {key: value for key, value in model.metadata.items() if not key.startswith(stale)}
    return Checkpoint({**metadata, prefix + "block_count": config.layers}, tensors, ())


def _check_tokenizer(model: "Model", path: Path) -> None:
    try:
        own = tokenizer_for(model.path, None if model.path.is_dir() else model.metadata).digest
    except JitneyError:
        own = None
    if own != model.tokenizer.digest:
        _notice(f"{path} does not get the tokenizer that was given to load: give it again when you load {path.name}")


def _fused(modules: list[Weights], entry: tree.TreeEntry, layer: int) -> np.ndarray:
    def values(leaf: Any) -> np.ndarray:
        if isinstance(leaf, Packed):
            return np.asarray(_unpack(leaf.at(np.int32(layer))))  # type: ignore[arg-type]
        return np.asarray(leaf[layer] if entry.layers else leaf, np.float32)

    def merged(leaves: Weights) -> np.ndarray:
        if entry.leaf != "kernel" or NAMES[0] not in leaves:
            return values(leaves[entry.leaf])
        a, b = (values(leaves[name]["kernel"]) for name in NAMES)
        return values(leaves["kernel"]) + b @ a

    runs = [merged(leaves).reshape(entry.groups, -1, *entry.shape[1:]) for leaves in modules]
    return np.concatenate(runs, axis=1).reshape(entry.shape)


def _save_gguf(model: "Model", path: Path, checkpoint: Checkpoint) -> None:
    vocabulary = gguf_vocabulary(model.path, model.config.vocab_size, _notice) if model.path.is_dir() else {}
    try:
        convertible(checkpoint)
    except JitneyError as error:  # Jitney itself reads the file as it was meant.
        _notice(f"{path} is for Jitney alone: {error}")
    tensors = [Tensor(name, own.shape, GGMLQuantizationType.F32, own.dense) for name, own in checkpoint.tensors.items()]
    write_gguf(path, checkpoint.metadata | vocabulary, tensors)
