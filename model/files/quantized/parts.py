"""What the quantization methods share: checked access to their arrays and settings, and rearranging 4-bit codes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import UInt8

from jitney.model.errors import JitneyError
from jitney.model.files.safetensors_file import StoredArray
from jitney.model.files.source import Region
from jitney.model.metadata import Metadata

FLOATS = ("F32", "F16", "BF16")


@dataclass
class Parts:
    """A folder's arrays. A method takes those that belong to it, and whatever is `left` must be a plain tensor."""

    left: dict[str, StoredArray]
    source: str
    notices: list[str] = field(default_factory=list)

    def stems(self, suffix: str) -> list[str]:
        return [name.removesuffix(suffix) for name in self.left if name.endswith(suffix)]

    def take(self, name: str, dtypes: Collection[str], shape: Sequence[int | None] | None = None) -> Region:
        """An axis of `shape` that is None may have any size."""
        if name not in self.left:
            raise JitneyError(f"{self.source} lacks the tensor {name}")
        dtype, region = self.left.pop(name)
        if dtype not in dtypes:
            raise self.fault(name, f"has dtype {dtype}, but quantization_config calls for {' or '.join(dtypes)}")
        if shape is not None and not (
            len(shape) == len(region.shape)
            and all(want in (None, have) for want, have in zip(shape, region.shape, strict=True))
        ):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise self.fault(name, f"has shape {region.shape}, but quantization_config calls for ({wanted})")
        return region

    def drop(self, *suffixes: str) -> None:
        self.left = {name: array for name, array in self.left.items() if not name.endswith(suffixes)}

    def fault(self, name: str, what: str) -> JitneyError:
        return JitneyError(f"{self.source}: tensor {name!r} {what}")

    def leave_unrounded(self, setting: str, what: str) -> None:
        """Rounding activations serves a GPU's 8-bit arithmetic, and is no part of the weights."""
        self.notices.append(f"{setting} in quantization_config rounds {what}; Jitney runs the weights without that")


def section(settings: Metadata, key: str) -> Metadata:
    """The object at `key`, whose messages give each setting's whole path."""
    prefix = f"{settings.prefix}{key}."
    return Metadata({prefix + name: value for name, value in settings.section(key).items()}, settings.source, prefix)


def ignore(options: Metadata, *keys: str) -> None:
    """For settings that leave the weights' values alone."""
    for key in keys:
        options.raw(key)


def refuse_unread(options: Metadata) -> None:
    """Refuses every setting that is switched on and has been neither read nor ignored."""
    for key in options.unread():
        if options.raw(key):
            raise options.refusal(key, "which is not supported")


def in_blocks(scales: np.ndarray, codes: UInt8[np.ndarray, "rows blocks _"]) -> UInt8[np.ndarray, "rows bytes"]:
    """Puts each block's scale, `[rows, blocks]`, before its codes."""
    leading = np.ascontiguousarray(scales)[..., None].view(np.uint8)
    return np.concatenate([leading, codes], axis=-1).reshape(len(codes), -1)


def in_halves(pairs: UInt8[np.ndarray, "rows K/2"]) -> UInt8[np.ndarray, "rows blocks 16"]:
    """From bytes that hold columns 2i and 2i + 1 to GGUF's, which hold columns i and i + 16 of a block."""
    words = np.ascontiguousarray(pairs).view(np.uint64).reshape(-1, 2)
    first, second, low = words[:, 0], words[:, 1], np.uint64(0x0F0F0F0F0F0F0F0F)
    even, odd = first & low | (second & low) << 4, first >> 4 & low | second & ~low
    woven = odd.view(np.uint8).astype(np.uint16) << 8 | even.view(np.uint8)
    return woven.view(np.uint8).reshape(len(pairs), -1, 16)
