// A ring of two or three stages in shared memory, through which a block streams its items.
//
// An item comes in two copies: first(item, stage) and second(item, stage) each call copy() or
// stream() once. Only the second may depend on the previous kernel.
#pragma once
#include "bulk_copy.cuh"
#include "mma.cuh"

#if TARGET_ARCH >= 90

// The copy engine moves whole runs of bytes, and each stage has barriers of its own, so warps need
// not keep in step. They take turns to refill: a warp set aside for that would cost the others a
// quarter of their registers.
template <int WARPS> struct Ring {
  static constexpr int MOST_STAGES = 3;
  // First copies made while the previous kernel runs. More would hold up that kernel's own loads.
  static constexpr int EARLY = 2;
  const int stages, items;
  const u32 warp;
  int stage = 0, parity = 0;

  static INLINE Barrier& filled(int stage) {
    __shared__ Barrier barriers[2 * MOST_STAGES];
    return barriers[stage];
  }
  static INLINE Barrier& emptied(int stage) { return filled(MOST_STAGES + stage); }

  static INLINE void copy(int stage, void* shared, const void* global, int bytes) {
    filled(stage).arrive_expecting(bytes);
    bulk_copy(shared, global, bytes, filled(stage));
  }

  static INLINE void stream(int stage, void* shared, const void* global, int bytes) {
    filled(stage).arrive_expecting(bytes);
    bulk_stream(shared, global, bytes, filled(stage));
  }

  // Lets the tensor cores read, and later copies overwrite, what this thread has stored.
  static INLINE void publish_stores() { publish_to_copy_engine(); }

  template <class First, class Second> INLINE void start(First first, Second second) {
    if (threadIdx.x < MOST_STAGES)
      filled(threadIdx.x).init(2), emptied(threadIdx.x).init(32 * WARPS);
    publish_stores();
    __syncthreads();
    int item = warp;
    bool has_item = item < min(stages, items) && is_elected_lane();
    if (has_item && item < EARLY) first(item, item);
    wait_for_previous_kernel();
    if (has_item) second(item, item);
    if (has_item && item >= EARLY) first(item, item);
  }

  INLINE void wait() { filled(stage).wait(parity); }

  // The thread has finished with `item`. Each arrives for itself, so that racecheck sees the order.
  template <class First, class Second> INLINE void advance(int item, First first, Second second) {
    emptied(stage).arrive();
    if (warp == u32(item) % WARPS && item + stages < items) {
      emptied(stage).wait(parity);
      if (is_elected_lane()) first(item + stages, stage), second(item + stages, stage);
    }
    if (++stage == stages) stage = 0, parity ^= 1;
  }
};

#else

// The same calls, with every thread sharing in every copy.
template <int WARPS> struct Ring {
  const int stages, items;
  const u32 warp;
  int stage = 0;

  static INLINE void copy(int, void* shared, const void* global, int bytes) {
#pragma unroll 1
    for (int at = 16 * threadIdx.x; at < bytes; at += 16 * 32 * WARPS)
      copy_async(static_cast<u8*>(shared) + at, static_cast<const u8*>(global) + at);
  }

  static INLINE void stream(int stage, void* shared, const void* global, int bytes) {
    copy(stage, shared, global, bytes);
  }

  static INLINE void publish_stores() {}

  template <class First, class Second> INLINE void start(First first, Second second) {
#pragma unroll 1
    for (int item = 0; item < stages; ++item) {
      if (item < items) first(item, item), second(item, item);
      commit_copies();
    }
  }

  INLINE void wait() {
    stages > 2 ? wait_for_copies<2>() : wait_for_copies<1>();
    __syncthreads();
  }

  template <class First, class Second> INLINE void advance(int item, First first, Second second) {
    __syncthreads();
    if (item + stages < items) first(item + stages, stage), second(item + stages, stage);
    commit_copies();
    if (++stage == stages) stage = 0;
  }
};

#endif
