"""The settings of the compressed-tensors format, for FP8 and packed 4-bit integers."""

from jitney.model.files.checkpoint import Tensor
from jitney.model.files.quantized import fp8, int4
from jitney.model.files.quantized.parts import Parts, ignore, refuse_unread, section
from jitney.model.metadata import Metadata

_FORMATS = ("float-quantized", "naive-quantized", "pack-quantized", "mixed-precision")
# These say how the codes were found, or what the arrays themselves show.
_WEIGHTS_WITHOUT_EFFECT = ("actorder", "observer", "observer_kwargs", "scale_dtype", "zp_dtype")


def matrices(options: Metadata, parts: Parts) -> list[Tensor]:
    options.choice("format", _FORMATS)
    options.choice("quantization_status", ["compressed", "frozen"], "compressed")
    section(options, "sparsity_config").choice("format", ["dense"], "dense")
    ignore(options, "ignore", "version", "global_compression_ratio")
    if "kv_cache_scheme" in options:
        parts.leave_unrounded("kv_cache_scheme", "keys and values")

    tiles: list[fp8.Tile] = []
    sizes: list[int | None] = []
    groups = section(options, "config_groups")
    for name in groups.unread():
        group = section(groups, name)
        group.choice("format", _FORMATS, _FORMATS[0])
        for key in ("input_activations", "output_activations"):
            if key in group:
                parts.leave_unrounded(key, "activations")
        if "weights" in group:
            _read_weights(section(group, "weights"), tiles, sizes)
        ignore(group, "targets")
        refuse_unread(group)
    parts.drop(*(f".{what}_{part}" for what in ("input", "output", "q", "k", "v") for part in ("scale", "zero_point")))
    packed = [int4.packed_matrix(parts, module, sizes) for module in parts.stems(".weight_packed")]
    return packed + fp8.matrices(parts, tiles)


def _read_weights(weights: Metadata, tiles: list[fp8.Tile], sizes: list[int | None]) -> None:
    """Adds what shares a scale to `tiles` for FP8, or to `sizes` for integers."""
    if weights.choice("type", ["float", "int"], "int") == "int":
        weights.choice("num_bits", [4], 8)
        weights.flag("symmetric", True)
        strategy = weights.choice("strategy", ["group", "channel"], "group")
        sizes.append(int4.group_size(weights) if strategy == "group" else None)
    else:
        weights.choice("num_bits", [8], 8)
        weights.only("symmetric", True)
        strategy = weights.choice("strategy", ["tensor", "channel", "block", "group"], "tensor")
        if strategy in ("block", "group"):
            by_block = strategy == "block"
            tiles.append(fp8.tile_at(weights, "block_structure") if by_block else (1, weights.integer("group_size")))
    ignore(weights, "group_size", *_WEIGHTS_WITHOUT_EFFECT)
    refuse_unread(weights)
