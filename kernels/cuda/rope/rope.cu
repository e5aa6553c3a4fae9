// Rotary embeddings of q and k in one launch, from positions (rope) or from tables (rope_apply).
//
// A thread turns N pairs of one head. In either mode it moves the same two vectors of N elements,
// one from each half of the turned part, so that neighbouring threads touch neighbouring memory:
//
//                 first vector    second vector
//   half          x0 x1 x2 x3     y0 y1 y2 y3
//   interleaved   x0 y0 x1 y1     xm ym xn yn      m = pairs / 2, n = m + 1
//
// compile-check: rope<BFloat16, 8>
// compile-check: rope<float, 1>
// compile-check: rope_apply<Half, 2>
#include "../include/addresses.cuh"
#include "../include/radix.cuh"
#include "../include/packed.cuh"

// Strides are in elements, and multiples of N. An output may be its input.
template <class T> struct Tensor {
  T* data;
  i64 sequence_stride, token_stride, head_stride;
};

template <class T> struct Rotation {
  Radix chunks, heads, tokens;  // a head's threads, and the heads of q and k together
  Tensor<T> q, k, q_out, k_out;
  u32 sequences, q_heads;
  u32 width, pairs;  // width / 2 and pairs are multiples of N
  u32 interleaved;
};

struct CosSin { float cos, sin; };

INLINE void turn(float& x, float& y, CosSin by) {
  const float turned_x = x * by.cos - y * by.sin;
  y = y * by.cos + x * by.sin;
  x = turned_x;
}

template <int N, class T> INLINE Vector<float, N> load_floats(const T* from) {
  return unpack(load_packed<N>(from));
}

// angles(sequence, token, pair, out) gives the CosSin of (N + 1) / 2 pairs from `pair` on.
template <class T, int N, class Angles> INLINE void rotate(Rotation<T> r, Angles angles) {
  u32 sequence = blockIdx.x * blockDim.x + threadIdx.x;
  const u32 start = r.chunks.take(sequence) * N;
  const u32 head = r.heads.take(sequence);  // counting q's, and then k's
  const u32 token = r.tokens.take(sequence);

  // Threads past the last pair copy the rest of the head, which they also split in two.
  const bool turns = start < r.pairs, adjacent = r.interleaved && N > 1;
  u32 first = turns ? start : r.pairs + start, gap = turns ? r.pairs : r.width / 2 - r.pairs;
  if (N == 1 && r.interleaved) first = 2 * start, gap = 1;
  auto first_in = [&](Tensor<T> q, Tensor<T> k) {
    const Tensor<T> tensor = head < r.q_heads ? q : k;
    const u32 own_head = head < r.q_heads ? head : head - r.q_heads;
    return settled(tensor.data + sequence * tensor.sequence_stride + token * tensor.token_stride +
                   own_head * tensor.head_stride + first);
  };
  T *source = first_in(r.q, r.k), *target = first_in(r.q_out, r.k_out);
  let_next_kernel_start();
  if (sequence >= r.sequences) return;
  wait_for_previous_kernel();

  // No branch parts these loads, so they share one trip to memory.
  const u32 pair = turns ? start : 0;
  CosSin by[N];
  angles(sequence, token, adjacent ? pair / 2 : pair, by);
  if constexpr (N > 1)
    angles(sequence, token, adjacent ? (r.pairs + pair) / 2 : pair + N / 2, by + N / 2);
  Vector<float, N> both[] = {load_floats<N>(source), load_floats<N>(source + gap)};

  auto value = [&](int i) -> float& { return both[i / N].at[i % N]; };
  if (turns && adjacent) {
#pragma unroll
    for (int i = 0; i < N; ++i) turn(value(2 * i), value(2 * i + 1), by[i]);
  } else if (turns) {
#pragma unroll
    for (int i = 0; i < N; ++i) turn(value(i), value(N + i), by[i]);
  }
  store_packed(target, pack<T>(both[0]));
  store_packed(target + gap, pack<T>(both[1]));
}

// positions [sequences, tokens]; rates [pairs], in 2^-64 of a turn for each position.
// An integer product drops whole turns exactly, so the fast sine only sees angles within ±π.
template <class T, int N>
__global__ void __launch_bounds__(256)
    rope(Rotation<T> r, const int* positions, const u64* rates, float gain) {
  constexpr int COUNT = (N + 1) / 2;
  constexpr float RADIANS_PER_STEP = 6.283185307179586 / 4294967296.0;
  rotate<T, N>(r, [&](u32 sequence, u32 token, u32 pair, CosSin* out) {
    const i64 position = positions[sequence * r.tokens.value + token];
    const auto rate = load_vector<COUNT>(rates + pair);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const float angle = int(position * rate.at[i] >> 32) * RADIANS_PER_STEP;
      out[i] = {gain * __cosf(angle), gain * __sinf(angle)};
    }
  });
}

// cos and sin [tokens, width], of which the first half is read.
template <class T, int N>
__global__ void __launch_bounds__(256)
    rope_apply(Rotation<T> r, const T* cos, const T* sin) {
  constexpr int COUNT = (N + 1) / 2;
  rotate<T, N>(r, [&](u32, u32 token, u32 pair, CosSin* out) {
    const i64 at = i64(token) * r.width + pair;
    const auto c = load_floats<COUNT>(cos + at), s = load_floats<COUNT>(sin + at);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) out[i] = {c.at[i], s.at[i]};
  });
}
