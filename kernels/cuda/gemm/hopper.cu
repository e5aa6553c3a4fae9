// The product on Hopper: wgmma, fed by the copy engine. Packed weights are decoded into registers,
// and plain ones are read by the tensor cores themselves.
// compile-check: product<Plain<BFloat16>, 256>
// compile-check: product<Plain<E4m3>, 256>
// compile-check: product<Int4<BFloat16, 128>, 16>
// compile-check: product<Fp4<Half, 16>, 64>
#include "output.cuh"
#include "../include/tensor_map.cuh"

#if TARGET_ARCH == 90
#include "../include/wgmma16.cuh"

// One warp fetches weights, which need not wait for the previous kernel, and another x.
template <class Format, int TOKENS>
INLINE void fetch(const Product& product, const Schedule& schedule, const TensorMap& x,
                  Turn<Stage<Format, TOKENS>> stage, bool is_weights) {
  using Chunk = typename Format::Chunk;
  using Own = Stage<Format, TOKENS>;
  if (!is_weights) x.prefetch(), wait_for_previous_kernel();
  for (Segments work(schedule); work.next();) {
    const Tile tile(product, schedule, work.tile, TOKENS);
    const Chunk* chunks = tile.chunks<Chunk>(product);
#pragma unroll 1
    for (int chunk = work.first; chunk < work.end; ++chunk, stage.advance()) {
      stage->is_free.wait(stage.parity ^ 1);
      if (is_elected_lane()) {
        Barrier& done = stage->is_full;
        done.arrive_expecting(is_weights ? sizeof(Chunk) : sizeof(stage->x));
        if (!is_weights) {
          for (int slab = 0; slab < Own::SLABS; ++slab)
            x.copy(stage->x[slab], chunk * Own::X_BYTES + 128 * slab, tile.first_row, done);
        } else if (product.is_read_once) {
          bulk_stream(&stage->weights, chunks + chunk, sizeof(Chunk), done);
        } else {
          bulk_copy(&stage->weights, chunks + chunk, sizeof(Chunk), done);
        }
      }
      if (Own::HAS_SCALES && !is_weights) {
        stage->fetch_scales(product, tile, chunk, chunk == work.end - 1, threadIdx.x % 32, 32);
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(
            shared_address(&stage->is_full)) : "memory");
      }
      __syncwarp();
    }
  }
  if (Own::HAS_SCALES) asm volatile("cp.async.wait_all;" ::: "memory");
}

// Starts COUNT steps, for the tokens from `token` on. A group's first step replaces the sums.
template <int COUNT, class Format, int TOKENS, class Sums>
INLINE void start_steps(Sums& sums, const Turn<Stage<Format, TOKENS>>& stage, int first, int token) {
  using W = typename Format::W;
  u32 a[COUNT][4];
  if constexpr (Format::IS_PACKED) {
    Format::decode(a, stage->weights, first);
#pragma unroll
    for (int i = 0; i < 4 * COUNT; ++i) asm volatile("" : "+r"(a[i / 4][i % 4]));  // before the fence
  }
  const u32 weights = stage.address + sizeof(stage->x) + uniform(threadIdx.x / 128) * 64 * 128;
  wgmma_begin();
#pragma unroll
  for (int step = first; step < first + COUNT; ++step) {
    const u64 b = swizzled_rows(stage.address + (step / 4 * TOKENS + token) * 128, step % 4 * 32);
    const bool is_first = Format::GROUP_STEPS && step % max(Format::GROUP_STEPS, 1) == 0;
    if constexpr (Format::IS_PACKED) {
      if (is_first) wgmma<W, false, false>(sums, a[step - first], b);
      else wgmma<W>(sums, a[step - first], b);
    } else if constexpr (sizeof(W) == 1) {
      if (is_first) wgmma_bytes<false>(sums, swizzled_rows(weights, 32 * step), b);
      else wgmma_bytes<true>(sums, swizzled_rows(weights, 32 * step), b);
    } else {
      wgmma<W>(sums, swizzled_rows(weights, 32 * step), b);
    }
  }
  wgmma_commit();
}

#ifndef ONE_ARRIVES
#define ONE_ARRIVES 0
#endif
INLINE void release(Barrier& is_free) {
#if ONE_ARRIVES
  __syncwarp();
  if (is_elected_lane()) is_free.arrive();
#else
  is_free.arrive();
#endif
}

// sums += the next `chunks` stages. The tensor cores take some steps while the next are decoded.
template <class Format, int TOKENS>
INLINE void multiply(float (&sums)[TOKENS / 2], Turn<Stage<Format, TOKENS>>& stage, int chunks) {
  auto previous = stage;
  pin(sums);
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk, previous = stage, stage.advance()) {
    stage->is_full.wait(stage.parity);
#pragma unroll
    for (int step = 0; step < Format::STEPS; step += 4) {
      start_steps<4>(sums, stage, step, 0);
      wgmma_wait<1>();
      if (step == 0 && chunk > 0) release(previous->is_free);
    }
  }
  wgmma_wait<0>();
  pin(sums);
  release(previous->is_free);
}

// The same where each group's sum is scaled. One warpgroup scales while the other multiplies.
template <class Format, int TOKENS>
INLINE void multiply_groups(const Product& product, float (&sums)[TOKENS / 2],
                            Turn<Stage<Format, TOKENS>>& stage, int chunks) {
  constexpr int WIDTH = TOKENS < 128 ? TOKENS : 128;  // a wider group would not fit the registers
  constexpr int COUNT = Format::GROUP_STEPS < 4 ? Format::GROUP_STEPS : 4;
  typename Format::Sum group[WIDTH / 2] = {};
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk, stage.advance()) {
    stage->is_full.wait(stage.parity);
#pragma unroll
    for (int token = 0; token < TOKENS; token += WIDTH) {
#pragma unroll
      for (int step = 0; step < Format::STEPS; step += COUNT) {
        if (step % Format::GROUP_STEPS == 0) pin(group);
        start_steps<COUNT>(group, stage, step, token);
        if ((step + COUNT) % Format::GROUP_STEPS) continue;
        wgmma_wait<0>();
        pin(group);
        stage->promote(product, sums + token / 2, group, step, token);
      }
    }
    if (chunk == chunks - 1) stage->scale_tokens(product, sums);
    release(stage->is_free);
  }
}
#endif

// Two warpgroups multiply, and two more warps fetch. From 128 tokens on, two idle warps complete
// the third warpgroup, so that it can give up registers. Below that, few registers leave room for
// the next kernel's blocks. Dynamic shared memory: the stages.
template <class Format, int TOKENS>
__global__ void __maxnreg__(TOKENS <= 16 ? 96 : TOKENS <= 64 && !Format::IS_PACKED ? 96 : 168)
product(const __grid_constant__ Product product, const __grid_constant__ TensorMap x, int stages) {
#if TARGET_ARCH == 90
  using Own = Stage<Format, TOKENS>;
  extern __shared__ __align__(1024) u8 memory[];
  auto* ring = reinterpret_cast<Own*>(memory);
  const int warp = uniform(threadIdx.x / 32);
  let_next_kernel_start();
  const Schedule schedule = product.live_schedule();
  if (threadIdx.x < stages) {
    ring[threadIdx.x].is_full.init(2 + 32 * Own::HAS_SCALES);
    ring[threadIdx.x].is_free.init(ONE_ARRIVES ? 8 : MULTIPLYING_THREADS);
    publish_barriers();
  }
  __syncthreads();

  const u32 start = uniform(shared_address(ring));
  Turn<Own> stage = {start, start + stages * u32(sizeof(Own))};
  if (warp >= 8) {
    if constexpr (TOKENS >= 128) keep_registers<40>();
    if (warp < 10) fetch(product, schedule, x, stage, warp == 8);
    return;
  }
  if constexpr (TOKENS >= 128) take_registers<232>();

  wait_for_previous_kernel();
  for (Segments work(schedule); uniform(work.next()); __syncwarp()) {
    const Output<false> output(product, Tile(product, schedule, work.tile, TOKENS), Format::UNIT);
    const int chunks = uniform(work.end - work.first);
    float sums[TOKENS / 2] = {};
    if constexpr (Format::GROUP_STEPS) multiply_groups(product, sums, stage, chunks);
    else multiply(sums, stage, chunks);
    output.deliver<!Own::HAS_SCALES && TOKENS <= 128>(sums, work.slot);
  }
#endif
}
