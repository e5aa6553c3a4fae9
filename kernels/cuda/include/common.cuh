// What every kernel shares. No toolkit header is included: NVRTC alone suffices, and is quick.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define INLINE __device__ __forceinline__

// Code tests TARGET_ARCH, not __CUDA_ARCH__, so that a new GPU can also run an old one's path.
#ifndef TARGET_ARCH
#define TARGET_ARCH (__CUDA_ARCH__ / 10)
#endif

constexpr u32 ALL_LANES = 0xffffffffu;

struct Half { u16 bits; };
struct BFloat16 { u16 bits; };

INLINE float to_float(float v) { return v; }
INLINE float to_float(BFloat16 v) { return __uint_as_float(u32(v.bits) << 16); }
INLINE float to_float(Half v) {
  float f;
  asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(v.bits));
  return f;
}

// Two floats rounded to nearest even, `low` in the low half.
INLINE u32 pack_half2(float low, float high) {
  u32 pair;
#if TARGET_ARCH >= 80
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
  asm("{ .reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b}; }"
      : "=r"(pair) : "f"(low), "f"(high));
#endif
  return pair;
}

INLINE u32 pack_bfloat2(float low, float high) {
#if TARGET_ARCH >= 80
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
#else
  auto round = [](float v) {
    u32 bits = __float_as_uint(v);
    return v != v ? 0x7fffu : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
#endif
}

INLINE u32 fma_half2(u32 a, u32 b, u32 c) {
  u32 d;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}

template <class T> INLINE T from_float(float v);
template <> INLINE float from_float<float>(float v) { return v; }
template <> INLINE Half from_float<Half>(float v) { return {u16(pack_half2(v, 0))}; }
template <> INLINE BFloat16 from_float<BFloat16>(float v) { return {u16(pack_bfloat2(v, 0))}; }

// N elements that move in one access of up to 16 bytes.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T at[N];
};
template <int N, class T> INLINE Vector<T, N> load_vector(const T* from) {
  return *reinterpret_cast<const Vector<T, N>*>(from);
}
template <int N, class T> INLINE void store_vector(T* to, Vector<T, N> vector) {
  *reinterpret_cast<Vector<T, N>*>(to) = vector;
}

// Every lane gets the same bits.
INLINE float warp_sum(float v) {
  for (int step = 16; step; step /= 2) v += __shfl_xor_sync(ALL_LANES, v, step);
  return v;
}
INLINE float warp_max(float v) {
  for (int step = 16; step; step /= 2) v = fmaxf(v, __shfl_xor_sync(ALL_LANES, v, step));
  return v;
}

// Tells the compiler that all lanes agree, which keeps addresses and loops off the vector units.
template <class T> INLINE T uniform(T value) { return __shfl_sync(ALL_LANES, value, 0); }

INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// For kernels launched with overlap=True. Waiting also makes the previous kernel's writes visible.
INLINE void wait_for_previous_kernel() {
#if TARGET_ARCH >= 90
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
INLINE void let_next_kernel_start() {
#if TARGET_ARCH >= 90
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
