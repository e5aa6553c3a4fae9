// Attention on mma.sync: decoding on every GPU, and prefill on all but Hopper.
//
// A block's warps divide its work in three ways:
//   ROW_WARPS have 16 rows each, and share the keys and values. That suits prefill.
//   KEY_WARPS have the same rows, and a part of each step's keys. They join their sums at the end,
//     and with no other way in use they never wait for each other before. That suits decoding.
//   SLICES have a part of each head's columns, and add up their scores.
//     That suits heads too wide for one warp's registers.
// C is the cache's type: T, or u8 for e4m3. D and DV are padded. With LATENT a key holds its value.
//
// compile-check: attend<Half, Half, 128, 128, 1, 4, 1, 64, 2, 0>
// compile-check: attend<Half, u8, 64, 64, 2, 2, 1, 64, 2, 0>
// compile-check: attend<Half, u8, 64, 64, 4, 1, 1, 64, 2, 0>
// compile-check: attend<Half, Half, 576, 512, 1, 1, 4, 16, 1, 1>
#include "softmax.cuh"
#include "tile.cuh"

INLINE float (&fragment(float* all, int n))[4] {
  return *reinterpret_cast<float (*)[4]>(all + 4 * n);
}

// A warp's fragments in shared memory: each lane has two floats of every 64. Rows that do not
// exist are left out, and in decoding those are most.
template <int N> INLINE void put(float2* to, const float (&values)[N], const int (&q_row)[2]) {
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    if (q_row[r] < 0) continue;
#pragma unroll
    for (int i = 2 * r; i < N; i += 4) to[16 * i + lane_index()] = {values[i], values[i + 1]};
  }
}
// For one of a lane's two rows.
template <int N> INLINE void add(float (&sums)[N], const float2* from, int r, float factor = 1) {
#pragma unroll
  for (int i = 2 * r; i < N; i += 4) {
    const float2 two = from[16 * i + lane_index()];
    sums[i] += two.x * factor, sums[i + 1] += two.y * factor;
  }
}

// s += q·k, for the keys and the 16-byte chunks from `key` and `chunk` on.
template <class T, bool IS_E4M3, class KeyTile, int N, int DEPTH>
INLINE void score(float (&s)[N], const u32 (&q)[DEPTH][4], u32 tile, int key, int chunk) {
  const int lane = lane_index();
#pragma unroll
  for (int k = 0; k < DEPTH >> IS_E4M3; ++k) {
#pragma unroll
    for (int n = 0; n < N / 8; ++n) {
      u32 m[4], at = KeyTile::offset(lane / 16 * 8 + lane % 8, chunk + 2 * k + lane / 8 % 2);
      load_matrices(m, tile + (key + 16 * n) * 128 + at);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if constexpr (IS_E4M3) {
          uint2 low = widen_e4m3<T>(m[2 * i]), high = widen_e4m3<T>(m[2 * i + 1]);
          mma<T>(fragment(s, 2 * n + i), q[2 * k], low.x, low.y);
          mma<T>(fragment(s, 2 * n + i), q[2 * k + 1], high.x, high.y);
        } else {
          mma<T>(fragment(s, 2 * n + i), q[k], m[2 * i], m[2 * i + 1]);
        }
      }
    }
  }
}

// sums += weights @ v, likewise. From e4m3 they come out interleaved: see store_rows().
template <class T, bool IS_E4M3, class ValueTile, int N, int DEPTH>
INLINE void accumulate(float (&sums)[N], const u32 (&weights)[DEPTH][4], u32 tile, int key,
                       int chunk) {
  const int lane = lane_index();
#pragma unroll
  for (int k = 0; k < DEPTH; ++k) {
#pragma unroll
    for (int n = 0; n < N / 8 >> IS_E4M3; ++n) {
      u32 m[4], at = ValueTile::offset(lane % 16, chunk + 2 * n + lane / 16);
      load_matrices<true>(m, tile + (key + 16 * k) * 128 + at);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if constexpr (IS_E4M3) {  // a register has two columns of two keys
          uint2 low = widen_crosswise<T>(m[2 * i]), high = widen_crosswise<T>(m[2 * i + 1]);
          mma<T>(fragment(sums, 4 * n + 2 * i), weights[k], low.x, high.x);
          mma<T>(fragment(sums, 4 * n + 2 * i + 1), weights[k], low.y, high.y);
        } else {
          mma<T>(fragment(sums, 2 * n + i), weights[k], m[2 * i], m[2 * i + 1]);
        }
      }
    }
  }
}

// Joins the softmaxes of PEERS warps, which are APART warps from each other. Peer i gets the i-th
// part of the sums.
template <int PEERS, int APART, class Softmax, int N>
INLINE void join(Softmax& softmax, float (&part)[N / PEERS], const float (&sums)[N], float2* shared,
                 int peer) {
  constexpr int OF_A_WARP = 16 * (N + 4);
  float2* own = shared + threadIdx.x / 32 * OF_A_WARP;
  __syncthreads();
  put(own, sums, softmax.q_row);
  const float state[] = {softmax.peak[0], softmax.sum[0], softmax.peak[1], softmax.sum[1]};
  put(own + 16 * N, state, softmax.q_row);
  __syncthreads();
  auto of_peer = [&](int i) { return own + (i - peer) * APART * OF_A_WARP; };
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    if (softmax.q_row[r] < 0) continue;
    float2 states[PEERS];
#pragma unroll
    for (int i = 0; i < PEERS; ++i) {
      states[i] = of_peer(i)[16 * N + 32 * r + lane_index()];
      softmax.peak[r] = fmaxf(softmax.peak[r], states[i].x);
    }
    softmax.sum[r] = 0;
#pragma unroll
    for (int i = 0; i < PEERS; ++i) {
      const float shrink = fast_exp2(states[i].x - baseline(softmax.peak[r]));
      softmax.sum[r] += states[i].y * shrink;
      add(part, of_peer(i) + 16 * peer * (N / PEERS), r, shrink);
    }
  }
}

template <class T, class C, int D, int DV, int ROW_WARPS, int KEY_WARPS, int SLICES, int KEYS,
          int STAGES, bool LATENT>
__global__ void __launch_bounds__(32 * ROW_WARPS * KEY_WARPS * SLICES,
                                  KEY_WARPS == 4 && D <= 128 ? 3 : 1)
    attend(const __grid_constant__ Problem p) {
  constexpr int WARPS = ROW_WARPS * KEY_WARPS * SLICES, ROWS = 16 * ROW_WARPS, SIZE = sizeof(C);
  constexpr int OWN_KEYS = KEYS / KEY_WARPS, OWN_D = D / SLICES, OWN_DV = DV / SLICES;
  constexpr bool IS_E4M3 = SIZE == 1;
  constexpr bool HINTED = TARGET_ARCH == 90;
  using Queries = Tile<ROWS, 2 * D, WARPS>;
  using KeyTile = Tile<KEYS, SIZE * D, WARPS>;
  using ValueTile = Tile<KEYS, SIZE * DV, WARPS>;
  constexpr int VALUES_AT = LATENT ? 0 : KeyTile::BYTES;
  constexpr int STAGE_BYTES = LATENT ? KeyTile::BYTES : KeyTile::BYTES + ValueTile::BYTES;
  static_assert(Queries::BYTES <= STAGE_BYTES);
  extern __shared__ __align__(1024) char shared[];

  const int lane = lane_index(), warp = threadIdx.x / 32, slice = warp % SLICES;
  const int key_warp = warp / SLICES % KEY_WARPS, own_key = key_warp * OWN_KEYS;
  const int first_row = ROW_WARPS > 1 ? warp / (SLICES * KEY_WARPS) * 16 : 0;

  // A warp looks up its keys of several steps at once, and before it starts any copies: a load that
  // is queued behind copies returns only after them. The first are guessed, and seldom wrong.
  constexpr int AT_ONCE = 32 / KeyTile::OF_A_WARP;
  const Item item = find_item<ROWS>(p, blockIdx.x);
  const int ahead = lane / KeyTile::OF_A_WARP, likely = likely_sequence<ROWS>(p, item.tile);
  const int guess = (item.split + ahead * p.usual_splits) * KEYS + KeyTile::own_row();
  wait_for_previous_kernel();
  int page = page_of(p, likely, guess);
  const float k_scale = IS_E4M3 ? load_scale(p.k_scale) : 1;
  const float v_scale = IS_E4M3 ? load_scale(p.v_scale) : 1;
  const Work w = find_work<ROWS, KEYS, true>(p, item);
  if (w.rows <= 0) return;
  int key = w.start + ahead * w.stride + KeyTile::own_row(), source;
  page = page_of(p, w.sequence, key, w.sequence != likely || key != guess, page);

  auto stage = [&](int step) { return shared_address(shared) + u32(step) % STAGES * STAGE_BYTES; };
  const u64 policy = cache_policy(p.streams);
  auto fetch = [&](int step) {
    if (step < w.steps) {
      if (step % AT_ONCE == 0) {
        source = w.kv_row(p, key, page);
        page = page_of(p, w.sequence, key += AT_ONCE * w.stride);
      }
      const auto sources = KeyTile::spread(source, step % AT_ONCE * KeyTile::OF_A_WARP);
      const u32 to = stage(step), key_bytes = SIZE * p.dim;
      KeyTile::template gather<16, HINTED>(to, p.k, key_bytes, key_bytes, sources, policy);
      if constexpr (!LATENT)
        ValueTile::template gather<16, HINTED>(to + VALUES_AT, p.v, SIZE * p.v_pitch,
                                               SIZE * p.value_dim, sources, policy);
    }
    commit_copies();
  };
  auto sync_readers = [] { WARPS == KEY_WARPS ? __syncwarp() : __syncthreads(); };

  // The queries pass through the stage that is filled last.
  Queries::gather(stage(STAGES - 1), p.q, 2 * p.dim, 2 * p.dim,
                  Queries::spread(w.q_row(p, Queries::own_row())));
  commit_copies();
#pragma unroll
  for (int step = 0; step < STAGES - 1; ++step) fetch(step);
  Softmax<T, true> softmax(p, w, first_row, p.scale * k_scale);
  wait_for_copies<STAGES - 1>();
  __syncthreads();

  u32 q[OWN_D / 16][4];
#pragma unroll
  for (int k = 0; k < OWN_D / 16; ++k) {
    const int chunk = slice * OWN_D / 8 + 2 * k;
    if constexpr (IS_E4M3) {  // ldmatrix gives a lane four neighbours of a key, so q follows suit
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        u32 at = Queries::offset(first_row + lane / 4 + 8 * r, chunk + lane % 4 / 2) + lane % 2 * 8;
        uint2 four = *reinterpret_cast<const uint2*>(shared + (STAGES - 1) * STAGE_BYTES + at);
        q[k][r] = four.x, q[k][r + 2] = four.y;
      }
    } else {
      load_matrices(q[k],
                    stage(STAGES - 1) + Queries::offset(first_row + lane % 16, chunk + lane / 16));
    }
  }
  __syncthreads();

  float sums[OWN_DV / 2] = {};
  for (int step = 0; step < w.steps; ++step) {
    // A warp that reads only its own copies can start the next before it waits.
    constexpr bool FETCHES_FIRST = STAGES == 1 || WARPS == KEY_WARPS;
    if constexpr (!FETCHES_FIRST) wait_for_copies<STAGES - 2>();
    sync_readers();
    fetch(step + STAGES - 1);
    if constexpr (FETCHES_FIRST) wait_for_copies<STAGES - 1>(), sync_readers();

    if (step == w.steps - 1) let_next_kernel_start();  // any sooner, the merge is slower
    float s[OWN_KEYS / 2] = {};
    score<T, IS_E4M3, KeyTile>(s, q, stage(step), own_key, slice * OWN_D * SIZE / 16);
    if constexpr (SLICES > 1) {
      float2* scores = reinterpret_cast<float2*>(shared + STAGES * STAGE_BYTES);
      put(scores + warp * 8 * OWN_KEYS, s, {0, 0});
      __syncthreads();
#pragma unroll
      for (float& score : s) score = -0.0f;
#pragma unroll
      for (int i = 0; i < 2 * SLICES; ++i)
        add(s, scores + (warp - slice + i / 2) * 8 * OWN_KEYS, i % 2);
    }
    const float unit = softmax.prepare(p, s, w.start + step * w.stride + own_key);
    rescale(sums, softmax.weigh(s, unit));
    u32 weights[OWN_KEYS / 16][4];
    round_weights<T>(weights, s);
    accumulate<T, IS_E4M3, ValueTile>(sums, weights, stage(step) + VALUES_AT, own_key,
                                      slice * OWN_DV * SIZE / 16);
  }

  auto store = [&](const auto& part) {
    Factors factors = softmax.finish(p, w.split, v_scale, slice == 0 && key_warp == 0);
    const int first = slice * OWN_DV + key_warp * (OWN_DV / KEY_WARPS);
    // The merge skips an empty part. The first is not empty if it has a sink.
    if (w.steps || w.split == 0)
      store_rows<T, IS_E4M3>(p, w.split, softmax.q_row, first, part, factors);
  };
  if constexpr (KEY_WARPS > 1) {
    float part[OWN_DV / 2 / KEY_WARPS] = {};
    join<KEY_WARPS, SLICES>(softmax, part, sums, reinterpret_cast<float2*>(shared), key_warp);
    store(part);
  } else {
    store(sums);
  }
}
