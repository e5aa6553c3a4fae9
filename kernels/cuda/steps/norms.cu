// layer_norm and gated_rmsnorm.
// compile-check: layer_norm<BFloat16, Share<8, 4, 128, 1, Exchange::NONE>>
// compile-check: layer_norm<float, Share<1, 16, 256, 1, Exchange::COLLECT>>
// compile-check: gated_rmsnorm<Half, Share<8, 2, 4, 32, Exchange::NONE>>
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

// bias may be null. A block adds twice, which is quicker than merging its threads' Moments.
template <class T, class Share>
__global__ void __launch_bounds__(Share::MOST_THREADS)
    layer_norm(Split split, float eps, Rows<T> x, T* weight, T* bias, Rows<T> y, Moments* scratch) {
  constexpr int V = Share::V, N = Share::N;
  const Share share{split};
  Packed<T, V> values[N] = {}, weights[N] = {}, biases[N] = {};
  share.load(values, x);
  share.load_for_output(weights, {weight});
  if (bias) share.load_for_output(biases, {bias});
  auto* own_y = share.first_in(y);
  share.template end_loads<Moments>();

  const float count = share.block_width(), per_count = fast_reciprocal(fmaxf(count, 1));
  const float mean = share.block_sum(values, [](int, float value) { return value; }) * per_count;
  const float squares = share.template block_sum<1>(values, [&](int i, float value) {
    const float distance = value - (share.has(i) ? mean : 0);
    return distance * distance;
  });
  const Moments row = share.across_blocks(Moments{count, mean, squares}, scratch, merged);
  if (!Share::WRITES) return;

  const float rstd = rsqrtf(row.squares * fast_reciprocal(fmaxf(row.count, 1)) + eps);
  share.store(own_y, [&](int i) {
    Vector<float, V> out = unpack(values[i]);
#pragma unroll
    for (int j = 0; j < V; ++j)
      out.at[j] = (out.at[j] - row.mean) * rstd * unpack(weights[i]).at[j] +
                  unpack(biases[i]).at[j];
    return pack<T>(out);
  });
}

template <class T, class Share>
__global__ void __launch_bounds__(Share::MOST_THREADS)
    gated_rmsnorm(Split split, float eps, Rows<T> x, T* weight, Rows<T> gate, Rows<T> y,
                  float* scratch) {
  constexpr int V = Share::V, N = Share::N;
  const Share share{split};
  Packed<T, V> values[N] = {}, gates[N] = {}, weights[N] = {};
  share.load(values, x);
  share.load_for_output(gates, gate);
  share.load_for_output(weights, {weight});
  auto* own_y = share.first_in(y);
  share.template end_loads<float>();
  const float rstd = share.reciprocal_rms(values, eps, scratch);
  if (!Share::WRITES) return;

  share.store(own_y, [&](int i) {
    Vector<float, V> out = unpack(values[i]);
#pragma unroll
    for (int j = 0; j < V; ++j)
      out.at[j] = out.at[j] * rstd * unpack(weights[i]).at[j] *
                  activated<Gate::silu, sizeof(T) == 4>(unpack(gates[i]).at[j]);
    return pack<T>(out);
  });
}
