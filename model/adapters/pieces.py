"""Where the rows and columns of a file's matrices are in the weight tree.

Loading permutes, splits and transposes matrices, and an adapter's factors must follow. No table repeats those moves:
a matrix of its elements' numbers is sent through the loader's own steps, and what comes out says where each went.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jitney.model import tree
from jitney.model.architectures import ARCHITECTURES
from jitney.model.architectures.common.translation import Translation
from jitney.model.config import Config
from jitney.model.conventions import updated
from jitney.model.errors import JitneyError
from jitney.model.files.checkpoint import Checkpoint, Tensor
from jitney.model.files.hf_folder import CONFIG, read_json
from jitney.model.files.numbered import numbered
from jitney.model.metadata import Metadata

Module = tuple[str, ...]  # its path in the weight tree
Shapes = Mapping[str, tuple[int, int]]  # of matrices, by GGUF's names without ".weight"
_IN_LAYER = re.compile(r"blk\.(\d+)\.(.+)")


@dataclass(frozen=True)
class Base:
    """What an adapter knows of the model that it is for."""

    config: Config
    settings: tuple[tuple[str, Any], ...]  # the architecture's metadata, but for its lists
    folder: str | None  # the model's, if it has one
    hf_layers: str  # where transformers' module has its layers

    @staticmethod
    def of(config: Config, metadata: Mapping[str, Any], path: Path) -> "Base":
        own = Metadata(metadata, str(path), f"{config.architecture}.")
        settings = tuple((key, own.raw(key)) for key in own.unread() if not isinstance(own.raw(key), list))
        wrapped = path.is_dir() and "text_config" in read_json(path / CONFIG)
        layers = "model.language_model.layers" if wrapped else ARCHITECTURES[config.architecture].hf_layers
        return Base(config, settings, str(path.absolute()) if path.is_dir() else None, layers)


class Piece(NamedTuple):
    """The matrix of `module` at `place` in its stack is the file's `[outputs][:, inputs]`.

    If `transposed`, it is that of the file's transpose. A module with a matrix for each head has an axis of heads.
    """

    module: Module
    place: tuple[int, ...]  # empty outside the layers
    outputs: Int[np.ndarray, "*heads N"]
    inputs: Int[np.ndarray, "*heads K"]
    transposed: bool


def matrices(config: Config) -> dict[str, tree.TreeEntry]:
    """The tensors that are multiplied by, by GGUF's names without ".weight". A tied head is "output" too."""
    entries = [entry for entry in tree.entries(config) if entry.leaf == "kernel"]
    found = {name.removesuffix(".weight"): entry for entry in entries for name in entry.tensor_names}
    return {"output": found["token_embd"]} | {name: each for name, each in found.items() if not name.endswith("embd")}


def pieces_of(base: Base, shapes: Shapes, *, hf_order: bool) -> dict[str, list[Piece]]:
    """The pieces of each matrix. With `hf_order` its rows and columns are in transformers' order, not GGUF's."""
    config, entries = base.config, matrices(base.config)

    @cache
    def trace(name: str, shape: tuple[int, int]) -> list[Piece]:
        source, pieces = numbered(f"{name}.weight", shape), []
        for ours, tensor in _loaded(base, source, hf_order).items():
            if (entry := entries.get(ours.removesuffix(".weight"))) is None:
                raise JitneyError(f"the adapter changes {name}, which is not a linear layer of this model")
            if tensor.shape != entry.shape:
                raise JitneyError(
                    f"the adapter is for another model: it changes {name} as a matrix of shape {tensor.shape}, "
                    f"but here that has the shape {entry.shape}"
                )
            for module in entry.parts:
                pieces.append(_piece((*entry.path, module), tree.part_of(tensor, entry, module), source))
        return pieces

    found = {}
    for name, shape in shapes.items():
        inside = _IN_LAYER.fullmatch(name)
        if not inside:
            found[name] = trace(name, shape)
            continue
        if (layer := int(inside[1])) >= config.layers:
            raise JitneyError(f"the adapter is for another model: it changes {name}, of {config.layers} layers here")
        stack = config.stacks[config.layer_specs[layer].stack]  # whose layers are all loaded alike
        alike = trace(f"blk.{stack[0]}.{inside[2]}", shape)
        found[name] = [piece._replace(place=(stack.index(layer),)) for piece in alike]
    return found


def _loaded(base: Base, tensor: Tensor, hf_order: bool) -> dict[str, Tensor]:
    """What loading makes of one tensor."""
    name = base.config.architecture
    metadata = {"general.architecture": name} | {f"{name}.{key}": value for key, value in base.settings}
    model = Translation(Metadata(metadata, "the model", f"{name}."), {tensor.name: tensor}, dict(base.settings))
    if hf_order:
        ARCHITECTURES[name].permute(model)
    return updated(Checkpoint(metadata, model.tensors, ())).tensors


def _piece(module: Module, tensor: Tensor, source: Tensor) -> Piece:
    height, width = source.shape
    if tensor.read is source.read:  # most are not moved, and a head's numbers would take gigabytes
        return Piece(module, (), np.arange(height), np.arange(width), False)
    numbers = tensor.read()
    down, across = numbers[..., :, 0], numbers[..., 0, :]
    if np.ptp(across // width, axis=-1).any():
        return Piece(module, (), down % width, across // width, True)
    return Piece(module, (), down // width, across % width, False)
