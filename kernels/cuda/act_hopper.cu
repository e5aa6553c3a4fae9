// The product on Hopper: fp8 wgmma, fed by the copy engine. act_tile.cuh has the idea.
// compile-check: product<2, Codebook::mcg, 8, 4>
// compile-check: product<3, Codebook::mul1, 256, 1>
#include "act_tile.cuh"
#if TARGET_ARCH == 90
#include "wgmma.cuh"

template <int BITS, int TOKENS> struct alignas(1024) Stage {
  u8 activations[TOKENS * TOKEN_BYTES];
  ChunkCode<BITS> code;
  Barrier has_code, has_activations, is_free;
};

// A place in the ring of stages.
template <class T> struct Turn {
  u32 first, end, address = first, parity = 0;

  INLINE T* operator->() const { return static_cast<T*>(__cvta_shared_to_generic(address)); }
  INLINE void advance() {
    address += sizeof(T);
    if (address == end) address = first, parity ^= 1;
  }
};

// In a small layer, the PARTS blocks that share a tile form a cluster and need no `finish` kernel:
// each sends the others its sums for their share of the tokens.
template <int TOKENS, int PARTS> struct Gatherer {
  static constexpr int OWN = TOKENS / PARTS;
  Transposer<TOKENS> transposer;
  Barrier has_parts;
  alignas(16) typename Transposer<TOKENS>::Row inbox[PARTS > 1 ? PARTS - 1 : 1][OWN];

  INLINE void write(const Layer& layer, Place place, const float (&sums)[TOKENS / 2]) {
    const int rank = blockIdx.x % PARTS, to = threadIdx.x / 32;
    const RowWriter<OWN> writer(layer, place.block, place.token_tile * TOKENS + rank * OWN);
    transposer.fill(sums, layer.shrink);
    wait_for_cluster();  // the others' barriers are ready
    if (to < PARTS && is_elected_lane()) {
      if (to == rank) has_parts.arrive_expecting(sizeof(inbox));
      else
        bulk_send(to, inbox[rank - (rank > to)], transposer.rows[to * OWN], sizeof(inbox[0]),
                  has_parts);
    }
    has_parts.wait(0);
    arrive_in_cluster();
    writer.template write<PARTS>([&](int part, int token) {
      return part == rank ? transposer.rows[rank * OWN + token]
                          : inbox[part - (part > rank)][token];
    });
    wait_for_cluster();  // until the others have read what we sent
  }
};

// Tells the compiler that all lanes agree, which moves loop control off the busy vector units.
INLINE int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

// Warp 8 fetches code, which it may do while the rotation still runs, and warp 9 activations.
template <int BITS, int TOKENS>
INLINE void fetch(const Layer& layer, Turn<Stage<BITS, TOKENS>> stage, bool is_code) {
  using Code = ChunkCode<BITS>;
  for (Segments work(layer); uniform(work.next());) {
    const Place place(layer, work.tile);
    const int block = uniform(place.block), token_tile = uniform(place.token_tile);
    const int first = uniform(work.first), end = uniform(work.end);
    if (!is_code) wait_for_previous_kernel();
#pragma unroll 1
    for (int chunk = first; chunk < end; ++chunk, stage.advance()) {
      stage->is_free.wait(stage.parity ^ 1);
      if (!is_elected_lane()) continue;
      if (is_code) {
        stage->has_code.arrive_expecting(8 * 4 * Code::STRIP_WORDS);
#pragma unroll
        for (int strip = 0; strip < 8; ++strip)
          bulk_copy(stage->code.strips[strip], Code::source(layer, block, chunk, strip),
                    4 * Code::STRIP_WORDS, stage->has_code);
      } else {
        constexpr int BYTES = TOKENS * TOKEN_BYTES;
        stage->has_activations.arrive_expecting(BYTES);
        bulk_copy(stage->activations, layer.a + (i64(token_tile) * layer.chunks + chunk) * BYTES,
                  BYTES, stage->has_activations);
      }
    }
  }
}

// sums += the next `chunks` stages. Half a chunk is decoded while the tensor cores take the last.
template <int BITS, Codebook CODEBOOK, int TOKENS>
INLINE void multiply(float (&sums)[TOKENS / 2], Turn<Stage<BITS, TOKENS>>& stage, int chunks,
                     const StrandReader<BITS, CODEBOOK>& read) {
  auto previous = stage;
  pin(sums);
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk, previous = stage, stage.advance()) {
    stage->has_code.wait(stage.parity);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto strand = read(stage->code, half);
      u32 w[2][4];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int row = i / 2 * 2, side = i % 2;
        w[i / 4][i % 4] = pack_e4m3(strand.weights(row, side), strand.weights(row + 8, side));
        asm volatile("" : "+r"(w[i / 4][i % 4]));  // done before the fence
      }
      if (half == 0) stage->has_activations.wait(stage.parity);
      wgmma_begin();
      for (int step = 0; step < 2; ++step)
        wgmma_e4m3(sums, w[step], swizzled_rows(stage.address, 64 * half + 32 * step));
      wgmma_commit();
      wgmma_wait<1>();
      if (half == 0 && chunk > 0) previous->is_free.arrive();
    }
  }
  wgmma_wait<0>();
  pin(sums);
  previous->is_free.arrive();
}
#endif

// Two warpgroups decode and multiply, and two more warps fetch. Few registers leave room for the
// kernels before and after to be resident. Dynamic shared memory: the stages, then the gatherer
// (only its transposer if PARTS is 1).
template <int BITS, Codebook CODEBOOK, int TOKENS, int PARTS>
__global__ void __maxnreg__(TOKENS <= 64 ? 96 : 168)
product(const __grid_constant__ Layer layer, int stages) {
#if TARGET_ARCH == 90
  extern __shared__ __align__(1024) u8 memory[];
  auto* ring = reinterpret_cast<Stage<BITS, TOKENS>*>(memory);
  auto* gatherer = reinterpret_cast<Gatherer<TOKENS, PARTS>*>(ring + stages);
  const int warp = uniform(threadIdx.x / 32);
  let_next_kernel_start();
  if (warp < stages && is_elected_lane()) {
    ring[warp].has_code.init(1), ring[warp].has_activations.init(1);
    ring[warp].is_free.init(MULTIPLYING_THREADS);  // racecheck wants each reader to arrive itself
    if (PARTS > 1 && warp == 0) gatherer->has_parts.init(1);
    publish_barriers();
  }
  __syncthreads();
  if constexpr (PARTS > 1) arrive_in_cluster();

  const u32 start = uniform(shared_address(ring));
  Turn<Stage<BITS, TOKENS>> stage = {start, start + stages * u32(sizeof(*ring))};
  // At 256 tokens two idle warps complete the third warpgroup, so that it can give up registers.
  if (warp >= 8) {
    if constexpr (TOKENS == 256) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp < 10) fetch(layer, stage, warp == 8);
    if constexpr (PARTS > 1) wait_for_cluster();
    return;
  }
  if constexpr (TOKENS == 256) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");

  const StrandReader<BITS, CODEBOOK> read;
  for (Segments work(layer); uniform(work.next()); __syncwarp()) {
    const Place place(layer, work.tile);
    float sums[TOKENS / 2] = {};
    multiply(sums, stage, uniform(work.end - work.first), read);
    wait_for_previous_kernel();
    if constexpr (PARTS > 1) gatherer->write(layer, place, sums);
    else gatherer->transposer.write(layer, place, uniform(work.slot), sums);
  }
#endif
}
