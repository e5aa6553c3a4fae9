// x for f16 tensor cores, with nothing lost to f16's 11 bits or to its range.
//
// A chunk (128 elements of one column) is scaled by the power of two that puts its largest element
// in [2^14, 2^15), and each element becomes high + low / 2^12 in f16, good to 2^-23 of itself.
// That holds for the 29 binades in which `high` is normal. Smaller elements still matter, as the
// large ones may meet zero weights, so they are left out whole and get a further pass at their own
// scale. Ordinary data needs one for about one chunk in a million.
#pragma once
#include "common.cuh"

constexpr int CHUNK = 128;

// The pitch is an odd multiple of 16 bytes, which spreads eight columns over all banks.
struct alignas(16) SplitChunk {
  // [i / 32][i / 4 % 4][i / 16 % 2]: elements i to i + 3 as pairs: high, high, low, low.
  uint4 parts[4][4][2];
  // Each group's sum, for the formats with mins, as 2^5 * (a + b / 2^12 + c / 2^24): (a, b), (c, 0).
  // q2_K, whose groups are of 16, has eight.
  uint2 sums[8];
  float scale;   // undoes the chunk's scaling, and the 2^-12 that the weights carry
  int left_out;  // elements whose biased exponent is under this remain; 0 if there is none
};
static_assert(sizeof(SplitChunk) == 592);

INLINE int biased_exponent(float v) { return __float_as_uint(v) >> 23 & 255; }
INLINE float from_biased_exponent(int exponent) { return __int_as_float(exponent << 23); }

// Returns `rest` rounded to a normal f16 or to zero, and leaves 2^12 times the remainder in it.
INLINE float take_half(float& rest) {
  float taken = fabsf(rest) < 0x1p-14f ? 0 : to_float(from_float<Half>(rest));
  rest = (rest - taken) * 0x1p12f;
  return taken;
}

// A warp splits those elements of a chunk whose biased exponent is under `limit`.
// column: [cols], taken to go on with zeros. group: the number of weights that share a min.
INLINE void split_chunk(SplitChunk& split, const float* column, int cols, int chunk, int group,
                        int limit) {
  u32 lane = threadIdx.x % 32;
  int first = chunk * CHUNK + 4 * lane;
  Vector<float, 4> x = first < cols ? load_vector<4>(column + first) : Vector<float, 4>{};
  float largest = 0x1p-112f;  // keeps both scales normal
#pragma unroll
  for (float& v : x.at) {
    if (biased_exponent(v) >= limit) v = 0;
    largest = fmaxf(largest, fabsf(v));
  }
  int top = biased_exponent(warp_max(largest)), bottom = top - 28;

  bool any_left_out = false;
  float sum = 0, high[4], low[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    bool fits = biased_exponent(x.at[i]) >= bottom;
    any_left_out |= !fits && biased_exponent(x.at[i]) > 0;
    low[i] = fits ? __fmul_rn(x.at[i], from_biased_exponent(2 * 127 + 14 - top)) : 0;
    sum += low[i];
    high[i] = take_half(low[i]);
  }
  split.parts[lane / 8][lane % 4][lane / 4 % 2] = {
      pack_half2(high[0], high[1]), pack_half2(high[2], high[3]),
      pack_half2(low[0], low[1]), pack_half2(low[2], low[3])};

  for (int step = 1; step < group / 4; step *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, step);
  sum *= 0x1p-5f;
  float a = take_half(sum), b = take_half(sum);
  if (4 * lane % group == 0) split.sums[4 * lane / group] = {pack_half2(a, b), pack_half2(sum, 0)};

  any_left_out = __any_sync(ALL_LANES, any_left_out);
  __syncwarp();  // `limit` may have been read from `split`
  if (lane == 0) {
    split.scale = from_biased_exponent(top - 14 + 12);
    split.left_out = any_left_out ? bottom : 0;
  }
}
