// Floats as integers of the same order, since a warp finds its largest integer in one instruction.
#pragma once
#include "common.cuh"

INLINE int flip_negative(int bits) { return bits ^ (bits >> 31 & 0x7fffffff); }

// Adding 0 turns -0 into +0, and every NaN into the one that ranks highest.
INLINE int rank_of(float value) { return flip_negative(__float_as_int(value + 0.0f)); }
INLINE float value_of(int rank) { return __int_as_float(flip_negative(rank)); }

INLINE int warp_highest(int rank) {
#if TARGET_ARCH >= 80
  return __reduce_max_sync(ALL_LANES, rank);
#else
  for (int step = 16; step; step /= 2) rank = max(rank, __shfl_xor_sync(ALL_LANES, rank, step));
  return rank;
#endif
}
