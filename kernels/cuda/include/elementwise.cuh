// What the kernels that go over flat arrays share.
#pragma once
#include "packed.cuh"

// y[i] = apply(a[i], b[i]), where b may be a. A thread takes V elements, and the last what is left.
template <int V, class T, class Apply>
INLINE void map_elements(const T* a, const T* b, T* y, i64 size, Apply apply) {
  let_next_kernel_start();
  const i64 first = (i64(blockIdx.x) * blockDim.x + threadIdx.x) * V;
  wait_for_previous_kernel();
  if (first + V <= size) {
    auto values = unpack(load_packed<V>(a + first));
    const auto others = unpack(load_packed<V>(b + first));
#pragma unroll
    for (int i = 0; i < V; ++i) values.at[i] = apply(values.at[i], others.at[i]);
    store_packed(y + first, pack<T>(values));
  } else {
#pragma unroll 1
    for (i64 i = first; i < size; ++i) y[i] = from_float<T>(apply(to_float(a[i]), to_float(b[i])));
  }
}
