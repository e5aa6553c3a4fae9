// The delta rule in chunks of 64 tokens, on tensor cores. With D[t, s] the decay from token s to t,
// and `since` that from the chunk's start:
//
//   inverse = (1 + beta D k kᵀ, under the diagonal)^-1      scores = D q kᵀ, up to the diagonal
//   u = inverse @ beta (v - since k S)      out = since q S + scores @ u
//   S = since[last] S + kᵀ @ (D[last] u)
//
// list_chunks numbers the chunks. prepare_chunks makes the first line, for all chunks at once.
// scan_chunks walks each sequence, on transposed matrices: a warp keeps 16 columns of S as the
// rows of its accumulators, and each product's result is the next one's left operand.
//
// D is key_dim, padded. key_dim and value_dim are multiples of 8.
#pragma once
#include "../include/addresses.cuh"
#include "../include/packed.cuh"
#include "../include/products16.cuh"
#include "delta_rule.cuh"

constexpr int CHUNK = 64;

// A lower triangle in tiles of 16 tokens t and 16 tokens s. A tile is four matrices of 8 x 8:
// the first 8 t with each half of the s, and then the others.
struct Triangle {
  u32 tiles[10][4][32];
  static INLINE int place(int t_quarter, int s_quarter) {
    return t_quarter * (t_quarter + 1) / 2 + s_quarter;
  }
};

// A chunk's rows in pieces of 16 bytes. Each 64 columns are a panel, with the 128-byte swizzle.
constexpr int PANEL = 8 * CHUNK;
INLINE int place_of(u32 token, u32 piece) {
  return piece / 8 * PANEL + 8 * token + (piece % 8 ^ token % 8);
}

// What prepare_chunks leaves for a key head and for a value head, as scan_chunks wants it.
template <int D> struct Keys {
  uint4 q[CHUNK * D / 8], k[CHUNK * D / 8];
};
struct alignas(16) Gates {
  Triangle inverse, scores;
  float beta[CHUNK], since[CHUNK], until[CHUNK];
};

struct Workspace {
  void* keys;     // [chunks, key_heads]
  Gates* gates;   // [chunks, heads]
  int2* spans;    // [chunks]: the first token, and how many
  int* first_of;  // [sequences]: its first chunk; then the number of chunks
};

using Tile = float[8];  // a thread's part of 16 x 16 sums

template <class T> INLINE Vector<u32, 4> as_operand(const float* tile) {
  return {pack<T>(tile[0], tile[1]), pack<T>(tile[2], tile[3]), pack<T>(tile[4], tile[5]),
          pack<T>(tile[6], tile[7])};
}

// sums += a @ b, where b's registers are two for each 8 columns.
template <class T> INLINE void mma_tile(float* sums, const u32 (&a)[4], const u32 (&b)[4]) {
#pragma unroll
  for (int half = 0; half < 2; ++half)
    mma<T>(reinterpret_cast<float(*)[4]>(sums)[half], a, b[2 * half], b[2 * half + 1]);
}

// For load_matrices: a tile of 16 tokens and 16 columns. Its second matrix has the later tokens,
// or if ACROSS the later columns.
template <bool ACROSS> INLINE u32 tile_of(const uint4* rows, int quarter, int step) {
  const u32 lane = threadIdx.x % 32, second = lane / 8 % 2, third = lane / 16;
  const u32 token = 8 * (ACROSS ? third : second) + lane % 8;
  const u32 piece = 2 * step + (ACROSS ? second : third);
  return shared_address(rows + place_of(token, piece) + 8 * 16 * quarter);
}
