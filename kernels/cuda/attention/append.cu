// `kv_append`. A thread moves N elements of a token's keys, and N of its values.
// C is the caches' type: T, or u8 for e4m3.
//
// compile-check: append<BFloat16, u8, 8, 1>
// compile-check: append<Half, Half, 8, 8>
// compile-check: append<float, u8, 1, 1>
#include "../include/e4m3.cuh"
#include "../include/fast_math.cuh"
#include "../include/packed.cuh"

template <class C, class T, int N> INLINE void store(C* to, Packed<T, N> values, float factor) {
  if constexpr (sizeof(C) > 1) {
    store_packed(to, values);
  } else {
    float scaled[(N + 3) / 4 * 4] = {};
    Vector<u32, (N + 3) / 4> words;
#pragma unroll
    for (int i = 0; i < N; ++i) scaled[i] = unpack(values).at[i] * factor;
#pragma unroll
    for (int i = 0; i < N; i += 4) words.at[i / 4] = pack_e4m3(scaled + i);
    if constexpr (N == 1) *to = words.at[0];
    else store_vector(reinterpret_cast<u32*>(to), words);
  }
}

// The compiler would put off a plain load until the slot is known, and a volatile one misses L1.
INLINE float reciprocal_of(const float* scale) {
  float value;
  asm volatile("ld.relaxed.cta.global.f32 %0, [%1];" : "=f"(value) : "l"(scale) : "memory");
  return fast_reciprocal(value);
}

// The widths are a token's elements, over all heads. A block has TOKENS of them, and a piece of
// their columns. What is always read comes first: past 48 bytes, arguments cost 0.05 us.
template <class T, class C, int N, int TOKENS>
__global__ void append(const T* k, const T* v, const i64* slots, u32 k_width, u32 v_width,
                       C* k_cache, C* v_cache, const float* k_scale, const float* v_scale,
                       i64 tokens) {
  constexpr int ACROSS = 128 / TOKENS;  // threads of a token; append.py has this too
  const u64 token = u64(blockIdx.x) * TOKENS + (TOKENS > 1 ? threadIdx.x / ACROSS : 0);
  const u32 column = (blockIdx.y * ACROSS + threadIdx.x % ACROSS) * N;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (TOKENS > 1 && token >= tokens) return;

  const i64 slot = slots[token];
  Packed<T, N> key, value;
  if (column < k_width) key = load_packed<N>(k + (token * k_width + column));
  if (column < v_width) value = load_packed<N>(v + (token * v_width + column));
  float k_factor = 1, v_factor = 1;
  if constexpr (sizeof(C) == 1)
    k_factor = reciprocal_of(k_scale), v_factor = reciprocal_of(v_scale);
  if (slot < 0) return;
  if (column < k_width) store(k_cache + (slot * k_width + column), key, k_factor);
  if (column < v_width) store(v_cache + (slot * v_width + column), value, v_factor);
}
