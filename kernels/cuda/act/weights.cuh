// W as the products' A operand.
//
// Each of eight warps has 16 columns of a block of W. In each half of a chunk, its lane 4 * g + q
// decodes columns g and g + 8 of the tile in strip q.
#pragma once
#include "trellis.cuh"

// A chunk's code: 8 strips of 8 tiles. The padding spreads a warp's four strips over the banks.
template <int PAIR_BITS> struct alignas(16) ChunkCode {
  static constexpr int TILE_WORDS = 4 * PAIR_BITS, STRIP_WORDS = 8 * TILE_WORDS;
  u32 strips[8][STRIP_WORDS + 8];

  // code: [8 * chunks, 8 * blocks, 4 * PAIR_BITS].
  static INLINE const u32* source(const u32* code, int blocks, int block, int chunk, int strip) {
    return code + (i64(8 * chunk + strip) * blocks + block) * STRIP_WORDS;
  }
};

// Finds a thread's strands in any chunk.
template <int PAIR_BITS, Codebook CODEBOOK> struct StrandReader {
  using Code = ChunkCode<PAIR_BITS>;
  int3 place;

  INLINE StrandReader() {
    const int lane = threadIdx.x % 32;
    const int tile = lane % 4 * (Code::STRIP_WORDS + 8) + threadIdx.x / 32 * Code::TILE_WORDS;
    place = Strand<PAIR_BITS, CODEBOOK>::place(lane / 4);
    // Without a shuffle to itself, the assembler would work this out again for every chunk.
    place = {__shfl_sync(ALL_LANES, tile + place.x, lane),
             __shfl_sync(ALL_LANES, tile + place.y, lane), place.z};
  }

  INLINE Strand<PAIR_BITS, CODEBOOK> operator()(const Code& code, int half) const {
    return {code.strips[4 * half], place};
  }
};

// A thread's share of 32 rows of W, in e4m3. A strand has two.
using Fragment = Vector<u32, 4>;

// A warp's share of a chunk. A whole decoded W is [chunks, OC / 16] of these.
struct DecodedColumns {
  Fragment steps[4][32];
};

#if TARGET_ARCH == 90

template <int PAIR_BITS, Codebook CODEBOOK>
INLINE Fragment fragment_of(const Strand<PAIR_BITS, CODEBOOK>& strand, int step) {
  Fragment fragment;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = 4 * step + i / 2 * 2, side = i % 2;
    fragment.at[i] = pack_e4m3(strand.weights(row, side), strand.weights(row + 8, side));
  }
  return fragment;
}

// Decodes every `stride`th of W's DecodedColumns, from `first` on, with one warp.
// code: [8 * chunks, across, 4 * PAIR_BITS].
template <int PAIR_BITS, Codebook CODEBOOK>
INLINE void decode_ahead(const u32* code, DecodedColumns* decoded, int chunks, int across,
                         int first, int stride) {
  using Eighth = Strand<PAIR_BITS, CODEBOOK>;
  struct Halves { Eighth at[2]; };
  const int lane = threadIdx.x % 32, count = chunks * across;
  auto load = [&](u32 index) {
    auto strand = [&](int strip) {
      const i64 tile = (index / across * 8 + strip) * across + index % across;
      return Eighth(code + tile * 4 * PAIR_BITS, Eighth::place(lane / 4));
    };
    return Halves{strand(lane % 4), strand(lane % 4 + 4)};
  };

  if (first >= count) return;
  Halves next = load(first);
#pragma unroll 1
  for (int index = first; index < count; index += stride) {
    const Halves halves = next;
    if (index + stride < count) next = load(index + stride);
#pragma unroll
    for (int step = 0; step < 4; ++step)
      decoded[index].steps[step][lane] = fragment_of(halves.at[step / 2], step % 2);
  }
}

#endif
