// A ring of stages in shared memory, through which a block streams a sequence of items.
// Each item comes in two copies, the first of which must not depend on the previous kernel.
#pragma once
#include "mma.cuh"

constexpr int MOST_STAGES = 8;

#if TARGET_ARCH >= 90

// The copy engine moves whole runs of bytes, and each stage has barriers of its own, so warps need
// not keep in step. They take turns to refill: a warp set aside for that would cost the others a
// third of their registers.
struct Ring {
  const int stages;
  int stage = 0, lap = 0;

  static INLINE u32 filled(int stage) {
    __shared__ u64 barriers[2 * MOST_STAGES];
    return shared_address(barriers + stage);
  }
  static INLINE u32 emptied(int stage) { return filled(MOST_STAGES + stage); }
  static INLINE void wait_on(u32 barrier, int lap) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
        " @!done bra again; }" ::"r"(barrier), "r"(lap & 1) : "memory");
  }
  // Lets later copies overwrite what this thread has stored.
  static INLINE void release() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

  static INLINE void copy(int stage, void* shared, const void* global, int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %3;"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], %3, [%0];"
        ::"r"(filled(stage)), "r"(shared_address(shared)), "l"(global), "r"(bytes) : "memory");
  }

  // first(item, stage) and second(item, stage) each call copy() once.
  template <class First, class Second> INLINE void start(int items, First first, Second second) {
    int item = threadIdx.x / 32;
    if (threadIdx.x < 2 * MOST_STAGES)
      asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(filled(threadIdx.x)),
                   "r"(threadIdx.x < MOST_STAGES ? 2 : blockDim.x / 32) : "memory");
    release();
    __syncthreads();
    int mine = threadIdx.x % 32 ? 0 : min(stages, items);
#pragma unroll 1
    for (int i = item; i < mine; i += blockDim.x / 32) first(i, i);
    wait_for_previous_kernel();
#pragma unroll 1
    for (int i = item; i < mine; i += blockDim.x / 32) second(i, i);
  }

  INLINE void wait() { wait_on(filled(stage), lap); }

  // The warp has finished with `item`. In a long ring the stage before is the one to refill: by now
  // the other warps have left it.
  template <class First, class Second>
  INLINE void advance(int item, int items, First first, Second second) {
    __syncwarp();
    if (threadIdx.x % 32 == 0)
      asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(emptied(stage)) : "memory");
    if (threadIdx.x == (32 * item & (blockDim.x - 1))) {
      int lag = stages > 2, next = item - lag + stages;
      bool wraps = stage < lag;
      int spent = wraps ? stages - 1 : stage - lag;
      if (item >= lag && next < items) {
        wait_on(emptied(spent), lap - wraps);
        first(next, spent), second(next, spent);
      }
    }
    if (++stage == stages) stage = 0, ++lap;
  }
};

#else

// The same calls, with every thread sharing in every copy.
struct Ring {
  const int stages;
  int stage = 0;

  static INLINE void release() {}

  static INLINE void copy(int, void* shared, const void* global, int bytes) {
#pragma unroll 1
    for (int at = 16 * threadIdx.x; at < bytes; at += 16 * blockDim.x)
      copy_async(static_cast<u8*>(shared) + at, static_cast<const u8*>(global) + at);
  }

  template <class First, class Second> INLINE void start(int items, First first, Second second) {
#pragma unroll 1
    for (int i = 0; i < stages; ++i) {
      if (i < items) first(i, i), second(i, i);
      commit_copies();
    }
  }

  INLINE void wait() {
    stages > 2 ? wait_for_copies<2>() : stages > 1 ? wait_for_copies<1>() : wait_for_copies<0>();
    __syncthreads();
  }

  template <class First, class Second>
  INLINE void advance(int item, int items, First first, Second second) {
    __syncthreads();
    if (item + stages < items) first(item + stages, stage), second(item + stages, stage);
    commit_copies();
    if (++stage == stages) stage = 0;
  }
};

#endif
