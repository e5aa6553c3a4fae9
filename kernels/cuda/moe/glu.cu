// `glu`, over the tensors as flat arrays.
// compile-check: glu<BFloat16, 8, Gate::silu, true>
// compile-check: glu<float, 2, Gate::gelu, false>
#include "glu.cuh"
#include "../include/elementwise.cuh"

// IS_PLAIN: `glu` has its defaults. Applying those would take a third of the instructions.
template <class T, int V, Gate GATE, bool IS_PLAIN>
__global__ void __launch_bounds__(FLAT_THREADS)
    glu(const T* gate, const T* up, T* y, u64 size, Glu glu) {
  constexpr bool IS_PRECISE = sizeof(T) == 4;
  map_elements<V>(gate, up, y, size, [&](float g, float u) {
    return IS_PLAIN ? activated<GATE, IS_PRECISE>(g) * u : glu.apply<GATE, IS_PRECISE>(g, u);
  });
}
