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
// compile-check: product<Narrow<Half>, 64>
#include "boxes.cuh"
#include "../include/tensor_map.cuh"

#if TARGET_ARCH == 90
#include "../include/wgmma16.cuh"

// Narrow tiles are numbered down one half block after another. Workers with neighbouring numbers
// run side by side, and then ask L2 for the same weights together. Bands take a third longer.
template <class Format, int TOKENS>
INLINE Tile tile_at(const Product& product, const Schedule& schedule, u32 number) {
  Tile tile(product, schedule, IS_NARROW<Format> ? 0 : number, TOKENS);
  if constexpr (IS_NARROW<Format>) {
    tile.block = number / schedule.token_tiles;
    tile.first_row = number % schedule.token_tiles * TOKENS;
    tile.rows = min(TOKENS, product.rows - tile.first_row);
  }
  return tile;
}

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

// The tile's `block` counts half blocks, and `chunk` pairs of chunks. An odd last chunk comes
// twice, the second time beside zeros of x.
INLINE void fetch_narrow(RowsChunk& to, const Product& product, const Tile& tile, int chunk,
                         Barrier& done) {
  constexpr int HALF = sizeof(RowsChunk) / 2;
  const int chunks = (product.x_bytes + 127) / 128;
  const auto* own = static_cast<const RowsChunk*>(product.weights) + i64(tile.block / 2) * chunks;
  for (int i = 0; i < 2; ++i) {
    const u8* from = own[min(2 * chunk + i, chunks - 1)].bytes + tile.block % 2 * HALF;
    bulk_copy(to.bytes + i * HALF, from, HALF, done);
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
    const Tile tile = tile_at<Format, TOKENS>(product, schedule, work.tile);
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
        Chunk* to = &stage->weights;
        if constexpr (IS_NARROW<Format>) fetch_narrow(*to, product, tile, chunk, done);
        else if (product.is_read_once) bulk_stream(to, chunks + chunk, sizeof(Chunk), done);
        else bulk_copy(to, chunks + chunk, sizeof(Chunk), done);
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

  // For this thread's two of each 128 tokens. Call it in order, after load(0).
  INLINE void take(float2* scales, int chunk) {
    if (chunk % 4 == 0) {
#pragma unroll
      for (int i = 0; i < OWN; ++i) now[i] = next[i] * of_block;
      load(chunk + 4);
    }
    auto own = [&](int i) { return __shfl_sync(ALL_LANES, now[i], chunk % 4, 4); };
#pragma unroll
    for (int i = 0; i < OWN / 2; ++i) scales[i] = {own(2 * i), own(2 * i + 1)};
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

  // sums += the next `chunks` stages, in the way that suits the format and the tile.
  INLINE void add_tile(float (&sums)[TOKENS / 2], const Tile& tile, int chunks) {
    if constexpr (TOKENS == 16 && Format::IS_PACKED) {
      if (uniform(tile.rows <= 8)) return add_eight(sums, chunks);
    } else if constexpr (TOKENS == 256) {
      if (uniform(is_short<TOKENS>(tile))) return add_first<128>(sums, tile, chunks);
    }
    add_first<TOKENS>(sums, tile, chunks);
  }

 private:
  template <int LIVE>
  INLINE void add_first(float (&sums)[TOKENS / 2], const Tile& tile, int chunks) {
    if constexpr (Format::GROUP_STEPS) add_groups<LIVE>(sums, tile, chunks);
    else add(reinterpret_cast<float(&)[LIVE / 2]>(sums), chunks);
  }

  // The tensor cores take some steps while the next are decoded. Where the ring is short, a stage
  // is released at once, and the other warpgroup fills the gap.
  template <int SUMS> INLINE void add(float (&sums)[SUMS], int chunks) {
    constexpr bool IS_EAGER = TOKENS == 256 || IS_NARROW<Format>;
    auto previous = stage;
    pin(sums);
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk, previous = stage, stage.advance()) {
      stage->is_full.wait(stage.parity);
#pragma unroll
      for (int step = 0; step < Format::STEPS; step += 4) {
        start_steps<4>(sums, step, 0);
        wgmma_wait<IS_EAGER ? 0 : 1>();
        if (IS_EAGER) release(stage->is_free);
        else if (step == 0 && chunk > 0) release(previous->is_free);
      }
    }
    wgmma_wait<0>();
    pin(sums);
    if (!IS_EAGER) release(previous->is_free);
  }

  // The same where each group's sum is scaled, for the first LIVE tokens. One warpgroup scales
  // while the other multiplies. That leaves no time for anything else, so a warpgroup sees to the
  // barriers and the scales while its own steps run.
  template <int LIVE>
  INLINE void add_groups(float (&sums)[TOKENS / 2], const Tile& tile, int chunks) {
    constexpr int WIDTH = LIVE < 128 ? LIVE : 128;  // a wider group would not fit the registers
    constexpr int GROUPS = Format::STEPS / Format::GROUP_STEPS, COUNT = LIVE / WIDTH * GROUPS;
    typename Format::Sum group[WIDTH / 2] = {};
    BlockScales<LIVE> block_scales{product, tile};
    if constexpr (IS_ACROSS<Format>) block_scales.load(0);
    auto previous = stage;
    stage->is_full.wait(stage.parity);
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk, previous = stage, stage.advance()) {
      auto next = stage;
      next.advance();
      float2 scales[COUNT];
#pragma unroll
      for (int i = 0; i < COUNT; ++i) {
        const int token = i / GROUPS * WIDTH, first = i % GROUPS * Format::GROUP_STEPS;
        if constexpr (!IS_ACROSS<Format>) scales[i] = stage->row_scales(first);
        pin(group);
        start_steps<Format::GROUP_STEPS>(group, first, token);
        pass_turn();
        if constexpr (IS_ACROSS<Format>)
          if (i == 0) block_scales.take(scales, chunk);
        if (i == 0 && chunk > 0) release(previous->is_free);
        if (i == COUNT - 1 && chunk < chunks - 1) next->is_full.wait(next.parity);
        wgmma_wait<0>();
        pin(group);
        stage->promote(product, sums + token / 2, group, scales[i], token);
        pin(reinterpret_cast<float(&)[WIDTH / 2]>(sums[token / 2]));
      }
    }
    previous->scale_tokens(product, sums);
    release(previous->is_free);
  }

  // Packed weights by up to eight tokens. With so little to multiply, mma is done before wgmma
  // would have started.
  INLINE void add_eight(float (&sums)[TOKENS / 2], int chunks) {
    const int token = threadIdx.x % 8, unit = threadIdx.x % 32 / 8;
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk, stage.advance()) {
      stage->is_full.wait(stage.parity);
      u32 a[8][4], b[4][4];
      float2 scales[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        load_matrices(b[i], shared_address(stage->x[i / 2]) + swizzled(token, i % 2 * 4 + unit));
        scales[i] = Format::GROUP_STEPS ? stage->row_scales(2 * i) : float2{1, 1};
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        auto& two = reinterpret_cast<u32(&)[2][4]>(a[2 * i]);
        if constexpr (Format::GROUP_STEPS == 2) Format::decode(two, stage->weights, 2 * i);
        else if (i == 0) Format::decode(a, stage->weights, 0);
      }
      float parts[4][4] = {};
#pragma unroll
      for (int i = 0; i < 8; ++i)
        mma<typename Format::W>(parts[i / 2], a[i], b[i / 2][i % 2 * 2], b[i / 2][i % 2 * 2 + 1]);
      release(stage->is_free);
#pragma unroll
      for (int i = 0; i < 16; ++i)
        sums[i % 4] += parts[i / 4][i % 4] * (i % 4 < 2 ? scales[i / 4].x : scales[i / 4].y);
    }
  }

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
      const u32 slab = IS_NARROW<Format> ? own_rows : step / 4 * TOKENS * 128;
      const u32 x = stage.address + slab + token * 128;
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

// For more tokens than an Inbox takes. Each block leaves its sums in its stages, and then adds up
// some of the tokens. The barriers are left alone, since an arrival may still be on its way.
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

// All of a worker's whole tiles but the last are written beside the next one's products.
INLINE bool is_written_behind(const Schedule& schedule, int tile) {
  return tile + gridDim.x < schedule.whole_tiles;
}

template <int TOKENS>
INLINE void write_behind(const Product& product, const Schedule& schedule, Outbox<TOKENS>& outbox) {
  int parity = 0;
  for (int n = blockIdx.x; is_written_behind(schedule, n); n += gridDim.x, parity ^= 1) {
    const Tile tile(product, schedule, n, TOKENS);
    outbox.is_full.wait(parity);
    outbox.template write<Outbox<TOKENS>::WRITERS>(product, tile);
    outbox.is_free.arrive();
  }
}
#endif

// Two warpgroups multiply, and two more warps fetch. From 128 tokens on, two warps that write y
// complete the third warpgroup, which gives up registers. Below that, few registers leave room for
// the next kernel's blocks. Dynamic shared memory: the stages, and then one of boxes.cuh.
template <class Format, int TOKENS>
__global__ void __maxnreg__(TOKENS <= (Format::IS_PACKED ? 16 : 64) ? 96 : 168)
product(const __grid_constant__ Product product, const __grid_constant__ TensorMap x, int stages,
        int cluster) {
#if TARGET_ARCH == 90
  using Own = Stage<Format, TOKENS>;
  extern __shared__ __align__(1024) u8 memory[];
  auto* ring = reinterpret_cast<Own*>(memory);
  auto& outbox = *reinterpret_cast<Outbox<TOKENS>*>(ring + stages);
  auto& inbox = *reinterpret_cast<Inbox*>(ring + stages);
  const int warp = uniform(threadIdx.x / 32);
  const bool is_gathered = !IS_NARROW<Format> && cluster > 1 && product.schedule.share;
  const bool is_paired = TOKENS >= 128 && !Format::IS_PACKED && cluster > 1 && !is_gathered;
  const bool is_posted = TOKENS == 16 && is_gathered;
  let_next_kernel_start();
  Schedule schedule = product.live_schedule();
  if (is_gathered) schedule.chunks = cluster * schedule.share;  // the last share may be short
  if (is_elected_lane()) {  // the lanes of one warp would take turns, 50 cycles for each barrier
#pragma unroll 1
    for (int i = warp; i < stages; i += blockDim.x / 32) {
      ring[i].is_full.init(2 + 32 * Own::HAS_SCALES);
      ring[i].is_free.init(is_paired ? 2 * MULTIPLYING_THREADS / 32 : MULTIPLYING_THREADS);
    }
    if (warp == 9 && is_posted) inbox.open();
    if (warp == 9 && TOKENS >= 128 && !is_gathered) outbox.open();
    publish_barriers();
  }
  __syncthreads();
  if (is_paired) arrive_in_cluster(), wait_for_cluster();

  const u32 start = uniform(shared_address(ring));
  const Turn<Own> first = {start, start + stages * u32(sizeof(Own))};
  if (warp >= 8) {
    if constexpr (TOKENS >= 128) keep_registers<40>();
    if (warp < 10) fetch(product, schedule, x, first, warp == 8, is_paired);
    else if constexpr (TOKENS >= 128) write_behind(product, schedule, outbox);
    return;
  }
  if constexpr (TOKENS >= 128) take_registers<232>();
  if (is_posted) arrive_in_cluster();

  Multiplier<Format, TOKENS> multiplier{product, first, is_paired};
  if (warp >= 4) multiplier.pass_turn();
  wait_for_previous_kernel();
  int parity = 1;  // of the outbox
  for (Segments work(schedule); uniform(work.next()); __syncwarp(), parity ^= 1) {
    const Tile tile = tile_at<Format, TOKENS>(product, schedule, work.tile);
    const Output<false> output(product, tile, Format::UNIT, PAIRS >> IS_NARROW<Format>);
    const u32 rank = blockIdx.x % cluster, owner = u32(warp) % cluster;
    float sums[TOKENS / 2] = {};
    multiplier.add_tile(sums, tile, uniform(min(work.end, product.schedule.chunks) - work.first));

    if constexpr (IS_NARROW<Format>) {
      reinterpret_cast<Swap*>(ring + stages)->add_up(output, sums);
    } else if (!IS_ACROSS<Format> && work.slot >= 0) {
      if (!is_gathered) output.leave_in_slot(sums, work.slot);
      else if constexpr (TOKENS > 16) gather(output, sums, ring, cluster);
      else wait_for_cluster(), inbox.gather(output, tile, sums, rank, owner, cluster);
    } else if constexpr (TOKENS >= (Format::IS_PACKED ? 128 : 64)) {
      if constexpr (TOKENS >= 128) outbox.is_free.wait(parity);
      else sync_threads(1, MULTIPLYING_THREADS);
      outbox.template fill<Format>(output, tile, sums);
      if (TOKENS >= 128 && is_written_behind(schedule, work.tile)) {
        outbox.is_full.arrive();
      } else {
        sync_threads(1, MULTIPLYING_THREADS);
        outbox.template write<MULTIPLYING_THREADS>(product, tile);
      }
    } else {
      output.write<!Own::HAS_SCALES>(sums, 0);
    }
  }
  if (warp < 4) multiplier.wait_for_turn();  // which the last group has passed on
  if (cluster > 1 && !is_posted) arrive_in_cluster(), wait_for_cluster();  // others use this block
#endif
}
