// The packed layouts, in the order of `weights/layouts.py`, which describes them.
#pragma once

#include <cstdint>

namespace jitney {

constexpr int kPanel = 16;
constexpr int kBlock = 32;

enum Codebook { kNone, kNonlinear, kE2M1 };
enum Scale { kHalf, kSingle, kExponent, kZeroed };

constexpr uint8_t kCodebooks[][16] = {{},
                                      {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241},
                                      {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0}};

struct Layout {
  int low, high;  // bits in each plane; 0 for the plain floats
  int zero, group, span;
  bool minimum = false;
  Codebook codebook = kNone;
  Scale scale = kHalf;
  bool floating = false;

  constexpr int bits() const { return low + high; }
  constexpr bool integer() const { return bits() && !floating; }
  constexpr int terms() const { return minimum ? 2 : 1; }
  constexpr int largest_code() const { return codebook == kNonlinear ? 255 : codebook == kE2M1 ? 24 : (1 << bits()) - 1; }
  constexpr int scale_width() const { return scale == kHalf ? 2 : scale == kExponent ? 1 : 4; }  // in bytes
  constexpr int scale_bytes() const { return scale == kHalf ? 2 * terms() : scale_width(); }     // for a row's span
};

constexpr int kF32 = 0, kF16 = 1, kBF16 = 2, kFP8 = 17;
constexpr Layout kLayouts[] = {
    {},                                               // F32
    {},                                               // F16
    {},                                               // BF16
    {8, 0, 128, 32, 32},                              // Q8_0
    {4, 0, 8, 32, 32},                                // Q4_0
    {4, 0, 0, 32, 32, true},                          // Q4_1
    {4, 1, 16, 32, 32},                               // Q5_0
    {4, 1, 0, 32, 32, true},                          // Q5_1
    {2, 0, 0, 16, 256, true},                         // Q2_K
    {2, 1, 4, 16, 256},                               // Q3_K
    {4, 0, 0, 32, 256, true},                         // Q4_K
    {4, 1, 0, 32, 256, true},                         // Q5_K
    {4, 2, 32, 16, 256},                              // Q6_K
    {4, 0, 128, 32, 32, false, kNonlinear},           // IQ4_NL
    {4, 0, 128, 32, 256, false, kNonlinear},          // IQ4_XS
    {4, 0, 12, 32, 32, false, kE2M1, kExponent},      // MXFP4
    {4, 0, 0, 32, 32, true, kNone, kZeroed},        // INT4
    {8, 0, 0, 32, 32, false, kNone, kSingle, true}  // FP8
};
constexpr int kLayoutCount = sizeof(kLayouts) / sizeof(Layout);

// One `[n, k]` matrix. Strides are bytes per panel.
struct Matrix {
  const char *codes, *scales, *subscales;
  int64_t codes_stride, scales_stride, subscales_stride;
  int64_t n, k, panels;
  int layout;
};

}  // namespace jitney
