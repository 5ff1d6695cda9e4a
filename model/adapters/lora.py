"""Makes a new adapter."""

import logging
from collections.abc import Collection
from numbers import Integral, Real

import numpy as np

from jitney.model.adapters.adapter import Adapter, stacked
from jitney.model.adapters.files import Update
from jitney.model.adapters.pieces import Base, matrices, pieces_of
from jitney.model.errors import JitneyError
from jitney.model.model import Model

MOST_RANK = 4096
_ROUTER = "ffn_gate_inp"  # not a linear layer to PEFT


def lora(
    model: Model, rank: int = 8, alpha: float = 16, targets: Collection[str] | None = None, seed: int = 0
) -> Adapter:
    """An adapter that starts as no change: `lora_b` is zero, and `lora_a` is drawn as PEFT draws it.

    Its scale is `alpha / rank`. `targets` name matrices as `model.weights` does, such as "attn_q", and "output" is the
    head. By default they are all those of the layers, apart from experts and their router.
    """
    if not isinstance(model, Model):
        raise JitneyError(f"lora takes a model from jitney.load, not {type(model).__name__}")
    if not isinstance(rank, Integral) or not 1 <= rank <= MOST_RANK:
        raise JitneyError(f"rank is {rank!r}; it must be a whole number from 1 to {MOST_RANK}")
    if not isinstance(alpha, Real) or not 0 < alpha < np.inf:
        raise JitneyError(f"alpha is {alpha!r}; it must be a positive number")
    if not isinstance(seed, Integral) or seed < 0:
        raise JitneyError(f"seed is {seed!r}; it must be a whole number that is not negative")
    entries = {
        name: entry
        for name, entry in matrices(model.config).items()
        if len(entry.shape) == 2 and _ROUTER not in entry.parts
    }
    parts = {name: ["output"] if name == "output" else list(entry.parts) for name, entry in entries.items()}
    known = sorted({part for own in parts.values() for part in own})
    if targets is None:
        targets = {part for name, own in parts.items() if entries[name].layers for part in own}
    targets = [targets] if isinstance(targets, str) else list(targets)
    if not targets or (set(targets) - set(known)):
        raise JitneyError(f"targets is {targets!r}, but must be some of this model's {', '.join(known)}")
    if model.adapter is not None:
        logging.getLogger("jitney").warning(
            "a new adapter takes the place of the one that the model was loaded with, and so starts from the base. "
            "To start from the fine-tune, train model.adapter, or merge it with model.save and load that"
        )

    base, random, changes = Base.of(model.config, model.metadata, model.path), np.random.default_rng(seed), {}
    shapes = {name: entry.shape for name, entry in entries.items() if set(parts[name]) & set(targets)}
    for name, pieces in pieces_of(base, shapes, hf_order=False).items():  # type: ignore[arg-type]
        height, width = shapes[name]
        a = random.uniform(-(width**-0.5), width**-0.5, (rank, width)).astype(np.float32)
        update = Update(a, np.zeros((height, rank), np.float32), float(alpha) / int(rank))
        changes[name] = update, [piece for piece, part in zip(pieces, parts[name], strict=True) if part in targets]
    return stacked(base, changes)
