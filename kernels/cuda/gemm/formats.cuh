// The decoders. A format says what a chunk holds, and turns it into the tensor cores' operands:
//
//   X, W, Sum    the types of the activations, of the decoded weights, and of their sum
//   DEPTH        the values of K in a chunk, in STEPS steps
//   GROUP_STEPS  the steps after which the sum is scaled and added to a float32 one; 0 for never
//   UNIT         what a decoded weight of 1 stands for
//
// A packed format reads a thread's `Piece` of some steps, from shared or global memory, and then
// decodes COUNT of them from `first` on.
// Decoding is exact. A scale whose product with a code does not fit W multiplies the sum instead.
#pragma once
#include "chunks.cuh"
#include "../include/packed.cuh"
#include "../include/products16.cuh"

struct E4m3 { u8 bits; };
struct FastE4m3 { u8 bits; };  // whose sums stay in the tensor cores' short accumulators
struct Int8 { u8 bits; };

template <class A, class B> constexpr bool IS_SAME = false;
template <class A> constexpr bool IS_SAME<A, A> = true;
template <bool, class A, class B> struct Choice { using type = A; };
template <class A, class B> struct Choice<false, A, B> { using type = B; };

template <class T> struct Plain {
  using X = T;
  using W = T;
  using Sum = typename Choice<IS_SAME<T, Int8>, int, float>::type;
  using Chunk = RowsChunk;
  static constexpr int DEPTH = 128 / sizeof(T), STEPS = 4;
  static constexpr int GROUP_STEPS = IS_SAME<T, E4m3> || IS_SAME<T, Int8> ? 4 : 0;
  static constexpr bool IS_PACKED = false;
  static constexpr float UNIT = 1;
};

// Block scales in Hopper's large tiles, with the operands the other way round: a thread has two
// tokens of 128, and many channels. Reading a scale for every sum would take half as long again.
template <class T> struct Across : Plain<T> {};
template <class Format> constexpr bool IS_ACROSS = IS_SAME<Format, Across<typename Format::X>>;

// Hopper's tiles of half a block, by up to 80 tokens. A stage has that half of two chunks, one for
// each warpgroup. So a product with few tiles fills the GPU, and no sum leaves its multiprocessor.
template <class T> struct Narrow : Plain<T> {
  static constexpr int DEPTH = 2 * Plain<T>::DEPTH;
};
template <class Format> constexpr bool IS_NARROW = IS_SAME<Format, Narrow<typename Format::X>>;

template <class T> struct PackedFormat {
  using X = T;
  using W = typename Choice<IS_SAME<T, BFloat16> && TARGET_ARCH >= 80, BFloat16, Half>::type;
  using Sum = float;
  static constexpr int DEPTH = 128, STEPS = 8;
  static constexpr bool IS_PACKED = true;
  static constexpr float UNIT = 1;

  static INLINE u32 fma(u32 a, u32 b, u32 c) {
    u32 d;
    if constexpr (IS_HALF<W>) d = fma_half2(a, b, c);
    else asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
    return d;
  }
  static INLINE u32 times(u32 a, u32 b) {
    u32 d;
    if constexpr (IS_HALF<W>) asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(d) : "r"(a), "r"(b));
    else d = fma(a, b, 0x80008000);
    return d;
  }
  static INLINE u32 minus(u32 a, u32 b) {
    u32 d;
    if constexpr (IS_HALF<W>) asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(d) : "r"(a), "r"(b));
    else d = fma(b, 0xbf80bf80, a);
    return d;
  }
};

template <class T, int GROUP> struct Int4 : PackedFormat<T> {
  using Base = PackedFormat<T>;
  using Chunk = Int4Chunk<T, GROUP>;
  static constexpr int GROUP_STEPS = GROUP / 16;
  static constexpr bool IS_F16 = IS_HALF<typename Base::W>;

  template <int COUNT> struct Piece {
    Vector<u32, COUNT> words;
    u16 zeros;
    Packed<T, 2> scales;
  };

  template <int COUNT> static INLINE Piece<COUNT> read(const Chunk& chunk, int step, u32 thread) {
    return {chunk.codes.template read<COUNT>(step, thread),
            reinterpret_cast<const u16&>(chunk.zeros[step / GROUP_STEPS][thread / 4]),
            load_packed<2>(chunk.scales[step / GROUP_STEPS][thread / 4].at)};
  }

  // Under EXPONENT the last bit of W is worth 1. The second row's codes lie four bits higher. There
  // bf16 has no room under an exponent, so they go as its least numbers, and come out over 4.
  template <int COUNT, int HELD>
  static INLINE void decode(u32 (&a)[COUNT][4], const Piece<HELD>& piece, int first = 0) {
    constexpr u32 EXPONENT = IS_F16 ? 0x64006400 : 0x43004300;
    const u32 zero = __byte_perm(piece.zeros, EXPONENT, 0x5050);
    const u32 second = __byte_perm(piece.zeros, EXPONENT, 0x5151);
    const u32 offset = IS_F16 ? Base::minus(0x63806380, second)  // -64 - zero, or -zero / 4
                              : Base::fma(second, 0xbe80be80, 0x42004200);
#pragma unroll
    for (int i = 0; i < 2 * COUNT; ++i) {
      const u32 word = piece.words.at[first + i / 2] >> i % 2 * 8;
      a[i / 2][i % 2 * 2] = Base::minus(under<0x000f000f>(word, EXPONENT), zero);
      const u32 high = IS_F16 ? under<0x00f000f0>(word, EXPONENT) : word & 0x00f000f0;
      a[i / 2][i % 2 * 2 + 1] = Base::fma(high, IS_F16 ? 0x2c002c00 : 0x7f007f00, offset);
    }
  }

  template <int COUNT> static INLINE float2 scales(const Piece<COUNT>& piece) {
    const auto both = unpack(piece.scales);
    return {both.at[0], both.at[1] * (IS_F16 ? 1 : 4)};
  }

 private:
  template <u32 MASK> static INLINE u32 under(u32 word, u32 exponent) {
    u32 codes;  // the compiler would take two instructions for two constants
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(codes) : "r"(word), "n"(MASK), "r"(exponent));
    return codes;
  }
};

template <class T, int GROUP> struct Fp4 : PackedFormat<T> {
  using Base = PackedFormat<T>;
  using Chunk = Fp4Chunk<GROUP>;
  static constexpr bool IS_NV = GROUP == 16, IS_F16 = IS_HALF<typename Base::W>;
  static constexpr int GROUP_STEPS = !IS_NV && IS_F16 ? 2 : 0;  // f16 lacks mxfp4's range
  static constexpr float UNIT = IS_NV ? 0x1p7f : 1;

  template <int COUNT> struct Piece {
    Vector<u32, COUNT> words;
    static constexpr int GROUPS = COUNT * 16 / GROUP;  // each with a byte for either row
    Vector<typename Choice<GROUPS == 1, u16, u32>::type, (GROUPS + 1) / 2> scales;
  };

  template <int COUNT> static INLINE Piece<COUNT> read(const Chunk& chunk, int step, u32 thread) {
    using Scales = decltype(Piece<COUNT>::scales);
    return {chunk.codes.template read<COUNT>(step, thread),
            reinterpret_cast<const Scales&>(chunk.scales[thread / 4][step * 16 / GROUP])};
  }

  template <int COUNT, int HELD>
  static INLINE void decode(u32 (&a)[COUNT][4], const Piece<HELD>& piece, int first = 0) {
#pragma unroll
    for (int i = 0; i < 4 * COUNT; ++i) {
      u32 weights = tiny_values(piece.words.at[first + i / 4], i % 4);
      if constexpr (!IS_NV) weights = Base::times(weights, IS_F16 ? 0x74007400 : 0x7e807e80);
      if constexpr (!GROUP_STEPS) {
        const int group = (first + i / 4) * 16 / GROUP;
        const u32 bytes = __byte_perm(piece.scales.at[group / 2], 0, group % 2 ? 0x4342 : 0x4140);
        weights = Base::times(weights, twice(as_pair(bytes), i % 2));
      }
      a[i / 4][i % 4] = weights;
    }
  }

  template <int COUNT> static INLINE float2 scales(const Piece<COUNT>& piece) {
    const u32 both = piece.scales.at[0];
    return {__uint_as_float(both % 256 << 23), __uint_as_float(both / 256 << 23)};
  }

 private:
  // With its sign in place and its other bits across the low end of the exponent, a code is worth
  // its value times W's least normal number, also when it is subnormal. One product makes the three
  // shifts that d needs.
  static INLINE u32 tiny_values(u32 word, int i) {
    const u32 placed = i < 3 ? word << 3 * i : (word >> 8 & 0x006c006c) * (2 + 64 + 4096);
    const u32 bfloats = placed & 0x81c081c0;
    return IS_F16 ? bfloats * 9 & 0x8e008e00 : bfloats;
  }

  // Two scales, a byte in each half, as W. Those of nvfp4 come out over UNIT and that least number.
  static INLINE u32 as_pair(u32 bytes) {
    if constexpr (!IS_NV) return __vmaxu2(bytes << 7, 0x00400040);
    return IS_F16 ? bytes << 7 : bytes * 16 + 0x70007000;
  }

  static INLINE u32 twice(u32 pair, int half) {
    u32 both;
    const u16 one = pair >> 16 * half;
    asm("mov.b32 %0, {%1, %1};" : "=r"(both) : "h"(one));
    return both;
  }
};

// e4m3 weights with block scales, beside activations that stay wide.
template <class T> struct E4m3Weights : PackedFormat<T> {
  using Chunk = E4m3Chunk;
  static constexpr int GROUP_STEPS = 8;

  template <int COUNT> struct Piece {
    Vector<u32, 2 * COUNT> words;
    Vector<float, 2> scales;
  };

  template <int COUNT> static INLINE Piece<COUNT> read(const Chunk& chunk, int step, u32 thread) {
    return {chunk.codes.template read<COUNT>(step, thread), chunk.scales[thread / 4]};
  }

  template <int COUNT, int HELD>
  static INLINE void decode(u32 (&a)[COUNT][4], const Piece<HELD>& piece, int first = 0) {
    using W = typename PackedFormat<T>::W;
#pragma unroll
    for (int i = 0; i < 4 * COUNT; ++i)
      a[i / 4][i % 4] = widen_e4m3_pair<W>(piece.words.at[2 * first + i / 2] >> i % 2 * 16);
  }

  template <int COUNT> static INLINE float2 scales(const Piece<COUNT>& piece) {
    return {piece.scales.at[0], piece.scales.at[1]};
  }
};

// This thread's operands for COUNT steps of a chunk in shared memory.
template <class Format, int COUNT>
INLINE void decode(u32 (&a)[COUNT][4], const typename Format::Chunk& chunk, int step) {
  if constexpr (Format::IS_PACKED) {
    Format::decode(a, Format::template read<COUNT>(chunk, step, threadIdx.x));
  } else {
    const int row = threadIdx.x / 32 * 16 + threadIdx.x % 16, unit = threadIdx.x % 32 / 16;
#pragma unroll
    for (int s = 0; s < COUNT; ++s)
      load_matrices(a[s], shared_address(chunk.bytes) + swizzled(row, 2 * (step + s) + unit));
  }
}
