// Runs every kernel of a library on fixed inputs, without Python or XLA, so that an emulator can afford to.
//
//     run_kernels LIBRARY > results
//
// A result is the line "set/name count", followed by that many floats. test_arm.py judges them.
#include <dlfcn.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "../../model/native/kernels.h"
#include "../../model/native/pool.h"

using namespace jitney;
using std::string, std::to_string;
using Values = std::vector<float>;

std::mt19937 bits;
string set;

void emit(const string& name, const Values& values) {
  printf("%s/%s %zu\n", set.c_str(), name.c_str(), values.size());
  fwrite(values.data(), sizeof(float), values.size(), stdout);
}

Values uniform(int64_t count, float reach = 1) {
  Values values(count);
  for (float& value : values) value = (static_cast<int>(bits() % 65536) - 32768) * 0x1p-15f * reach;
  return values;
}

// Random bytes, but for the bits of each pair of them that keep a float's exponent moderate.
std::vector<uint16_t> masked(int64_t bytes, uint16_t free, uint16_t fixed = 0) {
  std::vector<uint16_t> pairs(bytes / 2);
  for (uint16_t& pair : pairs) pair = (bits() & free) | fixed;
  return pairs;
}

void matmuls(const Kernels& kernels, int index) {
  const Layout& layout = kLayouts[index];
  const int64_t n = 70, k = layout.bits() ? 512 : 302, panels = 5, rows = 37;
  const int64_t codes_stride = k * kPanel * (layout.bits() ? layout.bits() : index == kF32 ? 32 : 16) / 8;
  const int64_t scales_stride = layout.bits() ? k / layout.span * layout.scale_bytes() * kPanel : 0;
  const int64_t subscales_stride = layout.span > kBlock ? k / layout.group * layout.terms() * kPanel : 0;
  const auto codes = layout.bits()   ? masked(panels * codes_stride, 0xffff)
                     : index == kF16 ? masked(panels * codes_stride, 0xb7ff)
                                     : masked(panels * codes_stride, 0x81ff, 0x3c00);
  const auto scales = layout.scale == kHalf       ? masked(panels * scales_stride, 0xa7ff)
                      : layout.scale == kExponent ? masked(panels * scales_stride, 0x0707, 0x7878)
                                                  : masked(panels * scales_stride, 0x810f, 0x3c00);
  const auto subscales = masked(panels * subscales_stride, 0xffff);
  auto bytes = [](const auto& pairs) { return reinterpret_cast<const char*>(pairs.data()); };
  const Matrix m{bytes(codes), bytes(scales), bytes(subscales), codes_stride, scales_stride, subscales_stride,
                 n,            k,             panels,           index};
  const Values x = uniform(rows * k), bias = uniform(n), plus = uniform(rows * n);
  std::vector<int64_t> targets(rows);
  std::iota(targets.begin(), targets.end(), 0);

  Values out(n * k);
  for (int64_t row = 0; row < n; ++row) kernels.unpack_row[index](m, row, &out[row * k]);
  emit("weights/" + to_string(index), out);
  for (const bool fast : {false, true}) {
    const Matmul& matmul = kernels.matmul[index][fast];
    for (const int together : {37, 1, 2, 5, 9, 13}) {
      out.assign(rows * n, NAN);
      const Epilogue epilogue{nullptr, plus.data(), kIdentity, out.data()};
      for (int64_t first = 0; first < rows; first += together) {
        const int count = std::min<int64_t>(together, rows - first);
        void* prepared = scratch(Scratch::kOperation, count * matmul.row_bytes(k) + kPreparedSlack);
        for (int row = 0; row < count; ++row) matmul.prepare(&x[(first + row) * k], k, prepared, row, count);
        parallel_for(together == 13 ? 3 : 1, (panels + 1) / kTilePanels, [&](int64_t item) {
          matmul.multiply({&m, bias.data(), item * kTilePanels, prepared, count, &targets[first], &epilogue});
        });
      }
      emit((fast ? "fast/" : "exact/") + to_string(index) + "@" + to_string(together), out);
    }
  }
}

void attention(const Kernels& kernels, bool half, bool latent) {
  const int64_t positions = 54, key_size = 44, value_size = 38, window = 21;
  const int32_t table[] = {2, 0, 3, 1};
  Values key_pool(4 * kPage * key_size), value_pool(4 * kPage * value_size), out(positions * value_size);
  const Head head{key_pool.data(), latent ? nullptr : value_pool.data(), table, key_size, value_size};
  const Values keys = uniform(positions * key_size), values = uniform(positions * value_size);
  const Values queries = uniform(positions * key_size, 4);
  for (int64_t at = 0; at < positions; ++at)
    kernels.attention[half].write(head, at, &keys[at * key_size], &values[at * value_size]);
  for (const int together : {6, 1, 2, 3}) {
    for (int64_t first = 0; first < positions; first += together) {
      Queries q{};
      q.scale = 0.3f, q.cap = half ? 5 : 0;
      for (int64_t at = first; q.rows < together; ++q.rows, ++at) {
        q.in[q.rows] = &queries[at * key_size], q.out[q.rows] = &out[at * value_size];
        q.first[q.rows] = half ? 0 : std::max<int64_t>(0, at - window), q.last[q.rows] = at;
        q.sinks[q.rows] = at % 2 ? 0.5f : -INFINITY;
      }
      kernels.attention[half].read(head, q);
    }
    emit("attention/" + to_string(half) + to_string(latent) + "@" + to_string(together), out);
  }
}

void recurrences(const Kernels& kernels) {
  const int64_t tokens = 6, size = 22, taps = 4;
  const Values x = uniform(tokens * size), keys = uniform(tokens * size, 0.3f), queries = uniform(tokens * size);
  const Values filters = uniform(size * taps), gates(tokens, 0.7f);
  for (const int together : {6, 1, 2}) {
    Values recent((taps - 1) * size), state(size * size), convolved(tokens * size), recalled(tokens * size);
    for (int64_t first = 0, at = 0; first < tokens; first += together, at = first * size) {
      kernels.convolve({&x[at], filters.data(), &convolved[at], size, taps},
                       {recent.data(), 1, 0, first, together, false}, kSilu, 0, size);
      kernels.delta_rule({&queries[at], &keys[at], &x[at], &gates[first], &gates[first], &recalled[at], 1, 1, size, size},
                         {state.data(), 1, 0, first, together, false});
    }
    emit("convolve@" + to_string(together), convolved);
    emit("delta_rule@" + to_string(together), recalled);
  }
}

void vectors(const Kernels& kernels) {
  const int64_t n = 203;
  const Values x = uniform(3 * n, 6), weight = uniform(n), bias = uniform(n);
  Values out(n);
  for (const bool other : {false, true}) {
    kernels.norm(x.data(), n, weight.data(), other ? bias.data() : nullptr, 1e-5f, other, out.data());
    emit("norm/" + to_string(other), out);
    kernels.rotate(x.data(), n, weight.data(), 99, other, out.data());
    emit("rotate/" + to_string(other), out);
  }
  for (int activation = kIdentity; activation <= kRelu; ++activation) {
    kernels.activate(x.data(), n, static_cast<Activation>(activation), out.data());
    emit("activate/" + to_string(activation), out);
  }
  kernels.mix(x.data(), weight.data(), 3, n, bias.data(), out.data());
  emit("mix", out);
  kernels.soft_cap(x.data(), n, 4, out.data());
  emit("soft_cap", out);

  const int64_t best = kernels.argmax(x.data(), n);
  const Weighing weighing{x[best], 0.8f, -3, 1e-3f};
  kernels.log_shares(x.data(), n, weighing, out.data(), kernels.weigh(x.data(), n, weighing, out.data()), out.data());
  emit("log_shares", out);
  Values tokens{static_cast<float>(best)};
  const uint32_t seed[] = {1, 2};
  for (uint32_t counter = 0; counter < 200; ++counter) tokens.push_back(kernels.draw(out.data(), n, seed, counter));
  emit("draw", tokens);

  volatile float small = 1e-30f;
  emit("denormal", {small * 1e-10f * 1e30f * 1e10f});
}

int main(int count, char** arguments) {
  void* library = count == 2 ? dlopen(arguments[1], RTLD_NOW) : nullptr;
  if (!library) return fprintf(stderr, "%s\n", count == 2 ? dlerror() : "usage: run_kernels LIBRARY"), 2;
  const auto name_of = reinterpret_cast<const char* (*)(int)>(dlsym(library, "jitney_instruction_set"));
  const auto kernels_of = reinterpret_cast<const Kernels* (*)(int)>(dlsym(library, "jitney_kernels"));
  FlushDenormals flush;
  for (int index = 0; name_of(index); ++index) {
    const Kernels& kernels = *kernels_of(index);
    set = name_of(index), bits.seed(0);
    for (int layout = 0; layout < kLayoutCount; ++layout) matmuls(kernels, layout);
    for (const bool half : {false, true}) attention(kernels, half, false), attention(kernels, half, true);
    recurrences(kernels);
    vectors(kernels);
  }
}
