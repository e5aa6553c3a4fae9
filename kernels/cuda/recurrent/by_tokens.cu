// The delta rule a token at a time, in float32. The state's columns are independent, so a block
// keeps ACROSS · N of them in registers. A thread has N columns of ROWS rows. Both products read
// the old state, so a token has one reduction:
//
//   u = beta (v - decay kᵀS)      out = decay qᵀS + (q·k) u      S = decay S + k u
//
// With N = 4, key_dim is a multiple of ROWS and value_dim of 4. N = 1 takes any.
//
// compile-check: by_tokens<BFloat16, 8, 4>
// compile-check: by_tokens<float, 16, 4>
// compile-check: by_tokens<Half, 16, 1>
#include "../include/addresses.cuh"
#include "../include/radix.cuh"
#include "../include/packed.cuh"
#include "delta_rule.cuh"

constexpr int WARPS = 4;
constexpr int ACROSS = 8;  // threads to a row, so that a warp moves whole lines

template <class T, int ROWS, int N> struct Token {
  Packed<T, ROWS> q, k;
  Packed<T, N> v;
  float g, beta;
};

// slabs: the blocks of one state. group: the value heads of a key head.
template <class T, int ROWS, int N>
__global__ void __launch_bounds__(32 * WARPS, sizeof(T) * ROWS <= 16 ? 5 : 2)
    by_tokens(Radix slabs, Radix heads, Radix group, DeltaRule<T> d) {
  // kᵀS, qᵀS, and then q·q, k·k and q·k. Tokens take the two places in turn.
  using Sums = Vector<float, 2 * N + 4 + N % 2 * 2>;
  __shared__ Sums of_warp[2][WARPS][ACROSS];
  let_next_kernel_start();
  u32 sequence = blockIdx.x;
  const int column = (slabs.take(sequence) * ACROSS + threadIdx.x % ACROSS) * N;
  const int head = heads.take(sequence), row = threadIdx.x / ACROSS * ROWS;
  u32 key_head = head;
  group.take(key_head);
  const bool has_column = column < d.value_dim;
  auto has_row = [&](int i) { return row + (N > 1 ? 0 : i) < d.key_dim; };
  wait_for_previous_kernel();
  const int start = d.offsets[sequence], end = d.offsets[sequence + 1], slot = d.slots[sequence];
  if ((slot < 0) | (end == start) | (end - start > d.few)) return;

  float* own = settled(d.state_of(slot, head) + i64(row) * d.value_dim + column);
  Vector<float, N> s[ROWS] = {};
#pragma unroll
  for (int i = 0; i < ROWS; ++i)
    if (has_column && has_row(i)) s[i] = load_vector<N>(own + i * d.value_dim);

  auto load = [&](i64 token) {
    const i64 keys = (token * d.key_heads + key_head) * d.key_dim + row;
    const i64 at = token * d.heads + head;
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
    Token<T, ROWS, N> next = {rows_of(d.q), rows_of(d.k), {}, d.g[at], d.beta[at]};
    if (has_column) next.v = load_packed<N>(d.v + at * d.value_dim + column);
    return next;
  };
  Token<T, ROWS, N> next = load(start);
#pragma unroll 1
  for (int token = start; token < end; ++token) {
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
    T* to = d.out + (i64(token) * d.heads + head) * d.value_dim + column;
    if (has_column && row == 0) store_packed(to, pack<T>(out));
  }
#pragma unroll
  for (int i = 0; i < ROWS; ++i)
    if (has_column && has_row(i)) store_vector(own + i * d.value_dim, s[i]);
}
