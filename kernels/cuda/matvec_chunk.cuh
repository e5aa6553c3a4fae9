// The arithmetic of matvec: a tile of weights against one chunk of PANELS panels of x.
//
// Tensor cores get integers as weights and x in two parts, so their products are exact, and they
// sum a chunk at most, as they round toward zero. All that follows is float32. The kernel is bound
// by the instructions that it issues, which is why the two families of formats each have a way.
#pragma once
#include "matvec_mma.cuh"
#include "matvec_w.cuh"

constexpr int LOW = 0, HIGH = 1;  // of a step's operands
constexpr int STEPS = CHUNK / 16;

// A branch that is never taken. Without it ptxas starts the next products in fresh registers while
// `sums` is still being made, and the widest instances spill.
template <int SUMS> INLINE void finish_here(float (&sums)[SUMS]) {
  pin(sums);
  if (SUMS >= 32 && gridDim.z > 1) __trap();
}

// Formats of 32 weights to a block. A block's scale has too many bits to join its levels in f16, so
// every two steps end in a float32 fma. Both parts of x share those sums, as the low parts meet
// levels that are 2^12 smaller.
template <class Block, int PANELS>
INLINE void sum_blocks(float (&sums)[4 * PANELS], const Tile<Block>& tile, const Panel* x) {
  using Operands = OperandPair<PANELS>;
  const u32 lane = threadIdx.x % 32;
  const auto scales = tile.scales[lane / 4];
#pragma unroll
  for (int block = 0; block < STEPS / 2; ++block) {
    const LaneCodes<Block> codes(tile, lane);
    u32 levels[2][2][4];  // [step][part]
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      levels[i / 4][LOW][i % 4] = codes.levels(8 * block + i, -24);
      levels[i / 4][HIGH][i % 4] = codes.levels(8 * block + i, -12);
    }
    float dot[4 * PANELS] = {};
    Operands::begin();
#pragma unroll
    for (int s = 0; s < 2; ++s) {
      const Operands parts(x, 2 * (2 * block + s));
      parts.add(dot, levels[s][LOW], LOW, s == 0);
      parts.add(dot, levels[s][HIGH], HIGH, false);
    }
    Operands::finish(dot);
#pragma unroll
    for (int i = 0; i < 4 * PANELS; ++i)
      sums[i] = fmaf(dot[i], scales.at(i / 2 % 2, block), block ? sums[i] : 0);
    finish_here(sums);
  }
}

// Formats with groups. A group's scale times a level is an integer that f16 holds, so a whole chunk
// sums on the tensor cores. Each lane has 32 consecutive weights of its rows, and so decodes only
// its own scales. Where that integer can pass 2^11, what rounding takes off it (0 or 1) meets the
// high parts in a third product; with the low parts it would be under 2^-22 of the term.
template <class Block, int PANELS>
INLINE void sum_groups(float (&sums)[4 * PANELS], const Tile<Block>& tile, const Panel* x) {
  using Operands = OperandPair<PANELS>;
  constexpr bool IS_WIDE = Block::BITS > 5 || Block::HAS_TABLE;
  constexpr int BATCH = (PANELS < 8 ? STEPS : STEPS / 2) / (IS_WIDE ? 2 : 1);  // as registers allow
  const u32 lane = threadIdx.x % 32;
  const auto& scales = tile.scales[lane / 4];
  float low[4 * PANELS] = {}, high[4 * PANELS] = {};
#pragma unroll
  for (int first = 0; first < STEPS; first += BATCH) {
    const LaneCodes<Block> codes(tile, lane);
    u32 weights[BATCH][4], remainders[BATCH][4];
#pragma unroll
    for (int i = 0; i < 4 * BATCH; ++i) {
      int pair = 4 * first + i;
      u32 scale = scales.half2(i % 2, lane % 4 * (32 / Block::GROUP) + pair / Block::GROUP);
      if constexpr (IS_WIDE) {
        u32 levels = codes.levels(pair, -14);
        weights[i / 4][i % 4] = multiply_half2(levels, scale);
        remainders[i / 4][i % 4] = fma_half2(levels, scale, negate_half2(weights[i / 4][i % 4]));
      } else {
        weights[i / 4][i % 4] = codes.scaled_levels(pair, -14, scale);
      }
    }
    Operands::begin();
#pragma unroll
    for (int s = 0; s < BATCH; ++s) {
      const Operands parts(x, 2 * (first + s));
      parts.add(low, weights[s], LOW, first + s == 0);
      parts.add(high, weights[s], HIGH, first + s == 0);
      if constexpr (IS_WIDE) parts.add(high, remainders[s], HIGH, false);
    }
    Operands::finish(low, high);
  }
  float d[] = {4 * to_float(scales.d[0]), 4 * to_float(scales.d[1])};  // from 2^-14 to 2^-12
#pragma unroll
  for (int i = 0; i < 4 * PANELS; ++i)
    sums[i] = __fmul_rn(fmaf(low[i], 0x1p-12f, high[i]), d[i / 2 % 2]);
}

// The mins meet the sums of x's groups in one more product for every four groups.
template <class Block, int PANELS>
INLINE void subtract_mins(float (&sums)[4 * PANELS], const Tile<Block>& tile, const Panel* x) {
  using Operands = OperandPair<PANELS>;
  constexpr int PRODUCTS = Tile<Block>::GROUPS / 4;
  const u32 lane = threadIdx.x % 32;
  const auto& scales = tile.scales[lane / 4];
  finish_here(sums);
  u32 mins[PRODUCTS][4];
#pragma unroll
  for (int i = 0; i < PRODUCTS; ++i) scales.min_fragment(mins[i], 4 * i + lane % 4);
  float dot[4 * PANELS] = {};
  Operands::begin();
  const Operands group_sums(x, Panel::SUMS);
#pragma unroll
  for (int i = 0; i < PRODUCTS; ++i) group_sums.add(dot, mins[i], i, i == 0);
  Operands::finish(dot);
  // From the sums' 2^-5 to the levels' 2^-12.
  float dmin[] = {-0x1p-7f * to_float(scales.dmin[0]), -0x1p-7f * to_float(scales.dmin[1])};
#pragma unroll
  for (int i = 0; i < 4 * PANELS; ++i) sums[i] = fmaf(dot[i], dmin[i / 2 % 2], sums[i]);
}

// totals: element i is of row lane / 4 * 2 + i / 2 % 2, panel i / 4, column lane % 4 * 2 + i % 2.
template <class Block, int PANELS>
INLINE void add_chunk(float (&totals)[4 * PANELS], const Tile<Block>& tile, const Panel* x) {
  const u32 lane = threadIdx.x % 32;
  float sums[4 * PANELS];
  if constexpr (Tile<Block>::HAS_GROUPS)
    sum_groups<Block, PANELS>(sums, tile, x);
  else
    sum_blocks<Block, PANELS>(sums, tile, x);
  if constexpr (Block::SCALING == Scaling::GroupsAndMins)
    subtract_mins<Block, PANELS>(sums, tile, x);
#pragma unroll
  for (int i = 0; i < 4 * PANELS; ++i) {
    float x_scale = x[i / 4].scales[lane % 4].at[i % 2];
    if constexpr (Block::SCALING == Scaling::Exponent)
      totals[i] += tile.scales[lane / 4].rescaled(i / 2 % 2, sums[i], x_scale);
    else
      totals[i] = fmaf(sums[i], x_scale, totals[i]);
  }
}
