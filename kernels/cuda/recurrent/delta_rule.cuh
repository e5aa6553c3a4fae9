// The arguments of the delta rule's kernels.
#pragma once
#include "../include/common.cuh"

template <class T> struct DeltaRule {
  const T *q, *k, *v;    // [tokens, key_heads, key_dim] twice, and [tokens, heads, value_dim]
  const float *g, *beta;  // [tokens, heads]
  const int *offsets, *slots;
  float* state;  // [slots, heads, key_dim, value_dim]
  T* out;        // as v
  int sequences, key_heads, heads, key_dim, value_dim;
  int few;  // a sequence of more tokens than this goes in chunks
  int l2norm;
  float scale;

  INLINE int key_head_of(int head) const { return head / (heads / key_heads); }
  INLINE float* state_of(int slot, int head) const {
    return state + (i64(slot) * heads + head) * key_dim * value_dim;
  }
  INLINE float reciprocal_norm(float squares) const { return l2norm ? rsqrtf(squares + 1e-6f) : 1; }
};

// Sums over the lanes that differ in the bits FIRST to LAST.
template <int FIRST, int LAST> INLINE float sum_over_lanes(float v) {
#pragma unroll
  for (int step = FIRST; step <= LAST; step *= 2) v += __shfl_xor_sync(ALL_LANES, v, step);
  return v;
}
