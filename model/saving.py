"""Writes a weight tree as a GGUF file or a Hugging Face folder.

No architecture says how to undo its translation. The folder's tensors are sent through it holding their elements'
numbers, and each weight is then written where the number in its place points.
"""

import json
import logging
import math
import shutil
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from gguf import GGMLQuantizationType

from jitney.model import tree
from jitney.model.adapters.factors import NAMES
from jitney.model.architectures.common.gguf_rope import rope_tensors
from jitney.model.architectures.common.translation import constant
from jitney.model.conventions import translated, updated
from jitney.model.convertible import convertible
from jitney.model.errors import JitneyError
from jitney.model.files.checkpoint import Checkpoint, Tensor
from jitney.model.files.folder_writer import write_safetensors, writing_folder
from jitney.model.files.gguf_writer import write_gguf
from jitney.model.files.hf_folder import ADAPTER, CONFIG, WEIGHTS, open_folder
from jitney.model.files.locate import MORE_TEMPLATES, beside_the_weights
from jitney.model.files.numbered import numbered
from jitney.model.network import Weights
from jitney.model.text.export import gguf_vocabulary
from jitney.model.text.loading import tokenizer_for
from jitney.model.weights.packed import Packed
from jitney.model.weights.unpack import unpack

if TYPE_CHECKING:
    from jitney.model.model import Model

_PIECE_VALUES = 1 << 22
_notice = partial(logging.getLogger("jitney").warning, "%s")
_unpack = jax.jit(unpack)


def save(model: "Model", path: Path, weights: Weights) -> None:
    if path.exists() and any(own.exists() and path.samefile(own) for own in (model.path, *model.files)):
        raise JitneyError(f"{path} is where the model was loaded from: choose another name")
    if model.config.tied and NAMES[0] in tree.subtree(weights, ["token_embd"]):
        raise JitneyError("the adapter changes the head, which is tied to the embedding: save the adapter by itself")
    checkpoint = checkpoint_of(model, weights)
    if tokenizer_for(model.path, None if model.path.is_dir() else model.metadata).digest != model.tokenizer.digest:
        _notice(f"{path} gets the tokenizer of {model.path}, not the one that the model was loaded with")
    if path.suffix == ".gguf":
        _save_gguf(model, path, checkpoint)
    else:
        _save_folder(model, path, checkpoint.tensors)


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


def _fused(modules: list[Weights], entry: tree.TreeEntry, layer: int) -> np.ndarray:
    def values(leaf: Any) -> np.ndarray:
        if isinstance(leaf, Packed):
            return np.asarray(_unpack(leaf.at(np.int32(layer))))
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
    write_gguf(path, checkpoint.metadata | vocabulary, list(checkpoint.tensors.values()))


def _save_folder(model: "Model", path: Path, ours: Mapping[str, Tensor]) -> None:
    """The folder has the names of the one that the model came from, and its tensors where Jitney runs none of them."""
    if not model.path.is_dir():
        raise JitneyError("only a model that was loaded from a folder can be saved as one")
    source = open_folder(model.path, own_adapter=True)
    ours = {name: tensor for name, tensor in ours.items() if name not in rope_tensors(model.config)}
    config = _for_float32(source.metadata, model.config.tied)
    theirs, numbers = _traced(config, source.tensors, ours)
    with writing_folder(path, clashing=[*beside_the_weights([file.name for file in path.glob("*")]), *ADAPTER]) as new:
        for name in beside_the_weights([file.name for file in model.path.iterdir()]):
            shutil.copyfile(model.path / name, new / name)
        if (model.path / MORE_TEMPLATES).is_dir():
            shutil.copytree(model.path / MORE_TEMPLATES, new / MORE_TEMPLATES, copy_function=shutil.copyfile)
        (new / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        start = write_safetensors(new / WEIGHTS, theirs)
        values = np.memmap(new / WEIGHTS, np.float32, "r+", start)
        for name, tensor in ours.items():
            _scatter(tensor, numbers[name], values)
        values.flush()


def _for_float32(config: Mapping[str, Any], tied: bool) -> dict[str, Any]:
    """A folder can hold a head although it calls it tied. Training parts the two, and transformers would drop one."""
    kept = {key: value for key, value in config.items() if key != "quantization_config"}
    inner = {"text_config": _for_float32(config["text_config"], tied)} if config.get("text_config") else {}
    return kept | inner | {"dtype": "float32", "torch_dtype": "float32", "tie_word_embeddings": tied}


def _traced(
    config: dict[str, Any], tensors: Mapping[str, Tensor], ours: Mapping[str, Tensor]
) -> tuple[list[Tensor], dict[str, Tensor]]:
    """The folder's tensors, and for each of ours the numbers of its elements among theirs."""
    # Where float matrices are stored as [in, out], quantized ones are not.
    turned = [replace(t, shape=(*t.shape[:-2], *t.shape[:-3:-1])) if t.quantized else t for t in tensors.values()]
    for theirs in (list(tensors.values()), turned):
        firsts = accumulate((math.prod(tensor.shape) for tensor in theirs), initial=0)
        counted = {
            name: numbered(name, t.shape, first) for name, t, first in zip(tensors, theirs, firsts, strict=False)
        }
        numbers = updated(translated(Checkpoint(config, counted, ()), "the model")).tensors  # type: ignore[arg-type]
        if all(name in numbers and numbers[name].shape == tensor.shape for name, tensor in ours.items()):
            originals = zip(tensors.items(), theirs, strict=True)
            return [Tensor(name, t.shape, GGMLQuantizationType.F32, old.dense) for (name, old), t in originals], numbers
    raise JitneyError("the model's folder no longer has the tensors that it was loaded from")


def _scatter(tensor: Tensor, numbers: Tensor, into: np.ndarray) -> None:
    rows, read = tensor.dense().reshape(-1, tensor.shape[-1]), numbers.row_reader()
    for inverse in getattr(numbers, "inverses", ()):
        with np.errstate(all="ignore"):
            rows, given = inverse(rows), rows
        if (np.isnan(rows) != np.isnan(given)).any():
            raise JitneyError(f"{tensor.name} has values that transformers' form of it cannot express")
    step = max(1, _PIECE_VALUES // rows.shape[1])
    for start in range(0, len(rows), step):
        piece = rows[start : start + step]
        into[read(start, start + len(piece))] = piece
