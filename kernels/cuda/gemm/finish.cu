// Adds up the parts of split tiles, in order, and writes them to y.
// compile-check: finish<false>
// compile-check: finish<true>
#include "output.cuh"

// Grid: (split tiles, eights of tokens). A thread stands for the same one of the product.
template <bool IS_WIDE>
__global__ void __launch_bounds__(MULTIPLYING_THREADS)
finish(const __grid_constant__ Product product, int tokens, float unit) {
  constexpr int AT_ONCE = 10;
  let_next_kernel_start();
  const Schedule& schedule = product.schedule;
  const Tile tile(product, schedule, schedule.whole_tiles + blockIdx.x, tokens);
  const Parts parts(schedule, blockIdx.x);
  const i64 pitch = tokens / 8 * MULTIPLYING_THREADS;
  const float4* own =
      product.slots + parts.first * pitch + blockIdx.y * MULTIPLYING_THREADS + threadIdx.x;

  wait_for_previous_kernel();
  const Output<IS_WIDE> output(product, tile, unit);
  if (!output.has_tokens(8 * blockIdx.y)) return;
  float sums[4] = {};
#pragma unroll 1
  for (int done = 0; done < parts.count; done += AT_ONCE) {
    float4 loaded[AT_ONCE] = {};
#pragma unroll
    for (int p = 0; p < AT_ONCE; ++p)
      if (done + p < parts.count) loaded[p] = own[(done + p) * pitch];
#pragma unroll
    for (const float4& part : loaded)
      sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
  }
  output.template write<false>(sums, 8 * blockIdx.y);
}
