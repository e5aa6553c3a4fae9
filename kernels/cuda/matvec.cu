// matvec: y = x @ Wᵀ for GGUF weights, float32-accurate, with the same bits in every batch.
//
//     repack (once)   W -> tiles of 16 rows x 128 cols      matvec_repack.cu, matvec_w.cuh
//     split_x         x -> panels of 8 columns x 128 cols   matvec_ends.cu, matvec_x.cuh
//     multiply        tiles x panels -> a sum per slice     here, matvec_chunk.cuh
//     add_slices      those sums -> y                       matvec_ends.cu
//
// Every n takes the same arithmetic, and a tensor core's columns do not touch each other. What is
// left is the order along cols: the chunks of a slice are added in turn, and then the slices. The
// shape of W alone sets their length, so that one column has enough blocks to fill the GPU. A batch
// that fills it anyway gives each block all the slices, in the same order, and skips add_slices.
//
// A block is 256 rows high where shared memory allows, since x is read again for every block.
//
// compile-check: multiply<q2_K, 1, 8>
// compile-check: multiply<q6_K, 2, 16>
// compile-check: multiply<q8_0, 8, 16>
// compile-check: multiply<mxfp4, 4, 8>
#include "matvec_chunk.cuh"
#include "matvec_ring.cuh"

// tiles: [chunks, rows / 16]. panels: [chunks, n / 8]. x: [n, cols]. out: [gridDim.y, n, rows].
// A block takes `block_chunks` chunks of PANELS panels, and each of its warps one row of tiles.
// Tiles and panels past the end are never fetched; what comes of their stale bytes is never stored.
template <class Block, int PANELS, int WARPS>
__global__ void __launch_bounds__(32 * WARPS, 1)
    multiply(const Tile<Block>* tiles, const Panel* panels, const float* x, float* out, int rows,
             int cols, int n, int slice_chunks, int block_chunks, int stages) {
  struct Stage {
    Panel x[PANELS];
    Tile<Block> w[WARPS];
  };
  constexpr int PITCH = WARPS * TILE_ROWS + 4;  // spreads a fragment over all banks
  extern __shared__ __align__(128) u8 shared[];
  Stage* staged = reinterpret_cast<Stage*>(shared);
  auto results = reinterpret_cast<float(*)[PITCH]>(staged + stages);

  // The shuffle tells the compiler that `warp` is uniform, and with it wgmma's descriptors.
  const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const u32 row_tiles = (rows + TILE_ROWS - 1) / TILE_ROWS, all_panels = (n + 7) / 8;
  const u32 row_blocks = (row_tiles + WARPS - 1) / WARPS;
  const u32 first_tile = blockIdx.x % row_blocks * WARPS;
  const u32 first_panel = blockIdx.x / row_blocks * PANELS;
  const u32 live_tiles = min(WARPS, row_tiles - first_tile);
  const u32 live_panels = PANELS == 1 ? 1 : min(PANELS, all_panels - first_panel);
  const int first_chunk = blockIdx.y * block_chunks;
  const int chunks = min(block_chunks, (cols + CHUNK - 1) / CHUNK - first_chunk);

  auto fetch_w = [&](u32 chunk, int stage) {
    auto from = tiles + u64(first_chunk + chunk) * row_tiles + first_tile;
    Ring<WARPS>::stream(stage, staged[stage].w, from, live_tiles * sizeof(Tile<Block>));
  };
  auto fetch_x = [&](u32 chunk, int stage) {
    auto from = panels + u64(first_chunk + chunk) * all_panels + first_panel;
    Ring<WARPS>::copy(stage, staged[stage].x, from, live_panels * sizeof(Panel));
  };
  Ring<WARPS> ring{stages, chunks, warp};
  ring.start(fetch_w, fetch_x);
  let_next_kernel_start();

#pragma unroll 1
  for (int start = 0; start < chunks; start += slice_chunks) {
    float totals[4 * PANELS] = {};
#pragma unroll 1
    for (int chunk = start; chunk < min(start + slice_chunks, chunks);) {
      Stage& stage = staged[ring.stage];
      ring.wait();
      uint2 left_out = reinterpret_cast<uint2&>(stage.x[min(lane, live_panels - 1)].left_out);
      const bool is_whole = !__any_sync(ALL_LANES, left_out.x | left_out.y);
      add_chunk<Block, PANELS>(totals, stage.w[warp], stage.x);
      if (__builtin_expect(is_whole, 1)) {
        ring.advance(chunk++, fetch_w, fetch_x);
        continue;
      }
      // Rare: the same chunk again, with what x left out. Other columns add exact zeros.
      __syncthreads();
#pragma unroll 1
      for (u32 p = warp / 4; p < live_panels; p += WARPS / 4) {
        u32 column = 8 * (first_panel + p);
        split_panel<false>(stage.x[p], x + u64(column) * cols, n - column, cols,
                           first_chunk + chunk, Tile<Block>::HAS_GROUPS ? Block::GROUP : 0);
      }
      Ring<WARPS>::publish_stores();
      __syncthreads();
    }

    // The sum of the slices so far has no room in registers.
#pragma unroll
    for (int i = 0; i < 2 * PANELS; ++i) {
      float* first = &results[i / 2 * 8 + lane % 4 * 2 + i % 2][warp * TILE_ROWS + lane / 4 * 2];
      Vector<float, 2> two = start ? load_vector<2>(first) : Vector<float, 2>{};
      two.at[0] += totals[i / 2 * 4 + i % 2], two.at[1] += totals[i / 2 * 4 + i % 2 + 2];
      store_vector(first, two);
    }
  }

  __syncwarp();
  u32 in_block = warp * TILE_ROWS + lane % TILE_ROWS, row = first_tile * TILE_ROWS + in_block;
  int live_columns = row < rows ? min(8 * PANELS, n - 8 * first_panel) : 0;
  out += (u64(blockIdx.y) * n + 8 * first_panel) * rows + row;
#pragma unroll 4
  for (int c = lane / TILE_ROWS; c < live_columns; c += 32 / TILE_ROWS)
    out[u64(c) * u32(rows)] = results[c][in_block] + 0.0f;  // -0 would depend on the batch
}
