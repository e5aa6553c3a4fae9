// The product on Hopper: wgmma, fed by the copy engine. Packed weights are decoded into registers,
// and plain ones are read by the tensor cores themselves.
//
// Clusters have two uses. Large products are short of L2's bandwidth, so workers are *paired*:
// two take neighbouring blocks for the same tokens, and each fetches half of x for both. Products
// with few tiles are *gathered*: a cluster splits one tile, and adds it up in shared memory.
// compile-check: product<Plain<BFloat16>, 256>
// compile-check: product<Across<E4m3>, 128>
// compile-check: product<Int4<BFloat16, 128>, 16>
// compile-check: product<Fp4<Half, 16>, 64>
#include "lines.cuh"
#include "../include/tensor_map.cuh"

#if TARGET_ARCH == 90
#include "../include/wgmma16.cuh"

// A tile of 256 tokens that is at most half full takes half the time.
template <int TOKENS> INLINE bool is_short(const Tile& tile) {
  return TOKENS == 256 && tile.rows <= 128;
}

template <class Format, int TOKENS>
INLINE void fetch_x(Stage<Format, TOKENS>& stage, const TensorMap& x, const Tile& tile, int chunk,
                    bool is_paired) {
  const int token = is_paired ? blockIdx.x % 2 * TOKENS / 2 : 0;
  const bool is_halved = is_paired && is_short<TOKENS>(tile);
  stage.is_full.arrive_expecting(sizeof(stage.x) >> is_halved);
  for (int slab = 0; slab < stage.SLABS; ++slab) {
    const int byte = chunk * stage.X_BYTES + 128 * slab, row = tile.first_row + token;
    u8* to = stage.x[slab] + 128 * token;
    if (!is_paired) x.copy(to, byte, row, stage.is_full);
    else if (!(is_halved && token)) x.copy_to_both(to, byte, row, stage.is_full);
  }
}

// One warp fetches weights, which need not wait for the previous kernel, and another x.
template <class Format, int TOKENS>
INLINE void fetch(const Product& product, const Schedule& schedule, const TensorMap& x,
                  Turn<Stage<Format, TOKENS>> stage, bool is_weights, bool is_paired) {
  using Chunk = typename Format::Chunk;
  constexpr bool HAS_SCALES = Stage<Format, TOKENS>::HAS_SCALES;
  if (!is_weights) x.prefetch(), wait_for_previous_kernel();
  for (Segments work(schedule); work.next();) {
    const Tile tile(product, schedule, work.tile, TOKENS);
    const Chunk* chunks = tile.chunks<Chunk>(product);
    const int end = min(work.end, product.schedule.chunks);
#pragma unroll 1
    for (int chunk = work.first; chunk < end; ++chunk, stage.advance(), __syncwarp()) {
      stage->is_free.wait(stage.parity ^ 1);
      Barrier& done = stage->is_full;
      if (!is_weights) {
        if (is_elected_lane()) fetch_x(*stage, x, tile, chunk, is_paired);
        if constexpr (HAS_SCALES) {
          stage->fetch_scales(product, tile, chunk, chunk == end - 1, threadIdx.x % 32, 32);
          asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(
              shared_address(&done)) : "memory");
        }
      } else if (is_elected_lane()) {
        done.arrive_expecting(sizeof(Chunk));
        if (product.is_read_once) bulk_stream(&stage->weights, chunks + chunk, sizeof(Chunk), done);
        else bulk_copy(&stage->weights, chunks + chunk, sizeof(Chunk), done);
      }
    }
  }
  if (HAS_SCALES) asm volatile("cp.async.wait_all;" ::: "memory");
}

// The block scales of an Across format come straight from global memory. A token's lie side by
// side, so its four lanes each load one of the next four chunks', from the same sector.
template <int TOKENS> struct BlockScales {
  static constexpr int OWN = (TOKENS + 63) / 64;
  const Product& product;
  const Tile& tile;
  float now[OWN], next[OWN], of_block;

  INLINE void load(int first) {
    const int chunks = product.schedule.chunks, chunk = min(first + threadIdx.x % 4, chunks - 1);
    const float* own = product.token_scales + i64(tile.first_row) * chunks + chunk;
    int token = threadIdx.x / 32 * 16 + own_pair() % 8;
    asm volatile("" : "+r"(token));  // or the addresses would stay in registers
#pragma unroll
    for (int i = 0; i < OWN; ++i)
      next[i] = __ldcg(own + min(token + i / 2 * 128 + i % 2 * 8, tile.rows - 1) * chunks);
    of_block = __ldcg(product.channel_scales + i64(tile.block) * chunks + chunk);
  }

  // For this thread's two of the 128 tokens from `token` on. Call it in order, after load(0).
  INLINE float2 at(int chunk, int token) {
    if (token == 0 && chunk % 4 == 0) {
#pragma unroll
      for (int i = 0; i < OWN; ++i) now[i] = next[i] * of_block;
      load(chunk + 4);
    }
    return {__shfl_sync(ALL_LANES, now[token / 64], chunk % 4, 4),
            __shfl_sync(ALL_LANES, now[token / 64 + 1], chunk % 4, 4)};
  }
};

// A multiplying thread's way through the ring of stages.
template <class Format, int TOKENS> struct Multiplier {
  using Own = Stage<Format, TOKENS>;
  const Product& product;
  Turn<Own> stage;
  const bool is_paired;
  const u32 own_rows = uniform(threadIdx.x / 128) * 64 * 128;  // of the first operand, in bytes

  // Left alone, the warpgroups may fall into step, and decode while the tensor cores stand idle.
  static constexpr bool TAKES_TURNS = Format::GROUP_STEPS == 8;
  INLINE void wait_for_turn() const {
    if (TAKES_TURNS) sync_threads(own_rows ? 3 : 2, MULTIPLYING_THREADS);
  }
  INLINE void pass_turn() const {
    if (TAKES_TURNS) arrive_threads(own_rows ? 2 : 3, MULTIPLYING_THREADS);
  }

  // sums += the next `chunks` stages. The tensor cores take some steps while the next are decoded.
  template <int SUMS> INLINE void add(float (&sums)[SUMS], int chunks) {
    auto previous = stage;
    pin(sums);
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk, previous = stage, stage.advance()) {
      stage->is_full.wait(stage.parity);
#pragma unroll
      for (int step = 0; step < Format::STEPS; step += 4) {
        start_steps<4>(sums, step, 0);
        wgmma_wait<1>();
        if (step == 0 && chunk > 0) release(previous->is_free);
      }
    }
    wgmma_wait<0>();
    pin(sums);
    release(previous->is_free);
  }

  // The same where each group's sum is scaled. One warpgroup scales while the other multiplies.
  INLINE void add_groups(float (&sums)[TOKENS / 2], const Tile& tile, int chunks, bool is_short) {
    constexpr int WIDTH = TOKENS < 128 ? TOKENS : 128;  // a wider group would not fit the registers
    typename Format::Sum group[WIDTH / 2] = {};
    BlockScales<TOKENS> block_scales{product, tile};
    if constexpr (IS_ACROSS<Format>) block_scales.load(0);
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk, stage.advance()) {
      stage->is_full.wait(stage.parity);
#pragma unroll
      for (int token = 0; token < TOKENS; token += WIDTH) {
        if (token && is_short) break;
#pragma unroll
        for (int first = 0; first < Format::STEPS; first += Format::GROUP_STEPS) {
          float2 scales = stage->row_scales(first);
          pin(group);
          start_steps<Format::GROUP_STEPS>(group, first, token);
          pass_turn();
          if constexpr (IS_ACROSS<Format>) scales = block_scales.at(chunk, token);
          wgmma_wait<0>();
          pin(group);
          stage->promote(product, sums + token / 2, group, scales, token);
        }
      }
      if (chunk == chunks - 1) stage->scale_tokens(product, sums);
      release(stage->is_free);
    }
  }

 private:
  // Starts COUNT steps, for the tokens from `token` on. A group's first step replaces the sums.
  template <int COUNT, class Sums> INLINE void start_steps(Sums& sums, int first, int token) const {
    using W = typename Format::W;
    u32 decoded[COUNT][4];
    if constexpr (Format::IS_PACKED) {
      Format::decode(decoded, stage->weights, first);
#pragma unroll
      for (int i = 0; i < 4 * COUNT; ++i)  // keeps the decoding before the fence
        asm volatile("" : "+r"(decoded[i / 4][i % 4]));
    }
    if (first == 0) wait_for_turn();
    wgmma_begin();
#pragma unroll
    for (int step = first; step < first + COUNT; ++step) {
      const u32 x = stage.address + (step / 4 * TOKENS + token) * 128;
      const u32 w = stage.address + sizeof(Own::x);
      const u64 a = swizzled_rows((IS_ACROSS<Format> ? x : w) + own_rows, step % 4 * 32);
      const u64 b = swizzled_rows(IS_ACROSS<Format> ? w : x, step % 4 * 32);
      const bool is_first = Format::GROUP_STEPS && step % max(Format::GROUP_STEPS, 1) == 0;
      if constexpr (Format::IS_PACKED) {
        if (is_first) wgmma<W, false, false>(sums, decoded[step - first], b);
        else wgmma<W>(sums, decoded[step - first], b);
      } else if constexpr (sizeof(W) == 1) {
        if (is_first) wgmma_bytes<false>(sums, a, b);
        else wgmma_bytes<true>(sums, a, b);
      } else {
        wgmma<W>(sums, a, b);
      }
    }
    wgmma_commit();
  }

  // Alone, each thread arrives, as racecheck wants. In a pair, each warp does in both blocks.
  INLINE void release(Barrier& is_free) const {
    if (!is_paired) return is_free.arrive();
    __syncwarp();
    if (threadIdx.x % 32 < 2)
      asm volatile("mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [%0];" ::"r"(
          address_in(threadIdx.x % 2, &is_free)) : "memory");
  }
};

// Each block leaves its sums in its stages, and then adds up some of the tokens. The stages'
// barriers are left alone, since an arrival may still be on its way.
template <class Stage, int SUMS>
INLINE void gather(const Output<false>& output, const float (&sums)[SUMS], Stage* ring, int parts) {
  constexpr u32 IN_STAGE = (sizeof(ring->x) + sizeof(ring->weights)) / (16 * MULTIPLYING_THREADS);
  constexpr int EIGHTS = SUMS >= 64 ? 2 : 1;
  auto place = [&](u32 eight) {
    auto* stage = reinterpret_cast<float4*>(ring + eight / IN_STAGE);
    return stage + eight % IN_STAGE * MULTIPLYING_THREADS + threadIdx.x;
  };
  sync_threads(1, MULTIPLYING_THREADS);
  output.leave(sums, place);
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  arrive_in_cluster(), wait_for_cluster();
#pragma unroll 1
  for (int first = blockIdx.x % parts * EIGHTS; first < SUMS / 4; first += parts * EIGHTS) {
    output.add_up<EIGHTS>(first, parts, [&](int rank, int eight) {
      float4 part;
      asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(part.x), "=f"(part.y), "=f"(part.z), "=f"(part.w)
                   : "r"(address_in(rank, place(eight))));
      return part;
    });
  }
  __syncwarp();
}
#endif

// Two warpgroups multiply, and two more warps fetch. From 128 tokens on, two idle warps complete
// the third warpgroup, so that it can give up registers. Below that, few registers leave room for
// the next kernel's blocks. Dynamic shared memory: the stages, and from 128 tokens on the Lines.
template <class Format, int TOKENS>
__global__ void __maxnreg__(TOKENS <= (Format::IS_PACKED ? 16 : 64) ? 96 : 168)
product(const __grid_constant__ Product product, const __grid_constant__ TensorMap x, int stages,
        int cluster) {
#if TARGET_ARCH == 90
  using Own = Stage<Format, TOKENS>;
  extern __shared__ __align__(1024) u8 memory[];
  auto* ring = reinterpret_cast<Own*>(memory);
  const int warp = uniform(threadIdx.x / 32);
  const bool is_gathered = cluster > 1 && product.schedule.share;
  const bool is_paired = TOKENS >= 128 && !Format::IS_PACKED && cluster > 1 && !is_gathered;
  let_next_kernel_start();
  Schedule schedule = product.live_schedule();
  if (is_gathered) schedule.chunks = cluster * schedule.share;  // the last share may be short
  if (threadIdx.x < stages) {
    ring[threadIdx.x].is_full.init(2 + 32 * Own::HAS_SCALES);
    ring[threadIdx.x].is_free.init(is_paired ? 2 * MULTIPLYING_THREADS / 32 : MULTIPLYING_THREADS);
    publish_barriers();
  }
  __syncthreads();
  if (is_paired) arrive_in_cluster(), wait_for_cluster();

  const u32 start = uniform(shared_address(ring));
  const Turn<Own> first = {start, start + stages * u32(sizeof(Own))};
  if (warp >= 8) {
    if constexpr (TOKENS >= 128) keep_registers<40>();
    if (warp < 10) fetch(product, schedule, x, first, warp == 8, is_paired);
    return;
  }
  if constexpr (TOKENS >= 128) take_registers<232>();

  Multiplier<Format, TOKENS> multiplier{product, first, is_paired};
  if (warp >= 4) multiplier.pass_turn();
  wait_for_previous_kernel();
  for (Segments work(schedule); uniform(work.next()); __syncwarp()) {
    const Tile tile(product, schedule, work.tile, TOKENS);
    const Output<false> output(product, tile, Format::UNIT);
    const int chunks = uniform(min(work.end, product.schedule.chunks) - work.first);
    const bool is_half_full = TOKENS == 256 && uniform(is_short<TOKENS>(tile));
    float sums[TOKENS / 2] = {};
    if constexpr (Format::GROUP_STEPS) multiplier.add_groups(sums, tile, chunks, is_half_full);
    else if (is_half_full) multiplier.add(reinterpret_cast<float(&)[TOKENS / 4]>(sums), chunks);
    else multiplier.add(sums, chunks);

    auto* lines = reinterpret_cast<Lines*>(ring + stages);
    if constexpr (IS_ACROSS<Format>) lines->write_across(output, tile, sums);
    else if (is_gathered) gather(output, sums, ring, cluster);
    else if (work.slot >= 0) output.leave_in_slot(sums, work.slot);
    else if constexpr (TOKENS >= 128) lines->write<!Own::HAS_SCALES>(output, tile, sums);
    else output.write<!Own::HAS_SCALES>(sums, 0);
  }
  if (warp < 4) multiplier.wait_for_turn();  // which the last group has passed on
  if (cluster > 1) arrive_in_cluster(), wait_for_cluster();  // others may still use this block
#endif
}
