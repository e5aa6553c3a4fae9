// The arithmetic of matvec: a tile of weights against one chunk of a run of panels of x.
//
// Tensor cores get integers as weights and x in two parts, so their products are exact, and they
// sum a chunk at most, as they round toward zero. All that follows is float32. The kernel is bound
// by the instructions that it issues, which is why the two families of formats each have a way.
//
// Sum i is of the lane's row i / 2 % 2, and of column lane % 4 * 2 + i % 2 in panel i / 4.
// wait_for_x() comes as late as it can, so that the first weights are decoded while x travels.
#pragma once
#include "products.cuh"
#include "w.cuh"

// A branch that is never taken. Without it ptxas starts the next products in fresh registers while
// `sums` is still being made, and the widest instances spill.
template <int SUMS> INLINE void finish_here(float (&sums)[SUMS]) {
  pin(sums);
  if (SUMS >= 32 && gridDim.z > 1) __trap();
}

// Keeps the compiler from putting off their decoding.
template <int STEPS> INLINE void pin(u32 (&fragments)[STEPS][4]) {
#pragma unroll
  for (int i = 0; i < 4 * STEPS; ++i) asm volatile("" : "+r"(fragments[i / 4][i % 4]));
}

// Formats of 32 weights to a block. A block's scale has too many bits to join its levels in f16, so
// every two steps end in a float32 fma. Both parts of x share those sums, as the low parts meet
// levels that are 2^12 smaller. A minimum is one more term, whose levels are ones.
template <class Block, int SUMS, class With, class Wait>
INLINE void sum_blocks(float (&sums)[SUMS], const Tile<Block>& tile, const With& products,
                       Wait wait_for_x) {
  using X = typename Tile<Block>::X;
  constexpr int TERMS = Block::SCALING == Scaling::BlockAndMin ? 2 : 1;  // of a block
  constexpr int BATCH = SUMS < 32 ? 2 : 1;  // terms, as registers allow
#pragma unroll
  for (int first = 0; first < TERMS * X::STEPS / 2; first += BATCH) {
    const LaneCodes<Block> codes(tile);
    u32 levels[4 * BATCH][4];  // by step and part
#pragma unroll
    for (int i = 0; i < 16 * BATCH; ++i) {
      const int term = first + i / 16, unit = i / 4 % 2 == HIGH ? X::UNIT : X::UNIT - 12;
      const int pair = term / TERMS * 8 + i / 8 % 2 * 4 + i % 4;
      levels[i / 4][i % 4] = term % TERMS ? half2_of(1, unit) : codes.levels(pair, unit);
    }
    if (first == 0) pin(levels), wait_for_x();
    float dots[BATCH][SUMS] = {};
    products.begin();
#pragma unroll
    for (int i = 0; i < 4 * BATCH; ++i) {
      const int step = (first + i / 4) / TERMS * 2 + i / 2 % 2;
      const auto& part = products.x->parts[i % 2][step];
      products.template add<sizeof(*products.x)>(dots[i / 4], levels[i], part, i % 4 == 0);
    }
    products.commit();
    float d[BATCH][2];
#pragma unroll
    for (int i = 0; i < 2 * BATCH; ++i) d[i / 2][i % 2] = tile.scales.at(i % 2, first + i / 2);
    products.finish(dots[0], dots[BATCH - 1]);
#pragma unroll
    for (int i = 0; i < BATCH * SUMS; ++i) {
      const int block = i / SUMS;
      float& sum = sums[i % SUMS];
      sum = fmaf(dots[block][i % SUMS], d[block][i / 2 % 2], first + block ? sum : 0);
    }
    finish_here(sums);
  }
}

// The mins meet the three parts of the sums of x's groups, in two or three products.
template <int GROUPS, int SUMS, class Scales, class With>
INLINE void multiply_mins(float (&dot)[SUMS], const Scales& scales, const With& products) {
  constexpr int EIGHTS = GROUPS / 8, PRODUCTS = (3 * EIGHTS + 1) / 2;
  u32 mins[PRODUCTS][4] = {};
#pragma unroll
  for (int i = 0; i < 2 * EIGHTS; ++i) {
    u32 pair = scales.mins(i % 2, i / 2);
#pragma unroll
    for (int part = 2; part >= 0; --part, pair = multiply_half2(pair, half2_of(1, 12))) {
      const int at = 2 * EIGHTS * part + i;
      mins[at / 4][at % 4] = pair;
    }
  }
  products.begin();
#pragma unroll
  for (int i = 0; i < PRODUCTS; ++i)
    products.template add<sizeof(*products.x)>(dot, mins[i], products.x->sums(i), i == 0);
  products.commit();
}

// Formats with groups. A group's scale times a level is an integer that f16 holds, so a whole chunk
// sums on the tensor cores, both parts of x side by side. In a wide format, what rounding takes off
// that integer (0 or 1) meets the high parts in a second product; with the low parts it would be
// under 2^-22 of the term. Four columns have both their parts in one operand.
template <int COLUMNS, class Block, int SUMS, class With, class Wait>
INLINE void sum_groups(float (&sums)[SUMS], const Tile<Block>& tile, const With& products,
                       Wait wait_for_x) {
  using X = typename Tile<Block>::X;
  auto& x = *products.x;
  constexpr bool IS_WIDE = Tile<Block>::IS_WIDE, HAS_MINS = Tile<Block>::HAS_MINS;
  constexpr int BATCH = SUMS >= 32 ? 2 : IS_WIDE ? 4 : 8;  // steps, as registers allow
  const auto scales = tile.scales.own();
  float parts[COLUMNS] = {}, rest[SUMS] = {}, of_mins[SUMS] = {};
#pragma unroll
  for (int first = 0; first < X::STEPS; first += BATCH) {
    if (first > 0) products.finish();
    const LaneCodes<Block> codes(tile);
    u32 weights[BATCH][4], remainders[BATCH][4];
#pragma unroll
    for (int i = 0; i < 4 * BATCH; ++i) {
      const int pair = 4 * first + i;
      u32& weight = weights[i / 4][i % 4];
      if constexpr (IS_WIDE) {
        u32 levels = codes.levels(pair, X::UNIT), scale = twice(scales.in_step(pair / 4), i % 2);
        weight = multiply_half2(levels, scale);
        remainders[i / 4][i % 4] = fma_half2(levels, scale, negate_half2(weight));
      } else if constexpr (Block::SCALING == Scaling::E4M3Groups) {
        const u32 scale = twice(scales.in_step(pair / 4), i % 2);
        weight = multiply_half2(codes.levels(pair, scales.LEVEL_UNIT), scale);
      } else {
        weight = codes.scaled_levels(pair, X::UNIT, scales.in_step(pair / 4));
      }
    }
    if (first == 0) pin(weights), wait_for_x();
    products.begin();
#pragma unroll
    for (int step = first; step < first + BATCH; ++step) {
      const auto &low = x.parts[LOW][step], &high = x.parts[HIGH][step];
      products.template add<sizeof x.parts / 2>(parts, weights[step - first],
                                                COLUMNS == 4 ? high : low, step == 0);
      if constexpr (IS_WIDE)
        products.template add<sizeof x>(rest, remainders[step - first], high, step == 0);
    }
    products.commit();
  }

  constexpr bool HAS_ROOM = SUMS < 32;  // for the mins' sums beside the others
  if constexpr (HAS_MINS && HAS_ROOM) multiply_mins<Tile<Block>::GROUPS>(of_mins, scales, products);
  products.finish(parts);
  if constexpr (IS_WIDE) pin(rest);
#pragma unroll
  for (int i = 0; i < SUMS; ++i) {
    float sum;
    if constexpr (COLUMNS == 4)
      sum = fmaf(__shfl_xor_sync(ALL_LANES, parts[i], 2), 0x1p-12f, parts[i]);
    else
      sum = fmaf(parts[i / 4 * 8 + i % 4], 0x1p-12f, parts[i / 4 * 8 + 4 + i % 4]);
    const float d = scales.d(i / 2 % 2);
    sums[i] = __fmul_rn(IS_WIDE ? sum + rest[i] : sum, Block::D_UNIT == 1 ? d : d * Block::D_UNIT);
  }
  if constexpr (HAS_MINS) {
    if constexpr (!HAS_ROOM) {
      finish_here(sums);
      multiply_mins<Tile<Block>::GROUPS>(of_mins, scales, products);
      products.finish();
    }
    pin(of_mins);
#pragma unroll
    for (int i = 0; i < SUMS; ++i)  // from the 2^-5 of x's sums to the weights' 2^-14
      sums[i] = fmaf(of_mins[i], -0x1p-9f * scales.dmin(i / 2 % 2), sums[i]);
  }
}

// Returns whether x has left anything out.
template <int COLUMNS, class Block, int SUMS, class With, class Wait>
INLINE bool add_chunk(float (&totals)[SUMS], const Tile<Block>& tile, const With& products,
                      Wait wait_for_x) {
  float sums[SUMS];
  if constexpr (Tile<Block>::HAS_GROUPS)
    sum_groups<COLUMNS>(sums, tile, products, wait_for_x);
  else
    sum_blocks(sums, tile, products, wait_for_x);
  int signs = 0;
#pragma unroll
  for (int i = 0; i < SUMS; ++i) {
    const float2 two = products.scales(i / 4);
    const float scale = i % 2 ? two.y : two.x;
    signs |= __float_as_int(scale);
    if constexpr (Block::SCALING == Scaling::Exponent)
      totals[i] += tile.scales.rescaled(i / 2 % 2, sums[i], scale);
    else
      totals[i] = fmaf(sums[i], fabsf(scale), totals[i]);
  }
  return __any_sync(ALL_LANES, signs < 0);
}
