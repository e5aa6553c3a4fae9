// Hopper's warpgroup products of 8-bit operands, and what those of all types share.
#pragma once
#include "common.cuh"

// PTX wants each accumulator spelt out.
#define SUMS_4 "%0, %1, %2, %3"
#define SUMS_8 SUMS_4 ", %4, %5, %6, %7"
#define SUMS_16 SUMS_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define SUMS_32 SUMS_16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SUMS_40 SUMS_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define SUMS_48 SUMS_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define SUMS_64 SUMS_48 \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SUMS_72 SUMS_64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define SUMS_80 SUMS_72 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define SUMS_96 SUMS_80 \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define SUMS_128 SUMS_96 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111," \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define TIED "+f"
#define TIE_4(i) TIED(d[i]), TIED(d[i + 1]), TIED(d[i + 2]), TIED(d[i + 3])
#define TIE_8(i) TIE_4(i), TIE_4(i + 4)
#define TIE_16(i) TIE_8(i), TIE_8(i + 8)
#define TIE_32(i) TIE_16(i), TIE_16(i + 16)
#define TIE_40(i) TIE_32(i), TIE_8(i + 32)
#define TIE_48(i) TIE_32(i), TIE_16(i + 32)
#define TIE_64(i) TIE_32(i), TIE_32(i + 32)
#define TIE_72(i) TIE_64(i), TIE_8(i + 64)
#define TIE_80(i) TIE_64(i), TIE_16(i + 64)
#define TIE_96(i) TIE_64(i), TIE_32(i + 64)
#define TIE_128(i) TIE_64(i), TIE_64(i + 64)

// d[64 x N] += a[64 x 32] @ b[32 x N]. Each warp has 16 rows; d is laid out as N / 8 of mma's.
// With g = lane / 4 and k = 4 * (lane % 4): a = (g, k) (g + 8, k) (g, k + 16) (g + 8, k + 16).
#define DEFINE_WGMMA(N, SUMS, OPERANDS)                                            \
  INLINE void wgmma_e4m3(float (&d)[SUMS], const u32 (&a)[4], u64 b) {             \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 "       \
                 "{" SUMS_##SUMS "}, " OPERANDS ", 1, 1, 1;"                       \
                 : TIE_##SUMS(0)                                                   \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b) : "memory"); \
  }
DEFINE_WGMMA(8, 4, "{%4, %5, %6, %7}, %8")
DEFINE_WGMMA(16, 8, "{%8, %9, %10, %11}, %12")
DEFINE_WGMMA(32, 16, "{%16, %17, %18, %19}, %20")
DEFINE_WGMMA(64, 32, "{%32, %33, %34, %35}, %36")
DEFINE_WGMMA(128, 64, "{%64, %65, %66, %67}, %68")
DEFINE_WGMMA(256, 128, "{%128, %129, %130, %131}, %132")

// The same with a in shared memory, and d = unless it `adds`. Float sums take e4m3, and int int8.
#define DEFINE_WGMMA_8(N, SUMS, B, ADDS, Sum, TYPES, SIGNS)                                   \
  INLINE void wgmma_bytes(Sum (&d)[SUMS], u64 a, u64 b, bool adds) {                          \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #ADDS ", 0;"                              \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k32." TYPES " {" SUMS_##SUMS "}, %"  \
                 #SUMS ", %" #B ", p" SIGNS "; }"                                             \
                 : TIE_##SUMS(0) : "l"(a), "l"(b), "r"(int(adds)) : "memory");                \
  }
#define DEFINE_WGMMAS_8(...) \
  DEFINE_WGMMA_8(16, 8, 9, 10, __VA_ARGS__) \
  DEFINE_WGMMA_8(32, 16, 17, 18, __VA_ARGS__) \
  DEFINE_WGMMA_8(64, 32, 33, 34, __VA_ARGS__) \
  DEFINE_WGMMA_8(80, 40, 41, 42, __VA_ARGS__) \
  DEFINE_WGMMA_8(96, 48, 49, 50, __VA_ARGS__) \
  DEFINE_WGMMA_8(128, 64, 65, 66, __VA_ARGS__)
DEFINE_WGMMAS_8(float, "f32.e4m3.e4m3", ", 1, 1")
DEFINE_WGMMA_8(144, 72, 73, 74, float, "f32.e4m3.e4m3", ", 1, 1")
DEFINE_WGMMA_8(160, 80, 81, 82, float, "f32.e4m3.e4m3", ", 1, 1")
DEFINE_WGMMA_8(192, 96, 97, 98, float, "f32.e4m3.e4m3", ", 1, 1")
DEFINE_WGMMA_8(256, 128, 129, 130, float, "f32.e4m3.e4m3", ", 1, 1")
#undef TIED
#define TIED "+r"
DEFINE_WGMMAS_8(int, "s32.s8.s8", "")
#undef TIED
#define TIED "+f"

// Rows of 128 bytes with the 128-byte swizzle, at a multiple of 1,024; from `column` on.
INLINE u64 swizzled_rows(u32 address, int column) {
  return u64(1 << 30 | 1024 >> 4) << 32 | (address & 0x3ffff) / 16 + column / 16;
}

INLINE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving other uses of the sums across this point.
template <int SUMS> INLINE void pin(float (&d)[SUMS]) {
#pragma unroll
  for (float& sum : d) asm volatile("" : "+f"(sum)::"memory");
}
template <int SUMS> INLINE void pin(int (&d)[SUMS]) {
#pragma unroll
  for (int& sum : d) asm volatile("" : "+r"(sum)::"memory");
}
