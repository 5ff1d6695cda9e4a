// Quantized weights times activations rounded to int8 in blocks of 32. A block's dot product is an exact integer, and
// the blocks are scaled and added in order.
#pragma once

#include "tile.h"

namespace jitney::JITNEY_ISA {

// Prepared rows are [block][row] of these.
struct Rounded {
  int8_t codes[kBlock];
  float scale;
  // For each group, what the weights' offset contributes: the sum of the codes times `scale` where the layout has a
  // minimum, and otherwise times minus its zero.
  union {
    float scaled_sum;
    int32_t correction;
  } groups[2];
};

// Without VNNI, pairs of products are summed in 16 bits. This many such sums can be added before they could overflow;
// none at all for 8-bit weights, unless no pair of activations sums to more than 128.
constexpr int short_sums(const Layout& layout) { return 32767 / (layout.largest_code() * 127 * 2); }

#if defined(JITNEY_VNNI)
constexpr bool bounds_pairs(const Layout&) { return false; }
#else
constexpr bool bounds_pairs(const Layout& layout) { return short_sums(layout) == 0; }
#endif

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
      const float codes = out.scale < INFINITY ? sum(total) : 0;
      if (layout.minimum) out.groups[group].scaled_sum = codes * out.scale;
      else out.groups[group].correction = static_cast<int32_t>(codes) * -layout.zero;
    }
  }
}

// `total` plus the dot product of a group's codes with a row's.
template <int kLayout>
INLINE Ints dot_group(Ints total, const Words* quads, const Words* x) {
  constexpr int kQuads = kLayouts[kLayout].group / 4;
#if defined(JITNEY_VNNI)
  UNROLL for (int i = 0; i < kQuads; ++i) total = dot_quads(total, quads[i], x[i]);
#else
  constexpr int kFit = short_sums(kLayouts[kLayout]), kChain = kFit >= kQuads ? kQuads : kFit >= 4 ? 4 : kFit >= 2 ? 2 : 1;
  UNROLL for (int i = 0; i < kQuads; i += kChain) {
    Shorts pairs = multiply_pairs(quads[i], x[i]);
    UNROLL for (int j = i + 1; j < i + kChain; ++j) pairs += multiply_pairs(quads[j], x[j]);
    total += add_pairs(pairs);
  }
#endif
  return total;
}

// A block of weights is unpacked into registers once, and every row passes by it.
template <int kLayout>
void multiply_rounded(const Tile& tile) {
  constexpr Layout layout = kLayouts[kLayout];
  constexpr int kHeld = kLanes == 16 ? 2 : 1, kGroups = kBlock / layout.group, kQuads = layout.group / 4;
  constexpr int kTerms = layout.terms();
  constexpr int64_t kBlockBytes = layout.bits() * kLine, kAhead = kPrefetchBytes / kBlockBytes;
  const Matrix m = *tile.weight;
  const int rows = tile.rows;
  TileSums t(tile);
  const Rounded* x = static_cast<const Rounded*>(tile.prepared);
  for (int64_t block = 0; block < m.k / kBlock; ++block, x += rows) {
    const int64_t ahead = (block + kAhead) * kBlock * kPanel;
    prefetch_panels(t.strips[0].codes, m.codes_stride, (block + kAhead) * kBlockBytes, kBlockBytes);
    prefetch_panels(t.strips[0].scales, m.scales_stride, ahead * layout.scale_bytes() / layout.span + kLine, kLine);
    if (layout.span > kBlock)
      prefetch_panels(t.strips[0].subscales, m.subscales_stride, ahead * kTerms / layout.group, kLine);
    t.fetch_outputs(tile, 5);

    UNROLL for (int first = 0; first < kStrips; first += kHeld) {
      Words quads[kHeld][8];
      Floats steps[kHeld][kGroups][kTerms];
      UNROLL for (int s = 0; s < kHeld; ++s) {
        const Strip& strip = t.strips[first + s];
        UNROLL for (int i = 0; i < 8; ++i) quads[s][i] = strip.quad<kLayout>(block, i);
        UNROLL for (int g = 0; g < kGroups; ++g)
          UNROLL for (int term = 0; term < kTerms; ++term)
            steps[s][g][term] = strip.step<kLayout>(block * kGroups + g, term);
      }
      for (int row = 0; row < rows; ++row) {
        Floats sums[kHeld];
        UNROLL for (int s = 0; s < kHeld; ++s) sums[s] = t.sums[row][first + s];
        UNROLL for (int g = 0; g < kGroups; ++g) {
          Words codes[kQuads];
          UNROLL for (int i = 0; i < kQuads; ++i)
            codes[i] = splat_word(load<uint32_t>(x[row].codes + g * layout.group + 4 * i));
          const Ints start = layout.minimum ? Ints{} : x[row].groups[g].correction + Ints{};
          UNROLL for (int s = 0; s < kHeld; ++s) {
            const Ints dot = dot_group<kLayout>(start, quads[s] + g * kQuads, codes);
            sums[s] = fma(to_floats(dot), steps[s][g][0] * x[row].scale, sums[s]);
            if constexpr (layout.minimum) sums[s] = fma(steps[s][g][1], splat(x[row].groups[g].scaled_sum), sums[s]);
          }
        }
        UNROLL for (int s = 0; s < kHeld; ++s) t.sums[row][first + s] = sums[s];
      }
    }
  }
  t.finish(tile);
}

}  // namespace jitney::JITNEY_ISA
