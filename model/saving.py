"""Turns a weight tree back into a checkpoint."""

from functools import partial

import numpy as np
from gguf import GGMLQuantizationType

from jitney.model import tree
from jitney.model.architectures.common.gguf_rope import rope_tensors
from jitney.model.architectures.common.translation import constant
from jitney.model.errors import JitneyError
from jitney.model.files.checkpoint import Checkpoint, Tensor
from jitney.model.model import Model
from jitney.model.network import Weights
from jitney.model.weights.packed import Packed


def checkpoint_of(model: Model, weights: Weights) -> Checkpoint:
    """`model` with other weights: a tree like the one that `load(dtype="float32")` gives. Every tensor is F32."""
    config = model.config
    tensors = {name: constant(name, values) for name, values in rope_tensors(config).items()}
    for entry in tree.entries(config):
        leaves = [_leaf(weights, entry, module) for module in entry.parts]
        for layer, name in enumerate(entry.tensor_names):
            read = partial(_fused, leaves, entry, () if entry.layers is None else layer)
            tensors[name] = Tensor(name, entry.shape, GGMLQuantizationType.F32, read)

    prefix = f"{config.architecture}."
    stale = ("general.file_type", "split.", "quantize.", prefix + "nextn_predict_layers")
    metadata = {key: value for key, value in model.metadata.items() if not key.startswith(stale)}
    return Checkpoint({**metadata, prefix + "block_count": config.layers}, tensors, ())


def _leaf(weights: Weights, entry: tree.Entry, module: str) -> np.ndarray:
    path = (*entry.path, module, entry.leaf)
    leaf, shape = (
        tree.subtree(weights, path),
        (*([] if entry.layers is None else [len(entry.layers)]), *entry.parts[module]),
    )
    if isinstance(leaf, dict | Packed) or leaf.shape != shape:
        raise JitneyError(f'{"/".join(path)} must be an array of shape {shape}, as load(dtype="float32") gives')
    return np.asarray(leaf, np.float32)


def _fused(leaves: list[np.ndarray], entry: tree.Entry, layer: int | tuple[()]) -> np.ndarray:
    runs = [leaf[layer].reshape(entry.groups, -1, *entry.shape[1:]) for leaf in leaves]
    return np.concatenate(runs, axis=1).reshape(entry.shape)
