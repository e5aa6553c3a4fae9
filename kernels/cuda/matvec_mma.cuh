// Tensor-core products of each warp's 16 rows with PANELS panels of x.
//
// wgmma reads x straight from shared memory and is the faster, but costs more to start, so it
// serves from two panels on. The two round alike on Hopper: either gives a column the same bits.
#pragma once
#include "matvec_x.cuh"
#include "mma.cuh"
#include "wgmma.cuh"

// Two neighbouring operands of every panel. Products go between begin() and finish().
// d is laid out as mma's sums for each panel in turn, and must start as zeros.
template <int PANELS, bool BY_WARPGROUP = TARGET_ARCH == 90 && (PANELS > 1)> struct OperandPair {
  uint4 b[PANELS];

  INLINE OperandPair(const Panel* x, u32 first) {
    u32 start = shared_address(x) + threadIdx.x % 32 * 16;
#pragma unroll
    for (int p = 0; p < PANELS; ++p)
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(b[p].x), "=r"(b[p].y), "=r"(b[p].z), "=r"(b[p].w)
                   : "r"(start + u32(p * sizeof(Panel) + first * sizeof(Operand))) : "memory");
  }

  // d += a @ operand `which`.
  INLINE void add(float (&d)[4 * PANELS], const u32 (&a)[4], int which, bool) const {
#pragma unroll
    for (int p = 0; p < PANELS; ++p)
      mma_f16(reinterpret_cast<float(&)[4]>(d[4 * p]), a, which ? b[p].z : b[p].x,
              which ? b[p].w : b[p].y);
  }

  static INLINE void begin() {}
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
DEFINE_WGMMA_F16(16, 8, "{%8, %9, %10, %11}, %12", "%13")
DEFINE_WGMMA_F16(32, 16, "{%16, %17, %18, %19}, %20", "%21")
DEFINE_WGMMA_F16(64, 32, "{%32, %33, %34, %35}, %36", "%37")

template <int PANELS> struct OperandPair<PANELS, true> {
  u32 start;

  // A descriptor has the address, the step to the next 8 of k and that to the next 8 columns, each
  // in units of 16 bytes.
  INLINE OperandPair(const Panel* x, u32 first)
      : start((8 << 16 | shared_address(x) / 16 % 16384) + first * sizeof(Operand) / 16) {}

  // is_first spares the instructions that would clear d.
  INLINE void add(float (&d)[4 * PANELS], const u32 (&a)[4], int which, bool is_first) const {
    u64 b = u64(sizeof(Panel) / 16) << 32 | u32(start + which * sizeof(Operand) / 16);
    wgmma_f16(d, a, b, !is_first);
  }

  static INLINE void begin() { wgmma_begin(); }
  template <class... Sums> static INLINE void finish(Sums&... sums) {
    wgmma_commit();
    wgmma_wait<0>();
    (pin(sums), ...);
  }
};

#endif
