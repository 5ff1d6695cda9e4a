// Float activations times the weights' exact values. An output is summed column by column within runs of kRun columns,
// and the runs are added in order.
#pragma once

#include "tile.h"

namespace jitney::JITNEY_ISA {

constexpr int kRun = 128;
// Two strips by this many rows of sums fill the registers.
constexpr int kFloatRows = kRegisters == 32 ? 12 : 6;

// Prepared rows are [run][row][kRun], padded with zeros.
template <typename T>
int64_t float_row_bytes(int64_t k) { return (k + kRun - 1) / kRun * kRun * sizeof(T); }

inline void prepare_floats(const float* x, int64_t k, void* prepared, int row, int rows) {
  for (int64_t begin = 0; begin < k; begin += kRun) {
    float* run = static_cast<float*>(prepared) + begin * rows + row * kRun;
    for (int64_t i = 0; i < kRun; i += kLanes)
      store(run + i, begin + i < k ? load_some(x + begin + i, k - begin - i) : Floats{});
  }
}

// Adds one run to the sums of kRows rows and two strips. `step(sum, weights, row, index)` takes the `index`th step.
template <int kRows, typename Weights, typename Step>
INLINE void add_run(Floats (*sums)[kStrips], int strip, int64_t steps, const Weights& weights, const Step& step) {
  Floats run[kRows][2] = {};
  auto advance = [&](int64_t index) __attribute__((always_inline)) {
    const auto left = weights(strip, index), right = weights(strip + 1, index);
    UNROLL for (int row = 0; row < kRows; ++row) {
      run[row][0] = step(run[row][0], left, row, index);
      run[row][1] = step(run[row][1], right, row, index);
    }
  };
  for (int64_t pair = 0; pair < steps / 2; ++pair) advance(2 * pair), advance(2 * pair + 1);
  if (steps % 2) advance(steps - 1);
  UNROLL for (int row = 0; row < kRows; ++row) sums[row][strip] += run[row][0], sums[row][strip + 1] += run[row][1];
}

template <int kRows, typename Weights>
INLINE void add_float_run(Floats (*sums)[kStrips], const float* x, int64_t columns, const Weights& weights) {
  // A broadcast of its own costs an instruction, and one inside each multiply-add a second load. A core runs short of
  // the first when it has two threads, and of the second otherwise, so the rows take turns.
  auto step = [x](Floats sum, Floats w, int row, int64_t k) {
    return row % 2 ? fma(w, splat(x[row * kRun + k]), sum) : fma_broadcast(w, x[row * kRun + k], sum);
  };
  for (int strip = 0; strip < kStrips; strip += 2) add_run<kRows>(sums, strip, columns, weights, step);
}

using Unpacked = Floats[kRun][kStrips];

__attribute__((noinline)) inline void add_unpacked_run(Floats (*sums)[kStrips], int rows, const float* x,
                                                       int64_t columns, const Unpacked& unpacked) {
  with_count<kFloatRows>(rows, [&](auto count) {
    add_float_run<count.value>(sums, x, columns, [&](int strip, int64_t k) {
      // The next rows' activations.
      if (kLanes == 8 && strip % 2 == 0 && k % 2 == 0) prefetch_now(x, (count.value * kRun + k * 8) * sizeof *x);
      return unpacked[k][strip];
    });
  });
}

// Many rows share the cost of unpacking a run. Meanwhile the next run is fetched, a little with each group of rows.
template <int kLayout>
void multiply_unpacked(const Tile& tile) {
  const Matrix& m = *tile.weight;
  TileSums t(tile);
  Unpacked unpacked;
  const int groups = (tile.rows + kFloatRows - 1) / kFloatRows;
  const int64_t run_bytes = m.codes_stride / m.k * kRun, share = (run_bytes / kLine + groups - 1) / groups * kLine;
  for (int64_t begin = 0; begin < m.k; begin += kRun) {
    const int64_t end = least(begin + kRun, m.k);
    for (int s = 0; s < kStrips; ++s)
      unpack<kLayout>(t.strips[s], begin, end, [&](int64_t k, Floats values) { unpacked[k - begin][s] = values; });
    const float* x = static_cast<const float*>(tile.prepared) + begin * tile.rows;
    for (int group = 0, row = 0; group < groups; ++group) {
      prefetch_panels(t.strips[0].codes, m.codes_stride, m.codes_stride / m.k * end + group * share, share);
      t.fetch_outputs(tile, 2);
      const int rows = (tile.rows - row) / (groups - group);
      add_unpacked_run(t.sums + row, rows, x + row * kRun, end - begin, unpacked);
      row += rows;
    }
  }
  t.finish(tile);
}

// A few rows are bound by memory, so they take a float layout's weights as they arrive.
template <int kLayout>
void multiply_floats(const Tile& tile) {
  constexpr int kFewRows = kRegisters == 32 ? 8 : 5, kColumnBytes = kPanel * (kLayout == kF32 ? 4 : kLayout == kFP8 ? 1 : 2);
  constexpr int64_t kPrefetchBytes = Tuning{}.prefetch_bytes;  // which suits floats on Zen 3 as well
  if (tile.rows > kFewRows) return multiply_unpacked<kLayout>(tile);
  const Matrix& m = *tile.weight;
  TileSums t(tile);
  t.fetch_outputs(tile, kFewRows);
  with_count<kFewRows>(tile.rows, [&](auto count) {
    for (int64_t begin = 0; begin < m.k; begin += kRun) {
      const float* x = static_cast<const float*>(tile.prepared) + begin * tile.rows;
      Strip strips[kStrips];
      for (int s = 0; s < kStrips; ++s) strips[s].codes = t.strips[s].codes + begin * kColumnBytes;
      Floats steps[kRun / kBlock][kStrips];
      for (int64_t k = 0; kLayout == kFP8 && k < least(kRun, m.k - begin); k += kBlock)
        for (int s = 0; s < kStrips; ++s) steps[k / kBlock][s] = t.strips[s].step<kFP8>((begin + k) / kBlock, 0);
      const bool wraps = begin * kColumnBytes + kPrefetchBytes >= m.codes_stride;
      const int64_t turn = wraps ? 0 : (m.codes_stride - kPrefetchBytes) / kColumnBytes - begin;
      const int64_t next_tile = kPrefetchBytes + (kTilePanels - 1) * m.codes_stride;
      add_float_run<count.value>(t.sums, x, least(kRun, m.k - begin), [&](int strip, int64_t k) {
        if (kLayout == kF32 || !(k & 1))
          prefetch(strips[strip].codes, k * kColumnBytes + (k < turn ? kPrefetchBytes : next_tile));
        const Floats column = strips[strip].template column<kLayout>(k);
        return kLayout == kFP8 ? column * steps[uint64_t(k) / kBlock][strip] : column;
      });
    }
  });
  t.finish(tile);
}

}  // namespace jitney::JITNEY_ISA
