// Tensor-core products of each warp's 16 rows with operands in shared memory.
//
// add<STRIDE>(d, a, b, is_first) is d += a @ operands, which lie STRIDE bytes apart from b on: one
// for every four sums. d is laid out as mma's sums for each in turn. is_first overwrites it.
// Products go between begin() and commit(). After finish(), d may be read and a overwritten.
#pragma once
#include "x.cuh"
#include "../include/mma.cuh"
#include "../include/wgmma.cuh"

// The scales of the lane's two columns in a panel.
template <class X> INLINE float2 scales_in(X& panel) {
  return reinterpret_cast<float2*>(panel.scales())[lane_index() % 4];
}

// Each warp on its own. On Hopper the bits are those of wgmma. Other tensor cores may round toward
// zero twice as often, so there they sum one step at a time.
template <class X> struct WarpProducts {
  X* x;
  u32 row = shared_address(x) + lane_index() % 16 * 16;  // the lane's for ldmatrix, at step 0

  template <int STRIDE, int SUMS, class Step>
  INLINE void add(float (&d)[SUMS], const u32 (&a)[4], const Step& b, bool is_first) const {
#pragma unroll
    for (int i = 0; i < SUMS / 4; ++i) {
      const u32 address = row + (&b - x->parts[0]) * sizeof(Step) + i * STRIDE;
      uint2 two;
      asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                   : "=r"(two.x), "=r"(two.y) : "r"(address) : "memory");
      const bool is_chained = TARGET_ARCH == 90 && !is_first;
      float step[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) step[j] = is_chained ? d[4 * i + j] : 0;
      mma_f16(step, a, two.x, two.y);
#pragma unroll
      for (int j = 0; j < 4; ++j)
        d[4 * i + j] = is_first || is_chained ? step[j] : d[4 * i + j] + step[j];
    }
  }

  INLINE float2 scales(int panel) const { return scales_in(x[panel]); }
  static INLINE void begin() {}
  static INLINE void commit() {}
  template <class... Sums> static INLINE void finish(Sums&...) {}
};

#if TARGET_ARCH == 90

#define DEFINE_WGMMA_F16(N, SUMS, A_AND_B, KEEP)                                                 \
  INLINE void wgmma_f16(float (&d)[SUMS], const u32 (&a)[4], u64 b, u32 keep) {                  \
    asm volatile("{ .reg .pred keep; setp.ne.u32 keep, " KEEP ", 0;"                             \
                 " wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.f16.f16 {" SUMS_##SUMS "}, "   \
                 A_AND_B ", keep, 1, 1, 0; }"                                                    \
                 : TIE_##SUMS(0)                                                                 \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(keep) : "memory");    \
  }
DEFINE_WGMMA_F16(8, 4, "{%4, %5, %6, %7}, %8", "%9")
DEFINE_WGMMA_F16(16, 8, "{%8, %9, %10, %11}, %12", "%13")
DEFINE_WGMMA_F16(32, 16, "{%16, %17, %18, %19}, %20", "%21")
DEFINE_WGMMA_F16(64, 32, "{%32, %33, %34, %35}, %36", "%37")
DEFINE_WGMMA_F16(128, 64, "{%64, %65, %66, %67}, %68", "%69")

// Four warps act as one.
template <class X> struct Products {
  X* x;

  // A descriptor has the address, the step to the next 8 of k and that to the next 8 columns, each
  // in units of 16 bytes.
  template <int STRIDE, int SUMS>
  INLINE void add(float (&d)[SUMS], const u32 (&a)[4], const Operand& b, bool is_first) const {
    const u32 address = shared_address(x) & 0x3ffff;  // without the block's place in its cluster
    const u64 start = u64(STRIDE / 16) << 32 | u32((8 << 16) + address / 16);
    wgmma_f16(d, a, start + (&b - x->parts[0]) * (sizeof(Operand) / 16), !is_first);
  }

  INLINE float2 scales(int panel) const { return scales_in(x[panel]); }
  static INLINE void begin() { wgmma_begin(); }
  static INLINE void commit() { wgmma_commit(); }
  template <class... Sums> static INLINE void finish(Sums&... sums) {
    wgmma_wait<0>();
    (pin(sums), ...);
  }
};

#else

template <class X> using Products = WarpProducts<X>;

#endif
