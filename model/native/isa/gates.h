// Activations, the weighted sum of a token's experts, and soft-capping.
#pragma once

#include "../kernels.h"
#include "simd.h"

namespace jitney::JITNEY_ISA {

INLINE Floats activated(Floats x, Activation activation) {
  switch (activation) {
    case kSilu: return x * sigmoid(x);
    case kGeluTanh: return x * sigmoid(1.5957691216f * (x + 0.044715f * x * x * x));  // 1 + tanh(u) = 2 sigmoid(2u)
    case kSigmoid: return sigmoid(x);
    case kRelu: return x < 0.0f ? Floats{} : x;
    case kGelu:
      for (int lane = 0; lane < kLanes; ++lane) x[lane] *= 0.5f * erfcf(x[lane] * -0.7071067812f);
      return x;
    default: return x;
  }
}

inline void activate(const float* x, int64_t n, Activation activation, float* out) {
  for (int64_t i = 0; i < n; i += kLanes) store_some(out + i, activated(load_some(x + i, n - i), activation), n - i);
}

inline void mix(const float* outputs, const float* shares, int64_t chosen, int64_t n, const float* plus, float* out) {
  for (int64_t i = 0; i < n; i += kLanes) {
    Floats total{};
    for (int64_t expert = 0; expert < chosen; ++expert)
      total = fma(load_some(outputs + expert * n + i, n - i), splat(shares[expert]), total);
    store_some(out + i, total + load_some(plus + i, n - i), n - i);
  }
}

inline void soft_cap(const float* x, int64_t n, float cap, float* out) {
  for (int64_t i = 0; i < n; i += kLanes) {
    const Floats y = load_some(x + i, n - i) / cap, square = y * y;
    // Near zero the form with e^x cancels, and tanh's series takes over.
    constexpr float kTaylor[] = {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1};
    Floats series = splat(62.0f / 2835);
    UNROLL for (float coefficient : kTaylor) series = fma(series, square, splat(coefficient));
    store_some(out + i, (abs(y) < 0.25f ? y * series : 1.0f - 2.0f / (exp(y + y) + 1.0f)) * cap, n - i);
  }
}

}  // namespace jitney::JITNEY_ISA
