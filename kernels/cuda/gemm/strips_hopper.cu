// Packed weights by up to eight tokens, on Hopper. Decoding takes as long as reading, so every
// multiprocessor gets its share, and many warps. Weights go from global memory to registers.
//
// A *strip* is the 16 rows that one warp has of a block. A worker takes some strips, and all of x.
// The warps of a strip take its chunks in rounds, one each, and add up in shared memory.
// compile-check: strips<Int4<BFloat16, 128>>
// compile-check: strips<Fp4<Half, 32>>
#include "output.cuh"

#if TARGET_ARCH == 90
constexpr int X_PARTS = 8, PADDING = 16;  // which spreads the rows of x over the banks

// What a thread has of one chunk.
template <class Format> struct Pieces {
  static constexpr int STEPS = Format::GROUP_STEPS ? Format::GROUP_STEPS : 8;  // of each
  typename Format::template Piece<STEPS> at[8 / STEPS];

  INLINE void read(const typename Format::Chunk& chunk, u32 thread) {
#pragma unroll
    for (int i = 0; i < 8 / STEPS; ++i)
      at[i] = Format::template read<STEPS>(chunk, i * STEPS, thread);
  }

  // x: this lane's address for load_matrices.
  INLINE void add(float (&sums)[4], u32 x) const {
#pragma unroll
    for (int piece = 0; piece < 8 / STEPS; ++piece) {
      float group[4] = {};
      auto& to = Format::GROUP_STEPS ? group : sums;
#pragma unroll
      for (int step = 0; step < STEPS; step += 2) {
        u32 a[2][4], b[4];
        Format::decode(a, at[piece], step);
        load_matrices(b, x + 32 * (piece * STEPS + step));
        for (int s = 0; s < 2; ++s) mma<typename Format::W>(to, a[s], b[2 * s], b[2 * s + 1]);
      }
      if constexpr (Format::GROUP_STEPS) {
        const float2 scales = Format::scales(at[piece]);
        for (int i = 0; i < 4; ++i) sums[i] += group[i] * (i < 2 ? scales.x : scales.y);
      }
    }
  }
};
#endif

// A worker has `count` strips of `warps` warps, and at least a warp for each row of x. per_count is
// 1,024 / count, rounded up. K must fill its chunks. x comes in parts for 2^shift rounds each, so
// that the first round need not wait for all of it.
// Dynamic shared memory: the warps' sums, and then the padded rows of x.
template <class Format>
__global__ void __launch_bounds__(28 * 32)
strips(const __grid_constant__ Product product, int count, int per_count, int warps, int shift) {
#if TARGET_ARCH == 90
  extern __shared__ Vector<float, 4> given[][32];
  __shared__ Barrier has_x[X_PARTS];
  u8* x = reinterpret_cast<u8*>(given + count * warps);
  const u32 warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
  const u32 turn = warp * per_count >> 10;
  const u32 strip = blockIdx.x * count + warp - turn * count, thread = strip % 8 * 32 + lane;
  const u32 chunks = product.schedule.chunks, pitch = product.x_bytes + PADDING;
  const auto* chunk = static_cast<const typename Format::Chunk*>(product.weights) +
                      (u64(min(strip / 8, product.schedule.blocks - 1)) * chunks + turn);
  Pieces<Format> next = {};  // without this and the test, the compiler waits here for the loads
  if (turn < chunks) next.read(*chunk, thread);
  let_next_kernel_start();
  if (is_elected_lane()) {
#pragma unroll 1
    for (int i = warp; i < X_PARTS; i += count * warps) has_x[i].init(product.rows);
    publish_barriers();
  }
  __syncthreads();
  wait_for_previous_kernel();
  if (warp < product.rows && is_elected_lane()) {
    const int most = 256 * warps << shift;
    const u8* row = product.x + warp * product.x_pitch;
#pragma unroll 1
    for (int part = 0, byte = 0; byte < product.x_bytes; ++part, byte += most) {
      const int bytes = min(product.x_bytes - byte, most);
      has_x[part].arrive_expecting(bytes);
      bulk_copy(x + warp * pitch + byte, row + byte, bytes, has_x[part]);
    }
  }
  Output<false> output(product, Format::UNIT);
  output.aim(Tile(strip, product.rows), 8);
  const int token = min(lane % 8, product.rows - 1);
  u32 own_x = shared_address(x) + token * pitch + 256 * turn + lane / 8 * 16;

  Vector<float, 4> sums = {};
#pragma unroll 1
  for (int round = 0, left = chunks - turn; left > 0; ++round, own_x += 256 * warps) {
    const auto now = next;
    chunk += warps, left -= warps;
    if (left > 0) next.read(*chunk, thread);
    has_x[round >> shift].wait(0);  // a loop, which also keeps the compiler from reading later
    now.add(sums.at, own_x);
  }
  given[warp][lane] = sums;
  __syncthreads();
  if (turn > 0) return;
#pragma unroll 4
  for (int other = 1; other < warps; ++other) {
    const auto part = given[warp + other * count][lane];
    for (int i = 0; i < 4; ++i) sums.at[i] += part.at[i];
  }
  output.write<false>(sums.at, 0);
#endif
}
