"""Loads a model. A Hugging Face folder is first translated to GGUF's conventions, so that the rest is one path."""

import time
from dataclasses import dataclass
from pathlib import Path

from jitney.model import tree
from jitney.model.architectures import ARCHITECTURES
from jitney.model.architectures.common import translation
from jitney.model.architectures.common.architecture import Architecture
from jitney.model.architectures.common.gguf_rope import OWN, rope_tensors
from jitney.model.architectures.common.hf_config import check_biases
from jitney.model.architectures.common.hf_experts import split_fused_experts
from jitney.model.architectures.common.hyperparameters import Hyperparameters
from jitney.model.architectures.common.translation import Translation
from jitney.model.config import Config
from jitney.model.errors import JitneyError
from jitney.model.files.checkpoint import Checkpoint, Tensor
from jitney.model.files.gguf_file import open_gguf
from jitney.model.files.hf_folder import open_folder
from jitney.model.files.locate import locate
from jitney.model.metadata import Metadata
from jitney.model.model import Model
from jitney.model.text.loading import tokenizer_for
from jitney.model.weights.pack import expanded_types

_ENCODERS = r"(v|a|mm|mtp)\."  # of images and sound, which Ollama's files hold beside the text model
_YARN_DEFAULTS = {"rope.scaling.yarn_beta_fast": 32, "rope.scaling.yarn_beta_slow": 1}


@dataclass(frozen=True)
class _Plan:
    """A checkpoint whose settings, names and shapes have been checked."""

    config: Config
    entries: list[tree.Entry]
    tensors: dict[str, Tensor]
    notices: tuple[str, ...]


def load(model: str | Path, *, dtype: str | None = None, tokenizer: str | Path | None = None) -> Model:
    """Loads a GGUF file, a Hugging Face folder, or a pulled hub id or alias.

    Matrices stay packed in their stored type. With `dtype="float32"` every weight is a plain, trainable array.
    `tokenizer` takes the place of the model's own.
    """
    started = time.perf_counter()
    if dtype not in (None, "float32"):
        raise JitneyError(f'dtype is {dtype!r}, but must be "float32", or None for the stored types')
    path = locate(model)
    checkpoint = _open(path)
    plan = _plan(checkpoint)
    expanded = {} if dtype else expanded_types(plan.tensors.values())
    _check_room(path, expanded)
    metadata = None if path.is_dir() else checkpoint.metadata
    text = tokenizer_for(path, metadata, tokenizer)
    weights = tree.build(plan.entries, plan.tensors, dense=dtype is not None)
    notices = _expansion_notices(expanded) + plan.notices + text.notices
    seconds = time.perf_counter() - started
    return Model(plan.config, weights, text, path, checkpoint.files, checkpoint.metadata, notices, seconds)


def open_checkpoint(path: str | Path) -> Checkpoint:
    """A model that Jitney can run, in GGUF's conventions, with its weights still unread."""
    checkpoint = _open(Path(path))
    _plan(checkpoint)
    return checkpoint


def read_config(path: str | Path) -> Config:
    """The configuration of a model that Jitney can run. No weights are read."""
    return _plan(_open(Path(path))).config


def convertible(checkpoint: Checkpoint) -> tuple[str, ...]:
    """Refuses a model that llama.cpp, given it as a GGUF file, would not run as Jitney does. Returns the notices."""
    plan = _plan(checkpoint)
    if differences := _lost_on_llama_cpp(checkpoint, plan):
        raise JitneyError(
            f"{_source(checkpoint)} cannot be converted faithfully: llama.cpp would not apply {', '.join(differences)}"
        )
    differs = ARCHITECTURES[plan.config.architecture].llama_cpp_differs
    return (*plan.notices, differs) if differs else plan.notices


def _open(path: Path) -> Checkpoint:
    return _updated(translated(open_folder(path), str(path)) if path.is_dir() else open_gguf(path))


def translated(folder: Checkpoint, source: str) -> Checkpoint:
    """A Hugging Face folder in GGUF's conventions."""
    by_type = {name: architecture for architecture in ARCHITECTURES.values() for name in architecture.model_types}
    # A checkpoint that also takes images keeps its text model's settings apart, but the head is the wrapper's.
    outer = Metadata(folder.metadata, source)
    inner, outer_type = outer.section("text_config"), outer.choice("model_type", by_type)
    model_type = Metadata(inner, source).choice("model_type", by_type, outer_type)
    architecture = by_type[model_type]
    defaults = {**by_type[outer_type].model_types[outer_type], **architecture.model_types[model_type]}
    tied = {key: outer.raw(key) for key in ("tie_word_embeddings",) if key in outer}
    hf = Metadata({**defaults, **outer.values, **inner, **tied, "model_type": model_type}, source)
    hf.only("is_causal", True)
    model = translation.start(hf, folder.tensors, architecture.renames)
    architecture.translate(model)
    check_biases(model)
    if "per_layer_config" in hf.unread():
        hf.only("per_layer_config", {})
    metadata = {f"{architecture.name}.{key}": value for key, value in model.metadata.items()}
    metadata = {"general.architecture": architecture.name, **metadata}
    return Checkpoint(metadata, model.tensors, folder.files, (*folder.notices, *model.notices))


def _updated(checkpoint: Checkpoint) -> Checkpoint:
    """The text model alone, in the one form that its architecture reads, whichever converter wrote it."""
    architecture = _architecture(checkpoint)
    prefix = f"{architecture.name}."
    own = {key.removeprefix(prefix): value for key, value in checkpoint.metadata.items() if key.startswith(prefix)}
    model = Translation(Metadata(checkpoint.metadata, _source(checkpoint), prefix), dict(checkpoint.tensors), own)
    model.drop(_ENCODERS)
    split_fused_experts(model)
    architecture.update(model)
    metadata = {key: value for key, value in checkpoint.metadata.items() if not key.startswith(prefix)}
    metadata |= {prefix + key: value for key, value in model.metadata.items()}
    return Checkpoint(metadata, model.tensors, checkpoint.files, (*checkpoint.notices, *model.notices))


def _architecture(checkpoint: Checkpoint) -> Architecture:
    general = Metadata(checkpoint.metadata, _source(checkpoint), "general.")
    general.only("type", "model")
    return ARCHITECTURES[general.choice("architecture", ARCHITECTURES)]


def _source(checkpoint: Checkpoint) -> str:
    if not checkpoint.files:
        return "the model"
    first = checkpoint.files[0]
    return str(first.parent if first.name == "config.json" else first)


def _plan(checkpoint: Checkpoint) -> _Plan:
    source, architecture = _source(checkpoint), _architecture(checkpoint)
    file = Hyperparameters(checkpoint.metadata, source, architecture.name, checkpoint.tensors)
    config, notices = architecture.configure(file), checkpoint.notices
    if unknown := file.unknown():
        keys = ", ".join(repr(file.prefix + key) for key in unknown[:8])
        notices += (f"the file has settings that Jitney does not know and does not apply: {keys}",)
    extra = tuple(f"blk.{block}." for block in range(config.layers, file.integer("block_count")))
    tensors = {key: tensor for key, tensor in checkpoint.tensors.items() if not key.startswith(extra)}
    config = tree.with_biases(config, tensors)
    return _Plan(config, tree.match(config, tensors, source), tensors, notices)


def _lost_on_llama_cpp(checkpoint: Checkpoint, plan: _Plan) -> list[str]:
    config, prefix = plan.config, f"{plan.config.architecture}."
    file = Metadata(checkpoint.metadata, "", prefix)
    used = [key for key in file.unread() if key.startswith((OWN, "rope.scaling.yarn_"))]
    used += [entry.name for entry in plan.entries if entry.optional] + list(rope_tensors(config))
    used += ["attention.sliding_window"] * any(pool.window for pool in config.state_spec.pools)
    used += ["final_logit_softcapping"] * bool(config.logit_cap)
    if isinstance(file.raw("attention.sliding_window_pattern"), list):
        used.append("attention.sliding_window_pattern")
    reads = ARCHITECTURES[config.architecture].llama_cpp_reads
    return [
        name for name in dict.fromkeys(used) if name not in reads and file.raw(name) != _YARN_DEFAULTS.get(name, "")
    ]


def _check_room(path: Path, expanded: dict[str, int]) -> None:
    """A file of 2-bit weights grows fifteenfold, and the system would end the process before any notice is shown."""
    if not expanded:
        return
    import psutil

    size, memory = sum(expanded.values()), psutil.virtual_memory().total + psutil.swap_memory().total
    if size > memory:
        raise JitneyError(
            f"{path}: {', '.join(expanded)} weights have no packed form, and as float32 they would take "
            f"{size / 1e9:,.1f} GB of this machine's {memory / 1e9:,.1f} GB. "
            "Use a type that stays packed, such as Q4_K_M."
        )


def _expansion_notices(expanded: dict[str, int]) -> tuple[str, ...]:
    return tuple(
        f"{kind} weights have no packed form, so they are held as float32 and take {size / 1e6:,.1f} MB"
        for kind, size in expanded.items()
    )
