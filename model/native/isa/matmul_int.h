// Quantized weights times rounded activations, in vector registers.
#pragma once

#include "rounded.h"

namespace jitney::JITNEY_ISA {

// Adds a block of kHeld strips, from strip `first`, to the sums of kRows rows.
template <int kLayout, int kRows, int kHeld>
INLINE void add_block(const Block<kLayout>* held, const Rounded* x, Floats (*sums)[kStrips], int first) {
  constexpr Layout layout = kLayouts[kLayout];
  UNROLL for (int g = 0; g < Block<kLayout>::kGroups; ++g) {
    Ints dots[kRows][kHeld];
    [[maybe_unused]] Shorts pairs[kRows][kHeld];
    UNROLL for (int i = 0; i < Block<kLayout>::kQuads; ++i) {
      UNROLL for (int r = 0; r < kRows; ++r) {
        const int8_t* codes = x[r].codes + g * layout.group;
        const Ints correction = layout.minimum || kSignedDot ? Ints{} : x[r].groups[g].correction + Ints{};
        UNROLL for (int s = 0; s < kHeld; ++s) {
          Ints& dot = dots[r][s];
#if defined(JITNEY_DOT)
          dot = pinned(dot_quads(i ? dot : correction, held[s].quads[g][i], codes, i));
#else
          constexpr int kChain = short_chain(layout);
          const Shorts start = corrects_pairs(layout) ? (Shorts)correction : Shorts{};
          const Shorts products = multiply_pairs(held[s].quads[g][i], splat_word(load<uint32_t>(codes + 4 * i)));
          pairs[r][s] = pinned(add_wrapping(i % kChain ? pairs[r][s] : start, products));
          if ((i + 1) % kChain == 0)
            dot = pinned((i >= kChain ? dot : corrects_pairs(layout) ? Ints{} : correction) + add_pairs(pairs[r][s]));
#endif
        }
      }
    }
    UNROLL for (int r = 0; r < kRows; ++r) {
      Floats added[kHeld];
      UNROLL for (int s = 0; s < kHeld; ++s)
        added[s] = add_scaled<layout.minimum>(sums[r][first + s], dots[r][s], held[s].steps[g], x[r], g);
      UNROLL for (int s = 0; s < kHeld; ++s) sums[r][first + s] = added[s];
    }
  }
}

// A single row keeps its sums in registers, and takes the weights as they arrive.
template <int kLayout>
INLINE void add_row(const Tile& tile, const Matrix& m, const Rounded* x, TileSums& t) {
  Floats sums[kStrips] = {};
  for (int64_t block = 0; block < m.k / kBlock; ++block) {
    UNROLL for (int s = 0; s < kStrips; ++s) {
      prefetch_blocks<kLayout, 1>(m, t.strips[0], block, tile.tuning.prefetch_bytes, s);
      Block<kLayout> held;
      held.read(t.strips[s], block, kSignedDot);
      add_block<kLayout, 1, 1>(&held, x + block, &sums, s);
    }
  }
  UNROLL for (int s = 0; s < kStrips; ++s) t.sums[0][s] = sums[s];
}

// A block of kHeld strips is unpacked once, and the rows pass by it kRows at a time, and the last few singly.
template <int kLayout, int kRows, int kHeld>
INLINE void add_rows(const Tile& tile, const Matrix& m, const Rounded* x, TileSums& t) {
  // A block that several rows use at once stays in the L1 cache, where whole bytes need no copy.
  constexpr bool kInPlace = kRows > 1 && kLayouts[kLayout].low == 8;
  const int rows = tile.rows;
  for (int64_t block = 0; block < m.k / kBlock; ++block, x += rows) {
    // AVX2 gains from asking for a few strips at a time. That has not been timed on the others.
    if (kLanes != 8) prefetch_blocks<kLayout, kStrips>(m, t.strips[0], block, tile.tuning.prefetch_bytes, 0);
    t.fetch_outputs(tile, 5);
    _Pragma("GCC unroll 1") for (int first = 0; first < kStrips; first += kHeld) {
      if (kLanes == 8) prefetch_blocks<kLayout, kHeld>(m, t.strips[0], block, tile.tuning.prefetch_bytes, first);
      Block<kLayout> held[kHeld];
      UNROLL for (int s = 0; s < kHeld; ++s) held[s].read(t.strips[first + s], block, kSignedDot);
      auto add = [&](auto count, int row) __attribute__((always_inline)) {
        // The empty statements keep the compiler from trying to hold the block in registers.
        if constexpr (kInPlace) {
          UNROLL for (int s = 0; s < kHeld; ++s) {
            Strip strip = t.strips[first + s];
            asm volatile("" : "+r"(strip.codes));
            held[s].read(strip, block, kSignedDot);
          }
        } else if constexpr (kRows > 1) {
          asm("" : "+m"(held));
        }
        add_block<kLayout, decltype(count)::value, kHeld>(held, x + row, t.sums + row, first);
      };
      int row = 0;
      for (; row + kRows <= rows; row += kRows) add(Count<kRows>{}, row);
      if constexpr (kRows > 1)
        for (; row < rows; ++row) add(Count<1>{}, row);
    }
  }
}

// 32 registers hold a block of two strips, and 16 of one. That leaves AVX2 a load for every multiplication, so with
// enough rows it reads two strips from the L1 cache, each for four rows.
template <int kLayout>
void multiply_rounded(const Tile& tile) {
  const Matrix m = *tile.weight;
  const Rounded* x = static_cast<const Rounded*>(tile.prepared);
  TileSums t(tile);
  t.fetch_outputs(tile, 1);
  if (kLanes == 8 && tile.rows == 1) add_row<kLayout>(tile, m, x, t);
  else if (kLanes == 8 && (tile.rows >= 4 || kLayouts[kLayout].low == 8)) add_rows<kLayout, 4, 2>(tile, m, x, t);
  else add_rows<kLayout, 1, kRegisters / 16>(tile, m, x, t);
  t.finish(tile);
}

}  // namespace jitney::JITNEY_ISA
