// The short kernels before and after matvec.cu's.
// compile-check: split_x
#include "matvec_x.cuh"

// x: [n, cols]. panels: [chunks, n / 8], both rounded up. A block of four warps fills one.
__global__ void split_x(const float* x, Panel* panels, int n, int cols, int group) {
  let_next_kernel_start();
  u32 chunks = (cols + CHUNK - 1) / CHUNK, panel = blockIdx.x / chunks, chunk = blockIdx.x % chunks;
  Panel& mine = panels[i64(chunk) * ((n + 7) / 8) + panel];
  wait_for_previous_kernel();
  split_panel<true>(mine, x + i64(8 * panel) * cols, n - 8 * panel, cols, chunk, group);
}

// partial: [slices, size]. y: [size]. Eight loads are in flight at a time.
__global__ void add_slices(const float* partial, float* y, i64 size, int slices) {
  let_next_kernel_start();
  i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  wait_for_previous_kernel();
  if (i >= size) return;
  float sum = 0;
  for (int first = 0; first < slices; first += 8) {
    float terms[8];
#pragma unroll
    for (int s = 0; s < 8; ++s) terms[s] = first + s < slices ? partial[(first + s) * size + i] : 0;
#pragma unroll
    for (float term : terms) sum += term;
  }
  y[i] = sum + 0.0f;  // as in multiply
}
