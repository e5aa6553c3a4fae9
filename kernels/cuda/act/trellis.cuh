// Decodes trellis weights in registers.
//
// Two weights take PAIR_BITS bits, and a 16 x 16 tile is a ring of 4 * PAIR_BITS words. Each eighth
// g of it holds the 32 states of columns g and g + 8. A thread takes one eighth and the bits before
// it, so every shift is a constant. With a half bit, the odd eighths start in the middle of a word,
// and the even ones are moved to match.
#pragma once
#include "../include/e4m3.cuh"

enum class Codebook { mcg, three_inst, mul1 };

template <int PAIR_BITS, Codebook CODEBOOK> struct Strand {
  static constexpr int BITS = PAIR_BITS / 2, HAS_HALF = PAIR_BITS % 2;
  static constexpr int START = HAS_HALF ? 16 : 32;  // the eighth's first bit in the words
  u32 words[BITS + 1];

  // The word of a tile in which an eighth starts, the word before it, and how far to move them.
  static INLINE int3 place(int eighth) {
    const int first = eighth * BITS + HAS_HALF * eighth / 2;
    return {first, (eighth ? first : 4 * PAIR_BITS) - 1, eighth % 2 ? 0 : 16};
  }

  INLINE Strand(const u32* tile, int3 place) {
    constexpr int AT_ONCE = BITS % 4 == 0 ? 4 : BITS % 2 == 0 ? 2 : 1;
    words[0] = tile[place.y];
    if constexpr (HAS_HALF) {
#pragma unroll
      for (int i = 0; i <= BITS; ++i) {
        const u32 next = tile[place.x + i];
        words[i] = __funnelshift_r(next, words[i], place.z);
        if (i < BITS) words[i + 1] = next;
      }
    } else {
#pragma unroll
      for (int first = 0; first < BITS; first += AT_ONCE) {
        const auto loaded = load_vector<AT_ONCE>(tile + place.x + first);
        for (int i = 0; i < AT_ONCE; ++i) words[1 + first + i] = loaded.at[i];
      }
    }
  }

  // Of the weight at `row` of column g + 8 * side. state() explains `on_multiplier`.
  INLINE u32 hashed(int row, int side, bool on_multiplier = CODEBOOK != Codebook::mul1) const {
    return hash(state(row % 8 / 2 * 8 + row / 8 * 2 + row % 2 + 4 * side, on_multiplier));
  }

  // As two f16 values, rows `row` and `row + 1` (`row` is even) of column g + 8 * side.
  INLINE u32 weights(int row, int side) const {
    u32 a = hashed(row, side), b = hashed(row + 1, side);
    if constexpr (CODEBOOK == Codebook::mul1) {
      // 0x6400 + sum is the f16 number 1024 + sum.
      u32 sums =
          __byte_perm(__dp4a(a, 0x01010101u, 0x6400u), __dp4a(b, 0x01010101u, 0x6400u), 0x5410);
      return fma_half2(sums, 0x1eee1eee, 0xc931c931);
    } else {
      u32 pair;
      asm("{ .reg .f16 a0, a1, b0, b1; mov.b32 {a0, a1}, %1; mov.b32 {b0, b1}, %2;"
          " add.rn.f16 a0, a0, a1; add.rn.f16 b0, b0, b1; mov.b32 %0, {a0, b0}; }"
          : "=r"(pair) : "r"(masked(a)), "r"(masked(b)));
      return pair;
    }
  }

 private:
  // The 32 bits that end before bit `end` of the words.
  INLINE u32 window(int end) const {
    int last = (end - 1) / 32;
    if (last == 0) return words[0] >> (32 - end);
    return end % 32 ? __funnelshift_r(words[last], words[last - 1], 32 - end % 32) : words[last];
  }

  // States 16 bits apart share a window. Where the logic unit is the busiest, dp2a, which runs on
  // the multiplier, picks out the low half. mul1's sums of bytes keep the multiplier busy.
  INLINE u32 state(int n, bool on_multiplier) const {
    int end = START + (n + 1) * PAIR_BITS / 2;
    bool high = end % 32 == 16 || (32 % PAIR_BITS == 0 && (end - 1) % 32 < 16);
    if (high) return window(end + 16) >> 16;
    return on_multiplier ? __dp2a_lo(window(end), 1u, 0u) : window(end) & 0xffff;
  }

  static INLINE u32 hash(u32 state) {
    if constexpr (CODEBOOK == Codebook::mcg) return state * 0xcbac1fedu;
    if constexpr (CODEBOOK == Codebook::three_inst) return state * 89226354u + 64248484u;
    return state * 0x83dcd12du;
  }

  // (v & mask) ^ bits in one instruction; with two constants the compiler would use two.
  static INLINE u32 masked(u32 v) {
    asm("lop3.b32 %0, %0, 0x8fff8fff, 0x3b603b60, 0x6a;" : "+r"(v));
    return v;
  }
};
