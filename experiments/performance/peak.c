// Loops of independent multiply-adds in registers. Each returns how many it did.
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#ifdef __x86_64__
#include <immintrin.h>
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
enum { SUMS = 12, STEPS = 1 << 24 };
static volatile Floats hidden;  // so that the compiler can skip nothing

#define PEAK(name, products, step)                                                \
  long name(void) {                                                               \
    Floats x = hidden, sums[SUMS];                                                \
    for (int i = 0; i < SUMS; ++i) sums[i] = hidden;                              \
    for (long n = 0; n < STEPS; ++n)                                              \
      _Pragma("GCC unroll 12") for (int i = 0; i < SUMS; ++i) sums[i] = (step);   \
    for (int i = 0; i < SUMS; ++i) hidden = sums[i];                              \
    return (long)STEPS * SUMS * LANES * products;                                 \
  }

PEAK(float32, 1, sums[i] * x + x)
#ifdef __AVX512BF16__
PEAK(bfloat16, 2, _mm512_dpbf16_ps(sums[i], (__m512bh)x, (__m512bh)x))
#endif
#ifdef __AVX512VNNI__
PEAK(int8, 4, (Floats)_mm512_dpbusd_epi32((__m512i)sums[i], (__m512i)x, (__m512i)x))
#endif
