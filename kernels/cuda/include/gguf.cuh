// GGUF's block formats, with ggml's field names. Weight i of a block, in group g = i / GROUP, is
//
//     d * D_UNIT * scale(g) * level(i) - dmin * min(g)
//
// with only those factors that the format's SCALING gives it. codes(quad) has the codes of weights
// 4 * quad to 4 * quad + 3, a byte each, and biased_levels() turns each byte into ZERO + level.
#pragma once
#include "common.cuh"

enum class Scaling {
  Block,         // d
  BlockAndMin,   // d, and m is added
  Exponent,      // 2^(e - 128)
  E4M3Groups,    // half of the e4m3 number scale_bits(g)
  Groups,        // d * scale(g)
  GroupsAndMins  // d * scale(g), and dmin * min(g)
};

INLINE u32 bits_of(u32 word, int first, int count) { return word >> first & ((1 << count) - 1); }

// Bytes 4 * i to 4 * i + 3. A block's arrays are of the widest type that its size keeps aligned.
INLINE u32 word_of(const u32* bytes, u32 i) { return bytes[i]; }
INLINE u32 word_of(const u16* bytes, u32 i) { return bytes[2 * i] | u32(bytes[2 * i + 1]) << 16; }
INLINE u32 word_of(const u8* bytes, u32 i) {
  bytes += 4 * i;
  return bytes[0] | bytes[1] << 8 | bytes[2] << 16 | u32(bytes[3]) << 24;
}

// Fields of BITS bits lie in runs of RUN bytes: the lowest field of each byte, then the next.
template <int BITS, int RUN> INLINE int field(const u8* bytes, u32 i) {
  constexpr int PER_RUN = RUN * 8 / BITS;
  return bits_of(bytes[i / PER_RUN * RUN + i % RUN], i % PER_RUN / RUN * BITS, BITS);
}

// Fields 4 * quad to 4 * quad + 3, a byte each.
template <int BITS, int RUN, class T> INLINE u32 fields(const T* bytes, u32 quad) {
  constexpr int WORDS = RUN / 4, PER_RUN = WORDS * 8 / BITS;
  u32 word = word_of(bytes, quad / PER_RUN * WORDS + quad % WORDS);
  return word >> quad % PER_RUN / WORDS * BITS & ((1 << BITS) - 1) * 0x01010101;
}

// The four bytes of a:b that the low four nibbles of `selector` name, each from 0 to 7.
INLINE u32 pick_bytes(u32 a, u32 b, u32 selector) {
  u32 picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(a), "r"(b), "r"(selector));
  return picked;
}

// Levels that are evenly spaced.
template <int WIDTH, int CODE_OF_ZERO> struct Linear {
  static constexpr int BITS = WIDTH, ZERO = CODE_OF_ZERO;
  static constexpr bool HAS_TABLE = false;
  static INLINE u32 biased_levels(u32 codes) { return codes; }
};

// Sixteen levels from a table.
template <int... LEVELS> struct Table {
  static constexpr int BITS = 4, ZERO = 128;
  static constexpr bool HAS_TABLE = true;

  // ZERO + level, a byte each, for the low four nibbles of `codes`.
  static INLINE u32 look_up(u32 codes) {
    constexpr int levels[] = {LEVELS...};
    u32 words[4] = {};
#pragma unroll
    for (int i = 0; i < 16; ++i) words[i / 4] |= u32(ZERO + levels[i]) << i % 4 * 8;
    u32 low = pick_bytes(words[0], words[1], codes & 0x77777777);
    u32 high = pick_bytes(words[2], words[3], codes & 0x77777777);
    return pick_bytes(low, high, 0x32103210 | (codes >> 1 & 0x44444444));
  }
  static INLINE u32 biased_levels(u32 codes) {
    return look_up(pick_bytes(codes | codes >> 4, 0, 0x20));
  }
};
using NonLinear = Table<-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113>;
using TwiceE2M1 = Table<0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12>;

template <int WEIGHTS, int WEIGHTS_PER_GROUP, Scaling HOW, class Levels> struct Format : Levels {
  static constexpr int SIZE = WEIGHTS, GROUP = WEIGHTS_PER_GROUP;
  static constexpr Scaling SCALING = HOW;
  static constexpr float D_UNIT = 1;
  static constexpr bool HAS_GRID = false;
  static constexpr bool IS_WIDE = false;  // whether a group's scale times a level can pass 2^11
};

// `grid` is that of a format which has one, and else unused.
template <class Block> INLINE u32 codes_of(const Block& block, u32 quad, const u32* grid) {
  if constexpr (Block::HAS_GRID)
    return block.codes(quad, grid);
  else
    return block.codes(quad);
}

template <class Block> INLINE Half d_of(const Block& block) { return block.d; }

// Four bits, each as bit `place` of a byte.
INLINE u32 spread(u32 four, int place) { return (four * 0x00204081 & 0x01010101) << place; }

struct q4_0 : Format<32, 32, Scaling::Block, Linear<4, 8>> {
  Half d;
  u16 qs[8];
  INLINE u32 codes(u32 quad) const { return fields<4, 16>(qs, quad); }
};

struct q5_0 : Format<32, 32, Scaling::Block, Linear<5, 16>> {
  Half d;
  u16 qh[2], qs[8];
  INLINE u32 codes(u32 quad) const {
    return fields<4, 16>(qs, quad) | spread(bits_of(word_of(qh, 0), 4 * quad, 4), 4);
  }
};

struct q4_1 : Format<32, 32, Scaling::BlockAndMin, Linear<4, 0>> {
  Half d, m;
  u32 qs[4];
  INLINE u32 codes(u32 quad) const { return fields<4, 16>(qs, quad); }
};

struct q5_1 : Format<32, 32, Scaling::BlockAndMin, Linear<5, 0>> {
  Half d, m;
  u32 qh, qs[4];
  INLINE u32 codes(u32 quad) const {
    return fields<4, 16>(qs, quad) | spread(bits_of(qh, 4 * quad, 4), 4);
  }
};

struct q8_0 : Format<32, 32, Scaling::Block, Linear<8, 128>> {
  Half d;
  u16 qs[16];
  INLINE u32 codes(u32 quad) const { return word_of(qs, quad) ^ 0x80808080; }
};

struct iq4_nl : Format<32, 32, Scaling::Block, NonLinear> {
  Half d;
  u16 qs[8];
  INLINE u32 codes(u32 quad) const { return fields<4, 16>(qs, quad); }
};

struct mxfp4 : Format<32, 32, Scaling::Exponent, TwiceE2M1> {
  u8 e, qs[16];
  INLINE u32 codes(u32 quad) const { return fields<4, 16>(qs, quad); }
};

struct nvfp4 : Format<64, 16, Scaling::E4M3Groups, TwiceE2M1> {
  u8 d[4];
  u32 qs[8];
  INLINE u32 codes(u32 quad) const { return fields<4, 8>(qs, quad); }
  // There is no sign, and NaN counts as 0.
  INLINE u32 scale_bits(u32 g) const { return d[g] == 0x7f ? 0 : d[g] & 0x7f; }
};

struct q2_K : Format<256, 16, Scaling::GroupsAndMins, Linear<2, 0>> {
  u8 scales[16];
  u32 qs[16];
  Half d, dmin;
  INLINE u32 codes(u32 quad) const { return fields<2, 32>(qs, quad); }
  INLINE int scale(u32 g) const { return scales[g] & 15; }
  INLINE int min(u32 g) const { return scales[g] >> 4; }
};

struct q3_K : Format<256, 16, Scaling::Groups, Linear<3, 4>> {
  u16 hmask[16], qs[32];
  u8 scales[12];
  Half d;
  INLINE u32 codes(u32 quad) const {
    return fields<2, 32>(qs, quad) | fields<1, 32>(hmask, quad) << 2;
  }
  INLINE int scale(u32 g) const {
    return (field<4, 8>(scales, g) | field<2, 4>(scales + 8, g) << 4) - 32;
  }
};

// The head of q4_K and q5_K. Bytes 0 to 3 of `scales` hold scales 0 to 3, under the top two bits of
// scales 4 to 7; bytes 4 to 7 do the same for the mins; bytes 8 to 11 hold the remaining nibbles.
template <int BITS> struct SixBitScales : Format<256, 32, Scaling::GroupsAndMins, Linear<BITS, 0>> {
  Half d, dmin;
  u8 scales[12];
  INLINE int six_bits(u32 g, int is_min) const {
    int head = scales[4 * is_min + g % 4], nibble = bits_of(scales[8 + g % 4], 4 * is_min, 4);
    return g < 4 ? head & 63 : head >> 6 << 4 | nibble;
  }
  INLINE int scale(u32 g) const { return six_bits(g, 0); }
  INLINE int min(u32 g) const { return six_bits(g, 1); }
};

struct q4_K : SixBitScales<4> {
  u32 qs[32];
  INLINE u32 codes(u32 quad) const { return fields<4, 32>(qs, quad); }
};

struct q5_K : SixBitScales<5> {
  u32 qh[8], qs[32];
  INLINE u32 codes(u32 quad) const {
    return fields<4, 32>(qs, quad) | fields<1, 32>(qh, quad) << 4;
  }
};

struct q6_K : Format<256, 16, Scaling::Groups, Linear<6, 32>> {
  static constexpr bool IS_WIDE = true;
  u16 ql[64], qh[32];
  signed char scales[16];
  Half d;
  INLINE u32 codes(u32 quad) const {
    return fields<4, 64>(ql, quad) | fields<2, 32>(qh, quad) << 4;
  }
  INLINE int scale(u32 g) const { return scales[g]; }
};

struct q8_K : Format<256, 256, Scaling::Block, Linear<8, 128>> {
  float d;
  u32 qs[64];
  short bsums[16];
  INLINE u32 codes(u32 quad) const { return word_of(qs, quad) ^ 0x80808080; }
};

struct iq4_xs : Format<256, 32, Scaling::Groups, NonLinear> {
  static constexpr bool IS_WIDE = true;
  Half d;
  u8 scales_h[2], scales_l[4];
  u32 qs[32];
  INLINE u32 codes(u32 quad) const { return fields<4, 16>(qs, quad); }
  INLINE int scale(u32 g) const {
    return (field<4, 1>(scales_l, g) | field<2, 1>(scales_h, g) << 4) - 32;
  }
};

// The ternary formats have one scale to a block, which counts as groups that all have a scale of 1.
struct Ternary : Format<256, 32, Scaling::Groups, Linear<2, 1>> {
  static INLINE int scale(u32) { return 1; }
};

// A byte is a fraction of 256, and the codes are its first digits in base 3: five of each byte in
// runs of 32 and of 16 bytes, and then four of each of the last 4.
struct tq1_0 : Ternary {
  u16 qs[26];
  Half d;
  INLINE u32 codes(u32 quad) const {
    const u32 word = word_of(qs, quad < 40 ? quad % 8 : quad < 60 ? 8 + quad % 4 : 12);
    const u32 place = quad < 40 ? quad / 8 : quad < 60 ? quad / 4 - 10 : quad - 60;
    const u32 power = pick_bytes(0x1b090301, 81, 0x7770 + place);
    auto digits = [&](u32 two) { return ((two & 0xff00ff) * power & 0xff00ff) * 3 & 0x3000300; };
    return digits(word) >> 8 | digits(word >> 8);
  }
};

struct tq2_0 : Ternary {
  u16 qs[32];
  Half d;
  INLINE u32 codes(u32 quad) const { return fields<2, 32>(qs, quad); }
};

// Formats that take 4 or 8 weights at a time from a grid, and have odd scales. `grid` has a byte
// for each weight: the rank of its level among the grid's. A code is that rank under a sign bit.
template <int WEIGHTS_PER_GROUP, int D_DIVISOR, class Levels>
struct FromGrid : Format<256, WEIGHTS_PER_GROUP, Scaling::Groups, Levels> {
  static constexpr float D_UNIT = 1.0f / D_DIVISOR;
  static constexpr bool HAS_GRID = true;

  // `signs` are those of the eight weights that hold the quad.
  static INLINE u32 with_signs(u32 ranks, u32 signs, u32 quad) {
    return ranks | spread(bits_of(signs, quad % 2 * 4, 4), 3);
  }
  // The eighth sign makes the count of minuses even.
  static INLINE u32 with_parity(u32 seven) { return seven | __popc(seven) % 2 << 7; }
};
template <int... SIZES> using Signed = Table<SIZES..., -SIZES...>;
using Iq2Levels = Signed<8, 25, 43, 0, 0, 0, 0, 0>;

// Each 32 weights have four entries, then a word of four times 7 signs under the scale.
struct iq2_xxs : FromGrid<32, 8, Iq2Levels> {
  Half d;
  u16 qs[32];
  INLINE u32 codes(u32 quad, const u32* grid) const {
    const u32 g = quad / 8, eight = quad / 2 % 4, entry = bits_of(word_of(qs, 2 * g), 8 * eight, 8);
    const u32 signs = with_parity(bits_of(word_of(qs, 2 * g + 1), 7 * eight, 7));
    return with_signs(grid[2 * entry + quad % 2], signs, quad);
  }
  INLINE int scale(u32 g) const { return 2 * (qs[4 * g + 3] >> 12) + 1; }
};

struct iq2_xs : FromGrid<16, 8, Iq2Levels> {
  Half d;
  u16 qs[32];
  u8 scales[8];
  INLINE u32 codes(u32 quad, const u32* grid) const {
    const u32 q = qs[quad / 2];
    return with_signs(grid[2 * (q & 511) + quad % 2], with_parity(q >> 9), quad);
  }
  INLINE int scale(u32 g) const { return 2 * field<4, 1>(scales, g) + 1; }
};

struct iq2_s : FromGrid<16, 8, Iq2Levels> {
  Half d;
  u8 qs[32], signs[32], qh[8], scales[8];
  INLINE u32 codes(u32 quad, const u32* grid) const {
    const u32 entry = qs[quad / 2] | field<2, 1>(qh, quad / 2) << 8;
    return with_signs(grid[2 * entry + quad % 2], signs[quad / 2], quad);
  }
  INLINE int scale(u32 g) const { return 2 * field<4, 1>(scales, g) + 1; }
};

struct iq3_xxs : FromGrid<32, 4, Signed<4, 12, 20, 28, 36, 44, 52, 62>> {
  Half d;
  u8 qs[64];
  u16 scales_and_signs[16];  // as in iq2_xxs
  INLINE u32 codes(u32 quad, const u32* grid) const {
    const u32 seven = bits_of(word_of(scales_and_signs, quad / 8), 7 * (quad / 2 % 4), 7);
    return with_signs(grid[qs[quad]], with_parity(seven), quad);
  }
  INLINE int scale(u32 g) const { return 2 * (scales_and_signs[2 * g + 1] >> 12) + 1; }
};

struct iq3_s : FromGrid<32, 1, Signed<1, 3, 5, 7, 9, 11, 13, 15>> {
  Half d;
  u8 qs[64], qh[8], signs[32], scales[4];
  INLINE u32 codes(u32 quad, const u32* grid) const {
    return with_signs(grid[qs[quad] | field<1, 1>(qh, quad) << 8], signs[quad / 2], quad);
  }
  INLINE int scale(u32 g) const { return 2 * field<4, 1>(scales, g) + 1; }
};

// In eighths: -1, 0 or 1, plus 1/8, or with the sign bit less 1/8.
using Iq1Levels = Table<-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0>;

// A word of qh has, from the bottom, the top 3 bits of four entries, a scale of 3 bits, and a sign.
struct iq1_s : FromGrid<32, 8, Iq1Levels> {
  Half d;
  u8 qs[32];
  u16 qh[8];
  INLINE u32 codes(u32 quad, const u32* grid) const {
    const u32 high = qh[quad / 8], entry = qs[quad / 2] | bits_of(high, 3 * (quad / 2 % 4), 3) << 8;
    return grid[2 * entry + quad % 2] | (high >> 15) * 0x08080808;
  }
  INLINE int scale(u32 g) const { return 2 * bits_of(qh[g], 12, 3) + 1; }
};

// A nibble of qh has an entry's top 3 bits and its sign. A word of `scales` has four scales of 3
// bits under a nibble of d.
struct iq1_m : FromGrid<16, 8, Iq1Levels> {
  u8 qs[32], qh[16];
  u16 scales[4];
  INLINE u32 codes(u32 quad, const u32* grid) const {
    const u32 high = field<4, 1>(qh, quad / 2), entry = qs[quad / 2] | (high & 7) << 8;
    return grid[2 * entry + quad % 2] | (high & 8) * 0x01010101;
  }
  INLINE int scale(u32 g) const { return 2 * bits_of(scales[g / 4], 3 * (g % 4), 3) + 1; }
};

INLINE Half d_of(const iq1_m& block) {
  const u16* s = block.scales;
  return {u16(s[0] >> 12 | s[1] >> 12 << 4 | s[2] >> 12 << 8 | s[3] >> 12 << 12)};
}
