"""Reads an EAGLE-3 head, and checks it against its target."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType

from jitney.model.config import Config
from jitney.model.errors import JitneyError
from jitney.model.files.checkpoint import Tensor
from jitney.model.heads.eagle3_layouts import FLAGS, LAYERS, MOST_TAPS, StoredHead, open_eagle3
from jitney.model.heads.head import HeadConfig, LoadedHead, read_weights
from jitney.model.metadata import Metadata
from jitney.model.plan import configured


def read_eagle3(path: Path, target: Config) -> LoadedHead:
    """Refuses a head that was made for a target of another width, depth or vocabulary."""
    head, shape = open_eagle3(path), (target.vocab_size, 1)
    # A configuration takes its vocabulary's size from an embedding, which the head may lack.
    embedding = Tensor("token_embd.weight", shape, GGMLQuantizationType.F32, partial(np.zeros, shape, np.float32))
    tensors = head.checkpoint.tensors
    config, _, notices = configured(replace(head.checkpoint, tensors=tensors | {embedding.name: embedding}))
    if config.layers != 1:
        raise JitneyError(f"{path} is a head with {config.layers} layers, and only those with one are supported")
    outputs = target.vocab_size if head.ids is None else len(head.ids)
    _check_fit(head, config.width, outputs, target)

    taps = tuple(_stream_after(layers, target.layers) for layers in _layers(head.settings, target.layers))
    flags = {flag: head.settings.flag(flag, False) for flag in FLAGS}
    design = HeadConfig(HeadConfig.layer_of(config, eagle=True), taps, target.width, outputs, eagle=True, **flags)
    ids = None if head.ids is None else head.ids.astype(np.int32)
    return LoadedHead(design, read_weights(design, tensors, str(path)), ids, notices)


def _stream_after(layers: int, depth: int) -> str:
    """The tap of the residual stream after that many of a model's `depth` layers."""
    return f"blocks.{layers}.hook_resid_pre" if layers < depth else f"blocks.{depth - 1}.hook_resid_post"


def _check_fit(head: StoredHead, width: int, outputs: int, target: Config) -> None:
    settings, ids, path = head.settings, head.ids, head.settings.source
    for what, own, wanted in (
        ("width", settings.integer("target_hidden_size", width), target.width),
        ("vocabulary", settings.integer("vocab_size", target.vocab_size), target.vocab_size),
    ):
        if own != wanted:
            raise JitneyError(f"{path} is a head for a model whose {what} is {own:,}, but this one's is {wanted:,}")
    if settings.integer("draft_vocab_size", outputs) != outputs:
        raise settings.refusal("draft_vocab_size", f"but the head has {'no d2t' if ids is None else f'{outputs} ids'}")
    if ids is not None and not (len(set(ids)) == outputs and 0 <= ids.min() <= ids.max() < target.vocab_size):
        raise JitneyError(f"{path}: d2t must give distinct ids of the model's {target.vocab_size:,}")
    for end, fits in (("token_embd", True), ("output", ids is None)):
        if f"{end}.weight" not in head.checkpoint.tensors and not (fits and width == target.width):
            raise JitneyError(f"{path} has no {end}.weight, and the model's has another shape than it needs")


def _layers(settings: Metadata, depth: int) -> list[int]:
    """For each hidden state that the head reads, how many of the target's layers come before it."""
    key = next((key for key in (LAYERS, "target_layer_ids") if settings.raw(key) not in (None, [])), None)
    if key is None:
        if depth < 3:
            raise JitneyError(f"{settings.source} reads layers 2, L // 2 and L - 3, but this model has only {depth}")
        return [2, depth // 2, depth - 3]
    found = settings.raw(key)
    if not (isinstance(found, list) and len(found) <= MOST_TAPS):
        raise settings.refusal(key, f"but must be a list of up to {MOST_TAPS} layers")
    # vLLM and `speculators` name the layer that a state enters. SpecForge names the one that it leaves, under the same
    # key in `eagle_config`, so only the usual choice of layers tells the two apart: it begins 1, L // 2 - 1 there.
    leaves = key != LAYERS or (LAYERS in settings.section("eagle_config") and found[:2] == [1, depth // 2 - 1])
    return [layer + leaves for layer in settings.integers(key, len(found), range(depth + 1 - leaves))]
