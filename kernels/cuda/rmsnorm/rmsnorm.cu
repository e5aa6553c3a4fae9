// compile-check: rmsnorm<BFloat16, BFloat16, BFloat16, 0, Share<8, 4, 128, 1, Exchange::REPEAT>>
// compile-check: rmsnorm<Half, Half, Half, 1, Share<1, 16, 256, 1, Exchange::COLLECT>>
// compile-check: rmsnorm<float, float, float, 0, Share<4, 2, 4, 32, Exchange::NONE>>
// compile-check: rmsnorm<BFloat16, float, float, 1, Share<4, 1, 128, 2, Exchange::NONE>>
#include "../include/rows.cuh"

// If it ADDS the residual, the rounded sum is normalised. If not, the two residuals are null.
template <class T, class W, class Y, bool ADDS, class Share>
__global__ void __launch_bounds__(Share::MOST_THREADS)
    rmsnorm(Split split, float eps, float weight_offset, Rows<T> x, W* weight,
            Rows<T> residual, Rows<Y> y, Rows<T> residual_out, float* scratch) {
  constexpr int V = Share::V, N = Share::N;
  const Share share{split};
  Packed<T, V> values[N] = {}, addends[N] = {};
  Packed<W, V> weights[N] = {};
  share.load(values, x);
  if constexpr (ADDS) share.load(addends, residual);
  share.load_for_output(weights, {weight});
  auto* own_y = share.first_in(y);
  share.template end_loads<float>();
  if constexpr (ADDS) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      Vector<float, V> sum = unpack(values[i]);
#pragma unroll
      for (int j = 0; j < V; ++j) sum.at[j] += unpack(addends[i]).at[j];
      values[i] = pack<T>(sum);
    }
    if (Share::WRITES) share.store(share.first_in(residual_out), [&](int i) { return values[i]; });
  }

  const float rstd = share.reciprocal_rms(values, eps, scratch);
  if (!Share::WRITES) return;

  share.store(own_y, [&](int i) {
    Vector<float, V> out = unpack(values[i]);
#pragma unroll
    for (int j = 0; j < V; ++j) out.at[j] *= rstd * (weight_offset + unpack(weights[i]).at[j]);
    return pack<Y>(out);
  });
}
