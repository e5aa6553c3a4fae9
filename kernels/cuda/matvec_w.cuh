// Weights as matvec keeps them: tiles of 16 rows by one chunk, in the order of mma's fragments.
//
// Every format gets the same layout, with its codes at their own width and its scales in whole
// bytes. That adds 0 to 6% to a format's size, and 24% to q2_K's.
#pragma once
#include "gguf.cuh"
#include "matvec_x.cuh"
#include "mma.cuh"

constexpr int TILE_ROWS = 16;

INLINE u32 fma_half2(u32 a, u32 b, u32 c) {
  u32 sum;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(c));
  return sum;
}

// integer * 2^exponent, twice, in f16. The compiler folds it.
INLINE u32 half2_of(int integer, int exponent) {
  float v = integer * from_biased_exponent(127 + exponent);
  return pack_half2(v, v);
}

// The scales of a tile. store() takes group `from` of a block as the tile's group `to`, and is
// called for a row's groups in order. at() is the factor of a group's levels.
template <Scaling, int GROUPS> struct Scales;

template <int GROUPS> struct Scales<Scaling::Block, GROUPS> {
  Vector<Half, GROUPS> d[TILE_ROWS];

  template <class Block> INLINE void store(int row, int to, const Block& block, int) {
    d[row].at[to] = block.d;
  }
  INLINE float at(int row, int group) const {
    return to_float(load_vector<GROUPS>(d[row].at).at[group]);
  }
};

template <int GROUPS> struct Scales<Scaling::Groups, GROUPS> {
  u32 biased[TILE_ROWS][GROUPS / 4];  // 128 + scale, a byte each
  Half d[TILE_ROWS];

  template <class Block> INLINE void store(int row, int to, const Block& block, int from) {
    reinterpret_cast<u8*>(biased[row])[to] = 128 + block.scale(from);
    d[row] = block.d;
  }
  // The byte goes into the mantissa of 2^15, and one exact fma both converts and scales it.
  INLINE float at(int row, int group) const {
    u32 bits = pick_bytes(biased[row][group / 4], 0x47000000, 0x7404 | group % 4 << 4);
    return fmaf(__uint_as_float(bits), to_float(d[row]), to_float(d[row]) * -(0x1p15f + 128));
  }
};

template <int GROUPS>
struct Scales<Scaling::GroupsAndMins, GROUPS> : Scales<Scaling::Groups, GROUPS> {
  u8 mins[TILE_ROWS][GROUPS];
  Half dmin[TILE_ROWS];

  template <class Block> INLINE void store(int row, int to, const Block& block, int from) {
    Scales<Scaling::Groups, GROUPS>::store(row, to, block, from);
    mins[row][to] = block.min(from);
    dmin[row] = block.dmin;
  }
  // The fragment that meets SplitChunk::sums: min * (1, 2^-12) and min * (2^-24, 0) for each row.
  INLINE void min_fragment(u32 (&a)[4], int row, int group) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      a[2 + r] = mins[row + r][group];
      a[r] = fma_half2(a[2 + r] * 0x10001 + half2_of(1, 10), pack_half2(1, 0x1p-12f),
                       pack_half2(-1024, -1024 * 0x1p-12f));
    }
  }
  // Turns that product into the min's term, in the units of the levels' term.
  INLINE float min_factor(int row) const { return to_float(dmin[row]) * -0x1p-7f; }
};

// Scales that span float32's whole range would overflow against a scaled x. So a row's largest is
// taken as 2^111, and the difference is applied last, together with the scale of x.
template <int GROUPS> struct Scales<Scaling::Exponent, GROUPS> {
  Vector<u8, GROUPS> e[TILE_ROWS];
  u8 largest[TILE_ROWS];

  template <class Block> INLINE void store(int row, int to, const Block& block, int) {
    e[row].at[to] = block.e;
    largest[row] = max(largest[row], block.e);
  }
  INLINE float at(int row, int group) const {
    int below = largest[row] - load_vector<GROUPS>(e[row].at).at[group];
    return from_biased_exponent(max(127 + 111 - below, 0));
  }
  INLINE float rescaled(int row, float sum, float x_scale) const {
    return ldexpf(sum, largest[row] - 128 - 111 + biased_exponent(x_scale) - 127);
  }
};

// Lane l has rows l / 4 * 2 and the next, and in each step of 16 the four columns from l % 4 * 4.
// That is 32 pairs of codes: pair p is register p % 4 of the fragment of step p / 4. The low halves
// of the lane's words hold the pairs' first codes end to end, and the high halves their second.
// (A word of codes for a table has its nibbles in the order in which look_up() makes pairs.)
template <class Block> struct alignas(16) Tile {
  static constexpr int BITS = Block::BITS, GROUPS = CHUNK / Block::GROUP;
  Vector<u32, 2> codes[BITS][32];
  Scales<Block::SCALING, GROUPS> scales;
};

// A lane's codes, in registers.
template <class Block> struct LaneCodes {
  static constexpr int BITS = Block::BITS;
  u32 words[2 * BITS];

  INLINE void load(const Tile<Block>& tile, int lane) {
#pragma unroll
    for (int i = 0; i < BITS; ++i) {
      Vector<u32, 2> two = load_vector<2>(tile.codes[i][lane].at);
      words[2 * i] = two.at[0], words[2 * i + 1] = two.at[1];
    }
  }

  // A pair's levels in f16: times 2^-12 to meet x's high parts, and times 2^-24 for its low parts.
  // An f16 is linear in its low 11 bits, so a code that is masked in place is already a number.
  INLINE void decode(int pair, u32& for_high, u32& for_low) const {
    u32 masked;
    int place = 0;
    if constexpr (Block::HAS_TABLE) {
      u32 bytes = Block::look_up(words[pair / 4] >> pair / 2 % 2 * 16);
      masked = pair % 2 ? pick_bytes(bytes, 0, 0x4341) : bytes & 0x00ff00ff;
    } else if constexpr (BITS == 8) {
      masked = pick_bytes(words[pair / 2], 0, pair % 2 ? 0x4341 : 0x4240);
    } else {
      int word = pair * BITS / 16;
      u32 window = words[word];
      place = pair * BITS % 16;
      if (place >= 8) {
        window = pick_bytes(window, words[min(word + 1, 2 * BITS - 1)], 0x6341);
        place -= 8;
      }
      if (place + BITS > 11) window >>= place, place = 0;
      masked = window & ((1 << BITS) - 1) * 0x10001 << place;
    }
    for_high = fma_half2(masked, half2_of(1, 12 - place), half2_of(-Block::ZERO, -12));
    for_low = place == 0 && Block::ZERO == 0
                  ? masked
                  : fma_half2(masked, half2_of(1, -place), half2_of(-Block::ZERO, -24));
  }
};

// w: [rows, cols / Block::SIZE]. tiles: [chunks, rows / 16], both rounded up, and zeroed.
// A block of one warp fills one tile.
template <class Block> __global__ void repack(const Block* w, Tile<Block>* tiles, int rows, int cols) {
  constexpr int BITS = Block::BITS;
  int lane = threadIdx.x, row_tiles = (rows + TILE_ROWS - 1) / TILE_ROWS;
  int first_row = blockIdx.x % row_tiles * TILE_ROWS, first_col = blockIdx.x / row_tiles * CHUNK;
  Tile<Block>& tile = tiles[blockIdx.x];
  auto block_at = [&](int row, int col) {
    row += first_row, col += first_col;
    bool inside = row < rows && col < cols;
    return inside ? w + i64(row) * (cols / Block::SIZE) + col / Block::SIZE : nullptr;
  };

#pragma unroll 1
  for (int slot = 0; slot < 64; ++slot) {
    int half = slot % 2, index = slot / 2;
    int pair = Block::HAS_TABLE ? index / 4 * 4 + 2 * half + index % 2 : index;
    int second = Block::HAS_TABLE ? index / 2 % 2 : half;
    int col = pair / 4 * 16 + lane % 4 * 4 + (pair & 2) + second;
    const Block* block = block_at(lane / 4 * 2 + pair % 2, col);
    u32 code = block ? block->code((first_col + col) % Block::SIZE) : 0;
    int word = index * BITS / 16;
    for (code <<= index * BITS % 16; code; code >>= 16, ++word)
      tile.codes[word / 2][lane].at[word % 2] |= (code & 0xffff) << 16 * half;
  }

#pragma unroll 1
  for (int col = 0; col < CHUNK && lane < TILE_ROWS; col += Block::GROUP)
    if (const Block* block = block_at(lane, col))
      tile.scales.store(lane, col / Block::GROUP, *block,
                        (first_col + col) % Block::SIZE / Block::GROUP);
}
