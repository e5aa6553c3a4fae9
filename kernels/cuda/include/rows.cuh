// What the norms and softmax share: a row is read once into registers, reduced, and written.
//
// A row belongs to some lanes of a warp, some warps of a block, or gridDim.y blocks. The order of
// its sums depends on the width and the alignment alone, so its bits do not depend on its batch.
#pragma once
#include "addresses.cuh"
#include "fast_math.cuh"
#include "lanes.cuh"
#include "mailbox.cuh"
#include "packed.cuh"

// How the blocks of one row learn each other's partial results.
enum class Exchange {
  NONE,     // there is one block
  REPEAT,   // they need not: each reduces the whole row, and writes a part of it. Never in place
  CLUSTER,  // they write to each other's shared memory
  PUBLISH,  // the first of two launches writes each block's to scratch, and stops
  COLLECT,  // the second reads them
};

struct Split {
  u32 rows;
  int width;
  u32 lanes;   // a row's threads in one block
  u32 blocks;  // a row's, which is gridDim.y. For REPEAT it is a power of two
};

// [rows, width], with `pitch` elements from one row to the next. A pitch of 0 repeats one row.
template <class T> struct Rows {
  T* data;
  i64 pitch;
};

template <int COUNT> INLINE float pairwise_sum(const float* terms) {
  if constexpr (COUNT == 1) return *terms;
  else return pairwise_sum<COUNT / 2>(terms) + pairwise_sum<(COUNT + 1) / 2>(terms + COUNT / 2);
}

// One thread's N vectors of V elements. The lanes of a warp take a stretch of the row in turns, so
// accesses coalesce and their offsets are constants. With N = 2:
//
//   thread  | 0 1 ... 31 0 1 ... 31 | 32 33 ... 63 32 33 ... 63 | ...
//
// LANES is split.lanes, rounded up to a power of two. They are equal if a block has several ROWS.
template <int VECTOR, int HELD, int LANES, int ROWS, Exchange EXCHANGE> struct Share {
  static constexpr int V = VECTOR, N = HELD, MOST_THREADS = LANES * ROWS;
  static constexpr int GROUP = LANES < 32 ? LANES : 32, WARPS = LANES / GROUP;
  static constexpr bool IS_WHOLE = EXCHANGE == Exchange::NONE || EXCHANGE == Exchange::REPEAT;
  static constexpr bool WRITES = EXCHANGE != Exchange::PUBLISH;

  const Split split;
  const u32 thread = ROWS == 1 ? threadIdx.x : threadIdx.x % LANES;
  const u32 row = blockIdx.x * ROWS + (ROWS == 1 ? 0 : threadIdx.x / LANES);
  const u32 block_column = IS_WHOLE ? 0 : blockIdx.y * split.lanes * N * V;
  const u32 column = block_column + (thread / GROUP * GROUP * N + thread % GROUP) * V;
  // Elements from `column` to the row's end, a multiple of V. Spare rows still join the reductions.
  const int remaining = ROWS == 1 || row < split.rows ? split.width - column : 0;

  INLINE bool has(int vector) const { return vector * GROUP * V < remaining; }

  INLINE bool writes(int vector) const {
    const bool is_its_turn = (thread / GROUP * N + vector & split.blocks - 1) == blockIdx.y;
    return has(vector) && (EXCHANGE != Exchange::REPEAT || is_its_turn);
  }

  // The row's elements that this block reduces.
  INLINE int block_width() const {
    if (IS_WHOLE) return split.width;
    return max(min(split.width - int(block_column), int(split.lanes) * N * V), 0);
  }

  template <class T> INLINE Packed<T, V>* first_in(Rows<T> tensor) const {
    return reinterpret_cast<Packed<T, V>*>(settled(tensor.data + row * tensor.pitch + column));
  }

  // Vectors past the row's end stay as they are.
  template <class T> INLINE void load(Packed<T, V> (&vectors)[N], Rows<T> from) const {
    const auto* first = first_in(from);
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (has(i)) vectors[i] = first[i * GROUP];
  }

  // For a tensor that takes no part in the reduction.
  template <class T> INLINE void load_for_output(Packed<T, V> (&vectors)[N], Rows<T> from) const {
    const auto* first = first_in(from);
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (writes(i)) vectors[i] = first[i * GROUP];
  }

  // Follows the loads, whose wait hides it. Partial is what across_blocks will take. Its first line
  // is also a fence for the compiler, which would otherwise load the weights after the sums.
  template <class Partial> INLINE void end_loads() const {
    let_next_kernel_start();
    if constexpr (EXCHANGE == Exchange::CLUSTER) mailbox<Partial>().open();
    if constexpr (EXCHANGE == Exchange::COLLECT) wait_for_previous_kernel();
  }

  // vector(i) gives the ith.
  template <class T, class Vectors> INLINE void store(Packed<T, V>* first, Vectors vector) const {
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (writes(i)) first[i * GROUP] = vector(i);
  }

  // In what follows, Partial{} is the result of no elements, and merge(partial, lanes) combines
  // those of a group of lanes. Every thread gets the same bits.

  // Turns a warp's `partial` into its block's. Each TURN has its own shared memory.
  template <int TURN = 0, class Partial, class Merge>
  INLINE Partial across_warps(Partial partial, Merge merge) const {
    if constexpr (WARPS == 1 || EXCHANGE == Exchange::COLLECT) {
      return partial;
    } else {
      __shared__ Vector<Partial, WARPS> lists[ROWS];
      auto& list = lists[ROWS == 1 ? 0 : threadIdx.x / LANES];
      if (ROWS == 1 && thread >= split.lanes / 32 && thread < WARPS) list.at[thread] = {};
      if (thread % 32 == 0) list.at[thread / 32] = partial;
      __syncthreads();
      // One thread adds a short list of sums sooner than shuffles would.
      if constexpr (sizeof(Partial) == 4 && WARPS <= 8) return pairwise_sum<WARPS>(list.at);
      else return merge(list.at[thread % WARPS], WARPS);
    }
  }

  // Turns a block's `partial` into its row's; PUBLISH stores it instead, in scratch [rows, blocks].
  template <class Partial, class Merge>
  INLINE Partial across_blocks(Partial partial, Partial* scratch, Merge merge) const {
    const u32 lane = thread % 32, blocks = split.blocks;
    scratch += i64(row) * blocks;
    if constexpr (EXCHANGE == Exchange::CLUSTER) {
      mailbox<Partial>().exchange(partial);
      const u32 group = blocks <= 8 ? 8 : 16, i = lane & group - 1;
      partial = merge(i < blocks ? mailbox<Partial>().of_block[i] : Partial{}, group);
    } else if constexpr (EXCHANGE == Exchange::PUBLISH) {
      if (thread == 0) scratch[blockIdx.y] = partial;
    } else if constexpr (EXCHANGE == Exchange::COLLECT) {
      partial = Partial{};
#pragma unroll 1
      for (u32 first = 0; first < blocks; first += 31) {  // the last lane carries the total so far
        if (lane < 31) partial = first + lane < blocks ? scratch[first + lane] : Partial{};
        partial = merge(partial, 32);
      }
    }
    return partial;
  }

  // The sum of term(the vector's number, an element) over the block's part of the row.
  template <int TURN = 0, class T, class Term>
  INLINE float block_sum(const Packed<T, V> (&vectors)[N], Term term) const {
    float sums[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      sums[i] = 0;
      for (float value : unpack(vectors[i]).at) sums[i] += term(i, value);
    }
    return across_warps<TURN>(sum_lanes(pairwise_sum<N>(sums), GROUP), sum_lanes);
  }

  // 1 / sqrt(the row's mean square + eps). Vectors past its end are 0.
  template <class T>
  INLINE float reciprocal_rms(const Packed<T, V> (&vectors)[N], float eps, float* scratch) const {
    const float per_width = fast_reciprocal(split.width);
    const float squares = block_sum(vectors, [](int, float value) { return value * value; });
    return rsqrtf(across_blocks(squares, scratch, sum_lanes) * per_width + eps);
  }
};
