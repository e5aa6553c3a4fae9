// What a kernel can do with global memory before the previous kernel has finished.
#pragma once
#include "common.cuh"

// An address in global memory that is worked out here and now. Left alone, the compiler works it
// out again at every access, after the wait for the previous kernel.
template <class T> INLINE T* settled(T* address) {
  asm volatile("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

// Asks for a line to be brought into L2. That is safe even while another kernel writes it.
INLINE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}
