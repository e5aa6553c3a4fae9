// Splits a thread's number into coordinates. A plain division would delay a short kernel.
#pragma once
#include "common.cuh"

// The size of one axis. It is exact for numbers whose product with that is under 2^64.
struct Radix {
  u64 reciprocal;  // (2^64 - 1) / value
  u32 value;

  // Returns n's last digit, and leaves the others in n.
  template <class T> INLINE u32 take(T& n) const {
    const T whole = n;
    n = __umul64hi(u64(n) + 1, reciprocal);
    return whole - n * value;
  }
};
