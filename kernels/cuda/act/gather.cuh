// In a small layer, the PARTS blocks that share a tile form a cluster and need no `finish` kernel:
// each sends the others its sums for their share of the tokens, straight from its registers.
#pragma once
#include "tile.cuh"
#include "../include/bulk_copy.cuh"

template <int TOKENS, int PARTS> struct Gatherer {
  static constexpr int OWN = TOKENS / PARTS;
  // [part][warp][4 * token + q]: the warp's pairs of columns q and q + 4. An odd number of tokens
  // keeps the warps on different banks.
  uint2 inbox[PARTS][8][4 * (OWN | 1)];
  Barrier has_parts;

  INLINE void write(const RowWriter<OWN>& writer, const float (&sums)[TOKENS / 2]) {
    const u32 lane = threadIdx.x % 32;
    if (threadIdx.x == 0) has_parts.arrive_expecting(TOKENS * BLOCK * sizeof(Half));
    wait_for_cluster();  // the others' barriers are ready
#pragma unroll
    for (int first = 0; first < TOKENS; first += 8) {
      const uint2 sides = shrunk(sums, first, writer.output.layer.shrink);
      const u32 token = first + lane / 4;
      send(OWN < 8 ? token / OWN : first / OWN,
           &inbox[blockIdx.x % PARTS][threadIdx.x / 32][token % OWN * 4 + lane % 4],
           uint2{transposed(sides.x), transposed(sides.y)}, has_parts);
    }
    has_parts.wait(0);
    writer.template write<PARTS>([&](int part, int token) {
      const u32* pairs = &inbox[part][lane / 4][4 * token + lane % 2 * 2].x + lane / 2 % 2;
      return uint2{pairs[0], pairs[2]};
    });
  }

 private:
  // Of the 8 x 8 matrix of f16 that the warp holds.
  static INLINE u32 transposed(u32 pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
  }
};
