"""Reads the rope settings of GGUF metadata, with llama.cpp's defaults."""

from collections.abc import Mapping

import numpy as np

from jitney.model.config import Config
from jitney.model.errors import JitneyError
from jitney.model.files.checkpoint import Tensor
from jitney.model.metadata import Metadata
from jitney.model.rope import Rope, Yarn, yarn_gain

# Settings that GGUF has no key for are stored under this prefix, after the architecture's.
OWN = "jitney."
LLAMA3_DIVISORS = "rope_freqs.weight"
SHORT_DIVISORS, LONG_DIVISORS = "rope_factors_short.weight", "rope_factors_long.weight"


def read_rope(
    file: Metadata,
    tensors: Mapping[str, Tensor],
    head_size: int,
    *,
    gain: float | None = None,
    truncate: bool = True,
) -> Rope:
    """`gain` and `truncate` are the architecture's own defaults for YaRN."""
    size = rope_size(file, "rope.dimension_count", head_size)
    kind = file.choice("rope.scaling.type", ("none", "linear", "yarn", "longrope"), "linear")
    factor, total_gain, yarn = scaling_factor(file), file.number("rope.scaling.attn_factor", 1), None
    if kind == "yarn":
        total_gain *= file.number("rope.scaling.yarn_attn_factor", gain or yarn_gain(factor))
        fast, slow = file.number("rope.scaling.yarn_beta_fast", 32), file.number("rope.scaling.yarn_beta_slow", 1)
        yarn = Yarn(fast, slow, file.flag(OWN + "yarn_truncate", truncate))

    def divisors(name: str) -> tuple[float, ...]:
        if name not in tensors or tensors[name].shape != (size // 2,):
            raise JitneyError(f"{file.source} needs a tensor {name} of shape ({size // 2},)")
        values = tensors[name].dense()
        if not (np.isfinite(values) & (values > 0)).all():
            raise JitneyError(f"{file.source}: {name} must hold positive numbers")
        return tuple(values.tolist())

    short: tuple[float, ...] = ()
    long: tuple[float, ...] = ()
    if kind == "longrope" or SHORT_DIVISORS in tensors or LONG_DIVISORS in tensors:
        short, long = divisors(SHORT_DIVISORS), divisors(LONG_DIVISORS)
    elif LLAMA3_DIVISORS in tensors:
        short = divisors(LLAMA3_DIVISORS)
    original = file.integer("rope.scaling.original_context_length", 0, low=0) or file.integer("context_length")
    return Rope(
        size=size,
        base=rope_base(file, "rope.freq_base"),
        original_context=original,
        factor=factor if kind in ("linear", "yarn") else 1.0,
        yarn=yarn,
        gain=total_gain,
        divisors=short,
        long_divisors=long,
    )


def sliding_rope(file: Metadata, size: int, base: float = 10000) -> Rope:
    """The rope of sliding layers that have their own. It is never scaled."""
    return Rope(size, rope_base(file, "rope.freq_base_swa", base), file.integer("context_length"))


def scaling_factor(file: Metadata) -> float:
    return file.number("rope.scaling.factor", file.number("rope.scale_linear", 0, low=0), low=0) or 1.0


def rope_size(file: Metadata, key: str, head_size: int) -> int:
    size = file.integer(key, head_size, low=2, high=head_size)
    if size % 2:
        raise file.refusal(key, f"but the rotated size, {size}, must be even")
    return size


def rope_base(file: Metadata, key: str, default: float = 10000) -> float:
    return file.number(key, default, low=1.001)


def rope_tensors(config: Config) -> dict[str, tuple[float, ...]]:
    """The tensors that the ropes were read from. They are constants, so they stay out of the weight tree."""
    for rope in config.ropes:
        if rope.long_divisors:
            return {SHORT_DIVISORS: rope.divisors, LONG_DIVISORS: rope.long_divisors}
        if rope.divisors:
            return {LLAMA3_DIVISORS: rope.divisors}
    return {}
