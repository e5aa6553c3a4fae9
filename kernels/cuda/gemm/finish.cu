// Adds up the parts of split tiles, in order, and writes them to y.
// compile-check: finish<false>
// compile-check: finish<true>
#include "output.cuh"

// Grid: (split tiles, eights of tokens). A thread stands for the same one of the product.
template <bool IS_WIDE>
__global__ void __launch_bounds__(MULTIPLYING_THREADS)
finish(const __grid_constant__ Product product, int tokens, float unit) {
  let_next_kernel_start();
  const Schedule& schedule = product.schedule;
  const Tile tile(product, schedule, schedule.whole_tiles + blockIdx.x, tokens);
  const Parts parts(schedule, blockIdx.x);
  const i64 pitch = tokens / 8 * MULTIPLYING_THREADS;
  const float4* own = product.slots + parts.first * pitch + threadIdx.x;

  wait_for_previous_kernel();
  Output<IS_WIDE> output(product, unit);
  output.aim(tile);
  output.template add_up<1>(blockIdx.y, parts.count, [&](int part, int eight) {
    return own[part * pitch + eight * MULTIPLYING_THREADS];
  });
}
