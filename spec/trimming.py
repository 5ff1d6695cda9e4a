"""Trims a draft model's output matrix to frequent tokens (after FR-Spec, Zhao et al. 2025)."""

from collections.abc import Collection
from dataclasses import replace

import jax
import numpy as np
from jaxtyping import Int

from jitney.model.errors import JitneyError
from jitney.model.model import Model
from jitney.model.weights.layouts import PANEL
from jitney.model.weights.packed import Packed
from jitney.model.weights.unread import Unread


def trimmed(draft: Model, count: int, special: Collection[int]) -> tuple[Model, Int[np.ndarray, "U"] | None]:
    """The draft with logits only for its first `count` ids and the `special` ones, and the ids that it has kept.

    A tokenizer's merges are learned from the commonest down, so low ids are the frequent tokens. Rows are kept by whole
    panels, which needs no unpacking.
    """
    size, matrix = draft.config.vocab_size, draft.weights["output" if "output" in draft.weights else "token_embd"]
    if count >= size:
        return draft, None
    if isinstance(matrix["kernel"], Unread) or set(matrix) != {"kernel"}:
        raise JitneyError(
            "draft_vocab cannot trim a draft that is loaded lazily, or whose head has an adapter or a bias"
        )
    panels = np.unique(np.array([*range(count), *(token for token in special if token < size)]) // PANEL)
    ids = (PANEL * panels[:, None] + np.arange(PANEL, dtype=np.int32)).ravel()
    ids, kernel = ids[ids < size].astype(np.int32), matrix["kernel"]
    if isinstance(kernel, Packed):
        parts = jax.tree.map(lambda array: np.take(array, panels, axis=-2), kernel.parts)
        kernel = replace(kernel, parts=parts, shape=(len(ids), kernel.shape[-1]))
    else:
        kernel = np.asarray(kernel)[ids]
    return replace(draft, weights=draft.weights | {"output": {"kernel": kernel}}), ids
