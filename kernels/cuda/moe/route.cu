// The two ends of the expert layer: sorting its (token, choice) pairs by expert, and adding up.
// compile-check: sort_pairs
// compile-check: combine<BFloat16, 8>
// compile-check: combine<float, 1>
#include "../gemm/product.cuh"
#include "../include/packed.cuh"

// One block. places[pair] becomes the pair's row among those sorted by expert, or -1 if it has no
// expert. The order within an expert is left to chance: no row's result depends on its place.
// Dynamic shared memory: an int for each expert.
__global__ void __launch_bounds__(1024)
sort_pairs(const int* ids, int* places, int* tile_count, ExpertTile* tiles, int pairs, int experts,
           int tokens) {
  constexpr int AT_ONCE = 8;
  extern __shared__ int rows_of[];  // first their number, then the next free one
  let_next_kernel_start();
  for (int e = threadIdx.x; e < experts; e += blockDim.x) rows_of[e] = 0;
  auto each_pair = [&](auto visit) {
#pragma unroll 1
    for (u32 first = threadIdx.x; first < pairs; first += AT_ONCE * blockDim.x) {
      u32 own[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) own[i] = ids[min(first + i * blockDim.x, pairs - 1)];
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i)
        if (first + i * blockDim.x < pairs) visit(first + i * blockDim.x, own[i]);
    }
  };
  __syncthreads();
  wait_for_previous_kernel();
  each_pair([&](u32, u32 expert) {
    if (expert < experts) atomicAdd(rows_of + expert, 1);
  });
  __syncthreads();

  if (threadIdx.x < 32) {  // each lane takes a run of experts
    const int run = (experts + 31) / 32, first = threadIdx.x * run, end = min(first + run, experts);
    int own_rows = 0, own_tiles = 0;
    for (int e = first; e < end; ++e)
      own_rows += rows_of[e], own_tiles += (rows_of[e] + tokens - 1) / tokens;
    int row = own_rows, tile = own_tiles;
    for (int step = 1; step < 32; step *= 2) {
      const int rows = __shfl_up_sync(ALL_LANES, row, step);
      const int more = __shfl_up_sync(ALL_LANES, tile, step);
      if (threadIdx.x >= step) row += rows, tile += more;
    }
    if (threadIdx.x == 31) *tile_count = tile;
    row -= own_rows, tile -= own_tiles;
    for (int e = first; e < end; ++e) {
      const int rows = rows_of[e];
      int most = tokens;  // several tiles get equal shares, which may be quicker than a full one
      if (rows > tokens) most = ((rows - 1) / ((rows - 1) / tokens + 1) + 16) / 16 * 16;
      for (int done = 0; done < rows; done += most)
        tiles[tile++] = {e, row + done, min(most, rows - done), min(most, rows)};
      rows_of[e] = row, row += rows;
    }
  }
  __syncthreads();
  each_pair([&](u32 pair, u32 expert) {
    places[pair] = expert < experts ? atomicAdd(rows_of + expert, 1) : -1;
  });
}

// y[t] = the sum over j, in order, of weights[t, j] * outputs[places[t, j]]; V values a thread.
// With `experts`, the outputs are in the pairs' own order, and `places` are the ids.
template <class T, int V>
__global__ void __launch_bounds__(256)
combine(const T* outputs, const int* places, const float* weights, T* y, i64 size, int width,
        int pitch, int choices, int experts) {
  using Own = Packed<T, V>;
  constexpr int AT_ONCE = 8;
  let_next_kernel_start();
  const u64 index = (u64(blockIdx.x) * blockDim.x + threadIdx.x) * V;
  const i64 first = index / u32(width) * choices, column = index % u32(width);
  if (index >= size) return;
  Vector<float, V> sums = {};
#pragma unroll 1
  for (int done = 0; done < choices; done += AT_ONCE) {
    i64 rows[AT_ONCE];
    float factors[AT_ONCE] = {};
    Own loaded[AT_ONCE] = {};
#pragma unroll
    for (int j = 0; j < AT_ONCE; ++j)
      rows[j] = done + j < choices ? __ldcg(places + first + done + j) : -1;
    wait_for_previous_kernel();  // the places were there before the products started
#pragma unroll
    for (int j = 0; j < AT_ONCE; ++j) {
      if (experts) rows[j] = u64(rows[j]) < experts ? first + done + j : -1;
      if (rows[j] < 0) continue;
      factors[j] = weights[first + done + j];
      loaded[j] = *reinterpret_cast<const Own*>(outputs + rows[j] * pitch + column);
    }
#pragma unroll
    for (int j = 0; j < AT_ONCE; ++j) {
      const auto values = unpack(loaded[j]);
      for (int i = 0; i < V; ++i) sums.at[i] += factors[j] * values.at[i];
    }
  }
  *reinterpret_cast<Own*>(y + index) = pack<T>(sums);
}
