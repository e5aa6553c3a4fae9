// matvec
// compile-check: multiply<q4_K, 1, 1>
#include "matvec_ring.cuh"
#include "matvec_w.cuh"

// Adds one chunk to a warp's totals: M tiles of weights against N tiles of 8 columns.
template <class Block, int M, int N>
INLINE void add_chunk(float (&totals)[M][N][4], const Tile<Block>* tiles, const SplitChunk* x) {
  constexpr int GROUPS = Tile<Block>::GROUPS, STEPS = Block::GROUP / 16;
  const int lane = threadIdx.x % 32, row = lane / 4 * 2, quarter = lane % 4;
  const SplitChunk* operand = x + lane / 4;  // the column that this lane feeds to mma
  float sums[M][N][4] = {};

  if constexpr (Block::SCALING == Scaling::GroupsAndMins) {
#pragma unroll
    for (int m = 0; m < M; ++m) {
      u32 mins[GROUPS / 4][4];
#pragma unroll
      for (int i = 0; i < GROUPS / 4; ++i) tiles[m].scales.min_fragment(mins[i], row, 4 * i + quarter);
#pragma unroll
      for (int n = 0; n < N; ++n) {
#pragma unroll
        for (int i = 0; i < GROUPS / 4; ++i) {
          uint2 group_sum = operand[8 * n].sums[4 * i + quarter];
          mma_f16(sums[m][n], mins[i], group_sum.x, group_sum.y);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i)
          sums[m][n][i] = __fmul_rn(sums[m][n][i], tiles[m].scales.min_factor(row + i / 2));
      }
    }
  }

  LaneCodes<Block> codes[M];
#pragma unroll
  for (int m = 0; m < M; ++m) codes[m].load(tiles[m], lane);
#pragma unroll
  for (int group = 0; group < GROUPS; ++group) {
    u32 for_high[M][STEPS][4], for_low[M][STEPS][4];
    float scales[M][2];
#pragma unroll
    for (int m = 0; m < M; ++m) {
#pragma unroll
      for (int i = 0; i < 4 * STEPS; ++i)
        codes[m].decode(4 * STEPS * group + i, for_high[m][i / 4][i % 4], for_low[m][i / 4][i % 4]);
      scales[m][0] = tiles[m].scales.at(row, group);
      scales[m][1] = tiles[m].scales.at(row + 1, group);
    }
#pragma unroll
    for (int n = 0; n < N; ++n) {
      uint4 parts[STEPS];
#pragma unroll
      for (int s = 0; s < STEPS; ++s) {
        int step = STEPS * group + s;
        parts[s] = operand[8 * n].parts[step / 2][quarter][step % 2];
      }
#pragma unroll
      for (int m = 0; m < M; ++m) {
        float dot[4] = {};
#pragma unroll
        for (int s = 0; s < STEPS; ++s) mma_f16(dot, for_low[m][s], parts[s].z, parts[s].w);
#pragma unroll
        for (int s = 0; s < STEPS; ++s) mma_f16(dot, for_high[m][s], parts[s].x, parts[s].y);
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[m][n][i] = fmaf(dot[i], scales[m][i / 2], sums[m][n][i]);
      }
    }
  }

#pragma unroll
  for (int m = 0; m < M; ++m)
#pragma unroll
    for (int n = 0; n < N; ++n)
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float x_scale = x[8 * n + 2 * quarter + i % 2].scale;
        if constexpr (Block::SCALING == Scaling::Exponent)
          totals[m][n][i] += tiles[m].scales.rescaled(row + i / 2, sums[m][n][i], x_scale);
        else
          totals[m][n][i] = fmaf(sums[m][n][i], x_scale, totals[m][n][i]);
      }
}

// tiles: [chunks, row tiles]. split: [chunks, n]. x: [n, cols]. out: [gridDim.z, n, rows].
template <class Block, int M, int N>
__global__ void __launch_bounds__(512 / M, 1)
    multiply(const Tile<Block>* tiles, const SplitChunk* split, const float* x, float* out,
             int rows, int cols, int n, int slice_chunks, int block_chunks, int stages) {
  constexpr int COLUMNS = 8 * N;
  const int warps = blockDim.x / 32, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int block_tiles = warps * M, pitch = block_tiles * TILE_ROWS + 4;
  const int row_tiles = (rows + TILE_ROWS - 1) / TILE_ROWS, first_tile = blockIdx.x * block_tiles;
  const int live_tiles = min(block_tiles, row_tiles - first_tile);
  const int first_column = blockIdx.y * COLUMNS, live_columns = min(COLUMNS, n - first_column);
  const int first_chunk = blockIdx.z * block_chunks;
  const int chunks = min(block_chunks, (cols + CHUNK - 1) / CHUNK - first_chunk);

  extern __shared__ SplitChunk staged_x[];  // [stages, COLUMNS]
  auto* staged_w = reinterpret_cast<Tile<Block>*>(staged_x + stages * COLUMNS);
  auto* results = reinterpret_cast<float*>(staged_w + stages * block_tiles);  // [COLUMNS, pitch]
  auto fetch_w = [&](int chunk, int stage) {
    Ring::copy(stage, staged_w + stage * block_tiles,
              tiles + i64(first_chunk + chunk) * row_tiles + first_tile,
              live_tiles * sizeof(Tile<Block>));
  };
  auto fetch_x = [&](int chunk, int stage) {
    Ring::copy(stage, staged_x + stage * COLUMNS, split + i64(first_chunk + chunk) * n + first_column,
              live_columns * sizeof(SplitChunk));
  };

  Ring ring{stages};
  ring.start(chunks, fetch_w, fetch_x);
  let_next_kernel_start();

#pragma unroll 1
  for (int start = 0; start < chunks; start += slice_chunks) {
    float totals[M][N][4] = {};
#pragma unroll 1
    for (int chunk = start; chunk < min(start + slice_chunks, chunks);) {
      SplitChunk* columns = staged_x + ring.stage * COLUMNS;
      ring.wait();
      bool any_left_out = false;
#pragma unroll
      for (int c = 0; c < COLUMNS; c += 32)
        any_left_out |= columns[min(c + lane, live_columns - 1)].left_out;
      add_chunk(totals, staged_w + ring.stage * block_tiles + warp * M, columns);
      if (!__any_sync(ALL_LANES, any_left_out)) {
        ring.advance(chunk++, chunks, fetch_w, fetch_x);
        continue;
      }
      __syncthreads();
#pragma unroll 1
      for (int c = warp; c < live_columns; c += warps)
        split_chunk(columns[c], x + i64(first_column + c) * cols, cols, first_chunk + chunk,
                    Block::GROUP, columns[c].left_out);
      ring.release();
      __syncthreads();
    }

    float* corner = results + lane % 4 * 2 * pitch + warp * M * TILE_ROWS + lane / 4 * 2;
#pragma unroll
    for (int m = 0; m < M; ++m)
#pragma unroll
      for (int c = 0; c < 2 * N; ++c) {
        auto& two = *reinterpret_cast<float2*>(corner + (c / 2 * 8 + c % 2) * pitch + m * TILE_ROWS);
        float2 before = start ? two : float2{};
        two = {before.x + totals[m][c / 2][c % 2], before.y + totals[m][c / 2][c % 2 + 2]};
      }
  }

  __syncwarp();
  constexpr int WARP_ROWS = M * TILE_ROWS;
  int in_block = warp * WARP_ROWS + lane % WARP_ROWS, row = first_tile * TILE_ROWS + in_block;
  out += (i64(blockIdx.z) * n + first_column) * rows + row;
  if (row < rows)
#pragma unroll 4
    for (int c = lane / WARP_ROWS; c < live_columns; c += 32 / WARP_ROWS)
      out[i64(c) * rows] = results[c * pitch + in_block] + 0.0f;
}
