// Reductions over each aligned group of `lanes` lanes, a power of two. All get the same bits.
#pragma once
#include "ranks.cuh"

[[maybe_unused]] constexpr float LOWEST = -3.402823466e38f;

template <class T, class Combine> INLINE T reduce_lanes(T value, int lanes, Combine combine) {
#pragma unroll
  for (int step = 16; step; step /= 2)
    if (step < lanes) value = combine(value, __shfl_xor_sync(ALL_LANES, value, step));
  return value;
}

INLINE float sum_lanes(float value, int lanes) {
  return reduce_lanes(value, lanes, [](float a, float b) { return a + b; });
}

INLINE float max_lanes(float value, int lanes) {
  if (lanes == 32) return value_of(warp_highest(rank_of(value)));
  return reduce_lanes(value, lanes, [](float a, float b) { return fmaxf(a, b); });
}
