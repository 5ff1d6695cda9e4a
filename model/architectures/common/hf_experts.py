"""Translates the experts of a mixture, which checkpoints store singly, stacked, or with gate and up fused."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jitney.model.architectures.common.hyperparameters import MAX_EXPERTS
from jitney.model.architectures.common.translation import Shapes, Translation
from jitney.model.errors import JitneyError
from jitney.model.files.checkpoint import Tensor
from jitney.model.files.views import rearranged, stack

PARTS = ("gate", "up", "down")
RENAMES = {
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
}
_SINGLE = [f"mlp.experts.{{}}.{part}_proj.weight" for part in PARTS]


def translate_experts(model: Translation, *count_keys: str, chosen_key: str = "num_experts_per_tok") -> None:
    """The first of `count_keys` that the configuration has gives the number of experts."""
    hf = model.settings
    count = hf.integer(next((key for key in count_keys if key in hf), count_keys[-1]), high=MAX_EXPERTS)
    model.metadata |= {"expert_count": count, "expert_used_count": hf.integer(chosen_key)}
    stack_experts(model, _SINGLE, count)


def stack_experts(model: Translation, patterns: Sequence[str], count: int) -> None:
    """`patterns` are the names within a layer of a single expert's gate, up and down, with {} for its number."""
    for layer in model.layers():
        for part, pattern in zip(PARTS, patterns, strict=True):
            if layer + pattern.format(0) in model.tensors:
                names = [layer + pattern.format(expert) for expert in range(count)]
                model.add(_stacked(model, names, f"{layer}ffn_{part}_exps.weight"))


def split_fused_experts(model: Translation) -> None:
    for layer in model.layers():
        if fused := model.tensors.pop(f"{layer}ffn_gate_up_exps.weight", None):
            for which, part in enumerate(PARTS[:2]):
                model.add(replace(_half(fused, which), name=f"{layer}ffn_{part}_exps.weight"))


def singly(shapes: Shapes, patterns: Sequence[str] = _SINGLE) -> Shapes:
    """The shapes before `stack_experts`."""
    shapes = dict(shapes)
    for part, pattern in zip(PARTS, patterns, strict=True):
        for name in [name for name in shapes if name.endswith(f".ffn_{part}_exps.weight")]:
            count, *shape = shapes.pop(name)
            shapes |= {name.partition("ffn_")[0] + pattern.format(expert): tuple(shape) for expert in range(count)}
    return shapes


def fused(shapes: Shapes) -> Shapes:
    """The shapes with gate and up in one tensor."""
    shapes = {name: shape for name, shape in shapes.items() if ".ffn_up_exps." not in name}
    for name in [name for name in shapes if ".ffn_gate_exps." in name]:
        count, rows, *width = shapes.pop(name)
        shapes[name.replace("_gate_", "_gate_up_")] = count, 2 * rows, *width
    return shapes


def _half(fused: Tensor, which: int) -> Tensor:
    if len(fused.shape) != 3 or fused.shape[1] % 2:
        raise JitneyError(f"{fused.name} has shape {fused.shape}, but must be (experts, 2 * inner width, width)")
    count, rows, width = fused.shape
    return rearranged(fused, lambda both: np.split(both, 2, axis=1)[which], (count, rows // 2, width))


def _stacked(model: Translation, names: list[str], name: str) -> Tensor:
    if missing := [each for each in names if each not in model.tensors]:
        raise JitneyError(f"{model.settings.source} lacks the tensor {missing[0]}")
    return stack(name, [model.tensors.pop(each) for each in names])
