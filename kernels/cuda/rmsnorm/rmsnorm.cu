// compile-check: rmsnorm<BFloat16, BFloat16, BFloat16, 8, 4, 32, Exchange::BLOCK>
// compile-check: rmsnorm<Half, Half, Half, 1, 16, 32, Exchange::COLLECT>
// compile-check: rmsnorm<float, float, float, 4, 2, 4, Exchange::NONE>
// compile-check: rmsnorm<BFloat16, float, float, 4, 4, 32, Exchange::BLOCK>
#include "../include/rows.cuh"

// V, N and G are Share's. The two residuals may be null; if not, the rounded sum is normalised.
// A thread writes only elements that it has read, so outputs may take their inputs' place.
template <class T, class W, class Y, int V, int N, int G, Exchange EXCHANGE>
__global__ void __launch_bounds__(1024)
    rmsnorm(Split split, float* scratch, Rows<T> x, Rows<T> residual, Rows<W> weight, Rows<Y> y,
            Rows<T> residual_out, float eps, float weight_offset) {
  const Share<V, N, G, EXCHANGE> share(split);
  Packed<T, V> values[N] = {};
  Packed<W, V> weights[N] = {};
  auto* own_x = share.first_in(x);
  auto* own_weight = share.first_in(weight);
  auto* own_y = share.first_in(y);
  if (share.row == 0) share.prefetch(own_weight);  // a layer's weights are seldom in the cache
  begin_rows<EXCHANGE, float>();

  share.load(values, own_x);
  share.load(weights, own_weight);
  if (residual.data) {
    Packed<T, V> addends[N] = {};
    share.load(addends, share.first_in(residual));
#pragma unroll
    for (int i = 0; i < N; ++i) {
      Vector<float, V> sum = unpack(values[i]);
#pragma unroll
      for (int j = 0; j < V; ++j) sum.at[j] += unpack(addends[i]).at[j];
      values[i] = pack<T>(sum);
    }
    if constexpr (EXCHANGE != Exchange::PUBLISH)
      share.store(share.first_in(residual_out), [&](int i) { return values[i]; });
  }

  const float rstd = reciprocal_rms<EXCHANGE>(values, share.lanes, split, scratch, eps);
  if (EXCHANGE == Exchange::PUBLISH) return;

  share.store(own_y, [&](int i) {
    Vector<float, V> out = unpack(values[i]);
#pragma unroll
    for (int j = 0; j < V; ++j) out.at[j] *= rstd * (weight_offset + unpack(weights[i]).at[j]);
    return pack<Y>(out);
  });
}
