// From q·k to a row's result. Scores are kept as powers of two: times log2 e.
#pragma once
#include "../include/fast_math.cuh"
#include "work.cuh"

constexpr float LN_2 = 0.6931471806f, LOWEST_FLOAT = -3.402823466e38f;

INLINE float minus_infinity() { return __uint_as_float(0xff800000); }

// What to subtract from scores whose largest is `peak`: nothing while all are -inf.
INLINE float baseline(float peak) { return peak == minus_infinity() ? 0.0f : peak; }

// A cache's k_scale or v_scale, or 1 if it has none.
INLINE float load_scale(const float* scale) {
  return __int_as_float(load_index(reinterpret_cast<const int*>(scale), scale, __float_as_int(1)));
}

// A finite mask stays finite, even the type's lowest value.
template <class T> INLINE float with_mask(float score, T mask) {
  float term = to_float(mask);
  return term == minus_infinity() ? term : fmaxf(fmaf(term, LOG2_E, score), LOWEST_FLOAT);
}

template <class T> INLINE const T* mask_of(const Problem& p, int q_row) {
  return static_cast<const T*>(p.mask) + i64(max(q_row, 0) / p.heads) * p.mask_pitch;
}

INLINE u64 out_row(const Problem& p, u32 split, u32 q_row) {
  return u64(split) * u32(p.rows) + q_row;
}

// Stores a row's lse if `writes`, and returns what its sums of values must be multiplied by.
// sum: of 2^(score - peak). The first split takes the sink.
INLINE float finish_row(const Problem& p, int split, int q_row, float peak, float sum,
                        float v_scale, bool writes) {
  const bool has_sink = p.sinks && split == 0 && q_row >= 0;
  const float sink = has_sink ? p.sinks[q_row - q_row / p.heads * p.heads] : minus_infinity();
  const float top = fmaxf(peak, sink * LOG2_E), shrink = fast_exp2(peak - top);
  const float total = sum * shrink + fast_exp2(__fmul_rn(sink, LOG2_E) - top);
  const float level = sum == 0 ? sink : (top + __log2f(total)) * LN_2;
  if (writes && p.lse && q_row >= 0) p.lse[out_row(p, split, q_row)] = level;
  return sum == 0 ? 0 : v_scale * shrink * fast_reciprocal(total);
}
