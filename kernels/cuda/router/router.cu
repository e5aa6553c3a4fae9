// Mixture-of-experts routing in one launch. A token has LANES lanes of a warp.
//
// At least k experts are as good as the kth of the lanes' best, and seldom many more. Those are
// listed in shared memory, where each finds its slot by counting the stronger ones. If too many or
// too few are listed, as with a row of ties or a large k, the winners are found one at a time.
//
// compile-check: route<float, false, 32, 4, 2>
// compile-check: route<BFloat16, true, 16, 4, 4>
// compile-check: route<BFloat16, false, 32, 1, 8>
#include "../include/addresses.cuh"
#include "../include/fast_math.cuh"
#include "../include/lanes.cuh"
#include "../include/packed.cuh"

constexpr int THREADS = 128;
constexpr int MOST_LISTED = 64;
constexpr int FEW_KEYS = 12;  // of a lane, among which a chain of selects is quick
constexpr i64 NOBODY = -0x7fffffffffffffff - 1;
constexpr int NO_RANK = NOBODY >> 32;

struct Routing {
  u32 tokens, experts, k;
  u32 groups, top_groups, group_size;  // at most 32 groups
  u32 group_shift;                     // 2^group_shift lanes share one group's experts
  int sigmoid, renormalize;
  int needs_total;  // 0 where softmax's denominator cancels
  float floor, scale;
};

// An expert as one number, which is larger for the one that wins.
INLINE i64 candidate(float key, u32 index) { return i64(u64(rank_of(key)) << 32 | ~index); }
INLINE u32 index_of(i64 candidate) { return ~u32(candidate); }

struct alignas(16) Shortlist {
  i64 listed[MOST_LISTED];  // NOBODY past the count
  int of_lane[32];          // the groups' ranks, then the lanes', then the winners
  u32 count;
};

// count += a > b, for which the compiler spends one more instruction.
INLINE void count_if_larger(u32& count, i64 a, i64 b) {
  asm("{ .reg .pred p; setp.gt.s64 p, %1, %2; @p add.u32 %0, %0, 1; }"
      : "+r"(count) : "l"(a), "l"(b));
}

// Whether this lane's group is among the best, by the sum of each group's two largest keys.
INLINE bool in_top_group(float first, float second, u32 group, const Routing& r, Shortlist& list) {
#pragma unroll 1
  for (u32 step = 1; step >> r.group_shift == 0; step *= 2) {
    const float other = __shfl_xor_sync(ALL_LANES, first, step);
    second = fmaxf(fminf(first, other), fmaxf(second, __shfl_xor_sync(ALL_LANES, second, step)));
    first = fmaxf(first, other);
  }
  const int own = rank_of(r.group_size > 1 ? first + second : first);
  if (threadIdx.x % 32 == group << r.group_shift && group < r.groups) list.of_lane[group] = own;
  __syncwarp();
  u32 stronger = 0;
#pragma unroll 2
  for (u32 i = 0; i < r.groups; i += 4)
#pragma unroll
    for (u32 j = 0; j < 4; ++j)
      stronger += load_vector<4>(list.of_lane + i).at[j] > own - (i + j < group);
  __syncwarp();
  return stronger < r.top_groups;
}

// A finite value just under the kth largest `best` of a token's lanes.
template <int LANES> INLINE float under_kth(u32 k, float best, Shortlist& list) {
  const u32 lane = threadIdx.x % LANES;
  // No two are equal, and no difference overflows.
  const int own = (rank_of(best) >> 1 & -LANES) + lane;
  list.of_lane[lane] = own;
  __syncwarp();
  u32 stronger[2] = {};
#pragma unroll
  for (int i = 0; i < LANES; ++i)
    stronger[i % 2] += u32(own - load_vector<4>(list.of_lane + i / 4 * 4).at[i % 4]) >> 31;
  const bool is_kth = stronger[0] + stronger[1] == k - 1;
  int kth;
  if constexpr (LANES == 32) {
    kth = warp_highest(is_kth ? own : NO_RANK / 2 + LANES);
  } else {
    const u32 found = __ballot_sync(ALL_LANES, is_kth) >> (threadIdx.x % 32 - lane);
    kth = __shfl_sync(ALL_LANES, own, __ffs(found) - 1, LANES);
  }
  return fmaxf(value_of(2 * (kth & -LANES) - 1) - 1e-30f, LOWEST);  // under both zeros
}

// logits [tokens, experts]; bias [experts] or null; ids and weights [tokens, k].
// BY_LOGIT: without bias or groups, scores rise with logits, so only the winners need a score.
// A lane holds N vectors of V keys. With V = 1 and a larger N it streams any number, N at a time.
// Groups, and a k over 16, need 32 lanes.
template <class T, bool BY_LOGIT, int LANES, int V, int N>
__global__ void __launch_bounds__(THREADS, 1024 / THREADS)
    route(Routing r, const T* logits, const float* bias, int* ids, float* weights) {
  constexpr bool STREAMS = V == 1 && N > 1;
  __shared__ Shortlist lists[THREADS / LANES];
  Shortlist& list = lists[threadIdx.x / LANES];
  const u32 lane = threadIdx.x % LANES;
  // Spare lanes repeat the last token.
  const u32 token = min(blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES, r.tokens - 1);
  // This lane's vectors, all in one group: start, start + step, ... before end.
  u32 group = 0, start = V * lane, step = V * LANES, end = r.experts;
  if constexpr (!BY_LOGIT && LANES == 32) {
    group = lane >> r.group_shift, step = V << r.group_shift;
    start = group * r.group_size + (start & step - 1);
    end = min(group + 1, r.groups) * r.group_size;
  }
  logits = settled(logits + i64(token) * r.experts);
  ids = settled(ids + i64(token) * r.k), weights = settled(weights + i64(token) * r.k);
#pragma unroll
  for (int i = 0; i < MOST_LISTED; i += 2 * LANES)
    store_vector<2>(list.listed + i + 2 * lane, {NOBODY, NOBODY});
  if (!BY_LOGIT) list.of_lane[lane] = NO_RANK;
  if (lane == 0) list.count = 0;
  __syncwarp();
  let_next_kernel_start();
  wait_for_previous_kernel();

  const float none = __int_as_float(0xff800000);  // -inf
  float peak = none, per_total = 1, held[N * V], biases[N * V];
  auto logit = [&](u32 expert) { return to_float(logits[expert]); };
  auto sigmoid = [](float x) { return fast_reciprocal(1 + fast_exp2(x * -LOG2_E)); };
  auto power = [&](float x) { return fast_exp2((x - peak) * LOG2_E); };
  auto score = [&](float x) { return r.sigmoid ? sigmoid(x) : __fmul_rn(power(x), per_total); };
  auto load = [&](u32 first) {  // past the end, logits and biases are -inf
    Packed<T, V> loaded[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const u32 expert = first + i * step;
      Vector<float, V> added;
      for (float& value : added.at) value = none;
      loaded[i] = pack<T>(added);
      if (expert < end) loaded[i] = load_packed<V>(logits + expert), added = {};
      if (!BY_LOGIT && expert < end && bias) added = load_vector<V>(bias + expert);
#pragma unroll
      for (int j = 0; j < V; ++j) biases[i * V + j] = added.at[j];
    }
#pragma unroll
    for (int i = 0; i < N * V; ++i) held[i] = unpack(loaded[i / V]).at[i % V];
  };
  auto make_keys = [&] {
    if constexpr (!BY_LOGIT) {
      if (r.sigmoid) for (float& x : held) x = sigmoid(x);
      else for (float& x : held) x = __fmul_rn(power(x), per_total);
#pragma unroll
      for (int i = 0; i < N * V; ++i) held[i] += biases[i];
    }
  };
  // Calls use(its first expert) for each part of this lane's logits or keys, with that in `held`.
  auto for_each_part = [&](bool keys, auto use) {
    if constexpr (!STREAMS) {
      use(start);
    } else {
#pragma unroll 1
      for (u32 first = start; first < end; first += N * step) {
        load(first);
        if (keys) make_keys();
        use(first);
      }
    }
  };

  auto expert_at = [&](u32 first, u32 i) { return first + i / V * step + i % V; };
  // held[i] for an i that is no constant. Among many, it is quicker to make the key again.
  auto key_at = [&](u32 first, u32 i) {
    if constexpr (N * V <= FEW_KEYS) {
      float key = held[0];
#pragma unroll
      for (int j = 1; j < N * V; ++j) key = i == j ? held[j] : key;
      return key;
    } else {
      const u32 expert = expert_at(first, i);
      return BY_LOGIT ? logit(expert) : score(logit(expert)) + (bias ? bias[expert] : 0);
    }
  };

  if constexpr (!STREAMS) load(start);
  if (r.needs_total) {
    float total = 0;
    for_each_part(false, [&](u32) { for (float x : held) peak = fmaxf(peak, x); });
    peak = max_lanes(peak, LANES);
    for_each_part(false, [&](u32) { for (float x : held) total += power(x); });
    per_total = fast_reciprocal(sum_lanes(total, LANES));
  }
  if constexpr (!STREAMS) make_keys();
  float best = none, second = none;
  for_each_part(true, [&](u32) {
    for (float key : held) second = fmaxf(second, fminf(best, key)), best = fmaxf(best, key);
  });
  if constexpr (!BY_LOGIT && LANES == 32)
    if (r.top_groups < r.groups && !in_top_group(best, second, group, r, list))
      best = none, end = 0;

  const float cut = under_kth<LANES>(r.k, best, list);
  for_each_part(true, [&](u32 first) {
    u32 chosen = 0;
#pragma unroll
    for (int i = N * V - 1; i >= 0; --i)  // shifts in the sign
      chosen = __funnelshift_l(__float_as_uint(cut - held[i]), chosen, 1);
    if (!chosen || !end) return;
    u32 place = atomicAdd(&list.count, __popc(chosen));
#pragma unroll 1
    do {
      const u32 i = 31 - __clz(chosen);
      const i64 found = candidate(key_at(first, i), expert_at(first, i));
      if (place < MOST_LISTED) list.listed[place] = found;
      chosen ^= 1u << i, ++place;
    } while (chosen);
  });
  __syncwarp();

  u32 own = 0;  // lane i owns slots i, i + LANES, ..., and holds the first
  const u32 count = list.count;
  if (__all_sync(ALL_LANES, r.k <= min(count, LANES) && count <= MOST_LISTED)) {
#pragma unroll 1
    for (u32 place = lane; place < count; place += LANES) {
      const i64 listed = list.listed[place];
      u32 stronger = 0;
#pragma unroll 1
      for (u32 i = 0; i < count; i += 4)
        for (i64 other : load_vector<4>(list.listed + i).at)
          count_if_larger(stronger, other, listed);
      if (stronger < r.k) list.of_lane[stronger] = index_of(listed);
    }
    __syncwarp();
    if (lane < r.k) ids[lane] = own = list.of_lane[lane];
  } else {
    i64 last = ~NOBODY;
#pragma unroll 1
    for (u32 slot = 0; slot < r.k; ++slot) {
      i64 next = NOBODY;
      for_each_part(true, [&](u32 first) {
#pragma unroll(N * V <= FEW_KEYS ? N * V : V)
        for (u32 i = 0; i < N * V; ++i) {
          if (expert_at(first, i / V * V) >= end) continue;
          const i64 other = candidate(key_at(first, i), expert_at(first, i));
          if (other <= last) next = max(next, other);
        }
      });
      next = reduce_lanes(next, LANES, [](i64 a, i64 b) { return max(a, b); });
      if (slot % LANES == lane) ids[slot] = index_of(next);
      if (slot == lane) own = index_of(next);
      last = next - 1;
    }
  }

  // Scores over any shared factor will do, as long as exp cannot overflow.
  const float own_logit = logit(own);
  if (!r.needs_total) peak = __shfl_sync(ALL_LANES, own_logit, 0, LANES);
  const float own_score = lane < r.k ? score(own_logit) : 0;
  float sum = own_score;
#pragma unroll 1
  for (u32 slot = lane + LANES; STREAMS && slot < r.k; slot += LANES)
    sum += score(logit(ids[slot]));
  float factor = r.scale;
  if (r.renormalize) factor *= fast_reciprocal(fmaxf(sum_lanes(sum, LANES), r.floor));
  if (lane < r.k) weights[lane] = own_score * factor;
#pragma unroll 1
  for (u32 slot = lane + LANES; STREAMS && slot < r.k; slot += LANES)
    weights[slot] = score(logit(ids[slot])) * factor;
}
