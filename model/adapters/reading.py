"""Reads an adapter for a model."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jitney.model.adapters.adapter import Adapter, stacked
from jitney.model.adapters.files import read_gguf, read_peft
from jitney.model.adapters.pieces import Base, pieces_of
from jitney.model.architectures import ARCHITECTURES
from jitney.model.architectures.common.translation import gguf_name
from jitney.model.errors import JitneyError
from jitney.model.files.checkpoint import Tensor

_HF_LAYERS = re.compile(r"(.*\b(?:layers|h))\.\d+\..+")
_ROUNDING = 0.15  # the most by which quantizing to 4 bits moves a matrix, relative to its norm


def read_adapter(path: Path, base: Base, tensors: Mapping[str, Tensor]) -> tuple[Adapter, tuple[str, ...]]:
    """A PEFT folder or a LoRA GGUF file, and the notices. `tensors` are the model's."""
    architecture, unused, notices = ARCHITECTURES[base.config.architecture], [], []
    if path.is_dir():
        (theirs, copies), updates = read_peft(path), dict[str, Any]()
        for module, update in theirs.items():
            if not (name := gguf_name(f"{module}.weight", architecture.renames)):
                unused.append(module)
            elif updates.setdefault(name.removesuffix(".weight"), update) is not update:
                raise JitneyError(f"{path} changes {name} twice")
            elif inside := _HF_LAYERS.fullmatch(module):
                base = replace(base, hf_layers=inside[1])
        for name, copy in copies.items():
            ours = gguf_name(name, architecture.renames) or name
            original = tensors.get("token_embd.weight" if ours == "output.weight" and base.config.tied else ours)
            if original is None or (gap := _gap(copy, original)) > _ROUNDING * original.quantized:
                raise JitneyError(f"{path} replaces {name} with other values than the model's, which is not supported")
            if gap:
                notices.append(
                    f"the adapter's {name} is not used: it is within {gap:.1%} of the model's quantized one, "
                    "and is taken for a copy"
                )
    else:
        updates = read_gguf(path, architecture.name)
    try:
        pieces = pieces_of(base, {name: update.shape for name, update in updates.items()}, hf_order=path.is_dir())
    except JitneyError as error:
        raise JitneyError(f"{path}: {error}") from error
    if not any(pieces.values()):
        raise JitneyError(f"{path} changes nothing in the text model")
    unused += [name for name in updates if not pieces[name]]
    if unused:
        notices.append(
            f"the adapter also changes {len(unused)} modules that text does not pass through, such as {unused[0]}"
        )
    return stacked(base, {name: (updates[name], pieces[name]) for name in updates}), tuple(notices)


def _gap(copy: Tensor, original: Tensor) -> float:
    if copy.shape != original.shape:
        return np.inf
    values = copy.dense()
    return float(np.nan_to_num(np.linalg.norm(values - original.dense()) / np.linalg.norm(values), nan=np.inf))
