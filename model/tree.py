"""The weight tree: where each of a checkpoint's tensors goes in it, and building it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from jitney.model.architectures import ARCHITECTURES
from jitney.model.architectures.common.gguf_config import rope_tensors
from jitney.model.config import Config
from jitney.model.errors import JitneyError
from jitney.model.files.checkpoint import Tensor
from jitney.model.layers.ends import end_slots
from jitney.model.layers.slots import Slot
from jitney.model.network import Weights
from jitney.model.weights.aligned import aligned_empty
from jitney.model.weights.pack import pack
from jitney.model.weights.packed import Packed


@dataclass(frozen=True)
class Entry:
    """One tensor, or the same tensor of several layers, and the path of the group that holds its modules."""

    name: str  # without the layer
    slot: Slot
    group: tuple[str, ...] = ()
    layers: range | None = None

    @property
    def tensor_names(self) -> list[str]:
        return [self.name] if self.layers is None else [f"blk.{layer}.{self.name}" for layer in self.layers]


def entries(config: Config) -> Iterator[Entry]:
    """Every tensor that a model of this configuration can have."""
    for name, slot in end_slots(config).items():
        yield Entry(name, slot)
    for place, kind in enumerate(config.layer_kinds[: config.period]):
        group = ("blocks",) if config.period == 1 else ("blocks", str(place))
        for name, slot in ARCHITECTURES[config.architecture].slots(config, kind).items():
            yield Entry(name, slot, group, range(place, config.layers, config.period))


def match(config: Config, tensors: Mapping[str, Tensor], source: str) -> list[Entry]:
    """The entries that `tensors` fill. Refuses a tensor that is missing, misshapen or left over."""
    found, left = [], dict.fromkeys(name for name in tensors if name not in rope_tensors(config.rope))
    for entry in entries(config):
        if entry.slot.optional and not any(name in tensors for name in entry.tensor_names):
            continue
        for name in entry.tensor_names:
            if name not in tensors:
                raise JitneyError(f"{source} lacks the tensor {name}")
            if tensors[name].shape != entry.slot.shape:
                raise JitneyError(
                    f"{source}: {name} has shape {tensors[name].shape}, but its settings call for {entry.slot.shape}"
                )
            del left[name]
        found.append(entry)
    if left:
        raise JitneyError(
            f"{source} has the tensor {next(iter(left))!r}, which is no part of the {config.architecture} architecture "
            "as Jitney implements it"
        )
    return found


def build(found: Sequence[Entry], tensors: Mapping[str, Tensor], *, dense: bool) -> Weights:
    weights: Weights = {}
    for entry in found:
        group = weights
        for key in entry.group:
            group = group.setdefault(key, {})
        for module in entry.slot.parts:
            stack = [_part(tensors[name], entry.slot, module) for name in entry.tensor_names]
            if entry.slot.leaf == "kernel" and not dense:
                leaf: Packed | np.ndarray = pack(stack)
            else:
                leaf = _dense(stack)[0] if entry.layers is None else _dense(stack)
            group.setdefault(module, {})[entry.slot.leaf] = leaf
    return weights


def _dense(stack: Sequence[Tensor]) -> np.ndarray:
    array = aligned_empty((len(stack), *stack[0].shape), np.float32)
    for layer, tensor in enumerate(stack):
        array[layer] = tensor.dense()
    return array


def _part(tensor: Tensor, slot: Slot, module: str) -> Tensor:
    """The rows of a fused tensor that are `module`'s. A quantized row is whole blocks, so they stay quantized."""
    if len(slot.parts) == 1:
        return tensor
    start = sum(list(slot.parts.values())[: list(slot.parts).index(module)])

    def read() -> np.ndarray:
        rows = tensor.read()
        runs = rows.reshape(slot.groups, -1, *rows.shape[1:])
        return runs[:, start : start + slot.parts[module]].reshape(-1, *rows.shape[1:])

    return replace(tensor, shape=(slot.groups * slot.parts[module], *tensor.shape[1:]), read=read)
