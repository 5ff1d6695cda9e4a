// Vectors of the processor's own width, and the few instructions that C++ operators do not express.
//
// Everything in this folder is compiled once for each instruction set, in the namespace JITNEY_ISA. It uses no
// templates of the standard library, since the linker could hand one set's copy of them to another. The compiler may
// not contract a * b + c: a fused multiply-add is always written `fma`.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

namespace jitney::JITNEY_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#define X86(name) _mm512_##name
using Bits = __m512i;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#define X86(name) _mm256_##name
using Bits = __m256i;
#else
constexpr int kLanes = 4;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef int8_t Bytes __attribute__((vector_size(kLanes)));

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

template <typename V>
INLINE V load(const void* from) {
  V value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <typename V>
INLINE void store(void* to, V value) { memcpy(to, &value, sizeof value); }

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Words splat_word(uint32_t x) { return x + Words{}; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats abs(Floats x) { return (Floats)((Words)x & 0x7fffffff); }

INLINE Shorts add_wrapping(Shorts a, Shorts b) {
  typedef uint16_t Unsigned __attribute__((vector_size(sizeof(Shorts))));
  return (Shorts)((Unsigned)a + (Unsigned)b);
}

// `x`, computed here. Left alone, the compiler regroups integer sums until they no longer fit in AVX2's registers.
template <typename V>
INLINE V pinned(V x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  asm("" : "+x"(x));
#endif
  return x;
}

INLINE Ints lane_numbers() {
  Ints numbers{};
  UNROLL for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// The first `count` lanes, or all of them; `fill` stands in for the rest.
INLINE Floats load_some(const float* from, int64_t count, float fill = 0) {
  if (count >= kLanes) return load<Floats>(from);
  Floats value = splat(fill);
  memcpy(&value, from, count * sizeof(float));
  return value;
}

template <typename V>
INLINE void store_some(void* to, V value, int64_t count) {
  if (count >= kLanes) return store(to, value);
  const V copy = value;
  memcpy(to, &copy, count * (sizeof(V) / kLanes));
}

// Combines the lanes as a tree, halving their number each time.
template <typename Combine>
INLINE float fold(Floats x, Combine combine) {
  UNROLL for (int half = kLanes / 2; half; half /= 2) {
    Floats partners{};
    UNROLL for (int lane = 0; lane < kLanes; ++lane) partners[lane] = x[lane ^ half];
    x = combine(x, partners);
  }
  return x[0];
}

INLINE float sum(Floats x) { return fold(x, [](Floats a, Floats b) { return a + b; }); }
INLINE float largest(Floats x) { return fold(x, [](Floats a, Floats b) { return max(a, b); }); }

// The address need not be valid. Lines go to the L2 cache, which can wait for more of them at once than L1.
INLINE void prefetch(const void* base, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset), 0, 2);
}

// To the L1 cache.
INLINE void prefetch_now(const void* base, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset), 0, 3);
}

// For lines that are about to be written and that another core may hold.
INLINE void prefetch_to_write(const void* base, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset), 1, 3);
}

#if defined(X86)

INLINE Floats fma(Floats a, Floats b, Floats c) { return X86(fmadd_ps)(a, b, c); }
INLINE Halves to_halves(Floats x) { return (Halves)X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT); }
// Unsigned bytes times signed bytes, added in pairs. The caller makes sure that the sums fit.
INLINE Shorts multiply_pairs(Words a, Words b) { return (Shorts)X86(maddubs_epi16)((Bits)a, (Bits)b); }
INLINE Ints add_pairs(Shorts x) { return (Ints)X86(madd_epi16)((Bits)x, X86(set1_epi16)(1)); }

#if defined(__AVX512F__)
INLINE Floats from_halves(Halves x) { return _mm512_cvtph_ps((__m256i)x); }
INLINE Ints load_bytes(const void* from) { return (Ints)_mm512_cvtepi8_epi32(load<__m128i>(from)); }
INLINE Halves load_bytes_as_halves(const void* from) { return (Halves)_mm256_cvtepi8_epi16(load<__m128i>(from)); }
INLINE Bytes to_bytes(Ints x) { return (Bytes)_mm512_cvtepi32_epi8((Bits)x); }
INLINE bool any(Ints mask) { return _mm512_movepi32_mask((Bits)mask); }
INLINE Bits repeated(const uint8_t* table) { return _mm512_broadcast_i32x4(load<__m128i>(table)); }
#else
INLINE Floats from_halves(Halves x) { return _mm256_cvtph_ps((__m128i)x); }
INLINE Ints load_bytes(const void* from) { return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))); }
INLINE Halves load_bytes_as_halves(const void* from) {
  return (Halves)_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(from)));
}
INLINE Bytes to_bytes(Ints x) {
  const __m256i firsts = _mm256_shuffle_epi8((Bits)x, _mm256_set1_epi32(0x0c080400));
  const __m128i low = _mm256_castsi256_si128(firsts), high = _mm256_extracti128_si256(firsts, 1);
  return (Bytes)_mm_cvtsi128_si64(_mm_unpacklo_epi32(low, high));
}
INLINE bool any(Ints mask) { return _mm256_movemask_ps((__m256)mask); }
INLINE Bits repeated(const uint8_t* table) { return _mm256_broadcastsi128_si256(load<__m128i>(table)); }
#endif

// Replaces each byte, which is under 16, by its entry in `table`.
INLINE Words look_up(const uint8_t* table, Words x) { return (Words)X86(shuffle_epi8)(repeated(table), (Bits)x); }

#else

#if defined(__aarch64__)
INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats from_halves(Halves x) { return vcvt_f32_f16((float16x4_t)x); }
INLINE Halves to_halves(Floats x) { return (Halves)vcvt_f16_f32(x); }
INLINE Words look_up(const uint8_t* table, Words x) { return (Words)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)x); }
#else
INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

INLINE Floats from_halves(Halves x) {
  const Ints bits = __builtin_convertvector(x, Ints), size = bits & 0x7fff;
  const Ints normal = (size << 13) + (size >= 0x7c00 ? Ints{} + (224 << 23) : Ints{} + (112 << 23));
  return (Floats)((Words)(size < 0x400 ? (Ints)(to_floats(size) * 0x1p-24f) : normal) | (Words)(bits & 0x8000) << 16);
}

INLINE Halves to_halves(Floats x) {
  const Words size = (Words)abs(x);
  const Words normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Words subnormal = (Words)(abs(x) + 0.5f) - (126 << 23);
  const Words huge = size > 0x7f800000 ? splat_word(0x7e00) : splat_word(0x7c00);
  const Words bits = size >= 143 << 23 ? huge : size < 113 << 23 ? subnormal : normal;
  return __builtin_convertvector(bits | ((Words)x >> 16 & 0x8000), Halves);
}

INLINE Words look_up(const uint8_t* table, Words x) {
  uint8_t bytes[sizeof x];
  store(bytes, x);
  for (uint8_t& byte : bytes) byte = table[byte];
  return load<Words>(bytes);
}
#endif

INLINE Shorts multiply_pairs(Words a, Words b) {
  const Shorts even = (Shorts)(b << 8 & 0xff00ff00) >> 8, odd = (Shorts)b >> 8;
  return (Shorts)(a & 0x00ff00ff) * even + (Shorts)(a >> 8 & 0x00ff00ff) * odd;
}

INLINE Ints add_pairs(Shorts x) { return ((Ints)((Words)x << 16) >> 16) + ((Ints)x >> 16); }
INLINE Ints load_bytes(const void* from) { return __builtin_convertvector(load<Bytes>(from), Ints); }
INLINE Halves load_bytes_as_halves(const void* from) { return __builtin_convertvector(load<Bytes>(from), Halves); }
INLINE Bytes to_bytes(Ints x) { return __builtin_convertvector(x, Bytes); }
INLINE bool any(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

#endif

// fma(a, splat(b), c), with the broadcast inside the instruction where the processor has that form.
INLINE Floats fma_broadcast(Floats a, const float& b, Floats c) {
#if defined(__AVX512F__)
  asm("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(c) : "v"(a), "m"(b));
  return c;
#else
  return fma(a, splat(b), c);
#endif
}

// The dot products of newer processors. JITNEY_EMULATE spells out x86's, so that an older one can test the kernels
// around them.
#if defined(JITNEY_DOT) && defined(__aarch64__)
constexpr bool kSignedDot = true;
#else
constexpr bool kSignedDot = false;
#endif

#if defined(JITNEY_DOT)
// `total` plus each lane's four bytes, which are signed if kSignedDot, times quad `index` of `codes`.
INLINE Ints dot_quads(Ints total, Words bytes, const int8_t* codes, int index) {
#if defined(__aarch64__)
  const int8x16_t a = (int8x16_t)bytes, b = load<int8x16_t>(codes + index / 4 * 16);
  switch (index % 4) {
    case 0: return vdotq_laneq_s32(total, a, b, 0);
    case 1: return vdotq_laneq_s32(total, a, b, 1);
    case 2: return vdotq_laneq_s32(total, a, b, 2);
    default: return vdotq_laneq_s32(total, a, b, 3);
  }
#elif defined(JITNEY_EMULATE)
  for (int byte = 0; byte < 4; ++byte) total += (Ints)(bytes >> 8 * byte & 255) * int32_t{codes[4 * index + byte]};
  return total;
#elif defined(__AVX512F__)
  return (Ints)_mm512_dpbusd_epi32((Bits)total, (Bits)bytes, (Bits)splat_word(load<uint32_t>(codes + 4 * index)));
#else
  return (Ints)_mm256_dpbusd_avx_epi32((Bits)total, (Bits)bytes, (Bits)splat_word(load<uint32_t>(codes + 4 * index)));
#endif
}
#endif

#if defined(JITNEY_BF16)
INLINE Floats dot_bfloat_pairs(Floats total, Words a, Words b) {
#if defined(JITNEY_EMULATE)
  return fma((Floats)(a << 16), (Floats)(b << 16), fma((Floats)(a & 0xffff0000), (Floats)(b & 0xffff0000), total));
#else
  return _mm512_dpbf16_ps(total, (__m512bh)a, (__m512bh)b);
#endif
}
#endif

// Adding this to a float under 2^22 rounds it to the nearest integer, which is then the sum's low bits.
constexpr float kRounder = 0x1.8p23f;

// e^x within two units in the last place. It is 0 under -87 and stops growing at 88; NaN stays NaN.
INLINE Floats exp(Floats x) {
  const Floats bounded = x > 88.0f ? splat(88.0f) : x;
  const Floats shifted = fma(bounded, splat(1.44269504f), splat(kRounder)), n = shifted - kRounder;
  const Floats r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), bounded));  // ln 2, in two parts
  constexpr float kTaylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  Floats series = splat(1.0f / 5040);
  UNROLL for (float coefficient : kTaylor) series = fma(series, r, splat(coefficient));
  return x < -87.0f ? Floats{} : series * (Floats)(((Words)shifted + 127) << 23);
}

INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp(-x)); }

// Calls `body(Count<count>{})`, for a count from 1 to kMost that is only known at run time.
template <int kValue>
struct Count {
  static constexpr int value = kValue;
};

template <int kMost, typename Body>
INLINE void with_count(int count, const Body& body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_count<kMost - 1>(count, body);
  }
  body(Count<kMost>{});
}

}  // namespace jitney::JITNEY_ISA
