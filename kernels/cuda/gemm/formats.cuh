// The decoders. A format says what a chunk holds, and turns it into the tensor cores' operands:
//
//   X, W, Sum    the types of the activations, of the decoded weights, and of their sum
//   DEPTH        the values of K in a chunk, in STEPS steps
//   GROUP_STEPS  the steps after which the sum is scaled and added to a float32 one; 0 for never
//   UNIT         what a decoded weight of 1 stands for
//
// Decoding is exact. A scale whose product with a code does not fit W multiplies the sum instead.
#pragma once
#include "chunks.cuh"
#include "../include/products16.cuh"

struct E4m3 { u8 bits; };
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
  static constexpr int DEPTH = 128 / sizeof(T), STEPS = 4, GROUP_STEPS = sizeof(T) == 1 ? 4 : 0;
  static constexpr bool IS_PACKED = false;
  static constexpr float UNIT = 1;

  template <int COUNT> static INLINE void decode(u32 (&a)[COUNT][4], const Chunk& chunk, int step) {
    const int row = threadIdx.x / 32 * 16 + threadIdx.x % 16, unit = threadIdx.x % 32 / 16;
#pragma unroll
    for (int s = 0; s < COUNT; ++s)
      load_matrices(a[s], shared_address(chunk.bytes) + swizzled(row, 2 * (step + s) + unit));
  }
};

// Block scales in Hopper's large tiles, with the operands the other way round: a thread has two
// tokens of 128, and many channels. Reading a scale for every sum would take half as long again.
template <class T> struct Across : Plain<T> {};
template <class Format> constexpr bool IS_ACROSS = IS_SAME<Format, Across<typename Format::X>>;

// Hopper's tiles of half a block, by 64 tokens. A stage has that half of two chunks, one for each
// warpgroup. So a product with few tiles fills the GPU, and no sum has to leave its multiprocessor.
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

  static INLINE u32 times(u32 a, u32 b) {
    u32 d;
    if constexpr (IS_HALF<W>) asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(d) : "r"(a), "r"(b));
    else asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(0x80008000));
    return d;
  }
  static INLINE u32 minus(u32 a, u32 b) {
    u32 d;
    if constexpr (IS_HALF<W>) asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(d) : "r"(a), "r"(b));
    else asm("fma.rn.bf16x2 %0, %2, %3, %1;" : "=r"(d) : "r"(a), "r"(b), "r"(0xbf80bf80));
    return d;
  }
};

template <class T, int GROUP> struct Int4 : PackedFormat<T> {
  using Base = PackedFormat<T>;
  using Chunk = Int4Chunk<T, GROUP>;
  static constexpr int GROUP_STEPS = GROUP / 16;

  // Under this exponent the last bit of W is worth 1.
  template <int COUNT> static INLINE void decode(u32 (&a)[COUNT][4], const Chunk& chunk, int step) {
    constexpr u32 EXPONENT = IS_HALF<typename Base::W> ? 0x64006400 : 0x43004300;
    const auto words = chunk.codes.template read<COUNT>(step);
    const u32 both = reinterpret_cast<const u16&>(chunk.zeros[step / GROUP_STEPS][own_pair()]);
    const u32 zeros[] = {__byte_perm(both, EXPONENT, 0x5050), __byte_perm(both, EXPONENT, 0x5151)};
#pragma unroll
    for (int i = 0; i < 4 * COUNT; ++i) {
      u32 codes;  // the compiler would take two instructions for two constants
      asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;"
          : "=r"(codes) : "r"(words.at[i / 4] >> i % 4 * 4), "r"(EXPONENT));
      a[i / 4][i % 4] = Base::minus(codes, zeros[i % 2]);
    }
  }

  static INLINE float2 scales(const Chunk& chunk, int step) {
    const auto both = chunk.scales[step / GROUP_STEPS][own_pair()];
    return {to_float(both.at[0]), to_float(both.at[1])};
  }
};

template <class T, int GROUP> struct Fp4 : PackedFormat<T> {
  using Base = PackedFormat<T>;
  using Chunk = Fp4Chunk<GROUP>;
  static constexpr bool IS_NV = GROUP == 16, IS_F16 = IS_HALF<typename Base::W>;
  static constexpr int GROUP_STEPS = !IS_NV && IS_F16 ? 2 : 0;  // f16 lacks mxfp4's range
  static constexpr float UNIT = IS_NV ? 0x1p7f : 1;

  template <int COUNT> static INLINE void decode(u32 (&a)[COUNT][4], const Chunk& chunk, int step) {
    const auto words = chunk.codes.template read<COUNT>(step);
    const auto bytes = load_vector<COUNT * 16 / GROUP>(
        reinterpret_cast<const u16*>(&chunk.scales[own_pair()][step * 16 / GROUP]));
#pragma unroll
    for (int i = 0; i < 4 * COUNT; ++i) {
      u32 weights = tiny_values(words.at[i / 4], i % 4);
      if constexpr (!IS_NV) weights = Base::times(weights, IS_F16 ? 0x74007400 : 0x7e807e80);
      if constexpr (!GROUP_STEPS) {
        const u32 both = as_pair(__byte_perm(bytes.at[i / 4 * 16 / GROUP], 0, 0x4140));
        weights = Base::times(weights, twice(both, i % 2));
      }
      a[i / 4][i % 4] = weights;
    }
  }

  static INLINE float2 scales(const Chunk& chunk, int step) {
    const auto both = chunk.scales[own_pair()][step / 2];
    return {__uint_as_float(both.at[0] << 23), __uint_as_float(both.at[1] << 23)};
  }

 private:
  // With its sign in place and its other bits across the low end of the exponent, a code is worth
  // its value times W's least normal number, also when it is subnormal.
  static INLINE u32 tiny_values(u32 word, int i) {
    const u32 codes = word >> i / 2 * 8 & 0x000f000f << i % 2 * 4;
    const int up = 12 - i % 2 * 4;
    if constexpr (IS_F16) return (codes << up | codes << up - 3) & 0x8e008e00;
    return codes * (65 << up - 6) & 0x81c081c0;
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

  template <int COUNT> static INLINE void decode(u32 (&a)[COUNT][4], const Chunk& chunk, int step) {
    const auto words = chunk.codes.template read<COUNT>(step);
#pragma unroll
    for (int i = 0; i < 4 * COUNT; ++i)
      a[i / 4][i % 4] = widen_e4m3_pair<typename PackedFormat<T>::W>(words.at[i / 2] >> i % 2 * 16);
  }

  static INLINE float2 scales(const Chunk& chunk, int) {
    const auto both = chunk.scales[own_pair()];
    return {both.at[0], both.at[1]};
  }
};
