// The operations on one token's vectors: norms and rotary embedding.
#include <cmath>

#include "call.h"

namespace jitney {
namespace {

void norm(Call& call) {
  const auto live = call.input<ffi::PRED>({kAny, kAny});
  const auto x = call.input<ffi::F32>({live.shape[0], live.shape[1], kAny, kAny});
  const int64_t heads = x.shape[2], size = x.shape[3];
  const auto weight = call.input<ffi::F32>({size});
  const auto bias = call.optional<ffi::F32>({size});
  const auto out = call.output<ffi::F32>({live.shape[0], live.shape[1], heads, size});
  const float epsilon = call.real("epsilon");
  const bool centre = call.integer("centre");
  call.for_tokens(live, out, [&](int64_t token) {
    for (int64_t at = token * heads * size; at < (token + 1) * heads * size; at += size)
      call.kernels().norm(&x[at], size, weight.data, bias.data, epsilon, centre, &out[at]);
  });
}

void rotation(Call& call) {
  const auto live = call.input<ffi::PRED>({kAny, kAny});
  const auto positions = call.input<ffi::S32>({live.shape[0], live.shape[1]});
  const auto frequencies = call.input<ffi::F32>({kAny});
  const int64_t pairs = frequencies.size;
  const auto out = call.output<ffi::F32>({live.shape[0], live.shape[1], 2, pairs});
  const float gain = call.real("gain");
  call.for_tokens(live, out, [&](int64_t token) {
    for (int64_t pair = 0; pair < pairs; ++pair) {
      // Double precision, so that the rounded result does not depend on the C library's last bit.
      const double angle = static_cast<float>(positions[token]) * frequencies[pair];
      out[2 * token * pairs + pair] = static_cast<float>(std::cos(angle)) * gain;
      out[(2 * token + 1) * pairs + pair] = static_cast<float>(std::sin(angle)) * gain;
    }
  }, kLibmWeight);
}

void rotate(Call& call) {
  const auto live = call.input<ffi::PRED>({kAny, kAny});
  const auto x = call.input<ffi::F32>({live.shape[0], live.shape[1], kAny, kAny});
  const auto rotation = call.input<ffi::F32>({live.shape[0], live.shape[1], 2, kAny});
  const int64_t heads = x.shape[2], size = x.shape[3], pairs = rotation.shape[3];
  require(2 * pairs <= size, "the rotation is wider than a head");
  const auto out = call.output<ffi::F32>({live.shape[0], live.shape[1], heads, size});
  const bool interleaved = call.integer("interleaved");
  call.for_tokens(live, out, [&](int64_t token) {
    for (int64_t at = token * heads * size; at < (token + 1) * heads * size; at += size)
      call.kernels().rotate(&x[at], size, rotation.data + 2 * token * pairs, pairs, interleaved, &out[at]);
  });
}

}  // namespace
}  // namespace jitney

JITNEY_OPERATION(norm);
JITNEY_OPERATION(rotation);
JITNEY_OPERATION(rotate);
