"""Loads a model."""

import os
import time
from functools import partial
from pathlib import Path

from jitney.model import tree
from jitney.model.adapters.adapter import factors_for
from jitney.model.adapters.factors import with_factors
from jitney.model.adapters.pieces import Base
from jitney.model.adapters.reading import read_adapter
from jitney.model.config import Config
from jitney.model.conventions import open_model
from jitney.model.errors import JitneyError
from jitney.model.files.checkpoint import Checkpoint
from jitney.model.files.hub_cache import Origin
from jitney.model.files.locate import locate
from jitney.model.kept.store import remembered, versions
from jitney.model.model import Model
from jitney.model.plan import plan_of
from jitney.model.text.loading import tokenizer_for
from jitney.model.weights.pack import expanded_types


def load(
    model: str | Path,
    *,
    dtype: str | None = None,
    tokenizer: str | Path | None = None,
    adapter: str | Path | None = None,
    lazy: bool = False,
) -> Model:
    """Loads a GGUF file, a Hugging Face folder, or a pulled hub id or alias.

    Matrices stay packed in their stored type. With `dtype="float32"` every weight is a plain, trainable array.
    `tokenizer` takes the place of the model's own. `adapter` is a PEFT folder or a LoRA GGUF file, to be applied.

    With `lazy`, the matrices stay in the file, and a session reads them a layer at a time on their way to its devices.
    That is for a model larger than the host's memory, and only a session can run it.
    """
    started, started_ns = time.perf_counter(), time.time_ns()
    if dtype not in (None, "float32"):
        raise JitneyError(f'dtype is {dtype!r}, but must be "float32", or None for the stored types')
    if lazy and dtype:
        raise JitneyError("lazy leaves the weights in their file, so it cannot be combined with dtype")
    if not isinstance(adapter, str | os.PathLike | None):
        raise JitneyError("load takes the path of an adapter. For one that is in memory, use session.set_adapter")
    path, adapter_path = locate(model), None if adapter is None else locate(adapter)
    checkpoint = open_model(path, own_adapter=adapter_path is not None and adapter_path.samefile(path))
    plan, read, of_adapter = plan_of(checkpoint), None, tuple[str, ...]()
    if adapter_path:
        read, of_adapter = read_adapter(adapter_path, Base.of(plan.config, checkpoint.metadata, path), plan.tensors)
    expanded = {} if dtype else expanded_types(plan.tensors.values())
    _check_room(path, {} if lazy else expanded)
    metadata = None if path.is_dir() else checkpoint.metadata
    text = tokenizer_for(path, metadata, tokenizer)
    build = partial(tree.build, plan.entries, plan.tensors, dense=dtype is not None, lazy=lazy)
    files = {*checkpoint.files, *(path.glob("*.json") if path.is_dir() else ())}
    weights = build() if dtype or lazy else remembered(("weights", plan.config, versions(files, started_ns)), build)
    weights = with_factors(weights, factors_for(plan.config, read))
    notices = _expansion_notices(expanded) + plan.notices + text.notices + of_adapter
    seconds, origin = time.perf_counter() - started, Origin.of(model, path)
    return Model(
        plan.config,
        weights,
        text,
        path,
        checkpoint.files,
        checkpoint.metadata,
        notices,
        seconds,
        origin,
        read,
        adapter_path,
    )


def open_checkpoint(path: str | Path) -> Checkpoint:
    """A model that Jitney can run, in GGUF's conventions, with its weights still unread."""
    checkpoint = open_model(Path(path))
    plan_of(checkpoint)
    return checkpoint


def read_config(path: str | Path) -> Config:
    """The configuration of a model that Jitney can run. No weights are read."""
    return plan_of(open_model(Path(path))).config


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
