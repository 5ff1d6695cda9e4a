"""Gives a head's tensors the names of its module's weights."""

from collections.abc import Mapping
from dataclasses import replace

from jitney.model.errors import JitneyError
from jitney.model.files.checkpoint import Tensor


def renamed(tensors: Mapping[str, Tensor], prefixes: Mapping[str, str]) -> dict[str, Tensor]:
    """Replaces the first of `prefixes` that a name starts with."""
    found: dict[str, Tensor] = {}
    for old, tensor in tensors.items():
        name = next((new + old.removeprefix(start) for start, new in prefixes.items() if old.startswith(start)), old)
        if name in found:
            raise JitneyError(f"the draft head has two tensors that are both {name}")
        found[name] = replace(tensor, name=name)
    return found
