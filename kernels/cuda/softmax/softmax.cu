// compile-check: softmax<float, float, 4, 8, 32, Exchange::PUBLISH>
// compile-check: softmax<Half, Half, 8, 2, 4, Exchange::NONE>
// compile-check: softmax<BFloat16, BFloat16, 1, 32, 32, Exchange::COLLECT>
// compile-check: softmax<BFloat16, float, 4, 4, 32, Exchange::BLOCK>
#include "../include/rows.cuh"

// The largest of some logits, and the sum of their exponentials relative to it.
struct alignas(8) Mass {
  float peak, sum;
};

// V, N and G are Share's. Each warp exponentiates against its own peak and rescales when it stores,
// so a row needs one exchange, and one exponential an element.
// The cap on registers lets more clusters run at once, which hides their waits for each other.
template <class T, class Y, int V, int N, int G, Exchange EXCHANGE>
__global__ void __maxnreg__(TARGET_ARCH >= 90 ? 48 : 64)
    softmax(Split split, Mass* scratch, Rows<T> x, Rows<Y> y, float scale) {
  const Share<V, N, G, EXCHANGE> share(split);
  auto relative = [factor = scale * LOG2_E](float logit, float peak) {
    return fast_exp2((logit - peak) * factor);
  };
  Vector<float, V> masks;
  for (float& mask : masks.at) mask = __uint_as_float(0xff800000);  // -inf
  Packed<T, V> logits[N];
  for (auto& vector : logits) vector = pack<T>(masks);
  auto* own_x = share.first_in(x);
  auto* own_y = share.first_in(y);
  begin_rows<EXCHANGE, Mass>();

  share.load(logits, own_x);

  float peak = LOWEST;  // not -inf, or a stretch of masks would compute -inf - -inf
#pragma unroll
  for (int i = 0; i < N; ++i)
    for (float logit : unpack(logits[i]).at) peak = fmaxf(peak, logit);
  peak = max_lanes(peak, share.lanes);

  Vector<float, V> terms[N];
  float sum = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    terms[i] = unpack(logits[i]);
    for (float& term : terms[i].at) sum += term = relative(term, peak);
  }

  Mass row = {peak, sum_lanes(sum, share.lanes)};
  auto merge = [=](Mass part, int lanes) {
    if (part.sum == 0) part.peak = LOWEST;  // Mass{} stands for no logits
    float top = max_lanes(part.peak, 32);  // quicker, and every group has the same parts
    return Mass{top, sum_lanes(part.sum * relative(part.peak, top), lanes)};
  };
  row = reduce_row<EXCHANGE>(row, split, scratch, merge);
  if (EXCHANGE == Exchange::PUBLISH) return;

  float factor = __fdividef(relative(peak, row.peak), row.sum);
  share.store(own_y, [&](int i) {
    for (float& term : terms[i].at) term *= factor;
    return pack<Y>(terms[i]);
  });
}
