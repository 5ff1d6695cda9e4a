"""Reads the next-token head that Qwen3.5's checkpoints hold beside the model."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from jitney.model.config import Config
from jitney.model.conventions import open_model, translated, updated
from jitney.model.errors import JitneyError
from jitney.model.files.checkpoint import Tensor
from jitney.model.files.hf_folder import open_folder
from jitney.model.heads.head import HeadConfig, LoadedHead, read_weights
from jitney.model.heads.names import renamed

_ARCHITECTURES = ("qwen35", "qwen35moe")
_IN_A_FOLDER = {"fc.": "eh_proj.", "pre_fc_norm_embedding.": "enorm.", "pre_fc_norm_hidden.": "hnorm."}
_IN_GGUF = {
    "nextn.shared_head_norm.": "output_norm.",
    "nextn.shared_head_head.": "output.",
    "nextn.embed_tokens.": "token_embd.",
    "nextn.": "",
    "": "blk.0.",
}


def read_mtp(path: Path, target: Config) -> LoadedHead:
    """`path` is the model's own."""
    if target.architecture not in _ARCHITECTURES:
        raise JitneyError(f"draft 'mtp' runs Qwen3.5's next-token head, and this model is {target.architecture}")
    if path.is_dir():
        tensors = _from_folder(path)
    else:
        tensors = renamed(_under(f"blk.{target.layers}.", open_model(path).tensors), _IN_GGUF)
    if not tensors:
        raise JitneyError(f"{path} has no next-token head: it was saved or converted without one")
    layer, taps = HeadConfig.layer_of(target, eagle=False), ("ln_final.hook_normalized",)
    design = HeadConfig(layer, taps, target.width, target.vocab_size, norm_output=True)
    return LoadedHead(design, read_weights(design, tensors, f"the next-token head in {path}"))


def _from_folder(path: Path) -> dict[str, Tensor]:
    """The head is translated as a model with one layer of full attention."""
    folder = open_folder(path, own_adapter=True)
    if not (tensors := _under("mtp.", folder.tensors) | _under("model.mtp.", folder.tensors)):
        return {}
    own = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "tie_word_embeddings": True}
    settings = folder.metadata | own | {"text_config": (folder.metadata.get("text_config") or {}) | own}
    head = replace(folder, metadata=settings, tensors=renamed(tensors, _IN_A_FOLDER))
    return updated(translated(head, str(path))).tensors


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
