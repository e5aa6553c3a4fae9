// The product on Hopper: wgmma, fed by the copy engine. Packed weights are decoded into registers,
// and plain ones are read by the tensor cores themselves.
//
// Clusters have two uses. Tiles of 128 to 192 tokens are short of L2's bandwidth, so workers are
// *paired*: two take neighbouring blocks for the same tokens, and each fetches half of x for both.
// Products with few tiles are *gathered*: a cluster splits a tile, and adds it up in shared memory.
// compile-check: product<Plain<BFloat16>, 256>
// compile-check: product<Across<E4m3>, 128>
// compile-check: product<Int4<BFloat16, 128>, 16>
// compile-check: product<Fp4<Half, 16>, 64>
// compile-check: product<Narrow<E4m3>, 80>
// compile-check: product<Plain<FastE4m3>, 160>
#include "boxes.cuh"
#include "../include/tensor_map.cuh"

// The copy engine is slow to fill in zeros, so a tile with few rows takes a lower box. Its stages'
// other rows keep what they held, which reaches only sums that are never written.
struct Maps {
  TensorMap whole, low;  // in a pair, `whole` is of half a tile
  int low_rows;
};

#if TARGET_ARCH == 90
#include "../include/wgmma16.cuh"

// Narrow tiles are numbered down one half block after another. Workers with neighbouring numbers
// run side by side, and then ask L2 for the same weights together. Bands take a third longer.
template <class Format, int TOKENS>
INLINE Tile tile_at(const Product& product, const Schedule& schedule, u32 number) {
  Tile tile(product, schedule, IS_NARROW<Format> ? 0 : number, TOKENS);
  if constexpr (IS_NARROW<Format>) {
    tile.block = number / schedule.token_tiles;
    tile.first_row = tile.x_row = number % schedule.token_tiles * TOKENS;
    tile.rows = min(TOKENS, product.rows - tile.first_row);
  }
  return tile;
}

// The barriers of a stage. Inside it they would take 1,024 bytes, with their padding.
struct Flags {
  Barrier is_full, is_free;
};

// A place in the ring of stages.
template <class Stage> struct Ring : Turn<Stage> {
  Turn<Flags> flags;

  INLINE void advance() {
    Turn<Stage>::advance();
    flags.address = this->address == this->first ? flags.first : flags.address + sizeof(Flags);
  }
  INLINE void wait_until_full() const { flags->is_full.wait(this->parity); }
};

template <class Format, int TOKENS>
INLINE void fetch_x(Stage<Format, TOKENS>& stage, const Maps& x, const Tile& tile, int chunk,
                    bool is_paired, Barrier& done) {
  const bool is_low = tile.rows <= x.low_rows;
  const TensorMap& map = is_low ? x.low : x.whole;
  done.arrive_expecting(is_low ? x.low_rows * stage.X_BYTES : sizeof(stage.x));
  for (int slab = 0; slab < stage.SLABS; ++slab) {
    const int byte = chunk * stage.X_BYTES + 128 * slab, token = blockIdx.x % 2 * TOKENS / 2;
    if (is_low || !is_paired) map.copy(stage.x[slab], byte, tile.x_row, done);
    else map.copy_to_both(stage.x[slab] + 128 * token, byte, tile.x_row + token, done);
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
INLINE void fetch(const Product& product, const Schedule& schedule, const Maps& x,
                  Ring<Stage<Format, TOKENS>> stage, bool is_weights, bool is_paired) {
  using Chunk = typename Format::Chunk;
  constexpr bool HAS_SCALES = Stage<Format, TOKENS>::HAS_SCALES;
  if (!is_weights) x.low.prefetch(), x.whole.prefetch(), wait_for_previous_kernel();
  for (Segments work(schedule); work.next();) {
    const Tile tile = tile_at<Format, TOKENS>(product, schedule, work.tile);
    const Chunk* chunks = tile.chunks<Chunk>(product);
    const int end = min(work.end, product.schedule.chunks);
#pragma unroll 1
    for (int chunk = work.first; chunk < end; ++chunk, stage.advance(), __syncwarp()) {
      stage.flags->is_free.wait(stage.parity ^ 1);
      Barrier& done = stage.flags->is_full;
      if (!is_weights) {
        if (is_elected_lane()) fetch_x(*stage, x, tile, chunk, is_paired, done);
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
  Ring<Own> stage;
  const bool is_paired;
  const u32 own_rows = uniform(threadIdx.x / 128) * 64 * 128;  // of the first operand, in bytes

  // The sums of plain 16-bit or fast rows stay in the tensor cores through all chunks.
  static constexpr bool IS_CHAIN = !Format::IS_PACKED && !Format::GROUP_STEPS;
  // A large tile of those is set up while it is multiplied. Others lack the registers or the time.
  static constexpr bool STARTS_AT_ONCE = IS_CHAIN && TOKENS >= 128;
  // Left alone, the warpgroups may fall into step, and decode while the tensor cores stand idle.
  static constexpr bool TAKES_TURNS = Format::IS_PACKED && Format::GROUP_STEPS != 2;

  INLINE void wait_for_turn() const {
    if (TAKES_TURNS) sync_threads(own_rows ? 3 : 2, MULTIPLYING_THREADS);
  }
  INLINE void pass_turn() const {
    if (TAKES_TURNS) arrive_threads(own_rows ? 2 : 3, MULTIPLYING_THREADS);
  }

  // sums = the next `chunks` stages, in the way that suits the format and the tile. Only the first
  // LIVE tokens are multiplied. With STARTS_AT_ONCE it calls set_up() while the first chunk is.
  template <int LIVE = TOKENS, class Work>
  INLINE void sum_tile(float (&sums)[TOKENS / 2], const Tile& tile, int chunks, Work set_up) {
    if constexpr (constexpr int FEWER = next_lower(LIVE); FEWER > 0) {
      if (uniform(tile.rows <= FEWER)) return sum_tile<FEWER>(sums, tile, chunks, set_up);
    }
    if constexpr (IS_CHAIN) {
      sum_chain<LIVE>(sums, chunks, set_up);
    } else {
#pragma unroll
      for (float& sum : sums) sum = 0;
      if constexpr (TOKENS == 16 && Format::IS_PACKED) {
        if (uniform(tile.most_rows <= 8)) return add_eight(sums, chunks);
      }
      constexpr bool IS_GROUPED = Format::GROUP_STEPS && (!TAKES_TURNS || TOKENS == 16);
      if constexpr (IS_GROUPED) add_groups<LIVE>(sums, tile, chunks);
      else add_packed(reinterpret_cast<float(&)[LIVE / 2]>(sums), chunks);
    }
  }

 private:
  // The next fewer tokens that have their own code, or 0.
  static constexpr int next_lower(int live) {
    if (live == 64 && TAKES_TURNS) return 32;
    if (live == 256) return IS_CHAIN ? 192 : 128;
    return !IS_CHAIN || live <= 128 ? 0 : live == 192 ? 160 : live - 16;
  }

  // Packed weights, a chunk at a time. The decoding ends the loop's body: within one stretch of
  // code the compiler would put it after the wait for the turn.
  template <int SUMS> INLINE void add_packed(float (&sums)[SUMS], int chunks) {
    using W = typename Format::W;
    constexpr bool HAS_GROUPS = Format::GROUP_STEPS;
    float group[SUMS] = {};
    auto& target = HAS_GROUPS ? group : sums;
    stage.wait_until_full();
    auto piece = Format::template read<8>(stage->weights, 0, threadIdx.x);
    u32 a[8][4];
    auto decode = [&] {
      Format::decode(a, piece);
#pragma unroll
      for (int i = 0; i < 32; ++i) asm volatile("" : "+r"(a[i / 4][i % 4]));
    };
    decode();
#pragma unroll 1
    for (int chunk = 0;; ++chunk, decode()) {
      const float2 scales = Format::scales(piece);
      const auto now = stage;
      stage.advance();
      pin(target);
      wait_for_turn();
      wgmma_begin();
#pragma unroll
      for (int step = 0; step < 8; ++step) {
        const u64 b = swizzled_rows(now.address + step / 4 * TOKENS * 128, step % 4 * 32);
        wgmma<W>(target, a[step], b, !HAS_GROUPS || step > 0);
        if (step == 5) pass_turn();  // early, since the other warpgroup takes a while to start
      }
      wgmma_commit();
      if (chunk < chunks - 1) {
        stage.wait_until_full();
        piece = Format::template read<8>(stage->weights, 0, threadIdx.x);
      }
      wgmma_wait<0>();
      pin(target);
      release(now.flags->is_free);
      if constexpr (HAS_GROUPS) now->promote(product, sums, group, scales, 0), pin(sums);
      if (chunk == chunks - 1) return;
    }
  }

  // Where the ring is short, a stage is released at once, and the other warpgroup fills the gap.
  // The last stage may hold the tokens' scales.
  template <int LIVE, class Work>
  INLINE void sum_chain(float (&all)[TOKENS / 2], int chunks, Work set_up) {
    constexpr bool IS_EAGER = TOKENS > 160 || IS_NARROW<Format>;
    auto& sums = reinterpret_cast<float(&)[LIVE / 2]>(all);
    auto previous = stage;
    pin(sums);
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk, previous = stage, stage.advance()) {
      stage.wait_until_full();
      start_steps<4>(sums, 0, 0, chunk > 0);
      if (STARTS_AT_ONCE && chunk == 0) set_up();
      wgmma_wait<IS_EAGER ? 0 : 1>();
      if (IS_EAGER && chunk < chunks - 1) release(stage.flags->is_free);
      if (!IS_EAGER && chunk > 0) release(previous.flags->is_free);
    }
    wgmma_wait<0>();
    pin(sums);
    previous->scale_tokens(product, all);
    release(previous.flags->is_free);
  }

  // Groups whose sums are scaled. One warpgroup scales while the other multiplies. That leaves no
  // time for anything else, so a warpgroup sees to the barriers and the scales while its steps run.
  template <int LIVE>
  INLINE void add_groups(float (&sums)[TOKENS / 2], const Tile& tile, int chunks) {
    constexpr int WIDTH = LIVE <= 128 ? LIVE : LIVE / 2;  // a wider group lacks the registers
    constexpr int GROUPS = Format::STEPS / Format::GROUP_STEPS, COUNT = LIVE / WIDTH * GROUPS;
    typename Format::Sum group[WIDTH / 2] = {};
    BlockScales<LIVE> block_scales{product, tile};
    if constexpr (IS_ACROSS<Format>) block_scales.load(0);
    auto previous = stage;
    stage.wait_until_full();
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
        start_steps<Format::GROUP_STEPS>(group, first, token, false);
        pass_turn();
        if constexpr (IS_ACROSS<Format>)
          if (i == 0) block_scales.take(scales, chunk);
        if (i == 0 && chunk > 0) release(previous.flags->is_free);
        if (i == COUNT - 1 && chunk < chunks - 1) next.wait_until_full();
        wgmma_wait<0>();
        pin(group);
        stage->promote(product, sums + token / 2, group, scales[i], token);
        pin(reinterpret_cast<float(&)[WIDTH / 2]>(sums[token / 2]));
      }
    }
    previous->scale_tokens(product, sums);
    release(previous.flags->is_free);
  }

  // Packed weights by up to eight tokens. With so little to multiply, mma is done before wgmma
  // would have started.
  INLINE void add_eight(float (&sums)[TOKENS / 2], int chunks) {
    const int token = threadIdx.x % 8, unit = threadIdx.x % 32 / 8;
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk, stage.advance()) {
      stage.wait_until_full();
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
        if constexpr (Format::GROUP_STEPS == 2) decode<Format>(two, stage->weights, 2 * i);
        else if (i == 0) decode<Format>(a, stage->weights, 0);
      }
      float parts[4][4] = {};
#pragma unroll
      for (int i = 0; i < 8; ++i)
        mma<typename Format::W>(parts[i / 2], a[i], b[i / 2][i % 2 * 2], b[i / 2][i % 2 * 2 + 1]);
      release(stage.flags->is_free);
#pragma unroll
      for (int i = 0; i < 16; ++i)
        sums[i % 4] += parts[i / 4][i % 4] * (i % 4 < 2 ? scales[i / 4].x : scales[i / 4].y);
    }
  }

  // Starts COUNT steps, for the tokens from `token` on. They add to the sums, or replace them.
  template <int COUNT, class Sums>
  INLINE void start_steps(Sums& sums, int first, int token, bool adds) const {
    using W = typename Format::W;
    u32 decoded[COUNT][4];
    if constexpr (Format::IS_PACKED) {
      decode<Format>(decoded, stage->weights, first);
#pragma unroll
      for (int i = 0; i < 4 * COUNT; ++i)  // keeps the decoding before the fence
        asm volatile("" : "+r"(decoded[i / 4][i % 4]));
    }
    if (first == 0) wait_for_turn();
    wgmma_begin();
#pragma unroll
    for (int step = first; step < first + COUNT; ++step) {
      const u32 slab = (IS_NARROW<Format> ? own_rows / (64 * 128) : step / 4) * TOKENS * 128;
      const u32 x = stage.address + slab + token * 128;
      const u32 w = stage.address + sizeof(Own::x);
      const u64 a = swizzled_rows((IS_ACROSS<Format> ? x : w) + own_rows, step % 4 * 32);
      const u64 b = swizzled_rows(IS_ACROSS<Format> ? w : x, step % 4 * 32);
      const bool is_added = adds || step > first;
      if constexpr (Format::IS_PACKED) wgmma<W>(sums, decoded[step - first], b, is_added);
      else if constexpr (sizeof(W) == 1) wgmma_bytes(sums, a, b, is_added);
      else wgmma<W>(sums, a, b, is_added);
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
// some of the tokens.
template <int SUMS>
INLINE void gather(const Output<false>& output, const float (&sums)[SUMS], void* ring, int parts) {
  constexpr int EIGHTS = SUMS >= 64 ? 2 : 1;
  auto place = [&](u32 eight) {
    return static_cast<float4*>(ring) + eight * MULTIPLYING_THREADS + threadIdx.x;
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

constexpr int WRITERS = 64, MOST_STAGES = 12;

// All of a worker's whole tiles but the last are written beside the next one's products.
INLINE bool is_written_behind(const Schedule& schedule, int tile) {
  return tile + gridDim.x < schedule.whole_tiles;
}

template <int TOKENS>
INLINE void write_behind(const Product& product, const Schedule& schedule,
                         const Outbox<TOKENS>& outbox, Flags& flags) {
  int parity = 0;
  for (int n = blockIdx.x; is_written_behind(schedule, n); n += gridDim.x, parity ^= 1) {
    const Tile tile(product, schedule, n, TOKENS);
    flags.is_full.wait(parity);
    outbox.template write<WRITERS>(product, tile);
    flags.is_free.arrive();
  }
}
#endif

// Two warpgroups multiply, and two more warps fetch. From 128 tokens on, two warps that write y
// complete the third warpgroup, which gives up registers. Below that, few registers leave room for
// the next kernel's blocks. Dynamic shared memory: the stages, and then one of boxes.cuh. A worker
// with one whole tile puts that box in its stages.
template <class Format, int TOKENS>
__global__ void __maxnreg__(TOKENS <= (Format::IS_PACKED ? 16 : 64) ? 96 : 168)
product(const __grid_constant__ Product product, const __grid_constant__ Maps x, int stages,
        int cluster) {
#if TARGET_ARCH == 90
  using Own = Stage<Format, TOKENS>;
  extern __shared__ __align__(1024) u8 memory[];
  auto* ring = reinterpret_cast<Own*>(memory);
  __shared__ Flags flags[MOST_STAGES], outbox_flags;
  const bool has_one_tile = product.schedule.whole_tiles == gridDim.x && !product.schedule.share;
  auto& outbox = *reinterpret_cast<Outbox<TOKENS>*>(has_one_tile ? ring : ring + stages);
  auto& inbox = *reinterpret_cast<Inbox*>(ring + stages);
  const int warp = uniform(threadIdx.x / 32);
  const bool is_gathered = !IS_NARROW<Format> && cluster > 1 && product.schedule.share;
  constexpr bool CAN_PAIR = TOKENS >= 128 && TOKENS < 256 && !Format::IS_PACKED;
  const bool is_paired = CAN_PAIR && cluster > 1 && !is_gathered;
  const bool is_posted = TOKENS == 16 && is_gathered;
  let_next_kernel_start();
  Schedule schedule = product.live_schedule();
  if (is_gathered) schedule.chunks = cluster * schedule.share;  // the last share may be short
  if (is_elected_lane()) {  // the lanes of one warp would take turns, 50 cycles for each barrier
#pragma unroll 1
    for (int i = warp; i < stages; i += blockDim.x / 32) {
      flags[i].is_full.init(2 + 32 * Own::HAS_SCALES);
      flags[i].is_free.init(is_paired ? 2 * MULTIPLYING_THREADS / 32 : MULTIPLYING_THREADS);
    }
    if (warp == 9 && is_posted) inbox.open();
    if (warp == 9 && TOKENS >= 128)
      outbox_flags.is_full.init(MULTIPLYING_THREADS), outbox_flags.is_free.init(WRITERS);
    publish_barriers();
  }
  __syncthreads();
  if (is_paired) arrive_in_cluster(), wait_for_cluster();

  const u32 start = uniform(shared_address(ring)), first_flags = uniform(shared_address(flags));
  const Ring<Own> first = {{start, start + stages * u32(sizeof(Own))}, {first_flags}};
  if (warp >= 8) {
    if constexpr (TOKENS >= 128) keep_registers<40>();
    if (warp < 10) fetch(product, schedule, x, first, warp == 8, is_paired);
    else if constexpr (TOKENS >= 128) write_behind(product, schedule, outbox, outbox_flags);
    return;
  }
  if constexpr (TOKENS >= 128) take_registers<232>();
  if (is_posted) arrive_in_cluster();

  Multiplier<Format, TOKENS> multiplier{product, first, is_paired};
  if (warp >= 4) multiplier.pass_turn();
  wait_for_previous_kernel();
  int parity = 1;  // of the outbox
  float sums[TOKENS / 2] = {};
  constexpr bool STARTS_AT_ONCE = Multiplier<Format, TOKENS>::STARTS_AT_ONCE;
  Segments work(schedule);
  auto own_tile = [&] { return tile_at<Format, TOKENS>(product, schedule, work.tile); };
  Tile next;
  bool has_next;
  auto find_next = [&] {
    has_next = uniform(work.next());
    if (STARTS_AT_ONCE && has_next) next = own_tile();
  };
  for (find_next(); has_next; __syncwarp(), parity ^= 1) {
    const Tile tile = STARTS_AT_ONCE ? next : own_tile();
    const int number = work.tile, slot = work.slot, end = min(work.end, product.schedule.chunks);
    const u32 rank = blockIdx.x % cluster, owner = u32(warp) % cluster;
    Output<false> output(product, Format::UNIT);
    if (!STARTS_AT_ONCE) output.aim(tile, PAIRS >> IS_NARROW<Format>);
    auto set_up = [&] { output.aim(tile), find_next(); };
    multiplier.sum_tile(sums, tile, uniform(end - work.first), set_up);

    if constexpr (IS_NARROW<Format>) {
      sync_threads(1, MULTIPLYING_THREADS);
      reinterpret_cast<Swap<TOKENS>*>(ring)->add_up(output, sums);
    } else if (!IS_ACROSS<Format> && slot >= 0) {
      if (!is_gathered) output.leave_in_slot(sums, slot);
      else if constexpr (TOKENS > 16) gather(output, sums, ring, cluster);
      else wait_for_cluster(), inbox.gather(output, tile, sums, rank, owner, cluster);
    } else if constexpr (TOKENS >= (Format::IS_PACKED ? 128 : 64)) {
      if (TOKENS >= 128 && !has_one_tile) outbox_flags.is_free.wait(parity);
      else sync_threads(1, MULTIPLYING_THREADS);
      outbox.template fill<Format>(output, tile, sums);
      if (TOKENS >= 128 && is_written_behind(schedule, number)) {
        outbox_flags.is_full.arrive();
      } else {
        sync_threads(1, MULTIPLYING_THREADS);
        outbox.template write<MULTIPLYING_THREADS>(product, tile);
      }
    } else {
      output.write<!Own::HAS_SCALES>(sums, 0);
    }
    if (!STARTS_AT_ONCE) find_next();
  }
  if (warp < 4) multiplier.wait_for_turn();  // which the last group has passed on
  if (cluster > 1 && !is_posted) arrive_in_cluster(), wait_for_cluster();  // others use this block
#endif
}
