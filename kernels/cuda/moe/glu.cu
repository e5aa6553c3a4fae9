// `glu`, over the tensors as flat arrays.
// compile-check: glu<BFloat16, 8, Gate::silu>
// compile-check: glu<float, 4, Gate::gelu>
#include "glu.cuh"
#include "../include/elementwise.cuh"

template <class T, int V, Gate GATE>
__global__ void __launch_bounds__(256)
glu(const T* gate, const T* up, T* y, i64 size, Glu glu) {
  map_elements<V>(gate, up, y, size,
                  [&](float g, float u) { return glu.apply<GATE, sizeof(T) == 4>(g, u); });
}
