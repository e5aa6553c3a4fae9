// GGUF's block formats, with ggml's field names. Weight i of a block, in group g = i / GROUP, is
//
//     d * scale(g) * level(i) - dmin * min(g)
//
// with only those factors that the format's SCALING gives it. codes(quad) has the codes of weights
// 4 * quad to 4 * quad + 3, a byte each, and biased_levels() turns each byte into ZERO + level.
#pragma once
#include "common.cuh"

enum class Scaling {
  Block,         // d
  Exponent,      // 2^(e - 128)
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
};

struct q4_0 : Format<32, 32, Scaling::Block, Linear<4, 8>> {
  Half d;
  u16 qs[8];
  INLINE u32 codes(u32 quad) const { return fields<4, 16>(qs, quad); }
};

struct q5_0 : Format<32, 32, Scaling::Block, Linear<5, 16>> {
  Half d;
  u16 qh[2], qs[8];
  INLINE u32 codes(u32 quad) const {
    u32 high_bits = bits_of(word_of(qh, 0), 4 * quad, 4) * 0x02040810 & 0x10101010;
    return fields<4, 16>(qs, quad) | high_bits;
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
  Half d;
  u8 scales_h[2], scales_l[4];
  u32 qs[32];
  INLINE u32 codes(u32 quad) const { return fields<4, 16>(qs, quad); }
  INLINE int scale(u32 g) const {
    return (field<4, 1>(scales_l, g) | field<2, 1>(scales_h, g) << 4) - 32;
  }
};
