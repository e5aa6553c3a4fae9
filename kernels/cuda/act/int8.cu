// The layer for `mul1` in profile int8, which is the faster for a few rows.
//
// A mul1 weight is linear in the sum of its hash's four bytes. So the hash itself is four int8
// terms of the tensor cores' A operand, which meet the same activation, and decoding ends there.
// Integer sums are exact in any order, so each warp adds its own to `sums` with atomics.
//
// compile-check: product_int8<4>
// compile-check: product_int8<7>
// compile-check: finish_int8
#include "layout.cuh"
#include "weights.cuh"
#include "../include/mma.cuh"

// A weight is STEP * (the sum of its bytes - ZERO - FRACTION).
constexpr float STEP = 0x1.bb8p-8f, FRACTION = 10.3828125 / 0x1.bb8p-8 - 1534;
constexpr int ZERO = 510;

// As mma_int8, with a unsigned.
INLINE void mma_bytes(int (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if TARGET_ARCH >= 80
  asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"
      " {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
#pragma unroll
  for (int i = 0; i < 4; ++i)
    asm("mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+r"(d[i % 2 * 2]), "+r"(d[i % 2 * 2 + 1]) : "r"(a[i]), "r"(i / 2 ? b1 : b0));
#endif
}

constexpr u32 TOKENS = 8;          // of a tile
constexpr u32 SHEET_HALVES = 512;  // whose total stays under 2^31 = 512 * 64 * 128 * 512

// Half a chunk of a tile. Pieces are numbered down one tile after another.
struct Piece {
  u32 half, block, first_row;

  INLINE void advance(u32 halves, u32 blocks) {
    if (++half == halves) half = 0, ++block;
    if (block == blocks) block = 0, first_row += TOKENS;
  }
};

// dots[t] += tile t of a piece, whose strip the lane brings with that strip's 16 activations.
template <int PAIR_BITS>
INLINE void add_piece(int (&dots)[8][4], const u32* strip, const Vector<u32, 4>& activations) {
  using Eighth = Strand<PAIR_BITS, Codebook::mul1>;
  const int3 place = Eighth::place(threadIdx.x % 32 / 4);
  u32 fourfold[16];
#pragma unroll
  for (int k = 0; k < 16; ++k) fourfold[k] = __byte_perm(activations.at[k / 4], 0, k % 4 * 0x1111);
#pragma unroll
  for (int t = 0; t < 8; ++t) {
    const Eighth strand(strip + t * 4 * PAIR_BITS, place);
#pragma unroll
    for (int k = 0; k < 16; k += 2) {
      const u32 hashes[] = {strand.hashed(k, 0, false), strand.hashed(k, 1, false),
                            strand.hashed(k + 1, 0, true), strand.hashed(k + 1, 1, true)};
      mma_bytes(dots[t], hashes, fourfold[k], fourfold[k + 1]);
    }
  }
}

// code: [4 * halves, 8 * blocks, 4 * PAIR_BITS]. a: [rows, 64 * halves].
// sums: [halves / SHEET_HALVES, rows, 128 * blocks].
// Each warp takes an equal share of the pieces. Its lane 4 * g + q has strip q of each, and token g.
// Dynamic shared memory: a ChunkCode for each warp, whose halves take turns.
template <int PAIR_BITS>
__global__ void __launch_bounds__(256, 2)
    product_int8(const u32* code, const u32* a, int* sums, u32 rows, u32 halves, u32 blocks) {
  using Code = ChunkCode<PAIR_BITS>;
  extern __shared__ __align__(16) u8 memory[];
  let_next_kernel_start();
  const u32 warp = uniform(threadIdx.x / 32), warps = blockDim.x / 32, lane = threadIdx.x % 32;
  auto& strips = reinterpret_cast<Code*>(memory)[warp].strips;
  // The warps of a scheduler are neighbours, so that its share is within one piece of any other's.
  const u64 worker = blockIdx.x * warps + (warps % 4 ? warp : warp % 4 * (warps / 4) + warp / 4);
  const u64 pieces = u64((rows - 1) / TOKENS + 1) * blocks * halves, workers = gridDim.x * warps;
  const u64 first = worker * pieces / workers;
  const u32 count = (worker + 1) * pieces / workers - first, tile = first / halves;
  Piece piece = {u32(first % halves), tile % blocks, tile / blocks * TOKENS}, ahead = piece;

  auto fetch = [&](u32 i) {
    const u32* from = Code::source(code, blocks, ahead.block, 0, 4 * ahead.half + lane / 8);
    u32* to = strips[i % 2 * 4 + lane / 8];
#pragma unroll
    for (int at = 0; at < Code::STRIP_WORDS; at += 32)
      if (i < count) copy_async(to + lane % 8 * 4 + at, from + lane % 8 * 4 + at);
    commit_copies(), ahead.advance(halves, blocks);
  };
  auto load_activations = [&] {
    const u64 row = min(piece.first_row + lane / 4, rows - 1);
    return load_vector<4>(a + (row * halves + piece.half) * 16 + lane % 4 * 4);
  };
  fetch(0);
  fetch(1);
  wait_for_previous_kernel();
  Vector<u32, 4> next = load_activations();

#pragma unroll 1
  for (u32 i = 0; i < count;) {
    const u32 row = piece.first_row + lane % 4 * 2;
    const u64 sheet_row = u64(piece.half / SHEET_HALVES) * rows + row;
    int* to = sums + (sheet_row * blocks + piece.block) * BLOCK + lane / 4;
    int dots[8][4] = {}, of_ones[4] = {};
#pragma unroll 1
    do {
      const Vector<u32, 4> own = next;
      piece.advance(halves, blocks), next = load_activations();
      const u32 ones[] = {0x01010101, 0x01010101, 0x01010101, 0x01010101};
      mma_bytes(of_ones, ones, own.at[0], own.at[1]), mma_bytes(of_ones, ones, own.at[2], own.at[3]);
      wait_for_copies<1>(), __syncwarp();
      add_piece<PAIR_BITS>(dots, strips[i % 2 * 4 + lane % 4], own);
      __syncwarp();
      fetch(i + 2);
    } while (++i < count && piece.half % SHEET_HALVES);

    // A dot may have wrapped around. Less its offset, it is right again.
#pragma unroll
    for (int j = 0; j < 2 && row + j < rows; ++j, to += blocks * BLOCK) {
      const u32 offset = u32(ZERO) * of_ones[j] + __float2int_rn(FRACTION * of_ones[j]);
#pragma unroll
      for (int k = 0; k < 16; ++k) atomicAdd(to + 8 * k, dots[k / 2][k % 2 * 2 + j] - offset);
    }
  }
}

// y = H(scale * sums) * rout * s_out. A block takes a tile, with a warp for each token.
__global__ void finish_int8(const int* sums, const float* scale, const Half* rout,
                            const float* s_out, BFloat16* y, u32 rows, u32 blocks, u32 sheets) {
  let_next_kernel_start();
  const u32 row = blockIdx.x / blocks * TOKENS + threadIdx.x / 32, lane = threadIdx.x % 32;
  const u32 column = blockIdx.x % blocks * BLOCK + 4 * lane;
  const u64 at = u64(row) * blocks * BLOCK + column;
  const auto own_rout = load_vector<4>(rout + column);
  const auto own_s_out = load_vector<4>(s_out + column);
  wait_for_previous_kernel();
  if (row >= rows) return;

  const float unit = scale[row] * (STEP * HADAMARD_NORM);
  float c[4] = {};
#pragma unroll 1
  do {
    const auto own = load_vector<4>(sums + at);
    for (int i = 0; i < 4; ++i) c[i] += own.at[i];
    sums += u64(rows) * blocks * BLOCK;
  } while (--sheets);
  float h[] = {(c[0] + c[1]) + (c[2] + c[3]), (c[0] - c[1]) + (c[2] - c[3]),
               (c[0] + c[1]) - (c[2] + c[3]), (c[0] - c[1]) - (c[2] - c[3])};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
#pragma unroll
    for (int step = 1; step < 32; step *= 2)
      h[i] = __shfl_xor_sync(ALL_LANES, h[i], step) + (lane & step ? -h[i] : h[i]);
    h[i] *= unit * to_float(own_rout.at[i]) * own_s_out.at[i];
  }
  *reinterpret_cast<uint2*>(y + at) = {pack_bfloat2(h[0], h[1]), pack_bfloat2(h[2], h[3])};
}
