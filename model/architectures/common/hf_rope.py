"""Translates the rope settings of a `config.json`."""

import math

import numpy as np

from jitney.model.architectures.common import gguf_rope
from jitney.model.architectures.common.translation import Translation, constant
from jitney.model.metadata import Metadata
from jitney.model.rope import spans_of, yarn_gain

_INFORMATIVE = ("type", "original_max_position_embeddings", "max_position_embeddings", "finetuned", "mrope_interleaved")


def rope_settings(hf: Metadata, own: dict | None = None) -> Metadata:
    """One table for both layouts: transformers 5 nests what transformers 4 keeps at the top and in `rope_scaling`."""
    values = {key: hf.raw(key) for key in ("rope_theta", "partial_rotary_factor")}
    values |= (hf.section("rope_scaling") or hf.section("rope_parameters")) if own is None else own
    values.setdefault("rope_type", values.get("type"))
    if "original_max_position_embeddings" in hf:
        values["original_max_position_embeddings"] = hf.raw("original_max_position_embeddings")
    return Metadata(values, f"{hf.source} (rope settings)")


def layer_ropes(hf: Metadata, sliding_base: object) -> tuple[Metadata, float]:
    """The rope of the global layers, and the base of the sliding ones, whose rope is never scaled."""
    ropes = Metadata(hf.section("rope_parameters"), hf.source)
    if "rope_type" in ropes:  # releases of transformers disagree on which layers that would be for
        raise hf.refusal("rope_parameters", "but must have one entry for full_attention and one for sliding_attention")
    sliding = rope_settings(hf, {"rope_theta": sliding_base} | ropes.section("sliding_attention"))
    sliding.only("rope_type", "default")
    sliding.only("partial_rotary_factor", 1)
    full = rope_settings(hf, ropes.section("full_attention") | hf.section("rope_scaling"))
    return full, gguf_rope.rope_base(sliding, "rope_theta")


def translate_rope(
    model: Translation, rope: Metadata, *, partial: bool = False, size: int = 0, gain: float | None = None
) -> None:
    """`size` is the rotated size where it is not the head's, and `gain` is what GGUF implies for YaRN, if unusual."""
    metadata, head_size = model.metadata, size or model.metadata["attention.key_length"]
    if not partial:
        rope.only("partial_rotary_factor", 1)
    share = rope.raw("partial_rotary_factor") or 1
    if rope.number("partial_rotary_factor", 1) > 1:
        raise rope.refusal("partial_rotary_factor", "but must be at most 1")
    metadata["rope.dimension_count"] = int(head_size * share)
    metadata["rope.freq_base"] = gguf_rope.rope_base(rope, "rope_theta")
    kind = rope.choice("rope_type", ("default", *_SCALINGS), "default")
    if kind != "default":
        _SCALINGS[kind](
            model, rope, rope.integer("original_max_position_embeddings", metadata["context_length"], low=2)
        )
    if kind == "yarn":
        _yarn_gain(model, rope, gain)
    if unknown := [key for key in rope.unread() if key not in _INFORMATIVE and rope.raw(key) is not None]:
        model.notices.append(
            f"as in transformers, these rope settings are not applied: {', '.join(map(repr, unknown))}"
        )


def _linear(model: Translation, rope: Metadata, original: int) -> None:
    model.metadata |= {"rope.scaling.type": "linear", "rope.scaling.factor": rope.number("factor")}


def _llama3(model: Translation, rope: Metadata, original: int) -> None:
    factor, low, high = (rope.number(key) for key in ("factor", "low_freq_factor", "high_freq_factor"))
    size, base = model.metadata["rope.dimension_count"], model.metadata["rope.freq_base"]
    model.add(constant(gguf_rope.LLAMA3_DIVISORS, llama3_divisors(size, base, original, factor, low, high)))


def llama3_divisors(size: int, base: float, original: int, factor: float, low: float, high: float) -> np.ndarray:
    turns = original / (2 * math.pi * spans_of(size, base).astype(np.float64))
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else 1.0 * (turns >= low)
    return 1 / ((1 - kept) / factor + kept)


def _yarn(model: Translation, rope: Metadata, original: int) -> None:
    metadata = model.metadata
    factor = rope.number("factor", metadata["context_length"] / original)
    metadata |= {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": original,
    }
    for key, usual in (("beta_fast", 32), ("beta_slow", 1)):
        if (turns := rope.number(key, 0, low=0)) not in (0, usual):
            metadata[f"rope.scaling.yarn_{key}"] = turns
    if not rope.flag("truncate", True):
        metadata[gguf_rope.OWN + "yarn_truncate"] = False


def _yarn_gain(model: Translation, rope: Metadata, implied: float | None) -> None:
    factor = model.metadata["rope.scaling.factor"]
    over, under = (rope.number(key, 0, low=0) for key in ("mscale", "mscale_all_dim"))
    usual = yarn_gain(factor, over) / yarn_gain(factor, under) if over and under else yarn_gain(factor)
    if (gain := rope.number("attention_factor", usual)) != float(np.float32(implied or yarn_gain(factor))):
        model.metadata["rope.scaling.yarn_attn_factor"] = gain


def _longrope(model: Translation, rope: Metadata, original: int) -> None:
    for key in ("short_mscale", "long_mscale"):
        rope.only(key, None)
    factor = max(1, rope.number("factor", model.metadata["context_length"] / original))
    gain = rope.number("attention_factor", math.sqrt(1 + math.log(factor) / math.log(original)))
    model.metadata |= {"rope.scaling.original_context_length": original, "rope.scaling.attn_factor": gain}
    for name, key in ((gguf_rope.SHORT_DIVISORS, "short_factor"), (gguf_rope.LONG_DIVISORS, "long_factor")):
        model.add(constant(name, rope.numbers(key, model.metadata["rope.dimension_count"] // 2)))


_SCALINGS = {"linear": _linear, "llama3": _llama3, "yarn": _yarn, "longrope": _longrope}
