// The first kernel of act, and rotate_quant itself.
// compile-check: rotate_quant<1, true, false>
// compile-check: rotate_quant<3, false, false>
// compile-check: rotate_and_decode<1, 6, Codebook::mcg>
#include "weights.cuh"
#include "../include/addresses.cuh"
#include "rotate_quant.cuh"

// Brings the first `early_bytes` of the code into L2 while the previous kernel ends.
INLINE void start(const u32* code, u32 early_bytes) {
  const u32 word = 32 * (blockIdx.x + gridDim.x * threadIdx.x);
  if (word < early_bytes / 4) prefetch_line(code + word);
  wait_for_previous_kernel();
  let_next_kernel_start();  // only now: the product reads the code without waiting
}

template <int HELD, bool TILED, bool SHARED>
__global__ void __launch_bounds__(MOST_THREADS<HELD>, 1)
rotate_quant(const __grid_constant__ Rotation rotation, const u32* code, u32 early_bytes) {
  if constexpr (SHARED) mailbox<float>().open();
  start(code, early_bytes);
  rotate_rows<HELD, TILED, SHARED>(rotation);
}

// The last `decoders` blocks of the grid also decode W, which is `across` tiles wide. Hopper only.
template <int HELD, int PAIR_BITS, Codebook CODEBOOK>
__global__ void __launch_bounds__(MOST_THREADS<HELD>, 1)
rotate_and_decode(const __grid_constant__ Rotation rotation, const u32* code, u32 early_bytes,
                  DecodedColumns* decoded, int across, int decoders) {
#if TARGET_ARCH == 90
  start(code, early_bytes);
  if (blockIdx.x < rotation.rows) rotate_rows<HELD, true, false>(rotation);
  // Neighbouring columns go to different blocks, so that a small W still spreads over them all.
  if (const int decoder = gridDim.x - 1 - blockIdx.x; decoder < decoders)
    decode_ahead<PAIR_BITS, CODEBOOK>(code, decoded, rotation.chunks, across,
                                 decoder + threadIdx.x / 32 * decoders, blockDim.x / 32 * decoders);
#endif
}
