// x for f16 tensor cores, with nothing lost to f16's 11 bits or to its range.
//
// A chunk (a run of one column) is scaled by the power of two that puts its largest element in
// [2^14, 2^15), and each element becomes high + low / 2^12 in f16, good to 2^-23 of itself. That
// holds for the 29 binades in which `high` is normal. Smaller elements still matter, as the large
// ones may meet zero weights, so they are left out whole and get a further pass at their own scale.
// Normally distributed x needs one for about two chunks in a million.
#pragma once
#include "../include/addresses.cuh"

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

// How a format of weights wants x. MIN_GROUP of its weights share a min; 0 without mins.
template <bool HAS_GROUPS, int WEIGHTS_PER_MIN> struct Chunking {
  static constexpr int CHUNK = HAS_GROUPS ? 256 : 128, STEPS = CHUNK / 16;
  static constexpr int MIN_GROUP = WEIGHTS_PER_MIN;
  static constexpr int UNIT = HAS_GROUPS ? -14 : -12;  // weights come as integers times 2^UNIT
  static constexpr int WARP_COLUMNS = 32 / STEPS;      // that a warp splits at once

  // The first of the four elements that lanes 4 * i + `fourth` multiply in a step.
  static INLINE int first(int step, int fourth) {
    return HAS_GROUPS ? 64 * fourth + 4 * step : 16 * step + 4 * fourth;
  }
};

// One chunk of eight columns. The parts of a run of panels lie evenly, so one product can take
// them all.
template <bool HAS_GROUPS, int MIN_GROUP> struct Panel : Chunking<HAS_GROUPS, MIN_GROUP> {
  using Chunking<HAS_GROUPS, MIN_GROUP>::STEPS;
  Operand parts[2][STEPS + (MIN_GROUP ? 2 : 1)];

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
template <class X> INLINE void store_sums(X& panel, u32 column, u32 lane, const float (&runs)[4]) {
  constexpr int GROUP = X::MIN_GROUP;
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

// A warp splits WARP_COLUMNS chunks: all of each at first, and then what the last pass left out.
// `runs` are the lane's elements, those of step lane / WARP_COLUMNS. A panel of up to four columns
// may be folded: their low parts then go beside their high parts, in columns 4 to 7.
template <bool IS_FIRST_PASS, class X>
INLINE void split_runs(X& panel, u32 column, u32 lane, Vector<float, 4> (&runs)[4],
                       bool is_folded) {
  constexpr u32 COLUMNS = X::WARP_COLUMNS;
  const u32 step = lane / COLUMNS;
  float& scale = panel.scales()[column];

  // The last pass took everything from 2^-14 up, after its scaling.
  const float limit = IS_FIRST_PASS ? 0 : -scale * from_biased_exponent(127 - 14 + panel.UNIT);
  float peaks[4], troughs[4];
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    float& v = runs[i / 4].at[i % 4];
    if (!IS_FIRST_PASS && !(fabsf(v) < limit)) v = 0;
    peaks[i / 4] = i % 4 ? fmaxf(peaks[i / 4], fabsf(v)) : fabsf(v);
    troughs[i / 4] = i % 4 ? fminf(troughs[i / 4], fabsf(v)) : fabsf(v);
  }
  float largest = fmaxf(fmaxf(peaks[0], peaks[1]), fmaxf(peaks[2], peaks[3]));
  largest = fmaxf(largest, 0x1p-112f);  // keeps the scale and its inverse normal
#pragma unroll
  for (int lanes = COLUMNS; lanes < 32; lanes *= 2)
    largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, lanes));
  const int top = biased_exponent(largest);
  const float factor = from_biased_exponent(2 * 127 + 14 - top);

  bool any_left_out = false;
  if (fminf(fminf(troughs[0], troughs[1]), fminf(troughs[2], troughs[3])) * factor < 0x1p-14f) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      float& v = runs[i / 4].at[i % 4];
      if (fabsf(v) * factor < 0x1p-14f) any_left_out |= v != 0, v = 0;
    }
    asm volatile("");  // keeps this a branch, which is seldom taken
  }
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    float& v = runs[i / 4].at[i % 4];
    v = __fmul_rn(v, factor);
    sums[i / 4] = i % 4 ? sums[i / 4] + v : v;
  }
#pragma unroll
  for (int k = 0; k < 2; ++k) {
    Vector<u32, 4> high, low;
#pragma unroll
    for (int i = 0; i < 4; ++i) split_pair(runs[i].at + 2 * k, high.at[i], low.at[i]);
    panel.parts[HIGH][step].pairs[k][column] = high;
    if (is_folded) panel.parts[HIGH][step].pairs[k][column + 4] = low;
    else panel.parts[LOW][step].pairs[k][column] = low;
  }
  if constexpr (X::MIN_GROUP > 0) store_sums(panel, column, lane, sums);

  constexpr u32 COLUMN_LANES = ALL_LANES / ((1 << COLUMNS) - 1);
  any_left_out = __ballot_sync(ALL_LANES, any_left_out) & COLUMN_LANES << lane % COLUMNS;
  __syncwarp();  // all have read the old scale
  if (step == 0) scale = (any_left_out ? -1 : 1) * from_biased_exponent(top - 14 - panel.UNIT);
}

// x: [cols], taken to go on with zeros.
template <class X>
INLINE void load_runs(Vector<float, 4> (&runs)[4], const float* x, u32 cols, u32 chunk, u32 lane) {
  const u32 first = chunk * X::CHUNK + X::first(lane / X::WARP_COLUMNS, 0);
  x = settled(x + first);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int further = X::first(0, i);
    runs[i] = first + further < cols ? load_vector<4>(x + further) : Vector<float, 4>{};
  }
}

// A warp fills WARP_COLUMNS columns of a run of panels. x: [n, cols].
template <bool IS_FIRST_PASS, bool HAS_GROUPS, int MIN_GROUP>
INLINE void split_columns(Panel<HAS_GROUPS, MIN_GROUP>* panels, const float* x, u32 n, u32 cols,
                          u32 chunk, u32 first_column, bool is_folded) {
  using X = Panel<HAS_GROUPS, MIN_GROUP>;
  X& panel = panels[first_column / 8];
  const u32 lane = fresh_lane_index(), column = first_column + lane % X::WARP_COLUMNS;
  if (first_column >= n) {  // whatever else these columns hold stays in their own sums
    if (lane < X::WARP_COLUMNS) panel.scales()[column % 8] = 0;
    return;
  }
  Vector<float, 4> runs[4];
  load_runs<X>(runs, x + u64(column) * cols, column < n ? cols : 0, chunk, lane);
  split_runs<IS_FIRST_PASS>(panel, column % 8, lane, runs, is_folded);
}
