// Hopper's copy engine, and the barriers in shared memory that it completes on.
#pragma once
#include "common.cuh"

struct Barrier {
  u64 state;

  INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals) : "memory");
  }

  INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  INLINE void arrive_expecting(int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }

  // Returns when the phase of this parity is over; on a new barrier, at once for parity 1.
  INLINE void wait(int parity) {
    asm volatile(
        "{ .reg .pred over; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;"
        " @!over bra AGAIN; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// Between initialising barriers and the barrier after which others use them.
INLINE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// True in one lane of a converged warp.
INLINE bool is_elected_lane() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// The target is shared::cta. On sm_120, shared::cluster compiles to a call into the driver, which
// is slow and reserves gigabytes (NVIDIA/cccl#6362).
INLINE void bulk_copy(void* shared, const void* global, int bytes, Barrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(shared_address(&done))
      : "memory");
}

// For bytes that are read once: L2 drops them first, and keeps the other data.
INLINE void bulk_stream(void* shared, const void* global, int bytes, Barrier& done) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
      " cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], policy; }" ::"r"(shared_address(shared)), "l"(global), "r"(bytes),
      "r"(shared_address(&done)) : "memory");
}

// Where the cluster's block `rank` has what this one has at `shared`.
INLINE u32 address_in(u32 rank, const void* shared) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address) : "r"(shared_address(shared)), "r"(rank));
  return address;
}

// Stores up to four words at `to` in the cluster's block `rank`, completing on that block's `done`.
INLINE void send(u32 rank, u32* to, u32 word, Barrier& done) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
               ::"r"(address_in(rank, to)), "r"(word), "r"(address_in(rank, &done)) : "memory");
}
INLINE void send(u32 rank, uint2* to, uint2 words, Barrier& done) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%1, %2}, [%3];"
               ::"r"(address_in(rank, to)), "r"(words.x), "r"(words.y), "r"(address_in(rank, &done))
               : "memory");
}
INLINE void send(u32 rank, float4* to, float4 four, Barrier& done) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
      ::"r"(address_in(rank, to)), "f"(four.x), "f"(four.y), "f"(four.z), "f"(four.w),
      "r"(address_in(rank, &done)) : "memory");
}

INLINE void publish_to_copy_engine() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// The halves of a barrier over the cluster. It orders no memory, which would take a fence across
// the whole GPU.
INLINE void arrive_in_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
INLINE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// A warpgroup gives up all but N registers a thread, or grows to N. These need sm_90a.
template <int N> INLINE void keep_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N));
}
template <int N> INLINE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N));
}

// A barrier among some of a block's warps. Number 0 is that of __syncthreads().
INLINE void sync_threads(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}
INLINE void arrive_threads(int number, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}
