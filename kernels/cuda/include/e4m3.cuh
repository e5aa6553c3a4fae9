// Rounding to e4m3: to nearest even, saturating at 448. From sm_89 on the hardware does it.
#pragma once
#include "common.cuh"

constexpr float E4M3_MAX = 448.0f;

// The nearest e4m3 value, as a float. Adding 2^20 times its binade pushes the surplus bits out.
INLINE float round_to_e4m3(float v) {
  float magnitude = fminf(fabsf(v), E4M3_MAX);
  float magic = fmaxf(__uint_as_float(__float_as_uint(magnitude) & 0x7f800000), 0x1p-6f) * 0x1p20f;
  return v != v ? v : copysignf(__fsub_rn(__fadd_rn(magnitude, magic), magic), v);
}

// Four e4m3 bytes, the first in the low byte.
INLINE u32 pack_e4m3(const float* v) {
#if TARGET_ARCH >= 89
  u32 bytes;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      " cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
      : "=r"(bytes) : "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]));
  return bytes;
#else
  u32 bytes = 0;
  for (int i = 0; i < 4; ++i) {
    // Over 2^8, an e4m3 value's f16 bits are its own, subnormals and NaN included.
    u32 half = from_float<Half>(round_to_e4m3(v[i]) * 0x1p-8f).bits;
    bytes |= ((half >> 8 & 0x80) | (half >> 7 & 0x7f)) << 8 * i;
  }
  return bytes;
#endif
}

#if TARGET_ARCH >= 89
INLINE u32 pack_e4m3(u32 low_half2, u32 high_half2) {
  u32 bytes;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f16x2 low, %1;"
      " cvt.rn.satfinite.e4m3x2.f16x2 high, %2; mov.b32 %0, {low, high}; }"
      : "=r"(bytes) : "r"(low_half2), "r"(high_half2));
  return bytes;
}
#endif

// Two f16 values under 8 in size, each rounded to e4m3 and kept as f16.
INLINE u32 round_half2_to_e4m3(u32 pair) {
  u32 result;
#if TARGET_ARCH >= 89
  asm("{ .reg .b16 bytes; cvt.rn.satfinite.e4m3x2.f16x2 bytes, %1;"
      " cvt.rn.f16x2.e4m3x2 %0, bytes; }" : "=r"(result) : "r"(pair));
#else
  // magic = 192 * max(binade, 2^-6). sm_75 has no f16 max, so: 768 * sat(binade / 4 - 2^-8) + 3.
  asm("fma.rn.sat.f16x2 %0, %1, %2, %3;"
      : "=r"(result) : "r"(pair & 0x7c007c00), "r"(0x34003400), "r"(0x9c009c00));
  u32 magic = fma_half2(result, 0x62006200, 0x42004200);
  result = fma_half2(magic, 0xbc00bc00, fma_half2(magic, 0x3c003c00, pair));
#endif
  return result;
}
