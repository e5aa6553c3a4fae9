// Hopper's warpgroup products of either 16-bit type T.
#pragma once
#include "products16.cuh"
#include "wgmma.cuh"

// wgmma<T>(d, a, b): d[64 x N] += a[64 x 16] @ b[16 x N], or d = unless it `adds`.
// a is swizzled_rows(), or registers laid out as mma's. b is swizzled_rows() of N rows, or with
// TRANSPOSED_B swizzled_columns() of 16 rows.
#define WGMMA_16(N, SUMS, ADD, TYPE, OPERANDS, ...)                                       \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #ADD ", 0;"                             \
               "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE            \
               " {" SUMS_##SUMS "}, " OPERANDS "; }"                                      \
               : TIE_##SUMS(0)                                                            \
               : "l"(b), "r"(int(adds)), "n"(int(TRANSPOSED_B)), __VA_ARGS__ : "memory")
#define DEFINE_WGMMA_16_FROM(N, SUMS, ADD, A, OPERANDS, ...)                        \
  template <class T, bool TRANSPOSED_B = false, bool ACCUMULATE = true>             \
  INLINE void wgmma(float (&d)[SUMS], A, u64 b, bool adds = ACCUMULATE) {           \
    if constexpr (IS_HALF<T>) WGMMA_16(N, SUMS, ADD, "f16", OPERANDS, __VA_ARGS__); \
    else WGMMA_16(N, SUMS, ADD, "bf16", OPERANDS, __VA_ARGS__);                     \
  }
// The arguments after N are the numbers of the operands that follow the sums.
#define DEFINE_WGMMA_16(N, B, ADD, FLIP, A0, A1, A2, A3)                                          \
  DEFINE_WGMMA_16_FROM(N, B, ADD, u64 a, "%" #A0 ", %" #B ", p, 1, 1, 0, %" #FLIP, "l"(a))        \
  DEFINE_WGMMA_16_FROM(N, B, ADD, const u32 (&a)[4],                                              \
                       "{%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B ", p, 1, 1, %" #FLIP,     \
                       "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))
DEFINE_WGMMA_16(8, 4, 5, 6, 7, 8, 9, 10)
DEFINE_WGMMA_16(16, 8, 9, 10, 11, 12, 13, 14)
DEFINE_WGMMA_16(32, 16, 17, 18, 19, 20, 21, 22)
DEFINE_WGMMA_16(64, 32, 33, 34, 35, 36, 37, 38)
DEFINE_WGMMA_16(80, 40, 41, 42, 43, 44, 45, 46)
DEFINE_WGMMA_16(96, 48, 49, 50, 51, 52, 53, 54)
DEFINE_WGMMA_16(128, 64, 65, 66, 67, 68, 69, 70)
DEFINE_WGMMA_16(144, 72, 73, 74, 75, 76, 77, 78)
DEFINE_WGMMA_16(160, 80, 81, 82, 83, 84, 85, 86)
DEFINE_WGMMA_16(192, 96, 97, 98, 99, 100, 101, 102)
DEFINE_WGMMA_16(256, 128, 129, 130, 131, 132, 133, 134)

// The layout of swizzled_rows(), read down its columns. Each 64 columns lie `panel_bytes` further.
INLINE u64 swizzled_columns(u32 address, int panel_bytes) {
  return swizzled_rows(address, 0) | u32(panel_bytes / 16) << 16;
}
