"""Opens an EAGLE-3 head in any layout: a folder from its authors, SpecForge or `speculators`, or a GGUF file."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType
from jaxtyping import Int

from jitney.model.conventions import translated
from jitney.model.errors import JitneyError
from jitney.model.files.checkpoint import Checkpoint
from jitney.model.files.gguf_file import open_gguf
from jitney.model.files.hf_folder import CONFIG, folder_arrays, read_json
from jitney.model.files.quantized import assemble
from jitney.model.heads.names import renamed
from jitney.model.metadata import Metadata

FLAGS = ("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output")
LAYERS = "eagle_aux_hidden_state_layer_ids"
MOST_TAPS = 16
# Settings that are not implemented, each with the value at which it does nothing.
_NEUTRAL = {
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "parallel_drafting": False,
    "parallel_draft_step": 1,
    "logit_scale": 1,
}
_FROM_FOLDER = {"midlayer.": "layers.0.", **{f"fc_norm.{n}.": f"fc_norm_{n}." for n in range(MOST_TAPS)}}
_ENDS = {"embed_tokens.": "token_embd.", "lm_head.": "output."}
_MODULES = {
    "blk.0.attn_norm.": "enorm.",
    "blk.0.attn_norm_2.": "hnorm.",
    "blk.0.hidden_norm.": "hnorm.",
    "blk.0.rope_freqs.": "rope_freqs.",
    "enc.output_norm.": "input_norm.",
}


@dataclass(frozen=True)
class StoredHead:
    checkpoint: Checkpoint  # as of a model with one layer, its tensors named as `DraftHead`'s weights
    settings: Metadata  # those of a head, under a folder's keys
    ids: Int[np.ndarray, "U"] | None  # the target's id for each of its outputs


def open_eagle3(path: Path) -> StoredHead:
    head = _from_folder(path) if path.is_dir() else _from_gguf(path)
    return replace(head, checkpoint=replace(head.checkpoint, tensors=renamed(head.checkpoint.tensors, _MODULES)))


def _from_folder(path: Path) -> StoredHead:
    outer = Metadata(read_json(path / CONFIG), str(path))
    outer.choice("speculators_model_type", ("eagle3",), "eagle3")
    layer = Metadata(outer.section("transformer_layer_config") or outer.values, str(path))
    layer.choice("model_type", ("llama", "qwen2", "qwen3"))
    settings = Metadata({**layer.values, **outer.values, **outer.section("eagle_config")}, str(path))
    for key, neutral in _NEUTRAL.items():
        settings.only(key, neutral)

    arrays, files = folder_arrays(path)
    arrays.pop("t2d", None)  # it says again what d2t says
    ids = None
    if offsets := arrays.pop("d2t", None):
        if offsets.dtype not in ("I32", "I64") or len(offsets.region.shape) != 1:
            raise JitneyError(f"{path}: d2t must be a vector of integers")
        ids = offsets.region() + np.arange(offsets.region.shape[0])
    found, notices = assemble(dict(outer.values), arrays, str(path))
    tensors = renamed(renamed(found, {"model.": ""}), _FROM_FOLDER)
    # The embedding and the output matrix need no translating, and either may be absent.
    ends = renamed({name: tensors.pop(name) for name in list(tensors) if name.startswith(tuple(_ENDS))}, _ENDS)
    # A head often has its target's model_type, although its layer is llama's.
    kind = "qwen3" if any(".q_norm." in name for name in tensors) else "llama"
    own = {"model_type": kind, "tie_word_embeddings": True}
    head = translated(Checkpoint({**layer.values, **own}, tensors, files, notices), str(path))
    if layer.raw("layer_types") == ["sliding_attention"]:  # `speculators` gives llama's layer a window too
        head.metadata[f"{kind}.attention.sliding_window"] = layer.integer("sliding_window", 0, low=0)
    return StoredHead(replace(head, tensors=head.tensors | ends), settings, ids)


def _from_gguf(path: Path) -> StoredHead:
    """Its layer is stored as llama's."""
    file = open_gguf(path)
    values: dict[str, Any] = {k.removeprefix("eagle3."): v for k, v in file.metadata.items() if k.startswith("eagle3.")}
    own = {key: values.pop(key, None) for key in (*FLAGS, "target_hidden_size", "draft_vocab_size", "vocab_size")}
    own[LAYERS] = values.pop("target_layers", values.pop("extract_layers", None))
    metadata = {"general.architecture": "llama"} | {f"llama.{key}": value for key, value in values.items()}
    tensors, ids = dict(file.tensors), None
    if absolute := tensors.pop("d2t", None):
        if absolute.type != GGMLQuantizationType.I64 or len(absolute.shape) != 1:
            raise JitneyError(f"{path}: d2t must be a vector of 64-bit integers")
        ids = absolute.read().view("<i8")
    return StoredHead(Checkpoint(metadata, tensors, file.files), Metadata(own, str(path)), ids)
