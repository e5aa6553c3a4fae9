// dequantize: GGUF blocks to float32, with the roundings of ggml's own decoders.
// compile-check: dequantize<q2_K>
// compile-check: dequantize<q8_K>
// compile-check: dequantize<iq4_xs>
// compile-check: dequantize<mxfp4>
// compile-check: dequantize<iq1_m>
// compile-check: widen<BFloat16>
#include "../include/gguf.cuh"

constexpr int THREADS = 128;
constexpr int PASSES = 8;  // a thread's loads for all of its passes are in flight together

// Unlike `*`, this is never fused with a sum, and keeps subnormals under CuPy's -ftz=true: mxfp4
// and q8_K have subnormal scales whose products are normal.
INLINE float times(float a, float b) {
  float product;
  asm("mul.rn.f32 %0, %1, %2;" : "=f"(product) : "f"(a), "f"(b));
  return product;
}

template <class Block> INLINE float group_scale(const Block& block, u32 group) {
  if constexpr (Block::SCALING == Scaling::Exponent)  // 2^(e - 128) is subnormal for e < 2
    return __uint_as_float(block.e < 2 ? 0x00200000 << block.e : (block.e - 1) << 23);
  else if constexpr (Block::SCALING == Scaling::E4M3Groups)  // as an f16 it is 2^8 too small
    return to_float(Half{u16(block.scale_bits(group) << 7)}) * 0x1p7f;
  else if constexpr (Block::GROUP == Block::SIZE)
    return to_float(block.d);
  else
    return times(to_float(d_of(block)), block.scale(group) * Block::D_UNIT);
}

// Weights 4 * quad to 4 * quad + 3.
template <class Block>
INLINE Vector<float, 4> decode_quad(const Block& block, u32 quad, const u32* grid) {
  u32 group = quad / (Block::GROUP / 4);
  float scale = group_scale(block, group);
  u32 levels = Block::biased_levels(codes_of(block, quad, grid));
  Vector<float, 4> weights;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    float in_mantissa = __uint_as_float(pick_bytes(0x4b000000, levels, 0x3004 + i));
    weights.at[i] = times(scale, in_mantissa - (0x1p23f + Block::ZERO));
    if constexpr (Block::SCALING == Scaling::GroupsAndMins)
      weights.at[i] -= times(to_float(block.dmin), block.min(group));
    if constexpr (Block::SCALING == Scaling::BlockAndMin) weights.at[i] += to_float(block.m);
  }
  return weights;
}

// q: `count` blocks. y: [count, Block::SIZE].
// Most of the traffic is y, so a warp stores 512 consecutive bytes and reads q in pieces.
// A thread has the same place in each of its blocks, and works out its shifts and offsets once.
// Unless told that one block will do, ptxas saves registers by waiting between the loads.
template <class Block>
__global__ void __launch_bounds__(THREADS, 1)
    dequantize(const Block* q, const u32* __restrict__ grid, float* y, i64 count) {
  constexpr int QUADS = Block::SIZE / 4, BLOCKS_PER_PASS = THREADS / QUADS;
  const i64 first = i64(blockIdx.x) * PASSES * BLOCKS_PER_PASS;
  const u32 last = min(count - first, i64(PASSES * BLOCKS_PER_PASS)) - 1;
  const u32 block = threadIdx.x / QUADS, quad = threadIdx.x % QUADS;
  q += first, y += first * Block::SIZE + 4 * threadIdx.x;
  let_next_kernel_start();
  wait_for_previous_kernel();

  Vector<float, 4> weights[PASSES];
#pragma unroll
  for (int pass = 0; pass < PASSES; ++pass)
    weights[pass] = decode_quad(q[min(block + pass * BLOCKS_PER_PASS, last)], quad, grid);
#pragma unroll
  for (int pass = 0; pass < PASSES; ++pass)
    if (block + pass * BLOCKS_PER_PASS <= last) store_vector(y + 4 * THREADS * pass, weights[pass]);
}

// The floating types, which have no blocks. q and y: [count].
template <class T>
__global__ void __launch_bounds__(THREADS) widen(const T* q, float* y, i64 count) {
  const i64 first = i64(blockIdx.x) * 4 * PASSES * THREADS + threadIdx.x;
  let_next_kernel_start();
  wait_for_previous_kernel();

  T values[4 * PASSES];
#pragma unroll
  for (int i = 0; i < 4 * PASSES; ++i) values[i] = q[min(first + i * THREADS, count - 1)];
#pragma unroll
  for (int i = 0; i < 4 * PASSES; ++i)
    if (first + i * THREADS < count) y[first + i * THREADS] = to_float(values[i]);
}
