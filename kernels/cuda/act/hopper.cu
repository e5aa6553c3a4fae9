// The product on Hopper: fp8 wgmma, fed by the copy engine. tile.cuh has the idea.
// compile-check: product<Coded<4, Codebook::mcg>, 8, 4>
// compile-check: product<Coded<7, Codebook::mul1>, 256, 1>
// compile-check: product<Decoded, 64, 2>
#include "tile.cuh"

// The two forms in which a product can take W.
template <int PAIR_BITS, Codebook CODEBOOK> struct Coded;
struct Decoded;

#if TARGET_ARCH == 90
#include "gather.cuh"
#include "../include/wgmma.cuh"

template <int PAIR_BITS, Codebook CODEBOOK> struct Coded {
  using Chunk = ChunkCode<PAIR_BITS>;
  static constexpr bool ARE_READY_EARLY = true;  // while the rotation still runs
  StrandReader<PAIR_BITS, CODEBOOK> strand_in;

  static INLINE void fetch(Chunk& to, const Layer& layer, int block, int chunk, Barrier& done) {
    done.arrive_expecting(8 * 4 * Chunk::STRIP_WORDS);
#pragma unroll
    for (int strip = 0; strip < 8; ++strip)
      bulk_copy(to.strips[strip], Chunk::source(layer.weights, layer.blocks, block, chunk, strip),
                4 * Chunk::STRIP_WORDS, done);
  }

  INLINE void read(Fragment (&w)[2], const Chunk& chunk, int half) const {
    const auto strand = strand_in(chunk, half);
    w[0] = fragment_of(strand, 0), w[1] = fragment_of(strand, 1);
  }
};

struct Decoded {
  using Chunk = DecodedColumns[8];
  static constexpr bool ARE_READY_EARLY = false;

  static INLINE void fetch(Chunk& to, const Layer& layer, int block, int chunk, Barrier& done) {
    const auto* chunks = reinterpret_cast<const Chunk*>(layer.weights);
    done.arrive_expecting(sizeof(Chunk));
    bulk_copy(to, chunks + chunk * layer.blocks + block, sizeof(Chunk), done);
  }

  INLINE void read(Fragment (&w)[2], const Chunk& chunk, int half) const {
    for (int step = 0; step < 2; ++step)
      w[step] = chunk[threadIdx.x / 32].steps[2 * half + step][threadIdx.x % 32];
  }
};

template <class Weights, int TOKENS> struct alignas(1024) Stage {
  u8 activations[TOKENS * TOKEN_BYTES];
  typename Weights::Chunk weights;
  Barrier has_weights, has_activations, is_free;
};

// Warp 8 fetches weights, and warp 9 activations.
template <class Weights, int TOKENS>
INLINE void fetch(const Layer& layer, Turn<Stage<Weights, TOKENS>> stage, bool is_weights) {
  for (Segments work(layer); uniform(work.next());) {
    const Place place(layer, work.tile);
    const int block = uniform(place.block), token_tile = uniform(place.token_tile);
    const int first = uniform(work.first), end = uniform(work.end);
    if (!(is_weights && Weights::ARE_READY_EARLY)) wait_for_previous_kernel();
#pragma unroll 1
    for (int chunk = first; chunk < end; ++chunk, stage.advance()) {
      stage->is_free.wait(stage.parity ^ 1);
      if (!is_elected_lane()) continue;
      if (is_weights) {
        Weights::fetch(stage->weights, layer, block, chunk, stage->has_weights);
      } else {
        constexpr int BYTES = TOKENS * TOKEN_BYTES;
        stage->has_activations.arrive_expecting(BYTES);
        bulk_copy(stage->activations, layer.a + (i64(token_tile) * layer.chunks + chunk) * BYTES,
                  BYTES, stage->has_activations);
      }
    }
  }
}

// sums += the next `chunks` stages. Half a chunk is read while the tensor cores take the last.
template <class Weights, int TOKENS>
INLINE void multiply(float (&sums)[TOKENS / 2], Turn<Stage<Weights, TOKENS>>& stage, int chunks,
                     const Weights& weights) {
  auto previous = stage;
  pin(sums);
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk, previous = stage, stage.advance()) {
    stage->has_weights.wait(stage.parity);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Fragment w[2];
      weights.read(w, stage->weights, half);
#pragma unroll
      for (int i = 0; i < 8; ++i) asm volatile("" : "+r"(w[i / 4].at[i % 4]));  // before the fence
      if (half == 0) stage->has_activations.wait(stage.parity);
      wgmma_begin();
      for (int step = 0; step < 2; ++step)
        wgmma_e4m3(sums, w[step].at, swizzled_rows(stage.address, 64 * half + 32 * step));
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

// Two warpgroups multiply, and two more warps fetch. Few registers leave room for the kernels
// before and after to be resident. Dynamic shared memory: the stages, then a transposer if PARTS is
// 1, and else a gatherer.
template <class Weights, int TOKENS, int PARTS>
__global__ void __maxnreg__(TOKENS <= 16 ? 80 : TOKENS <= 64 ? 96 : 168)
product(const __grid_constant__ Layer layer, int stages) {
#if TARGET_ARCH == 90
  extern __shared__ __align__(1024) u8 memory[];
  auto* ring = reinterpret_cast<Stage<Weights, TOKENS>*>(memory);
  auto* transposer = reinterpret_cast<Transposer<TOKENS>*>(ring + stages);
  auto* gatherer = reinterpret_cast<Gatherer<TOKENS, PARTS>*>(ring + stages);
  const int warp = uniform(threadIdx.x / 32);
  let_next_kernel_start();
  if (warp < stages && is_elected_lane()) {
    ring[warp].has_weights.init(1), ring[warp].has_activations.init(1);
    ring[warp].is_free.init(MULTIPLYING_THREADS);  // racecheck wants each reader to arrive itself
    if (PARTS > 1 && warp == 0) gatherer->has_parts.init(1);
    publish_barriers();
  }
  __syncthreads();
  if constexpr (PARTS > 1) arrive_in_cluster();

  const u32 start = uniform(shared_address(ring));
  Turn<Stage<Weights, TOKENS>> stage = {start, start + stages * u32(sizeof(*ring))};
  // At 256 tokens two idle warps complete the third warpgroup, so that it can give up registers.
  if (warp >= 8) {
    if constexpr (TOKENS == 256) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp < 10) fetch(layer, stage, warp == 8);
    if constexpr (PARTS > 1) wait_for_cluster();
    return;
  }
  if constexpr (TOKENS == 256) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");

  const Weights weights{};
  for (Segments work(layer); uniform(work.next()); __syncwarp()) {
    constexpr int OWN = TOKENS / PARTS;
    const Place place(layer, work.tile);
    RowWriter<OWN> writer(layer, place.block, place.token_tile * TOKENS + blockIdx.x % PARTS * OWN);
    const int slot = PARTS > 1 ? -1 : uniform(work.slot);
    if (slot < 0) wait_for_previous_kernel(), writer.load();  // beside the first activations
    float sums[TOKENS / 2] = {};
    multiply(sums, stage, uniform(work.end - work.first), weights);
    wait_for_previous_kernel();
    if constexpr (PARTS > 1) gatherer->write(writer, sums);
    else transposer->write(writer, slot, sums);
  }
#endif
}
