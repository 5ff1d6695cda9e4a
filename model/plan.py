"""Checks a checkpoint's settings, names and shapes, before any weight is read."""

from dataclasses import dataclass

from jitney.model import tree
from jitney.model.architectures.common.hyperparameters import Hyperparameters
from jitney.model.config import Config
from jitney.model.conventions import architecture_of, source_of
from jitney.model.files.checkpoint import Checkpoint, Tensor


@dataclass(frozen=True)
class LoadPlan:
    """A checkpoint whose settings, names and shapes have been checked."""

    config: Config
    entries: list[tree.TreeEntry]
    tensors: dict[str, Tensor]
    notices: tuple[str, ...]


def plan_of(checkpoint: Checkpoint) -> LoadPlan:
    config, tensors, notices = configured(checkpoint)
    return LoadPlan(config, tree.match(config, tensors, source_of(checkpoint)), tensors, notices)


def configured(checkpoint: Checkpoint) -> tuple[Config, dict[str, Tensor], tuple[str, ...]]:
    """The configuration, the tensors of its layers and ends, and the notices."""
    architecture = architecture_of(checkpoint)
    file = Hyperparameters(checkpoint.metadata, source_of(checkpoint), architecture.name, checkpoint.tensors)
    config, notices = architecture.configure(file), checkpoint.notices
    if unknown := file.unknown():
        keys = ", ".join(repr(file.prefix + key) for key in unknown[:8])
        notices += (f"the file has settings that Jitney does not know and does not apply: {keys}",)
    extra = tuple(f"blk.{block}." for block in range(config.layers, file.integer("block_count")))
    tensors = {key: tensor for key, tensor in checkpoint.tensors.items() if not key.startswith(extra)}
    return tree.with_biases(config, tensors), tensors, notices
