// The short convolution and the gated delta rule. Both go token by token, with a channel in each lane.
#pragma once

#include "gates.h"

namespace jitney::JITNEY_ISA {

INLINE float* entry_after(const Ring& ring, int64_t new_tokens) {
  return ring.entries + (ring.length + new_tokens) % ring.size * ring.stride;
}

inline void convolve(const Convolution& c, const Ring& ring, Activation activation, int64_t begin, int64_t end) {
  const int64_t last = c.taps - 1;
  for (int64_t at = begin; at < end; at += kLanes) {
    const int64_t lanes = least(kLanes, end - at);
    float transposed[kMostTaps][kLanes];
    Floats window[kMostTaps];
    for (int64_t tap = 0; tap < c.taps; ++tap)
      for (int64_t lane = 0; lane < kLanes; ++lane)
        transposed[tap][lane] = lane < lanes ? c.filters[(at + lane) * c.taps + tap] : 0;
    const float* held = entry_after(ring, 0) + at;
    for (int64_t tap = 0; tap < last; ++tap)
      window[tap] = ring.length ? load_some(held + tap * c.channels, lanes) : Floats{};

    for (int64_t token = 0; token < ring.count; ++token) {
      window[last] = load_some(c.x + token * c.channels + at, lanes);
      Floats total{};
      for (int64_t tap = 0; tap < c.taps; ++tap) total = fma(window[tap], load<Floats>(transposed[tap]), total);
      store_some(c.out + token * c.channels + at, activated(total, activation), lanes);
      for (int64_t tap = 0; tap < last; ++tap) window[tap] = window[tap + 1];
      if (!ring.keeps_each && token + 1 < ring.count) continue;
      float* kept = entry_after(ring, token + 1) + at;
      for (int64_t tap = 0; tap < last; ++tap) store_some(kept + tap * c.channels, window[tap], lanes);
    }
  }
}

INLINE float inverse_length(const float* x, int64_t n) {
  Floats squares{};
  for (int64_t i = 0; i < n; i += kLanes) squares = fma(load_some(x + i, n - i), load_some(x + i, n - i), squares);
  return 1 / sqrtf(sum(squares) + 1e-6f);
}

struct DeltaToken {
  const float *query, *key, *value, *from;
  float *to, *out;
  float query_scale, key_scale, kept, strength;
};

// The columns of the memory do not interact, so a few at a time go through both passes while they are in cache.
template <int kVectors>
INLINE void delta_columns(const DeltaToken& t, int64_t rows, int64_t stride, int64_t column, int64_t lanes) {
  Floats recalled[kVectors] = {}, correction[kVectors], read[kVectors] = {};
  for (int64_t row = 0; row < rows; ++row) {
    const float* from = t.from + row * stride + column;
    UNROLL for (int v = 0; v < kVectors; ++v)
      recalled[v] = fma(load_some(from + v * kLanes, lanes), splat(t.key[row]), recalled[v]);
  }
  UNROLL for (int v = 0; v < kVectors; ++v) {
    const Floats error = load_some(t.value + column + v * kLanes, lanes) - recalled[v] * (t.kept * t.key_scale);
    correction[v] = error * (t.strength * t.key_scale);
  }
  for (int64_t row = 0; row < rows; ++row) {
    const Floats key = splat(t.key[row]), query = splat(t.query[row]);
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const int64_t at = row * stride + column + v * kLanes;
      const Floats updated = fma(key, correction[v], load_some(t.from + at, lanes) * t.kept);
      store_some(t.to + at, updated, lanes);
      read[v] = fma(updated, query, read[v]);
    }
  }
  UNROLL for (int v = 0; v < kVectors; ++v) store_some(t.out + column + v * kLanes, read[v] * t.query_scale, lanes);
}

inline void delta_rule(const DeltaHead& h, const Ring& ring) {
  constexpr int kWide = 4;
  const int64_t rows = h.key_size, columns = h.value_size;
  const float* from = entry_after(ring, 0);
  for (int64_t token = 0; token < ring.count; ++token) {
    float* to = entry_after(ring, ring.keeps_each ? token + 1 : ring.count);
    if (ring.length + token == 0) from = static_cast<float*>(memset(to, 0, rows * columns * sizeof(float)));
    const int64_t key = token * h.key_heads * rows, gate = token * h.value_heads;
    const DeltaToken t{h.queries + key,
                       h.keys + key,
                       h.values + gate * columns,
                       from,
                       to,
                       h.out + gate * columns,
                       inverse_length(h.queries + key, rows) / sqrtf(rows),
                       inverse_length(h.keys + key, rows),
                       exp(splat(h.decay[gate]))[0],
                       h.strength[gate]};
    int64_t column = 0;
    for (; column + kWide * kLanes <= columns; column += kWide * kLanes)
      delta_columns<kWide>(t, rows, columns, column, kLanes);
    for (; column < columns; column += kLanes) delta_columns<1>(t, rows, columns, column, columns - column);
    from = to;
  }
}

}  // namespace jitney::JITNEY_ISA
