// filter_logits and sample, without a sort. Each filter only lowers one limit on the tokens' keys.
//
// A token's depth is 1 + (peak - logit) / temperature · log2 e, up to 128. Its weight is 2^-depth,
// and its key the 26 bits in which depths differ. Equal keys stay or go together. Top-k and top-p
// both ask at which key a running sum reaches a target, of counts or of probabilities in fixed
// point, and three histograms of 9, 9 and 8 bits answer that. After a first bound, the keys that
// still matter are listed in shared memory, if they fit.
//
// For top-p alone, `sample` draws first and checks afterwards, which takes fewer passes.
//
// compile-check: filter_or_sample<float, 4>
// compile-check: filter_or_sample<BFloat16, 1>
#include "team.cuh"

constexpr u32 ONE = 0x3f800000, DEEPEST = 7 << 23;
constexpr int FIRST_SHIFT = 17;
constexpr u32 FEW = 128;  // keys, which need no histogram
constexpr float MASS_UNIT = 0x1p40f;  // masses are summed in fixed point

INLINE float weight_of(u32 key) {
  float weight;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(weight) : "f"(-__uint_as_float(key + ONE)));
  return weight;
}

// NaN, from a NaN or from a row that is all masked, is deepest.
INLINE u32 key_at(float depth) { return __float_as_uint(fminf(depth, 128)) - ONE; }

template <class T, int N> struct Row {
  const T* logits;
  int vocabulary;
  float scale, peak;
  u32 best;  // this thread's least key
  u32 *list, capacity, listed = ~0u;
  u32 needed = 1;  // the lanes whose tokens it reads if is_shared, and else 1 for its own
  bool is_shared = false;

  INLINE u32 key_of(float x) const { return key_at(fmaf(peak - x, scale, 1)); }
  INLINE bool has_list() const { return listed <= capacity; }

  static constexpr int AHEAD = 4;  // vectors that a thread loads together
  INLINE int stride() const { return gridDim.y * blockDim.x * N; }
  INLINE int first_of(u32 thread) const { return (blockIdx.y * blockDim.x + thread) * N; }

  // Calls use(its first token, N logits) for a vector every `step` tokens. Unless it `reads`, they
  // are masks.
  template <class Use> INLINE void for_each_vector(int first, int step, bool reads, Use use) const {
    for (; first < vocabulary; first += AHEAD * step) {
      Vector<T, N> loaded[AHEAD];
#pragma unroll
      for (int a = 0; a < AHEAD; ++a) {
        for (T& logit : loaded[a].at) logit = from_float<T>(-__int_as_float(0x7f800000));
        if (reads && first + a * step < vocabulary)
          loaded[a] = load_vector<N>(logits + first + a * step);
      }
#pragma unroll
      for (int a = 0; a < AHEAD; ++a)
        if (first + a * step < vocabulary) {
          float x[N];
#pragma unroll
          for (int i = 0; i < N; ++i) x[i] = to_float(loaded[a].at[i]);
          use(first + a * step, x);
        }
    }
  }

  template <class Use> INLINE void for_each_own_vector(bool reads, Use use) const {
    for_each_vector(first_of(threadIdx.x), stride(), reads, use);
  }

  // From now on no key past `limit` matters. Where few of a warp's lanes have one that does, and
  // each has many vectors, the whole warp reads those lanes' tokens.
  INLINE void narrow(u32 limit) {
    needed = __ballot_sync(ALL_LANES, best <= limit);
    is_shared = __popc(needed) * AHEAD * stride() < vocabulary && __popc(needed) <= 8;
    if (!is_shared) needed = best <= limit;
  }

  // Calls use(token, key) for this thread's part of the tokens whose keys lie from low to high.
  template <class Use> INLINE void for_each_token(u32 low, u32 high, Use use) const {
#pragma unroll 1
    for (u32 left = needed; left; left &= left - 1) {
      const int first = is_shared
          ? first_of(threadIdx.x / 32 * 32 + __ffs(left) - 1) + threadIdx.x % 32 * stride()
          : first_of(threadIdx.x);
      const int step = is_shared ? 32 * stride() : stride();
      for_each_vector(first, step, true, [&](int token, const float (&x)[N]) {
#pragma unroll
        for (int i = 0; i < N; ++i)
          if (u32 key = key_of(x[i]); key - low <= high - low) use(token + i, key);
      });
    }
  }

  // The same keys, from the block's list if it has one.
  template <class Use> INLINE void for_each_key(u32 low, u32 high, Use use) const {
    if (!has_list()) return for_each_token(low, high, [&](int, u32 key) { use(key); });
    for (u32 i = threadIdx.x; i < listed; i += blockDim.x)
      if (list[i] - low <= high - low) use(list[i]);
  }

  // If all blocks' lists fit one, each block gets that, and goes on without the others.
  INLINE void make_list(Team& team, u32 low, u32 high, u32& count) {
    narrow(high);
    for_each_token(low, high, [&](int, u32 key) {
      if (u32 place = atomicAdd(&count, 1); place < capacity) list[place] = key;
    });
    __syncthreads();
    listed = count;
    if (team.blocks == 1) return;
    // A warp fetches another block's list.
    sync_team(team.blocks);
    const u32 lane = threadIdx.x % 32, size = lane < team.blocks ? in_block(lane, count) : 0;
    const u32 end = running_sum(size), all = __shfl_sync(ALL_LANES, end, 31);
    if (all > capacity) return;
    for (u32 rank = threadIdx.x / 32; rank < team.blocks; rank += blockDim.x / 32) {
      u32* to = list + capacity + __shfl_sync(ALL_LANES, end - size, rank);
      const u32 *from = &in_block(rank, *list), length = __shfl_sync(ALL_LANES, size, rank);
#pragma unroll 4
      for (u32 i = lane; i < length; i += 32) to[i] = from[i];
    }
    __syncthreads();
    list += capacity, listed = all, team.blocks = 1;
  }

  // The key up to `limit` at which the running sum of units(key) reaches `target`, or else `limit`.
  // narrowed(low, high) is told the range that the first histogram leaves.
  template <class Units, class Narrowed>
  INLINE u32 reaching(Team& team, u32 target, u32 limit, Units units, Narrowed narrowed) {
    u32 low = 0;
#pragma unroll 1
    for (int shift = FIRST_SHIFT;; shift = max(shift - 9, 0)) {
      if (team.blocks == 1 && listed <= min(capacity, FEW)) {  // a warp sums all before one key
        int last = low;
#pragma unroll 1
        for (u32 i = threadIdx.x / 32; i < listed; i += blockDim.x / 32) {
          u32 own = list[i], before = 0;
#pragma unroll 2
          for (u32 j = threadIdx.x % 32; j < listed; j += 32)
            before += list[j] >= low && list[j] < own && own <= limit ? units(list[j]) : 0;
          if (warp_total(before) < target && own <= limit) last = max(last, int(own));
        }
        return team.highest(last);
      }
      Bin bin = team.reaching(target, [&](u32* bins) {
        for_each_key(low, limit, [&](u32 key) {
          atomicAdd(bins + (key - low >> shift), units(key));
        });
      });
      if (bin.number == BINS) return limit;
      low += bin.number << shift, target -= bin.before;
      limit = min(limit, low + (1 << shift) - 1);
      if (shift == 0) return limit;
      if (shift == FIRST_SHIFT) narrowed(low, limit);
    }
  }
};

INLINE u64 mixed(u64 z) {  // SplitMix64
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9, z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return z ^ z >> 31;
}

// One of probs and ids is null. N divides the vocabulary.
template <class T, int N>
__global__ void __launch_bounds__(1024) filter_or_sample(
    const T* logits, const float* temperatures, const int* top_k, const float* top_p,
    const float* min_p, float* probs, int* ids, int vocabulary, int capacity, u64 seed) {
  extern __shared__ u32 list[];  // [capacity], and as much again in a cluster
  __shared__ Exchange exchange;
  __shared__ u32 count;
  if (threadIdx.x == 0) count = 0;
  let_next_kernel_start();
  wait_for_previous_kernel();
  i64 origin = i64(blockIdx.x) * vocabulary;
  float temperature = temperatures[blockIdx.x], p = top_p[blockIdx.x], ratio = min_p[blockIdx.x];
  int k = top_k[blockIdx.x];
  bool has_k = k > 0 && k < vocabulary;
  Team team = {exchange};
  Row<T, N> row = {logits + origin, vocabulary, fminf(1.44269504f / temperature, 3e38f),
                   -__int_as_float(0x7f800000), 0, list, u32(capacity)};

  // Top-p alone needs the whole row's mass, which is summed under the thread's running peak.
  float mass = 0;
  row.for_each_own_vector(true, [&](int, const float (&x)[N]) {
    float earlier = row.peak;
#pragma unroll
    for (int i = 0; i < N; ++i) row.peak = fmaxf(row.peak, x[i]);
    if (has_k || p >= 1) return;
    if (row.peak > earlier) mass *= 2 * weight_of(row.key_of(earlier));
#pragma unroll
    for (int i = 0; i < N; ++i) mass += weight_of(row.key_of(x[i]));
  });
  float own_peak = row.peak;
  row.peak = value_of(team.highest(rank_of(own_peak)));
  row.best = row.key_of(own_peak);

  auto store = [&](bool reads, auto probability) {
    row.for_each_own_vector(reads, [&](int first, const float (&x)[N]) {
      Vector<float, N> own;
#pragma unroll
      for (int i = 0; i < N; ++i) own.at[i] = probability(first + i, x[i]);
      // As streaming stores, which leave the logits in L2.
      float* to = probs + origin + first;
      if constexpr (N == 4) __stcs(reinterpret_cast<float4*>(to), reinterpret_cast<float4&>(own));
      else __stcs(to, own.at[0]);
    });
  };

  if (!(temperature > 0) || isinf(row.peak)) {
    int first_peak = vocabulary - 1;
    if (own_peak == row.peak)
      row.for_each_own_vector(true, [&](int first, const float (&x)[N]) {
#pragma unroll
        for (int i = 0; i < N; ++i)
          if (x[i] == row.peak) first_peak = min(first_peak, first + i);
      });
    first_peak = -team.highest(-first_peak);
    if (probs) store(false, [&](int token, float) { return float(token == first_peak); });
    else if (threadIdx.x == 0 && blockIdx.y == 0) ids[blockIdx.x] = first_peak;
    return sync_team(team.blocks);
  }

  u32 limit = DEEPEST - 1;
  if (has_k) {
    // At least k tokens are as good as the kth of the threads' best.
    Bin bin = team.reaching(k, [&](u32* bins) {
      if (row.best <= limit) atomicAdd(bins + (row.best >> FIRST_SHIFT), 1);
    });
    limit = min(limit, (bin.number + 1 << FIRST_SHIFT) - 1);
    row.make_list(team, 0, limit, count);
    limit = row.reaching(team, k, limit, [](u32) { return 1; }, [](u32, u32) {});
  }
  const bool checks_draws = ids && !has_k && p >= 0.8f && p < 1;  // the first stands with chance p
  u64 own = mass * (2 * MASS_UNIT * weight_of(row.best));
  Sums sums = {};
  if (p < 1) {
    if (has_k) row.for_each_key(0, limit, [&](u32 key) { own += u64(MASS_UNIT * weight_of(key)); });
    sums = team.sum(own);
  }
  const float total = sums.all / MASS_UNIT;
  if (p < 1 && !checks_draws) {
    // Lighter tokens than this cannot make up 1 - p, even all together.
    limit = min(limit, key_at(1 - log2f((1 - p) * total / vocabulary)));
    if (!has_k) row.narrow(limit);
    const float to_units = 0x1p31f / total;
    limit = row.reaching(
        team, max(__float2uint_ru(p * 0x1p31f), 1u), limit,
        [&](u32 key) { return __float2uint_rn(to_units * weight_of(key)); },
        [&](u32 low, u32 high) { if (!has_k) row.make_list(team, low, high, count); });
  }
  if (ratio > 0) limit = min(limit, key_at(1 - log2f(fminf(ratio, 1))));

  // A draw stands if the better tokens fall short of top-p. If not, the next is among those.
  team.blocks = gridDim.y;
  int drawn = -1;
#pragma unroll 1
  for (u64 round = 0;; ++round) {
    if (round || !checks_draws || ratio > 0) {
      row.narrow(limit), mass = 0;
      row.for_each_token(0, limit, [&](int, u32 key) { mass += weight_of(key); });
      sums = team.sum(own = MASS_UNIT * mass);
    }
    if (probs || (round && sums.all / MASS_UNIT < p * total)) break;

    const u64 random = mixed(mixed(seed) + 0x9e3779b97f4a7c15 * (blockIdx.x + 1 + (round << 32)));
    int drawn_key = drawn = -1;
    if (u64 into = __umul64hi(random, sums.all) - sums.before; into < own) {
      const float target = into / MASS_UNIT;
      mass = 0;
      row.for_each_token(0, limit, [&](int token, u32 key) {
        const float weight = weight_of(key);
        if (mass <= target && weight > 0) drawn = token, drawn_key = key;
        mass += weight;
      });
    }
    if (!checks_draws || (drawn_key = team.highest(drawn_key)) == 0) break;
    limit = drawn_key - 1;
  }
  if (drawn >= 0) ids[blockIdx.x] = drawn;
  if (probs) {
    const float share = MASS_UNIT / sums.all;
    store(row.best <= limit, [&](int, float x) {
      const u32 key = row.key_of(x);
      return key <= limit ? share * weight_of(key) : 0;
    });
  }
  sync_team(team.blocks);  // no block leaves while another reads its shared memory
}
