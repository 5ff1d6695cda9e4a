// What the float and integer matmuls share: a tile's strips, its running sums and the way out.
#pragma once

#include "gates.h"
#include "weights.h"

namespace jitney::JITNEY_ISA {

constexpr int kStrips = kTilePanels * kPanel / kLanes;
constexpr int64_t kLine = 64;
constexpr int64_t kPrefetchBytes = 4096;

struct TileSums {
  Floats sums[kTileRows][kStrips];
  Strip strips[kStrips];
  int fetched = 0;

  // A kernel that takes `together` rows at a time sums some past the last, which go nowhere.
  INLINE explicit TileSums(const Tile& tile, int together = 1) {
    for (int s = 0; s < kStrips; ++s) strips[s] = Strip(*tile.weight, tile.panel * kPanel + s * kLanes);
    memset(sums, 0, (tile.rows + together - 1) / together * together * sizeof sums[0]);
  }

  // Fetches what `finish` will touch, for `count` more rows. They lie far apart, so the processor does not see them
  // coming, and asking for all at once would stall it.
  INLINE void fetch_outputs(const Tile& tile, int count) {
    const Epilogue& e = *tile.epilogue;
    for (; count && fetched < tile.rows; --count, ++fetched) {
      const int64_t at = (tile.targets[fetched] * tile.weight->n + tile.panel * kPanel) * sizeof(float);
      UNROLL for (int panel = 0; panel < kTilePanels; ++panel) {
        prefetch_to_write(e.out, at + panel * kLine);
        if (e.times) prefetch(e.times, at + panel * kLine);
        if (e.plus) prefetch(e.plus, at + panel * kLine);
      }
    }
  }

  __attribute__((noinline)) void finish(const Tile& tile) const {
    const Epilogue e = *tile.epilogue;
    const float* bias = tile.bias;
    const int64_t n = tile.weight->n;
    for (int row = 0; row < tile.rows; ++row) {
      for (int64_t s = 0, column = tile.panel * kPanel; s < kStrips && column < n; ++s, column += kLanes) {
        const int64_t at = tile.targets[row] * n + column, count = n - column;
        Floats y = activated(bias ? sums[row][s] + load_some(bias + column, count) : sums[row][s], e.activation);
        if (e.times) y *= load_some(e.times + at, count);
        if (e.plus) y += load_some(e.plus + at, count);
        store_some(e.out + at, y, count);
      }
    }
  }
};

// Fetches `bytes` at `offset` in each of a tile's panels. Past their end lie the panels of the thread's next tile.
INLINE void prefetch_panels(const char* first, int64_t stride, int64_t offset, int64_t bytes) {
  if (offset >= stride) offset += (kTilePanels - 1) * stride;
  UNROLL for (int panel = 0; panel < kTilePanels; ++panel)
    for (int64_t line = 0; line < bytes; line += kLine) prefetch(first, panel * stride + offset + line);
}

}  // namespace jitney::JITNEY_ISA
