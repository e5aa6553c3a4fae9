// `scaled_quant`: each group's peak, its scale, and its codes.
// compile-check: scaled_quant<BFloat16, NVFP4, 16, 1, 1, false>
// compile-check: scaled_quant<Half, INT8, 8, 4, 0, true>
// compile-check: scaled_quant<float, E4M3, 1, 0, 0, false>
#include "../include/e4m3.cuh"
#include "../include/fast_math.cuh"
#include "../include/lanes.cuh"
#include "../include/packed.cuh"
#include "../include/products16.cuh"

enum Target { E4M3, INT8, NVFP4, MXFP4 };
template <Target TARGET> constexpr int CODES_IN_A_BYTE = TARGET >= NVFP4 ? 2 : 1;

// Shifts in the e2m1 code of x · factor: to nearest even, saturating. The code climbs by four up to
// a size of 2, by two more up to 4, and by one up to 6. Adding 2^23 leaves it in the last bits.
// These products run at twice the rate of integer and comparing instructions.
INLINE u32 push_e2m1(u32 word, float x, float factor) {
  auto ramp = [&](float from) {
    float share;
    asm("fma.rn.ftz.sat.f32 %0, %1, %2, %3;"
        : "=f"(share) : "f"(fabsf(x)), "f"(0.5f * factor), "f"(-0.5f * from));
    return share;
  };
  const float code = fmaf(ramp(2), 2, fmaf(ramp(0), 4, 0x1p23f)) + ramp(4);
  word = __funnelshift_l(__float_as_uint(x), word, 1);
  return __funnelshift_l(__float_as_uint(code) << 29, word, 3);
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

// Peaks are neither negative nor NaN, so their bits are in their order.
template <int LANES> INLINE float highest_peak(float peak) {
  return LANES == 32 ? __int_as_float(warp_highest(__float_as_int(peak))) : max_lanes(peak, LANES);
}

// Stores a group's scale, and returns what its values are multiplied by.
template <Target TARGET>
INLINE float choose_scale(float peak, bool is_ceil, float global, void* scales, i64 at,
                          bool stores) {
  if (TARGET == NVFP4) {
    const float wanted[4] = {global * peak * (1.0f / 6)}, scale = round_to_e4m3(wanted[0]);
    if (stores) static_cast<u8*>(scales)[at] = pack_e4m3(wanted);
    return scale ? global * fast_reciprocal(scale) : 0;
  }
  if (TARGET == MXFP4) {
    const int byte = is_ceil ? up_to_power_of_two(peak / 6) >> 23
                             : max(int(__float_as_uint(peak) >> 23) - 2, 0);
    if (stores) static_cast<u8*>(scales)[at] = min(byte, 254);
    return __uint_as_float(max(254 - byte, 0) << 23);
  }
  // Newton's step makes the quotient exact where it can be, as is_ceil needs.
  constexpr float MOST = TARGET == E4M3 ? E4M3_MAX : 127;
  peak = fmaxf(peak, 1e-10f);
  float scale = peak * (1 / MOST);
  scale = fmaf(fmaf(scale, -MOST, peak), 1 / MOST, scale);
  if (is_ceil) scale = __uint_as_float(up_to_power_of_two(scale));
  if (stores) static_cast<float*>(scales)[at] = scale;
  return fast_reciprocal(scale);
}

template <Target TARGET, int V>
INLINE void store_codes(u8* to, const Vector<float, V>& x, float factor) {
  Vector<u32, (V + 3) / 4> words = {};
  if (TARGET == E4M3) {
    float v[V < 4 ? 4 : V] = {};
    for (int i = 0; i < V; ++i) v[i] = x.at[i] * factor;
    for (int i = 0; i < V; i += 4) words.at[i / 4] = pack_e4m3(v + i);
  } else if (TARGET == INT8) {
    for (int i = 0; i < V; ++i) {  // none passes 127, and this sum's last byte is the rounded value
      const u32 sum = __float_as_uint(fmaf(x.at[i], factor, 0x1.8p23f));
      words.at[i / 4] =
          i % 4 ? __byte_perm(words.at[i / 4], sum, 0x3210 + (4 - i % 4 << i % 4 * 4)) : sum;
    }
  } else {
    for (int i = V - 1; i >= 0; --i) words.at[i / 8] = push_e2m1(words.at[i / 8], x.at[i], factor);
  }
  constexpr int BYTES = V / CODES_IN_A_BYTE<TARGET>;
  if constexpr (BYTES == 1) *to = words.at[0];
  else if constexpr (BYTES == 2) *reinterpret_cast<u16*>(to) = words.at[0];
  else store_vector(reinterpret_cast<u32*>(to), reinterpret_cast<Vector<u32, BYTES / 4>&>(words));
}

// LANES lanes of a warp take a group, or with LANES = 0 a block. Each holds N vectors of V values,
// or with N = 0 reads any number twice.
// SPREAD: N blocks each find the group's peak, and make the codes of one vector a thread.
template <class T, Target TARGET, int V, int N, int LANES, bool SPREAD>
__global__ void __launch_bounds__(1024)
scaled_quant(const T* x, const float* global_scale, u8* a, void* scales, u64 groups, u32 group,
             int is_ceil) {
  const u32 lanes = LANES ? LANES : blockDim.x, lane = LANES ? threadIdx.x % lanes : threadIdx.x;
  const u64 own = LANES ? u64(blockIdx.x) * (blockDim.x / lanes) + threadIdx.x / lanes : blockIdx.x;
  const u32 end = !LANES || own < groups ? group : 0;
  x += own * group, a += own * (group / CODES_IN_A_BYTE<TARGET>);
  auto column = [&](u32 i) {
    if constexpr (SPREAD) i = (i + blockIdx.y) % N;
    return (i * lanes + lane) * V;
  };

  Packed<T, V> held[N ? N : 1] = {};
#pragma unroll
  for (int i = 0; i < N; ++i)
    if (column(i) < end) held[i] = load_packed<V>(x + column(i));
  const float global = TARGET == NVFP4 && global_scale ? *global_scale : 1;
  float peak = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) peak = fmaxf(peak, peak_of(held[i]));
  for (u32 i = 0; !N && column(i) < end; ++i)
    peak = fmaxf(peak, peak_of(load_packed<V>(x + column(i))));
  peak = highest_peak<LANES ? LANES : 32>(peak);
  if constexpr (!LANES) {
    __shared__ float of_warp[32];
    if (lane % 32 == 0) of_warp[lane / 32] = peak;
    __syncthreads();
    peak = highest_peak<32>(of_warp[min(lane % 32, lanes / 32 - 1)]);
  }

  const bool is_first = column(0) == 0 && (!LANES || end);
  const float factor = choose_scale<TARGET>(peak, is_ceil, global, scales, own, is_first);
  auto store = [&](u32 i, Packed<T, V> vector) {
    store_codes<TARGET>(a + column(i) / CODES_IN_A_BYTE<TARGET>, unpack(vector), factor);
  };
#pragma unroll
  for (int i = 0; i < (SPREAD ? 1 : N); ++i)
    if (column(i) < end) store(i, held[i]);
  for (u32 i = 0; !N && column(i) < end; ++i) store(i, load_packed<V>(x + column(i)));
}
