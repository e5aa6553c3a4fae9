// What the kernels that go over flat arrays share.
#pragma once
#include "packed.cuh"

constexpr int FLAT_THREADS = 256;  // a constant, since reading blockDim delays the first load

INLINE u64 thread_in_grid() { return u64(blockIdx.x) * FLAT_THREADS + threadIdx.x; }

// y[i] = apply(a[i], b[i]), where b may be a. A thread takes V elements, and the last what is left.
template <int V, class T, class Apply>
INLINE void map_elements(const T* a, const T* b, T* y, u64 size, Apply apply) {
  auto map = [&](u64 first, auto floats) {
    constexpr int COUNT = sizeof floats / 4;
    floats = unpack(load_packed<COUNT>(a + first));
    const auto others = unpack(load_packed<COUNT>(b + first));
#pragma unroll
    for (int i = 0; i < COUNT; ++i) floats.at[i] = apply(floats.at[i], others.at[i]);
    store_packed(y + first, pack<T>(floats));
  };
  let_next_kernel_start();
  const u64 first = thread_in_grid() * V;
  if (first + V <= size) {
    map(first, Vector<float, V>{});
  } else {
#pragma unroll 1
    for (u64 i = first; i < size; ++i) map(i, Vector<float, 1>{});
  }
}
