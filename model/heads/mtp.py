"""Reads the next-token head that Qwen3.5's checkpoints hold beside the model, to run it or to copy it to GGUF."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from jitney.model.architectures.qwen35 import LAYER_LISTS
from jitney.model.config import Config
from jitney.model.conventions import translated, updated
from jitney.model.errors import JitneyError
from jitney.model.files.checkpoint import Checkpoint, Tensor
from jitney.model.files.gguf_file import open_gguf
from jitney.model.files.hf_folder import open_folder
from jitney.model.heads.head import HeadConfig, LoadedHead, matched, read_weights
from jitney.model.heads.names import renamed

_ARCHITECTURES = ("qwen35", "qwen35moe")
_IN_A_FOLDER = {"fc.": "eh_proj.", "pre_fc_norm_embedding.": "enorm.", "pre_fc_norm_hidden.": "hnorm."}
_IN_GGUF = {  # where it is one more block
    "nextn.shared_head_norm.": "output_norm.",
    "nextn.shared_head_head.": "output.",
    "nextn.embed_tokens.": "token_embd.",
    **{f"nextn.{module}": module for module in _IN_A_FOLDER.values()},
    "": "blk.0.",
}


def read_mtp(path: Path, target: Config) -> LoadedHead:
    """`path` is the model's own."""
    if target.architecture not in _ARCHITECTURES:
        raise JitneyError(f"draft 'mtp' runs Qwen3.5's next-token head, and this model is {target.architecture}")
    if not (tensors := _tensors(path, target)):
        raise JitneyError(f"{path} has no next-token head: it was saved or converted without one")
    design = _design(target)
    return LoadedHead(design, read_weights(design, tensors, f"the next-token head in {path}"))


def with_mtp(checkpoint: Checkpoint, path: Path, target: Config, notify: Callable[[str], None]) -> Checkpoint:
    """`checkpoint`, which has only the model's layers, with any head of the model at `path`, as llama.cpp stores it."""
    try:
        if target.architecture not in _ARCHITECTURES or not (tensors := _tensors(path, target)):
            return checkpoint
        matched(_design(target), tensors, str(path))
    except JitneyError as error:
        notify(f"the next-token head is left out: {error}")
        return checkpoint
    names = {ours: f"blk.{target.layers}.{theirs}" for theirs, ours in _IN_GGUF.items()}
    prefix, metadata = f"{target.architecture}.", dict(checkpoint.metadata)
    metadata |= {prefix + "block_count": target.layers + 1, prefix + "nextn_predict_layers": 1}
    for key in metadata.keys() & {prefix + name for name in LAYER_LISTS}:
        metadata[key] = np.append(metadata[key][: target.layers], False)
    return replace(checkpoint, metadata=metadata, tensors=checkpoint.tensors | renamed(tensors, names))


def _design(target: Config) -> HeadConfig:
    layer, taps = HeadConfig.layer_of(target, eagle=False), ("ln_final.hook_normalized",)
    return HeadConfig(layer, taps, target.width, target.vocab_size, norm_output=True)


def _tensors(path: Path, target: Config) -> dict[str, Tensor]:
    """Named as `DraftHead`'s weights. A folder's are translated as a model with one layer of full attention."""
    if not path.is_dir():
        file = open_gguf(path)
        block = _under(rf"blk\.{target.layers}\.", updated(file).tensors)
        if not block and _under(r"mtp\.", file.tensors):
            raise JitneyError(f"{path} has its next-token head under Ollama's names, mtp.*, which Jitney does not read")
        return renamed(block, _IN_GGUF)
    folder = open_folder(path, own_adapter=True)
    if not (tensors := _under(r"(model\.|language_model\.)*mtp\.", folder.tensors)):
        return {}
    own = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "tie_word_embeddings": True}
    settings = folder.metadata | own | {"text_config": (folder.metadata.get("text_config") or {}) | own}
    head = replace(folder, metadata=settings, tensors=renamed(tensors, _IN_A_FOLDER))
    return updated(translated(head, str(path))).tensors


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name[found.end() :]: tensor for name, tensor in tensors.items() if (found := re.match(prefix, name))}
