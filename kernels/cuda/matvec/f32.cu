// matvec for f32, f16 and bf16 weights, on the ordinary cores.
// compile-check: multiply_f32<float, 1, 2, 2>
// compile-check: multiply_f32<Half, 4, 8, 8>
#include "../include/common.cuh"

constexpr int THREADS = 128;

// w: [rows, cols]. x: [n, cols]. y: [n, rows]. A block makes ROWS x COLUMNS outputs.
// Thread t sums runs t, t + THREADS and so on, of V terms each, and a fixed tree joins the threads.
// V, and so the order, depends on cols alone: every tile gives the same bits.
// Without the 3, the compiler saves registers by waiting for one load before it starts the next.
template <class T, int V, int ROWS, int COLUMNS>
__global__ void __launch_bounds__(THREADS, 3)
    multiply_f32(const T* w, const float* x, float* y, int rows, int cols, int n) {
  constexpr int OUTPUTS = ROWS * COLUMNS, AT_ONCE = 16 / (ROWS + COLUMNS);  // runs in flight
  const u32 column_blocks = (n - 1) / COLUMNS + 1;  // they run together, and read w once
  const int first_row = blockIdx.x / column_blocks * ROWS;
  const int first_column = blockIdx.x % column_blocks * COLUMNS;
  let_next_kernel_start();
  wait_for_previous_kernel();

  float sums[OUTPUTS] = {};
#pragma unroll 1
  for (int first = V * threadIdx.x; first < cols; first += AT_ONCE * V * THREADS) {
    Vector<T, V> ws[AT_ONCE][ROWS] = {};
    Vector<float, V> xs[AT_ONCE][COLUMNS] = {};
#pragma unroll
    for (int run = 0; run < AT_ONCE; ++run) {
      const int k = first + run * V * THREADS;
#pragma unroll
      for (int r = 0; r < ROWS; ++r)
        if (k < cols) ws[run][r] = load_vector<V>(w + i64(min(first_row + r, rows - 1)) * cols + k);
#pragma unroll
      for (int c = 0; c < COLUMNS; ++c)
        if (k < cols) xs[run][c] = load_vector<V>(x + i64(min(first_column + c, n - 1)) * cols + k);
    }
#pragma unroll
    for (int j = 0; j < AT_ONCE * V * OUTPUTS; ++j) {
      const int run = j / (V * OUTPUTS), v = j / OUTPUTS % V, i = j % OUTPUTS;
      sums[i] = fmaf(to_float(ws[run][i % ROWS].at[v]), xs[run][i / ROWS].at[v], sums[i]);
    }
  }

  __shared__ Vector<float, 4> by_thread[OUTPUTS][THREADS / 4];
#pragma unroll
  for (int i = 0; i < OUTPUTS; ++i) by_thread[i][threadIdx.x / 4].at[threadIdx.x % 4] = sums[i];
  __syncthreads();
#pragma unroll 4
  for (int i = threadIdx.x / 32; i < OUTPUTS; i += THREADS / 32) {
    Vector<float, 4> four = by_thread[i][threadIdx.x % 32];
    float sum = warp_sum((four.at[0] + four.at[1]) + (four.at[2] + four.at[3]));
    int row = first_row + i % ROWS, column = first_column + i / ROWS;
    if (threadIdx.x % 32 == 0 && row < rows && column < n)
      y[i64(column) * rows + row] = sum + 0.0f;  // -0 would depend on the tile
  }
}
