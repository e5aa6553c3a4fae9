// How repack.cu lays out weights: [expert, block, chunk], where a chunk is the 128 rows of a block
// by a stretch of K, with its scales, exactly as shared memory will hold it.
//
// The weights are the tensor cores' first operand, so that a tile may have few tokens. Each of 256
// threads has two rows, its `pair`: rows g and g + 8 of its warp's 16. They are neighbouring
// channels of y, or in a gated layer the gate and up rows of one channel. A *step* is the K of one
// instruction; mma.cuh shows which of it a thread holds.
#pragma once
#include "../include/common.cuh"

constexpr int BLOCK = 128, PAIRS = BLOCK / 2, MULTIPLYING_THREADS = 256;

INLINE int own_pair() { return threadIdx.x / 4; }

// Where the 128-byte swizzle puts the 16 bytes numbered `unit` of a row.
INLINE int swizzled(int row, int unit) { return 128 * row + 16 * (unit ^ row % 8); }

// 128 bytes of each row, for any type that the tensor cores take as it is.
struct RowsChunk {
  alignas(16) u8 bytes[BLOCK * 128];
};

// 128 values of each row, as WORDS words for each thread and step.
template <int WORDS> struct Codes {
  alignas(16) u32 words[2 * WORDS][MULTIPLYING_THREADS][4];

  INLINE u32& at(int step, int word = 0) {
    const int index = step * WORDS + word;
    return words[index / 4][threadIdx.x][index % 4];
  }
  template <int STEPS> INLINE Vector<u32, STEPS * WORDS> read(int step, u32 thread) const {
    Vector<u32, STEPS * WORDS> own;
    constexpr int AT_ONCE = STEPS * WORDS < 4 ? STEPS * WORDS : 4;
#pragma unroll
    for (int i = 0; i < STEPS * WORDS; i += AT_ONCE) {
      const int index = step * WORDS + i;
      store_vector(own.at + i, load_vector<AT_ONCE>(&words[index / 4][thread][index % 4]));
    }
    return own;
  }
};

// Nibbles i and i + 4 of a word make register i of a step.
template <class Scale, int GROUP> struct Int4Chunk {
  Codes<1> codes;
  Vector<Scale, 2> scales[128 / GROUP][PAIRS];
  Vector<u8, 2> zeros[128 / GROUP][PAIRS];
};

// Each half of a word has a code of each of a step's registers a to d. Capitals are signs, and the
// other bits follow in their order, but for d's highest:
//
//   bit   15 14 13 12 11 10  9  8  7  6  5  4  3  2  1  0
//          A d1 d0  B  D d2  C  a  a  a  b  b  b  c  c  c
//
// A GROUP of 32 has mxfp4's scales. One of 16 has nvfp4's as unsigned e5m3 with a bias of 22, in
// which none is subnormal: their signs and zeros have gone into the codes.
template <int GROUP> struct Fp4Chunk {
  Codes<1> codes;
  Vector<u8, 2> scales[PAIRS][128 / GROUP];
};

// Half i of a step's two words makes register i.
struct E4m3Chunk {
  Codes<2> codes;
  Vector<float, 2> scales[PAIRS];
};
