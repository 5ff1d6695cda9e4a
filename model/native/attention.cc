// Paged attention: writes the new keys and values into the pool, in place, then reads each row's pages.
#include <cmath>

#include "call.h"

namespace jitney {
namespace {

struct Item {
  int64_t row, head, begin, end;  // `begin` and `end` count (token, query head of the group) pairs
};

// Items of up to `size` pairs, where each row has `counts[row]` tokens and each token `shared` pairs for every head.
std::vector<Item> cut(const std::vector<int64_t>& counts, int64_t heads, int64_t shared, int64_t size) {
  std::vector<Item> items;
  for (int64_t row = 0; row < static_cast<int64_t>(counts.size()); ++row)
    for (int64_t head = 0; head < heads; ++head)
      for (int64_t begin = 0; begin < counts[row] * shared; begin += size)
        items.push_back({row, head, begin, std::min(begin + size, counts[row] * shared)});
  return items;
}

void attend(Call& call) {
  const auto live = call.input<ffi::PRED>({kAny, kAny});
  const int64_t rows = live.shape[0], tokens = live.shape[1];
  const auto queries = call.input<ffi::F32>({rows, tokens, kAny, kAny});
  const int64_t heads = queries.shape[2], key_size = queries.shape[3];
  const auto out = call.output<ffi::F32>({rows, tokens, heads, kAny});
  const int64_t value_size = out.shape[3];

  // The pools are the last two inputs, and these outputs are the same memory.
  const ffi::AnyBuffer key_buffer = call.any_output();
  const ffi::DataType type = key_buffer.element_type() == ffi::F16 ? ffi::F16 : ffi::F32;
  const auto key_pool = checked<char>(key_buffer, type, {kAny, kAny, kAny, kPage, key_size});
  const int64_t layers = key_pool.shape[0], groups = key_pool.shape[1], pages = key_pool.shape[2];
  const auto value_pool = checked<char>(call.any_output(), type, {layers, groups, pages, kPage, kAny});
  const bool latent = value_pool.shape[4] == 0;
  require(latent ? value_size > 0 && value_size <= key_size : value_size == value_pool.shape[4],
          "the size of the values does not match the pool");
  require(groups > 0 && heads % groups == 0, "the query heads do not divide among the key-value heads");

  const float* keys = call.optional<ffi::F32>({rows, tokens, groups, key_size}).data;
  const float* values = call.optional<ffi::F32>({rows, tokens, groups, value_size}).data;
  require((values != nullptr) == (keys && !latent), "values come with keys, and only for a pool that holds them");
  const auto table = call.input<ffi::S32>({rows, kAny});
  const auto lengths = call.input<ffi::S32>({rows});
  const int64_t layer = call.input<ffi::S32>({})[0], window = call.input<ffi::S32>({})[0], width = table.shape[1];
  const float* sinks = call.optional<ffi::F32>({heads}).data;
  require(layer >= 0 && layer < layers, "the layer is out of range");
  auto first_seen = [&](int64_t position) { return window > 0 ? std::max<int64_t>(0, position - window + 1) : 0; };

  const int64_t shared = heads / groups, each = heads * value_size;
  std::vector<int64_t> counts(rows);
  int64_t total = 0, work = 0;
  for (int64_t row = 0; row < rows; ++row) {
    int64_t wanted = 0;
    while (wanted < tokens && live[row * tokens + wanted]) ++wanted;
    require(!wanted || lengths[row] >= 0, "a length is negative");
    const int64_t count = counts[row] = std::clamp<int64_t>(width * kPage - lengths[row], 0, wanted);
    const int64_t first = first_seen(lengths[row]);
    for (int64_t page = first / kPage; count && page * kPage < lengths[row] + count; ++page)
      require(table[row * width + page] >= 0 && table[row * width + page] < pages, "a page is outside the pool");
    float* results = out.data + row * tokens * each;
    std::fill(results + count * each, results + wanted * each, NAN);
    std::fill(results + wanted * each, results + tokens * each, 0.0f);
    total += count;
    work += count * heads * key_size * (lengths[row] + count - first);
  }

  const Attention& attention = call.kernels().attention[type == ffi::F16];
  auto head_of = [&](int64_t row, int64_t head) {
    const int64_t offset = (layer * groups + head) * pages * kPage * (type == ffi::F16 ? 2 : 4);
    return Head{key_pool.data + offset * key_size, latent ? nullptr : value_pool.data + offset * value_size,
                &table[row * width], key_size, value_size};
  };
  const std::vector<Item> writes = keys ? cut(counts, groups, 1, 2 * kPage) : std::vector<Item>{};
  parallel_for(threads_for(call.threads(), total * groups * key_size * kPage), writes.size(), [&](int64_t index) {
    const auto [row, head, begin, end] = writes[index];
    for (int64_t token = begin; token < end; ++token) {
      const int64_t at = (row * tokens + token) * groups + head;
      const float* value = latent ? nullptr : values + at * value_size;
      attention.write(head_of(row, head), lengths[row] + token, keys + at * key_size, value);
    }
  });
  // A decode step has few queries. Where whole tiles would leave threads idle, they are made smaller.
  const int threads = std::max(1, threads_for(call.threads(), work));
  const int64_t tile_rows = std::clamp<int64_t>((total * heads + threads - 1) / threads, 1, kQueryRows);
  const std::vector<Item> items = cut(counts, groups, shared, tile_rows);
  const float scale = call.real("scale"), cap = call.real("cap");
  parallel_for(threads, items.size(), [&](int64_t index) {
    const Item& item = items[index];
    Queries tile{};
    tile.scale = scale, tile.cap = cap;
    for (int64_t pair = item.begin; pair < item.end; ++pair, ++tile.rows) {
      const int64_t token = pair / shared, head = item.head * shared + pair % shared;
      const int64_t at = (item.row * tokens + token) * heads + head, position = lengths[item.row] + token;
      tile.in[tile.rows] = &queries[at * key_size];
      tile.out[tile.rows] = &out[at * value_size];
      tile.first[tile.rows] = first_seen(position);
      tile.last[tile.rows] = position;
      tile.sinks[tile.rows] = sinks ? sinks[head] : -INFINITY;
    }
    attention.read(head_of(item.row, item.head), tile);
  });
}

}  // namespace
}  // namespace jitney

JITNEY_OPERATION(attend);
