// layer_norm and gated_rmsnorm. V, N and G are Share's.
// compile-check: layer_norm<BFloat16, 8, 2, 32, Exchange::BLOCK>
// compile-check: layer_norm<float, 1, 16, 32, Exchange::COLLECT>
// compile-check: gated_rmsnorm<Half, 8, 2, 4, Exchange::NONE>
#include "../include/rows.cuh"
#include "../moe/glu.cuh"

// Of some elements. The squares are of their distances from their own mean.
struct Moments {
  float count, mean, squares;
};

INLINE Moments merged(Moments part, int lanes) {
  const float count = sum_lanes(part.count, lanes);
  const float mean = sum_lanes(part.count * part.mean, lanes) * fast_reciprocal(fmaxf(count, 1));
  const float distance = part.mean - mean;
  return {count, mean, sum_lanes(part.squares + part.count * distance * distance, lanes)};
}

// bias may be null.
template <class T, int V, int N, int G, Exchange EXCHANGE>
__global__ void __launch_bounds__(1024)
    layer_norm(Split split, Moments* scratch, Rows<T> x, Rows<T> weight, Rows<T> bias, Rows<T> y,
               float eps) {
  const Share<V, N, G, EXCHANGE> share(split);
  Packed<T, V> values[N] = {}, weights[N] = {}, biases[N] = {};
  auto *own_x = share.first_in(x), *own_weight = share.first_in(weight), *own_y = share.first_in(y);
  Moments own = {};
#pragma unroll
  for (int i = 0; i < N; ++i) own.count += share.has(i) ? V : 0;
  begin_rows<EXCHANGE, Moments>();

  share.load(values, own_x);
  share.load(weights, own_weight);
  if (bias.data) share.load(biases, share.first_in(bias));
  own.mean = sum_of(values, [](int, float v) { return v; }) * fast_reciprocal(fmaxf(own.count, 1));
  own.squares = sum_of(values, [&](int i, float v) {
    const float distance = v - (share.has(i) ? own.mean : 0);
    return distance * distance;
  });
  const Moments row = reduce_row<EXCHANGE>(merged(own, share.lanes), split, scratch, merged);
  if (EXCHANGE == Exchange::PUBLISH) return;

  const float rstd = rsqrtf(row.squares * fast_reciprocal(row.count) + eps);
  share.store(own_y, [&](int i) {
    Vector<float, V> out = unpack(values[i]);
#pragma unroll
    for (int j = 0; j < V; ++j)
      out.at[j] = (out.at[j] - row.mean) * rstd * unpack(weights[i]).at[j] +
                  unpack(biases[i]).at[j];
    return pack<T>(out);
  });
}

template <class T, int V, int N, int G, Exchange EXCHANGE>
__global__ void __launch_bounds__(1024)
    gated_rmsnorm(Split split, float* scratch, Rows<T> x, Rows<T> gate, Rows<T> weight, Rows<T> y,
                  float eps) {
  const Share<V, N, G, EXCHANGE> share(split);
  Packed<T, V> values[N] = {}, gates[N] = {}, weights[N] = {};
  auto *own_x = share.first_in(x), *own_gate = share.first_in(gate);
  auto *own_weight = share.first_in(weight), *own_y = share.first_in(y);
  begin_rows<EXCHANGE, float>();

  share.load(values, own_x);
  share.load(gates, own_gate);
  share.load(weights, own_weight);
  const float rstd = reciprocal_rms<EXCHANGE>(values, share.lanes, split, scratch, eps);
  if (EXCHANGE == Exchange::PUBLISH) return;

  share.store(own_y, [&](int i) {
    Vector<float, V> out = unpack(values[i]);
#pragma unroll
    for (int j = 0; j < V; ++j)
      out.at[j] = out.at[j] * rstd * unpack(weights[i]).at[j] *
                  activated<Gate::silu, sizeof(T) == 4>(unpack(gates[i]).at[j]);
    return pack<T>(out);
  });
}
