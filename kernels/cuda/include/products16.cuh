// Tensor-core products whose operands are of either 16-bit type T, and how operands get there.
#pragma once
#include "mma.cuh"

template <class T> constexpr bool IS_HALF = false;
template <> constexpr bool IS_HALF<Half> = true;

template <class T> INLINE u32 pack(float low, float high) {
  return IS_HALF<T> ? pack_half2(low, high) : pack_bfloat2(low, high);
}

// As mma_f16. BFloat16 needs sm_80.
template <class T> INLINE void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (IS_HALF<T>) {
    mma_f16(d, a, b0, b1);
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"
        " {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

// Four 8 x 8 matrices of 16-bit elements. Lane l gives the shared address of row l % 8 of matrix
// l / 8, and gets of each matrix two neighbours in row l / 4, or TRANSPOSED in column l / 4.
template <bool TRANSPOSED = false> INLINE void load_matrices(u32 (&m)[4], u32 address) {
  if constexpr (TRANSPOSED) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(address) : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(address) : "memory");
  }
}

// Two e4m3 bytes as two values of T, exactly.
template <class T> INLINE u32 widen_e4m3_pair(u16 bytes) {
  u32 pair;
#if TARGET_ARCH >= 89
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
#else
  // Over 2^8, an e4m3 value's f16 bits are its own. Only NaN's carry into the exponent's top bit.
  u32 high = __byte_perm(bytes, 0, 0x1404), magnitude = high >> 1 & 0x3f803f80;
  magnitude |= (magnitude + 0x00800080) & 0x40004000;
  pair = fma_half2((high & 0x80008000) | magnitude, 0x5c005c00, 0x80008000);
#endif
  if constexpr (IS_HALF<T>) return pair;
  float first = to_float(Half{u16(pair)}), second = to_float(Half{u16(pair >> 16)});
  return __byte_perm(__float_as_uint(first), __float_as_uint(second), 0x7632);
}

template <class T> INLINE uint2 widen_e4m3(u32 bytes) {
  u16 low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(bytes));  // a shift would cost more
  return {widen_e4m3_pair<T>(low), widen_e4m3_pair<T>(high)};
}

// The same, with bytes 0 and 2 in x, and 1 and 3 in y.
template <class T> INLINE uint2 widen_crosswise(u32 bytes) {
  if constexpr (IS_HALF<T>) return widen_e4m3<T>(__byte_perm(bytes, 0, 0x3120));
  uint2 halves = widen_e4m3<Half>(bytes);
  auto pair = [&](int shift) {
    float first = to_float(Half{u16(halves.x >> shift)});
    float second = to_float(Half{u16(halves.y >> shift)});
    return __byte_perm(__float_as_uint(first), __float_as_uint(second), 0x7632);
  };
  return {pair(0), pair(16)};
}
