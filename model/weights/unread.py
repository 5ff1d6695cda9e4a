"""A weight that is still in its file."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from jitney.model.files.checkpoint import Tensor
from jitney.model.weights.packed import Packed


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Unread(Packed):
    """Has a tensor for each layer, and no parts. A placement reads it."""

    tensors: tuple[Tensor, ...] = field(default=(), metadata={"static": True})

    @staticmethod
    def of(tensors: Sequence[Tensor]) -> "Unread":
        return Unread((), tensors[0].shape, tuple((0, layer) for layer in range(len(tensors))), tensors=tuple(tensors))


def is_unread(weights: Any) -> bool:
    return any(isinstance(leaf, Unread) for leaf in _leaves(weights))


def stored_bytes(weights: Any) -> int:
    """The size of a weight tree, read or not."""
    parts = (leaf.tensors if isinstance(leaf, Unread) else [leaf] for leaf in _leaves(weights))
    return sum(each.nbytes for part in parts for each in part)


def _leaves(weights: Any) -> list[Any]:
    return jax.tree.leaves(weights, is_leaf=lambda node: isinstance(node, Unread))
