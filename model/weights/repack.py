"""Turns a tensor's quantized blocks into the fields of `layouts`, a few panels at a time.

Each field is first gathered as `[index in the block, panels, blocks, 16]`, so that all the arithmetic runs on long
contiguous vectors of whole words.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Shaped, UInt8, UInt16, UInt32

from jitney.model.weights.layouts import BLOCK, PANEL

_SIGN = 0x8000  # of a float16


class Fields(NamedTuple):
    """The leading axes of each field, flattened, are in the order that `layouts` gives for one of GGUF's blocks."""

    codes: Shaped[np.ndarray, "... panels blocks PANEL"]
    scales: Shaped[np.ndarray, "... panels blocks PANEL"]
    subscales: UInt8[np.ndarray, "... panels blocks PANEL"] | None = None  # two's complement


@dataclass(frozen=True)
class Blocks:
    """GGUF's blocks for whole panels. Positions and sizes within a block are in bytes."""

    data: UInt8[np.ndarray, "panels PANEL blocks bytes"]

    def view(self, at: int, size: int, dtype: type) -> Shaped[np.ndarray, "_ panels blocks PANEL"]:
        return self.data[..., at : at + size].view(dtype).transpose(3, 0, 2, 1)

    def halves(self, at: int, count: int = 1) -> UInt16[np.ndarray, "count panels blocks PANEL"]:
        return self.view(at, 2 * count, np.uint16).copy()

    def words(self, at: int, size: int) -> UInt32[np.ndarray, "_ panels blocks PANEL"]:
        return self.view(at, size, np.uint32).copy()

    def octets(self, at: int, size: int) -> UInt8[np.ndarray, "size panels blocks PANEL"]:
        return _split(self.words(at, size), 8, axis=1).reshape(size, *self.lanes)

    def plane(self, at: int, size: int, bits: int, run: int) -> UInt32[np.ndarray, "_ bits panels blocks PANEL"]:
        """A plane that GGUF stores in runs of `run` bytes, in which byte i holds columns i, i + run, i + 2 run...

        Ours has consecutive quads in one word, so each square of `bits`-wide cells, across as many words as a byte
        has cells, is transposed: by swapping off-diagonal halves, then quarters (Warren, Hacker's Delight, 7-3).
        """
        words = self.words(at, size)
        for width, mask in ((4, 0x0F0F0F0F), (2, 0x33333333), (1, 0x55555555)):
            if width >= bits:
                first, second = words.reshape(-1, 2, width // bits * words[0].size).swapaxes(0, 1)
                change = first >> width
                change ^= second
                change &= mask
                second ^= change
                change <<= width
                first ^= change
        squares = words.reshape(size // run, -1, 8 // bits, words[0].size)
        return squares.swapaxes(1, 2).reshape(size * 8 // bits // BLOCK, bits, *self.lanes)

    @property
    def lanes(self) -> tuple[int, int, int]:
        return self.data.shape[0], self.data.shape[2], PANEL


def _split(values: np.ndarray, bits: int, axis: int) -> UInt8[np.ndarray, "..."]:
    """The `bits`-wide cells of each value, lowest first, along a new `axis`."""
    cells = [(values >> shift).astype(np.uint8) for shift in range(0, 8 * values.itemsize, bits)]
    return np.stack(cells, axis) & ((1 << bits) - 1)


def _q8_0(blocks: Blocks) -> Fields:
    return Fields(Blocks(blocks.data ^ 0x80).view(2, 32, np.uint32), blocks.view(0, 2, np.uint16))


def _q4(terms: int, blocks: Blocks) -> Fields:
    return Fields(blocks.plane(2 * terms, 16, bits=4, run=16), blocks.halves(0, terms))


def _q5(terms: int, blocks: Blocks) -> Fields:
    # Bit 4 j + c of GGUF's word moves to bit j of byte c.
    columns = np.arange(4, dtype=np.uint32).reshape(4, 1, 1, 1)
    high = (blocks.words(2 * terms, 4) >> columns) & 0x11111111
    for shift, mask in ((3, 0x03030303), (6, 0x000F000F), (12, 0xFF)):
        high |= high >> shift
        high &= mask
    high = np.bitwise_or.reduce(high << 8 * columns, keepdims=True)
    low = blocks.plane(2 * terms + 4, 16, bits=4, run=16)[0]
    return Fields(np.concatenate([low, high]), blocks.halves(0, terms))


def _scale_and_minimum(blocks: Blocks, at: int) -> UInt16[np.ndarray, "2 panels blocks PANEL"]:
    """K-quants subtract their minimum, and the layouts add theirs."""
    scales = blocks.halves(at, 2)
    scales[1] ^= _SIGN
    return scales


def _six_bit_pairs(blocks: Blocks) -> UInt8[np.ndarray, "8 2 panels blocks PANEL"]:
    """The sub-scales and sub-minimums of Q4_K and Q5_K."""
    octets = blocks.octets(4, 12)
    first = octets[:8].reshape(2, 4, *blocks.lanes)
    last = _split(octets[8:], 4, axis=0) | (first >> 6 << 4)
    return np.concatenate([first & 63, last], axis=1).swapaxes(0, 1)


def _q2_k(blocks: Blocks) -> Fields:
    subscales = _split(blocks.octets(0, 16), 4, axis=1)
    return Fields(blocks.plane(16, 64, bits=2, run=32), _scale_and_minimum(blocks, 80), subscales)


def _q3_k(blocks: Blocks) -> Fields:
    codes = np.concatenate([blocks.plane(32, 64, bits=2, run=32), blocks.plane(0, 32, bits=1, run=32)], axis=1)
    low = _split(blocks.octets(96, 8), 4, axis=0).reshape(16, *blocks.lanes)
    high = _split(blocks.octets(104, 4), 2, axis=0).reshape(low.shape)
    return Fields(codes, blocks.halves(108), (low | high << 4) - 32)


def _q4_k(blocks: Blocks) -> Fields:
    return Fields(blocks.plane(16, 128, bits=4, run=32), _scale_and_minimum(blocks, 0), _six_bit_pairs(blocks))


def _q5_k(blocks: Blocks) -> Fields:
    codes = np.concatenate([blocks.plane(48, 128, bits=4, run=32), blocks.plane(16, 32, bits=1, run=32)], axis=1)
    return Fields(codes, _scale_and_minimum(blocks, 0), _six_bit_pairs(blocks))


def _q6_k(blocks: Blocks) -> Fields:
    codes = np.concatenate([blocks.plane(0, 128, bits=4, run=64), blocks.plane(128, 64, bits=2, run=32)], axis=1)
    return Fields(codes, blocks.halves(208), blocks.octets(192, 16))


def _iq4_xs(blocks: Blocks) -> Fields:
    low = _split(blocks.octets(4, 4), 4, axis=1).reshape(8, *blocks.lanes)
    high = _split(blocks.halves(2)[0], 2, axis=0)
    return Fields(blocks.plane(8, 128, bits=4, run=16), blocks.halves(0), (low | high << 4) - 32)


def _mxfp4(blocks: Blocks) -> Fields:
    return Fields(blocks.plane(1, 16, bits=4, run=16), blocks.view(0, 1, np.uint8))


def _int4(blocks: Blocks) -> Fields:
    return Fields(blocks.plane(4, 16, bits=4, run=16), blocks.view(0, 4, np.uint32))


def int4_as_q4_0(blocks: Blocks) -> Fields | None:
    """None unless every zero point is 8 and every scale a float16, as in symmetric GPTQ."""
    words = blocks.words(0, 4)
    scales = np.where(words == 0, 0, words ^ 8).view(np.float32)  # rows of padding are all zeros
    with np.errstate(over="ignore"):
        halves = scales.astype(np.float16)
    return Fields(blocks.plane(4, 16, bits=4, run=16), halves) if (halves == scales).all() else None


def _fp8(blocks: Blocks) -> Fields:
    scales, sizes = blocks.view(0, 4, np.float32), blocks.data[..., 4:] & 0x7F
    if sizes.max() == 0x7F:
        # The back ends read E4M3's NaN as a number, so the scale carries it.
        scales = np.where((sizes == 0x7F).any(-1).swapaxes(1, 2), np.float32(np.nan), scales)
    return Fields(blocks.view(4, 32, np.uint8), scales)


REPACKERS: dict[str, Callable[[Blocks], Fields]] = {
    "Q8_0": _q8_0,
    "Q4_0": partial(_q4, 1),
    "Q4_1": partial(_q4, 2),
    "Q5_0": partial(_q5, 1),
    "Q5_1": partial(_q5, 2),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": partial(_q4, 1),
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
    "INT4": _int4,
    "FP8": _fp8,
}
