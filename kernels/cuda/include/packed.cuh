// Vectors of f32, f16 or bf16, and their conversion to and from floats.
#pragma once
#include "common.cuh"

// V elements as they lie in memory. 16-bit ones stay in pairs, or each would take a register.
template <class T, int V> struct Packed {
  static constexpr bool PAIRED = sizeof(T) == 2 && V > 1;
  template <bool, class = void> struct Unit { using type = T; };
  template <class Void> struct Unit<true, Void> { using type = u32; };
  Vector<typename Unit<PAIRED>::type, PAIRED ? V / 2 : V> units;
};

template <int V, class T> INLINE Packed<T, V> load_packed(const T* from) {
  return *reinterpret_cast<const Packed<T, V>*>(from);
}
template <int V, class T> INLINE void store_packed(T* to, Packed<T, V> packed) {
  *reinterpret_cast<Packed<T, V>*>(to) = packed;
}

INLINE u32 pack_pair(Half, float low, float high) { return pack_half2(low, high); }
INLINE u32 pack_pair(BFloat16, float low, float high) { return pack_bfloat2(low, high); }
INLINE float high_of_pair(Half, u32 pair) { return to_float(Half{u16(pair >> 16)}); }
INLINE float high_of_pair(BFloat16, u32 pair) { return __uint_as_float(pair & 0xffff0000); }

template <class T, int V> INLINE Vector<float, V> unpack(Packed<T, V> packed) {
  Vector<float, V> floats;
#pragma unroll
  for (int j = 0; j < V; ++j) {
    if constexpr (Packed<T, V>::PAIRED) {
      u32 pair = packed.units.at[j / 2];
      floats.at[j] = j % 2 ? high_of_pair(T{}, pair) : to_float(T{u16(pair)});
    } else {
      floats.at[j] = to_float(packed.units.at[j]);
    }
  }
  return floats;
}

template <class T, int V> INLINE Packed<T, V> pack(Vector<float, V> floats) {
  Packed<T, V> packed;
#pragma unroll
  for (int j = 0; j < V; ++j) {
    if constexpr (!Packed<T, V>::PAIRED) packed.units.at[j] = from_float<T>(floats.at[j]);
    else if (j % 2) packed.units.at[j / 2] = pack_pair(T{}, floats.at[j - 1], floats.at[j]);
  }
  return packed;
}
