// What the Hopper and portable products share.
//
// The weights are the tensor cores' A operand, decoded straight into registers, and the tokens are
// B. So one row of x wastes only a product 8 wide, and 256 rows share one decoding.
// For more than that, Hopper can decode W ahead, and its product then only loads the operand.
#pragma once
#include "output.cuh"
#include "weights.cuh"

constexpr int MULTIPLYING_THREADS = 256;

INLINE void sync_multiplying_threads() {
  asm volatile("bar.sync 1, %0;" ::"n"(MULTIPLYING_THREADS) : "memory");
}

// Eight warps take ROWS rows of a tile to y.
template <int ROWS> struct RowWriter {
  OutputBlock output;
  const int first_row;
  float scales;  // lane i has that of the warp's row i

  INLINE RowWriter(const Layer& layer, int block, int first_row)
      : output(layer, block), first_row(first_row) {}

  // Before write(), and once the rotation is over.
  INLINE void load() {
    output.load();
    const int token = threadIdx.x / 32 + threadIdx.x % 32 * 8;
    scales = output.layer.scale[min(first_row + token, output.layer.rows - 1)];
  }

  // part_of(p, token) is this lane's four columns in part p of that row's sums.
  template <int PARTS, class Finder> INLINE void write(Finder part_of) const {
    const int warp = threadIdx.x / 32;
    if (ROWS < 8 && warp >= ROWS) return;
#pragma unroll 16
    for (int i = 0; i < (ROWS + 7) / 8; ++i) {
      float sums[4] = {};
#pragma unroll
      for (int p = 0; p < PARTS; ++p) output.add(sums, part_of(p, warp + 8 * i));
      output.write(first_row + warp + 8 * i, sums, __shfl_sync(ALL_LANES, scales, i));
    }
  }
};

// A lane's sums for two of the eight tokens from `token` on, in f16: x for its first column, and y
// for its second.
INLINE uint2 shrunk(const float* sums, int token, float shrink) {
  const float* d = sums + token / 2;
  return {pack_half2(d[0] * shrink, d[1] * shrink), pack_half2(d[2] * shrink, d[3] * shrink)};
}

// Shared memory that turns a tile's sums, held by column, into rows of f16.
template <int TOKENS> struct alignas(16) Transposer {
  using Row = Half[BLOCK + 8];
  Row rows[TOKENS];

  // Writes a whole tile to y, or a part of one to its slot.
  INLINE void write(const RowWriter<TOKENS>& writer, int slot, const float (&sums)[TOKENS / 2]) {
    const Layer& layer = writer.output.layer;
    fill(sums, layer.shrink);
    if (slot < 0) {
      return writer.template write<1>([&](int part, int token) {
        return reinterpret_cast<const uint2*>(rows[token])[threadIdx.x % 32];
      });
    }
#pragma unroll
    for (int first = 0; first < TOKENS; first += MULTIPLYING_THREADS / 16) {
      const int token = first + threadIdx.x / 16, column = threadIdx.x % 16 * 8;
      Half* to = layer.slots + (slot * TOKENS + token) * BLOCK + column;
      if (token < min(TOKENS, layer.rows - writer.first_row))
        store_vector(to, load_vector<8>(rows[token] + column));
    }
  }

  INLINE void fill(const float (&sums)[TOKENS / 2], float shrink) {
    const int lane = threadIdx.x % 32, column = threadIdx.x / 32 * 16;
    sync_multiplying_threads();
#pragma unroll
    for (int token = 0; token < TOKENS; token += 8) {
      const uint2 sides = shrunk(sums, token, shrink);
#if TARGET_ARCH >= 90
      asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
                   ::"r"(shared_address(rows[token + lane % 8] + column + (lane & 8))),
                   "r"(sides.x), "r"(sides.y) : "memory");
#else
      for (int i = 0; i < 4; ++i)
        rows[token + lane % 4 * 2 + i % 2][column + i / 2 * 8 + lane / 4].bits =
            (i < 2 ? sides.x : sides.y) >> i % 2 * 16;
#endif
    }
    sync_multiplying_threads();
  }
};
