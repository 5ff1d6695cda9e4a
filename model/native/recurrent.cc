// The operations with recurrent state, which they update in place. The array of rings is the last input and output.
#include "call.h"

namespace jitney {
namespace {

// Each row's ring within `states`, [layers, slots, ring, ...]. Reads the slots, the lengths and the layer from the
// call, and zeroes the padding's part of `out`.
std::vector<Ring> read_rings(Call& call, const Array<const bool>& live, const Array<float>& states, int64_t stride,
                             const Array<float>& out) {
  const int64_t rows = live.shape[0], tokens = live.shape[1], slot_count = states.shape[1], size = states.shape[2];
  const auto slots = call.input<ffi::S32>({rows}), lengths = call.input<ffi::S32>({rows});
  const int64_t layer = call.input<ffi::S32>({})[0], each = live.size ? out.size / live.size : 0;
  require(layer >= 0 && layer < states.shape[0], "the layer is out of range");
  require(size > 0, "the ring is empty");
  std::vector<Ring> rings(rows);
  std::vector<bool> taken(slot_count);
  for (int64_t row = 0; row < rows; ++row) {
    int64_t count = 0;
    while (count < tokens && live[row * tokens + count]) ++count;
    std::fill_n(out.data + (row * tokens + count) * each, (tokens - count) * each, 0.0f);
    if (!count) continue;
    require(lengths[row] >= 0, "a length is negative");
    require(slots[row] >= 0 && slots[row] < slot_count, "a slot is out of range");
    require(!taken[slots[row]], "two rows have the same slot");
    taken[slots[row]] = true;
    float* entries = states.data + (layer * slot_count + slots[row]) * size * stride;
    rings[row] = {entries, size, stride, lengths[row], count, tokens < size};
  }
  return rings;
}

void convolve(Call& call) {
  const auto live = call.input<ffi::PRED>({kAny, kAny});
  const int64_t rows = live.shape[0], tokens = live.shape[1];
  const auto x = call.input<ffi::F32>({rows, tokens, kAny});
  const int64_t channels = x.shape[2];
  const auto filters = call.input<ffi::F32>({channels, kAny});
  const int64_t taps = filters.shape[1];
  require(taps >= 2 && taps <= kMostTaps, "the number of taps is out of range");
  const auto out = call.output<ffi::F32>({rows, tokens, channels});
  const auto states = call.output<ffi::F32>({kAny, kAny, kAny, taps - 1, channels});
  const std::vector<Ring> rings = read_rings(call, live, states, (taps - 1) * channels, out);

  const Activation activation = call.activation();
  constexpr int64_t kStrip = 256;
  const int64_t strips = (channels + kStrip - 1) / kStrip;
  parallel_for(threads_for(call.threads(), out.size * taps), rows * strips, [&](int64_t item) {
    const int64_t row = item / strips, begin = item % strips * kStrip, at = row * tokens * channels;
    if (!rings[row].count) return;
    const Convolution convolution{&x[at], filters.data, &out[at], channels, taps};
    call.kernels().convolve(convolution, rings[row], activation, begin, std::min(begin + kStrip, channels));
  });
}

void delta_rule(Call& call) {
  const auto live = call.input<ffi::PRED>({kAny, kAny});
  const int64_t rows = live.shape[0], tokens = live.shape[1];
  const auto queries = call.input<ffi::F32>({rows, tokens, kAny, kAny});
  const int64_t key_heads = queries.shape[2], key_size = queries.shape[3];
  const auto keys = call.input<ffi::F32>({rows, tokens, key_heads, key_size});
  const auto values = call.input<ffi::F32>({rows, tokens, kAny, kAny});
  const int64_t heads = values.shape[2], size = values.shape[3];
  require(key_heads > 0 && heads % key_heads == 0, "the value heads do not divide among the key heads");
  require(key_size > 0 && size > 0, "a head is empty");
  const auto decay = call.input<ffi::F32>({rows, tokens, heads});
  const auto strength = call.input<ffi::F32>({rows, tokens, heads});
  const auto out = call.output<ffi::F32>({rows, tokens, heads, size});
  const auto states = call.output<ffi::F32>({kAny, kAny, kAny, heads, key_size, size});
  const std::vector<Ring> rings = read_rings(call, live, states, heads * key_size * size, out);

  parallel_for(threads_for(call.threads(), out.size * key_size), rows * heads, [&](int64_t item) {
    const int64_t row = item / heads, head = item % heads;
    Ring ring = rings[row];
    if (!ring.count) return;
    ring.entries += head * key_size * size;
    const int64_t key = (row * tokens * key_heads + head % key_heads) * key_size, gate = row * tokens * heads + head;
    const DeltaHead one{&queries[key], &keys[key], &values[gate * size], &decay[gate], &strength[gate],
                        &out[gate * size], key_heads, heads, key_size, size};
    call.kernels().delta_rule(one, ring);
  });
}

}  // namespace
}  // namespace jitney

JITNEY_OPERATION(convolve);
JITNEY_OPERATION(delta_rule);
