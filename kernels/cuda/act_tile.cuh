// What the Hopper and portable products share.
//
// The weights are the tensor cores' A operand, decoded straight into registers, and the tokens are
// B. So one row of x wastes only a product 8 wide, and 256 rows share one decoding. Each of eight
// warps has 16 columns of W. In each half of a chunk, its lane 4 * g + q decodes columns g and
// g + 8 of the tile in strip q.
#pragma once
#include "act_output.cuh"
#include "trellis.cuh"
#if TARGET_ARCH == 90
#include "bulk_copy.cuh"
#endif

constexpr int MULTIPLYING_THREADS = 256;

// A chunk's code: 8 strips of 8 tiles. The padding spreads a warp's four strips over the banks.
template <int BITS> struct alignas(16) ChunkCode {
  static constexpr int TILE_WORDS = 8 * BITS, STRIP_WORDS = 8 * TILE_WORDS;
  u32 strips[8][STRIP_WORDS + 8];

  static INLINE const u32* source(const Layer& layer, int block, int chunk, int strip) {
    return layer.code + (i64(8 * chunk + strip) * layer.blocks + block) * STRIP_WORDS;
  }
};

// Finds a thread's strands in any chunk.
template <int BITS, Codebook CODEBOOK> struct StrandReader {
  using Code = ChunkCode<BITS>;
  int2 place;

  INLINE StrandReader() {
    const int lane = threadIdx.x % 32;
    const int tile = lane % 4 * (Code::STRIP_WORDS + 8) + threadIdx.x / 32 * Code::TILE_WORDS;
    place = Strand<BITS, CODEBOOK>::place(lane / 4);
    // Without a shuffle to itself, the assembler would work this out again for every chunk.
    place = {__shfl_sync(ALL_LANES, tile + place.x, lane),
             __shfl_sync(ALL_LANES, tile + place.y, lane)};
  }

  INLINE Strand<BITS, CODEBOOK> operator()(const Code& code, int half) const {
    return {code.strips[4 * half], place};
  }
};

INLINE void sync_multiplying_threads() {
  asm volatile("bar.sync 1, %0;" ::"n"(MULTIPLYING_THREADS) : "memory");
}

// Eight warps take ROWS rows of a tile to y. Made early, so that its loads arrive in time.
template <int ROWS> struct RowWriter {
  INLINE RowWriter(const Layer& layer, int block, int first_row)
      : output(layer, block), first_row(first_row) {
    const int token = threadIdx.x / 32 + threadIdx.x % 32 * 8;
    scales = layer.scale[min(first_row + token, layer.rows - 1)];
  }

  // part_of(p, token) is part p of that row's sums.
  template <int PARTS, class Finder> INLINE void write(Finder part_of) const {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    if (ROWS < 8 && warp >= ROWS) return;
#pragma unroll 16
    for (int i = 0; i < (ROWS + 7) / 8; ++i) {
      float sums[4] = {};
#pragma unroll
      for (int p = 0; p < PARTS; ++p)
        output.add(sums, *reinterpret_cast<const uint2*>(part_of(p, warp + 8 * i) + 4 * lane));
      output.write(first_row + warp + 8 * i, sums, __shfl_sync(ALL_LANES, scales, i));
    }
  }

 private:
  OutputBlock output;
  int first_row;
  float scales;  // lane i has that of the warp's row i
};

// Shared memory that turns a tile's sums, held by column, into rows of f16.
template <int TOKENS> struct alignas(16) Transposer {
  using Row = Half[BLOCK + 8];
  Row rows[TOKENS];

  // Writes a whole tile to y, or a part of one to its slot.
  INLINE void write(const Layer& layer, Place place, int slot, const float (&sums)[TOKENS / 2]) {
    const int first_row = place.token_tile * TOKENS;
    if (slot < 0) {
      const RowWriter<TOKENS> writer(layer, place.block, first_row);
      fill(sums, layer.shrink);
      writer.template write<1>([&](int part, int token) { return rows[token]; });
      return;
    }
    fill(sums, layer.shrink);
#pragma unroll
    for (int first = 0; first < TOKENS; first += MULTIPLYING_THREADS / 16) {
      const int token = first + threadIdx.x / 16, column = threadIdx.x % 16 * 8;
      Half* to = layer.slots + (slot * TOKENS + token) * BLOCK + column;
      if (token < min(TOKENS, layer.rows - first_row))
        store_vector(to, load_vector<8>(rows[token] + column));
    }
  }

  INLINE void fill(const float (&sums)[TOKENS / 2], float shrink) {
    const int lane = threadIdx.x % 32, column = threadIdx.x / 32 * 16;
    sync_multiplying_threads();
#pragma unroll
    for (int token = 0; token < TOKENS; token += 8) {
      const float* d = sums + token / 2;
      u32 sides[2] = {pack_half2(d[0] * shrink, d[1] * shrink),
                      pack_half2(d[2] * shrink, d[3] * shrink)};
#if TARGET_ARCH >= 90
      asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
                   ::"r"(shared_address(rows[token + lane % 8] + column + (lane & 8))),
                   "r"(sides[0]), "r"(sides[1]) : "memory");
#else
      for (int i = 0; i < 4; ++i)
        rows[token + lane % 4 * 2 + i % 2][column + i / 2 * 8 + lane / 4].bits =
            sides[i / 2] >> i % 2 * 16;
#endif
    }
#if TARGET_ARCH == 90
    publish_to_copy_engine();
#endif
    sync_multiplying_threads();
  }
};
