// matvec for f32, f16 and bf16 weights, on the ordinary cores.
// compile-check: multiply_f32<float, 2, 2>
// compile-check: multiply_f32<Half, 8, 8>
#include "../include/common.cuh"

constexpr int THREADS = 128;

// w: [rows, cols]. x: [n, cols]. y: [n, rows]. A block makes ROWS x COLUMNS outputs.
// Thread t sums terms t, t + THREADS and so on, and a fixed tree joins the threads: the order
// depends on cols alone, so every instance gives the same bits.
template <class T, int ROWS, int COLUMNS>
__global__ void __launch_bounds__(THREADS)
    multiply_f32(const T* w, const float* x, float* y, int rows, int cols, int n) {
  constexpr int OUTPUTS = ROWS * COLUMNS, UNROLL = 64 / (ROWS + COLUMNS);
  const u32 row_blocks = (rows + ROWS - 1) / ROWS;
  const int first_row = blockIdx.x % row_blocks * ROWS;
  const int first_column = blockIdx.x / row_blocks * COLUMNS;
  let_next_kernel_start();
  wait_for_previous_kernel();

  float sums[OUTPUTS] = {};
#pragma unroll UNROLL
  for (int k = threadIdx.x; k < cols; k += THREADS)
#pragma unroll
    for (int i = 0; i < OUTPUTS; ++i)
      sums[i] = fmaf(to_float(w[i64(min(first_row + i % ROWS, rows - 1)) * cols + k]),
                     x[i64(min(first_column + i / ROWS, n - 1)) * cols + k], sums[i]);

  __shared__ Vector<float, 4> by_thread[OUTPUTS][THREADS / 4];
#pragma unroll
  for (int i = 0; i < OUTPUTS; ++i) by_thread[i][threadIdx.x / 4].at[threadIdx.x % 4] = sums[i];
  __syncthreads();
#pragma unroll 4
  for (int i = threadIdx.x / 32; i < OUTPUTS; i += THREADS / 32) {
    Vector<float, 4> four = by_thread[i][threadIdx.x % 32];
    float sum = warp_sum((four.at[0] + four.at[1]) + (four.at[2] + four.at[3]));
    int row = first_row + i % ROWS, column = first_column + i / ROWS;
    if (threadIdx.x % 32 == 0 && row < rows && column < n) y[i64(column) * rows + row] = sum;
  }
}
