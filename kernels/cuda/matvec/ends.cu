// The short kernels before and after matvec.cu's.
//
// They are launched while a `multiply` still runs. A multiprocessor then has registers left for 128
// threads of add_slices and 256 of split_x; whatever does not fit crowds onto the first free ones.
//
// compile-check: split_x<true, 32>
// compile-check: split_x<false, 0>
// compile-check: add_slices<4>
#include "x.cuh"

// The memory would stand idle until `multiply` starts. So `fetchers` blocks each bring `pieces` of
// the start of a team's run of w into L2.
INLINE void fetch_ahead(const u8* w, u64 bytes, u64 run_bytes, u32 runs, u32 fetchers, u32 pieces) {
  constexpr u32 PIECE = 32 * 128;
  const u32 run = blockIdx.x % runs, peers = (fetchers - run - 1) / runs + 1;
  const u64 end = min((run + 1) * run_bytes, bytes);
  u64 at = run * run_bytes + blockIdx.x / runs * PIECE + 128 * threadIdx.x;
  if (threadIdx.x >= 32) return;
#pragma unroll 1
  for (u32 piece = 0; piece < pieces && at < end; ++piece, at += peers * PIECE)
    prefetch_line(w + at);
}

// x: [n, cols]. panels: [chunks, row_panels]. After the fetchers, each block fills a panel.
template <bool HAS_GROUPS, int MIN_GROUP>
__global__ void __maxnreg__(40)
    split_x(const float* x, Panel<HAS_GROUPS, MIN_GROUP>* panels, u32 n, u32 cols, u32 row_panels,
            const u8* w, u64 w_bytes, u64 run_bytes, u32 runs, u32 fetchers, u32 pieces) {
  let_next_kernel_start();
  if (blockIdx.x < fetchers) return fetch_ahead(w, w_bytes, run_bytes, runs, fetchers, pieces);
  const u32 block = blockIdx.x - fetchers, chunk = block / row_panels;
  const u32 column = block % row_panels * 8 + threadIdx.x / 32 * panels->WARP_COLUMNS;
  panels = settled(panels + chunk * row_panels);
  wait_for_previous_kernel();
  split_columns<true>(panels, x, n, cols, chunk, column, HAS_GROUPS && n <= 4);
}

// partial: [slices, size]. y: [size]. A thread takes V elements, with eight loads in flight.
// Blocks to spare, if the grid has any, are its first.
template <int V>
__global__ void __maxnreg__(48) add_slices(const float* partial, float* y, u64 size, u32 slices) {
  let_next_kernel_start();
  const u64 i = (u64(gridDim.x - 1 - blockIdx.x) * blockDim.x + threadIdx.x) * V;
  partial = settled(partial + i), y = settled(y + i);
  wait_for_previous_kernel();
  if (i >= size) return;
  Vector<float, V> sum = {};
#pragma unroll 1
  for (u32 first = 0; first < slices; first += 8) {
    Vector<float, V> terms[8] = {};
#pragma unroll
    for (int s = 0; s < 8; ++s, partial = settled(partial + size))
      if (first + s < slices) terms[s] = load_vector<V>(partial);
#pragma unroll
    for (int j = 0; j < 8 * V; ++j) sum.at[j % V] += terms[j / V].at[j % V];
  }
#pragma unroll
  for (float& element : sum.at) element += 0.0f;  // as in multiply
  store_vector(y, sum);
}
