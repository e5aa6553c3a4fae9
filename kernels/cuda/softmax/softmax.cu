// compile-check: softmax<float, float, Share<4, 8, 256, 1, Exchange::PUBLISH>>
// compile-check: softmax<Half, Half, Share<8, 2, 4, 32, Exchange::NONE>>
// compile-check: softmax<BFloat16, BFloat16, Share<1, 32, 256, 1, Exchange::COLLECT>>
// compile-check: softmax<BFloat16, float, Share<4, 4, 256, 1, Exchange::REPEAT>>
#include "../include/rows.cuh"

// The largest of some logits, and the sum of their exponentials relative to it.
struct alignas(8) Mass {
  float peak, sum;
};

// Each warp exponentiates against its own peak and rescales when it stores, so a row needs one
// exchange, and one exponential an element.
// The cap on registers lets more clusters run at once, which hides their waits for each other.
template <class T, class Y, class Share>
__global__ void __maxnreg__(TARGET_ARCH >= 90 ? 48 : 64)
    softmax(Split split, float scale, Rows<T> x, Rows<Y> y, Mass* scratch) {
  constexpr int V = Share::V, N = Share::N;
  const Share share{split};
  auto relative = [factor = scale * LOG2_E](float logit, float peak) {
    return fast_exp2((logit - peak) * factor);
  };
  Vector<float, V> masks;
  for (float& mask : masks.at) mask = __uint_as_float(0xff800000);  // -inf
  Packed<T, V> logits[N];
  for (auto& vector : logits) vector = pack<T>(masks);
  share.load(logits, x);
  auto* own_y = share.first_in(y);
  share.template end_loads<Mass>();

  float peak = LOWEST;  // not -inf, or a stretch of masks would compute -inf - -inf
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const Vector<float, V> own = unpack(logits[i]);
    float of_vector = own.at[0];
#pragma unroll
    for (int j = 1; j < V; ++j) of_vector = fmaxf(of_vector, own.at[j]);
    peak = fmaxf(peak, of_vector);
  }
  peak = max_lanes(peak, Share::GROUP);

  Vector<float, V> terms[N];
  float sum = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    terms[i] = unpack(logits[i]);
    for (float& term : terms[i].at) term = relative(term, peak);
    sum += pairwise_sum<V>(terms[i].at);
  }

  Mass row = {peak, sum_lanes(sum, Share::GROUP)};
  auto merge = [=](Mass part, int lanes) {
    if (part.sum == 0) part.peak = LOWEST;  // Mass{} stands for no logits
    float top = max_lanes(part.peak, 32);  // quicker, and every group has the same parts
    return Mass{top, sum_lanes(part.sum * relative(part.peak, top), lanes)};
  };
  row = share.across_blocks(share.across_warps(row, merge), scratch, merge);
  if (!Share::WRITES) return;

  float factor = __fdividef(relative(peak, row.peak), row.sum);
  share.store(own_y, [&](int i) {
    for (float& term : terms[i].at) term *= factor;
    return pack<Y>(terms[i]);
  });
}
