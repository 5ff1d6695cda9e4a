"""A user's edits, as a turn or a scorer holds them."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jitney.model import taps
from jitney.model.errors import JitneyError
from jitney.model.model import Model

GivenEdits = Mapping[str, taps.EditFunction] | None


@dataclass(frozen=True)
class EditSet:
    """Two are equal if they change a forward alike. Only then may their sequences share a prefix or a batch."""

    fingerprint: Hashable = None
    edits: taps.Edits = field(default=(), compare=False)  # in host memory, from which a fallback places them again

    @staticmethod
    def of(model: Model, given: GivenEdits) -> "EditSet":
        edits = parsed(model, given)
        if are_traced(edits):
            raise JitneyError("only session.forward can be differentiated in its edits, or called inside jax.jit")
        return EditSet(taps.fingerprint(edits), on_host(edits)) if edits else NO_EDITS


NO_EDITS = EditSet()


def parsed(model: Model, given: GivenEdits) -> taps.Edits:
    return () if given is None else taps.parse_edits(given, model.tap_shapes)


def are_traced(edits: taps.Edits) -> bool:
    """Whether an edit binds or closes over a value of a transformation such as `jax.grad`."""

    def apply() -> list[Any]:
        return [edit.function(jax.numpy.zeros(min(edit.shapes)), jax.numpy.int32(0)) for edit in edits]

    found = [*jax.tree.leaves(edits), *jax.make_jaxpr(apply)().consts] if edits else []
    return any(isinstance(value, jax.core.Tracer) for value in found)


def on_host(edits: taps.Edits) -> taps.Edits:
    """A copy, so that what the user does to an array afterwards changes nothing."""

    def copied(leaf: Any) -> Any:
        is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return leaf if is_key else np.array(leaf, jax.dtypes.canonicalize_dtype(np.asarray(leaf).dtype))

    return jax.tree.map(copied, edits)
