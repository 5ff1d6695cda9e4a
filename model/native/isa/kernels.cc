// One instruction set's table of kernels.
#include "attention.h"
#include "gates.h"
#include "matmul_float.h"
#include "matmul_int.h"
#include "recurrent.h"
#include "sampling.h"
#include "vectors.h"

namespace jitney::JITNEY_ISA {
namespace {

template <int kLayout>
void add_layouts(Kernels& k) {
  Matmul &exact = k.matmul[kLayout][0], &fast = k.matmul[kLayout][1];
  if constexpr (kLayouts[kLayout].integer()) {
    exact = {float_row_bytes<float>, prepare_floats, multiply_unpacked<kLayout>};
    fast = {rounded_row_bytes, prepare_rounded<kLayout>, multiply_rounded<kLayout>};
  } else {
    exact = fast = {float_row_bytes<float>, prepare_floats, multiply_floats<kLayout>};
  }
  k.unpack_row[kLayout] = unpack_row<kLayout>;
  if constexpr (kLayout + 1 < kLayoutCount) add_layouts<kLayout + 1>(k);
}

Kernels table() {
  Kernels k{};
  add_layouts<0>(k);
  k.attention[0] = {write_position<float>, read_positions<float>};
  k.attention[1] = {write_position<uint16_t>, read_positions<uint16_t>};
  k.norm = norm;
  k.rotate = rotate;
  k.mix = mix;
  k.convolve = convolve;
  k.delta_rule = delta_rule;
  k.activate = activate;
  k.soft_cap = soft_cap;
  k.argmax = argmax;
  k.weigh = weigh;
  k.log_shares = log_shares;
  k.draw = draw;
  return k;
}

}  // namespace

const Kernels* kernels() {
  static const Kernels all = table();
  return &all;
}

}  // namespace jitney::JITNEY_ISA
