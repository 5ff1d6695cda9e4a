"""The weight tree: which of a checkpoint's tensors fills each weight that the module declares, and building it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jitney.model.architectures import ARCHITECTURES
from jitney.model.architectures.common.architecture import Fused
from jitney.model.architectures.common.gguf_rope import rope_tensors
from jitney.model.config import Config
from jitney.model.errors import JitneyError
from jitney.model.files.checkpoint import Tensor
from jitney.model.files.views import rearranged
from jitney.model.kept.store import remembered
from jitney.model.outline import weight_shapes
from jitney.model.stacks import Weights, stack_path
from jitney.model.weights.aligned import aligned_empty
from jitney.model.weights.pack import pack
from jitney.model.weights.packed import Packed
from jitney.model.weights.unread import Unread


@dataclass(frozen=True)
class TreeEntry:
    """One tensor, or the same tensor of several layers. It fills `leaf` of each module in `parts`.

    With several parts it is fused: its rows are `groups` runs, each holding a share of every part's rows in turn.
    """

    name: str  # without the layer
    leaf: str
    parts: dict[str, tuple[int, ...]]  # the shape of each
    groups: int = 1
    path: tuple[str, ...] = ()  # of the modules, in the tree
    layers: tuple[int, ...] | None = None
    optional: bool = False  # a matrix's bias

    @property
    def tensor_names(self) -> list[str]:
        return [self.name] if self.layers is None else [f"blk.{layer}.{self.name}" for layer in self.layers]

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = list(self.parts.values())
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])


def with_biases(config: Config, names: Collection[str]) -> Config:
    """A matrix has a bias if the checkpoint has one for it, in any layer of its stack."""
    biased: dict[int, frozenset[str]] = {}
    for stack, layers in config.stacks.items():
        prefixes = tuple(f"blk.{layer}." for layer in layers)
        stems = {
            name[:-5].split(".", 2)[2] for name in names if name.endswith(".bias") and name[:-5].startswith(prefixes)
        }
        parts = {fused.name: fused.parts for fused in _fused(config, layers)}
        biased[stack] = frozenset(module for stem in stems for module in parts.get(stem, (stem,)))
    return replace(config, layer_specs=tuple(replace(spec, biases=biased[spec.stack]) for spec in config.layer_specs))


def entries(config: Config, shapes: Weights | None = None) -> Iterator[TreeEntry]:
    """Every tensor that a model of this configuration has. `shapes` are those of another module than `Transformer`."""
    shapes = shapes or weight_shapes(config)
    yield from _entries(config, {name: leaves for name, leaves in shapes.items() if name != "blocks"})
    for stack, layers in config.stacks.items():
        path = stack_path(config, stack)
        yield from _entries(config, subtree(shapes, path), path, layers)


def subtree(weights: Weights, path: Sequence[str]) -> Any:
    """What is at `path`, or an empty dict."""
    for key in path:
        weights = weights.get(key, {})
    return weights


def _fused(config: Config, layers: tuple[int, ...] | None) -> Sequence[Fused]:
    return ARCHITECTURES[config.architecture].fused(config.layer_specs[layers[0]]) if layers else ()


def _entries(
    config: Config, modules: Weights, path: tuple[str, ...] = (), layers: tuple[int, ...] | None = None
) -> Iterator[TreeEntry]:
    fusions, aliases = _fused(config, layers), ARCHITECTURES[config.architecture].aliases
    alone = [Fused(name, (name,)) for name in modules if not any(name in fused.parts for fused in fusions)]
    for fused in (*fusions, *alone):
        leaves = modules[fused.parts[0]]
        for leaf in sorted(leaves, key="bias".__eq__):
            name = f"{fused.name}.{'bias' if leaf == 'bias' else 'weight'}"
            parts = {module: modules[module][leaf].shape[layers is not None :] for module in fused.parts}
            optional = leaf == "bias" and "kernel" in leaves
            yield TreeEntry(aliases.get(name, name), leaf, parts, fused.groups, path, layers, optional)


def match(config: Config, tensors: Mapping[str, Tensor], source: str, shapes: Weights | None = None) -> list[TreeEntry]:
    """The entries, which `tensors` fill. Refuses a tensor that is missing, misshapen or left over."""
    found = list(entries(config, shapes)) if shapes else remembered(("entries", config), lambda: list(entries(config)))
    constants = rope_tensors(config)
    left = dict.fromkeys(name for name in tensors if name not in constants)
    for entry in found:
        for name in entry.tensor_names:
            if name not in tensors:
                raise JitneyError(f"{source} lacks the tensor {name}")
            if tensors[name].shape != entry.shape:
                raise JitneyError(
                    f"{source}: {name} has shape {tensors[name].shape}, but its settings call for {entry.shape}"
                )
            del left[name]
    if left:
        raise JitneyError(
            f"{source} has the tensor {next(iter(left))!r}, which is no part of the {config.architecture} architecture "
            "as Jitney implements it"
        )
    return found


def build(found: Sequence[TreeEntry], tensors: Mapping[str, Tensor], *, dense: bool, lazy: bool = False) -> Weights:
    weights: Weights = {}
    for entry in found:
        group = weights
        for key in entry.path:
            group = group.setdefault(key, {})
        for module in entry.parts:
            stack = [part_of(tensors[name], entry, module) for name in entry.tensor_names]
            if entry.leaf == "kernel" and not dense:
                leaf: Packed | np.ndarray = Unread.of(stack) if lazy else pack(stack)
            else:
                leaf = _dense(stack)[0] if entry.layers is None else _dense(stack)
            group.setdefault(module, {})[entry.leaf] = leaf
    return weights


def _dense(stack: Sequence[Tensor]) -> np.ndarray:
    array = aligned_empty((len(stack), *stack[0].shape), np.float32)
    for layer, tensor in enumerate(stack):
        array[layer] = tensor.dense()
    return array


def part_of(tensor: Tensor, entry: TreeEntry, module: str) -> Tensor:
    """The rows of a fused tensor that are `module`'s. A quantized row is whole blocks, so they stay quantized."""
    if len(entry.parts) == 1:
        return tensor
    shares, own = [shape[0] // entry.groups for shape in entry.parts.values()], list(entry.parts).index(module)

    def own_rows(rows: np.ndarray) -> np.ndarray:
        return rows.reshape(entry.groups, -1, *rows.shape[1:])[:, sum(shares[:own]) : sum(shares[: own + 1])]

    return rearranged(tensor, own_rows, entry.parts[module])
