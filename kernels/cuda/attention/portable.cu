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
// compile-check: attend<Half, u8, 64, 64, 4, 1, 1, 64, 2, 0>
// compile-check: attend<Half, Half, 576, 512, 1, 1, 4, 16, 1, 1>
#include "softmax.cuh"
#include "tile.cuh"

INLINE float (&fragment(float* all, int n))[4] {
  return *reinterpret_cast<float (*)[4]>(all + 4 * n);
}

// A warp's fragments in shared memory: each lane has four floats of every 128.
template <int N> INLINE void put(float4* to, const float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; i += 4)
    to[8 * i + lane_index()] = {values[i], values[i + 1], values[i + 2], values[i + 3]};
}
template <int N> INLINE void add(float (&sums)[N], const float4* from, Factors factors = {1, 1}) {
#pragma unroll
  for (int i = 0; i < N; i += 4) {
    float4 four = from[8 * i + lane_index()];
    sums[i] += four.x * factors.of[0], sums[i + 1] += four.y * factors.of[0];
    sums[i + 2] += four.z * factors.of[1], sums[i + 3] += four.w * factors.of[1];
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
INLINE void join(Softmax& softmax, float (&part)[N / PEERS], const float (&sums)[N], float4* shared,
                 int peer) {
  constexpr int OF_A_WARP = 8 * (N + 4);
  float4* own = shared + threadIdx.x / 32 * OF_A_WARP;
  __syncthreads();
  put(own, sums);
  own[8 * N + lane_index()] = {softmax.peak[0], softmax.peak[1], softmax.sum[0], softmax.sum[1]};
  __syncthreads();
  auto of_peer = [&](int i) { return own + (i - peer) * APART * OF_A_WARP; };
  float4 states[PEERS];
#pragma unroll
  for (int i = 0; i < PEERS; ++i) {
    states[i] = of_peer(i)[8 * N + lane_index()];
    softmax.peak[0] = fmaxf(softmax.peak[0], states[i].x);
    softmax.peak[1] = fmaxf(softmax.peak[1], states[i].y);
  }
  softmax.sum[0] = softmax.sum[1] = 0;
#pragma unroll
  for (int i = 0; i < PEERS; ++i) {
    Factors shrink = {fast_exp2(states[i].x - baseline(softmax.peak[0])),
                      fast_exp2(states[i].y - baseline(softmax.peak[1]))};
    softmax.sum[0] += states[i].z * shrink.of[0];
    softmax.sum[1] += states[i].w * shrink.of[1];
    add(part, of_peer(i) + 8 * peer * (N / PEERS), shrink);
  }
}

template <class T, class C, int D, int DV, int ROW_WARPS, int KEY_WARPS, int SLICES, int KEYS,
          int STAGES, bool LATENT>
__global__ void __launch_bounds__(32 * ROW_WARPS * KEY_WARPS * SLICES,
                                  KEY_WARPS > 1 && D <= 128 ? 3 : 1)
    attend(const __grid_constant__ Problem p) {
  constexpr int WARPS = ROW_WARPS * KEY_WARPS * SLICES, ROWS = 16 * ROW_WARPS, SIZE = sizeof(C);
  constexpr int OWN_KEYS = KEYS / KEY_WARPS, OWN_D = D / SLICES, OWN_DV = DV / SLICES;
  constexpr bool IS_E4M3 = SIZE == 1;
  constexpr bool STREAMS = ROW_WARPS == 1 && TARGET_ARCH == 90;  // decoding reads a key once
  using Queries = Tile<ROWS, 2 * D, WARPS>;
  using KeyTile = Tile<KEYS, SIZE * D, WARPS>;
  using ValueTile = Tile<KEYS, SIZE * DV, WARPS>;
  constexpr int VALUES_AT = LATENT ? 0 : KeyTile::BYTES;
  constexpr int STAGE_BYTES = LATENT ? KeyTile::BYTES : KeyTile::BYTES + ValueTile::BYTES;
  static_assert(Queries::BYTES <= STAGE_BYTES);
  extern __shared__ __align__(1024) char shared[];

  const Item item(p, blockIdx.x);
  wait_for_previous_kernel();
  const Work w = find_work<ROWS, KEYS>(p, item);
  let_next_kernel_start();
  const float scale = product_scale(p);
  if (w.rows <= 0) return;
  const int lane = lane_index(), warp = threadIdx.x / 32, slice = warp % SLICES;
  const int key_warp = warp / SLICES % KEY_WARPS, own_key = key_warp * OWN_KEYS;
  const int first_row = ROW_WARPS > 1 ? warp / (SLICES * KEY_WARPS) * 16 : 0;

  auto stage = [&](int step) { return shared_address(shared) + u32(step) % STAGES * STAGE_BYTES; };
  // A warp looks up its keys of several steps at once, and before it starts any copies: a load that
  // is queued behind copies returns only after them.
  constexpr int AT_ONCE = 32 / KeyTile::OF_A_WARP;
  auto look_up = [&](int first_step) {
    const int step = first_step + lane / KeyTile::OF_A_WARP;
    return w.look_up(p, step < w.steps ? w.start + step * KEYS + KeyTile::own_row() : -1);
  };
  Place next = look_up(0);
  int source;
  auto fetch = [&](int step) {
    if (step < w.steps) {
      if (step % AT_ONCE == 0) source = w.kv_row(p, next), next = look_up(step + AT_ONCE);
      const auto sources = KeyTile::spread(source, step % AT_ONCE * KeyTile::OF_A_WARP);
      KeyTile::template gather<16, STREAMS>(stage(step), p.k, SIZE * p.dim, SIZE * p.dim, sources);
      if constexpr (!LATENT)
        ValueTile::template gather<16, STREAMS>(stage(step) + VALUES_AT, p.v, SIZE * p.v_pitch,
                                                SIZE * p.value_dim, sources);
    }
    commit_copies();
  };
  auto sync_readers = [] { WARPS == KEY_WARPS ? __syncwarp() : __syncthreads(); };

  // The queries pass through the stage that is filled last.
  Queries::gather(stage(STAGES - 1), p.q, 2 * p.dim, 2 * p.dim,
                  Queries::spread(w.q_row(p, Queries::own_row())));
  commit_copies();
#pragma unroll 1
  for (int step = 0; step < STAGES - 1; ++step) fetch(step);
  Softmax<T, true> softmax(p, w, first_row, scale);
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

    float s[OWN_KEYS / 2] = {};
    score<T, IS_E4M3, KeyTile>(s, q, stage(step), own_key, slice * OWN_D * SIZE / 16);
    if constexpr (SLICES > 1) {
      float4* scores = reinterpret_cast<float4*>(shared + STAGES * STAGE_BYTES);
      put(scores + warp * 4 * OWN_KEYS, s);
      __syncthreads();
#pragma unroll
      for (float& score : s) score = -0.0f;
#pragma unroll
      for (int i = 0; i < SLICES; ++i) add(s, scores + (warp - slice + i) * 4 * OWN_KEYS);
    }
    const float unit = softmax.prepare(p, s, w.start + step * KEYS + own_key);
    rescale(sums, softmax.weigh(s, unit));
    u32 weights[OWN_KEYS / 16][4];
    round_weights<T>(weights, s);
    accumulate<T, IS_E4M3, ValueTile>(sums, weights, stage(step) + VALUES_AT, own_key,
                                      slice * OWN_DV * SIZE / 16);
  }

  auto store = [&](const auto& part) {
    Factors factors = softmax.finish(p, w.split, slice == 0 && key_warp == 0);
    const int first = slice * OWN_DV + key_warp * (OWN_DV / KEY_WARPS);
    // The merge skips an empty part. The first is not empty if it has a sink.
    if (w.steps || w.split == 0)
      store_rows<T, IS_E4M3>(p, w.split, softmax.q_row, first, part, factors);
  };
  if constexpr (KEY_WARPS > 1) {
    float part[OWN_DV / 2 / KEY_WARPS] = {};
    join<KEY_WARPS, SLICES>(softmax, part, sums, reinterpret_cast<float4*>(shared), key_warp);
    store(part);
  } else {
    store(sums);
  }
}
