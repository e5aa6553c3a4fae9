// compile-check: trellis_decode<6, Codebook::mcg>
// compile-check: trellis_decode<16, Codebook::mul1>
// compile-check: trellis_decode<3, Codebook::mul1>
#include "trellis.cuh"

constexpr int TILES = 32;  // to a block, eight threads each

// code [tiles, 4 * PAIR_BITS] -> w [IC, 16 * tiles_across]. Shared memory turns columns into rows.
template <int PAIR_BITS, Codebook CODEBOOK>
__global__ void __launch_bounds__(8 * TILES)
trellis_decode(const u32* code, u16* w, int tiles, int tiles_across) {
  __shared__ alignas(16) u16 rows[16][2][TILES][8];
  int own = threadIdx.x / 8, eighth = threadIdx.x % 8;
  if (int tile = blockIdx.x * TILES + own; tile < tiles) {
    using Eighth = Strand<PAIR_BITS, CODEBOOK>;
    const Eighth strand(code + i64(tile) * 4 * PAIR_BITS, Eighth::place(eighth));
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      int row = i / 2 * 2, side = i % 2;
      u32 pair = strand.weights(row, side);
      rows[row][side][own][eighth] = pair;
      rows[row + 1][side][own][eighth] = pair >> 16;
    }
  }
  __syncthreads();

  int side = threadIdx.x % 2, local = threadIdx.x / 2 % TILES, tile = blockIdx.x * TILES + local;
  if (tile >= tiles) return;
  u16* corner = w + i64(tile / tiles_across) * 256 * tiles_across + tile % tiles_across * 16;
  for (int row = threadIdx.x / (2 * TILES); row < 16; row += 4)
    store_vector(corner + row * 16 * tiles_across + 8 * side,
                 load_vector<8>(rows[row][side][local]));
}
