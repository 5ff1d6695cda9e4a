"""An adapter as a pytree, and its way from and to the matrices of a file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict

from jitney.model.adapters.factors import NAMES
from jitney.model.adapters.files import Update, write_lora_gguf, write_peft
from jitney.model.adapters.pieces import Base, Module, Piece, pieces_of
from jitney.model.architectures import ARCHITECTURES
from jitney.model.architectures.common.translation import hf_name
from jitney.model.config import Config
from jitney.model.errors import JitneyError
from jitney.model.outline import weight_shapes
from jitney.model.stacks import Weights
from jitney.model.tree import subtree

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Adapter:
    """Low-rank changes to some of a model's matrices. It is a pytree whose leaves are all trainable.

    `factors` is nested like `model.weights`. For a matrix `[N, K]` it has "lora_a" `[rank, K]` and "lora_b"
    `[N, rank]`, stacked over the layers. The matrix gains `lora_b @ lora_a`, times a fixed scale.
    """

    factors: Weights
    scales: tuple[tuple[Module, tuple[float, ...]], ...] = field(metadata=_STATIC)  # for each layer of a stack
    shapes: tuple[tuple[str, tuple[int, int]], ...] = field(metadata=_STATIC)  # of the file's matrices
    base: Base = field(metadata=_STATIC)

    def save(self, path: str | Path) -> None:
        """Writes a folder that PEFT loads or, for a name that ends in ".gguf", a file that llama.cpp does."""
        path, architecture = Path(path).expanduser(), ARCHITECTURES[self.base.config.architecture]
        if path.suffix == ".gguf":
            write_lora_gguf(path, self._updates(hf_order=False), architecture.name)
            return
        updates = {
            hf_name(f"{name}.weight", architecture.renames, self.base.hf_layers).removesuffix(".weight"): update
            for name, update in self._updates(hf_order=True).items()
        }
        write_peft(path, updates, self.base.folder)

    def _updates(self, *, hf_order: bool) -> dict[str, Update]:
        factors, scales, shapes = jax.device_get(self.factors), dict(self.scales), dict(self.shapes)
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(factors)):
            raise JitneyError("the adapter has values that are not finite: its training has diverged")
        updates = {}
        for name, pieces in pieces_of(self.base, shapes, hf_order=hf_order).items():
            pieces = [piece for piece in pieces if piece.module in scales]
            scale = scales[pieces[0].module][(*pieces[0].place, 0)[0]]
            updates[name] = Update(*_joined(pieces, factors, shapes[name]), scale)
        return updates


def factors_for(config: Config, adapter: Adapter | None) -> Weights:
    """The adapter as it stands in the weights of a model, which it must fit: with the scale inside "lora_b"."""
    if adapter is None:
        return {}
    if not isinstance(adapter, Adapter):
        raise JitneyError(f"an adapter comes from jitney.lora or model.adapter, and is not a {type(adapter).__name__}")
    if (theirs := adapter.base.config.architecture) != config.architecture:
        raise JitneyError(f"the adapter is for a {theirs} model, not a {config.architecture} one")
    leaves = {}
    for module, scales in adapter.scales:
        a, b = (subtree(adapter.factors, (*module, name)) for name in NAMES)
        kernel = subtree(weight_shapes(config), module).get("kernel")
        if kernel is None or kernel.shape != (*b.shape[:-1], a.shape[-1]):
            raise JitneyError(f"the adapter is for another model: its {'/'.join(module)} does not fit this one")
        scale = np.array(scales, np.float32).reshape(-1, *[1] * (b.ndim - 1))
        leaves[*module, "lora_a", "kernel"] = a.astype(jnp.float32)
        leaves[*module, "lora_b", "kernel"] = b.astype(jnp.float32) * scale
    return unflatten_dict(leaves)


def stacked(base: Base, changes: Mapping[str, tuple[Update, list[Piece]]]) -> Adapter:
    """The adapter that makes each update to some pieces of its matrix.

    Layers share a stack, so one with a lower rank or no update is filled up with zeros, which no gradient moves.
    """
    by_module: dict[Module, list[tuple[Update, Piece]]] = {}
    for update, pieces in changes.values():
        for piece in pieces:
            by_module.setdefault(piece.module, []).append((update, piece))
    leaves, scales = {}, {}
    for module, found in sorted(by_module.items()):
        *leading, height, width = subtree(weight_shapes(base.config), module)["kernel"].shape
        rank = max(len(update.a) for update, _ in found)
        a = leaves[*module, "lora_a"] = np.zeros((*leading, rank, width), np.float32)
        b = leaves[*module, "lora_b"] = np.zeros((*leading, height, rank), np.float32)
        own = scales[module] = [0.0] * (leading[0] if found[0][1].place else 1)
        for update, piece in found:
            left, right = (update.a.T, update.b) if piece.transposed else (update.b, update.a.T)
            b[piece.place][..., : len(update.a)] = left[piece.outputs]
            a[piece.place].mT[..., : len(update.a)] = right[piece.inputs]
            own[(*piece.place, 0)[0]] = update.scale
    shapes = tuple(sorted((name, update.shape) for name, (update, pieces) in changes.items() if pieces))
    return Adapter(unflatten_dict(leaves), tuple((module, tuple(own)) for module, own in scales.items()), shapes, base)


def _joined(pieces: list[Piece], factors: Weights, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """The two factors of a file's matrix. Pieces with an `a` of their own, as training gives them, add to its rank."""
    distinct: dict[bytes, tuple[np.ndarray, np.ndarray]] = {}
    for piece in pieces:
        ours = [subtree(factors, (*piece.module, name))[piece.place] for name in NAMES]
        for head in np.ndindex(piece.outputs.shape[:-1]):
            a, b = (np.zeros((size, ours[1].shape[-1]), np.float32) for size in shape[::-1])
            left, right = (a, b) if piece.transposed else (b, a)
            left[piece.outputs[head]], right[piece.inputs[head]] = ours[1][head], ours[0][head].T
            distinct.setdefault(a.tobytes(), (a, np.zeros_like(b)))[1][...] += b
    a, b = (np.concatenate(side, axis=1) for side in zip(*distinct.values(), strict=True))
    used = np.flatnonzero(a.any(0) | b.any(0)).tolist() or [0]
    return a[:, used].T, b[:, used]
