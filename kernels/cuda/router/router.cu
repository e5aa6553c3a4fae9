// Mixture-of-experts routing in one launch, a warp to a token.
//
// A lane streams its share of the experts and keeps its best four on a short list. The warp then
// takes the best head of those lists k times. A lane seldom supplies four winners; when one does,
// the lists are refilled from the experts after the last winner. So no row has to fit in registers
// or shared memory, and one kernel serves any number of experts and any k.
//
// compile-check: route<float, false>
// compile-check: route<BFloat16, true>
#include "../include/addresses.cuh"
#include "../include/ranks.cuh"

constexpr int WARPS = 4;  // to a block
constexpr int LOADS_IN_FLIGHT = 4;
constexpr int HIGHEST = 0x7fffffff, NO_RANK = -HIGHEST - 1;

struct Routing {
  u32 tokens, experts, k;
  u32 groups, top_groups;  // at most 32
  u32 group_lanes;         // a power of two: the lanes that share one group's experts
  int sigmoid, renormalize;
  int needs_total;  // 0 where softmax's denominator cancels
  float floor, scale;
};

// An expert or a group, by the rank of its key. Candidate{} is none, and loses to all.
struct Candidate {
  int rank = NO_RANK, index = HIGHEST;

  INLINE bool beats(Candidate other) const {
    return (rank > other.rank) | ((rank == other.rank) & (index < other.index));  // no branches
  }
};

// Stands for the experts that a lane has not listed, and beats all.
INLINE Candidate unknown() { return {HIGHEST, -1}; }

INLINE Candidate warp_best(Candidate own) {
  int rank = warp_highest(own.rank);
  return {rank, ~warp_highest(own.rank == rank ? ~own.index : NO_RANK)};  // the lowest index
}

struct ShortList {
  static constexpr int LENGTH = 4;
  Candidate at[LENGTH];  // the best first

  // Indices rise from one offer to the next, so ranks alone settle ties.
  INLINE void offer(Candidate next) {
#pragma unroll
    for (int i = LENGTH - 1; i >= 0; --i) {
      if (next.rank > at[i].rank) at[i] = next;
      if (i > 0 && next.rank > at[i - 1].rank) at[i] = at[i - 1];
    }
  }
  INLINE void pop() {
#pragma unroll
    for (int i = 0; i < LENGTH; ++i) at[i] = i + 1 < LENGTH ? at[i + 1] : unknown();
  }
};

// A lane's experts, all in one group: start, start + step, ... before end.
struct Share {
  u32 start, step, end;

  // Calls visit(expert, load(expert), true), with several loads in flight. The last batch is filled
  // up with visit(..., false), which costs less than branches do.
  template <class Load, class Visit> INLINE void each(Load load, Visit visit) const {
#pragma unroll 1
    for (u32 base = start; base < end; base += step * LOADS_IN_FLIGHT) {
      decltype(load(0)) values[LOADS_IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < LOADS_IN_FLIGHT; ++i) values[i] = load(min(base + i * step, end - 1));
#pragma unroll
      for (int i = 0; i < LOADS_IN_FLIGHT; ++i)
        visit(base + i * step, values[i], base + i * step < end);
    }
  }
};

// Whether this lane's group is among the best, by the sum of each group's two largest keys.
INLINE bool in_top_group(const ShortList& list, int group, const Routing& r) {
  int first = list.at[0].rank, second = list.at[1].rank;
  for (u32 step = 1; step < r.group_lanes; step *= 2) {
    int other_first = __shfl_xor_sync(ALL_LANES, first, step);
    second = max(min(first, other_first), max(second, __shfl_xor_sync(ALL_LANES, second, step)));
    first = max(first, other_first);
  }
  Candidate own = {rank_of(value_of(first) + (second == NO_RANK ? 0 : value_of(second))), group};
  u32 stronger = 0;
  for (int i = 0; i < r.groups; ++i)
    stronger += Candidate{__shfl_sync(ALL_LANES, own.rank, i * r.group_lanes), i}.beats(own);
  return stronger < r.top_groups;
}

// logits [tokens, experts]; bias [experts] or null; ids and weights [tokens, k].
// BY_LOGIT: without bias or groups, scores rise with logits, so only the winners need a score.
// Unless told how few blocks will do, ptxas saves registers by loading one logit at a time.
template <class T, bool BY_LOGIT>
__global__ void __launch_bounds__(32 * WARPS, 8)
    route(Routing r, const T* logits, const float* bias, int* ids, float* weights) {
  const u32 lane = threadIdx.x % 32, token = blockIdx.x * WARPS + threadIdx.x / 32;
  u32 group = 0;
  Share share{lane, 32, r.experts};
  if constexpr (!BY_LOGIT) {
    const u32 size = r.experts / r.groups;
    group = lane / r.group_lanes;
    share = {group * size + lane % r.group_lanes, r.group_lanes, min(group + 1, r.groups) * size};
  }
  logits = settled(logits + i64(token) * r.experts);
  ids = settled(ids + i64(token) * r.k), weights += i64(token) * r.k;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (token >= r.tokens) return;

  auto logit = [&](u32 expert) { return to_float(logits[expert]); };
  float peak = __int_as_float(0xff800000), per_total = 1.0f;
  if (r.needs_total) {
    float total = 0.0f;
    share.each(logit, [&](u32, float x, bool) { peak = fmaxf(peak, x); });
    peak = warp_max(peak);
    share.each(logit, [&](u32, float x, bool real) { total += real ? __expf(x - peak) : 0.0f; });
    per_total = __fdividef(1.0f, warp_sum(total));
  }
  auto score = [&](float x) {
    float power = __expf(r.sigmoid ? -x : x - peak);
    return r.sigmoid ? __fdividef(1.0f, 1.0f + power) : power * per_total;
  };
  struct Given { float logit, bias; };
  auto given = [&](u32 expert) { return Given{logit(expert), bias ? bias[expert] : 0.0f}; };

  Candidate last = unknown(), own;  // lane i owns slots i, i + 32, ..., and holds the first
  for (u32 slot = 0; slot < r.k;) {
    ShortList list;
    share.each(given, [&](int expert, Given x, bool real) {
      int rank = rank_of(BY_LOGIT ? x.logit : score(x.logit) + x.bias);
      list.offer({real & last.beats({rank, expert}) ? rank : NO_RANK, expert});
    });
    if (!BY_LOGIT && slot == 0 && r.top_groups < r.groups && !in_top_group(list, group, r))
      list = {}, share.end = 0;
#pragma unroll 1
    for (; slot < r.k; ++slot) {
      const Candidate best = warp_best(list.at[0]);
      if (best.index == unknown().index) break;
      if (best.index == list.at[0].index) list.pop();
      if (slot % 32 == lane) ids[slot] = best.index;
      if (slot == lane) own = best;
      last = best;
    }
  }

  // Scores over any shared factor will do, as long as exp cannot overflow.
  if (!r.needs_total) peak = __shfl_sync(ALL_LANES, value_of(own.rank), 0);
  const float own_score = lane < r.k ? score(BY_LOGIT ? value_of(own.rank) : logit(own.index)) : 0;
  float sum = own_score;
#pragma unroll 1
  for (u32 slot = lane + 32; slot < r.k; slot += 32) sum += score(logit(ids[slot]));
  const float factor = r.renormalize ? __fdividef(r.scale, fmaxf(warp_sum(sum), r.floor)) : r.scale;
  if (lane < r.k) weights[lane] = own_score * factor;
#pragma unroll 1
  for (u32 slot = lane + 32; slot < r.k; slot += 32)
    weights[slot] = score(logit(ids[slot])) * factor;
}
