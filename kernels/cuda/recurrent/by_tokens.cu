// The delta rule a token at a time, in float32. The state's columns are independent, so a warp
// keeps 4 · N of them in registers, and needs no other warp. Lane l has ROWS rows from
// ROWS · (l / 4) on, and N columns. Both products read the old state, so a token has one reduction:
//
//   u = beta (v - decay kᵀS)      out = decay qᵀS + (q·k) u      S = decay S + k u
//
// With N = 4, key_dim is a multiple of ROWS and value_dim of 4. N = 1 takes any.
//
// compile-check: by_tokens<BFloat16, 16, 4>
// compile-check: by_tokens<float, 32, 4>
// compile-check: by_tokens<Half, 32, 1>
#include "delta_rule.cuh"

template <class T, int ROWS, int N>
__global__ void __launch_bounds__(128) by_tokens(DeltaRule<T> d) {
  let_next_kernel_start();
  u32 lane = threadIdx.x % 32, slabs = (d.value_dim + 4 * N - 1) / (4 * N);
  u32 blocks = (slabs + blockDim.x / 32 - 1) / (blockDim.x / 32), pair = blockIdx.x / blocks;
  u32 slab = blockIdx.x % blocks * (blockDim.x / 32) + threadIdx.x / 32;
  int sequence = pair / d.heads, head = pair % d.heads, key_head = d.key_head_of(head);
  int row = lane / 4 * ROWS, column = (4 * slab + lane % 4) * N;
  bool has_column = column < d.value_dim;
  int rows = N > 1 ? (row < d.key_dim) * ROWS : d.key_dim - row;
  auto has_row = [&](int i) { return N > 1 ? rows > 0 : i < rows; };
  wait_for_previous_kernel();
  int start = d.offsets[sequence], end = d.offsets[sequence + 1], slot = d.slots[sequence];
  if (slot < 0 || end == start || end - start > d.few || slab >= slabs) return;

  float* own = d.state_of(slot, head) + i64(row) * d.value_dim + column;
  Vector<float, N> s[ROWS] = {};
#pragma unroll
  for (int i = 0; i < ROWS; ++i)
    if (has_column && has_row(i)) s[i] = load_vector<N>(own + i * d.value_dim);

  for (i64 token = start; token < end; ++token) {
    i64 keys = (token * d.key_heads + key_head) * d.key_dim + row, at = token * d.heads + head;
    Vector<T, ROWS> q = {}, k = {};
    if constexpr (N > 1) {
      if (rows) q = load_vector<ROWS>(d.q + keys), k = load_vector<ROWS>(d.k + keys);
    } else {
#pragma unroll
      for (int i = 0; i < ROWS; ++i)
        if (i < rows) q.at[i] = d.q[keys + i], k.at[i] = d.k[keys + i];
    }
    Vector<T, N> v = {}, out;
    if (has_column) v = load_vector<N>(d.v + at * d.value_dim + column);
    float decay = expf(d.g[at]), beta = d.beta[at];

    float qq = 0, kk = 0, qk = 0, qs[N] = {}, ks[N] = {};
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      float query = to_float(q.at[i]), key = to_float(k.at[i]);
      qq += query * query, kk += key * key, qk += query * key;
#pragma unroll
      for (int j = 0; j < N; ++j) qs[j] += query * s[i].at[j], ks[j] += key * s[i].at[j];
    }
    auto total = [](float part) { return sum_over_lanes<4, 16>(part); };
    float of_q = d.scale * d.reciprocal_norm(total(qq)), of_k = d.reciprocal_norm(total(kk));
    qk = total(qk);
#pragma unroll
    for (int j = 0; j < N; ++j) {
      float u = of_k * beta * (to_float(v.at[j]) - decay * (of_k * total(ks[j])));
      out.at[j] = from_float<T>(of_q * (decay * total(qs[j]) + qk * u));
#pragma unroll
      for (int i = 0; i < ROWS; ++i) s[i].at[j] = decay * s[i].at[j] + to_float(k.at[i]) * u;
    }
    if (has_column && lane < 4) store_vector(d.out + at * d.value_dim + column, out);
  }
#pragma unroll
  for (int i = 0; i < ROWS; ++i)
    if (has_column && has_row(i)) store_vector(own + i * d.value_dim, s[i]);
}
