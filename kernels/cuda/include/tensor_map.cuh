// Boxes of a matrix, fetched by Hopper's copy engine. runtime/tensor_map.py makes the map.
#pragma once
#include "bulk_copy.cuh"

// It must be a __grid_constant__ parameter of the kernel.
struct alignas(64) TensorMap {
  u64 opaque[16];

  INLINE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }

  // The box that starts at this byte of this row, as swizzled_rows(), with zeros past the edges.
  INLINE void copy(void* shared, int byte, int row, Barrier& done) const {
    asm volatile("cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(shared)), "l"(this),
                 "r"(byte), "r"(row), "r"(shared_address(&done)) : "memory");
  }

  // The same into both blocks of a cluster of two, completing on the barrier of each.
  INLINE void copy_to_both(void* shared, int byte, int row, Barrier& done) const {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;"
                 ::"r"(shared_address(shared)), "l"(this), "r"(byte), "r"(row),
                 "r"(shared_address(&done)), "h"(u16(3)) : "memory");
  }
};
