// Blocks of a cluster post their partial results to each other. An mbarrier counts the bytes that
// arrive: a cluster barrier would order them too, but with a fence across the whole GPU.
#pragma once
#include "bulk_copy.cuh"

// For a cluster along y, and for one exchange. It is opened before the wait for the inputs.
template <class Partial> struct Mailbox {
  Barrier full;
  Partial of_block[16];  // the largest cluster

  INLINE void open() {
    if (threadIdx.x == 0) {
      full.init(1);
      full.arrive_expecting(gridDim.y * sizeof(Partial));
      publish_barriers();
    }
    arrive_in_cluster();
  }

  INLINE void exchange(Partial partial) {
    wait_for_cluster();  // every block's mailbox is open
    if (threadIdx.x < gridDim.y) {
      u32 words[sizeof(Partial) / 4];
      memcpy(words, &partial, sizeof partial);
      u32* to = reinterpret_cast<u32*>(of_block + blockIdx.y);
      for (u32 word : words) send(threadIdx.x, to++, word, full);
    }
    full.wait(0);
  }
};

template <class Partial> INLINE Mailbox<Partial>& mailbox() {
  __shared__ Mailbox<Partial> box;
  return box;
}
