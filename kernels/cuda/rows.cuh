// What RMSNorm and softmax share: a row is read once into registers, reduced, and written.
//
// A row belongs to some lanes of a warp, to a block, or to gridDim.y blocks. The split depends on
// the width and the alignment alone, so a row's bits do not depend on its batch.
#pragma once
#include "packed.cuh"

// How the blocks of one row learn each other's partial results.
enum class Exchange {
  NONE,     // there is one block
  CLUSTER,  // through each other's shared memory
  PUBLISH,  // the first of two launches writes them to scratch and stops
  COLLECT,  // the second reads them
};

struct Split {
  u32 rows;
  int width;
  int lanes;  // a row's threads in one block: a power of two up to 32, or the whole block
  Exchange exchange;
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
template <class T, int V, int N, int G> struct Share {
  u32 row;
  int column;     // of the first vector
  int remaining;  // elements from there to the row's end, a multiple of V

  INLINE explicit Share(Split split) {
    u32 lanes = split.lanes, thread = blockIdx.y * lanes + threadIdx.x % lanes;
    row = blockIdx.x * (blockDim.x / lanes) + threadIdx.x / lanes;
    column = (thread / G * G * N + thread % G) * V;
    remaining = row < split.rows ? split.width - column : 0;  // spare lanes still join shuffles
  }

  // Past the row's end, every element is `padding`.
  INLINE void load(Packed<T, V> (&vectors)[N], Rows<T> from, float padding = 0) const {
    Vector<float, V> paddings;
    for (float& element : paddings.at) element = padding;
    const Packed<T, V>* first = first_in(from);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      vectors[i] = pack<T>(paddings);
      if (i * G * V < remaining) vectors[i] = first[i * G];
    }
  }

  // vector(i) gives the ith.
  template <class Vectors> INLINE void store(Rows<T> to, Vectors vector) const {
    Packed<T, V>* first = first_in(to);
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (i * G * V < remaining) first[i * G] = vector(i);
  }

  INLINE Packed<T, V>* first_in(Rows<T> tensor) const {
    T* first = tensor.data + row * tensor.pitch + column;
    asm("" : "+l"(first));  // or the compiler works the address out again at every access
    __builtin_assume(__isGlobal(first));
    return reinterpret_cast<Packed<T, V>*>(first);
  }
};

// Over each aligned group of `lanes` lanes, or the warp if that is smaller. All get the same bits.
template <class Combine> INLINE float reduce_lanes(float value, int lanes, Combine combine) {
#pragma unroll
  for (int step = 16; step; step /= 2)
    if (step < lanes) value = combine(value, __shfl_xor_sync(ALL_LANES, value, step));
  return value;
}
INLINE float sum_lanes(float value, int lanes) {
  return reduce_lanes(value, lanes, [](float a, float b) { return a + b; });
}
INLINE float max_lanes(float value, int lanes) {
  return reduce_lanes(value, lanes, [](float a, float b) { return fmaxf(a, b); });
}

#if TARGET_ARCH >= 90
// Blocks of a cluster post their partial results to each other. An mbarrier counts the bytes that
// arrive: a cluster barrier would order them too, but with a fence across the whole GPU.
template <class Partial> struct Mailbox {
  u64 barrier;
  Partial of_block[8];

  INLINE void open() {
    if (threadIdx.x == 0)
      asm volatile("mbarrier.init.shared.b64 [%0], 1;"
                   "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                   "fence.mbarrier_init.release.cluster;"
                   :: "r"(shared_address(&barrier)), "r"(u32(gridDim.y * sizeof(Partial)))
                   : "memory");
    asm volatile("barrier.cluster.arrive.relaxed;");
  }

  INLINE void exchange(Partial partial) {
    asm volatile("barrier.cluster.wait;" ::: "memory");  // every block's mailbox is open
    if (threadIdx.x < gridDim.y) {
      u32 words[sizeof(Partial) / 4];
      memcpy(words, &partial, sizeof partial);
      u32 to = in_block(threadIdx.x, of_block + blockIdx.y);
      for (u32 word : words) {
        asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
                     :: "r"(to), "r"(word), "r"(in_block(threadIdx.x, &barrier)) : "memory");
        to += 4;
      }
    }
    for (u32 full = 0; !full;)
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared.b64 p, [%1], 0;"
                   "selp.u32 %0, 1, 0, p; }"
                   : "=r"(full) : "r"(shared_address(&barrier)) : "memory");
  }

  static INLINE u32 in_block(u32 block, const void* own) {
    u32 address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(address) : "r"(shared_address(own)), "r"(block));
    return address;
  }
};

template <class Partial> INLINE Mailbox<Partial>& mailbox() {
  __shared__ Mailbox<Partial> box;
  return box;
}
#endif

// Call first. It returns once the inputs may be read.
template <class Partial> INLINE void begin_rows(Split split) {
  let_next_kernel_start();
#if TARGET_ARCH >= 90
  if (split.exchange == Exchange::CLUSTER) mailbox<Partial>().open();
#endif
  wait_for_previous_kernel();
}

// Turns a warp's `partial` into its row's, in every thread. False if this launch only publishes.
// Partial{} is that of no elements, and merge(partial, lanes) combines those of a group of lanes.
// scratch: [rows, gridDim.y], for PUBLISH and COLLECT.
template <class Partial, class Merge>
INLINE bool reduce_row(Partial& partial, Split split, Partial* scratch, Merge merge) {
  __shared__ Partial of_warp[32];
  int lane = threadIdx.x % 32, warps = split.lanes / 32, blocks = gridDim.y;
  // Every group of lanes merges the same list, so short lists take fewer shuffles.
  auto merge_list = [&](const Partial* list, int count) {
    int group = 1 << (32 - __clz(count - 1)), i = lane & (group - 1);
    return merge(i < count ? list[i] : Partial{}, group);
  };

  if (split.exchange == Exchange::COLLECT) {
    scratch += i64(blockIdx.x) * blocks;
    partial = Partial{};
#pragma unroll 1
    for (int first = 0; first < blocks; first += 31) {  // the last lane carries the total so far
      if (lane < 31) partial = first + lane < blocks ? scratch[first + lane] : Partial{};
      partial = merge(partial, 32);
    }
    return true;
  }
  if (warps > 1) {
    if (lane == 0) of_warp[threadIdx.x / 32] = partial;
    __syncthreads();
    partial = merge_list(of_warp, warps);
  }
  if (split.exchange == Exchange::PUBLISH) {
    if (threadIdx.x == 0) scratch[i64(blockIdx.x) * blocks + blockIdx.y] = partial;
    return false;
  }
#if TARGET_ARCH >= 90
  if (split.exchange == Exchange::CLUSTER) {
    mailbox<Partial>().exchange(partial);
    partial = merge_list(mailbox<Partial>().of_block, blocks);
  }
#endif
  return true;
}
