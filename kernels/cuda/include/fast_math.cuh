// The special-function unit's own operations. They flush subnormals, and are good to 2 ulp.
#pragma once
#include "common.cuh"

[[maybe_unused]] constexpr float LOG2_E = 1.442695041f;

INLINE float fast_exp2(float power) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(power));
  return result;
}

INLINE float fast_reciprocal(float value) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}
