// Mixture-of-experts routing in one launch, a warp to a token.
//
// A lane streams its share of the experts and keeps its best four on a short list. The warp then
// takes the best head of those lists k times. A lane seldom supplies four winners; when one does,
// the lists are refilled from the experts after the last winner. So no row has to fit in registers
// or shared memory, and one kernel serves any number of experts and any k.
//
// compile-check: route<float, false>
// compile-check: route<BFloat16, true>
#include "common.cuh"

constexpr int WARPS = 4;  // to a block
constexpr int LOADS_IN_FLIGHT = 8;

struct Routing {
  u32 tokens, experts, k;
  u32 groups, top_groups;  // at most 32
  u32 group_lanes;         // a power of two: the lanes that share one group's experts
  int sigmoid, renormalize;
  int needs_total;  // 0 where softmax's denominator cancels
  float floor, scale;
};

// An expert's key and index as one number: larger is better, smaller indices win ties, and NaN has
// a place in the order like any other key. 0 stands for no expert.
using Rank = u64;
constexpr u32 INDEX_BITS = 0x7fffffff;

INLINE u32 flip_negative(u32 bits) { return bits ^ (u32(int(bits) >> 31) >> 1); }
INLINE Rank rank_of(float key, u32 index) {
  u32 ordered = flip_negative(__float_as_uint(key + 0.0f)) ^ 0x80000000;  // -0 + 0 is +0
  return Rank(ordered) << 32 | (index ^ INDEX_BITS);
}
INLINE float key_of(Rank rank) { return __uint_as_float(flip_negative(rank >> 32 ^ 0x80000000)); }
INLINE u32 index_of(Rank rank) { return u32(rank) ^ INDEX_BITS; }

INLINE Rank warp_best(Rank rank) {
#if TARGET_ARCH >= 80
  u32 high = __reduce_max_sync(ALL_LANES, u32(rank >> 32));
  return Rank(high) << 32 | __reduce_max_sync(ALL_LANES, rank >> 32 == high ? u32(rank) : 0);
#else
  for (u32 step = 16; step; step /= 2) rank = max(rank, __shfl_xor_sync(ALL_LANES, rank, step));
  return rank;
#endif
}

struct ShortList {
  static constexpr int LENGTH = 4;
  Rank at[LENGTH] = {};  // descending

  INLINE void offer(Rank rank) {
#pragma unroll
    for (int i = LENGTH - 1; i > 0; --i) at[i] = rank > at[i - 1] ? at[i - 1] : max(rank, at[i]);
    at[0] = max(rank, at[0]);
  }
  INLINE void pop() {
#pragma unroll
    for (int i = 0; i < LENGTH; ++i) at[i] = i + 1 < LENGTH ? at[i + 1] : 0;
  }
};

// A lane's experts, all in one group: start, start + step, ... before end.
struct Share {
  u32 start, step, end;

  // Calls visit(expert, load(expert)), with several loads in flight.
  template <class Load, class Visit> INLINE void each(Load load, Visit visit) const {
#pragma unroll 1
    for (u32 base = start; base < end; base += step * LOADS_IN_FLIGHT) {
      decltype(load(0)) values[LOADS_IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < LOADS_IN_FLIGHT; ++i) values[i] = load(min(base + i * step, end - 1));
#pragma unroll
      for (int i = 0; i < LOADS_IN_FLIGHT; ++i)
        if (base + i * step < end) visit(base + i * step, values[i]);
    }
  }
};

// Whether this lane's group is among the best, by the sum of each group's two largest keys.
INLINE bool in_top_group(const ShortList& list, u32 group, const Routing& r) {
  Rank first = list.at[0], second = list.at[1];
  for (u32 step = 1; step < r.group_lanes; step *= 2) {
    Rank other_first = __shfl_xor_sync(ALL_LANES, first, step);
    second = max(min(first, other_first), max(second, __shfl_xor_sync(ALL_LANES, second, step)));
    first = max(first, other_first);
  }
  Rank strength = rank_of(key_of(first) + (second ? key_of(second) : 0.0f), group);
  u32 stronger = 0;
  for (u32 other = 0; other < r.groups; ++other)
    stronger += __shfl_sync(ALL_LANES, strength, other * r.group_lanes) > strength;
  return stronger < r.top_groups;
}

// logits [tokens, experts]; bias [experts] or null; ids and weights [tokens, k].
// Without bias or groups, scores rise with logits, so only the winners need a score: ByLogit.
template <class T, bool ByLogit>
__global__ void __launch_bounds__(32 * WARPS)
route(Routing r, const T* logits, const float* bias, int* ids, float* weights) {
  const u32 lane = threadIdx.x % 32, token = blockIdx.x * WARPS + threadIdx.x / 32;
  u32 group = 0;
  Share share{lane, 32, r.experts};
  if constexpr (!ByLogit) {
    const u32 size = r.experts / r.groups;
    group = lane / r.group_lanes;
    share = {group * size + lane % r.group_lanes, r.group_lanes, min(group + 1, r.groups) * size};
  }
  logits += i64(token) * r.experts, ids += i64(token) * r.k, weights += i64(token) * r.k;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (token >= r.tokens) return;

  auto logit = [&](u32 expert) { return to_float(logits[expert]); };
  float peak = __int_as_float(0xff800000), per_total = 1.0f;
  if (r.needs_total) {
    float total = 0.0f;
    share.each(logit, [&](u32, float x) { peak = fmaxf(peak, x); });
    peak = warp_max(peak);
    share.each(logit, [&](u32, float x) { total += __expf(x - peak); });
    per_total = __fdividef(1.0f, warp_sum(total));
  }
  auto score = [&](float x) {
    float power = __expf(r.sigmoid ? -x : x - peak);
    return r.sigmoid ? __fdividef(1.0f, 1.0f + power) : power * per_total;
  };
  auto key = [&](u32 expert) {
    return ByLogit ? logit(expert) : score(logit(expert)) + (bias ? bias[expert] : 0.0f);
  };

  Rank winner = ~Rank(0), own = 0;  // lane i owns slots i, i + 32, ..., and holds the first
  for (u32 slot = 0; slot < r.k;) {
    ShortList list;
    share.each(key, [&](u32 expert, float value) {
      Rank rank = rank_of(value, expert);
      list.offer(rank < winner ? rank : 0);
    });
    if (!ByLogit && slot == 0 && r.top_groups < r.groups && !in_top_group(list, group, r))
      list = {}, share.end = 0;
    int supplied = 0;
    do {
      winner = warp_best(list.at[0]);
      if (winner == list.at[0]) list.pop(), ++supplied;
      if (slot % 32 == lane) ids[slot] = index_of(winner);
      if (slot == lane) own = winner;
    } while (++slot < r.k && !__any_sync(ALL_LANES, supplied == ShortList::LENGTH));
  }

  // Scores over any shared factor will do, as long as exp cannot overflow.
  if (!r.needs_total) peak = __shfl_sync(ALL_LANES, key_of(own), 0);
  const float own_score = lane < r.k ? score(ByLogit ? key_of(own) : logit(index_of(own))) : 0.0f;
  float sum = own_score;
#pragma unroll 1
  for (u32 slot = lane + 32; slot < r.k; slot += 32) sum += score(logit(ids[slot]));
  const float factor = r.renormalize ? __fdividef(r.scale, fmaxf(warp_sum(sum), r.floor)) : r.scale;
  if (lane < r.k) weights[lane] = own_score * factor;
#pragma unroll 1
  for (u32 slot = lane + 32; slot < r.k; slot += 32)
    weights[slot] = score(logit(ids[slot])) * factor;
}
