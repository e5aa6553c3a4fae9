// `scaled_quant`: each group's peak, its scale, and its codes.
// compile-check: scaled_quant<BFloat16, 16>
// compile-check: scaled_quant<float, 1>
#include "../include/e4m3.cuh"
#include "../include/packed.cuh"
#include "../include/products16.cuh"

enum Target { E4M3, INT8, NVFP4, MXFP4 };

// Shifts in v's e2m1 code: to nearest even, saturating. Adding 2^22 times its binade leaves a
// value's steps in the last bits. Each binade adds two codes; the 1 cancels the exponent's bias.
INLINE u32 push_e2m1(u32 word, float v) {
  const float magnitude = fminf(fabsf(v), 6);
  const u32 binade = __float_as_uint(fmaxf(magnitude, 1)) & 0x7f800000;
  const u32 steps = __float_as_uint(fmaf(__uint_as_float(binade), 0x1p22f + 1, magnitude));
  word = __funnelshift_l(__float_as_uint(v), word, 1);
  return __funnelshift_l(steps + (binade >> 22) << 29, word, 3);
}

INLINE u32 up_to_power_of_two(float v) { return __float_as_uint(v) + 0x7fffff & 0x7f800000; }

template <class T, int V> INLINE float peak_of(Packed<T, V> packed) {
  float peak = 0;
  if constexpr (Packed<T, V>::PAIRED && TARGET_ARCH >= 86) {  // which compares two halves at once
    u32 both = 0;
    for (u32 pair : packed.units.at) {
      if constexpr (IS_HALF<T>) asm("max.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(both) : "r"(pair));
      else asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(both) : "r"(pair));
    }
    peak = fmaxf(fabsf(to_float(T{u16(both)})), fabsf(high_of_pair(T{}, both)));
  } else {
    for (float v : unpack(packed).at) peak = fmaxf(peak, fabsf(v));
  }
  return peak;
}

// Stores a group's scale, and returns what its values are multiplied by.
INLINE float choose_scale(float peak, int target, bool is_ceil, float global, void* scales, i64 at,
                          bool stores) {
  if (target == NVFP4) {
    const float wanted[4] = {global * peak / 6}, scale = round_to_e4m3(wanted[0]);
    if (stores) static_cast<u8*>(scales)[at] = pack_e4m3(wanted);
    return scale ? global / scale : 0;
  }
  if (target == MXFP4) {
    const int byte = is_ceil ? up_to_power_of_two(peak / 6) >> 23
                             : max(int(__float_as_uint(peak) >> 23) - 2, 0);
    if (stores) static_cast<u8*>(scales)[at] = min(byte, 254);
    return __uint_as_float(max(254 - byte, 0) << 23);
  }
  float scale = fmaxf(peak, 1e-10f) / (target == E4M3 ? E4M3_MAX : 127);
  if (is_ceil) scale = __uint_as_float(up_to_power_of_two(scale));
  if (stores) static_cast<float*>(scales)[at] = scale;
  return 1 / scale;
}

template <int V> INLINE void store_codes(u8* a, i64 at, const Vector<float, V>& x, float factor,
                                         int target) {
  float v[V < 4 ? 4 : V] = {};
  Vector<u32, (V + 3) / 4> words = {};
  for (int i = 0; i < V; ++i) v[i] = x.at[i] * factor;
  if (target == E4M3) {
    for (int i = 0; i < V; i += 4) words.at[i / 4] = pack_e4m3(v + i);
  } else if (target == INT8) {
    for (int i = 0; i < V; ++i) {  // none passes 127, and this sum's last byte is the rounded value
      const u32 sum = __float_as_uint(fmaf(x.at[i], factor, 0x1.8p23f));
      words.at[i / 4] = __byte_perm(words.at[i / 4], sum, 0x3210 + (4 - i % 4 << i % 4 * 4));
    }
  } else if constexpr (V > 1) {
    for (int i = V - 1; i >= 0; --i) words.at[i / 8] = push_e2m1(words.at[i / 8], v[i]);
    return store_vector(a + at / 2, reinterpret_cast<Vector<u8, V / 2>&>(words));
  }
  store_vector(a + at, reinterpret_cast<Vector<u8, V>&>(words));
}

// `lanes` threads take a group: a power of two within a warp, or the whole block. Each holds its
// first two vectors of V values, and reads any others twice.
template <class T, int V>
__global__ void __launch_bounds__(1024)
scaled_quant(const T* x, const float* global_scale, u8* a, void* scales, i64 groups, int group,
             int lanes, int target, int is_ceil) {
  __shared__ float peaks[32];
  let_next_kernel_start();
  const int lane = threadIdx.x % lanes;
  const i64 own = i64(blockIdx.x) * (blockDim.x / lanes) + threadIdx.x / lanes, start = own * group;
  const int first = lane * V, end = own < groups ? group : 0;
  const int second = first + lanes * V;
  auto load = [&](int i) {
    return i < end ? *reinterpret_cast<const Packed<T, V>*>(x + start + i) : Packed<T, V>{};
  };

  wait_for_previous_kernel();
  const float global = global_scale ? *global_scale : 1;
  auto held = load(first), next = load(second);
  float peak = peak_of(held);
  if (second < end) peak = fmaxf(peak, peak_of(next));
#pragma unroll 1
  for (int i = second + lanes * V; i < end; i += lanes * V) peak = fmaxf(peak, peak_of(load(i)));
  for (int step = min(lanes, 32) / 2; step; step /= 2)
    peak = fmaxf(peak, __shfl_xor_sync(ALL_LANES, peak, step));
  if (lanes > 32) {
    if (lane % 32 == 0) peaks[lane / 32] = peak;
    __syncthreads();
    peak = warp_max(lane % 32 < lanes / 32 ? peaks[lane % 32] : 0);
  }
  if (first >= end) return;

  const float factor = choose_scale(peak, target, is_ceil, global, scales, own, lane == 0);
#pragma unroll 1
  for (int i = first;; held = next, next = load(i + lanes * V)) {
    store_codes(a, start + i, unpack(held), factor, target);
    if ((i += lanes * V) >= end) return;
  }
}
