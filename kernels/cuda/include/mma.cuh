// Tensor-core products and asynchronous copies that work from sm_75 on.
#pragma once
#include "common.cuh"

// d[16 x 8] += a[16 x 16] @ b[16 x 8], f16 operands and float32 sums. With g = lane / 4 and
// k = 2 * (lane % 4), each register holds two neighbours along its second index:
//   a = (g, k) (g + 8, k) (g, k + 8) (g + 8, k + 8)     b = (column g: k) (column g: k + 8)
//   d = (g, k) (g, k + 1) (g + 8, k) (g + 8, k + 1)
INLINE void mma_f16(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if TARGET_ARCH >= 80
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"
      " {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
#pragma unroll
  for (int half = 0; half < 2; ++half)
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6},"
        " {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
#endif
}

// d[16 x 8] += a[16 x 32] @ b[32 x 8] in int8. Registers hold the same bytes of a row as above.
INLINE void mma_int8(int (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if TARGET_ARCH >= 80
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"
      " {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
#pragma unroll
  for (int i = 0; i < 4; ++i)
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+r"(d[i % 2 * 2]), "+r"(d[i % 2 * 2 + 1]) : "r"(a[i]), "r"(i / 2 ? b1 : b0));
#endif
}

// 16 bytes from global to shared memory. They are there after commit_copies(), wait_for_copies()
// and a barrier.
INLINE void copy_async(void* shared, const void* global) {
#if TARGET_ARCH >= 80
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)),
               "l"(global) : "memory");
#else
  *static_cast<uint4*>(shared) = *static_cast<const uint4*>(global);
#endif
}

// The same, of which only the first `bytes` are read and the rest are zeros.
INLINE void copy_async(void* shared, const void* global, int bytes) {
#if TARGET_ARCH >= 80
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(global), "r"(bytes) : "memory");
#else
  if (bytes == 16) return copy_async(shared, global);
  *static_cast<uint4*>(shared) = {};
  for (int i = 0; i < bytes; ++i) static_cast<u8*>(shared)[i] = static_cast<const u8*>(global)[i];
#endif
}

INLINE void copy_float_async(float* shared, const float* global) {
#if TARGET_ARCH >= 80
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(shared)),
               "l"(global) : "memory");
#else
  *shared = *global;
#endif
}

INLINE void commit_copies() {
#if TARGET_ARCH >= 80
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most PENDING of this thread's committed groups are unfinished.
template <int PENDING> INLINE void wait_for_copies() {
#if TARGET_ARCH >= 80
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}
