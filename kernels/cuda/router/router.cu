// Mixture-of-experts routing in one launch. A token has LANES lanes of a warp.
//
// An expert's ticket is its key in 32 bits, with ~index in place of the last ones. The highest
// ticket wins, and each round finds the next winner with one instruction for each ticket.
//
// A bf16 logit loses no bits that way. Other keys do, so winners whose tickets differ only in the
// index are then sorted by their whole keys. If there are more of those than lanes, as in a row of
// ties, or if the lanes cannot hold a row, each round reads the whole keys from memory instead.
//
// compile-check: route<float, SIGMOID, false, 8, 32, 4, 4, 2>
// compile-check: route<BFloat16, POWER, true, 8, 8, 8, 4, 4>
// compile-check: route<float, POWER, true, 10, 32, 32, 4, 4>
// compile-check: route<BFloat16, SOFTMAX, false, 0, 32, 2, 1, 0>
#include "../include/fast_math.cuh"
#include "../include/lanes.cuh"
#include "../include/packed.cuh"

// POWER is softmax without its denominator, for where that cancels.
enum Scoring { SIGMOID, SOFTMAX, POWER };

constexpr u32 NO_TICKET = 0, SIGN = 0x80000000;
constexpr i64 NOBODY = -0x7fffffffffffffff - 1;
constexpr int FEW = 4;  // a lane seldom has so many of the winners

struct Routing {
  u32 tokens, experts, k;
  u32 groups, top_groups, group_size;
  int renormalize;
  float floor, scale;
};

// An expert with its whole key, as one number that is larger for the one that wins.
INLINE i64 candidate(float key, u32 index) { return i64(u64(rank_of(key)) << 32 | ~index); }
INLINE u32 index_of(i64 candidate) { return ~u32(candidate); }

// Whether this lane's group is among the best, by the sum of each group's two largest keys.
template <int SHARING> INLINE bool in_top_group(float first, float second, const Routing& r) {
#pragma unroll
  for (int step = 1; step < SHARING; step *= 2) {
    const float other = __shfl_xor_sync(ALL_LANES, first, step);
    second = fmaxf(fminf(first, other), fmaxf(second, __shfl_xor_sync(ALL_LANES, second, step)));
    first = fmaxf(first, other);
  }
  const int own = rank_of(r.group_size > 1 ? first + second : first);
  // Each of a group's lanes compares it with another group.
  const u32 group = threadIdx.x % 32 / SHARING;
  const u32 lanes = ALL_LANES >> 32 - SHARING << group * SHARING;
  u32 stronger = 0;
#pragma unroll
  for (u32 base = 0; base < 32 / SHARING; base += SHARING) {
    const u32 i = base + threadIdx.x % SHARING;
    const bool loses = __shfl_sync(ALL_LANES, own, i * SHARING) > own - (i < group);
    stronger += __popc(__ballot_sync(ALL_LANES, loses && i < r.groups) & lanes);
  }
  return stronger < r.top_groups;
}

// The highest ticket under `last` that LANES lanes hold, or the highest of all after NO_TICKET.
// ticket - last wraps around for the lower ones, and is largest for the nearest.
template <int LANES, int COUNT> INLINE u32 ticket_after(u32 last, const u32 (&tickets)[COUNT]) {
  constexpr int CHAINS = COUNT >= 8 ? 2 : 1;
  u32 steps[2] = {};
#pragma unroll
  for (int i = 0; i < COUNT; ++i) steps[i % CHAINS] = max(steps[i % CHAINS], tickets[i] - last);
  const u32 step = max(steps[0], steps[1]);
#if TARGET_ARCH >= 80
  if (LANES == 32) return last + __reduce_max_sync(ALL_LANES, step);
#endif
  return last + reduce_lanes(step, LANES, [](u32 a, u32 b) { return max(a, b); });
}

// A token's highest tickets. Lane i has the ith.
struct Leaders {
  u32 own, first, last, count;
  bool is_open;  // whether an expert that is not among them may be a winner
};

// K of them. If tickets have LOST those bits of the keys, it goes on while the next may be as good,
// up to `most`.
template <int K, int LANES, u32 LOST, int COUNT>
INLINE Leaders leaders_of(const u32 (&tickets)[COUNT], u32 most) {
  Leaders found = {};
  auto add = [&](u32 ticket) {
    if (found.last = ticket; threadIdx.x % LANES == found.count++) found.own = ticket;
  };
  add(found.first = ticket_after<LANES>(NO_TICKET, tickets));
#pragma unroll
  for (int i = 1; i < K; ++i) add(ticket_after<LANES>(found.last, tickets));
#pragma unroll 1
  while (LOST) {
    const u32 next = ticket_after<LANES>(found.last, tickets);
    found.is_open = __any_sync(ALL_LANES, (next ^ found.last) <= LOST);
    if (!found.is_open || found.count == most) break;
    add(next);
  }
  return found;
}

// The same, from each lane's FEW highest tickets, if that saves instructions and they are enough.
template <int K, int LANES, u32 LOST, int COUNT>
INLINE Leaders sifted_leaders_of(const u32 (&tickets)[COUNT], u32 most) {
  if constexpr (LANES == 32 && K * COUNT > FEW * (K + COUNT) + LANES) {
    u32 few[FEW], least = NO_TICKET;
#pragma unroll
    for (u32& ticket : few) ticket = least = ticket_after<1>(least, tickets);
    const Leaders found = leaders_of<K, LANES, LOST>(few, most);
    // The lanes of the top groups may have fewer than K between them, and then the rounds wrap.
    const bool ran_out = threadIdx.x % 32 < K && found.own == NO_TICKET;
    if (__all_sync(ALL_LANES, least < found.last && !ran_out)) return found;
  }
  return leaders_of<K, LANES, LOST>(tickets, most);
}

// Sorts the candidates of a token's lanes, which are nearly in order, by swapping neighbours.
template <int LANES> INLINE i64 sort_lanes(i64 own) {
  const u32 lane = threadIdx.x % LANES;
  for (bool has_moved = true; __any_sync(ALL_LANES, has_moved);) {
    has_moved = false;
#pragma unroll
    for (u32 parity = 0; parity < 2; ++parity) {
      const u32 partner = (lane + parity ^ 1) - parity;
      const i64 other = __shfl_sync(ALL_LANES, own, partner, LANES);
      if (partner < LANES && (partner > lane ? other > own : other < own))
        own = other, has_moved = true;
    }
  }
  return own;
}

// logits [tokens, experts]; bias [experts] or null; ids and weights [tokens, k].
// BY_LOGIT: without bias or groups, scores rise with logits, so only the winners need a score.
// SHARING lanes take one group's experts; with groups, LANES is 32.
// A lane holds N vectors of V keys, and K is k. With both 0 it holds none, and takes any sizes.
template <class T, Scoring SCORING, bool BY_LOGIT, int K, int LANES, int SHARING, int V, int N>
__global__ void __launch_bounds__(256)
    route(Routing r, const T* logits, const float* bias, int* ids, float* weights) {
  constexpr int HELD = N ? N * V : 1, STEP = V * SHARING;
  constexpr bool IS_EXACT = BY_LOGIT && sizeof(T) == 2 && N;  // a ticket has the whole logit
  constexpr u32 INDEX = IS_EXACT ? 0xffff : LANES * V * (N == 3 ? 4 : N) - 1;  // a ticket's bits
  const u32 lane = threadIdx.x % LANES, k = K ? K : r.k;
  // Spare lanes repeat the last token.
  const u32 token = min(blockIdx.x * (blockDim.x / LANES) + threadIdx.x / LANES, r.tokens - 1);
  logits += u64(token) * r.experts, ids += u64(token) * k, weights += u64(token) * k;
  // This lane's vectors, all in one group: start, start + STEP, ... before end.
  const u32 group = lane / SHARING, start = group * r.group_size + lane % SHARING * V;
  u32 end = SHARING == LANES ? r.experts : min(group + 1, r.groups) * r.group_size;

  const float none = __int_as_float(0xff800000);  // -inf
  float peak = none, per_total = 1;
  auto logit = [&](u32 expert) { return to_float(logits[expert]); };
  auto power = [&](float x) { return fast_exp2((x - peak) * LOG2_E); };
  auto score = [&](float x) {
    if (SCORING == SIGMOID) return fast_reciprocal(1 + fast_exp2(x * -LOG2_E));
    return SCORING == POWER ? power(x) : __fmul_rn(power(x), per_total);
  };
  auto key = [&](u32 expert) {
    return BY_LOGIT ? logit(expert) : score(logit(expert)) + (bias ? bias[expert] : 0);
  };
  auto for_each_expert = [&](auto use) {
#pragma unroll(N ? 1 : 4)
    for (u32 first = start; first < end; first += STEP)
#pragma unroll
      for (u32 i = 0; i < V; ++i) use(first + i);
  };

  // Past the end, logits and biases are -inf.
  Packed<T, V> loaded[HELD];
  Vector<float, V> biases[HELD];
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const bool is_there = start + i * STEP < end;
    for (float& value : biases[i].at) value = none;
    loaded[i] = pack<T>(biases[i]);
    for (float& value : biases[i].at) value = is_there ? 0 : none;
    if (is_there) loaded[i] = load_packed<V>(logits + start + i * STEP);
    if (!BY_LOGIT & is_there & bool(bias)) biases[i] = load_vector<V>(bias + start + i * STEP);
  }
  float held[HELD];  // logits, and then keys
#pragma unroll
  for (int i = 0; i < N * V; ++i) held[i] = unpack(loaded[i / V]).at[i % V];
  auto for_each = [&](auto from_memory, auto use) {
    if constexpr (N) for (float x : held) use(x);
    else for_each_expert([&](u32 expert) { use(from_memory(expert)); });
  };

  if constexpr (SCORING == SOFTMAX) {
    float total = 0;
    for_each(logit, [&](float x) { peak = fmaxf(peak, x); });
    peak = max_lanes(peak, LANES);
    for_each(logit, [&](float x) { total += power(x); });
    per_total = fast_reciprocal(sum_lanes(total, LANES));
  }
#pragma unroll
  for (int i = 0; i < N * V; ++i)
    if (!BY_LOGIT) held[i] = score(held[i]) + biases[i / V].at[i % V];
  if constexpr (SHARING < LANES) {
    float best = none, second = none;
    for_each(key, [&](float x) { second = fmaxf(second, fminf(best, x)), best = fmaxf(best, x); });
    if (!in_top_group<SHARING>(best, second, r)) end = 0;
  }

  u32 own = 0;  // lane i owns slots i, i + LANES, ..., and this is the expert of the first
  Leaders leaders = {};
  if constexpr (N) {
    u32 tickets[HELD];
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      const u32 first = start + i / V * STEP;
      tickets[i] = (rank_of(held[i]) | INDEX) + (SIGN - first - i % V);
      if (!BY_LOGIT && first >= end) tickets[i] = NO_TICKET;  // a logit of -inf is last anyway
    }
    const u32 most = min(LANES, r.top_groups * r.group_size);
    leaders = sifted_leaders_of<K, LANES, IS_EXACT ? 0 : INDEX>(tickets, most);
    const bool has_leader = lane < leaders.count;
    if (IS_EXACT || has_leader) own = ~leaders.own & INDEX;
    if constexpr (!IS_EXACT) {
      const bool is_close = (__shfl_up_sync(ALL_LANES, leaders.own, 1) ^ leaders.own) <= INDEX;
      if (__any_sync(ALL_LANES, is_close && lane && has_leader))
        own = index_of(sort_lanes<LANES>(has_leader ? candidate(key(own), own) : NOBODY | ~0u));
    }
  }
  if (!N || leaders.is_open) {
    i64 last = ~NOBODY;
#pragma unroll 1
    for (u32 slot = 0; slot < k; ++slot) {
      i64 next = NOBODY;
      for_each_expert([&](u32 expert) {
        const i64 other = candidate(key(expert), expert);
        if (other <= last) next = max(next, other);
      });
      next = reduce_lanes(next, LANES, [](i64 a, i64 b) { return max(a, b); });
      if (slot == lane) own = index_of(next);
      else if (!N && slot % LANES == lane) ids[slot] = index_of(next);
      last = next - 1;
    }
  }

  auto logit_in = [](u32 ticket) { return __uint_as_float(flip_negative(ticket ^ SIGN) & ~INDEX); };
  const float own_logit = IS_EXACT ? logit_in(leaders.own) : logit(own);
  if (SCORING == POWER)
    peak = IS_EXACT ? logit_in(leaders.first) : __shfl_sync(ALL_LANES, own_logit, 0, LANES);
  const float own_score = score(own_logit);
  float sum = lane < k ? own_score : 0;
#pragma unroll 1
  for (u32 slot = lane + LANES; !N && slot < k; slot += LANES) sum += score(logit(ids[slot]));
  sum = fmaxf(sum_lanes(sum, K ? K : LANES), r.floor);
  const float factor = r.scale * fast_reciprocal(r.renormalize ? sum : 1);
  if (lane < k) ids[lane] = own, weights[lane] = own_score * factor;
#pragma unroll 1
  for (u32 slot = lane + LANES; !N && slot < k; slot += LANES)
    weights[slot] = score(logit(ids[slot])) * factor;
}
