"""The two formats of an adapter: PEFT's folder and llama.cpp's LoRA GGUF file."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float32

from jitney.model.architectures.common.translation import constant
from jitney.model.errors import JitneyError
from jitney.model.files.checkpoint import Tensor
from jitney.model.files.folder_writer import write_safetensors, writing_folder
from jitney.model.files.gguf_file import open_gguf
from jitney.model.files.gguf_writer import write_gguf
from jitney.model.files.hf_folder import ADAPTER, CONFIG, read_json, unwrapped
from jitney.model.files.safetensors_file import read_tensors
from jitney.model.files.source import Source
from jitney.model.metadata import Metadata

SETTINGS, FACTORS = ADAPTER
_PEFT_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_GGUF_TENSOR = re.compile(r"(.+)\.weight\.lora_([ab])")
# Settings that matter only in training, or that the tensors' names repeat. Any other must be off.
_INFORMATIVE = {
    *("auto_mapping", "base_model_name_or_path", "ensure_weight_tying", "eva_config", "exclude_modules"),
    *("fan_in_fan_out", "inference_mode", "layers_pattern", "layers_to_transform", "lora_dropout", "megatron_core"),
    *("peft_version", "qalora_group_size", "revision", "runtime_config", "target_modules"),
}
# The others, such as PiSSA's and LoftQ's, change the base model's weights too.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_MOST_WILDCARDS = 6  # in a pattern, which bounds the time that matching takes


class Update(NamedTuple):
    """`scale * b @ a` is added to a matrix."""

    a: Float32[np.ndarray, "rank K"]
    b: Float32[np.ndarray, "N rank"]
    scale: float

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.b), self.a.shape[1]


class AdapterSource(NamedTuple):
    """Where an adapter was read. Its files are hashed at once, since a training run may soon replace them."""

    path: Path
    files: tuple[Path, ...]
    sha256: tuple[str, ...]

    @staticmethod
    def at(path: Path) -> "AdapterSource":
        files = tuple(path / name for name in ADAPTER) if path.is_dir() else (path,)
        return AdapterSource(path.absolute(), files, tuple(map(_sha256, files)))


def _sha256(path: Path) -> str:
    with Source.at(path).open() as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


def read_peft(folder: Path) -> tuple[dict[str, Update], dict[str, Tensor]]:
    """The updates, by transformers' names of the modules, and PEFT's copies of the matrices that some are added to."""
    if not (folder / SETTINGS).exists():
        raise JitneyError(f"{folder} is not an adapter's folder: it has no {SETTINGS}")
    settings = Metadata(read_json(folder / SETTINGS), str(folder / SETTINGS))
    settings.choice("peft_type", ("LORA",))
    settings.choice("task_type", ("CAUSAL_LM",), "CAUSAL_LM")
    settings.choice("init_lora_weights", _PLAIN_STARTS, True)
    settings.only("bias", "none")
    ranks, alphas = _Patterns(settings, "rank_pattern", "r"), _Patterns(settings, "alpha_pattern", "lora_alpha")
    power = 0.5 if settings.flag("use_rslora", False) else 1
    for key in settings.unread():
        if key not in _INFORMATIVE and settings.raw(key):
            raise settings.refusal(key, "which is not supported")
    if not (folder / FACTORS).exists() and (folder / "adapter_model.bin").exists():
        raise JitneyError(f"{folder} has its adapter only as a pickle, which can run code. Save it as safetensors.")

    tensors = unwrapped(read_tensors(folder / FACTORS), folder / FACTORS)
    copies = {
        name.removeprefix("base_model.model.").replace(".base_layer.", "."): tensors.pop(name)
        for name in [name for name in tensors if name.endswith(".base_layer.weight")]
    }
    updates = {}
    for module, (a, b) in _pairs(tensors, _PEFT_TENSOR, folder / FACTORS).items():
        if len(a) != ranks.of(module):
            raise JitneyError(f"{settings.source} gives {module} the rank {ranks.of(module):g}, but it has {len(a)}")
        updates[module] = Update(a, b, alphas.of(module) / len(a) ** power)
    return updates, copies


def read_gguf(path: Path, architecture: str) -> dict[str, Update]:
    """The updates, by GGUF's names of the tensors without ".weight"."""
    file = open_gguf(path)
    general, settings = (Metadata(file.metadata, str(path), prefix) for prefix in ("general.", "adapter."))
    if general.raw("type") != "adapter":
        raise general.refusal("type", "so the file is not an adapter")
    if general.raw("architecture") != architecture:
        raise general.refusal("architecture", f"but the model's is {architecture!r}")
    settings.choice("type", ("lora",))
    settings.only("alora.invocation_tokens", None)
    alpha = settings.number("lora.alpha", 0, low=0)
    pairs = _pairs(file.tensors, _GGUF_TENSOR, path)
    return {module: Update(a, b, alpha / len(a) if alpha else 1.0) for module, (a, b) in pairs.items()}


def write_peft(folder: Path, updates: Mapping[str, Update], base: str | None) -> None:
    ranks = {module: len(update.a) for module, update in updates.items()}
    alphas = {module: _tidy(update.scale * len(update.a)) for module, update in updates.items()}
    (rank, alpha), _ = Counter(zip(ranks.values(), alphas.values(), strict=True)).most_common(1)[0]
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {module: own for module, own in ranks.items() if own != rank},
        "alpha_pattern": {module: own for module, own in alphas.items() if own != alpha},
        "target_modules": list(updates),
        "bias": "none",
    }
    tensors = [
        constant(f"base_model.model.{module}.lora_{letter}.weight", factor)
        for module, update in updates.items()
        for letter, factor in zip("AB", update[:2], strict=True)
    ]
    with writing_folder(folder, clashing=[CONFIG]) as partial:
        (partial / SETTINGS).write_text(json.dumps(settings, indent=2) + "\n")
        write_safetensors(partial / FACTORS, tensors)


def write_lora_gguf(path: Path, updates: Mapping[str, Update], architecture: str) -> None:
    """A tensor's scale is the file's one alpha over its rank. Where it should be another, `b` makes up for that."""
    first = next(iter(updates.values()))
    alpha = float(np.float32(first.scale * len(first.a))) or 1.0
    tensors = [
        constant(f"{module}.weight.lora_{letter}", factor)
        for module, (a, b, scale) in updates.items()
        for letter, factor in (("a", a), ("b", b * (scale * len(a) / alpha)))
    ]
    kind = {"general.architecture": architecture, "general.type": "adapter", "adapter.type": "lora"}
    write_gguf(path, {**kind, "adapter.lora.alpha": alpha}, tensors)


class _Patterns:
    """A setting, and the patterns that give some modules another value. As in PEFT, the first that matches counts."""

    def __init__(self, settings: Metadata, key: str, usual_key: str) -> None:
        def exactly(values: Metadata, name: str) -> float:
            values.number(name, 8, low=0)
            return values.raw(name) if name in values else 8

        self._usual, self._patterns = exactly(settings, usual_key), []
        own = Metadata(settings.section(key), f"{settings.source} ({key})")
        for pattern in own.values:
            if len(re.findall(r"[*+?{(]", pattern)) > _MOST_WILDCARDS or re.search(r"\)[*+{]", pattern):
                raise settings.refusal(key, f"whose pattern {pattern!r:.80} could take very long to match")
            try:
                self._patterns.append((re.compile(rf"(.*\.)?({pattern})$"), exactly(own, pattern)))
            except re.error as error:
                raise settings.refusal(key, f"whose pattern {pattern!r:.80} is not valid: {error}") from error

    def of(self, module: str) -> float:
        return next((value for pattern, value in self._patterns if pattern.match(module)), self._usual)


def _pairs(tensors: Mapping[str, Tensor], naming: re.Pattern[str], file: Path) -> dict[str, tuple[Any, Any]]:
    found: dict[str, dict[str, np.ndarray]] = {}
    for name, tensor in tensors.items():
        if not (parts := naming.fullmatch(name)) or len(tensor.shape) != 2:
            raise JitneyError(f"{file} has the tensor {name!r}, but only the factors of a linear layer are supported")
        if not np.isfinite(values := tensor.dense()).all():
            raise JitneyError(f"{file}: {name} has values that are not finite")
        found.setdefault(parts[1], {})[parts[2].lower()] = values
    for module, pair in found.items():
        if len(pair) != 2 or len(pair["a"]) != pair["b"].shape[1]:
            raise JitneyError(f"{file} must have two factors of the same rank for {module}")
    return {module: (pair["a"], pair["b"]) for module, pair in found.items()}


def _tidy(alpha: float) -> float:
    """Most readers of adapter_config.json expect a whole number."""
    return round(alpha) if abs(alpha - round(alpha)) < 1e-9 else alpha
