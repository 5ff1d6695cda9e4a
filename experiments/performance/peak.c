// Loops of independent multiply-adds in registers. Each returns how many it did.
#if defined(__AVX512F__)
#define LANES 16
#define SUMS 24
#elif defined(__AVX__)
#define LANES 8
#define SUMS 12
#else
#define LANES 4
#define SUMS 24
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
enum { STEPS = 1 << 24 };
static volatile Floats hidden;  // so that the compiler can skip nothing

#define EACH_SUM _Pragma("GCC unroll 32") for (int i = 0; i < SUMS; ++i)
#define PEAK(name, products, step)                  \
  long name(void) {                                 \
    Floats x = hidden, sums[SUMS];                  \
    EACH_SUM sums[i] = hidden;                      \
    for (long n = 0; n < STEPS; ++n) EACH_SUM step; \
    EACH_SUM hidden = sums[i];                      \
    return (long)STEPS * SUMS * LANES * products;   \
  }

PEAK(float32, 1, sums[i] += sums[i] * x)
#ifdef __AVX512BF16__
PEAK(bfloat16, 2, __asm__("vdpbf16ps %1, %1, %0" : "+v"(sums[i]) : "v"(x)))
#endif
#if defined(__AVX512VNNI__)
PEAK(int8, 4, __asm__("vpdpbusd %1, %1, %0" : "+v"(sums[i]) : "v"(x)))
#elif defined(__AVX2__) && !defined(__AVXVNNI__)
// Without a dot product: bytes to 16-bit sums, those to 32-bit sums, and an addition.
PEAK(int8, 4, ({
       Floats products;
       __asm__ volatile("vpmaddubsw %2, %2, %1; vpmaddwd %2, %1, %1; vpaddd %1, %0, %0" : "+v"(sums[i]), "=&v"(products) : "v"(x));
     }))
#elif defined(__AVXVNNI__)
PEAK(int8, 4, __asm__("%{vex%} vpdpbusd %1, %1, %0" : "+x"(sums[i]) : "x"(x)))
#endif
