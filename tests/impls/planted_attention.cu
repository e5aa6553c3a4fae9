// Causal attention in f16, with a warp for each query and head. Offset is the type of its offsets.

using Half = unsigned short;
constexpr int MOST_WORDS = 8;  // channels of a lane

__device__ float widen(Half h) {
  float f;
  asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(h));
  return f;
}

__device__ Half narrow(float f) {
  Half h;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(f));
  return h;
}

// With a table, `lengths` has each sequence's keys; without one it has their offsets.
// The keys are taken in `splits` interleaved parts, so the bits depend on that number.
template <class Offset>
__global__ void attend(const Half* q, const Half* k, const Half* v, const int* q_offsets,
                       const int* lengths, const int* table, Half* out, float* lse, float scale,
                       int rows, int sequences, int heads, int kv_heads, int d, int page,
                       int entries, int splits, int longest) {
  long long warp = (blockIdx.x * (long long)blockDim.x + threadIdx.x) / 32;
  int row = warp / heads, kv_head = warp % heads / (heads / kv_heads), lane = threadIdx.x % 32;
  if (row >= rows) return;
  int b = 0;
  for (int step = 1 << 30; step; step /= 2)
    if (b + step < sequences && q_offsets[b + step] <= row) b += step;
  int length = table ? lengths[b] : lengths[b + 1] - lengths[b];
  int seen = min(row - q_offsets[b + 1] + length + 1, longest);

  float peak = __int_as_float(0xff800000), total = 0, sums[MOST_WORDS] = {};
  for (int split = 0; split < splits; split++)
    for (int j = split; j < seen; j += splits) {
      long long slot = table ? table[(long long)b * entries + j / page] * (long long)page + j % page
                             : lengths[b] + j;
      Offset start = (slot * kv_heads + kv_head) * d;
      float s = 0;
      for (int c = lane; c < d; c += 32) s += widen(q[warp * d + c]) * widen(k[start + c]);
      for (int step = 16; step; step /= 2) s += __shfl_xor_sync(~0u, s, step);
      s *= scale;
      float before = peak;
      peak = fmaxf(peak, s);
      float fade = expf(before - peak), p = expf(s - peak);
      total = total * fade + p;
#pragma unroll
      for (int i = 0; i < MOST_WORDS; i++)
        if (lane + 32 * i < d) sums[i] = sums[i] * fade + p * widen(v[start + lane + 32 * i]);
    }
#pragma unroll
  for (int i = 0; i < MOST_WORDS; i++)
    if (lane + 32 * i < d) out[warp * d + lane + 32 * i] = narrow(total ? sums[i] / total : 0);
  if (!lane) lse[warp] = peak + logf(total);
}
