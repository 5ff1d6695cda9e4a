"""The memory that a model's weights need, found without reading them, or with nothing but its `config.json`."""

import math
from dataclasses import dataclass
from pathlib import Path

from gguf import GGMLQuantizationType

from jitney.model import tree
from jitney.model.config import Config
from jitney.model.conventions import source_of, translated, updated
from jitney.model.files.checkpoint import Checkpoint
from jitney.model.files.draft_heads import holds_draft_head, not_a_model
from jitney.model.files.gguf_file import open_gguf
from jitney.model.files.hf_folder import CONFIG, open_folder, read_json, weight_files
from jitney.model.files.quantized import assemble
from jitney.model.files.tensor_types import FP8, INT4, TensorType, row_bytes
from jitney.model.metadata import Metadata
from jitney.model.plan import configured, plan_of
from jitney.model.weights.layouts import LAYOUTS

_FLOATS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_QUANTIZED: dict[str, TensorType] = {"awq": INT4, "gptq": INT4, "pack-quantized": INT4}  # the other methods are FP8


@dataclass(frozen=True)
class Footprint:
    config: Config
    parameters: int  # of the text model
    weight_bytes: int


def open_without_reading(path: Path) -> Checkpoint:
    """A model as its files have it. `path` may also be a configuration, or a folder with one and no weights."""
    if path.is_dir():
        if holds_draft_head(path):
            raise not_a_model(path)
        has_weights = any((path / name).exists() for name in weight_files(path))
        if has_weights or not (path / CONFIG).exists() or any(path.glob("*.bin")):
            return open_folder(path)
        path /= CONFIG
    return Checkpoint(read_json(path), {}, (path,)) if path.suffix == ".json" else open_gguf(path)


def is_configuration_alone(checkpoint: Checkpoint) -> bool:
    return [file.suffix for file in checkpoint.files] == [".json"]


def footprint(checkpoint: Checkpoint) -> Footprint:
    """Of what `open_without_reading` gives. Refuses a model that would not load."""
    source = source_of(checkpoint)
    converted = updated(translated(checkpoint, source) if checkpoint.files[0].suffix == ".json" else checkpoint)
    if is_configuration_alone(checkpoint):
        assemble(checkpoint.metadata, {}, source)  # refuses the quantizations that loading would
        config, settings = configured(converted)[0], Metadata(checkpoint.metadata, source)
        stored = [(entry, _likely_type(settings, entry)) for entry in tree.entries(config) for _ in entry.tensor_names]
    else:
        plan = plan_of(converted)
        config = plan.config
        stored = [(entry, plan.tensors[name].type) for entry in plan.entries for name in entry.tensor_names]
    sizes = [(math.prod(entry.shape), entry.leaf == "kernel" and kind.name in LAYOUTS, kind) for entry, kind in stored]
    held = sum(row_bytes(kind, size) if packed else 4 * size for size, packed, kind in sizes)
    return Footprint(config, sum(size for size, _, _ in sizes), held)


def _likely_type(settings: Metadata, entry: tree.TreeEntry) -> TensorType:
    """Quantized checkpoints usually leave the embedding, the head and the routers as floats."""
    settings = Metadata({**settings.section("text_config"), **settings.values}, settings.source)
    options = Metadata(settings.section("quantization_config"), settings.source)
    method = options.raw("format" if options.raw("quant_method") == "compressed-tensors" else "quant_method")
    if method == "mxfp4":
        if "_exps." in entry.name:
            return GGMLQuantizationType.MXFP4
    elif method and entry.layers and "gate_inp" not in entry.name:
        return _QUANTIZED.get(str(method), FP8)
    key = "dtype" if "dtype" in settings else "torch_dtype"
    return GGMLQuantizationType[_FLOATS.get(str(settings.raw(key)), "BF16" if method else "F32")]
