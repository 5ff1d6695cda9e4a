// The table of an instruction set that adds a way to multiply to another set, JITNEY_BASE, and shares the rest.
#if defined(JITNEY_BF16)
#include "matmul_bfloat.h"
#elif defined(JITNEY_I8MM)
#include "matmul_i8mm.h"
#else
#include "matmul_int.h"
#endif

namespace jitney::JITNEY_BASE {
const Kernels* kernels();
}

namespace jitney::JITNEY_ISA {
namespace {

#if defined(JITNEY_BF16)

void extend(Kernels& k) { k.matmul[kBF16][1] = {float_row_bytes<uint16_t>, prepare_bfloats, multiply_bfloats}; }

#else

#if defined(JITNEY_I8MM)
// The matrix instruction would half idle on one row. The bits are the same either way.
template <int kLayout>
void replace(Matmul& fast) {
  fast.multiply = [](const Tile& tile) {
    if (tile.rows > 1) multiply_matrices<kLayout>(tile);
    else JITNEY_BASE::kernels()->matmul[kLayout][1].multiply(tile);
  };
}
#else
template <int kLayout>
void replace(Matmul& fast) { fast = {rounded_row_bytes, prepare_rounded<kLayout>, multiply_rounded<kLayout>}; }
#endif

template <int kLayout = 0>
void extend(Kernels& k) {
  if constexpr (kLayouts[kLayout].integer()) replace<kLayout>(k.matmul[kLayout][1]);
  if constexpr (kLayout + 1 < kLayoutCount) extend<kLayout + 1>(k);
}

#endif

}  // namespace

const Kernels* kernels() {
  static const Kernels all = [] {
    Kernels k = *JITNEY_BASE::kernels();
    extend(k);
    return k;
  }();
  return &all;
}

}  // namespace jitney::JITNEY_ISA
