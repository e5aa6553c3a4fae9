// Attention without tensor cores: for float32, and for the sizes and types that they cannot take.
// A warp has one row, and COLUMNS of its values for each blockIdx.y. It scores 32 keys at a time.
//
// compile-check: attend_plainly<float, float>
// compile-check: attend_plainly<BFloat16, u8>
#include "../include/products16.cuh"
#include "scores.cuh"

constexpr int WARPS = 4, COLUMNS = 256;

INLINE float to_float(u8 e4m3) { return to_float(Half{u16(widen_e4m3_pair<Half>(e4m3))}); }

template <class T, class C>
__global__ void __launch_bounds__(32 * WARPS) attend_plainly(const __grid_constant__ Problem p) {
  const u32 number = blockIdx.x * WARPS + threadIdx.x / 32;
  if (number >= p.pieces) return;
  wait_for_previous_kernel();
  const Work w = find_work<1, 32>(p, find_item<1>(p, number));
  let_next_kernel_start();
  if (w.rows <= 0) return;
  const int lane = lane_index(), q_row = w.q_row(p, 0), first = blockIdx.y * COLUMNS + lane;
  const T* q = static_cast<const T*>(p.q) + i64(q_row) * p.dim;
  const float scale = p.scale * load_scale(p.k_scale);

  float peak = minus_infinity(), sum = 0, sums[COLUMNS / 32] = {};
  for (int step = 0; step < w.steps; ++step) {
    const int key = w.start + 32 * step + lane;
    const int source = w.kv_row(p, key, page_of(p, w.sequence, key));
    float score = 0;
#pragma unroll 4
    for (int j = 0; j < 32; ++j) {
      int row = __shfl_sync(ALL_LANES, source, j);
      const C* k = static_cast<const C*>(p.k) + i64(row) * p.dim;
      float product = 0;
#pragma unroll 1
      for (int i = lane; i < p.dim && row >= 0; i += 32) product += to_float(q[i]) * to_float(k[i]);
      product = warp_sum(product);
      if (lane == j) score = product * scale;
    }
    if (p.softcap != 0) score = p.softcap * tanhf(score / p.softcap);
    score *= LOG2_E;
    if (source < 0) score = minus_infinity();
    else if (p.mask) score = with_mask(score, mask_of<T>(p, q_row)[key]);

    float top = fmaxf(peak, warp_max(score));
    float shrink = fast_exp2(peak - baseline(top)), weight = fast_exp2(score - baseline(top));
    peak = top;
    sum = sum * shrink + weight;
    float fresh[COLUMNS / 32] = {};
#pragma unroll 2
    for (int j = 0; j < 32; ++j) {
      int row = __shfl_sync(ALL_LANES, source, j);
      float share = __shfl_sync(ALL_LANES, weight, j);
      const C* v = static_cast<const C*>(p.v) + i64(row) * p.v_pitch + first;
#pragma unroll
      for (int i = 0; i < COLUMNS / 32; ++i)
        if (row >= 0 && first + 32 * i < p.value_dim) fresh[i] += share * to_float(v[32 * i]);
    }
#pragma unroll
    for (int i = 0; i < COLUMNS / 32; ++i) sums[i] = sums[i] * shrink + fresh[i];
  }

  const float v_scale = load_scale(p.v_scale);
  const float factor = finish_row(p, w.split, q_row, peak, warp_sum(sum), v_scale, first == 0);
  T* out = static_cast<T*>(p.out) + out_row(p, w.split, q_row) * p.value_dim + first;
#pragma unroll
  for (int i = 0; i < COLUMNS / 32; ++i)
    if (first + 32 * i < p.value_dim) out[32 * i] = from_float<T>(sums[i] * factor);
}
