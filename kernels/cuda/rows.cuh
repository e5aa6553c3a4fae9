// What RMSNorm and softmax share: a row is read once into registers, reduced, and written.
//
// A row belongs to a few lanes of a warp, to a block, or to gridDim.y blocks. Its T threads take
// vectors in turn, N each at most:
//
//   | thread 0 | thread 1 | ... | thread T-1 | thread 0 | thread 1 | ...
//
// The split depends on the width alone, so a row's bits do not depend on its batch.
#pragma once
#include "common.cuh"

// How the blocks of one row learn each other's partial results.
enum class Exchange {
  NONE,     // there is one block
  CLUSTER,  // through each other's shared memory
  PUBLISH,  // the first of two launches writes them to scratch and stops
  COLLECT,  // the second reads them
};

struct Split {
  int rows, width;
  int lanes;  // a row's threads in one block: a power of two up to 32, or the whole block
  Exchange exchange;
};

// V elements as they lie in memory. 16-bit ones stay in pairs, or each would take a register.
template <class T, int V> struct Packed {
  static constexpr bool PAIRED = sizeof(T) == 2 && V > 1;
  template <bool, class = void> struct Unit { using type = T; };
  template <class Void> struct Unit<true, Void> { using type = u32; };
  Vector<typename Unit<PAIRED>::type, PAIRED ? V / 2 : V> units;
};

INLINE u32 pack_pair(Half, float low, float high) { return pack_half2(low, high); }
INLINE u32 pack_pair(BFloat16, float low, float high) { return pack_bfloat2(low, high); }
INLINE float high_of_pair(Half, u32 pair) { return to_float(Half{u16(pair >> 16)}); }
INLINE float high_of_pair(BFloat16, u32 pair) { return __uint_as_float(pair & 0xffff0000); }

template <class T, int V> INLINE Vector<float, V> unpack(Packed<T, V> packed) {
  Vector<float, V> floats;
#pragma unroll
  for (int j = 0; j < V; ++j) {
    if constexpr (Packed<T, V>::PAIRED) {
      u32 pair = packed.units.at[j / 2];
      floats.at[j] = j % 2 ? high_of_pair(T{}, pair) : to_float(T{u16(pair)});
    } else {
      floats.at[j] = to_float(packed.units.at[j]);
    }
  }
  return floats;
}

template <class T, int V> INLINE Packed<T, V> pack(Vector<float, V> floats) {
  Packed<T, V> packed;
#pragma unroll
  for (int j = 0; j < V; ++j) {
    if constexpr (!Packed<T, V>::PAIRED) packed.units.at[j] = from_float<T>(floats.at[j]);
    else if (j % 2) packed.units.at[j / 2] = pack_pair(T{}, floats.at[j - 1], floats.at[j]);
  }
  return packed;
}

// One thread's vectors of its row. V divides the width.
template <class T, int V> struct Share {
  i64 start;   // where the first lies in a [rows, width] tensor
  int column;  // ... and in a row
  int stride, remaining;

  INLINE explicit Share(Split split) {
    u32 lanes = split.lanes, row = blockIdx.x * (blockDim.x / lanes) + threadIdx.x / lanes;
    column = (blockIdx.y * lanes + threadIdx.x % lanes) * V;
    start = i64(row) * split.width + column;
    stride = gridDim.y * lanes * V;
    remaining = row < split.rows ? split.width - column : 0;  // spare lanes still join shuffles
  }

  // Vector i, given the address of vector 0. Past the row's end, it is all `padding`.
  INLINE Packed<T, V> load(const T* first, int i, float padding = 0) const {
    Vector<float, V> floats;
#pragma unroll
    for (int j = 0; j < V; ++j) floats.at[j] = padding;
    Packed<T, V> vector = pack<T>(floats);
    if (i * stride < remaining) vector = *reinterpret_cast<const Packed<T, V>*>(first + i * stride);
    return vector;
  }

  INLINE void store(T* first, int i, Packed<T, V> vector) const {
    if (i * stride < remaining) *reinterpret_cast<Packed<T, V>*>(first + i * stride) = vector;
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
                   :: "r"(shared_address(&barrier)), "r"(u32(gridDim.y * sizeof(Partial))) : "memory");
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
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(block));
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
    for (int i = lane - 1; i - lane + 1 < blocks; i += 31)  // lane 0 carries the total so far
      partial = merge(lane == 0 ? partial : i < blocks ? scratch[i] : Partial{}, 32);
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
