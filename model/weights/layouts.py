"""The layouts of a weight matrix as it is loaded, which is how a CPU reads it. `slabs` has those of other devices.

A matrix `[N, K]` is cut into panels of 16 output rows (the last padded with zeros). Within a panel the row is the
fastest axis, so a vector lane holds one output and each output has one summation order. Per panel:

| Kind | `codes` | `scales` | `subscales` (int8) |
|---|---|---|---|
| f32 | float32 `[K, 16]` | | |
| f16 | uint16 `[K, 16]` | | |
| bf16 | uint32 `[ceil(K / 2), 16]`, the even column in the low half | | |
| integer | uint32 `[K / 32, bits, 16]` | `[K / span, terms, 16]` | `[K / group, terms, 16]` if `span` is 256 |
| FP8 | uint8 `[K, 16]`, in E4M3 | `[K / 32, 16]` | |

Those axes are stored flattened into one. `terms` is 2 with a minimum and otherwise 1. An integer weight is
`(code - zero) * step[0] + step[1]`, where `step = scale * subscale` and `step[1]` is absent without a minimum. With a
`codebook` the code is first replaced by its entry there. An FP8 weight is `code * scale`. A scale is stored as:

| `scale` | Type | Meaning |
|---|---|---|
| half | uint16 | the bits of a float16 |
| single | float32 | |
| exponent | uint8 | `2 ** (byte - 128)` |
| zeroed | uint32, for both terms | a float32 whose lowest byte is `zero`; the minimum is `-zero * scale` |

The 32 codes of a block form 8 quads of 4 consecutive columns, one byte of a word each (lowest first). A code is split
into bit planes, low plane first. A plane of `b` bits takes `b` words, and holds quad `j` in word `j * b // 8`, shifted
left by `j * b % 8` within each byte.

`native/layouts.h` states the same table for the kernels.
"""

from dataclasses import dataclass
from typing import Literal

PANEL = 16
BLOCK = 32
# The sixteen levels of IQ4_NL and IQ4_XS, plus 128 so that every code is unsigned.
_NONLINEAR = (1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241)
# Those of MXFP4, doubled, plus 12.
_E2M1 = (12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0)


@dataclass(frozen=True)
class Layout:
    name: str
    planes: tuple[int, ...] = ()  # bits in each plane; empty for the plain floats
    zero: int = 0
    group: int = BLOCK  # columns that share a step
    span: int = BLOCK  # columns that share a scale
    minimum: bool = False
    codebook: tuple[int, ...] = ()
    scale: Literal["half", "single", "exponent", "zeroed"] = "half"
    floating: bool = False  # the codes are floats themselves

    @property
    def bits(self) -> int:
        return sum(self.planes)

    @property
    def terms(self) -> int:
        return 2 if self.minimum else 1


# Keyed by the name of a tensor's type. The kernels know a layout by its position here.
LAYOUTS = {
    layout.name: layout
    for layout in (
        Layout("F32"),
        Layout("F16"),
        Layout("BF16"),
        Layout("Q8_0", (8,), zero=128),
        Layout("Q4_0", (4,), zero=8),
        Layout("Q4_1", (4,), minimum=True),
        Layout("Q5_0", (4, 1), zero=16),
        Layout("Q5_1", (4, 1), minimum=True),
        Layout("Q2_K", (2,), group=16, span=256, minimum=True),
        Layout("Q3_K", (2, 1), zero=4, group=16, span=256),
        Layout("Q4_K", (4,), span=256, minimum=True),
        Layout("Q5_K", (4, 1), span=256, minimum=True),
        Layout("Q6_K", (4, 2), zero=32, group=16, span=256),
        Layout("IQ4_NL", (4,), zero=128, codebook=_NONLINEAR),
        Layout("IQ4_XS", (4,), zero=128, span=256, codebook=_NONLINEAR),
        Layout("MXFP4", (4,), zero=12, codebook=_E2M1, scale="exponent"),
        Layout("INT4", (4,), minimum=True, scale="zeroed"),
        Layout("FP8", (8,), scale="single", floating=True),
    )
}
