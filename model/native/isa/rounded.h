// Activations rounded to int8 in blocks of 32, for quantized weights. A block's dot product is an exact integer,
// whichever instruction finds it, and the blocks are scaled and added in order.
#pragma once

#include "tile.h"

namespace jitney::JITNEY_ISA {

// Prepared rows are [block][row] of these.
struct Rounded {
  int8_t codes[kBlock];
  float scale;
  // For each group, what the weights' offset contributes: the sum of the codes times `scale` where the layout has a
  // minimum, and otherwise times minus its zero. Under `corrects_pairs`, that is two sums of 16 bits.
  union {
    float scaled_sum;
    int32_t correction;
  } groups[2];
};

// Without a dot product, pairs of products are summed in 16 bits. This many such sums can be added before they could overflow;
// none at all for 8-bit weights, unless no pair of activations sums to more than 128.
constexpr int short_sums(const Layout& layout) { return 32767 / (layout.largest_code() * 127 * 2); }

#if defined(JITNEY_DOT)
constexpr bool bounds_pairs(const Layout&) { return false; }
constexpr bool corrects_pairs(const Layout&) { return false; }
#else
constexpr bool bounds_pairs(const Layout& layout) { return short_sums(layout) == 0; }
// Codes less their zero are half the size, so a whole group may fit if its sums start from the correction and wrap.
constexpr bool corrects_pairs(const Layout& layout) {
  return !layout.minimum && layout.largest_code() <= 2 * layout.zero && layout.zero * 127 * layout.group / 2 <= 32767;
}
#endif

// How many of a group's quads are summed in 16 bits at a time.
constexpr int short_chain(const Layout& layout) {
  const int quads = layout.group / 4, fit = short_sums(layout);
  return corrects_pairs(layout) || fit >= quads ? quads : fit >= 4 ? 4 : 1;
}

inline int64_t rounded_row_bytes(int64_t k) { return k / kBlock * sizeof(Rounded); }

template <int kLayout>
void prepare_rounded(const float* x, int64_t k, void* prepared, int row, int rows) {
  constexpr Layout layout = kLayouts[kLayout];
  typedef uint64_t Pairs __attribute__((vector_size(sizeof(Floats))));
  for (int64_t block = 0; block < k / kBlock; ++block, x += kBlock) {
    Floats reach{}, poison{};
    UNROLL for (int i = 0; i < kBlock; i += kLanes) {
      const Floats values = load<Floats>(x + i);
      reach = max(reach, abs(values));
      if (bounds_pairs(layout)) reach = max(reach, abs(values + (Floats)((Pairs)values >> 32)));
      poison += values - values;
    }
    const float top = largest(reach), inverse = top > 1e-30f ? 127 / top : 0;
    Rounded& out = static_cast<Rounded*>(prepared)[block * rows + row];
    prefetch_to_write(&out, 3 * sizeof out);
    out.scale = any(poison != poison) ? NAN : top / 127;
    UNROLL for (int group = 0; group < kBlock / layout.group; ++group) {
      Floats total{};
      UNROLL for (int i = group * layout.group; i < (group + 1) * layout.group; i += kLanes) {
        const Floats rounded = load<Floats>(x + i) * inverse + kRounder;
        store(out.codes + i, to_bytes((Ints)rounded));
        total += rounded - kRounder;
      }
      if (!(out.scale < INFINITY)) total = Floats{};
      auto corrected = [&](float codes) { return static_cast<int32_t>(codes) * -layout.zero; };
      if constexpr (layout.minimum) {
        out.groups[group].scaled_sum = sum(total) * out.scale;
      } else if constexpr (corrects_pairs(layout)) {
        const float firsts = sum((lane_numbers() & 2) == 0 ? total : Floats{});
        const uint32_t low = corrected(firsts), high = corrected(sum(total) - firsts);
        out.groups[group].correction = high << 16 | (low & 0xffff);
      } else {
        out.groups[group].correction = corrected(sum(total));
      }
    }
  }
}

// `sum` plus the dot product of a row's group `g`, scaled. `steps` are that group's.
template <bool kMinimum>
INLINE Floats add_scaled(Floats sum, Ints dot, const Floats* steps, const Rounded& x, int g) {
  sum = fma(to_floats(dot), steps[0] * x.scale, sum);
  return kMinimum ? fma(steps[1], splat(x.groups[g].scaled_sum), sum) : sum;
}

// A quad's codes less their zero, for the instructions that take signed bytes. Their sums need no correction.
template <int kLayout>
INLINE Words centred(Words quad) {
  typedef uint8_t Octets __attribute__((vector_size(sizeof(Words))));
  return (Words)((Octets)quad - uint8_t{kLayouts[kLayout].zero});
}

// One block of a strip, unpacked.
template <int kLayout>
struct Block {
  static constexpr Layout layout = kLayouts[kLayout];
  static constexpr int kGroups = kBlock / layout.group, kQuads = layout.group / 4, kTerms = layout.terms();

  Words quads[kGroups][kQuads];
  Floats steps[kGroups][2];

  INLINE void read(const Strip& strip, int64_t block, bool signed_bytes) {
    UNROLL for (int g = 0; g < kGroups; ++g) {
      UNROLL for (int i = 0; i < kQuads; ++i) {
        const Words quad = strip.quad<kLayout>(block, g * kQuads + i);
        quads[g][i] = signed_bytes ? centred<kLayout>(quad) : quad;
      }
      UNROLL for (int term = 0; term < kTerms; ++term) steps[g][term] = strip.step<kLayout>(block * kGroups + g, term);
    }
  }
};

// Fetches weights `reach` bytes past `block`: the share of kCount strips, from strip `first`. Asking for a whole tile's
// at once would stall the processor.
template <int kLayout, int kCount>
INLINE void prefetch_blocks(const Matrix& m, const Strip& start, int64_t block, uint64_t reach, int first) {
  constexpr Layout layout = kLayouts[kLayout];
  constexpr int64_t kBlockBytes = layout.bits() * kLine, kParts = kPanel / kLanes, kShare = kBlockBytes / kParts;
  const int64_t ahead = block + reach / kBlockBytes, values = ahead * kBlock * kPanel;
  UNROLL for (int s = 0; s < kCount; ++s) {
    const int panel = (first + s) / kParts, part = (first + s) % kParts;
    const int64_t codes = in_panel(panel, m.codes_stride, ahead * kBlockBytes) + part * kShare;
    UNROLL for (int64_t line = 0; line < kShare; line += kLine) prefetch(start.codes, codes + line);
    if (part) continue;
    prefetch(start.scales, in_panel(panel, m.scales_stride, values * layout.scale_bytes() / layout.span + kLine));
    if (layout.span > kBlock)
      prefetch(start.subscales, in_panel(panel, m.subscales_stride, values * layout.terms() / layout.group));
  }
}

}  // namespace jitney::JITNEY_ISA
