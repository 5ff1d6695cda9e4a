// The operations that read a packed weight: matmul and embedding lookup.
#include <numeric>

#include "call.h"

namespace jitney {
namespace {

struct Experts {
  Matrix first;
  int64_t count;

  Matrix operator[](int64_t index) const {
    Matrix m = first;
    m.codes += index * m.panels * m.codes_stride;
    m.scales += index * m.panels * m.scales_stride;
    m.subscales += index * m.panels * m.subscales_stride;
    return m;
  }
};

// Reads the layer's index, then three buffers for each part, and returns that layer's matrices.
Experts read_weight(Call& call) {
  const int64_t n = call.integer("n"), k = call.integer("k"), experts = call.integer("experts");
  const auto places = call.attribute<ffi::Span<const int64_t>>("places");  // (part, slot, layout) for each layer
  const int64_t layer = call.input<ffi::S32>({})[0];
  require(layer >= 0 && layer < static_cast<int64_t>(places.size() / 3), "the layer is out of range");
  const int64_t part = places[3 * layer], slot = places[3 * layer + 1], index = places[3 * layer + 2];
  require(index >= 0 && index < kLayoutCount, "the layout is unknown");
  require(n > 0 && k > 0 && experts > 0 && slot >= 0 && n < 1 << 28 && k < 1 << 28, "a weight's size is out of range");

  Matrix m{};
  m.n = n, m.k = k, m.panels = (n + kPanel - 1) / kPanel, m.layout = index;
  const Layout& layout = kLayouts[index];
  if (layout.bits()) {
    require(k % layout.span == 0, "a quantized row does not divide into blocks");
    m.codes_stride = k * kPanel * layout.bits() / 8;
    m.scales_stride = k / layout.span * layout.scale_bytes() * kPanel;
    m.subscales_stride = layout.span > kBlock ? k / layout.group * layout.terms() * kPanel : 0;
  } else {
    m.codes_stride = (index == kF32 ? 4 * k : index == kF16 ? 2 * k : 2 * (k + k % 2)) * kPanel;
  }
  auto slot_of = [&](int64_t stride) {
    const ffi::AnyBuffer buffer = call.any_input();
    const int64_t bytes = buffer.size_bytes(), each = m.panels * stride;
    require(!stride || (bytes % each == 0 && slot < bytes / each / experts), "a weight does not match its shape");
    return static_cast<const char*>(buffer.untyped_data()) + slot * experts * each;
  };
  for (int64_t skipped = 0; skipped < 3 * part; ++skipped) call.any_input();
  m.codes = slot_of(m.codes_stride);
  m.scales = slot_of(m.scales_stride);
  m.subscales = slot_of(m.subscales_stride);
  return {m, experts};
}

// Rows `begin` to `begin + rows` of the sorted targets, which share a matrix.
struct Group {
  Matrix weight;
  const float* bias;
  int64_t begin;
  int rows;
};

void linear(Call& call) {
  const auto live = call.input<ffi::PRED>({kAny, kAny});
  const auto out = call.output<ffi::F32>({live.shape[0], live.shape[1], kAny, call.integer("n")});
  const int64_t chosen = out.shape[2], n = out.shape[3];
  const auto x = call.input<ffi::F32>({live.shape[0], live.shape[1], kAny, call.integer("k")});
  const int64_t inputs = x.shape[2], k = x.shape[3];
  require(inputs == 1 || inputs == chosen, "the input does not match the chosen experts");
  const float* biases = call.optional<ffi::F32>({call.integer("experts"), n}).data;
  const Epilogue epilogue{call.optional<ffi::F32>({live.shape[0], live.shape[1], chosen, n}).data,
                          call.optional<ffi::F32>({live.shape[0], live.shape[1], chosen, n}).data,
                          call.activation(), out.data};
  const int32_t* choice = call.optional<ffi::S32>({live.shape[0], live.shape[1], chosen}).data;
  const Experts experts = read_weight(call);
  const Matmul& matmul = call.kernels().matmul[experts.first.layout][call.integer("fast") != 0];

  // The outputs of the live tokens, sorted by expert. Expert e's are from starts[e] to starts[e + 1].
  auto for_targets = [&](const auto& body) {
    for (int64_t token = 0; token < live.size; ++token)
      for (int64_t target = token * chosen; live[token] && target < (token + 1) * chosen; ++target)
        body(target, choice ? choice[target] : 0);
  };
  std::vector<int64_t> starts(experts.count + 2);
  for_targets([&](int64_t, int64_t expert) {
    require(expert >= 0 && expert < experts.count, "the expert is out of range");
    ++starts[expert + 2];
  });
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  const int64_t count = starts.back(), row_bytes = matmul.row_bytes(k);
  std::vector<int64_t> targets(count);
  for_targets([&](int64_t target, int64_t expert) { targets[starts[expert + 1]++] = target; });
  if (count < live.size * chosen) call.for_tokens(live, out, [](int64_t) {});

  const Tuning tuning = own_tuning();
  const int64_t most = std::clamp<int64_t>(tuning.tile_bytes / row_bytes, 48, kTileRows);
  std::vector<Group> groups;
  for (int64_t expert = 0; expert < experts.count; ++expert) {
    for (int64_t begin = starts[expert], end = starts[expert + 1]; begin < end; begin += groups.back().rows) {
      const int64_t tiles = (end - begin + most - 1) / most;
      const int rows = (end - begin + tiles - 1) / tiles;
      groups.push_back({experts[expert], biases ? biases + expert * n : nullptr, begin, rows});
    }
  }

  char* prepared = static_cast<char*>(scratch(Scratch::kOperation, count * row_bytes + kPreparedSlack));
  parallel_for(threads_for(call.threads(), count * k), count, [&](int64_t row) {
    const Group& group = *std::partition_point(groups.begin(), groups.end(),
                                               [&](const Group& g) { return g.begin + g.rows <= row; });
    const int64_t source = inputs == 1 ? targets[row] / chosen : targets[row];
    matmul.prepare(&x[source * k], k, prepared + group.begin * row_bytes, row - group.begin, group.rows);
  });
  const int64_t columns = (experts.first.panels + kTilePanels - 1) / kTilePanels;
  parallel_for(threads_for(call.threads(), count * n * k / 8), groups.size() * columns, [&](int64_t item) {
    const Group& group = groups[item / columns];
    matmul.multiply({&group.weight, group.bias, item % columns * kTilePanels, prepared + group.begin * row_bytes,
                     group.rows, &targets[group.begin], &epilogue, tuning});
  });
}

void embed(Call& call) {
  const auto live = call.input<ffi::PRED>({kAny, kAny});
  const auto ids = call.input<ffi::S32>({live.shape[0], live.shape[1]});
  const Matrix table = read_weight(call).first;
  const auto out = call.output<ffi::F32>({live.shape[0], live.shape[1], table.k});
  for (int64_t token = 0; token < live.size; ++token)
    require(!live[token] || (ids[token] >= 0 && ids[token] < table.n), "an id is outside the embedding table");
  call.for_tokens(live, out, [&](int64_t token) {
    call.kernels().unpack_row[table.layout](table, ids[token], &out[token * table.k]);
  });
}

}  // namespace
}  // namespace jitney

JITNEY_OPERATION(linear);
JITNEY_OPERATION(embed);
