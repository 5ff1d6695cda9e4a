// What the float and integer matmuls share: a tile's strips, its running sums and the way out.
#pragma once

#include "gates.h"
#include "weights.h"

namespace jitney::JITNEY_ISA {

constexpr int kStrips = kTilePanels * kPanel / kLanes;
constexpr int64_t kLine = 64;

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
    const int64_t columns = tile.weight->n - tile.panel * kPanel;
    const Activation activation = tile.epilogue->activation;
    // The usual tiles get copies without branches.
    if (columns < kStrips * kLanes || activation > kSilu) write(tile, columns, activation);
    else if (activation == kSilu) write(tile, kStrips * kLanes, kSilu);
    else write(tile, kStrips * kLanes, kIdentity);
  }

 private:
  INLINE void write(const Tile& tile, int64_t columns, Activation activation) const {
    const Epilogue e = *tile.epilogue;
    const int64_t n = tile.weight->n, first = tile.panel * kPanel;
    const float* bias = tile.bias;
    for (int row = 0, rows = tile.rows; row < rows; ++row) {
      const int64_t start = tile.targets[row] * n + first;
      for (int s = 0; s < kStrips && s * kLanes < columns; ++s) {
        const int64_t at = start + s * kLanes, count = columns - s * kLanes;
        Floats y = sums[row][s];
        if (bias) y += load_some(bias + first + s * kLanes, count);
        y = activated(y, activation);
        if (e.times) y *= load_some(e.times + at, count);
        if (e.plus) y += load_some(e.plus + at, count);
        store_some(e.out + at, y, count);
      }
    }
  }
};

// Where `offset` in one of a tile's panels lies. Past their end lie the panels of the thread's next tile.
INLINE int64_t in_panel(int panel, int64_t stride, int64_t offset) {
  return (offset < stride ? panel : panel + kTilePanels - 1) * stride + offset;
}

// Fetches `bytes` at `offset` in each of a tile's panels.
INLINE void prefetch_panels(const char* first, int64_t stride, int64_t offset, int64_t bytes) {
  UNROLL for (int panel = 0; panel < kTilePanels; ++panel)
    for (int64_t line = 0; line < bytes; line += kLine) prefetch(first, in_panel(panel, stride, offset) + line);
}

}  // namespace jitney::JITNEY_ISA
