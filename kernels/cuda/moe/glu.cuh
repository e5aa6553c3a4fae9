// The gated activations, for `glu` and for the epilogue of an expert's first product.
#pragma once
#include "../include/common.cuh"

enum class Gate { silu, gelu, gelu_tanh };

// g / (1 + e^-z). The quick form is for 16-bit results. It divides a quarter by a quarter, or the
// reciprocal would flush to zero before the exponential overflows.
template <bool IS_PRECISE> INLINE float times_sigmoid(float g, float z) {
  if constexpr (IS_PRECISE) return g / (1 + expf(-z));
  float power, reciprocal;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(fmaf(z, -1.44269504f, -2)));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(0.25f + power));
  return 0.25f * g * reciprocal;
}

struct Glu {
  float limit, alpha, beta;

  template <Gate GATE, bool IS_PRECISE> INLINE float apply(float gate, float up) const {
    const float g = gate > limit ? limit : gate;  // fminf would hide a NaN
    const float u = (fabsf(up) > limit ? copysignf(limit, up) : up) + beta;
    if constexpr (GATE == Gate::silu) return times_sigmoid<IS_PRECISE>(g, alpha * g) * u;
    if constexpr (GATE == Gate::gelu) return 0.5f * g * (1 + erff(0.707106781f * g)) * u;
    // (1 + tanh z) / 2 is the sigmoid of 2z.
    return times_sigmoid<IS_PRECISE>(g, g * fmaf(0.0713548163f, g * g, 1.59576912f)) * u;
  }
};
