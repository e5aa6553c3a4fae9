// How the sums of a slice's team of warps get to y.
#pragma once
#include "../include/bulk_copy.cuh"
#include "x.cuh"

// a / b for numbers under 2^10, in far fewer instructions.
INLINE u32 small_quotient(u32 a, u32 b) { return __fdividef(a + 0.5f, b); }

// One of a block's equal teams, and the calling warp's place in it.
struct Team {
  u32 index, warps, warp;

  INLINE u32 threads() const { return 32 * warps; }
  INLINE u32 thread() const { return 32 * warp + threadIdx.x % 32; }
  // Sixteen teams would lack a barrier, but then each is a single warp.
  INLINE void synchronize() const { warps > 1 ? sync_threads(1 + index, threads()) : __syncwarp(); }
};

// Where the slices of a cluster's teams meet. Block b adds up those of warps b, b + blocks, ...
template <int SUMS> struct Meeting {
  struct Slice {
    float4 fours[SUMS / 4][32];
  };
  alignas(128) Barrier is_full;
  alignas(128) Slice posted[1];  // and on, to [this block's warps, slices]

  INLINE void open(const Team& team, u32 slices) {
    if (threadIdx.x == blockDim.x - 1) {
      const u32 warps = small_quotient(team.warps + gridDim.y - 1 - blockIdx.y, gridDim.y);
      is_full.init(1), is_full.arrive_expecting(warps * slices * sizeof(Slice));
      publish_barriers();
    }
    arrive_in_cluster();
  }

  // Returns whether the calling warp now has the sum over all slices, taken in their order.
  INLINE bool add(float (&totals)[SUMS], const Team& team, u32 teams) {
    const u32 slices = gridDim.y * teams, lane = fresh_lane_index();
    const u32 turn = small_quotient(team.warp, gridDim.y), owner = team.warp - turn * gridDim.y;
    Slice* all = posted + turn * slices;
    const bool has_peers = TARGET_ARCH >= 90 && gridDim.y > 1;
    if (has_peers) wait_for_cluster();  // every block is open
#pragma unroll
    for (int i = 0; i < SUMS; i += 4) {
      float4* to = &all[blockIdx.y * teams + team.index].fours[i / 4][lane];
      const float4 four = {totals[i], totals[i + 1], totals[i + 2], totals[i + 3]};
      if (has_peers) send(owner, to, four, is_full);
      else *to = four;
    }
    if (!has_peers) __syncthreads();
    if (team.index > 0 || owner != blockIdx.y) return false;
    if (has_peers) is_full.wait(0);
#pragma unroll
    for (float& total : totals) total = 0;
#pragma unroll 4
    for (u32 slice = 0; slice < slices; ++slice) {
#pragma unroll
      for (int i = 0; i < SUMS; i += 4) {
        const float4 four = all[slice].fours[i / 4][lane];
        totals[i] += four.x, totals[i + 1] += four.y;
        totals[i + 2] += four.z, totals[i + 3] += four.w;
      }
    }
    return true;
  }
};

// A warp's sums go to its 16 rows of out: [columns, rows].
template <int SUMS>
INLINE void store(const float (&totals)[SUMS], float* out, u32 first_row, u32 rows, u32 columns) {
  const u32 lane = fresh_lane_index(), row = first_row + lane / 4, column = lane % 4 * 2;
  out += u64(column) * rows + row;
#pragma unroll
  for (int i = 0; i < SUMS / 2; ++i) {
    const u32 along = i / 2 * 8 + i % 2;
    float* upper = settled(out + u64(along) * rows);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      if (column + along < columns && row + 8 * half < rows)
        upper[8 * half] = totals[i / 2 * 4 + 2 * half + i % 2] + 0.0f;  // -0 would depend on n
  }
}
