// The short kernels before and after matvec.cu's.
// compile-check: split_x
#include "matvec_x.cuh"

constexpr int ALL_EXPONENTS = 256;

// x: [n, cols]. split: [chunks, n]. A warp splits one chunk.
__global__ void split_x(const float* x, SplitChunk* split, int n, int cols, int group) {
  let_next_kernel_start();
  int chunks = (cols + CHUNK - 1) / CHUNK, task = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  int column = task / chunks, chunk = task % chunks;
  wait_for_previous_kernel();
  if (column < n)
    split_chunk(split[i64(chunk) * n + column], x + i64(column) * cols, cols, chunk, group,
                ALL_EXPONENTS);
}

// partial: [slices, size]. y: [size].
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
  y[i] = sum + 0.0f;
}
