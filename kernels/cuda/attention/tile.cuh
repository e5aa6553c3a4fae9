// Rows of q, k or v in shared memory, and how they are gathered there.
#pragma once
#include "../include/mma.cuh"
#include "work.cuh"

// With `streams`, L2 drops what is copied under this policy first, and keeps the other data.
INLINE u64 cache_policy(bool streams) {
  u64 policy = 0;
#if TARGET_ARCH >= 80
  if (streams) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
#endif
  return policy;
}

// Copies BYTES, or with `is_wanted` false stores zeros and reads nothing. Only a HINTED copy
// follows the policy.
template <int BYTES, bool HINTED>
INLINE void copy_or_clear(u32 shared, const char* global, bool is_wanted, u64 policy) {
#if TARGET_ARCH >= 80
#define COPY_OR_CLEAR(COPY)                                                \
  asm volatile("{ .reg .pred clear; setp.eq.u32 clear, %3, 0; " COPY "; }" \
               ::"r"(shared), "l"(global), "n"(BYTES), "r"(u32(is_wanted)), "l"(policy) : "memory")
  if constexpr (HINTED)
    COPY_OR_CLEAR("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], %2, clear, %4");
  else if constexpr (BYTES == 16) COPY_OR_CLEAR("cp.async.cg.shared.global [%0], [%1], %2, clear");
  else COPY_OR_CLEAR("cp.async.ca.shared.global [%0], [%1], %2, clear");
#else
  using Bytes = Vector<u32, BYTES / 4>;
  *static_cast<Bytes*>(__cvta_shared_to_generic(shared)) =
      is_wanted ? *reinterpret_cast<const Bytes*>(global) : Bytes{};
#endif
}

// A tile is cut into panels 128 bytes wide. In each, a row's eight chunks of 16 bytes are permuted
// by the row's number: the swizzle that wgmma reads, which also spares ldmatrix bank conflicts.
template <int ROWS, int ROW_BYTES, int WARPS> struct Tile {
  static constexpr int PANELS = (ROW_BYTES + 127) / 128, PANEL_BYTES = ROWS * 128;
  static constexpr int BYTES = PANELS * PANEL_BYTES;
  static constexpr int OF_A_WARP = ROWS / WARPS;
  static_assert(OF_A_WARP % 4 == 0 && OF_A_WARP <= 32);

  static INLINE u32 offset(u32 row, u32 chunk) {
    return chunk / 8 * PANEL_BYTES + row * 128 + (chunk % 8 ^ row % 8) * 16;
  }

  // The row whose source this lane looks up for its warp.
  static INLINE int own_row() {
    return threadIdx.x / 32 % WARPS * OF_A_WARP + threadIdx.x % OF_A_WARP;
  }

  // The offset of this thread's chunk in the first panel, in its warp's rows from 4 * `quad` on.
  static INLINE u32 own_chunk(int quad) {
    u32 row = threadIdx.x / 32 % WARPS * OF_A_WARP + lane_index() / 8;
    return offset(row + quad % 2 * 4, threadIdx.x % 8) + quad / 2 * 1024;
  }

  // source: the tensor's row for own_row(), in the lanes from `first` on. Returns the rows that
  // this thread copies from.
  static INLINE Vector<int, OF_A_WARP / 4> spread(int source, int first = 0) {
    Vector<int, OF_A_WARP / 4> sources;
#pragma unroll
    for (int quad = 0; quad < OF_A_WARP / 4; ++quad)
      sources.at[quad] = __shfl_sync(ALL_LANES, source, first + 4 * quad + lane_index() / 8);
    return sources;
  }

  // Starts the copies. Rows of -1 and bytes past `row_bytes` become zeros: a weight of 0 would not
  // hide a NaN. Each chunk gets STEP bytes.
  template <int STEP = 16, bool HINTED = false>
  static INLINE void gather(u32 tile, const void* tensor, u32 pitch_bytes, int row_bytes,
                            const Vector<int, OF_A_WARP / 4>& sources, u64 policy = 0) {
    const int column = threadIdx.x % 8 * STEP;
    const char* from = settled(static_cast<const char*>(tensor) + column);
#pragma unroll
    for (int quad = 0; quad < OF_A_WARP / 4; ++quad) {
      const char* start = from + u64(u32(sources.at[quad])) * pitch_bytes;
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel) {
        bool is_wanted = sources.at[quad] >= 0 && panel * 8 * STEP < row_bytes - column;
        copy_or_clear<STEP, HINTED>(tile + own_chunk(quad) + panel * PANEL_BYTES,
                                     start + panel * 8 * STEP, is_wanted, policy);
      }
    }
  }
};
