// `glu`, over the tensors as flat arrays.
// compile-check: glu<BFloat16, 8, Gate::silu>
// compile-check: glu<float, 4, Gate::gelu>
#include "glu.cuh"
#include "../include/packed.cuh"

// A thread takes V elements, and the last one what is left.
template <class T, int V, Gate GATE>
__global__ void __launch_bounds__(256)
glu(const T* gate, const T* up, T* y, i64 size, Glu glu) {
  using Own = Packed<T, V>;
  let_next_kernel_start();
  const i64 first = (i64(blockIdx.x) * blockDim.x + threadIdx.x) * V;
  auto apply = [&](float g, float u) { return glu.apply<GATE, sizeof(T) == 4>(g, u); };
  wait_for_previous_kernel();
  if (first + V <= size) {
    auto values = unpack(*reinterpret_cast<const Own*>(gate + first));
    const auto ups = unpack(*reinterpret_cast<const Own*>(up + first));
#pragma unroll
    for (int i = 0; i < V; ++i) values.at[i] = apply(values.at[i], ups.at[i]);
    *reinterpret_cast<Own*>(y + first) = pack<T>(values);
  } else {
#pragma unroll 1
    for (i64 i = first; i < size; ++i)
      y[i] = from_float<T>(apply(to_float(gate[i]), to_float(up[i])));
  }
}
