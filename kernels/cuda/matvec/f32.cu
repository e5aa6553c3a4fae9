// matvec for f32, f16 and bf16 weights, on the ordinary cores.
//
// An output is the sum of CHAINS chains, which a fixed tree joins. Chain c has runs c, c + CHAINS
// and so on, of V terms each. V depends on cols alone, so all kernels and tiles give the same bits.
//
// w: [rows, cols]. x: [n, cols]. y: [n, rows]. A tile must fit y: the last ones move back into it.
//
// compile-check: multiply_f32<float, 1, 1, 1>
// compile-check: multiply_f32<Half, 4, 8, 8>
// compile-check: multiply_staged<BFloat16, 16, 64, 2>
#include "../include/addresses.cuh"
#include "../include/mma.cuh"

constexpr int CHAINS = 128, EIGHTS = CHAINS / 8;

// A block's ROWS x COLUMNS outputs.
template <int ROWS, int COLUMNS> struct Outputs {
  using Parts = float[EIGHTS][ROWS * COLUMNS + 4];  // the sums of eight chains each
  int first_row, first_column;

  INLINE Outputs(int rows, int n) {
    const u32 column_blocks = (n - 1) / COLUMNS + 1;  // they run together, and read w once
    const u32 row_block = column_blocks > 1 ? blockIdx.x / column_blocks : blockIdx.x;
    first_row = min(row_block * ROWS, rows - ROWS);
    first_column = min((blockIdx.x - row_block * column_blocks) * COLUMNS, n - COLUMNS);
  }

  INLINE void store(const Parts& parts, float* y, int rows) const {
    __syncthreads();
    for (u32 i = threadIdx.x; i < ROWS * COLUMNS; i += blockDim.x) {
      float terms[EIGHTS];
#pragma unroll
      for (int j = 0; j < EIGHTS; ++j) terms[j] = parts[j][i];
#pragma unroll
      for (int step = 1; step < EIGHTS; step *= 2)
#pragma unroll
        for (int j = 0; j < EIGHTS; j += 2 * step) terms[j] += terms[j + step];
      const float sum = terms[0] + 0.0f;  // -0 would depend on the tile
      y[i64(first_column + i / ROWS) * rows + first_row + i % ROWS] = sum;
    }
  }
};

// Adds up the sums of eight chains, whose lanes lie APART, and calls post(i, sum i) in one of them.
// At each step a lane hands half its sums over.
template <int APART, int SUMS, class Post> INLINE void join_eight(float (&sums)[SUMS], Post post) {
  const u32 chain = threadIdx.x / APART % 8;
  int first = 0;
#pragma unroll
  for (int bit = 0; bit < 3; ++bit) {
    const int half = SUMS / 2 >> bit;
    const bool is_upper = chain >> bit & 1;
    if (half == 0) sums[0] += __shfl_xor_sync(ALL_LANES, sums[0], APART << bit);
#pragma unroll
    for (int i = 0; i < SUMS / 2; ++i) {
      if (i >= half) continue;
      const float lower = sums[i], upper = sums[i + half];
      const float taken = __shfl_xor_sync(ALL_LANES, is_upper ? lower : upper, APART << bit);
      sums[i] = (is_upper ? upper : lower) + taken;
    }
    first += is_upper * half;
  }
#pragma unroll
  for (int i = 0; i < (SUMS + 7) / 8; ++i)
    if (chain < SUMS) post(first + i, sums[i]);
}

// One column's sums take a run of each row.
template <class T, int V, int ROWS>
INLINE void add_run(float* sums, const Vector<T, V> (&ws)[ROWS], const Vector<float, V>& xs) {
#pragma unroll
  for (int i = 0; i < V * ROWS; ++i)
    sums[i % ROWS] = fmaf(to_float(ws[i % ROWS].at[i / ROWS]), xs.at[i / ROWS], sums[i % ROWS]);
}

// For few outputs: a thread takes one chain of the whole tile, straight from global memory.
// Without the 1, the compiler saves registers by waiting for one load before it starts the next.
template <class T, int V, int ROWS, int COLUMNS>
__global__ void __launch_bounds__(CHAINS, 1)
    multiply_f32(const T* w, const float* x, float* y, int rows, int cols, int n) {
  constexpr int AT_ONCE = ROWS + COLUMNS > 8 ? 2 : 4;  // runs in flight
  const Outputs<ROWS, COLUMNS> outputs(rows, n);
  w += i64(outputs.first_row) * cols + V * threadIdx.x;
  x += i64(outputs.first_column) * cols + V * threadIdx.x;

  float sums[ROWS * COLUMNS] = {};
#pragma unroll 1
  for (int first = V * threadIdx.x; first < cols; first += AT_ONCE * V * CHAINS) {
    w = settled(w), x = settled(x);
    Vector<T, V> ws[AT_ONCE][ROWS] = {};
    Vector<float, V> xs[AT_ONCE][COLUMNS] = {};
#pragma unroll
    for (int run = 0; run < AT_ONCE; ++run) {
      const int k = run * V * CHAINS;
#pragma unroll
      for (int r = 0; r < ROWS; ++r)
        if (first + k < cols) ws[run][r] = load_vector<V>(w + i64(r) * cols + k);
#pragma unroll
      for (int c = 0; c < COLUMNS; ++c)
        if (first + k < cols) xs[run][c] = load_vector<V>(x + i64(c) * cols + k);
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE * COLUMNS; ++i)
      add_run(sums + i % COLUMNS * ROWS, ws[i / COLUMNS], xs[i / COLUMNS][i % COLUMNS]);
    w += AT_ONCE * V * CHAINS, x += AT_ONCE * V * CHAINS;
  }

  __shared__ typename Outputs<ROWS, COLUMNS>::Parts parts;
  join_eight<1>(sums, [&](int i, float sum) { parts[threadIdx.x / 8][i] = sum; });
  outputs.store(parts, y, rows);
}

// A run of each of LANES chains, for SIDE rows of w or of x. The gap after every eight rows keeps
// neighbouring threads on different banks.
template <class T, int SIDE, int LANES> struct alignas(16) Staged {
  static constexpr int PIECES = LANES * sizeof(T) / 4;  // of 16 bytes, in a row
  struct {
    Vector<T, 4> runs[8][LANES], gap[4];
  } eights[SIDE / 8];

  // All THREADS threads call this. from: [SIDE, cols], taken to go on with zeros.
  template <int THREADS> INLINE void fetch(const T* from, int cols, int first) {
    const int at = threadIdx.x % PIECES * 16 / sizeof(T), row = threadIdx.x / PIECES;
    const bool is_inside = first + at < cols;
    from += i64(row) * cols + (is_inside ? first + at : 0);
#pragma unroll
    for (int more = 0; more < SIDE; more += THREADS / PIECES) {
      auto* to = &eights[row / 8 + more / 8].runs[row % 8 + more % 8][at / 4];
      copy_async(to, from + i64(more) * cols, is_inside ? 16 : 0);
    }
  }
};

// For many outputs, in tiles of SIDE x SIDE. A thread takes 8 x 8 of them, and a block LANES of the
// chains at a time. Neighbouring threads read the same runs, so shared memory takes half as long.
// Rows of w are whole multiples of 16 bytes. Dynamic shared memory: the stages, then the Parts.
template <class T, int SIDE, int LANES, int STAGES>
__global__ void __launch_bounds__(SIDE * SIDE / 64 * LANES, 1)
    multiply_staged(const T* w, const float* x, float* y, int rows, int cols, int n) {
  constexpr int THREADS = SIDE * SIDE / 64 * LANES;
  struct Stage {
    Staged<T, SIDE, LANES> w;
    Staged<float, SIDE, LANES> x;
  };
  extern __shared__ __align__(16) u8 shared[];
  Stage* const ring = reinterpret_cast<Stage*>(shared);
  auto& parts = *reinterpret_cast<typename Outputs<SIDE, SIDE>::Parts*>(ring + STAGES);
  const Outputs<SIDE, SIDE> outputs(rows, n);
  w += i64(outputs.first_row) * cols, x += i64(outputs.first_column) * cols;
  const u32 lane = threadIdx.x / 4 % LANES, quarter = threadIdx.x / (4 * LANES);
  const u32 down = quarter % 2 * 2 + threadIdx.x % 2;
  const u32 across = quarter / 2 * 2 + threadIdx.x / 2 % 2;

  int chain_ahead = 0, k_ahead = 0;
  auto fetch = [&](Stage& stage) {
    if (chain_ahead < CHAINS) {
      stage.w.template fetch<THREADS>(w, cols, k_ahead + 4 * chain_ahead);
      stage.x.template fetch<THREADS>(x, cols, k_ahead + 4 * chain_ahead);
    }
    commit_copies();
    if ((k_ahead += 4 * CHAINS) >= cols) k_ahead = 0, chain_ahead += LANES;
  };
#pragma unroll
  for (int stage = 0; stage < STAGES - 1; ++stage) fetch(ring[stage]);

  u32 stage = 0, idle = STAGES - 1;
#pragma unroll 1
  for (int chain = 0; chain < CHAINS; chain += LANES) {
    float sums[64] = {};
#pragma unroll 1
    for (int k = 0; k < cols; k += 4 * CHAINS) {
      wait_for_copies<STAGES - 2>(), __syncthreads();
      Vector<T, 4> ws[8];
#pragma unroll
      for (int r = 0; r < 8; ++r) ws[r] = ring[stage].w.eights[down].runs[r][lane];
#pragma unroll
      for (int c = 0; c < 8; ++c) {
        add_run(sums + 8 * c, ws, Vector<float, 4>(ring[stage].x.eights[across].runs[c][lane]));
        if (c == 1) fetch(ring[idle]);  // the first products need not wait for it
      }
      idle = stage, stage = stage + 1 < STAGES ? stage + 1 : 0;
    }
    join_eight<4>(sums, [&](int i, float sum) {
      parts[(chain + lane) / 8][(8 * across + i / 8) * SIDE + 8 * down + i % 8] = sum;
    });
  }
  outputs.store(parts, y, rows);
}
