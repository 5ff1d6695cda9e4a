// What each instruction set provides. Handlers check buffers and share out work; kernels (isa/) only compute.
//
// Every kernel gives an output one order of operations, which depends on neither the other rows of the call nor the
// thread that runs it. That is the whole of bit-identity.
#pragma once

#include <cstdint>

#include "layouts.h"
#include "recurrent.h"

namespace jitney {

constexpr int kPage = 16;
constexpr int kTilePanels = 2;
constexpr int kTileRows = 132;
constexpr int kPreparedSlack = 256;
constexpr int kQueryRows = 6;

enum Activation { kIdentity, kSilu, kGeluTanh, kGelu, kSigmoid, kRelu };

// out = activation(product + the tile's bias) * times + plus, for the pointers that are not null.
struct Epilogue {
  const float *times, *plus;
  Activation activation;
  float* out;
};

// What suits the processor's caches. No result depends on it.
struct Tuning {
  int64_t prefetch_bytes = 4096;   // how far ahead weights are fetched
  int64_t tile_bytes = 512 << 10;  // of a tile's prepared rows, which are read once for every pair of panels
};

// Up to kTileRows prepared rows against kTilePanels panels.
struct Tile {
  const Matrix* weight;
  const float* bias;
  int64_t panel;
  const void* prepared;
  int rows;
  const int64_t* targets;  // each row's place in the output
  const Epilogue* epilogue;
  Tuning tuning = {};
};

// A way to multiply by one layout. `prepare` writes a row's activations in the form that `multiply` reads, which may
// look at, but not use, kPreparedSlack bytes past the last.
struct Matmul {
  int64_t (*row_bytes)(int64_t k);
  void (*prepare)(const float* x, int64_t k, void* prepared, int row, int rows);
  void (*multiply)(const Tile&);
};

// One row's pages for one layer and key-value head. A key page is [key_size, kPage]; a value page is
// [kPage, value_size]. Where `values` is null, the values are the first channels of the keys.
struct Head {
  void *keys, *values;
  const int32_t* table;
  int64_t key_size, value_size;
};

struct Queries {
  int rows;
  const float* in[kQueryRows];
  float* out[kQueryRows];
  int64_t first[kQueryRows], last[kQueryRows];  // the positions that each sees; neither decreases with the row
  float sinks[kQueryRows];                      // -inf for none
  float scale, cap;                             // a cap of 0 is none
};

struct Attention {
  void (*write)(const Head&, int64_t position, const float* key, const float* value);
  void (*read)(const Head&, const Queries&);
};

// A token's mass is exp((logit - top) * sharpness), or nothing if it falls under either limit.
struct Weighing {
  float top, sharpness, least_logit, least_mass;
};

struct Kernels {
  Matmul matmul[kLayoutCount][2];  // exact, fast
  void (*unpack_row[kLayoutCount])(const Matrix&, int64_t row, float* out);
  Attention attention[2];  // float32, float16
  void (*norm)(const float* x, int64_t n, const float* weight, const float* bias, float epsilon, bool centre,
               float* out);
  void (*rotate)(const float* x, int64_t n, const float* rotation, int64_t pairs, bool interleaved, float* out);
  void (*mix)(const float* outputs, const float* shares, int64_t chosen, int64_t n, const float* plus, float* out);
  void (*convolve)(const Convolution&, const Ring&, Activation, int64_t begin, int64_t end);  // some channels
  void (*delta_rule)(const DeltaHead&, const Ring&);
  void (*activate)(const float* x, int64_t n, Activation, float* out);
  void (*soft_cap)(const float* x, int64_t n, float cap, float* out);
  int64_t (*argmax)(const float* x, int64_t n);  // -1 if there is a NaN
  double (*weigh)(const float* logits, int64_t n, const Weighing&, float* masses);  // returns their sum
  // Writes log(mass / total), and -inf for what is cut. `out` may be `masses`.
  void (*log_shares)(const float* logits, int64_t n, const Weighing&, const float* masses, double total, float* out);
  int64_t (*draw)(const float* logprobs, int64_t n, const uint32_t* seed, uint32_t counter);
};

// The kernels for an instruction set, numbered among those that this processor has, or null.
const Kernels* kernels_for(int64_t isa);
Tuning own_tuning();

}  // namespace jitney
