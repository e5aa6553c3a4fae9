// x for f16 tensor cores, with nothing lost to f16's 11 bits or to its range.
//
// A chunk (128 elements of one column) is scaled by the power of two that puts its largest element
// in [2^14, 2^15), and each element becomes high + low / 2^12 in f16, good to 2^-23 of itself.
// That holds for the 29 binades in which `high` is normal. Smaller elements still matter, as the
// large ones may meet zero weights, so they are left out whole and get a further pass at their own
// scale. Normally distributed x needs one for about one chunk in a million.
#pragma once
#include "common.cuh"

constexpr int CHUNK = 128;

// A tensor core's right operand, 16 x 8 in f16, as [k / 8][column][k % 8]: ldmatrix and wgmma both
// read that order.
struct Operand {
  Vector<u32, 4> pairs[2][8];
};

// One chunk of eight columns.
struct alignas(128) Panel {
  // The low and the high parts of each 16 elements. Then, for formats with mins, each group's sum
  // as 2^5 * (a + b / 2^12 + c / 2^24): an operand has (a, b) for four groups, then their (c, 0).
  static constexpr int SUMS = CHUNK / 16 * 2;
  Operand operands[SUMS + 2];
  Vector<float, 2> scales[4];  // undo each column's scaling, and the 2^-12 that weights carry
  Vector<u8, 8> left_out;      // elements with a biased exponent under this remain; 0 if none do
};
static_assert(sizeof(Panel) == 4736);

INLINE int biased_exponent(float v) { return __float_as_uint(v) >> 23 & 255; }
INLINE float from_biased_exponent(int exponent) { return __int_as_float(exponent << 23); }

// Returns `rest` rounded to a normal f16 or to zero, and leaves 2^12 times the remainder in it.
INLINE float take_half(float& rest) {
  float taken = fabsf(rest) < 0x1p-14f ? 0 : to_float(from_float<Half>(rest));
  rest = (rest - taken) * 0x1p12f;
  return taken;
}

// Four warps fill a panel, two columns each: all of x at first, and then what the panel left out.
// x: [n, cols] from the panel's first column on, taken to go on with zeros in both directions.
// group: how many weights share a scale within a block, or 0 for a format without groups. With
// groups, a step takes four elements from each 32, as Tile::first_col() has it.
template <bool IS_FIRST_PASS>
INLINE void split_panel(Panel& panel, const float* x, int n, int cols, int chunk, int group) {
  u32 column = threadIdx.x / 32 % 4 * 2 + threadIdx.x % 2, eighth = threadIdx.x % 32 / 2;
  int first = chunk * CHUNK + 8 * eighth, limit = IS_FIRST_PASS ? 256 : panel.left_out.at[column];
  Vector<float, 8> v = {};
  if (column < n && first < cols) v = load_vector<8>(x + i64(column) * cols + first);

  float largest = 0x1p-112f;  // keeps the scale and its inverse normal
#pragma unroll
  for (float& element : v.at) {
    if (biased_exponent(element) >= limit) element = 0;
    largest = fmaxf(largest, fabsf(element));
  }
#pragma unroll
  for (int step = 2; step < 32; step *= 2)
    largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, step));
  int top = biased_exponent(largest), bottom = top - 28;

  bool any_left_out = false;
  float sum = 0, parts[2][8];  // low, high
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    bool fits = biased_exponent(v.at[i]) >= bottom;
    any_left_out |= !fits && biased_exponent(v.at[i]) > 0;
    parts[0][i] = fits ? __fmul_rn(v.at[i], from_biased_exponent(2 * 127 + 14 - top)) : 0;
    sum += parts[0][i];
    parts[1][i] = take_half(parts[0][i]);
  }
#pragma unroll
  for (int part = 0; part < 2; ++part) {
    Vector<u32, 4> pairs;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs.at[i] = pack_half2(parts[part][2 * i], parts[part][2 * i + 1]);
    if (!group) panel.operands[eighth / 2 * 2 + part].pairs[eighth % 2][column] = pairs;
#pragma unroll
    for (int i = 0; i < 4 && group; ++i)
      panel.operands[(eighth % 4 * 2 + i / 2) * 2 + part].pairs[i % 2][column].at[eighth / 4] =
          pairs.at[i];
  }

  sum += __shfl_xor_sync(ALL_LANES, sum, 2);
  if (group == 32) sum += __shfl_xor_sync(ALL_LANES, sum, 4);
  sum *= 0x1p-5f;
  float a = take_half(sum), b = take_half(sum);
  u32 index = group == 32 ? eighth / 4 : eighth / 2, half = eighth % 2;
  if (group == 16 || (group == 32 && eighth % 4 < 2))
    panel.operands[Panel::SUMS + index / 4].pairs[half][column].at[index % 4] =
        half ? pack_half2(sum, 0) : pack_half2(a, b);

  any_left_out = __ballot_sync(ALL_LANES, any_left_out) & 0x55555555u << column % 2;
  __syncwarp();  // all have read `limit`
  if (eighth == 0) {
    panel.scales[column / 2].at[column % 2] = from_biased_exponent(top - 14 + 12);
    panel.left_out.at[column] = any_left_out ? bottom : 0;
  }
}
