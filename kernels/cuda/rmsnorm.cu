// compile-check: rmsnorm<BFloat16, 8, 4, 16>
// compile-check: rmsnorm<Half, 1, 16, 32>
// compile-check: rmsnorm<float, 4, 2, 4>
#include "rows.cuh"

// V, N and G are Share's. The two residuals may be null; if not, the rounded sum is normalised.
// A thread writes only elements that it has read, so outputs may take their inputs' place.
template <class T, int V, int N, int G>
__global__ void __launch_bounds__(1024)
    rmsnorm(Split split, float* scratch, Rows<T> x, Rows<T> residual, Rows<T> weight, Rows<T> y,
            Rows<T> residual_out, float eps, float weight_offset) {
  Share<T, V, N, G> share(split);
  begin_rows<float>(split);

  Packed<T, V> values[N], weights[N];
  share.load(values, x);
  share.load(weights, weight);
  if (residual.data) {
    Packed<T, V> addends[N];
    share.load(addends, residual);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      Vector<float, V> sum = unpack(values[i]);
#pragma unroll
      for (int j = 0; j < V; ++j) sum.at[j] += unpack(addends[i]).at[j];
      values[i] = pack<T>(sum);
    }
  }

  float squares = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    float of_vector = 0;
    for (float value : unpack(values[i]).at) of_vector += value * value;
    squares += of_vector;
  }
  squares = sum_lanes(squares, split.lanes);
  if (!reduce_row(squares, split, scratch, [](float v, int lanes) { return sum_lanes(v, lanes); }))
    return;

  float rstd = rsqrtf(__fdividef(squares, split.width) + eps);
  share.store(y, [&](int i) {
    Vector<float, V> out = unpack(values[i]);
#pragma unroll
    for (int j = 0; j < V; ++j) out.at[j] *= rstd * (weight_offset + unpack(weights[i]).at[j]);
    return pack<T>(out);
  });
  if (residual.data) share.store(residual_out, [&](int i) { return values[i]; });
}
