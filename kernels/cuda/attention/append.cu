// `kv_append`. A thread moves N elements of a token's keys, and N of its values.
// C is the caches' type: T, or u8 for e4m3.
//
// compile-check: append<BFloat16, u8, 8>
// compile-check: append<Half, Half, 8>
// compile-check: append<float, u8, 1>
#include "../include/e4m3.cuh"

template <class C, class T, int N>
INLINE Vector<C, N> stored(Vector<T, N> values, const float* scale) {
  if constexpr (sizeof(C) > 1) {
    return values;
  } else {
    float scaled[(N + 3) / 4 * 4] = {};
    u32 words[(N + 3) / 4];
#pragma unroll
    for (int i = 0; i < N; ++i) scaled[i] = to_float(values.at[i]) / *scale;
#pragma unroll
    for (int i = 0; i < N; i += 4) words[i / 4] = pack_e4m3(scaled + i);
    Vector<C, N> bytes;
    memcpy(&bytes, words, N);
    return bytes;
  }
}

// The widths are a token's elements, over all heads.
template <class T, class C, int N>
__global__ void append(const T* k, const T* v, const i64* slots, const float* k_scale,
                       const float* v_scale, C* k_cache, C* v_cache, i64 tokens, int k_width,
                       int v_width) {
  const u64 vector = u64(blockIdx.x) * blockDim.x + threadIdx.x;
  const u32 vectors = max(k_width, v_width) / N;
  const i64 token = vector >> 32 ? vector / vectors : u32(vector) / vectors;
  const int column = (vector - token * vectors) * N;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (token >= tokens) return;

  const i64 slot = slots[token];
  Vector<T, N> key, value;
  if (column < k_width) key = load_vector<N>(k + token * k_width + column);
  if (column < v_width) value = load_vector<N>(v + token * v_width + column);
  if (slot < 0) return;
  if (column < k_width) store_vector(k_cache + slot * k_width + column, stored<C>(key, k_scale));
  if (column < v_width) store_vector(v_cache + slot * v_width + column, stored<C>(value, v_scale));
}
