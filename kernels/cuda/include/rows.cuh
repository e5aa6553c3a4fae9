// What the norms and softmax share: a row is read once into registers, reduced, and written.
//
// A row belongs to some lanes of a warp, to a block, or to gridDim.y blocks. The split depends on
// the width and the alignment alone, so a row's bits do not depend on its batch.
#pragma once
#include "addresses.cuh"
#include "fast_math.cuh"
#include "lanes.cuh"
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
template <int V, int N, int G, Exchange EXCHANGE> struct Share {
  u32 row;
  int column;     // of the first vector
  int remaining;  // elements from there to the row's end, a multiple of V
  int lanes;      // of this warp that have the same row

  INLINE explicit Share(Split split) : lanes(G == 32 ? 32 : split.lanes) {
    u32 thread = blockIdx.y * blockDim.x + threadIdx.x;
    row = blockIdx.x;
    if constexpr (EXCHANGE == Exchange::NONE) {
      const int shift = __popc(lanes - 1);
      thread = threadIdx.x & lanes - 1, row = row * (blockDim.x >> shift) + (threadIdx.x >> shift);
    }
    column = (thread / G * G * N + thread % G) * V;
    remaining = row < split.rows ? split.width - column : 0;  // spare lanes still join shuffles
  }

  INLINE bool has(int vector) const { return vector * G * V < remaining; }

  template <class T> INLINE Packed<T, V>* first_in(Rows<T> tensor) const {
    return reinterpret_cast<Packed<T, V>*>(settled(tensor.data + row * tensor.pitch + column));
  }

  template <class T> INLINE void prefetch(const Packed<T, V>* first) const {
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (has(i)) prefetch_line(first + i * G);
  }

  // Vectors past the row's end stay as they are.
  template <class T> INLINE void load(Packed<T, V> (&vectors)[N], const Packed<T, V>* first) const {
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (has(i)) vectors[i] = first[i * G];
  }

  // vector(i) gives the ith.
  template <class T, class Vectors> INLINE void store(Packed<T, V>* first, Vectors vector) const {
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (has(i)) first[i * G] = vector(i);
  }
};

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

// The sum of term(the vector's number, an element) over a thread's vectors.
template <class T, int V, int N, class Term>
INLINE float sum_of(const Packed<T, V> (&vectors)[N], Term term) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    float of_vector = 0;
    for (float value : unpack(vectors[i]).at) of_vector += term(i, value);
    sum += of_vector;
  }
  return sum;
}

// 1 / sqrt(the row's mean square + eps). Vectors past its end are 0.
template <Exchange EXCHANGE, class Vectors>
INLINE float reciprocal_rms(const Vectors& vectors, int lanes, Split split, float* scratch,
                            float eps) {
  const float per_width = fast_reciprocal(split.width);
  const float own = sum_of(vectors, [](int, float value) { return value * value; });
  const float squares = reduce_row<EXCHANGE>(sum_lanes(own, lanes), split, scratch, sum_lanes);
  return rsqrtf(squares * per_width + eps);
}
