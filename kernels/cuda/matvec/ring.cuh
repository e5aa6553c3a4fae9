// A ring of stages in shared memory, through which a team of warps streams chunks of w and x.
#pragma once
#include "../include/mma.cuh"
#include "sums.cuh"

template <class T> INLINE T* at_shared(u32 address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// Chunk i is `bytes` bytes at from + i * pitch, and goes to `offset` in a stage.
struct Source {
  const void* from;
  u64 pitch;
  u32 bytes, offset;

  INLINE const u8* chunk(u32 i) const { return static_cast<const u8*>(from) + i * pitch; }
};

// The head of a stage.
struct alignas(128) Barriers {
  Barrier has_w, has_x, is_free, has_all;
  u32 warps_gone;
};

struct Ring {
  const Team team;
  const Source w, x;
  const u32 first, stage_bytes, stages, chunks;
  u32 stage = first, parity = 0;

  INLINE void advance() {
    stage += stage_bytes;
    if (stage == first + stages * stage_bytes) stage = first, parity ^= 1;
  }

#if TARGET_ARCH >= 90

  // The copy engine moves whole chunks, and each stage has barriers of its own, so warps need not
  // keep in step.
  static INLINE Barriers& barriers(u32 stage) { return *at_shared<Barriers>(stage); }

  INLINE void fetch_w(u32 chunk, u32 to) const {
    barriers(to).has_w.arrive_expecting(w.bytes);
    bulk_stream(at_shared<u8>(to + w.offset), w.chunk(chunk), w.bytes, barriers(to).has_w);
  }
  INLINE void fetch_x(u32 chunk, u32 to) const {
    barriers(to).has_x.arrive_expecting(x.bytes);
    bulk_copy(at_shared<u8>(to + x.offset), x.chunk(chunk), x.bytes, barriers(to).has_x);
  }

  // Only the first weights are fetched before x is ready: its loads would queue behind more. And
  // only the fetching thread waits for the previous kernel; the others can decode meanwhile.
  INLINE void start() const {
    if (team.warp < stages && is_elected_lane()) {  // the lanes of one warp would take turns
      Barriers& its = barriers(first + team.warp * stage_bytes);
      its.has_w.init(1), its.has_x.init(1);
      its.is_free.init(team.threads()), its.has_all.init(team.threads()), its.warps_gone = 0;
      publish_barriers();
      if (team.warp == 0) fetch_w(0, first);
    }
    __syncthreads();
    if (team.warp == 0 && is_elected_lane()) {
      wait_for_previous_kernel();
#pragma unroll 1
      for (u32 i = 0; i < min(stages, chunks); ++i) {
        fetch_x(i, first + i * stage_bytes);
        if (i > 0) fetch_w(i, first + i * stage_bytes);
      }
    }
    __syncwarp();
  }

  // The whole team calls this, and `store` may then overwrite the present stage.
  template <class Store> INLINE void rewrite(Store store) const {
    Barrier& has_all = barriers(stage).has_all;
    has_all.arrive(), has_all.wait(0);
    store();
    publish_to_copy_engine();  // and to the tensor cores
    has_all.arrive(), has_all.wait(1);
  }

  INLINE void wait_for_w() const { barriers(stage).has_w.wait(parity); }
  INLINE void wait_for_x() const { barriers(stage).has_x.wait(parity); }

  // The last warp to leave a stage refills it: one set aside for that would cost the others a
  // quarter of their registers. Each thread arrives for itself, so that racecheck sees the order.
  INLINE void leave(u32 chunk) {
    if (chunk + stages < chunks) {
      Barriers& its = barriers(stage);
      its.is_free.arrive();
      const u32 last = team.warps - 1;
      if (__any_sync(ALL_LANES, is_elected_lane() && atomicInc(&its.warps_gone, last) == last)) {
        its.is_free.wait(parity);
        if (is_elected_lane()) fetch_x(chunk + stages, stage), fetch_w(chunk + stages, stage);
        __syncwarp();
      }
    }
    advance();
  }

#else

  // The same calls for one team and two stages at most, with every thread sharing in every copy.
  INLINE void fetch(const Source& source, u32 chunk, u32 to) const {
#pragma unroll 1
    for (u32 at = 16 * team.thread(); at < source.bytes; at += 16 * team.threads())
      copy_async(at_shared<u8>(to + source.offset + at), source.chunk(chunk) + at);
  }
  INLINE void fetch(u32 chunk, u32 to) const {
    if (chunk < chunks) fetch(w, chunk, to), fetch(x, chunk, to);
    commit_copies();
  }

  INLINE void start() const { fetch(0, first), fetch(1, first + stage_bytes); }
  // What it stores is seen after the next wait_for_w().
  template <class Store> INLINE void rewrite(Store store) const { __syncthreads(), store(); }

  INLINE void wait_for_w() const { wait_for_copies<1>(), __syncthreads(); }
  INLINE void wait_for_x() const {}

  INLINE void leave(u32 chunk) {
    __syncthreads();
    fetch(chunk + 2, stage);
    advance();
  }

#endif
};
