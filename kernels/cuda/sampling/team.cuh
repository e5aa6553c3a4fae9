// The threads that share a row: a block, or from sm_90 on a cluster along y. All that they exchange
// are integers, so no result depends on the order of their work.
#pragma once
#include "../include/bulk_copy.cuh"
#include "../include/ranks.cuh"

constexpr int BINS = 512;

// Each block's writes to its own shared memory are then there for all. A plain barrier would order
// every write, with a fence across the whole GPU.
INLINE void sync_team(u32 blocks) {
#if TARGET_ARCH >= 90
  if (blocks > 1) {
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
    return arrive_in_cluster(), wait_for_cluster();
  }
#endif
  __syncthreads();
}

template <class T> INLINE T& in_block(u32 rank, T& own) {
#if TARGET_ARCH >= 90
  T* other;
  asm volatile("mapa.u64 %0, %1, %2;" : "=l"(other) : "l"(&own), "r"(rank));
  return *other;
#else
  return own;
#endif
}

template <class T> INLINE T running_sum(T v) {
  for (int step = 1; step < 32; step *= 2)
    if (T earlier = __shfl_up_sync(ALL_LANES, v, step); threadIdx.x % 32 >= step) v += earlier;
  return v;
}

INLINE u32 warp_total(u32 v) {
#if TARGET_ARCH >= 80
  return __reduce_add_sync(ALL_LANES, v);
#else
  return __shfl_sync(ALL_LANES, running_sum(v), 31);
#endif
}

struct Sums {
  u64 before, all;  // over the threads before this one, and over the team
};

struct Bin {
  u32 number, before;  // BINS if the bins' sum falls short; and the sum of those before it
};

// In shared memory. Exchanges alternate between two places, so each needs only one team barrier.
struct Exchange {
  alignas(16) u32 bins[2][BINS], merged[BINS];
  u64 of_warp[2][32], of_block[2];
};

struct Team {
  Exchange& exchange;
  u32 blocks = gridDim.y;  // 1 while each block has all that matters of the row
  int turn = 0;

  INLINE int highest(int rank) {
    u32 lane = threadIdx.x % 32;
    u64* parts = exchange.of_warp[turn ^= 1];
    rank = warp_highest(rank);
    if (lane == 0) parts[threadIdx.x / 32] = rank;
    __syncthreads();
    rank = warp_highest(parts[min(lane, blockDim.x / 32 - 1)]);
    if (blocks == 1) return rank;
    if (threadIdx.x == 0) exchange.of_block[turn] = rank;
    sync_team(blocks);
    return warp_highest(in_block(min(lane, blocks - 1), exchange.of_block[turn]));
  }

  INLINE Sums sum(u64 own) {
    u32 lane = threadIdx.x % 32;
    u64* parts = exchange.of_warp[turn ^= 1];
    u64 running = running_sum(own);
    if (lane == 31) parts[threadIdx.x / 32] = running;
    __syncthreads();
    Sums sums = {running - own};
    auto include = [&](u64 part, u32 place) {
      running = running_sum(part);
      sums.before += __shfl_sync(ALL_LANES, running - part, place);
      sums.all = __shfl_sync(ALL_LANES, running, 31);
    };
    include(lane < blockDim.x / 32 ? parts[lane] : 0, threadIdx.x / 32);
    if (blocks == 1) return sums;
    if (threadIdx.x == 0) exchange.of_block[turn] = sums.all;
    sync_team(blocks);
    include(lane < blocks ? in_block(lane, exchange.of_block[turn]) : 0, blockIdx.y);
    return sums;
  }

  // The first bin at which the team's running sum reaches `target`. fill(bins) adds to the block's.
  template <class Fill> INLINE Bin reaching(u32 target, Fill fill) {
    u32 lane = threadIdx.x % 32, *bins = exchange.bins[turn ^= 1];
    for (int i = threadIdx.x; i < BINS; i += blockDim.x) bins[i] = 0;
    __syncthreads();
    fill(bins);
    sync_team(blocks);
    if (blocks > 1) {
      for (int i = threadIdx.x; i < BINS; i += blockDim.x) {
        u32 sum = 0;
#pragma unroll
        for (u32 rank = 0; rank < 16; ++rank) sum += rank < blocks ? in_block(rank, bins[i]) : 0;
        exchange.merged[i] = sum;
      }
      __syncthreads();
      bins = exchange.merged;
    }
    // Each warp finds it anew: first the lane's 16 bins, then the one among those.
    u32 part = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Vector<u32, 4> four = load_vector<4>(bins + 16 * lane + (i + lane / 2) % 4 * 4);
      part += four.at[0] + four.at[1] + four.at[2] + four.at[3];
    }
    Bin found = {};
    for (int round = 0; round < 2; ++round) {
      u32 running = found.before + running_sum(part);
      u32 first = __ffs(__ballot_sync(ALL_LANES, running >= target)) - 1;
      if (first > 31) return {BINS};
      found = {16 * found.number + first, __shfl_sync(ALL_LANES, running - part, first)};
      if (round == 0) part = lane < 16 ? bins[16 * first + lane] : 0;
    }
    return found;
  }
};
