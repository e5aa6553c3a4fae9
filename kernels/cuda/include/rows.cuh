// What RMSNorm and softmax share: a row is read once into registers, reduced, and written.
//
// A row belongs to some lanes of a warp, to a block, or to gridDim.y blocks. The split depends on
// the width and the alignment alone, so a row's bits do not depend on its batch.
#pragma once
#include "addresses.cuh"
#include "mailbox.cuh"
#include "packed.cuh"

// How the warps of one row learn each other's partial results.
enum class Exchange {
  NONE,     // there is one warp
  BLOCK,    // through their block's shared memory
  CLUSTER,  // that, and then the blocks write to each other's
  PUBLISH,  // the first of two launches writes each block's to scratch, and stops
  COLLECT,  // the second reads them
};

struct Split {
  u32 rows;
  int width;
  int lanes;  // a row's threads in one block: a power of two up to 32, or the whole block
};

// [rows, width], with `pitch` elements from one row to the next. A pitch of 0 repeats one row.
template <class T> struct Rows {
  T* data;
  i64 pitch;
};

// One thread's N vectors of V elements. Each group of G threads takes a stretch of the row, in
// turns, so accesses coalesce and their offsets are constants. With G = 4 and N = 2:
//
//   thread  | 0 1 2 3 0 1 2 3 | 4 5 6 7 4 5 6 7 | ...
//
// G is under 32 only for rows that fit a warp.
template <int V, int N, int G> struct Share {
  u32 row;
  int column;     // of the first vector
  int remaining;  // elements from there to the row's end, a multiple of V
  int lanes;      // of this warp that have the same row

  INLINE explicit Share(Split split) : lanes(G == 32 ? 32 : split.lanes) {
    u32 threads = split.lanes, thread = blockIdx.y * threads + threadIdx.x % threads;
    row = blockIdx.x * (blockDim.x / threads) + threadIdx.x / threads;
    column = (thread / G * G * N + thread % G) * V;
    remaining = row < split.rows ? split.width - column : 0;  // spare lanes still join shuffles
  }

  template <class T> INLINE Packed<T, V>* first_in(Rows<T> tensor) const {
    return reinterpret_cast<Packed<T, V>*>(settled(tensor.data + row * tensor.pitch + column));
  }

  template <class T> INLINE void prefetch(const Packed<T, V>* first) const {
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (i * G * V < remaining) prefetch_line(first + i * G);
  }

  // Vectors past the row's end stay as they are.
  template <class T> INLINE void load(Packed<T, V> (&vectors)[N], const Packed<T, V>* first) const {
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (i * G * V < remaining) vectors[i] = first[i * G];
  }

  // vector(i) gives the ith.
  template <class T, class Vectors> INLINE void store(Packed<T, V>* first, Vectors vector) const {
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (i * G * V < remaining) first[i * G] = vector(i);
  }
};

// Over each aligned group of `lanes` lanes. All get the same bits.
template <class Combine> INLINE float reduce_lanes(float value, int lanes, Combine combine) {
#pragma unroll
  for (int step = 16; step; step /= 2)
    if (step < lanes) value = combine(value, __shfl_xor_sync(ALL_LANES, value, step));
  return value;
}
INLINE float sum_lanes(float value, int lanes) {
  return reduce_lanes(value, lanes, [](float a, float b) { return a + b; });
}

// Returns once the inputs may be read. What comes before it overlaps the previous kernel.
template <Exchange EXCHANGE, class Partial> INLINE void begin_rows() {
  let_next_kernel_start();
  if constexpr (EXCHANGE == Exchange::CLUSTER) mailbox<Partial>().open();
  wait_for_previous_kernel();
}

// Turns a warp's `partial` into its row's, in every thread; PUBLISH stores its block's instead.
// Partial{} is that of no elements, and merge(partial, lanes) combines those of a group of lanes.
// scratch: [rows, gridDim.y], for PUBLISH and COLLECT.
template <Exchange EXCHANGE, class Partial, class Merge>
INLINE Partial reduce_row(Partial partial, Split split, Partial* scratch, Merge merge) {
  __shared__ Partial of_warp[32];
  const u32 lane = threadIdx.x % 32, warps = u32(split.lanes) / 32, blocks = gridDim.y;
  scratch += i64(blockIdx.x) * blocks;
  // Every group of lanes merges the same list, so short lists take fewer shuffles.
  auto merge_list = [&](const Partial* list, u32 count) {
    u32 group = count <= 8 ? 8 : 32, i = lane & (group - 1);
    return merge(i < count ? list[i] : Partial{}, group);
  };

  if constexpr (EXCHANGE == Exchange::COLLECT) {
    partial = Partial{};
#pragma unroll 1
    for (u32 first = 0; first < blocks; first += 31) {  // the last lane carries the total so far
      if (lane < 31) partial = first + lane < blocks ? scratch[first + lane] : Partial{};
      partial = merge(partial, 32);
    }
  } else if constexpr (EXCHANGE != Exchange::NONE) {
    if (lane == 0) of_warp[threadIdx.x / 32] = partial;
    __syncthreads();
    partial = merge_list(of_warp, warps);
  }
  if constexpr (EXCHANGE == Exchange::PUBLISH) {
    if (threadIdx.x == 0) scratch[blockIdx.y] = partial;
  } else if constexpr (EXCHANGE == Exchange::CLUSTER) {
    mailbox<Partial>().exchange(partial);
    partial = merge_list(mailbox<Partial>().of_block, blocks);
  }
  return partial;
}
