// Attention on Hopper's wgmma, for tiles of many rows. A block takes piece after piece of work.
//
//   warpgroup 2 finds the work, and fetches q, k and v into rings of stages
//   warpgroups 0 and 1 have 64 rows each. One runs its softmax while the other has the tensor
//     cores, and each starts q·k of a step before it sums the values of the step before. After the
//     first step, a softmax takes a maximum only if its weights came out too large without
//
// With LATENT a key holds its value, which is too wide for one warpgroup's registers. Both then
// have the same 64 rows and half the columns, and warpgroup 0 posts its weights to warpgroup 1.
// The "values" are then warpgroup 1's columns, which come first, and the "keys" are the rest.
//
// compile-check: attend_on_hopper<BFloat16, 128, 128, 128, 3, 0>
// compile-check: attend_on_hopper<Half, 576, 512, 64, 2, 1>
// compile-check: clear_counter
#include "../include/bulk_copy.cuh"
#include "../include/tensor_map.cuh"
#include "../include/wgmma16.cuh"
#include "softmax.cuh"
#include "tile.cuh"

constexpr int WARPGROUP = 128;

// The barriers of STAGES buffers that are filled and emptied in turn. `turn` counts from 0.
template <int STAGES> struct Ring {
  Barrier full[STAGES], empty[STAGES];

  INLINE void init(int fillers, int readers) {
    for (int stage = 0; stage < STAGES; ++stage)
      full[stage].init(fillers), empty[stage].init(readers);
  }
  INLINE Barrier& filled(u32 turn) { return full[turn % STAGES]; }
  INLINE void wait_until_full(u32 turn) { filled(turn).wait(turn / STAGES & 1); }
  INLINE void wait_until_empty(u32 turn) { empty[turn % STAGES].wait(~(turn / STAGES) & 1); }
  INLINE void release(u32 turn) { empty[turn % STAGES].arrive(); }
};

// Arrives when this thread's earlier cp.async have landed.
INLINE void arrive_after_copies(Barrier& barrier) {
  asm volatile(
      "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier))
      : "memory");
}

// The warpgroups take turns to start their products. Constant numbers take no registers.
INLINE void wait_for_turn(int warpgroup) {
  warpgroup ? sync_threads(2, 2 * WARPGROUP) : sync_threads(1, 2 * WARPGROUP);
}
INLINE void pass_turn(int warpgroup) {
  warpgroup ? arrive_threads(1, 2 * WARPGROUP) : arrive_threads(2, 2 * WARPGROUP);
}

template <class T, int D, int DV, int KEYS, int STAGES, bool LATENT> struct Pipeline {
  static constexpr int ROWS = LATENT ? 64 : 128, COLUMNS = LATENT ? DV / 2 : DV;
  static constexpr int KEYS_FROM = LATENT ? COLUMNS : 0;  // the first column of KeyTile
  using Queries = Tile<ROWS, 2 * D, 4>;
  using KeyTile = Tile<KEYS, 2 * (D - KEYS_FROM), 4>;
  using ValueTile = Tile<KEYS, 2 * COLUMNS, 4>;
  using Weights = u32[KEYS / 16][4];
  using Sums = float[COLUMNS / 2];

  char queries[Queries::BYTES];
  char stages[STAGES][KeyTile::BYTES + ValueTile::BYTES];
  uint4 posted_weights[KEYS / 16][LATENT ? WARPGROUP : 1];
  Factors posted_factors[WARPGROUP / 4];
  Work work;  // its place is free when that of the queries is; it has no rows after the last
  Barrier has_work;
  u32 drawn;  // from the counter
  Ring<1> query_ring, post_ring;
  Ring<STAGES> key_ring, value_ring;

  INLINE void init() {
    has_work.init(1);
    query_ring.init(WARPGROUP, 2 * WARPGROUP);
    key_ring.init(WARPGROUP, LATENT ? 4 : 8);
    value_ring.init(WARPGROUP, LATENT ? 4 : 8);
    post_ring.init(WARPGROUP, WARPGROUP);
  }

  INLINE u32 keys_at(u32 turn) { return shared_address(stages) + turn % STAGES * sizeof stages[0]; }
  INLINE u32 values_at(u32 turn) { return keys_at(turn) + KeyTile::BYTES; }

  // A tile with no key to clear goes through the copy engine, in boxes; any other is gathered.
  static INLINE bool is_boxed(const Problem& p, const Work& w, int step) {
    const int key = w.start + step * KEYS;
    return p.box_keys && key >= w.keys.first && key + KEYS <= w.keys.end;
  }

  // An e4m3 tile lands with 8 bytes in each chunk, and the thread that copied them widens them.
  template <class Shape> static INLINE void widen(u32 tile, Barrier& done) {
#pragma unroll 2
    for (int quad = 0; quad < Shape::OF_A_WARP / 4; ++quad) {
#pragma unroll
      for (int panel = 0; panel < Shape::PANELS; ++panel) {
        void* chunk =
            __cvta_shared_to_generic(tile + Shape::own_chunk(quad) + panel * Shape::PANEL_BYTES);
        uint2 bytes = *static_cast<uint2*>(chunk);
        uint2 low = widen_e4m3<T>(bytes.x), high = widen_e4m3<T>(bytes.y);
        *static_cast<uint4*>(chunk) = {low.x, low.y, high.x, high.y};
      }
    }
    done.arrive();
  }

  // `key` is that of own_row(). `pitch`, `width` and the first column FROM count elements.
  template <class Shape, int FROM = 0>
  static INLINE void fetch(const Problem& p, const Work& w, int key, int page, int box,
                           Ring<STAGES>& ring, u32 turn, u32 tile, const void* tensor, int pitch,
                           int width, const TensorMap& map) {
    Barrier& done = ring.filled(turn);
    ring.wait_until_empty(turn);
    if (!box) {
      Shape::gather(tile, static_cast<const T*>(tensor) + FROM, 2 * pitch, 2 * (width - FROM),
                    Shape::spread(w.kv_row(p, key, page)));
      arrive_after_copies(done);
    } else if (lane_index() < Shape::OF_A_WARP && (Shape::own_row() & box - 1) == 0) {
      done.arrive_expecting(box * Shape::PANELS * 128);
#pragma unroll
      for (int panel = 0; panel < Shape::PANELS; ++panel) {
        u32 to = tile + panel * Shape::PANEL_BYTES + Shape::own_row() * 128;
        map.copy(__cvta_shared_to_generic(to), 2 * (w.head * pitch + FROM) + 128 * panel,
                 w.token(p, key, page), done);
      }
    } else {
      done.arrive();
    }
  }

  // Each tile is widened while the next is on its way.
  INLINE void fetch_e4m3(const Problem& p, u32 turn, int source, int step, int steps) {
    if (step < steps) {
      key_ring.wait_until_empty(turn);
      KeyTile::template gather<8>(keys_at(turn), p.k, p.dim, p.dim, KeyTile::spread(source));
    }
    commit_copies(), wait_for_copies<1>();
    if (step > 0) widen<ValueTile>(values_at(turn - 1), value_ring.filled(turn - 1));
    if (step == steps) return;
    value_ring.wait_until_empty(turn);
    ValueTile::template gather<8>(values_at(turn), p.v, p.v_pitch, p.value_dim,
                                  KeyTile::spread(source));
    commit_copies(), wait_for_copies<1>();
    widen<KeyTile>(keys_at(turn), key_ring.filled(turn));
  }

  // The piece after `number`. Blocks draw them from the counter as they become free. Without one
  // there are at most two rounds, and the second goes backwards, which evens out the falling sizes.
  INLINE u32 next_number(u32 number, u32* counter) {
    if (!counter) return number < gridDim.x ? 2 * gridDim.x - 1 - number : ~0u;
    sync_threads(3, WARPGROUP);
    if (threadIdx.x % WARPGROUP == 0) drawn = gridDim.x + atomicInc(counter, ~0u);
    sync_threads(3, WARPGROUP);
    return uniform(drawn);
  }

  INLINE void produce(const Problem& p, u32* counter, const TensorMap& k_map,
                      const TensorMap& v_map) {
    keep_registers<LATENT ? 56 : 40>();
    u32 piece = 0, turn = 0;
    for (u32 number = blockIdx.x;; number = next_number(number, counter)) {
      const bool is_over = number >= p.pieces;
      Work w{};
      if (!is_over) w = find_work<ROWS, KEYS>(p, find_item<ROWS>(p, number));
      if (number == blockIdx.x) sync_threads(0, 3 * WARPGROUP);  // the barriers are set up
      if (w.rows <= 0 && !is_over) continue;
      // The mask hides the sequence's later keys, and with them the last step too goes in boxes.
      if (p.box_keys) w.keys.end = min(w.start + w.steps * KEYS, w.kv_len);
      int key = w.start + KeyTile::own_row(), page = page_of(p, w.sequence, key);
      query_ring.wait_until_empty(piece);
      if (threadIdx.x % WARPGROUP == 0) work = w, has_work.arrive();
      if (is_over) break;
      const int row = Queries::own_row() + Queries::own_row() / 64 * rows_between_halves(w);
      if (w.steps)
        Queries::gather(shared_address(queries), p.q, 2 * p.dim, 2 * p.dim,
                        Queries::spread(w.q_row(p, row)));
      arrive_after_copies(query_ring.filled(piece++));

      const bool is_e4m3 = !LATENT && p.is_e4m3;
      for (int step = 0; step < w.steps + is_e4m3; ++step) {
        const int next = p.page_table ? page_of(p, w.sequence, key + KEYS) : 0;
        const u32 now = turn + step;
        if (is_e4m3) {
          fetch_e4m3(p, now, w.kv_row(p, key, page), step, w.steps);
        } else {
          const int box = is_boxed(p, w, step) ? p.box_keys : 0;
          fetch<KeyTile, KEYS_FROM>(p, w, key, page, box, key_ring, now, keys_at(now), p.k, p.dim,
                                    p.dim, k_map);
          fetch<ValueTile>(p, w, key, page, box, value_ring, now, values_at(now), p.v, p.v_pitch,
                           LATENT ? p.dim : p.value_dim, v_map);
        }
        key += KEYS, page = next;
      }
      turn += w.steps;
    }
    commit_copies(), wait_for_copies<0>();
  }

  // For a warp whose products with this stage have ended.
  static INLINE void release(Ring<STAGES>& ring, u32 turn) {
    if (lane_index() == 0) ring.release(turn);
  }

  template <int N> static INLINE void await(Ring<N>& ring, u32 turn, bool is_fenced) {
    ring.wait_until_full(turn);
    if (!is_fenced) publish_to_copy_engine();  // wgmma reads through the same proxy
  }

  // The tile has the keys' columns from FROM on.
  template <class Shape = KeyTile, int FROM = KEYS_FROM, bool ACCUMULATE = false>
  INLINE void start_scores(float (&s)[KEYS / 2], int first_row, u32 tile) {
    u32 own_rows = shared_address(queries) + FROM / 64 * Queries::PANEL_BYTES + first_row * 128;
    if constexpr (D > 128) asm volatile("" : "+r"(own_rows));  // or its descriptors spill
    const u64 a = swizzled_rows(own_rows, 0), b = swizzled_rows(tile, 0);
    wgmma_begin();
#pragma unroll
    for (int k = 0; k < 4 * Shape::PANELS; ++k) {
      u64 keys = b + (k / 4 * Shape::PANEL_BYTES + k % 4 * 32) / 16;
      u64 rows = a + (k / 4 * Queries::PANEL_BYTES + k % 4 * 32) / 16;
      if (k == 0) wgmma<T, false, ACCUMULATE>(s, rows, keys);
      else wgmma<T>(s, rows, keys);
    }
    wgmma_commit();
  }

  INLINE void start_sums(Sums& sums, const Weights& weights, u32 values) {
    const u64 b = swizzled_columns(values, ValueTile::PANEL_BYTES);
    wgmma_begin();
#pragma unroll
    for (int k = 0; k < KEYS / 16; ++k) wgmma<T, true>(sums, weights[k], b + k * 128);
    wgmma_commit();
  }

  INLINE void post(u32 turn, const Weights& weights, Factors factors) {
    post_ring.wait_until_empty(turn);
#pragma unroll
    for (int k = 0; k < KEYS / 16; ++k)
      posted_weights[k][threadIdx.x] = {weights[k][0], weights[k][1], weights[k][2], weights[k][3]};
    if (threadIdx.x % 4 == 0) posted_factors[threadIdx.x / 4] = factors;
    post_ring.filled(turn).arrive();
  }

  INLINE Factors collect(u32 turn, Weights& weights) {
    post_ring.wait_until_full(turn);
#pragma unroll
    for (int k = 0; k < KEYS / 16; ++k) {
      uint4 four = posted_weights[k][threadIdx.x % WARPGROUP];
      weights[k][0] = four.x, weights[k][1] = four.y, weights[k][2] = four.z,
      weights[k][3] = four.w;
    }
    Factors factors = posted_factors[threadIdx.x % WARPGROUP / 4];
    post_ring.release(turn);
    return factors;
  }

  // A piece's steps when each warpgroup has rows of its own. Warpgroup 0 has the earlier rows, and
  // takes only the first `common` steps.
  INLINE Factors in_turns(const Problem& p, const Work& w, int warpgroup, u32 piece, u32 turn,
                          int common, Softmax<T, false>& softmax, Sums& sums) {
    auto finish = [&] { return softmax.finish(p, w.split, load_scale(p.v_scale), true); };
    if (w.steps == 0) return query_ring.release(piece), finish();

    float s[KEYS / 2];
    Weights weights;
    const int steps = warpgroup ? w.steps : common;
    auto prepare = [&](int step) {
      pin(s);
      release(key_ring, turn);
      if (step == steps - 1) query_ring.release(piece);
      return softmax.prepare(p, s, w.start + step * KEYS);
    };
    await(key_ring, turn, is_boxed(p, w, 0));
    wait_for_turn(warpgroup);
    start_scores(s, 64 * warpgroup, keys_at(turn));
    pass_turn(warpgroup);
    wgmma_wait<0>();
    softmax.weigh(s, prepare(0));
    await(value_ring, turn, is_boxed(p, w, 0));
    round_weights<T>(weights, s);

    for (int step = 1; step < steps; ++step) {
      await(key_ring, ++turn, is_boxed(p, w, step));
      if (step < common) wait_for_turn(warpgroup);
      pin(sums);
      start_scores(s, 64 * warpgroup, keys_at(turn));
      start_sums(sums, weights, values_at(turn - 1));
      if (step < common) pass_turn(warpgroup);
      wgmma_wait<1>();
      const float unit = prepare(step);
      await(value_ring, turn, is_boxed(p, w, step));  // for the next step
      wgmma_wait<0>();
      pin(sums);
      release(value_ring, turn - 1);
      const bool is_weighed = softmax.try_weighing(weights, s, unit);
      if (!is_weighed) {
        pin(s);
        rescale(sums, softmax.weigh(s, unit));
        round_weights<T>(weights, s);
      }
    }
    pin(sums);
    start_sums(sums, weights, values_at(turn));
    __syncwarp();  // or the compiler puts what follows between the products, and delays them
    asm volatile("" : "+r"(softmax.q_row[0]), "+r"(softmax.q_row[1]));  // or lse's addresses spill
    Factors factors = finish();
    wgmma_wait<0>();
    pin(sums);
    release(value_ring, turn);
    return factors;
  }

  // A piece's steps when the warpgroups share their rows. Warpgroup 1 puts off its product until
  // the next step's scores have started, and so has the tensor cores during their softmax.
  INLINE Factors side_by_side(const Problem& p, const Work& w, int warpgroup, u32 piece, u32 turn,
                              Softmax<T, false>& softmax, Sums& sums) {
    if (warpgroup || w.steps == 0) query_ring.release(piece);
    Ring<STAGES>& own_ring = warpgroup ? value_ring : key_ring;
    Weights weights = {};
    for (int step = 0; step < w.steps; ++step, ++turn) {
      await(own_ring, turn, is_boxed(p, w, step));
      if (warpgroup == 0) {
        float s[KEYS / 2];
        start_scores(s, 0, keys_at(turn));
        await(value_ring, turn, is_boxed(p, w, step));
        start_scores<ValueTile, 0, true>(s, 0, values_at(turn));
        if (step > 0) pass_turn(0);
        wgmma_wait<0>();
        pin(s);
        if (step == w.steps - 1) query_ring.release(piece);
        const float unit = softmax.prepare(p, s, w.start + step * KEYS);
        if (step > 0 && softmax.try_weighing(weights, s, unit)) {
          post(turn + piece, weights, {1, 1});
        } else {
          pin(s);
          const Factors shrink = softmax.weigh(s, unit);
          round_weights<T>(weights, s);
          post(turn + piece, weights, shrink);
          rescale(sums, shrink);
        }
      } else {
        rescale(sums, collect(turn + piece, weights));
        if (step < w.steps - 1) wait_for_turn(1);
      }
      pin(sums);
      start_sums(sums, weights, warpgroup ? values_at(turn) : keys_at(turn));
      wgmma_wait<0>();
      pin(sums);
      release(own_ring, turn);
    }
    if (warpgroup) return collect(turn + piece, weights);
    Factors factors = softmax.finish(p, w.split, 1, true);
    post(turn + piece, weights, factors);
    return factors;
  }

  INLINE void consume(const Problem& p, int warpgroup) {
    const float scale = p.scale * load_scale(p.k_scale);
    if (!LATENT && warpgroup == 0) pass_turn(0);  // the later rows go first
    for (u32 piece = 0, turn = 0;; ++piece) {
      has_work.wait(piece % 2);
      Work w = work;
      if (uniform(w.rows) == 0) break;
      w.steps = uniform(w.steps);
      const int first_row = threadIdx.x / 32 * 16 % ROWS + warpgroup * rows_between_halves(w);
      Softmax<T, false> softmax(p, w, first_row, scale);
      const int needed = (w.seen_by(p, 63).end - w.start + KEYS - 1) / KEYS;
      const int common = LATENT ? w.steps : uniform(min(max(needed, 1), w.steps));
      Sums sums = {};
      await(query_ring, piece, false);
      Factors factors;
      if constexpr (LATENT) factors = side_by_side(p, w, warpgroup, piece, turn, softmax, sums);
      else factors = in_turns(p, w, warpgroup, piece, turn, common, softmax, sums);
      if (w.steps || w.split == 0)
        store_rows<T>(p, w.split, softmax.q_row, warpgroup ? 0 : KEYS_FROM, sums, factors);
      // The producer counts on both warpgroups to release every stage.
      for (int step = common; warpgroup == 0 && step < w.steps; ++step) {
        key_ring.wait_until_full(turn + step), release(key_ring, turn + step);
        value_ring.wait_until_full(turn + step), release(value_ring, turn + step);
      }
      turn += w.steps;
    }
  }
};

__global__ void clear_counter(u32* counter) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  *counter = 0;
}

template <class T, int D, int DV, int KEYS, int STAGES, bool LATENT>
__global__ void __launch_bounds__(3 * WARPGROUP, 1)
    attend_on_hopper(const __grid_constant__ Problem p, u32* counter,
                     const __grid_constant__ TensorMap k_map,
                     const __grid_constant__ TensorMap v_map) {
  extern __shared__ __align__(1024) char shared[];
  auto& pipeline = *reinterpret_cast<Pipeline<T, D, DV, KEYS, STAGES, LATENT>*>(shared);
  static_assert(sizeof pipeline <= 227 << 10);
  if (threadIdx.x == 0) pipeline.init();
  if (threadIdx.x == 32 && p.box_keys) k_map.prefetch(), v_map.prefetch();

  const int warpgroup = uniform(threadIdx.x / WARPGROUP);
  if (warpgroup < 2) sync_threads(0, 3 * WARPGROUP);  // the third first looks for its work
  wait_for_previous_kernel();
  if (warpgroup == 2) {
    pipeline.produce(p, counter, k_map, v_map);
  } else {
    let_next_kernel_start();
    take_registers<LATENT ? 224 : 232>();
    pipeline.consume(p, warpgroup);
  }
}
