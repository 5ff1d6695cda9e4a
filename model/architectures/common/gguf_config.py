"""Reads the GGUF metadata that most architectures have, with llama.cpp's defaults."""

from collections.abc import Mapping
from typing import get_args

import numpy as np

from jitney.model.config import Config, LayerKind
from jitney.model.errors import JitneyError
from jitney.model.files.checkpoint import Tensor
from jitney.model.ops.base import Activation
from jitney.model.rope import Rope, Yarn, yarn_gain
from jitney.model.settings import Settings

MAX_LAYERS = 4096
MAX_HEAD_SIZE = 4096
# Settings that GGUF has no key for are stored under this prefix, after the architecture's.
OWN = "jitney."
LLAMA3_DIVISORS = "rope_freqs.weight"
SHORT_DIVISORS, LONG_DIVISORS = "rope_factors_short.weight", "rope_factors_long.weight"

# Settings that change the output and are not implemented, with the value at which each does nothing.
_NEUTRAL = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attention.scale": 0,
    "attention.temperature_scale": 0,
    "attn_logit_softcapping": 0,
    "embedding_scale": 1,
    "expert_shared_count": 0,
    "logit_scale": 1,
    "residual_scale": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
}
# Settings that the tensors' shapes repeat, or that a text forward does not depend on.
_INFORMATIVE = (
    "expert_shared_feed_forward_length",
    "feed_forward_length",
    "pooling_type",
    "rope.scaling.finetuned",
    "tensor_data_layout",
    "use_parallel_residual",  # GPT-NeoX's alone, but older converters wrote it as true for Qwen1.5 and others too
    "vocab_size",
)


def read_config(
    settings: Settings,
    tensors: Mapping[str, Tensor],
    *,
    activation: Activation = "silu",
    centred_norms: bool = False,
    rotary: bool = True,
    interleaved: bool = False,
    experts: bool = False,
    sliding_period: int = 0,
) -> Config:
    """With a window, the last layer of every `sliding_period` is global. If that is 0, every layer slides."""
    for key, neutral in (_NEUTRAL if experts else {**_NEUTRAL, "expert_count": 0}).items():
        settings.only(key, neutral)
    for key in _INFORMATIVE:
        settings.raw(key)

    width, heads = settings.integer("embedding_length"), settings.integer("attention.head_count")
    kv_heads = settings.integer("attention.head_count_kv", heads)
    if heads % kv_heads:
        raise settings.refusal("attention.head_count_kv", f"which does not divide the {heads} query heads")
    head_size = settings.integer("attention.key_length", width // heads, high=MAX_HEAD_SIZE)
    settings.only("attention.value_length", head_size)
    context, window = settings.integer("context_length"), settings.integer("attention.sliding_window", 0, low=0)
    if window >= context and not sliding_period:  # as in the files of Phi-3.5 and Phi-4-mini
        window = 0
    kinds = _attention_kinds(settings, window, sliding_period)
    return Config(
        architecture=settings.prefix.removesuffix("."),
        vocab_size=_vocab_size(settings, tensors),
        context_length=context,
        width=width,
        layer_kinds=kinds,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        attention_scale=settings.number(OWN + "attention_scale", head_size**-0.5),
        ffn_width=settings.integer("expert_feed_forward_length" if experts else "feed_forward_length"),
        activation=settings.choice(OWN + "activation", get_args(Activation), activation),
        epsilon=settings.number(f"attention.layer_norm_{'' if centred_norms else 'rms_'}epsilon"),
        centred_norms=centred_norms,
        rope=_rope(settings, tensors, head_size, context, interleaved) if rotary else None,
        window=window if "sliding_attention" in kinds else 0,
        logit_cap=settings.number("final_logit_softcapping", 0, low=0),
    )


def periodic(layers: int, period: int) -> list[bool]:
    """True for all but the last layer of each period."""
    return [not period or (layer + 1) % period != 0 for layer in range(layers)]


def _attention_kinds(settings: Settings, window: int, period: int) -> tuple[LayerKind, ...]:
    blocks = settings.integer("block_count", high=MAX_LAYERS)
    layers = blocks - settings.integer("nextn_predict_layers", 0, low=0, high=blocks - 1)
    key = "attention.sliding_window_pattern"
    if isinstance(settings.raw(key), list):
        sliding = settings.choices(key, (True, False), layers)
    else:
        sliding = periodic(layers, settings.integer(key, period, low=0))
    return tuple("sliding_attention" if window and slides else "attention" for slides in sliding)


def _vocab_size(settings: Settings, tensors: Mapping[str, Tensor]) -> int:
    table = tensors.get("token_embd.weight")
    if table is None:
        raise JitneyError(
            f"{settings.source} lacks the tensor token_embd.weight" + ("" if tensors else ": it has no weights")
        )
    if len(table.shape) != 2 or not table.shape[0]:
        raise JitneyError(f"{settings.source}: token_embd.weight has shape {table.shape}, but must be a matrix")
    return table.shape[0]


def _rope(settings: Settings, tensors: Mapping[str, Tensor], head_size: int, context: int, interleaved: bool) -> Rope:
    size = settings.integer("rope.dimension_count", head_size, low=2, high=head_size)
    if size % 2:
        raise settings.refusal("rope.dimension_count", f"but the rotated size, {size}, must be even")
    kind = settings.choice("rope.scaling.type", ("none", "linear", "yarn", "longrope"), "linear")
    legacy = settings.number("rope.scale_linear", 0, low=0)
    factor = settings.number("rope.scaling.factor", legacy, low=0) or 1.0
    gain, yarn = settings.number("rope.scaling.attn_factor", 1), None
    if kind == "yarn":
        gain *= settings.number("rope.scaling.yarn_attn_factor", yarn_gain(factor))
        fast, slow = (
            settings.number("rope.scaling.yarn_beta_fast", 32),
            settings.number("rope.scaling.yarn_beta_slow", 1),
        )
        yarn = Yarn(fast, slow, settings.flag(OWN + "yarn_truncate", True))

    def divisors(name: str) -> tuple[float, ...]:
        if name not in tensors or tensors[name].shape != (size // 2,):
            raise JitneyError(f"{settings.source} needs a tensor {name} of shape ({size // 2},)")
        values = tensors[name].dense()
        if not (np.isfinite(values) & (values > 0)).all():
            raise JitneyError(f"{settings.source}: {name} must hold positive numbers")
        return tuple(values.tolist())

    short: tuple[float, ...] = ()
    long: tuple[float, ...] = ()
    if kind == "longrope" or SHORT_DIVISORS in tensors or LONG_DIVISORS in tensors:
        short, long = divisors(SHORT_DIVISORS), divisors(LONG_DIVISORS)
    elif LLAMA3_DIVISORS in tensors:
        short = divisors(LLAMA3_DIVISORS)
    return Rope(
        size=size,
        base=rope_base(settings, "rope.freq_base"),
        interleaved=interleaved,
        original_context=settings.integer("rope.scaling.original_context_length", 0, low=0) or context,
        factor=factor if kind in ("linear", "yarn") else 1.0,
        yarn=yarn,
        gain=gain,
        divisors=short,
        long_divisors=long,
    )


def rope_base(settings: Settings, key: str) -> float:
    return settings.number(key, 10000, low=1.001)


def rope_tensors(rope: Rope | None) -> dict[str, tuple[float, ...]]:
    """The tensors that `rope` was read from. They are constants, so they stay out of the weight tree."""
    if rope and rope.long_divisors:
        return {SHORT_DIVISORS: rope.divisors, LONG_DIVISORS: rope.long_divisors}
    return {LLAMA3_DIVISORS: rope.divisors} if rope and rope.divisors else {}
