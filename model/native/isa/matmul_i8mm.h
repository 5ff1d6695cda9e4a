// Quantized weights times rounded activations with Arm's matrix instruction, which takes 8 columns of two rows and of
// two outputs. The results are those of `multiply_rounded`.
#pragma once

#include "rounded.h"

namespace jitney::JITNEY_ISA {

template <typename V>
INLINE V low_halves(V a, V b) { return (V)vzip1q_u64((uint64x2_t)a, (uint64x2_t)b); }
template <typename V>
INLINE V high_halves(V a, V b) { return (V)vzip2q_u64((uint64x2_t)a, (uint64x2_t)b); }

// From two quads of four outputs to the 8 columns of outputs 0 and 1, and those of outputs 2 and 3.
INLINE void pair_outputs(Words* quads) {
  const Words first = vzip1q_u32(quads[0], quads[1]), second = vzip2q_u32(quads[0], quads[1]);
  quads[0] = first, quads[1] = second;
}

// The dot products of a group with two rows' codes.
template <int kQuads>
INLINE void dot_two_rows(const Words* paired, const int8_t* upper, const int8_t* lower, Ints* dots) {
  Ints squares[2] = {};
  UNROLL for (int i = 0; i < kQuads; i += 2) {
    const int8x16_t a = load<int8x16_t>(upper + i / 4 * 16), b = load<int8x16_t>(lower + i / 4 * 16);
    const int8x16_t columns = i % 4 ? high_halves(a, b) : low_halves(a, b);
    UNROLL for (int half = 0; half < 2; ++half)
      squares[half] = vmmlaq_s32(squares[half], columns, (int8x16_t)paired[i + half]);
  }
  dots[0] = low_halves(squares[0], squares[1]), dots[1] = high_halves(squares[0], squares[1]);
}

template <int kLayout>
void multiply_matrices(const Tile& tile) {
  using Held = Block<kLayout>;
  constexpr int kHeld = 2;
  const Matrix m = *tile.weight;
  const int rows = tile.rows;
  TileSums t(tile, 2);
  const Rounded* x = static_cast<const Rounded*>(tile.prepared);
  for (int64_t block = 0; block < m.k / kBlock; ++block, x += rows) {
    prefetch_blocks<kLayout, kStrips>(m, t.strips[0], block, tile.tuning.prefetch_bytes, 0);
    t.fetch_outputs(tile, 5);
    for (int first = 0; first < kStrips; first += kHeld) {
      Held held[kHeld];
      UNROLL for (int s = 0; s < kHeld; ++s) {
        held[s].read(t.strips[first + s], block, true);
        UNROLL for (int i = 0; i < 8; i += 2) pair_outputs(&held[s].quads[i / Held::kQuads][i % Held::kQuads]);
      }
      for (int row = 0; row < rows; row += 2) {
        Floats sums[2][kHeld];
        UNROLL for (int r = 0; r < 2; ++r)
          UNROLL for (int s = 0; s < kHeld; ++s) sums[r][s] = t.sums[row + r][first + s];
        UNROLL for (int g = 0; g < Held::kGroups; ++g) {
          const int at = g * Held::layout.group;
          UNROLL for (int s = 0; s < kHeld; ++s) {
            Ints dots[2];
            dot_two_rows<Held::kQuads>(held[s].quads[g], x[row].codes + at, x[row + 1].codes + at, dots);
            UNROLL for (int r = 0; r < 2; ++r)
              sums[r][s] = add_scaled<Held::layout.minimum>(sums[r][s], dots[r], held[s].steps[g], x[row + r], g);
          }
        }
        UNROLL for (int r = 0; r < 2; ++r)
          UNROLL for (int s = 0; s < kHeld; ++s) t.sums[row + r][first + s] = sums[r][s];
      }
    }
  }
  t.finish(tile);
}

}  // namespace jitney::JITNEY_ISA
