// The product from sm_75 on: e4m3 values held as f16, through mma. tile.cuh has the idea.
// compile-check: product<4, Codebook::mcg, 8, 3>
// compile-check: product<10, Codebook::three_inst, 64, 2>
#include "tile.cuh"

template <int PAIR_BITS, int TOKENS> struct Stage {
  alignas(16) u8 activations[TOKENS * TOKEN_BYTES];
  ChunkCode<PAIR_BITS> code;

  INLINE void fetch(const Layer& layer, Place place, int chunk) {
    const u8* from = layer.a + (i64(place.token_tile) * layer.chunks + chunk) * sizeof(activations);
    for (int i = 16 * threadIdx.x; i < sizeof(activations); i += 16 * MULTIPLYING_THREADS)
      copy_async(activations + i, from + i);
    const int strip = threadIdx.x / 32;
    const u32* words = code.source(layer.weights, layer.blocks, place.block, chunk, strip);
    for (int i = threadIdx.x % 32 * 4; i < code.STRIP_WORDS; i += 32 * 4)
      copy_async(code.strips[strip] + i, words + i);
  }
};

// Dynamic shared memory: STAGES stages, which the transposer reuses.
template <int PAIR_BITS, Codebook CODEBOOK, int TOKENS, int STAGES>
__global__ void __launch_bounds__(MULTIPLYING_THREADS, 2)
product(const __grid_constant__ Layer layer) {
  extern __shared__ __align__(16) u8 memory[];
  auto* stages = reinterpret_cast<Stage<PAIR_BITS, TOKENS>*>(memory);
  const int g = threadIdx.x % 32 / 4, q = threadIdx.x % 4;
  const StrandReader<PAIR_BITS, CODEBOOK> read;
  let_next_kernel_start();
  wait_for_previous_kernel();

  for (Segments work(layer); work.next();) {
    const Place place(layer, work.tile);
    auto fetch = [&](int chunk) {
      if (chunk < work.end) stages[chunk % STAGES].fetch(layer, place, chunk);
      commit_copies();
    };
    for (int ahead = 0; ahead < STAGES - 1; ++ahead) fetch(work.first + ahead);

    float sums[TOKENS / 2] = {};
    for (int chunk = work.first; chunk < work.end; ++chunk) {
      wait_for_copies<STAGES - 2>();
      __syncthreads();
      fetch(chunk + STAGES - 1);
      const auto& stage = stages[chunk % STAGES];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto strand = read(stage.code, half);
#pragma unroll
        for (int unit = 0; unit < 4; ++unit) {
          u32 w[4];
#pragma unroll
          for (int i = 0; i < 4; ++i)
            w[i] = round_half2_to_e4m3(strand.weights(2 * unit + i / 2 * 8, i % 2));
#pragma unroll
          for (int token = 0; token < TOKENS; token += 8) {
            const u8* own = stage.activations + unit_offset(token + g, 4 * half + unit) + 8 * q;
            const uint2 b = *reinterpret_cast<const uint2*>(own);
            mma_f16(reinterpret_cast<float(&)[4]>(sums[token / 2]), w, b.x, b.y);
          }
        }
      }
    }
    RowWriter<TOKENS> writer(layer, place.block, place.token_tile * TOKENS);
    if (work.slot < 0) writer.load();
    reinterpret_cast<Transposer<TOKENS>*>(memory)->write(writer, work.slot, sums);
    __syncthreads();
  }
}
