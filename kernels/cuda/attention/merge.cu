// Joins parts [count, rows, width] by their lse: `merge_attention`, and the splits of the others.
// A thread loads N columns of AT_ONCE parts. When there are few rows, SHARERS threads divide the
// parts among them, so that all loads are in flight at once, and meet in shared memory.
//
// compile-check: merge<BFloat16, 8, 8, 32, 8>
// compile-check: merge<Half, 8, 2, 1, 128>
// compile-check: merge<float, 1, 4, 4, 32>
#include "../include/packed.cuh"
#include "scores.cuh"

// N columns of some parts, added up with weights e^(lse - peak). `total` is that of the weights.
template <int N> struct Sum {
  float peak, total;
  Vector<float, N> values;
};

template <int N, int COUNT> INLINE Sum<N> joined(const Sum<N> (&terms)[COUNT]) {
  Sum<N> sum{terms[0].peak};
#pragma unroll
  for (int i = 1; i < COUNT; ++i) sum.peak = fmaxf(sum.peak, terms[i].peak);
#pragma unroll
  for (const Sum<N>& term : terms) {
    const float weight = __expf(term.peak - baseline(sum.peak));
    sum.total += weight * term.total;
#pragma unroll
    for (int j = 0; j < N; ++j) sum.values.at[j] += weight * term.values.at[j];
  }
  return sum;
}

template <class T, int N>
INLINE void store(const Sum<N>& sum, T* out, float* lse, bool writes_lse) {
  const float factor = sum.total == 0 ? 0 : fast_reciprocal(sum.total);
  Vector<float, N> result;
#pragma unroll
  for (int j = 0; j < N; ++j) result.at[j] = sum.values.at[j] * factor;
  store_packed(out, pack<T>(result));
  if (writes_lse) *lse = sum.peak + __logf(sum.total);
}

// A row has `vectors` of N columns. A block has 2^shift of those, in as many rows as make ACROSS.
// An AT_ONCE of 2 promises exactly two parts. More than 48 bytes of arguments would cost 0.05 us.
template <class T, int N, int AT_ONCE, int SHARERS, int ACROSS>
__global__ void __launch_bounds__(ACROSS * SHARERS, 1)  // or loads are put off to save registers
    merge(const T* parts, const float* part_lse, T* out, float* lse, u32 rows, u32 vectors,
          int count, u32 shift) {
  auto find = [&](u32 place) {
    const u32 within = place >> shift;
    return uint2{blockIdx.y << shift | (place - (within << shift)),
                 blockIdx.x * (ACROSS >> shift) + within};
  };
  const int sharer = SHARERS > 1 ? threadIdx.x / ACROSS : 0, place = threadIdx.x % ACROSS;
  const auto [vector, row] = find(place);
  const bool exists = row < rows && vector < vectors;
  if (SHARERS == 1 && !exists) return;
  const u64 size = u64(rows) * vectors * N, at = (u64(row) * vectors + vector) * N;
  const float* level = settled(part_lse + (u64(sharer) * rows + row));
  const T* part = settled(parts + (sharer * size + at));
  let_next_kernel_start();
  wait_for_previous_kernel();

  auto next_parts = [&](int left) {
    Sum<N> terms[AT_ONCE];
    Packed<T, N> loaded[AT_ONCE] = {};
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i, level += u64(SHARERS) * rows, part += SHARERS * size) {
      terms[i] = {minus_infinity(), 1};
      if (i * SHARERS < left) terms[i].peak = *level, loaded[i] = load_packed<N>(part);
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const bool is_empty = terms[i].peak == minus_infinity();  // then it may hold NaN
      terms[i].values = unpack(is_empty ? Packed<T, N>{} : loaded[i]);
    }
    return joined(terms);
  };
  int left = AT_ONCE == 2 ? 2 : exists ? count - sharer : 0;
  Sum<N> sum = next_parts(left);
  if constexpr (AT_ONCE == 8)  // fewer are chosen only if they are all
    while ((left -= AT_ONCE * SHARERS) > 0) sum = joined({sum, next_parts(left)});

  if constexpr (SHARERS == 1) {
    store(sum, out + at, lse + row, lse && vector == 0);
  } else {
    // Each thread now takes OWN columns, or TEAM threads take one.
    constexpr int OWN = N > SHARERS ? N / SHARERS : 1, TEAM = SHARERS > N ? SHARERS / N : 1;
    extern __shared__ __align__(16) char shared[];  // merge.py has its size
    auto* values = reinterpret_cast<Vector<float, N>(*)[ACROSS + 1]>(shared);
    auto* weights = reinterpret_cast<float2(*)[ACROSS + 1]>(values + SHARERS);
    weights[sharer][place] = {sum.peak, sum.total};
    values[sharer][place] = sum.values;
    const u32 member = threadIdx.x % TEAM, column = threadIdx.x / TEAM * OWN;
    __syncthreads();
    Sum<OWN> terms[SHARERS / TEAM];
#pragma unroll
    for (int i = 0; i < SHARERS / TEAM; ++i) {
      const float2 weight = weights[i * TEAM + member][column / N];
      const float* own = values[i * TEAM + member][column / N].at + column % N;
      terms[i] = {weight.x, weight.y, load_vector<OWN>(own)};
    }
    Sum<OWN> all = joined(terms);
#pragma unroll
    for (int step = 1; step < TEAM; step *= 2) {
      auto other = [&](float value) { return __shfl_xor_sync(ALL_LANES, value, step); };
      all = joined({all, Sum<OWN>{other(all.peak), other(all.total), other(all.values.at[0])}});
    }
    const auto [vector, row] = find(column / N);
    const u32 first = vector * N + column % N;
    if (member == 0 && row < rows && vector < vectors)
      store(all, out + (u64(row) * vectors * N + first), lse + row, lse && first == 0);
  }
}
