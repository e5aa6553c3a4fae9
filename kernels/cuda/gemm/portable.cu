// The product from sm_75 on, through mma. Where the tensor cores lack x's type, which is f32
// everywhere and bf16 on sm_75, the same fragments go through plain multiply-adds.
// compile-check: product<Plain<float>, 16, 2>
// compile-check: product<Plain<E4m3>, 64, 2>
// compile-check: product<Plain<Int8>, 16, 2>
// compile-check: product<Fp4<BFloat16, 32>, 16, 2>
// compile-check: product<E4m3Weights<Half>, 16, 2>
#include "output.cuh"

template <class X>
constexpr bool HAS_MMA = sizeof(X) < 4 && (TARGET_ARCH >= 80 || !IS_SAME<X, BFloat16>);

template <class Format, int TOKENS>
INLINE void fetch(Stage<Format, TOKENS>& stage, const Product& product, const Tile& tile, int chunk,
                  bool is_last) {
  using Own = Stage<Format, TOKENS>;
  using Chunk = typename Format::Chunk;
  const u8* weights = reinterpret_cast<const u8*>(tile.chunks<Chunk>(product) + chunk);
  for (int i = 16 * threadIdx.x; i < sizeof(Chunk); i += 16 * MULTIPLYING_THREADS)
    copy_async(reinterpret_cast<u8*>(&stage.weights) + i, weights + i);
  for (int i = threadIdx.x; i < sizeof(stage.x) / 16; i += MULTIPLYING_THREADS) {
    const int token = i / (8 * Own::SLABS), unit = i % (8 * Own::SLABS);
    const int byte = chunk * Own::X_BYTES + 16 * unit;
    const int bytes = token < tile.rows ? max(min(product.x_bytes - byte, 16), 0) : 0;
    const u8* from = product.x + (bytes ? i64(tile.x_row + token) * product.x_pitch + byte : 0);
    copy_async(stage.x[unit / 8] + swizzled(token, unit % 8), from, bytes);
  }
  if constexpr (Own::HAS_SCALES)
    stage.fetch_scales(product, tile, chunk, is_last, threadIdx.x, MULTIPLYING_THREADS);
}

// One step for eight tokens. e4m3 goes as f16, with K in an order that both sides share.
template <class W, class Sum> INLINE void mma_step(Sum (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (IS_SAME<W, Int8>) {
    mma_int8(d, a, b0, b1);
  } else if constexpr (IS_SAME<W, E4m3>) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint2 upper = widen_e4m3<Half>(a[2 * half]), lower = widen_e4m3<Half>(a[2 * half + 1]);
      const uint2 b = widen_e4m3<Half>(half ? b1 : b0);
      mma_f16(d, {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
    }
  } else {
    mma<W>(d, a, b0, b1);
  }
}

// One step without tensor cores. The four threads of a pair pass their weights round.
template <class Format, int TOKENS>
INLINE void fma_step(float (&sums)[TOKENS / 2], const u32 (&a)[4],
                     const Stage<Format, TOKENS>& stage, int step) {
  using X = typename Format::X;
  using W = typename Format::W;
  constexpr int IN_WORD = 4 / sizeof(W), IN_UNIT = 16 / sizeof(X), UNITS = 8 * IN_WORD / IN_UNIT;
  float w[2][8 * IN_WORD];
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const u32 word = __shfl_sync(ALL_LANES, a[i / 4], i % 4, 4);
    const auto values = unpack(reinterpret_cast<const Packed<W, IN_WORD>&>(word));
    for (int v = 0; v < IN_WORD; ++v)
      w[i / 4 % 2][(i / 8 * 4 + i % 4) * IN_WORD + v] = values.at[v];
  }
#pragma unroll
  for (int i = 0; i < TOKENS / 4; ++i) {
    const int token = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2, at = i / 2 * 4 + i % 2;
#pragma unroll
    for (int u = 0; u < UNITS; ++u) {
      const int unit = step * UNITS + u;
      const u8* own = stage.x[unit / 8] + swizzled(token, unit % 8);
      const auto x = unpack(*reinterpret_cast<const Packed<X, IN_UNIT>*>(own));
#pragma unroll
      for (int k = 0; k < 2 * IN_UNIT; ++k)
        sums[at + k % 2 * 2] += w[k % 2][u * IN_UNIT + k / 2] * x.at[k / 2];
    }
  }
}

template <class Format, int TOKENS>
INLINE void multiply(const Product& product, float (&sums)[TOKENS / 2],
                     const Stage<Format, TOKENS>& stage) {
  using Sum = typename Format::Sum;
  constexpr bool USES_MMA = HAS_MMA<typename Format::X>;
  auto add_two_steps = [&](Sum (&to)[TOKENS / 2], int step) {
    u32 a[2][4];
    decode<Format>(a, stage.weights, step);
    if constexpr (USES_MMA) {
#pragma unroll
      for (int token = 0; token < TOKENS; token += 8) {
        u32 b[4];
        const int own = swizzled(token + threadIdx.x % 8, step % 4 * 2 + threadIdx.x % 32 / 8);
        load_matrices(b, shared_address(stage.x[step / 4]) + own);
        auto& d = reinterpret_cast<Sum(&)[4]>(to[token / 2]);
        for (int s = 0; s < 2; ++s) mma_step<typename Format::W>(d, a[s], b[2 * s], b[2 * s + 1]);
      }
    } else {
#pragma unroll
      for (int s = 0; s < 2; ++s) fma_step(to, a[s], stage, step + s);
    }
  };
  constexpr int RUN = Format::GROUP_STEPS ? Format::GROUP_STEPS : Format::STEPS;
#pragma unroll(USES_MMA ? 4 : 1)
  for (int first = 0; first < Format::STEPS; first += RUN) {
    Sum group[TOKENS / 2] = {};
#pragma unroll(USES_MMA ? 4 : 1)
    for (int step = first; step < first + RUN; step += 2) {
      if constexpr (Format::GROUP_STEPS) add_two_steps(group, step);
      else add_two_steps(sums, step);
    }
    if constexpr (Format::GROUP_STEPS)
      stage.promote(product, sums, group, stage.row_scales(first), 0);
  }
}

// Dynamic shared memory: STAGES stages.
template <class Format, int TOKENS, int STAGES>
__global__ void __launch_bounds__(MULTIPLYING_THREADS, 2)
product(const __grid_constant__ Product product) {
  using Own = Stage<Format, TOKENS>;
  extern __shared__ __align__(1024) u8 memory[];
  auto* stages = reinterpret_cast<Own*>(memory);
  let_next_kernel_start();
  wait_for_previous_kernel();

  const Schedule schedule = product.live_schedule();
  for (Segments work(schedule); work.next(); __syncthreads()) {
    const Tile tile(product, schedule, work.tile, TOKENS);
    Output<sizeof(typename Format::X) == 4> output(product, Format::UNIT);
    output.aim(tile);
    float sums[TOKENS / 2] = {};
#pragma unroll 1
    for (int ahead = work.first; ahead < work.end + STAGES - 1; ++ahead) {
      wait_for_copies<STAGES - 2>();
      __syncthreads();
      if (ahead < work.end)
        fetch(stages[ahead % STAGES], product, tile, ahead, ahead == work.end - 1);
      commit_copies();
      const int chunk = ahead - (STAGES - 1);
      if (chunk >= work.first) multiply(product, sums, stages[chunk % STAGES]);
    }
    stages[(work.end - 1) % STAGES].scale_tokens(product, sums);
    if (work.slot >= 0) output.leave_in_slot(sums, work.slot);
    else output.template write<!Own::HAS_SCALES>(sums, 0);
  }
}
