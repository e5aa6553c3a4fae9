// Adds up the parts of split tiles, and rotates them into y.
// compile-check: finish<1, 8>
// compile-check: finish<4, 3>
#include "output.cuh"

// A warp takes ROWS tokens of one block of columns, and loads PARTS of each at once.
// Grid: (split tiles, groups of tokens).
template <int ROWS, int PARTS>
__global__ void __launch_bounds__(256, 4) finish(const __grid_constant__ Layer layer) {
  let_next_kernel_start();
  const int split = blockIdx.x, tokens = 1 << layer.tile_shift;
  const Place place(layer, layer.whole_tiles + split);
  const int token = (blockIdx.y * blockDim.x + threadIdx.x) / 32 * ROWS;
  const int row = place.token_tile * tokens + token;
  const auto [first, parts] = Parts(layer, split);
  const int pitch = tokens * 32;
  const uint2* own = reinterpret_cast<const uint2*>(layer.slots) + first * pitch +
                     token * 32 + threadIdx.x % 32;
  OutputBlock output(layer, place.block);
  output.load();

  wait_for_previous_kernel();
  if (token >= tokens || row >= layer.rows) return;
  // Rows and parts past the last load it again, so that no load waits on a branch.
  const int last_row = layer.rows - 1 - row;
  float scales[ROWS], sums[ROWS][4] = {};
  for (int r = 0; r < ROWS; ++r) scales[r] = layer.scale[row + min(r, last_row)];
#pragma unroll 1
  for (int done = 0; done < parts; done += PARTS) {
    uint2 loaded[PARTS][ROWS];
    for (int p = 0; p < PARTS; ++p)
      for (int r = 0; r < ROWS; ++r)
        loaded[p][r] = own[min(done + p, parts - 1) * pitch + min(r, last_row) * 32];
    for (int p = 0; p < PARTS; ++p)
      for (int r = 0; r < ROWS; ++r) output.add(sums[r], done + p < parts ? loaded[p][r] : uint2{});
  }
  for (int r = 0; r < ROWS; ++r) output.write(row + r, sums[r], scales[r]);
}
