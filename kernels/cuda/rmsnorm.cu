// compile-check: rmsnorm<BFloat16, 8, 4>
// compile-check: rmsnorm<Half, 1, 16>
// compile-check: rmsnorm<float, 4, 4>
#include "rows.cuh"

// x, residual, y, residual_out: [rows, width]; the two residuals may be null. weight: [width].
// A thread holds N vectors of V elements. It is the rounded x + residual that is normalised.
template <class T, int V, int N>
__global__ void __launch_bounds__(1024)
    rmsnorm(Split split, float* scratch, const T* x, const T* residual, const T* weight, T* y,
            T* residual_out, float eps, float weight_offset) {
  Share<T, V> share(split);
  begin_rows<float>(split);

  Packed<T, V> values[N], weights[N];
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = share.load(x + share.start, i);
  if (residual) {
    Packed<T, V> addends[N];
#pragma unroll
    for (int i = 0; i < N; ++i) addends[i] = share.load(residual + share.start, i);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      Vector<float, V> sum = unpack(values[i]);
#pragma unroll
      for (int j = 0; j < V; ++j) sum.at[j] += unpack(addends[i]).at[j];
      values[i] = pack<T>(sum);
    }
  }
#pragma unroll
  for (int i = 0; i < N; ++i) weights[i] = share.load(weight + share.column, i);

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
#pragma unroll
  for (int i = 0; i < N; ++i) {
    Vector<float, V> out = unpack(values[i]);
#pragma unroll
    for (int j = 0; j < V; ++j) out.at[j] *= rstd * (weight_offset + unpack(weights[i]).at[j]);
    share.store(y + share.start, i, pack<T>(out));
    if (residual) share.store(residual_out + share.start, i, values[i]);
  }
}
