// BF16 weights times activations rounded to bfloat16, two columns to an instruction.
#pragma once

#include "matmul_float.h"

namespace jitney::JITNEY_ISA {

inline void prepare_bfloats(const float* x, int64_t k, void* prepared, int row, int rows) {
  for (int64_t begin = 0; begin < k; begin += kRun) {
    uint16_t* run = static_cast<uint16_t*>(prepared) + begin * rows + row * kRun;
    for (int64_t i = 0; i < kRun; i += kLanes) {
      const Floats values = begin + i < k ? load_some(x + begin + i, k - begin - i) : Floats{};
      const Words bits = (Words)values, nearest = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
      store(run + i, __builtin_convertvector(values == values ? nearest : splat_word(0x7fc0), Halves));
    }
  }
}

inline void multiply_bfloats(const Tile& tile) {
  const Matrix& m = *tile.weight;
  TileSums t(tile);
  for (int64_t begin = 0; begin < m.k; begin += kRun) {
    const int64_t pairs = (least(kRun, m.k - begin) + 1) / 2;
    for (int row = 0; row < tile.rows; row += kFloatRows) {
      t.fetch_outputs(tile, 2);
      const uint16_t* x = static_cast<const uint16_t*>(tile.prepared) + begin * tile.rows + row * kRun;
      auto weights = [&](int strip, int64_t pair) {
        prefetch(t.strips[strip].codes, (begin / 2 + pair) * kLine + kRun / 2 * kLine);
        return t.strips[strip].word(begin / 2 + pair);
      };
      auto step = [x](Floats sum, Words w, int r, int64_t pair) {
        return dot_bfloat_pairs(sum, w, splat_word(load<uint32_t>(x + r * kRun + 2 * pair)));
      };
      with_count<kFloatRows>(tile.rows - row,
                             [&](auto count) { add_run<count.value>(t.sums + row, 0, pairs, weights, step); });
    }
  }
  t.finish(tile);
}

}  // namespace jitney::JITNEY_ISA
