// The delta rule from chunk to chunk. chunks.cuh has the formulas.
// compile-check: scan_chunks<Half, 128>
#include "../include/bulk_copy.cuh"
#include "../include/wgmma16.cuh"
#include "chunks.cuh"

// On Hopper four warps make each product together, and it runs on until finish().
template <int D> constexpr bool BY_WARPGROUP = TARGET_ARCH == 90 && D == 128;

template <int D> struct alignas(1024) Stage {
  Keys<D> keys;
  uint4 v[PANEL];
  Gates gates;
  Barrier full;  // of keys and gates, where they come by bulk copies
};

// What a warp that holds the state hands to the one that makes the output, as left operands.
template <int D> struct Handover {
  Vector<u32, 4> state[D / 16][32], u[4][32];
};

// A thread's part of a [16, 64] matrix whose columns are tokens.
using ByToken = float[32];

INLINE float of_token(const float* by_token, int i) {
  return load_vector<2>(by_token + i / 4 * 8 + threadIdx.x % 4 * 2).at[i % 2];
}

// A product whose left operand comes 16 columns at a time, from left(step). by_warpgroup(a, step)
// or by_warp(a, step) adds theirs to the sums.
template <int D, int STEPS, int SUMS, class Left, class ByWarpgroup, class ByWarp>
INLINE void multiply(float (&sums)[SUMS], Left left, ByWarpgroup by_warpgroup, ByWarp by_warp) {
  if constexpr (BY_WARPGROUP<D>) {
    Vector<u32, 4> a[STEPS];
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      a[step] = left(step);
      for (u32& word : a[step].at) asm volatile("" : "+r"(word));
    }
    pin(sums), wgmma_begin();
#pragma unroll
    for (int step = 0; step < STEPS; ++step) by_warpgroup(a[step].at, step);
    wgmma_commit();
  } else {
#pragma unroll
    for (int step = 0; step < STEPS; ++step) by_warp(left(step).at, step);
  }
}

template <int D, int SUMS> INLINE void finish(float (&sums)[SUMS]) {
  if constexpr (BY_WARPGROUP<D>) wgmma_wait<0>(), pin(sums);
}

// sums = left @ rowsᵀ, where they were 0; or if OVER_TOKENS, sums += left @ rows.
template <class T, int D, bool OVER_TOKENS, int SUMS, class Left>
INLINE void times_rows(float (&sums)[SUMS], const uint4* rows, Left left) {
  const u32 address = shared_address(rows);
  auto by_warpgroup = [&](const auto& a, int step) {
    const u64 b = OVER_TOKENS ? swizzled_columns(address, 16 * PANEL) + 16 * 8 * step
                              : swizzled_rows(address, 0) + step / 4 * PANEL + step % 4 * 2;
    OVER_TOKENS || step ? wgmma<T, OVER_TOKENS>(sums, a, b) : wgmma<T, false, false>(sums, a, b);
  };
  auto by_warp = [&](const u32 (&a)[4], int step) {
#pragma unroll
    for (int tile = 0; tile < SUMS / 8; ++tile) {
      u32 b[4];
      load_matrices<OVER_TOKENS>(b, OVER_TOKENS ? tile_of<false>(rows, step, tile)
                                                : tile_of<true>(rows, tile, step));
      mma_tile<T>(sums + 8 * tile, a, b);
    }
  };
  multiply<D, OVER_TOKENS ? 4 : D / 16>(sums, left, by_warpgroup, by_warp);
}

// sums += left @ triangleᵀ. Unless it ADDS, they are 0.
template <class T, int D, bool ADDS, class Left>
INLINE void times_triangle(ByToken& sums, const Triangle& right, Left left) {
  const u32 address = shared_address(right.tiles);
  auto by_warpgroup = [&](const auto& a, int step) {
    // No swizzle. The next 8 t lie 256 bytes further, and the next 8 s 128.
    const u64 first = u64(256 / 16) << 32 | 128 / 16 << 16 | (address & 0x3ffff) / 16;
#pragma unroll
    for (int tile = step; tile < 4; ++tile) {
      Tile& own = reinterpret_cast<Tile*>(sums)[tile];
      const u64 b = first + 32 * Triangle::place(tile, step);
      ADDS || step ? wgmma<T>(own, a, b) : wgmma<T, false, false>(own, a, b);
    }
  };
  auto by_warp = [&](const u32 (&a)[4], int step) {
#pragma unroll
    for (int tile = step; tile < 4; ++tile) {
      u32 b[4];
      load_matrices(b, address + 16 * (32 * Triangle::place(tile, step) + threadIdx.x % 32));
      mma_tile<T>(sums + 8 * tile, a, b);
    }
  };
  multiply<D, 4>(sums, left, by_warpgroup, by_warp);
}

// The reverse of load_matrices<true>(matrices, tile_of<true>(rows, quarter, step)).
INLINE void store_transposed(uint4* rows, int quarter, int step, Vector<u32, 4> matrices) {
  u32* m = matrices.at;
#if TARGET_ARCH >= 90
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(tile_of<true>(rows, quarter, step)), "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
               : "memory");
#else
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(m[i]));
    const int token = 16 * quarter + i / 2 * 8 + threadIdx.x % 32 / 4;
    reinterpret_cast<u32*>(rows + place_of(token, 2 * step + i % 2))[threadIdx.x % 4] = m[i];
  }
#endif
}

// The two kinds of warp reach it from different places.
INLINE void meet() { asm volatile("barrier.sync 0;" ::: "memory"); }

// A block takes one head of one sequence. Each 16 columns have two warps, which meet twice a chunk:
//
//   one holds the state     | k S, and u        | the next S
//   one makes the output    | copies ahead, q S | scores @ u, and the store
template <class T, int D>
__global__ void __launch_bounds__(256) scan_chunks(DeltaRule<T> d, Workspace w, int stages) {
  extern __shared__ __align__(1024) uint4 shared[];
  if (BY_WARPGROUP<D>) stages = 3;
  int lane = threadIdx.x % 32, pairs = BY_WARPGROUP<D> ? 4 : blockDim.x / 64;
  int warp = uniform(threadIdx.x / 32), pair = warp % pairs;
  auto ring = reinterpret_cast<Stage<D>*>(shared);
  Handover<D>& held = reinterpret_cast<Handover<D>*>(ring + stages)[pair];
  u32 slabs = (d.value_dim + 16 * pairs - 1) / (16 * pairs), owner = blockIdx.x / slabs;
  int sequence = owner / d.heads, head = owner % d.heads;
  int first_column = blockIdx.x % slabs * 16 * pairs, left = first_column + 16 * pair;
  if constexpr (BY_WARPGROUP<D>) {
    if (threadIdx.x < stages) ring[threadIdx.x].full.init(1), publish_barriers();
    __syncthreads();
  }
  auto arrived = [&](u32 chunk) -> Stage<D>& {
    if constexpr (BY_WARPGROUP<D>) ring[chunk % stages].full.wait(chunk / stages % 2);
    return ring[chunk % stages];
  };
  wait_for_previous_kernel();
  let_next_kernel_start();
  int start = d.offsets[sequence], length = d.offsets[sequence + 1] - start;
  int slot = d.slots[sequence];
  if (length <= d.few || slot < 0) return;
  int chunks = (length - 1) / CHUNK + 1, g = lane / 4, c = lane % 4 * 2;

  if (warp >= pairs) {
    i64 pitch = i64(d.heads) * d.value_dim, origin = start * pitch + i64(head) * d.value_dim;
    int loaders = 32 * pairs, own = threadIdx.x - loaders, ahead = max(stages - 1, 1);
    const int column = left + lane % 2 * 8;
    i64 first = w.first_of[sequence];
    auto keys = static_cast<const Keys<D>*>(w.keys) + first * d.key_heads + d.key_head_of(head);
    const Gates* gates = w.gates + first * d.heads + head;
    auto load = [&](u32 chunk) {
      Stage<D>& stage = ring[chunk % stages];
      auto copy = [&](auto& to, const auto& from) {
        if constexpr (BY_WARPGROUP<D>) {
          if (own == 0) bulk_copy(&to, &from, sizeof to, stage.full);
        } else {
#pragma unroll 4
          for (int i = own; i < sizeof to / 16; i += loaders)
            copy_async(reinterpret_cast<uint4*>(&to) + i,
                       reinterpret_cast<const uint4*>(&from) + i);
        }
      };
      if (chunk < chunks) {
        if constexpr (BY_WARPGROUP<D>)
          if (own == 0) stage.full.arrive_expecting(sizeof stage.keys + sizeof stage.gates);
        copy(stage.keys, keys[i64(chunk) * d.key_heads]);
        copy(stage.gates, gates[i64(chunk) * d.heads]);
        // Past the edges, real values stand in: their beta is 0, or their column is not stored.
        const T* values = d.v + origin + min(column, d.value_dim - 8);
#pragma unroll
        for (int quarter = 0; quarter < 4; ++quarter) {
          int t = 16 * quarter + lane / 2;
          copy_async(stage.v + place_of(t, 2 * pair + lane % 2),
                     values + min(int(CHUNK * chunk + t), length - 1) * pitch);
        }
      }
      commit_copies();
    };
#pragma unroll 1
    for (int chunk = 0; chunk < ahead; ++chunk) load(chunk);
    for (int chunk = 0; chunk < chunks; ++chunk) {
      stages == 3 ? wait_for_copies<1>() : wait_for_copies<0>();
      meet();
      if (!BY_WARPGROUP<D> && stages > 1) load(chunk + ahead);
      Stage<D>& stage = arrived(chunk);
      ByToken y = {};
      times_rows<T, D, false>(y, stage.keys.q, [&](int step) { return held.state[step][lane]; });
      if (BY_WARPGROUP<D>) load(chunk + ahead);
      finish<D>(y);
#pragma unroll
      for (int i = 0; i < 32; ++i) y[i] *= of_token(stage.gates.since, i);
      meet();
      times_triangle<T, D, true>(y, stage.gates.scores,
                                 [&](int step) { return held.u[step][lane]; });
      finish<D>(y);
      // The output goes through v's place, to leave in whole sectors.
#pragma unroll
      for (int i = 0; i < 32; ++i) y[i] *= d.scale;
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter)
        store_transposed(stage.v, quarter, pair, as_operand<T>(y + 8 * quarter));
      __syncwarp();
      T* out = settled(d.out + origin + (CHUNK * chunk + lane / 2) * pitch + column);
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter, out += 16 * pitch) {
        const int t = 16 * quarter + lane / 2;
        const uint4 piece = stage.v[place_of(t, 2 * pair + lane % 2)];
        if (t < length - CHUNK * chunk && column < d.value_dim)
          *reinterpret_cast<uint4*>(out) = piece;
      }
      if (stages == 1) meet(), load(chunk + 1);
    }
    return;
  }

  float s[D / 2] = {};
  auto for_each_element = [&](auto use) {
    float* own = d.state_of(slot, head) + c * d.value_dim + left + g;
#pragma unroll
    for (int i = 0; i < D / 2; i += 4, own += 8 * d.value_dim) {
      own = settled(own);
#pragma unroll
      for (int j = 0; j < 4; ++j)
        if (2 * i < d.key_dim && left + j / 2 * 8 < d.value_dim)
          use(s[i + j], own[j % 2 * d.value_dim + j / 2 * 8]);
    }
  };
  for_each_element([](float& kept, float& stored) { kept = stored; });

  for (int chunk = 0; chunk < chunks; ++chunk) {
    const Stage<D>& stage = arrived(chunk);
    const Gates& gates = stage.gates;
    ByToken x = {}, u = {}, v, weights;
    auto from_x = [&](int step) { return as_operand<T>(x + 8 * step); };
    auto hand_over = [&](int step) { return held.state[step][lane] = as_operand<T>(s + 8 * step); };
    if constexpr (BY_WARPGROUP<D>) {
      times_rows<T, D, false>(x, stage.keys.k, hand_over);
      meet();
    } else {
#pragma unroll
      for (int step = 0; step < D / 16; ++step) hand_over(step);
      meet();
      times_rows<T, D, false>(x, stage.keys.k, [&](int step) { return held.state[step][lane]; });
    }
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      Packed<T, 8> tile;
      load_matrices<true>(tile.units.at, tile_of<true>(stage.v, quarter, pair));
#pragma unroll
      for (int i = 8 * quarter; i < 8 * quarter + 8; ++i) {
        v[i] = of_token(gates.beta, i) * unpack(tile).at[i % 8];
        weights[i] = of_token(gates.beta, i) * of_token(gates.since, i);
      }
    }
    if (BY_WARPGROUP<D>) pin(v);  // made while the product runs
    finish<D>(x);
#pragma unroll
    for (int i = 0; i < 32; ++i) x[i] = v[i] - weights[i] * x[i];
    times_triangle<T, D, false>(u, gates.inverse, from_x);
#pragma unroll
    for (int i = 0; i < D / 2; ++i) s[i] *= gates.since[CHUNK - 1];
#pragma unroll
    for (int i = 0; i < 32; ++i) weights[i] = of_token(gates.until, i);
    finish<D>(u);
#pragma unroll
    for (int i = 0; i < 32; ++i) x[i] = weights[i] * u[i];
    if (BY_WARPGROUP<D>) times_rows<T, D, true>(s, stage.keys.k, from_x);
#pragma unroll
    for (int step = 0; step < 4; ++step) held.u[step][lane] = as_operand<T>(u + 8 * step);
    meet();
    if (!BY_WARPGROUP<D>) times_rows<T, D, true>(s, stage.keys.k, from_x);
    finish<D>(s);
    if (stages == 1) meet();
  }
  for_each_element([](float& kept, float& stored) { stored = kept; });
}
