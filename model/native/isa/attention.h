// Attention for a few queries of one key-value head: all the scores, then the softmax, then the values.
//
// A position always falls in the same lane, and what a query cannot see adds an exact zero. So a query's result does not
// depend on which others share its tile.
#pragma once

#include "../pool.h"
#include "gates.h"

namespace jitney::JITNEY_ISA {

constexpr int kSpan = kRegisters / 8;  // vectors of sums for each query

INLINE Floats widen(const float* from) { return load<Floats>(from); }
INLINE Floats widen(const uint16_t* from) { return from_halves(load<Halves>(from)); }
INLINE void narrow(float* to, Floats x, int64_t count) { store_some(to, x, count); }
INLINE void narrow(uint16_t* to, Floats x, int64_t count) { store_some(to, to_halves(x), count); }

template <typename T>
INLINE T* key_of(const Head& head, uint64_t position) {
  return static_cast<T*>(head.keys) + head.table[position / kPage] * head.key_size * kPage + position % kPage;
}

template <typename T>
INLINE T* value_page(const Head& head, uint64_t position) {
  return static_cast<T*>(head.values) + head.table[position / kPage] * head.value_size * kPage;
}

template <typename T>
void write_position(const Head& head, int64_t position, const float* key, const float* value) {
  T* keys = key_of<T>(head, position);
  for (int64_t c = 0; c < head.key_size; c += kLanes) {
    const int64_t count = least(kLanes, head.key_size - c);
    T column[kLanes];
    narrow(column, load_some(key + c, count), kLanes);
    for (int64_t lane = 0; lane < count; ++lane) keys[(c + lane) * kPage] = column[lane];
  }
  if (!head.values) return;
  T* values = value_page<T>(head, position) + position % kPage * head.value_size;
  for (int64_t c = 0; c < head.value_size; c += kLanes)
    narrow(values + c, load_some(value + c, head.value_size - c), head.value_size - c);
}

// The scores of the positions from `begin`, a vector's start, to `last`; each query's are `stride` apart.
template <typename T, int kRows>
INLINE void score(const Head& head, const Queries& q, int64_t begin, int64_t last, float* scores, int64_t stride) {
  auto keys_at = [&](int64_t position) { return key_of<T>(head, least(position, last - last % kLanes)); };
  for (int64_t position = begin; position <= last; position += kSpan * kLanes) {
    const T *keys[kSpan], *next[kSpan];
    UNROLL for (int v = 0; v < kSpan; ++v)
      keys[v] = keys_at(position + v * kLanes), next[v] = keys_at(position + v * kLanes + 4 * kPage);
    Floats sums[kRows][kSpan] = {};
    for (int64_t c = 0; c < head.key_size; ++c) {
      Floats column[kSpan];
      UNROLL for (int v = 0; v < kSpan; ++v) {
        if (kRows < kQueryRows) prefetch(next[v], c * kPage * sizeof(T));
        column[v] = widen(keys[v] + c * kPage);
      }
      UNROLL for (int row = 0; row < kRows; ++row)
        UNROLL for (int v = 0; v < kSpan; ++v) sums[row][v] = fma(column[v], splat(q.in[row][c]), sums[row][v]);
    }
    UNROLL for (int row = 0; row < kRows; ++row)
      UNROLL for (int v = 0; v < kSpan; ++v)
        store(scores + row * stride + position - begin + v * kLanes, sums[row][v] * q.scale);
  }
}

// Turns the scores from `first` to `last` into unnormalized shares and the rest into zeros. Returns their sum,
// with the sink's share.
inline float exponentiate(float* scores, int64_t first, int64_t last, int64_t count, float sink) {
  for (int64_t i = 0; i < first; ++i) scores[i] = -INFINITY;
  for (int64_t i = last + 1; i < count; ++i) scores[i] = -INFINITY;
  Floats tops = splat(-INFINITY), totals{};
  for (int64_t i = 0; i < count; i += kLanes) tops = max(tops, load<Floats>(scores + i));
  const float best = largest(tops), top = sink > best ? sink : best;
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats shares = exp(load<Floats>(scores + i) - top);
    store(scores + i, shares);
    totals += shares;
  }
  return sink == -INFINITY ? sum(totals) : sum(totals) + exp(splat(sink - top))[0];
}

// Channels `c` onward of the results: kVectors whole vectors of them, or what is left if kVectors is 0.
template <typename T, int kRows, int kVectors>
INLINE void mix(const Head& head, const Queries& q, int64_t c, int64_t begin, const float* shares, int64_t stride,
                const float* totals) {
  constexpr int kCount = kVectors ? kVectors : 1;
  const int64_t last = q.last[kRows - 1];
  Floats sums[kRows][kCount] = {};
  for (int64_t position = q.first[0]; position <= last;) {
    const int64_t offset = position % kPage * head.value_size + c, end = least(last, position | (kPage - 1));
    const T* values = value_page<T>(head, position) + offset;
    const T* next = value_page<T>(head, least(position + 2 * kPage, last)) + offset;
    for (; position <= end; ++position, values += head.value_size, next += head.value_size) {
      Floats value[kCount];
      if constexpr (kVectors) {
        UNROLL for (int v = 0; v < kCount; ++v) {
          if (kRows < kQueryRows && v * kLanes * sizeof(T) % 64 == 0) prefetch(next, v * kLanes * sizeof(T));
          value[v] = widen(values + v * kLanes);
        }
      } else {
        T rest[kLanes] = {};
        memcpy(rest, values, (head.value_size - c) * sizeof(T));
        value[0] = widen(rest);
      }
      UNROLL for (int row = 0; row < kRows; ++row)
        UNROLL for (int v = 0; v < kCount; ++v)
          sums[row][v] = fma(value[v], splat(shares[row * stride + position - begin]), sums[row][v]);
    }
  }
  UNROLL for (int row = 0; row < kRows; ++row)
    UNROLL for (int v = 0; v < kCount; ++v)
      store_some(q.out[row] + c + v * kLanes, sums[row][v] / totals[row], kVectors ? kLanes : head.value_size - c);
}

// Latent attention's `mix`. A page of keys has a position in each lane, so the lanes are summed last.
template <typename T, int kRows>
INLINE void mix_keys(const Head& head, const Queries& q, int64_t begin, const float* shares, int64_t stride,
                     const float* totals) {
  const int64_t last = q.last[kRows - 1];
  for (int64_t c = 0; c < head.value_size; c += kSpan) {
    int64_t offsets[kSpan];
    UNROLL for (int v = 0; v < kSpan; ++v) offsets[v] = least(c + v, head.value_size - 1) * kPage;
    Floats sums[kRows][kSpan] = {};
    for (int64_t position = begin; position <= last; position += kLanes) {
      const T* keys = key_of<T>(head, position);
      Floats values[kSpan];
      UNROLL for (int v = 0; v < kSpan; ++v) values[v] = widen(keys + offsets[v]);
      if (position == begin || position + kLanes > last) {
        // Stale slots may hold anything, and 0 times NaN is NaN.
        const Ints lanes = lane_numbers();
        const Ints held = (lanes >= int32_t(q.first[0] - position)) & (lanes <= int32_t(last - position));
        UNROLL for (int v = 0; v < kSpan; ++v) values[v] = (Floats)((Ints)values[v] & held);
      }
      UNROLL for (int row = 0; row < kRows; ++row) {
        const Floats share = load<Floats>(shares + row * stride + position - begin);
        UNROLL for (int v = 0; v < kSpan; ++v) sums[row][v] = fma(values[v], share, sums[row][v]);
      }
    }
    UNROLL for (int row = 0; row < kRows; ++row)
      UNROLL for (int v = 0; v < kSpan; ++v) q.out[row][offsets[v] / kPage] = sum(sums[row][v]) / totals[row];
  }
}

template <typename T, int kRows>
void read_rows(const Head head, const Queries q) {
  const int64_t begin = q.first[0] - q.first[0] % kLanes, last = q.last[kRows - 1];
  const int64_t count = (last - begin) / kLanes * kLanes + kLanes, stride = count + kSpan * kLanes;
  float* scores = static_cast<float*>(scratch(Scratch::kItem, kRows * stride * sizeof(float)));
  score<T, kRows>(head, q, begin, last, scores, stride);
  float totals[kRows];
  for (int row = 0; row < kRows; ++row) {
    float* own = scores + row * stride;
    if (q.cap) soft_cap(own, count, q.cap, own);
    totals[row] = exponentiate(own, q.first[row] - begin, q.last[row] - begin, count, q.sinks[row]);
  }
  if (!head.values) return mix_keys<T, kRows>(head, q, begin, scores, stride, totals);
  int64_t c = 0;
  for (; c + kSpan * kLanes <= head.value_size; c += kSpan * kLanes)
    mix<T, kRows, kSpan>(head, q, c, begin, scores, stride, totals);
  for (; c + kLanes <= head.value_size; c += kLanes) mix<T, kRows, 1>(head, q, c, begin, scores, stride, totals);
  if (c < head.value_size) mix<T, kRows, 0>(head, q, c, begin, scores, stride, totals);
}

template <typename T>
void read_positions(const Head& head, const Queries& q) {
  with_count<kQueryRows>(q.rows, [&](auto count) { read_rows<T, count.value>(head, q); });
}

}  // namespace jitney::JITNEY_ISA
