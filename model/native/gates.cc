// Routing to experts and mixing their results, DeltaNet's decay, activations, and soft-capping.
//
// Scalar functions are computed in double precision, so that the rounded result does not depend on the C library.
#include <cmath>

#include "call.h"

namespace jitney {
namespace {

void route(Call& call) {
  const auto live = call.input<ffi::PRED>({kAny, kAny});
  const auto scores = call.input<ffi::F32>({live.shape[0], live.shape[1], kAny});
  const auto experts = call.output<ffi::S32>({live.shape[0], live.shape[1], kAny});
  const int64_t count = scores.shape[2], chosen = experts.shape[2];
  require(chosen >= 1 && chosen <= count, "the number of experts to choose is out of range");
  const auto shares = call.output<ffi::F32>({live.shape[0], live.shape[1], chosen});
  const bool normalize = call.integer("normalize");
  std::fill_n(experts.data, experts.size, 0);
  call.for_tokens(live, shares, [&](int64_t token) {
    const float* score = &scores[token * count];
    int32_t* best = &experts[token * chosen];
    bool broken = false;
    // An insertion sort of the few best, which stays in bounds whatever a NaN does to the order.
    for (int64_t expert = 0; expert < count; ++expert) {
      broken |= std::isnan(score[expert]);
      int64_t place = std::min(expert, chosen);
      for (; place > 0 && score[expert] > score[best[place - 1]]; --place)
        if (place < chosen) best[place] = best[place - 1];
      if (place < chosen) best[place] = expert;
    }
    auto mass = [&](int64_t expert) { return std::exp(static_cast<double>(score[expert]) - score[best[0]]); };
    double total = broken ? NAN : 0;
    for (int64_t index = 0; index < (normalize ? chosen : count); ++index)
      total += mass(normalize ? best[index] : index);
    for (int64_t index = 0; index < chosen; ++index) shares[token * chosen + index] = mass(best[index]) / total;
  }, count / chosen * (normalize ? 4 : kLibmWeight));
}

void mix(Call& call) {
  const auto live = call.input<ffi::PRED>({kAny, kAny});
  const auto outputs = call.input<ffi::F32>({live.shape[0], live.shape[1], kAny, kAny});
  const int64_t chosen = outputs.shape[2], width = outputs.shape[3];
  const auto shares = call.input<ffi::F32>({live.shape[0], live.shape[1], chosen});
  const auto plus = call.input<ffi::F32>({live.shape[0], live.shape[1], width});
  const auto out = call.output<ffi::F32>({live.shape[0], live.shape[1], width});
  call.for_tokens(live, out, [&](int64_t token) {
    call.kernels().mix(outputs.data + token * chosen * width, shares.data + token * chosen, chosen, width,
                       plus.data + token * width, out.data + token * width);
  });
}

void decay(Call& call) {
  const auto live = call.input<ffi::PRED>({kAny, kAny});
  const auto x = call.input<ffi::F32>({live.shape[0], live.shape[1], kAny});
  const int64_t heads = x.shape[2];
  const auto bias = call.input<ffi::F32>({heads}), rate = call.input<ffi::F32>({heads});
  const auto out = call.output<ffi::F32>({live.shape[0], live.shape[1], heads});
  call.for_tokens(live, out, [&](int64_t token) {
    for (int64_t head = 0; head < heads; ++head) {
      const double y = x[token * heads + head] + bias[head];
      out[token * heads + head] = rate[head] * (std::max(y, 0.0) + std::log1p(std::exp(-std::abs(y))));
    }
  }, kLibmWeight);
}

void activate(Call& call) {
  const auto live = call.input<ffi::PRED>({kAny, kAny});
  const auto x = call.input<ffi::F32>({live.shape[0], live.shape[1], kAny});
  const int64_t size = x.shape[2];
  const auto out = call.output<ffi::F32>({live.shape[0], live.shape[1], size});
  const Activation activation = call.activation();
  call.for_tokens(live, out, [&](int64_t token) {
    call.kernels().activate(x.data + token * size, size, activation, out.data + token * size);
  });
}

void soft_cap(Call& call) {
  const auto live = call.input<ffi::PRED>({kAny, kAny});
  const auto x = call.input<ffi::F32>({live.shape[0], live.shape[1], kAny});
  const int64_t size = x.shape[2];
  const auto out = call.output<ffi::F32>({live.shape[0], live.shape[1], size});
  const float cap = call.real("cap");
  call.for_tokens(live, out, [&](int64_t token) {
    call.kernels().soft_cap(x.data + token * size, size, cap, out.data + token * size);
  });
}

}  // namespace
}  // namespace jitney

JITNEY_OPERATION(route);
JITNEY_OPERATION(mix);
JITNEY_OPERATION(decay);
JITNEY_OPERATION(activate);
JITNEY_OPERATION(soft_cap);
