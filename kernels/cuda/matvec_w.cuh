// Weights as matvec keeps them: tiles of 16 rows by one chunk, in the order of mma's fragments.
//
// Every format gets the same layout, with its codes at their own width and its scales in whole
// bytes. That adds 0 to 6% to a format's size, and 24% to q2_K's.
#pragma once
#include "gguf.cuh"
#include "matvec_x.cuh"

constexpr int TILE_ROWS = 16;

INLINE u32 multiply_half2(u32 a, u32 b) { return fma_half2(a, b, 0); }
INLINE u32 negate_half2(u32 a) {
  asm("neg.f16x2 %0, %0;" : "+r"(a));
  return a;
}

// integer * 2^exponent, twice, in f16. The compiler folds it.
INLINE u32 half2_of(int integer, int exponent) {
  float v = integer * from_biased_exponent(127 + exponent);
  return pack_half2(v, v);
}

// 1024 + byte, twice, in f16.
INLINE u32 half2_over_1024(u32 byte) { return byte * 0x10001 + half2_of(1, 10); }

// A chunk's scales for two rows. store() takes group `from` of a block as the chunk's group `to`.
template <Scaling, int GROUPS> struct Scales;

template <int GROUPS> struct alignas(16) Scales<Scaling::Block, GROUPS> {
  Half d[2][GROUPS];

  template <class Block> INLINE void store(int row, int to, const Block& block, int) {
    d[row][to] = block.d;
  }
  INLINE float at(int row, int group) const { return to_float(d[row][group]); }
};

// Scales that span float32's whole range would overflow against a scaled x. So a row's largest is
// taken as 2^111, and the difference is applied last, together with the scale of x.
template <int GROUPS> struct alignas(4) Scales<Scaling::Exponent, GROUPS> {
  u8 e[2][GROUPS], largest[2];

  template <class Block> INLINE void store(int row, int to, const Block& block, int) {
    e[row][to] = block.e;
    largest[row] = max(largest[row], block.e);
  }
  INLINE float at(int row, int group) const {
    return from_biased_exponent(max(127 + 111 + e[row][group] - largest[row], 0));
  }
  INLINE float rescaled(int row, float sum, float x_scale) const {
    return ldexpf(sum, largest[row] - 128 - 111 + biased_exponent(x_scale) - 127);
  }
};

template <int GROUPS> struct alignas(4) Scales<Scaling::Groups, GROUPS> {
  Half d[2];
  u8 biased[2][GROUPS];  // 128 + scale

  template <class Block> INLINE void store(int row, int to, const Block& block, int from) {
    d[row] = block.d;
    biased[row][to] = 128 + block.scale(from);
  }
  INLINE u32 half2(int row, int group) const {
    return fma_half2(half2_over_1024(biased[row][group]), half2_of(1, 0), half2_of(-1024 - 128, 0));
  }
};

template <int GROUPS>
struct Scales<Scaling::GroupsAndMins, GROUPS> : Scales<Scaling::Groups, GROUPS> {
  Half dmin[2];
  u8 mins[2][GROUPS];

  template <class Block> INLINE void store(int row, int to, const Block& block, int from) {
    Scales<Scaling::Groups, GROUPS>::store(row, to, block, from);
    dmin[row] = block.dmin;
    mins[row][to] = block.min(from);
  }
  // The fragment that meets a panel's sums: min * (1, 2^-12), and min * (2^-24, 0).
  INLINE void min_fragment(u32 (&a)[4], int group) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      a[2 + row] = mins[row][group];
      a[row] = fma_half2(half2_over_1024(a[2 + row]), pack_half2(1, 0x1p-12f),
                         pack_half2(-1024, -1024 * 0x1p-12f));
    }
  }
};

// Lane l has rows l / 4 * 2 and the next, as 32 pairs of neighbouring codes: pair p is register
// p % 4 of the fragment of step p / 4. The low halves of the lane's words hold the pairs' first
// codes end to end, and the high halves their second. (A word of codes for a table has its nibbles
// in the order in which look_up() makes pairs.)
template <class Block> struct alignas(16) Tile {
  static constexpr int BITS = Block::BITS, GROUPS = CHUNK / Block::GROUP;
  static constexpr bool HAS_GROUPS = Block::GROUP < Block::SIZE;
  Vector<u32, 2> codes[BITS][32];
  Scales<Block::SCALING, GROUPS> scales[TILE_ROWS / 2];

  static INLINE int first_col(int lane, int pair) {
    return HAS_GROUPS ? lane % 4 * 32 + pair / 2 * 2 : pair / 2 * 8 + lane % 4 * 2;
  }
};

// A lane's codes. Only the words that are used get loaded.
template <class Block> struct LaneCodes {
  static constexpr int BITS = Block::BITS;
  u32 words[2 * BITS];

  INLINE LaneCodes(const Tile<Block>& tile, int lane) {
#pragma unroll
    for (int i = 0; i < BITS; ++i) {
      Vector<u32, 2> two = load_vector<2>(tile.codes[i][lane].at);
      words[2 * i] = two.at[0], words[2 * i + 1] = two.at[1];
    }
  }

  // An f16 is linear in its low 11 bits, so masking a pair gives (ZERO + level) * 2^exponent.
  INLINE u32 masked(int pair, int& exponent) const {
    exponent = -24;
    if constexpr (Block::HAS_TABLE) {
      u32 bytes = Block::look_up(words[pair / 4] >> pair / 2 % 2 * 16);
      return pick_bytes(bytes, 0, pair % 2 ? 0x4341 : 0x4240);
    } else if constexpr (BITS == 8) {
      return pick_bytes(words[pair / 2], 0, pair % 2 ? 0x4341 : 0x4240);
    } else {
      int word = pair * BITS / 16, place = pair * BITS % 16;
      u32 window = words[word];
      if (place >= 8) {
        bool straddles = 16 % BITS && (word + 1) * 16 % BITS;
        window = straddles ? pick_bytes(window, words[word + 1], 0x6341) : window >> 8;
        place -= 8;
      }
      if (place + BITS > 11) window >>= place, place = 0;
      exponent += place;
      return window & ((1 << BITS) - 1) * 0x10001 << place;
    }
  }

  // A pair's levels times 2^unit, exactly.
  INLINE u32 levels(int pair, int unit) const {
    int exponent;
    u32 bits = masked(pair, exponent);
    return fma_half2(bits, half2_of(1, unit - exponent), half2_of(-Block::ZERO, unit));
  }

  // The same times `scale`, in one instruction: a group's pairs share the other two.
  INLINE u32 scaled_levels(int pair, int unit, u32 scale) const {
    int exponent;
    u32 bits = masked(pair, exponent);
    u32 offset = Block::ZERO ? multiply_half2(scale, half2_of(-Block::ZERO, unit)) : 0;
    return fma_half2(bits, multiply_half2(scale, half2_of(1, unit - exponent)), offset);
  }
};
