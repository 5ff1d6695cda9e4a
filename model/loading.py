"""Loads a model. A Hugging Face folder is first translated to GGUF's conventions, so that the rest is one path."""

import time
from dataclasses import dataclass
from pathlib import Path

from jitney.model import tree
from jitney.model.architectures import ARCHITECTURES
from jitney.model.architectures.common import translation
from jitney.model.architectures.common.gguf_config import MAX_LAYERS, OWN, rope_tensors
from jitney.model.config import Config
from jitney.model.errors import JitneyError
from jitney.model.files.checkpoint import Checkpoint, Tensor
from jitney.model.files.gguf_file import open_gguf
from jitney.model.files.hf_folder import open_folder
from jitney.model.files.locate import locate
from jitney.model.model import Model
from jitney.model.settings import Settings
from jitney.model.text.loading import tokenizer_for, tokenizer_notices
from jitney.model.weights.pack import expanded_types

# Of the tensors that may be absent, llama.cpp reads these in every architecture.
_ALWAYS_READ = ("output.weight",)
_WRAPPER_KEYS = ("model_type", "quantization_config", "tie_word_embeddings")


@dataclass(frozen=True)
class _Plan:
    """A checkpoint whose settings, names and shapes have been checked."""

    config: Config
    entries: list[tree.Entry]
    tensors: dict[str, Tensor]
    unknown_keys: list[str]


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
    notices = _notices(plan, expanded) + tokenizer_notices(metadata, tokenizer)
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


def convertible(checkpoint: Checkpoint) -> None:
    """Refuses a model that llama.cpp, given it as a GGUF file, would not run as Jitney does."""
    if differences := _lost_on_llama_cpp(checkpoint, _plan(checkpoint)):
        raise JitneyError(
            f"{_source(checkpoint)} cannot be converted faithfully: llama.cpp would not apply {', '.join(differences)}"
        )


def _open(path: Path) -> Checkpoint:
    return _translate(open_folder(path), str(path)) if path.is_dir() else open_gguf(path)


def _translate(folder: Checkpoint, source: str) -> Checkpoint:
    outer = Settings(folder.metadata, source)
    by_type = {name: architecture for architecture in ARCHITECTURES.values() for name in architecture.model_types}
    model_type = outer.choice("model_type", by_type)
    architecture = by_type[model_type]
    # A checkpoint that also takes images keeps its text model's settings apart, but the head is the wrapper's.
    wrapper = {key: outer.raw(key) for key in _WRAPPER_KEYS if key in outer}
    hf = Settings(
        {**architecture.model_types[model_type], **outer.values, **outer.section("text_config"), **wrapper}, source
    )
    hf.only("quantization_config", None)
    hf.only("is_causal", True)
    model = translation.start(hf, folder.tensors, architecture.renames)
    architecture.translate(model)
    metadata = {f"{architecture.name}.{key}": value for key, value in model.metadata.items()}
    return Checkpoint({"general.architecture": architecture.name, **metadata}, model.tensors, folder.files)


def _source(checkpoint: Checkpoint) -> str:
    if not checkpoint.files:
        return "the model"
    first = checkpoint.files[0]
    return str(first.parent if first.name == "config.json" else first)


def _plan(checkpoint: Checkpoint) -> _Plan:
    source = _source(checkpoint)
    general = Settings(checkpoint.metadata, source, "general.")
    general.only("type", "model")
    name = general.choice("architecture", ARCHITECTURES)
    settings = Settings(checkpoint.metadata, source, f"{name}.")
    config = ARCHITECTURES[name].configure(settings, checkpoint.tensors)
    # Blocks past the last layer predict further tokens, which ordinary decoding does without.
    extra = tuple(f"blk.{block}." for block in range(config.layers, settings.integer("block_count", high=MAX_LAYERS)))
    tensors = {key: tensor for key, tensor in checkpoint.tensors.items() if not key.startswith(extra)}
    return _Plan(config, tree.match(config, tensors, source), tensors, settings.unread())


def _lost_on_llama_cpp(checkpoint: Checkpoint, plan: _Plan) -> list[str]:
    config, prefix = plan.config, f"{plan.config.architecture}."
    keys = [key.removeprefix(prefix) for key in checkpoint.metadata if key.startswith(prefix)]
    used = [key for key in keys if key.startswith((OWN, "rope.scaling.yarn_"))]
    used += [entry.name for entry in plan.entries if entry.slot.optional] + list(rope_tensors(config.rope))
    used += ["attention.sliding_window"] * bool(config.window) + ["final_logit_softcapping"] * bool(config.logit_cap)
    if isinstance(Settings(checkpoint.metadata, "", prefix).raw("attention.sliding_window_pattern"), list):
        used.append("attention.sliding_window_pattern")
    return [name for name in used if name not in (*_ALWAYS_READ, *ARCHITECTURES[config.architecture].llama_cpp_reads)]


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


def _notices(plan: _Plan, expanded: dict[str, int]) -> tuple[str, ...]:
    notices = [
        f"{kind} weights have no packed form, so they are held as float32 and take {size / 1e6:,.1f} MB"
        for kind, size in expanded.items()
    ]
    if plan.unknown_keys:
        keys = ", ".join(repr(f"{plan.config.architecture}.{key}") for key in plan.unknown_keys[:8])
        notices.append(f"the file has settings that Jitney does not know and does not apply: {keys}")
    return tuple(notices)
