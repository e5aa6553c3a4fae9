// The delta rule a token at a time, in float32. The state's columns are independent, so a block
// keeps ACROSS · N of them in registers. A thread has N columns of ROWS rows. Both products read
// the old state, so a token has one reduction:
//
//   u = beta (v - decay kᵀS)      out = decay qᵀS + (q·k) u      S = decay S + k u
//
// With N = 4, key_dim is a multiple of ROWS and value_dim of 4. N = 1 takes any.
//
// compile-check: by_tokens<BFloat16, 8, 4, 8>
// compile-check: by_tokens<float, 16, 4, 16>
// compile-check: by_tokens<Half, 16, 1, 8>
#include "../include/addresses.cuh"
#include "../include/radix.cuh"
#include "../include/packed.cuh"
#include "delta_rule.cuh"

constexpr int WARPS = 4;

template <class T, int ROWS, int N> struct Token {
  Packed<T, ROWS> q, k;
  Packed<T, N> v;
  float g, beta;
};

// The grid is [heads · slabs, sequences from `first`]. slabs: the blocks of one state. group: the
// value heads of a key head.
template <class T, int ROWS, int N, int ACROSS>
__global__ void __launch_bounds__(32 * WARPS, sizeof(T) > 2 || N == 1 ? 2 : ROWS == 8 ? 4 : 3)
    by_tokens(u32 first, Radix slabs, Radix group, DeltaRule<T> d) {
  // kᵀS, qᵀS, and then q·q, k·k and q·k. Tokens take the two places in turn.
  using Sums = Vector<float, 2 * N + 4 + N % 2 * 2>;
  __shared__ Sums of_warp[2][WARPS][ACROSS];
  const u32 sequence = first + blockIdx.y;
  const int start = d.offsets[sequence], end = (d.offsets + sequence)[1], slot = d.slots[sequence];
  u32 head = blockIdx.x;
  const u32 column = (slabs.take(head) * ACROSS + threadIdx.x % ACROSS) * N;
  const u32 row = threadIdx.x / ACROSS * ROWS, height = d.key_dim, width = d.value_dim;
  u32 key_head = head;
  group.take(key_head);
  const bool has_column = column < width;
  auto has_row = [&](int i) { return row + (N > 1 ? 0 : i) < height; };
  // What an address has besides the slot or the token is worked out while those come.
  const u32 keys_pitch = d.key_heads * height, first_key = key_head * height + row;
  const u32 values_pitch = d.heads * width, first_value = head * width + column;
  float* own = settled(d.state + u64(head * height + row) * width + column);
  const T *own_q = settled(d.q + first_key), *own_k = settled(d.k + first_key);
  const T* own_v = settled(d.v + first_value);
  const float *own_g = settled(d.g + head), *own_beta = settled(d.beta + head);
  if ((slot < 0) | (end == start) | (end - start > d.few)) return;

  own += u64(u32(slot)) * values_pitch * height;
  Vector<float, N> s[ROWS] = {};
#pragma unroll
  for (int i = 0; i < ROWS; ++i)
    if (has_column && has_row(i)) s[i] = load_vector<N>(own + u64(width) * i);

  auto load = [&](u32 token) {
    const u64 keys = u64(token) * keys_pitch, at = u64(token) * u32(d.heads);
    auto rows_of = [&](const T* from) {
      Packed<T, ROWS> packed = {};
      if constexpr (N > 1) {
        if (has_row(0)) packed = load_packed<ROWS>(from + keys);
      } else {
        Vector<T, ROWS> each = {};
#pragma unroll
        for (int i = 0; i < ROWS; ++i)
          if (has_row(i)) each.at[i] = from[keys + i];
        memcpy(&packed, &each, sizeof each);
      }
      return packed;
    };
    Token<T, ROWS, N> next = {rows_of(own_q), rows_of(own_k), {}, own_g[at], own_beta[at]};
    if (has_column) next.v = load_packed<N>(own_v + u64(token) * values_pitch);
    return next;
  };
  Token<T, ROWS, N> next = load(start);
#pragma unroll 1
  for (u32 token = start; token < end; ++token) {
    const Token<T, ROWS, N> now = next;
    if (token + 1 < end) next = load(token + 1);
    const Vector<float, ROWS> q = unpack(now.q), k = unpack(now.k);
    Sums sums = {};
    float *ks = sums.at, *qs = ks + N, &qq = qs[N], &kk = qs[N + 1], &qk = qs[N + 2];
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      qq += q.at[i] * q.at[i], kk += k.at[i] * k.at[i], qk += q.at[i] * k.at[i];
#pragma unroll
      for (int j = 0; j < N; ++j) qs[j] += q.at[i] * s[i].at[j], ks[j] += k.at[i] * s[i].at[j];
    }
#pragma unroll
    for (int i = 0; i < 2 * N + 3; ++i) sums.at[i] = sum_over_lanes<ACROSS, 16>(sums.at[i]);
    auto& parts = of_warp[token & 1];
    if (threadIdx.x % 32 < ACROSS) parts[threadIdx.x / 32][threadIdx.x % ACROSS] = sums;
    __syncthreads();
    sums = parts[0][threadIdx.x % ACROSS];
#pragma unroll
    for (int warp = 1; warp < WARPS; ++warp) {
      const Sums part = parts[warp][threadIdx.x % ACROSS];
#pragma unroll
      for (int i = 0; i < 2 * N + 3; ++i) sums.at[i] += part.at[i];
    }

    const float of_q = d.scale * d.reciprocal_norm(qq), of_k = d.reciprocal_norm(kk);
    const float decay = expf(now.g);
    Vector<float, N> out;
#pragma unroll
    for (int j = 0; j < N; ++j) {
      const float u = of_k * now.beta * (unpack(now.v).at[j] - decay * (of_k * ks[j]));
      out.at[j] = of_q * (decay * qs[j] + qk * u);
#pragma unroll
      for (int i = 0; i < ROWS; ++i) s[i].at[j] = decay * s[i].at[j] + k.at[i] * u;
    }
    T* to = d.out + (u64(token) * values_pitch + first_value);
    if (has_column && row == 0) store_packed(to, pack<T>(out));
  }
#pragma unroll
  for (int i = 0; i < ROWS; ++i)
    if (has_column && has_row(i)) store_vector(own + u64(width) * i, s[i]);
}
