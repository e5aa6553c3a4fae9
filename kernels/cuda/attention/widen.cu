// Copies each sequence's e4m3 keys and values out of their pages, as T and without their scales.
// A long prompt reads every key many times, and need then not convert it each time.
// A warp has one key of the sequence blockIdx.y, which becomes that page of the copy.
//
// compile-check: widen<BFloat16>
#include "../include/products16.cuh"
#include "work.cuh"

constexpr int WARPS = 4;

template <class T>
INLINE void widen_token(T* __restrict__ to, i64 token, const void* __restrict__ from, i64 source,
                        int width) {
#pragma unroll 4
  for (int i = 8 * lane_index(); i < width; i += 8 * 32) {
    uint2 bytes =
        *reinterpret_cast<const uint2*>(static_cast<const u8*>(from) + source * width + i);
    uint2 low = widen_e4m3<T>(bytes.x), high = widen_e4m3<T>(bytes.y);
    *reinterpret_cast<uint4*>(to + token * width + i) = {low.x, low.y, high.x, high.y};
  }
}

template <class T>
__global__ void __launch_bounds__(32 * WARPS)
    widen(const __grid_constant__ Problem p, T* k, T* v, int* page_table, int page) {
  const int sequence = blockIdx.y, key = blockIdx.x * WARPS + threadIdx.x / 32;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (key == 0 && lane_index() == 0) page_table[sequence] = sequence;
  const int token = Work{}.token(p, key, page_of(p, sequence, key));
  if (key >= p.kv_ends[sequence]) return;
  widen_token(k, i64(sequence) * page + key, p.k, token, p.kv_heads * p.dim);
  widen_token(v, i64(sequence) * page + key, p.v, token, p.kv_heads * p.value_dim);
}
