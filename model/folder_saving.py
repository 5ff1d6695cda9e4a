"""Writes a model as a Hugging Face folder.

No architecture says how to undo its translation. The folder's tensors are sent through it holding their elements'
numbers, and each weight is then written where the number in its place points.
"""

import json
import math
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from gguf import GGMLQuantizationType

from jitney.model.architectures import ARCHITECTURES
from jitney.model.architectures.common.gguf_rope import rope_tensors
from jitney.model.architectures.common.translation import hf_name
from jitney.model.config import Config
from jitney.model.conventions import translated, updated
from jitney.model.errors import JitneyError
from jitney.model.files.checkpoint import Checkpoint, Tensor
from jitney.model.files.folder_writer import write_safetensors, writing_folder
from jitney.model.files.hf_folder import ADAPTER, CONFIG, INDEX, WEIGHTS, open_folder
from jitney.model.files.locate import MORE_TEMPLATES, beside_the_weights
from jitney.model.files.numbered import numbered
from jitney.model.plan import plan_of
from jitney.model.rope import Rope
from jitney.model.text.from_gguf import GgufTokenizer
from jitney.model.text.to_folder import token_settings, write_tokenizer

if TYPE_CHECKING:
    from jitney.model.model import Model

_F32 = GGMLQuantizationType.F32
_PIECE_VALUES = 1 << 22


def save_folder(model: "Model", path: Path, ours: Mapping[str, Tensor]) -> None:
    """A model from a folder keeps that one's names and settings, and the tensors that Jitney does not run."""
    ours = {name: tensor for name, tensor in ours.items() if name not in rope_tensors(model.config)}
    source = open_folder(model.path, own_adapter=True) if model.path.is_dir() else _outline(model, ours)
    settings = _for_float32(source.metadata, model.config.tied)
    theirs, numbers = _traced(settings, source.tensors, ours)
    _check_settings(model.config, plan_of(numbers).config)
    present = [file.name for file in path.glob("*")]
    with writing_folder(path, clashing=[*beside_the_weights(present), *ADAPTER, INDEX]) as new:
        _add_tokenizer(model, new)
        (new / CONFIG).write_text(json.dumps(settings, indent=2) + "\n")
        start = write_safetensors(new / WEIGHTS, theirs)
        values = np.memmap(new / WEIGHTS, np.float32, "r+", start)
        for name, tensor in ours.items():
            _scatter(tensor, numbers.tensors[name], values)
        values.flush()


def _outline(model: "Model", ours: Mapping[str, Tensor]) -> Checkpoint:
    """The folder that a GGUF file could have been converted from, with zeros for its weights."""
    architecture = ARCHITECTURES[model.config.architecture]
    if architecture.hf_settings is None:
        raise JitneyError(f"a GGUF file of {architecture.name} can only be saved under a name that ends in .gguf")
    tensors = {}
    for name, shape in architecture.hf_shapes({name: tensor.shape for name, tensor in ours.items()}).items():
        theirs = hf_name(name, architecture.renames, architecture.hf_layers)
        tensors[theirs] = Tensor(theirs, shape, _F32, partial(np.zeros, shape, np.float32))
    return Checkpoint(_short(architecture.hf_settings(model.config)) | token_settings(model.tokenizer), tensors, ())


def _short(setting: Any) -> Any:
    """1e-05 for the 9.999999747378752e-06 that float32 made of it."""
    if isinstance(setting, dict):
        return {key: _short(value) for key, value in setting.items()}
    return float(str(np.float32(setting))) if isinstance(setting, float) else setting


def _check_settings(ours: Config, theirs: Config) -> None:
    found = dict(_effects(theirs, "config"))
    for name, value in _effects(ours, "config"):
        close = isinstance(value, float) and math.isclose(value, found.get(name, math.nan), rel_tol=1e-6, abs_tol=1e-20)
        if not close and value != found.get(name):
            raise JitneyError(f"config.json has no way to say that {name} is {value}: save the model as a GGUF file")


def _effects(part: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Every value in a configuration. A rope can be spelled in several ways, so it counts by what it does."""
    if isinstance(part, Rope):
        short, long = (tuple(part.frequencies(long).tolist()) for long in (False, bool(part.long_divisors)))
        part = (part.gain, short, long, part.original_context * (short != long))
    if is_dataclass(part):
        for field in fields(part):
            yield from _effects(getattr(part, field.name), f"{name}.{field.name}")
    elif isinstance(part, tuple):
        for index, each in enumerate(part):
            yield from _effects(each, f"{name}[{index}]")
    else:
        yield name, part


def _add_tokenizer(model: "Model", folder: Path) -> None:
    if not model.path.is_dir() and GgufTokenizer(model.metadata).unsupported() is None:
        write_tokenizer(model.metadata, folder)
        return
    source = model.path if model.path.is_dir() else model.path.parent
    for name in beside_the_weights([file.name for file in source.iterdir()]):
        shutil.copyfile(source / name, folder / name)
    if (source / MORE_TEMPLATES).is_dir():
        shutil.copytree(source / MORE_TEMPLATES, folder / MORE_TEMPLATES, copy_function=shutil.copyfile)


def _for_float32(config: Mapping[str, Any], tied: bool) -> dict[str, Any]:
    """A folder can hold a head although it calls it tied. Training parts the two, and transformers would drop one."""
    kept = {key: value for key, value in config.items() if key != "quantization_config"}
    inner = {"text_config": _for_float32(config["text_config"], tied)} if config.get("text_config") else {}
    return kept | inner | {"dtype": "float32", "torch_dtype": "float32", "tie_word_embeddings": tied}


def _traced(
    config: dict[str, Any], tensors: Mapping[str, Tensor], ours: Mapping[str, Tensor]
) -> tuple[list[Tensor], Checkpoint]:
    """The folder's tensors, and what loading makes of them when they hold their elements' numbers."""
    # Where float matrices are stored as [in, out], quantized ones are not.
    turned = [replace(t, shape=(*t.shape[:-2], *t.shape[:-3:-1])) if t.quantized else t for t in tensors.values()]
    for theirs in (list(tensors.values()), turned):
        firsts = accumulate((math.prod(tensor.shape) for tensor in theirs), initial=0)
        counted = {
            name: numbered(name, t.shape, first) for name, t, first in zip(tensors, theirs, firsts, strict=False)
        }
        numbers = updated(translated(Checkpoint(config, counted, ()), "the model"))  # type: ignore[arg-type]
        if all(name in numbers.tensors and numbers.tensors[name].shape == t.shape for name, t in ours.items()):
            originals = zip(tensors.items(), theirs, strict=True)
            return [Tensor(name, t.shape, _F32, old.dense) for (name, old), t in originals], numbers
    raise JitneyError("the model's tensors do not fit its folder's settings: has that changed since it was loaded?")


def _scatter(tensor: Tensor, numbers: Tensor, into: np.ndarray) -> None:
    rows, read = tensor.dense().reshape(-1, tensor.shape[-1]), numbers.row_reader()
    for inverse in getattr(numbers, "inverses", ()):
        with np.errstate(all="ignore"):
            rows, given = inverse(rows), rows
        if (np.isnan(rows) != np.isnan(given)).any():
            raise JitneyError(f"{tensor.name} has values that transformers' form of it cannot express")
    step = max(1, _PIECE_VALUES // rows.shape[1])
    for start in range(0, len(rows), step):
        piece = rows[start : start + step]
        into[read(start, start + len(piece))] = piece
