"""Reads an EAGLE-3 head in any of its three layouts: its authors' folder, that of `speculators`, and GGUF."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType
from jaxtyping import Int

from jitney.model.config import Config
from jitney.model.conventions import is_draft_head, translated
from jitney.model.errors import JitneyError
from jitney.model.files.checkpoint import Checkpoint, Tensor
from jitney.model.files.gguf_file import open_gguf
from jitney.model.files.hf_folder import CONFIG, folder_arrays, read_json
from jitney.model.files.quantized import assemble
from jitney.model.heads.head import HeadConfig, LoadedHead, read_weights
from jitney.model.heads.names import renamed
from jitney.model.metadata import Metadata
from jitney.model.plan import configured

_FLAGS = ("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output")
_LAYERS = "eagle_aux_hidden_state_layer_ids"
_MOST_TAPS = 16
_FROM_FOLDER = {"midlayer.": "layers.0.", **{f"fc_norm.{n}.": f"fc_norm_{n}." for n in range(_MOST_TAPS)}}
_NORMS = {
    "blk.0.attn_norm.": "enorm.",
    "blk.0.attn_norm_2.": "hnorm.",
    "blk.0.hidden_norm.": "hnorm.",
    "blk.0.rope_freqs.": "rope_freqs.",
}
Ids = Int[np.ndarray, "U"] | None


def holds_eagle3(path: Path) -> bool:
    if path.is_dir():
        return (path / CONFIG).exists() and is_draft_head(read_json(path / CONFIG))
    return is_draft_head(open_gguf(path).metadata)


def read_eagle3(path: Path, target: Config) -> LoadedHead:
    """Refuses a head that was made for a target of another width, depth or vocabulary."""
    checkpoint, settings, ids = _from_folder(path) if path.is_dir() else _from_gguf(path)
    tensors, source = renamed(checkpoint.tensors, _NORMS), str(path)

    def check(what: str, own: int, wanted: int) -> None:
        if own != wanted:
            raise JitneyError(f"{path} is a head for a model whose {what} is {own:,}, but this one's is {wanted:,}")

    vocabulary = Tensor("token_embd.weight", (target.vocab_size, 1), GGMLQuantizationType.F32, None)  # type: ignore[arg-type]
    config, _, notices = configured(replace(checkpoint, tensors=tensors | {vocabulary.name: vocabulary}))
    if config.layers != 1:
        raise JitneyError(f"{path} is a head with {config.layers} layers, and only those with one are supported")
    check("width", settings.integer("target_hidden_size", config.width), target.width)
    check("vocabulary", settings.integer("vocab_size", target.vocab_size), target.vocab_size)
    outputs = target.vocab_size if ids is None else len(ids)
    if settings.integer("draft_vocab_size", outputs) != outputs:
        raise settings.refusal("draft_vocab_size", f"but the head has {'no d2t' if ids is None else f'{outputs} ids'}")
    if ids is not None and not (0 <= ids.min() <= ids.max() < target.vocab_size and len(set(ids)) == len(ids)):
        raise JitneyError(f"{path}: d2t must give distinct ids of the model's {target.vocab_size:,}")
    for end, fits in (("token_embd", True), ("output", ids is None)):
        if f"{end}.weight" not in tensors and not (fits and config.width == target.width):
            raise JitneyError(f"{path} has no {end}.weight, and the model's has another shape than it needs")

    taps = tuple(f"blocks.{layer}.hook_resid_pre" for layer in _layers(settings, target.layers))
    flags = {flag: settings.flag(flag, False) for flag in _FLAGS}
    design = HeadConfig(HeadConfig.layer_of(config, eagle=True), taps, target.width, outputs, eagle=True, **flags)
    own = None if ids is None else ids.astype(np.int32)
    return LoadedHead(design, read_weights(design, tensors, source), own, notices)


def _layers(settings: Metadata, depth: int) -> list[int]:
    """The target's layers whose inputs the head reads."""
    if _LAYERS not in settings:
        if depth < 3:
            raise JitneyError(f"{settings.source} reads layers 2, L // 2 and L - 3, but this model has only {depth}")
        return [2, depth // 2, depth - 3]
    found = settings.raw(_LAYERS)
    if not (isinstance(found, list) and 0 < len(found) <= _MOST_TAPS):
        raise settings.refusal(_LAYERS, f"but must be a list of up to {_MOST_TAPS} layers")
    return settings.integers(_LAYERS, len(found), range(depth))


def _from_folder(path: Path) -> tuple[Checkpoint, Metadata, Ids]:
    """The head as a model with one layer, its own settings, and the target's id for each of its outputs."""
    outer = Metadata(read_json(path / CONFIG), str(path))
    outer.choice("speculators_model_type", ("eagle3",), "eagle3")
    layer = outer.section("transformer_layer_config") or outer.values
    settings = Metadata({**layer, **outer.values, **outer.section("eagle_config")}, str(path))
    Metadata(layer, str(path)).choice("model_type", ("llama", "qwen3"))
    for key, neutral in {"use_aux_hidden_state": True, "parallel_drafting": False}.items():
        settings.only(key, neutral)

    arrays, files = folder_arrays(path)
    arrays.pop("t2d", None)  # it says again what d2t says
    ids = None
    if offsets := arrays.pop("d2t", None):
        if offsets.dtype not in ("I32", "I64") or len(offsets.region.shape) != 1:
            raise JitneyError(f"{path}: d2t must be a vector of integers")
        ids = offsets.region() + np.arange(offsets.region.shape[0])
    tensors, notices = assemble(dict(outer.values), arrays, str(path))
    # A folder's embedding and output matrix need no translating, and either may be absent.
    ends = renamed(
        {name: tensors.pop(name) for name in ("embed_tokens.weight", "lm_head.weight") if name in tensors},
        {"embed_tokens.": "token_embd.", "lm_head.": "output."},
    )
    inner = Checkpoint({**layer, "tie_word_embeddings": True}, renamed(tensors, _FROM_FOLDER), files, notices)
    head = translated(inner, str(path))
    return replace(head, tensors=head.tensors | ends), settings, ids


def _from_gguf(path: Path) -> tuple[Checkpoint, Metadata, Ids]:
    """Its layer is stored as llama's."""
    file = open_gguf(path)
    values: dict[str, Any] = {k.removeprefix("eagle3."): v for k, v in file.metadata.items() if k.startswith("eagle3.")}
    own = {key: values.pop(key, None) for key in (*_FLAGS, "target_hidden_size", "draft_vocab_size", "vocab_size")}
    own[_LAYERS] = values.pop("target_layers", values.pop("extract_layers", None))
    metadata = {"general.architecture": "llama"} | {f"llama.{key}": value for key, value in values.items()}
    tensors, ids = dict(file.tensors), None
    if absolute := tensors.pop("d2t", None):
        if absolute.type != GGMLQuantizationType.I64 or len(absolute.shape) != 1:
            raise JitneyError(f"{path}: d2t must be a vector of 64-bit integers")
        ids = absolute.read().view("<i8")
    return Checkpoint(metadata, tensors, file.files), Metadata(own, str(path)), ids
