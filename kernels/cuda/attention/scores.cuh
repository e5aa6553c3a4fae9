// From q·k to a row's result. Scores are kept as powers of two: times log2 e.
#pragma once
#include "../include/fast_math.cuh"
#include "work.cuh"

constexpr float LN_2 = 0.6931471806f, LOWEST_FLOAT = -3.402823466e38f;

INLINE float minus_infinity() { return __uint_as_float(0xff800000); }

// What to subtract from scores whose largest is `peak`: nothing while all are -inf.
INLINE float baseline(float peak) { return peak == minus_infinity() ? 0.0f : peak; }

INLINE float product_scale(const Problem& p) { return p.k_scale ? p.scale * *p.k_scale : p.scale; }

// A finite mask stays finite, even the type's lowest value.
template <class T> INLINE float with_mask(float score, T mask) {
  float term = to_float(mask);
  return term == minus_infinity() ? term : fmaxf(fmaf(term, LOG2_E, score), LOWEST_FLOAT);
}

template <class T> INLINE const T* mask_of(const Problem& p, int q_row) {
  return static_cast<const T*>(p.mask) + i64(max(q_row, 0) / (p.kv_heads * p.group)) * p.mask_pitch;
}

// Stores a row's lse if `writes`, and returns what its sums of values must be multiplied by.
// sum: of 2^(score - peak). The first split takes the sink.
INLINE float finish_row(const Problem& p, int split, int q_row, float peak, float sum,
                        bool writes) {
  const bool has_sink = p.sinks && split == 0 && q_row >= 0;
  const float sink = has_sink ? p.sinks[q_row % (p.kv_heads * p.group)] : minus_infinity();
  const float top = fmaxf(peak, sink * LOG2_E), shrink = fast_exp2(peak - top);
  const float total = sum * shrink + fast_exp2(__fmul_rn(sink, LOG2_E) - top);
  if (writes && p.lse && q_row >= 0)
    p.lse[i64(split) * p.rows + q_row] = sum == 0 ? sink : (top + __log2f(total)) * LN_2;
  return sum == 0 ? 0 : __fdividef(p.v_scale ? *p.v_scale * shrink : shrink, total);
}
