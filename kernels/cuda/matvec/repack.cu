// Lays GGUF blocks out as matvec's tiles, once for each matrix.
// compile-check: repack<q3_K>
// compile-check: repack<q5_K>
// compile-check: repack<mxfp4>
// compile-check: repack<iq2_xs>
#include "w.cuh"

// w: [rows, cols / Block::SIZE]. tiles: [chunks, rows / 16], both rounded up, and zeroed.
// A block of one warp fills one tile.
template <class Block>
__global__ void repack(const Block* w, const u32* grid, Tile<Block>* tiles, int rows, int cols) {
  using X = typename Tile<Block>::X;
  const int lane = threadIdx.x, row_tiles = (rows + TILE_ROWS - 1) / TILE_ROWS;
  const int first_row = blockIdx.x % row_tiles * TILE_ROWS;
  const int first_col = blockIdx.x / row_tiles * X::CHUNK;
  Tile<Block>& tile = tiles[blockIdx.x];
  auto block_at = [&](int row, int col) {
    row += first_row, col += first_col;
    bool inside = row < rows && col < cols;
    return inside ? w + i64(row) * (cols / Block::SIZE) + col / Block::SIZE : nullptr;
  };

#pragma unroll 1
  for (int slot = 0; slot < 8 * X::STEPS; ++slot) {
    int half = slot % 2, index = slot / 2;
    int pair = Block::HAS_TABLE ? index / 4 * 4 + 2 * half + index % 2 : index;
    int col = X::first(pair / 4, lane % 4) + pair / 2 % 2 * 2;
    col += Block::HAS_TABLE ? index / 2 % 2 : half;
    const Block* block = block_at(lane / 4 + pair % 2 * 8, col);
    u32 codes = block ? codes_of(*block, col % Block::SIZE / 4, grid) : 0;
    u32 bits = bits_of(codes, col % 4 * 8, 8) << index * Block::BITS % 16;
    for (int word = index * Block::BITS / 16; bits; bits >>= 16, ++word)
      tile.codes[word / tile.RUN][lane].at[word % tile.RUN] |= (bits & 0xffff) << 16 * half;
  }

#pragma unroll 1
  for (int col = 0; col < X::CHUNK && lane < TILE_ROWS; col += Block::GROUP)
    if (const Block* block = block_at(lane, col))
      tile.scales.store(lane, col / Block::GROUP, *block, col % Block::SIZE / Block::GROUP);
}
