// Reads a packed matrix, a vector of output rows at a time.
#pragma once

#include "../kernels.h"
#include "simd.h"

namespace jitney::JITNEY_ISA {

// kLanes output rows of one panel.
struct Strip {
  const char *codes, *scales, *subscales;

  Strip() = default;

  // A strip past the last panel repeats that panel, so that a tile need not know where the matrix ends.
  INLINE Strip(const Matrix& m, int64_t first_row) {
    const int64_t panel = least(first_row / kPanel, m.panels - 1), lane = first_row % kPanel;
    codes = m.codes + panel * m.codes_stride + lane * (m.layout == kFP8 ? 1 : m.layout == kF16 ? 2 : 4);
    scales = m.scales_stride ? m.scales + panel * m.scales_stride + lane * kLayouts[m.layout].scale_width() : nullptr;
    subscales = m.subscales_stride ? m.subscales + panel * m.subscales_stride + lane : nullptr;
  }

  INLINE Words word(int64_t index) const { return load<Words>(codes + index * kPanel * 4); }

  // One column of a float layout. An FP8 code is read as a float16, which makes it 256 times too small.
  template <int kLayout>
  INLINE Floats column(int64_t k) const {
    if constexpr (kLayout == kF32) return (Floats)word(k);
    if constexpr (kLayout == kF16) return from_halves(load<Halves>(codes + k * kPanel * 2));
    if constexpr (kLayout == kFP8) return from_halves(load_bytes_as_halves(codes + k * kPanel) << 7 & 0xbfff);
    return (Floats)(k & 1 ? word(k >> 1) & 0xffff0000 : word(k >> 1) << 16);
  }

  // The codes of four consecutive columns, one in each byte.
  template <int kLayout>
  INLINE Words quad(int64_t block, int index) const {
    constexpr Layout layout = kLayouts[kLayout];
    const int64_t first = block * layout.bits();
    if constexpr (layout.low == 8) return word(first + index);
    Words code = plane(first, layout.low, index, 0);
    if constexpr (layout.high) code |= plane(first + layout.low, layout.high, index, layout.low);
    if constexpr (layout.codebook != kNone) code = look_up(kCodebooks[layout.codebook], code);
    return code;
  }

  // A group's step (term 0) or minimum (term 1).
  template <int kLayout>
  INLINE Floats step(uint64_t group, int term) const {
    constexpr Layout layout = kLayouts[kLayout];
    if constexpr (kLayout == kFP8) return load<Floats>(scales + group * kPanel * 4) * 256.0f;
    if constexpr (layout.scale == kExponent) {
      const Words exponent = (Words)load_bytes(scales + group * kPanel) & 255;
      return (Floats)(exponent << 23) * 0.5f;
    }
    if constexpr (layout.scale == kZeroed) {
      const Words both = load<Words>(scales + group * kPanel * 4);
      const Floats scale = (Floats)(both & ~255u);
      return term ? -scale * to_floats((Ints)(both & 255)) : scale;
    }
    const int64_t span = group / (layout.span / layout.group);
    const Floats scale = from_halves(load<Halves>(scales + (span * layout.terms() + term) * kPanel * 2));
    if constexpr (layout.span == kBlock) return scale;
    return scale * to_floats(load_bytes(subscales + (group * layout.terms() + term) * kPanel));
  }

 private:
  INLINE Words plane(int64_t first, int bits, int index, int to) const {
    const int from = index * bits % 8;
    const Words packed = word(first + index * bits / 8);
    return (from >= to ? packed >> (from - to) : packed << (to - from)) & (0x01010101u * ((1u << bits) - 1) << to);
  }
};

// Calls `take(column, values)` with the exact values of the columns from `begin`, a block's start, to `end`.
template <int kLayout, typename Take>
INLINE void unpack(const Strip& strip, int64_t begin, int64_t end, const Take& take) {
  constexpr Layout layout = kLayouts[kLayout];
  if constexpr (layout.bits() == 0) {
    int64_t k = begin & -2;
    for (; k + 1 < end; k += 2) take(k, strip.column<kLayout>(k)), take(k + 1, strip.column<kLayout>(k + 1));
    if (k < end) take(k, strip.column<kLayout>(k));
  } else if constexpr (kLayout == kFP8) {
    for (int64_t block = begin / kBlock; block < end / kBlock; ++block) {
      const Floats step = strip.step<kLayout>(block, 0);
      for (int64_t k = block * kBlock; k < (block + 1) * kBlock; ++k) take(k, strip.column<kLayout>(k) * step);
    }
  } else {
    for (int64_t block = begin / kBlock; block < end / kBlock; ++block) {
      UNROLL for (int part = 0; part < kBlock / layout.group; ++part) {
        const int64_t group = block * (kBlock / layout.group) + part;
        const Floats step = strip.step<kLayout>(group, 0);
        const Floats offset = layout.minimum ? strip.step<kLayout>(group, 1) : step * float(-layout.zero);
        UNROLL for (int index = part * layout.group / 4; index < (part + 1) * layout.group / 4; ++index) {
          const Words quad = strip.quad<kLayout>(block, index);
          UNROLL for (int byte = 0; byte < 4; ++byte)
            take(block * kBlock + index * 4 + byte, fma(to_floats((Ints)(quad >> 8 * byte & 255)), step, offset));
        }
      }
    }
  }
}

template <int kLayout>
void unpack_row(const Matrix& m, int64_t row, float* out) {
  const int lane = row % kLanes;
  unpack<kLayout>(Strip(m, row - lane), 0, m.k, [&](int64_t k, Floats values) { out[k] = values[lane]; });
}

}  // namespace jitney::JITNEY_ISA
