"""Checks the weights that a user puts in place of a model's own."""

from typing import Any

import jax
import numpy as np

from jitney.model.adapters.factors import factors_in, with_factors
from jitney.model.errors import JitneyError
from jitney.model.model import Model
from jitney.model.network import Weights
from jitney.model.outline import weight_shapes
from jitney.model.weights.packed import is_packed


def replacement(weights: Weights, model: Model, factors: Weights) -> Weights:
    """Each weight must be like the model's own, or like that of the model loaded as float32.

    `factors` are those of the adapter in use, which stay unless `weights` has others like them.
    """
    if factors and isinstance(weights, dict) and not factors_in(weights):
        weights = with_factors(weights, factors)
    given, own, dense = map(_by_path, (weights, with_factors(model.weights, factors), weight_shapes(model.config)))
    for path in sorted(given.keys() | own.keys()):
        new, old = given.get(path), own.get(path)
        if _form(new) not in (_form(old), _form(dense.get(path, old))):
            wanted = _describe(old) + (f", for which {_describe(dense[path])} may stand" if is_packed(old) else "")
            other = "packed in another way" if is_packed(new) else _describe(new)
            raise JitneyError(f"weights{path} is {other}, but in the model it is {wanted}")
    return weights


def _by_path(weights: Weights) -> dict[str, Any]:
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(weights, is_leaf=is_packed)}


def _form(weight: Any) -> tuple[Any, list[str]]:
    leaves, structure = jax.tree.flatten(weight)
    return structure, list(map(_describe, leaves))


def _describe(leaf: Any) -> str:
    if leaf is None or is_packed(leaf):
        return "absent" if leaf is None else "packed"
    return f"{getattr(leaf, 'dtype', type(leaf).__name__)}{list(np.shape(leaf))}"
