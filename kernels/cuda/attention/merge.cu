// Joins parts [count, rows, width] by their lse: `merge_attention`, and the splits of the others.
// A thread has N columns of a row. When there are few rows, 2^sharing threads divide the parts
// among them, so that all loads are in flight at once. At most four of those are in one warp, which
// so still reads whole lines.
//
// compile-check: merge<BFloat16, 8, 8, 0>
// compile-check: merge<Half, 8, 2, 1>
// compile-check: merge<float, 1, 2, 0>
#include "../include/packed.cuh"
#include "../include/radix.cuh"
#include "scores.cuh"

constexpr int WARPS = 4;

// IS_PAIR promises two parts and no sharing, which halves the instructions.
template <class T, int N, int AT_ONCE, bool IS_PAIR>
__global__ void __launch_bounds__(32 * WARPS)
    merge(const T* parts, const float* part_lse, T* out, float* lse, int count, int sharing,
          i64 rows, Radix vectors) {
  using Own = Packed<T, N>;
  if constexpr (IS_PAIR) count = 2, sharing = 0;
  const int in_warp = min(sharing, 2), across = 32 >> in_warp, warps = 1 << sharing - in_warp;
  const int own = threadIdx.x >> 5 - in_warp & (1 << sharing) - 1;
  const i64 team = i64(blockIdx.x) * WARPS + threadIdx.x / 32 >> sharing - in_warp;
  const u64 vector = team * across + (threadIdx.x & across - 1);
  i64 row = vector;
  const bool starts_row = vectors.take(row) == 0;
  if (IS_PAIR && row >= rows) return;
  if (row >= rows) count = 0;
  let_next_kernel_start();
  wait_for_previous_kernel();

  float peak = minus_infinity(), sum = 0, sums[N] = {};
  auto raise_peak = [&](float top) {
    float shrink = __expf(peak - baseline(top));
    peak = top, sum *= shrink;
#pragma unroll
    for (float& value : sums) value *= shrink;
  };
  for (int first = own; first < count; first += AT_ONCE << sharing) {
    float levels[AT_ONCE], top = peak;
    Own values[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      int part = first + (i << sharing);
      levels[i] = minus_infinity();
      if (part >= count) continue;
      levels[i] = part_lse[part * rows + row];
      values[i] = reinterpret_cast<const Own*>(parts)[part * rows * vectors.value + vector];
    }
#pragma unroll
    for (float level : levels) top = fmaxf(top, level);
    raise_peak(top);
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      // An empty part may hold NaN. A branch would make a pair's loads wait for the levels.
      const bool is_empty = levels[i] == minus_infinity();
      if (is_empty && !IS_PAIR) continue;
      float weight = is_empty ? 0 : __expf(levels[i] - peak);
      sum += weight;
#pragma unroll
      for (int j = 0; j < N; ++j) sums[j] += weight * (is_empty ? 0 : unpack(values[i]).at[j]);
    }
  }
  if (sharing) {
    float top = peak;
    for (int step = across; step < 32; step *= 2)
      top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, step));
    raise_peak(top);
    for (int step = across; step < 32; step *= 2) {
      sum += __shfl_xor_sync(ALL_LANES, sum, step);
#pragma unroll
      for (float& value : sums) value += __shfl_xor_sync(ALL_LANES, value, step);
    }
  }
  if (warps > 1) {
    __shared__ float of_threads[N + 2][32 * WARPS];
    of_threads[N][threadIdx.x] = peak, of_threads[N + 1][threadIdx.x] = sum;
#pragma unroll
    for (int j = 0; j < N; ++j) of_threads[j][threadIdx.x] = sums[j];
    __syncthreads();
    for (int other = threadIdx.x + 32; !own && other < threadIdx.x + 32 * warps; other += 32) {
      raise_peak(fmaxf(peak, of_threads[N][other]));
      float weight = __expf(of_threads[N][other] - baseline(peak));
      sum += weight * of_threads[N + 1][other];
#pragma unroll
      for (int j = 0; j < N; ++j) sums[j] += weight * of_threads[j][other];
    }
  }
  if (own || row >= rows) return;

  Vector<float, N> result;
  float factor = sum == 0 ? 0 : __fdividef(1, sum);
#pragma unroll
  for (int j = 0; j < N; ++j) result.at[j] = sums[j] * factor;
  reinterpret_cast<Own*>(out)[vector] = pack<T>(result);
  if (lse && starts_row) lse[row] = peak + __logf(sum);
}
