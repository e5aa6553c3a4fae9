// Weights as matvec keeps them: tiles of 16 rows by one chunk, in the order of mma's fragments.
// Lane l has rows l / 4 and l / 4 + 8.
//
// Every format gets the same layout, with its codes in whole bits and its scales in whole bytes.
// Entries of a grid are looked up once, and become codes of 4 bits.
#pragma once
#include "../include/gguf.cuh"
#include "x.cuh"

constexpr int TILE_ROWS = 16;

INLINE u32 multiply_half2(u32 a, u32 b) { return fma_half2(a, b, 0); }
INLINE u32 add_half2(u32 a, u32 b) {
  asm("add.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
INLINE u32 negate_half2(u32 a) {
  asm("neg.f16x2 %0, %0;" : "+r"(a));
  return a;
}

// One half of `two` in both. As an operand of f16 arithmetic it takes no instruction.
INLINE u32 twice(u32 two, int half) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(two));
  asm("mov.b32 %0, {%1, %1};" : "=r"(two) : "h"(halves[half]));
  return two;
}

// integer * 2^exponent, twice, in f16. The compiler folds it.
INLINE u32 half2_of(int integer, int exponent) {
  float v = integer * from_biased_exponent(127 + exponent);
  return pack_half2(v, v);
}

// Two bytes of a word as two f16, each its byte times 2^-24.
INLINE u32 widened(u32 word, int pair) { return pick_bytes(word, 0, pair ? 0x4342 : 0x4140); }

// A tile's scales. store() takes group `from` of a block as the chunk's group `to`. The other
// methods give the calling lane's, and take 0 and 1 for its rows.
template <Scaling, int GROUPS> struct Scales;

template <int GROUPS> struct Scales<Scaling::Block, GROUPS> {
  Vector<Half, 2 * GROUPS> d[8];

  template <class Block> INLINE void store(int row, int to, const Block& block, int) {
    d[row % 8].at[2 * to + row / 8] = block.d;
  }
  INLINE float at(int row, int group) const {
    return to_float(load_vector<2>(d[lane_index() / 4].at + 2 * group).at[row]);
  }
};

// Each block counts as two: its codes under d, and then ones under m.
template <int GROUPS>
struct Scales<Scaling::BlockAndMin, GROUPS> : Scales<Scaling::Block, 2 * GROUPS> {
  template <class Block> INLINE void store(int row, int to, const Block& block, int) {
    this->d[row % 8].at[4 * to + row / 8] = block.d;
    this->d[row % 8].at[4 * to + 2 + row / 8] = block.m;
  }
};

// Scales that span float32's whole range would overflow against a scaled x. So a row's largest is
// taken as 2^111, and the difference is applied last, together with the scale of x.
template <int GROUPS> struct Scales<Scaling::Exponent, GROUPS> {
  u8 e[8][2][GROUPS], largest[8][2];

  template <class Block> INLINE void store(int row, int to, const Block& block, int) {
    e[row % 8][row / 8][to] = block.e;
    largest[row % 8][row / 8] = max(largest[row % 8][row / 8], block.e);
  }
  INLINE float at(int row, int group) const {
    const u32 i = lane_index() / 4;
    return from_biased_exponent(max(127 + 111 + e[i][row][group] - largest[i][row], 0));
  }
  INLINE float rescaled(int row, float sum, float x_scale) const {
    return ldexpf(sum, largest[lane_index() / 4][row] - 128 - 111 + biased_exponent(x_scale) - 127);
  }
};

// A lane has 64 consecutive weights of its rows, and so needs only OWN of their groups' scales.
template <Scaling HOW, int GROUPS> struct Scales {
  static constexpr int KINDS = HOW == Scaling::GroupsAndMins ? 2 : 1, OWN = GROUPS / 4;
  // By lane: 128 + scale as [group][row]. Then two mins of every eight, as [eight][row][2].
  Vector<u32, KINDS * OWN / 2> bytes[32];
  Vector<Half, 2 * KINDS> factors[8];  // d of two rows, then their dmin

  template <class Block> INLINE void store(int row, int to, const Block& block, int from) {
    auto bytes_of = [&](int fourth) { return reinterpret_cast<u8*>(&bytes[row % 8 * 4 + fourth]); };
    factors[row % 8].at[row / 8] = d_of(block);
    bytes_of(to / OWN)[to % OWN * 2 + row / 8] = 128 + block.scale(from);
    if constexpr (KINDS == 2) {
      factors[row % 8].at[2 + row / 8] = block.dmin;
      bytes_of(to % 8 / 2)[2 * OWN + to / 8 * 4 + row / 8 * 2 + to % 2] = block.min(from);
    }
  }

  struct Own {
    Vector<u32, KINDS * OWN / 2> bytes;
    Vector<Half, 2 * KINDS> factors;

    INLINE float d(int row) const { return to_float(factors.at[row]); }
    INLINE float dmin(int row) const { return to_float(factors.at[2 + row]); }
    // Of both rows, in f16.
    INLINE u32 in_step(int step) const {
      const int i = step * OWN / 16;
      const u32 plus_1024 = pick_bytes(bytes.at[i / 2], 0x64, i % 2 ? 0x4342 : 0x4140);
      return add_half2(plus_1024, half2_of(-1024 - 128, 0));
    }
    // Times 2^-24.
    INLINE u32 mins(int row, int eight) const { return widened(bytes.at[OWN / 2 + eight], row); }
  };
  INLINE Own own() const { return {bytes[lane_index()], factors[lane_index() / 4]}; }
};

// A level times an e4m3 number has 6 bits, and spans 22 binades. Levels times 2^LEVEL_UNIT and
// scales times 2^4 keep it among f16's normal numbers, of which tensor cores lose nothing.
template <int GROUPS> struct Scales<Scaling::E4M3Groups, GROUPS> {
  static constexpr int OWN = GROUPS / 4;
  Vector<u32, OWN / 2> bytes[32];  // by lane, as [group][row]

  template <class Block> INLINE void store(int row, int to, const Block& block, int from) {
    u8* own = reinterpret_cast<u8*>(&bytes[row % 8 * 4 + to / OWN]);
    own[to % OWN * 2 + row / 8] = block.scale_bits(from);
  }

  struct Own {
    static constexpr int LEVEL_UNIT = -9;
    Vector<u32, OWN / 2> bytes;

    // From the 2^-5 of those products, which are twice the weights, to the 2^-14 of the others.
    INLINE float d(int) const { return 0x1p-10f; }
    // As an f16, e4m3's bits are 2^8 too small.
    INLINE u32 in_step(int step) const {
      const int i = step * OWN / 16;
      return multiply_half2(widened(bytes.at[i / 2], i % 2) << 7, half2_of(1, 12));
    }
  };
  INLINE Own own() const { return {bytes[lane_index()]}; }
};

// A lane has pairs of neighbouring codes: pair p is register p % 4 of the fragment of step p / 4.
// The low halves of the lane's words hold the pairs' first codes end to end, and the high halves
// their second. (A word of codes for a table has its nibbles in the order in which look_up() makes
// pairs.)
template <class Block> struct alignas(16) Tile {
  static constexpr bool HAS_GROUPS = Block::GROUP < Block::SIZE;
  static constexpr bool HAS_MINS = Block::SCALING == Scaling::GroupsAndMins;
  static constexpr bool IS_WIDE = Block::IS_WIDE;  // f16 would round a scale times a level
  using X = Panel<HAS_GROUPS, HAS_MINS ? Block::GROUP : 0>;
  static constexpr int BITS = Block::BITS, GROUPS = X::CHUNK / Block::GROUP;
  static constexpr int RUN = X::STEPS / 4;  // of a lane's words that lie together
  Vector<u32, RUN> codes[BITS][32];
  Scales<Block::SCALING, GROUPS> scales;
};

// A lane's codes. Only the words that are used get loaded.
template <class Block> struct LaneCodes {
  static constexpr int BITS = Block::BITS, RUN = Tile<Block>::RUN;
  Vector<u32, RUN> runs[BITS];

  INLINE LaneCodes(const Tile<Block>& tile) {
#pragma unroll
    for (int i = 0; i < BITS; ++i) runs[i] = tile.codes[i][lane_index()];
  }

  INLINE u32 word(int i) const { return runs[i / RUN].at[i % RUN]; }

  // An f16 is linear in its low 11 bits, so masking a pair gives (ZERO + level) * 2^exponent.
  INLINE u32 masked(int pair, int& exponent) const {
    exponent = -24;
    if constexpr (Block::HAS_TABLE) {
      u32 bytes = Block::look_up(word(pair / 4) >> pair / 2 % 2 * 16);
      return pick_bytes(bytes, 0, pair % 2 ? 0x4341 : 0x4240);
    } else if constexpr (BITS == 8) {
      return pick_bytes(word(pair / 2), 0, pair % 2 ? 0x4341 : 0x4240);
    } else {
      int i = pair * BITS / 16, place = pair * BITS % 16;
      u32 window = word(i);
      if (place >= 8) {
        bool straddles = 16 % BITS && (i + 1) * 16 % BITS;
        window = straddles ? pick_bytes(window, word(i + 1), 0x6341) : window >> 8;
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

  // The same times its row's scale, in one instruction: a group's pairs share the other two.
  INLINE u32 scaled_levels(int pair, int unit, u32 scales) const {
    int exponents[2], row = pair % 2;
    const u32 bits[] = {masked(pair - row, exponents[0]), masked(pair - row + 1, exponents[1])};
    const u32 powers = pack_half2(from_biased_exponent(127 + unit - exponents[0]),
                                  from_biased_exponent(127 + unit - exponents[1]));
    const u32 offsets = multiply_half2(scales, half2_of(-Block::ZERO, unit));
    return fma_half2(bits[row], twice(multiply_half2(scales, powers), row),
                     Block::ZERO ? twice(offsets, row) : 0);
  }
};
