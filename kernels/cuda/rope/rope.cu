// Rotary embeddings of q and k in one launch, from positions (rope) or from tables (rope_apply).
//
// A thread turns the same N pairs of H heads, which share their angles. In either mode it moves two
// vectors of N elements from each head, one from each half of the turned part, so that neighbouring
// threads touch neighbouring memory:
//
//                 first vector    second vector
//   half          x0 x1 x2 x3     y0 y1 y2 y3
//   interleaved   x0 y0 x1 y1     xm ym xn yn      m = pairs / 2, n = m + 1
//
// compile-check: rope<BFloat16, int, 4, 2, false, false>
// compile-check: rope<float, i64, 1, 1, true, true>
// compile-check: rope_apply<Half, int, 8, 1, true, false>
#include "../include/addresses.cuh"
#include "../include/radix.cuh"
#include "../include/packed.cuh"

constexpr int THREADS = 128;

// In elements, and multiples of N. Index is int if every offset fits one.
template <class Index> struct Strides {
  Index sequence, token, head;
};

// q or k. The target may be the source.
template <class T, class Index> struct Side {
  T *source, *target;
  Strides<Index> of_source, of_target;
};

// The last parameter, to keep the others together: each 64 bytes of them cost a cache miss.
template <class T, class Index> struct Sides {
  Side<T, Index> at[2];
};

struct Rotation {
  u32 threads, q_groups;
  u32 width, pairs;              // width / 2 and pairs are multiples of N
  Radix chunks, groups, tokens;  // a head's threads, and the groups of H heads of q and k together
};

struct CosSin { float cos, sin; };

INLINE void turn(float& x, float& y, CosSin by) {
  const float turned_x = x * by.cos - y * by.sin;
  y = y * by.cos + x * by.sin;
  x = turned_x;
}

// Radix::take for n under 2^32 - 1, which saves a third of its instructions.
INLINE u32 take(Radix radix, u32& n) {
  const u32 whole = n;
  n = __umul64hi(n + 1, radix.reciprocal);
  return whole - n * radix.value;
}

// angles(row, token, pair, out) gives the CosSin of one vector's pairs from `pair` on, where `row`
// counts the tokens of all sequences. IS_PARTIAL: only the first part of a head turns.
template <int N, int H, bool IS_INTERLEAVED, bool IS_PARTIAL, class T, class Index, class Angles>
INLINE void rotate(Rotation r, const Sides<T, Index>& sides, Angles angles) {
  let_next_kernel_start();
  u32 row = blockIdx.x * THREADS + threadIdx.x;
  if (row >= r.threads) return;
  const u32 start = take(r.chunks, row) * N, group = take(r.groups, row);
  u32 sequence = row;
  const u32 token = take(r.tokens, sequence);

  // Threads past the last pair copy the rest of the head, which they also split in two.
  constexpr bool ARE_ADJACENT = IS_INTERLEAVED && N > 1;
  const bool turns = !IS_PARTIAL || start < r.pairs;
  u32 first = turns ? start : r.pairs + start, gap = turns ? r.pairs : r.width / 2 - r.pairs;
  if (N == 1 && IS_INTERLEAVED) first = 2 * start, gap = 1;

  const u32 pair = turns ? start : 0;
  CosSin by[N];
  angles(row, token, ARE_ADJACENT ? pair / 2 : pair, by);
  if constexpr (ARE_ADJACENT) angles(row, token, (r.pairs + pair) / 2, by + N / 2);

  const bool is_k = group >= r.q_groups;
  const u32 head = (is_k ? group - r.q_groups : group) * H;
  const Side<T, Index>& side = sides.at[is_k];
  auto first_in = [&](T* tensor, Strides<Index> by, int h) {
    const Index offset = sequence * by.sequence + token * by.token + (head + h) * by.head + first;
    return settled(tensor + offset);
  };
  Packed<T, N> halves[H][2];
  T* targets[H];
#pragma unroll
  for (int h = 0; h < H; ++h) {
    const T* from = first_in(side.source, side.of_source, h);
    halves[h][0] = load_packed<N>(from), halves[h][1] = load_packed<N>(from + gap);
  }
#pragma unroll
  for (int h = 0; h < H; ++h) targets[h] = first_in(side.target, side.of_target, h);

#pragma unroll
  for (int h = 0; h < H; ++h) {
    Vector<float, N> both[] = {unpack(halves[h][0]), unpack(halves[h][1])};
    auto value = [&](int i) -> float& { return both[i / N].at[i % N]; };
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (turns && ARE_ADJACENT) turn(value(2 * i), value(2 * i + 1), by[i]);
      else if (turns) turn(value(i), value(N + i), by[i]);
    store_packed(targets[h], pack<T>(both[0]));
    store_packed(targets[h] + gap, pack<T>(both[1]));
  }
}

// positions [sequences, tokens]; rates [pairs], in 2^-64 of a turn for each position.
// An integer product drops whole turns exactly, so the fast sine only sees angles within ±π.
template <class T, class Index, int N, int H, bool IS_INTERLEAVED, bool IS_PARTIAL>
__global__ void __launch_bounds__(THREADS)
    rope(Rotation r, const int* positions, const u64* rates, float gain,
         const __grid_constant__ Sides<T, Index> sides) {
  constexpr int COUNT = IS_INTERLEAVED ? (N + 1) / 2 : N;
  constexpr float RADIANS_PER_STEP = 6.283185307179586 / 4294967296.0;
  rotate<N, H, IS_INTERLEAVED, IS_PARTIAL>(r, sides, [&](u32 row, u32, u32 pair, CosSin* out) {
    const i64 position = positions[row];
    const auto rate = load_vector<COUNT>(rates + pair);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const float angle = int(position * rate.at[i] >> 32) * RADIANS_PER_STEP;
      out[i] = {gain * __cosf(angle), gain * __sinf(angle)};
    }
  });
}

// cos and sin [tokens, width], of which the first half is read.
template <class T, class Index, int N, int H, bool IS_INTERLEAVED, bool IS_PARTIAL>
__global__ void __launch_bounds__(THREADS)
    rope_apply(Rotation r, const T* cos, const T* sin,
               const __grid_constant__ Sides<T, Index> sides) {
  constexpr int COUNT = IS_INTERLEAVED ? (N + 1) / 2 : N;
  rotate<N, H, IS_INTERLEAVED, IS_PARTIAL>(r, sides, [&](u32, u32 token, u32 pair, CosSin* out) {
    const u64 at = u64(token) * r.width + pair;
    const auto c = unpack(load_packed<COUNT>(cos + at)), s = unpack(load_packed<COUNT>(sin + at));
#pragma unroll
    for (int i = 0; i < COUNT; ++i) out[i] = {c.at[i], s.at[i]};
  });
}
