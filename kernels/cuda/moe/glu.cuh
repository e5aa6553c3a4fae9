// The gated activations, for `glu` and for the epilogue of an expert's first product.
#pragma once
#include "../include/fast_math.cuh"

enum class Gate { silu, gelu, gelu_tanh };

// g / (1 + e^-z). The quick form is for 16-bit results. It divides a quarter by a quarter, or the
// reciprocal would flush to zero before the exponential overflows.
template <bool IS_PRECISE> INLINE float times_sigmoid(float g, float z) {
  if constexpr (IS_PRECISE) return g / (1 + expf(-z));
  return 0.25f * g * fast_reciprocal(0.25f + fast_exp2(fmaf(z, -LOG2_E, -2)));
}

// The normal distribution's function. The quick form takes log2 of its tail from a polynomial,
// fitted for the least absolute error of the tail: 2^-23.
template <bool IS_PRECISE> INLINE float normal_share(float g) {
  if constexpr (IS_PRECISE) return 0.5f * (1 + erff(0.707106781f * g));
  constexpr float TERMS[] = {-6.47749132e-4f, 7.72402521e-3f, -5.29267214e-2f,
                             -0.459082743f,   -1.15111686f,   -1};
  const float size = fminf(fabsf(g), 16);
  float power = 1.77537263e-5f;
#pragma unroll
  for (float term : TERMS) power = fmaf(power, size, term);
  const float tail = fast_exp2(power);
  return g > 0 ? 1 - tail : tail;
}

// (1 + tanh z) / 2 is the sigmoid of 2z.
template <Gate GATE, bool IS_PRECISE> INLINE float activated(float g, float alpha = 1) {
  if constexpr (GATE == Gate::silu) return times_sigmoid<IS_PRECISE>(g, alpha * g);
  else if constexpr (GATE == Gate::gelu) return g * normal_share<IS_PRECISE>(g);
  else return times_sigmoid<IS_PRECISE>(g, g * fmaf(0.0713548163f, g * g, 1.59576912f));
}

struct Glu {
  float limit, alpha, beta;

  template <Gate GATE, bool IS_PRECISE> INLINE float apply(float gate, float up) const {
    const float g = gate > limit ? limit : gate;  // fminf would hide a NaN
    const float u = (fabsf(up) > limit ? copysignf(limit, up) : up) + beta;
    return activated<GATE, IS_PRECISE>(g, alpha) * u;
  }
};
