// The first kernel of act, and rotate_quant itself.
// compile-check: rotate_quant<1, Form::tiled, false>
// compile-check: rotate_quant<3, Form::plain, false>
// compile-check: rotate_and_clear<1, false>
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

template <int HELD, Form FORM, bool SHARED>
__global__ void __launch_bounds__(MOST_THREADS<HELD>, 1)
rotate_quant(const __grid_constant__ Rotation rotation, const u32* code, u32 early_bytes) {
  if constexpr (SHARED) mailbox<float>().open();
  start(code, early_bytes);
  rotate_rows<HELD, FORM, SHARED>(rotation);
}

// The last `clearers` blocks along x also clear `count` fours of the sums of int8.cu.
template <int HELD, bool SHARED>
__global__ void __launch_bounds__(MOST_THREADS<HELD>, 1)
rotate_and_clear(const __grid_constant__ Rotation rotation, const u32* code, u32 early_bytes,
                 int4* sums, u64 count, u32 clearers) {
  const bool rotates = blockIdx.x < rotation.rows;
  if constexpr (SHARED)
    if (rotates) mailbox<float>().open();
  start(code, early_bytes);
  if (rotates) rotate_rows<HELD, Form::int8, SHARED>(rotation);
  if (const u32 clearer = gridDim.x - 1 - blockIdx.x; clearer < clearers) {
    const u32 first = (blockIdx.y * clearers + clearer) * blockDim.x + threadIdx.x;
    for (u64 i = first; i < count; i += gridDim.y * clearers * blockDim.x) sums[i] = {};
  }
}

// The last `decoders` blocks of the grid also decode W, which is `across` tiles wide. Hopper only.
template <int HELD, int PAIR_BITS, Codebook CODEBOOK>
__global__ void __launch_bounds__(MOST_THREADS<HELD>, 1)
rotate_and_decode(const __grid_constant__ Rotation rotation, const u32* code, u32 early_bytes,
                  DecodedColumns* decoded, int across, int decoders) {
#if TARGET_ARCH == 90
  start(code, early_bytes);
  if (blockIdx.x < rotation.rows) rotate_rows<HELD, Form::tiled, false>(rotation);
  // Neighbouring columns go to different blocks, so that a small W still spreads over them all.
  if (const int decoder = gridDim.x - 1 - blockIdx.x; decoder < decoders)
    decode_ahead<PAIR_BITS, CODEBOOK>(code, decoded, rotation.chunks, across,
                                 decoder + threadIdx.x / 32 * decoders, blockDim.x / 32 * decoders);
#endif
}
