"""What an architecture's file supplies."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jitney.model.architectures.common.hyperparameters import Hyperparameters
from jitney.model.architectures.common.translation import Shapes, Translation
from jitney.model.config import Config, LayerSpec


@dataclass(frozen=True)
class Fused:
    """Weights that GGUF stores as one tensor. Its rows are `groups` runs, each with a share of every part in turn."""

    name: str
    parts: tuple[str, ...]
    groups: int = 1


QKV = Fused("attn_qkv", ("attn_q", "attn_k", "attn_v"))


@dataclass(frozen=True)
class Architecture:
    name: str  # GGUF's general.architecture
    configure: Callable[[Hyperparameters], Config]
    # For each Hugging Face model_type, the values that transformers gives to settings that config.json leaves out.
    model_types: Mapping[str, Mapping[str, Any]]
    translate: Callable[[Translation], None]
    # Puts the rows and columns of Hugging Face's tensors in GGUF's order. It reads GGUF's metadata alone, since an
    # adapter goes through it too, over a model that may have no config.json.
    permute: Callable[[Translation], None] = lambda model: None
    # For saving a GGUF file as a folder: its config.json, and the shapes that its tensors have before `translate`.
    hf_settings: Callable[[Config], dict[str, Any]] | None = None
    hf_shapes: Callable[[Shapes], Shapes] = dict
    hf_layers: str = "model.layers"  # where transformers' module has its layers
    # Hugging Face's names within a layer, where they are not the usual ones.
    renames: Mapping[str, str] = field(default_factory=dict)
    fused: Callable[[LayerSpec], Sequence[Fused]] = lambda layer: ()
    # GGUF's names for weights, where they are not the module's name and ".weight" or ".bias".
    aliases: Mapping[str, str] = field(default_factory=dict)
    # Brings what older or other converters wrote to the form that `configure` reads.
    update: Callable[[Translation], None] = lambda model: None
    # The optional tensors and settings that llama.cpp applies for this architecture. It ignores or refuses the others.
    llama_cpp_reads: tuple[str, ...] = ()
    llama_cpp_differs: str = ""  # how it departs from transformers on every model of this architecture
