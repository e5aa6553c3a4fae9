// compile-check: cast_e4m3
#include "../include/e4m3.cuh"

// x [count] -> a [count], four elements a thread.
__global__ void cast_e4m3(const float* x, u8* a, i64 count) {
  i64 first = 4 * (i64(blockIdx.x) * blockDim.x + threadIdx.x);
  if (first + 4 <= count) {
    *reinterpret_cast<u32*>(a + first) = pack_e4m3(load_vector<4>(x + first).at);
    return;
  }
  for (i64 i = first; i < count; ++i) {
    float alone[4] = {x[i]};
    a[i] = pack_e4m3(alone);
  }
}
