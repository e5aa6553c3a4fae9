// x for f16 tensor cores, with nothing lost to f16's 11 bits or to its range.
//
// A chunk (a run of one column) is scaled by the power of two that puts its largest element in
// [2^14, 2^15), and each element becomes high + low / 2^12 in f16, good to 2^-23 of itself. That
// holds for the 29 binades in which `high` is normal. Smaller elements still matter, as the large
// ones may meet zero weights, so they are left out whole and get a further pass at their own scale.
// Normally distributed x needs one for about two chunks in a million.
#pragma once
#include "../include/common.cuh"

enum { LOW, HIGH };

// Unlike threadIdx.x % 32, this is not worked out anew wherever it is used.
INLINE u32 lane_index() {
  u32 lane;
  asm("mov.u32 %0, %laneid;" : "=r"(lane));
  return lane;
}

// For code that seldom runs, whose addresses the compiler would else keep in registers throughout.
INLINE u32 fresh_lane_index() {
  u32 lane;
  asm volatile("mov.u32 %0, %laneid;" : "=r"(lane));
  return lane;
}

INLINE int biased_exponent(float v) { return __float_as_uint(v) >> 23 & 255; }
INLINE float from_biased_exponent(int exponent) { return __int_as_float(exponent << 23); }

// A tensor core's right operand for one step, 16 x 8 in f16, as [k / 8][column][k % 8]: ldmatrix
// and wgmma both read that order.
struct Operand {
  Vector<u32, 4> pairs[2][8];
};

// One chunk of eight columns, as a format of weights wants it. MIN_GROUP of its weights share a
// min; 0 without mins. The parts of a run of panels lie evenly, so one product can take them all.
template <bool HAS_GROUPS, int MIN_GROUP> struct Panel {
  static constexpr int CHUNK = HAS_GROUPS ? 256 : 128, STEPS = CHUNK / 16;
  static constexpr int UNIT = HAS_GROUPS ? -14 : -12;  // weights come as integers times 2^UNIT
  static constexpr int WARP_COLUMNS = 32 / STEPS;      // that a warp splits at once
  Operand parts[2][STEPS + (MIN_GROUP ? 2 : 1)];

  // The first of the four elements that lanes 4 * i + `fourth` multiply in a step.
  static INLINE int first(int step, int fourth) {
    return HAS_GROUPS ? 64 * fourth + 4 * step : 16 * step + 4 * fourth;
  }
  // Each group's sum as 2^5 * (a + b / 2^12 + c / 2^24). Along k: all a, all b, all c, then zeros.
  INLINE Operand& sums(int i) { return parts[i % 2][STEPS + i / 2]; }
  // By column: what undoes its scaling and 2^UNIT. Negative while elements are left out.
  INLINE float* scales() { return reinterpret_cast<float*>(this + 1) - 8; }
};

// Two elements, each zero or at least 2^-14, as their high and their low parts.
INLINE void split_pair(const float* two, u32& high, u32& low) {
  high = pack_half2(two[0], two[1]);
  low = pack_half2((two[0] - to_float(Half{u16(high)})) * 0x1p12f,
                   (two[1] - to_float(Half{u16(high >> 16)})) * 0x1p12f);
}

// Each lane brings the sums of the four runs of its step, and trades them for one group's.
template <int GROUP>
INLINE void store_sums(Panel<true, GROUP>& panel, u32 column, u32 lane, const float (&runs)[4]) {
  const u32 step = lane / 2;
  auto traded = [&](float a, float b, u32 lanes) {
    const bool keeps_b = lane & lanes;
    return (keeps_b ? b : a) + __shfl_xor_sync(ALL_LANES, keeps_b ? a : b, lanes);
  };
  float rest = traded(traded(runs[0], runs[1], 2), traded(runs[2], runs[3], 2), 4);
  if (GROUP == 32) rest += __shfl_xor_sync(ALL_LANES, rest, 8);
  rest *= 0x1p-5f;

  const u32 group = panel.first(step, step % 4) / GROUP;
#pragma unroll
  for (int part = 0; part < (GROUP == 32 ? 4 : 3); ++part) {
    const bool is_zero = part == 3 || (part < 2 && fabsf(rest) < 0x1p-14f);
    const Half taken = from_float<Half>(is_zero ? 0 : rest);
    rest = (rest - to_float(taken)) * 0x1p12f;
    auto& halves = panel.sums(GROUP == 32 ? part / 2 : part).pairs;
    auto* eight = reinterpret_cast<Half*>(&halves[GROUP == 32 ? part % 2 : group / 8][column]);
    if (GROUP == 16 || step % 8 < 4) eight[group % 8] = taken;
  }
}

// A warp fills WARP_COLUMNS columns of a run of panels: with all of x at first, and then with what
// the panels left out. x: [n, cols], taken to go on with zeros in both directions. With groups, a
// batch of up to four columns also gets its low parts beside its high parts, in columns 4 to 7.
template <bool IS_FIRST_PASS, bool HAS_GROUPS, int MIN_GROUP>
INLINE void split_columns(Panel<HAS_GROUPS, MIN_GROUP>* panels, const float* x, u32 n, u32 cols,
                          u32 chunk, u32 first_column) {
  auto& panel = panels[first_column / 8];
  constexpr u32 COLUMNS = Panel<HAS_GROUPS, MIN_GROUP>::WARP_COLUMNS;
  const u32 lane = fresh_lane_index(), step = lane / COLUMNS;
  const u32 in_x = first_column + lane % COLUMNS, column = in_x % 8;
  float& scale = panel.scales()[column];
  if (first_column >= n) {  // whatever else these columns hold stays in their own sums
    if (step == 0) scale = 0;
    return;
  }

  Vector<float, 4> runs[4] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 first = chunk * panel.CHUNK + panel.first(step, i);
    if (in_x < n && first < cols) runs[i] = load_vector<4>(x + u64(in_x) * cols + first);
  }

  // The last pass took everything from 2^-14 up, after its scaling.
  const float limit = IS_FIRST_PASS ? 0 : -scale * from_biased_exponent(127 - 14 + panel.UNIT);
  float largest = 0x1p-112f;  // keeps the scale and its inverse normal
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    float& v = runs[i / 4].at[i % 4];
    if (!IS_FIRST_PASS && !(fabsf(v) < limit)) v = 0;
    largest = fmaxf(largest, fabsf(v));
  }
#pragma unroll
  for (int lanes = COLUMNS; lanes < 32; lanes *= 2)
    largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, lanes));
  const int top = biased_exponent(largest);

  bool any_left_out = false;
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    float& v = runs[i / 4].at[i % 4];
    const float scaled = __fmul_rn(v, from_biased_exponent(2 * 127 + 14 - top));
    const bool is_small = fabsf(scaled) < 0x1p-14f;
    any_left_out |= is_small && v != 0;
    v = is_small ? 0 : scaled;
    sums[i / 4] = i % 4 ? sums[i / 4] + v : v;
  }
#pragma unroll
  for (int k = 0; k < 2; ++k) {
    Vector<u32, 4> high, low;
#pragma unroll
    for (int i = 0; i < 4; ++i) split_pair(runs[i].at + 2 * k, high.at[i], low.at[i]);
    panel.parts[HIGH][step].pairs[k][column] = high;
    panel.parts[LOW][step].pairs[k][column] = low;
    if (HAS_GROUPS && n <= 4) panel.parts[HIGH][step].pairs[k][column + 4] = low;
  }
  if constexpr (MIN_GROUP > 0) store_sums(panel, column, lane, sums);

  constexpr u32 COLUMN_LANES = ALL_LANES / ((1 << COLUMNS) - 1);
  any_left_out = __ballot_sync(ALL_LANES, any_left_out) & COLUMN_LANES << column % COLUMNS;
  __syncwarp();  // all have read the old scale
  if (step == 0) scale = (any_left_out ? -1 : 1) * from_biased_exponent(top - 14 - panel.UNIT);
}
