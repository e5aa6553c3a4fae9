// compile-check: softmax<float, 4, 8, 16>
// compile-check: softmax<Half, 8, 2, 4>
// compile-check: softmax<BFloat16, 1, 32, 32>
#include "rows.cuh"

// Peaks start here and not at -inf, so that a stretch of masks never computes -inf - -inf.
constexpr float LOWEST = -3.402823466e38f;
constexpr float LOG2_E = 1.442695041f;

// The largest of some logits, and the sum of their exponentials relative to it.
struct alignas(8) Mass {
  float peak, sum;
};

INLINE float fast_exp2(float power) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(power));
  return result;
}

// V, N and G are Share's. Each warp exponentiates against its own peak and rescales when it stores,
// so a row needs one exchange, and one exponential an element.
// With 48 registers, two blocks of a vocabulary's cluster fit one multiprocessor.
template <class T, int V, int N, int G>
__global__ void __maxnreg__(TARGET_ARCH >= 90 ? 48 : 64)
    softmax(Split split, Mass* scratch, Rows<T> x, Rows<T> y, float scale) {
  Share<T, V, N, G> share(split);
  auto relative = [factor = scale * LOG2_E](float logit, float peak) {
    return fast_exp2((logit - peak) * factor);
  };
  begin_rows<Mass>(split);

  Packed<T, V> logits[N];
  share.load(logits, x, __uint_as_float(0xff800000));  // -inf

  float peak = LOWEST;
#pragma unroll
  for (int i = 0; i < N; ++i)
    for (float logit : unpack(logits[i]).at) peak = fmaxf(peak, logit);
  peak = max_lanes(peak, split.lanes);

  Vector<float, V> terms[N];
  float sum = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    terms[i] = unpack(logits[i]);
    for (float& term : terms[i].at) sum += term = relative(term, peak);
  }

  Mass row = {peak, sum_lanes(sum, split.lanes)};
  auto merge = [=](Mass part, int lanes) {
    if (part.sum == 0) part.peak = LOWEST;  // Mass{} stands for no logits
    float top = max_lanes(part.peak, lanes);
    return Mass{top, sum_lanes(part.sum * relative(part.peak, top), lanes)};
  };
  if (!reduce_row(row, split, scratch, merge)) return;

  float factor = __fdividef(relative(peak, row.peak), row.sum);
  share.store(y, [&](int i) {
    for (float& term : terms[i].at) term *= factor;
    return pack<T>(terms[i]);
  });
}
