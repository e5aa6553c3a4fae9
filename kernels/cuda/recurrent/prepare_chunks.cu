// What the delta rule can do for all chunks at once. chunks.cuh has the formulas.
// compile-check: prepare_chunks<Half, 128>
// compile-check: list_chunks
#include "chunks.cuh"

__global__ void __launch_bounds__(1024) list_chunks(DeltaRule<void> d, Workspace w) {
  __shared__ int count;
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();
  for (int sequence = threadIdx.x; sequence < d.sequences; sequence += blockDim.x) {
    int start = d.offsets[sequence], left = d.offsets[sequence + 1] - start;
    if (left <= d.few || d.slots[sequence] < 0) continue;
    int chunk = w.first_of[sequence] = atomicAdd(&count, (left - 1) / CHUNK + 1);
    for (int done = 0; done < left; done += CHUNK)
      w.spans[chunk++] = {start + done, min(left - done, CHUNK)};
  }
  __syncthreads();
  if (threadIdx.x == 0) w.first_of[d.sequences] = count;
}

constexpr int PITCH = CHUNK + 4;

using Lower = float[CHUNK][PITCH];

template <class T>
INLINE void store_tile(Triangle& to, int t_quarter, int s_quarter, const Tile& x) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
    to.tiles[Triangle::place(t_quarter, s_quarter)][i % 2 * 2 + i / 2][threadIdx.x % 32] =
        as_operand<T>(x).at[i];
}

// An operand as the sum of two in T, so that products keep twice T's digits.
template <class T> struct Precise {
  Vector<u32, 4> high, low;

  INLINE Precise(const Tile& x) : high(as_operand<T>(x)) {
    Tile rest;
#pragma unroll
    for (int i = 0; i < 8; ++i) rest[i] = x[i] - unpack(Packed<T, 8>{high}).at[i];
    low = as_operand<T>(rest);
  }

  // sums += this @ the tile of `lower` in those quarters.
  INLINE void multiply(Tile& sums, const Lower& lower, int t_quarter, int s_quarter) const {
    const u32 lane = threadIdx.x % 32;
    const float* own = &lower[16 * t_quarter + lane % 4 * 2][16 * s_quarter + lane / 4];
    Tile x;
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = own[(i % 2 + i / 2 % 2 * 8) * PITCH + i / 4 * 8];
    const Precise right(x);
    mma_tile<T>(sums, low.at, right.high.at), mma_tile<T>(sums, high.at, right.low.at);
    mma_tile<T>(sums, high.at, right.high.at);
  }
};

// Replaces row `token` of its tile on the diagonal by that of the inverse of 1 + the tile.
INLINE void invert_diagonal(Lower& lower, int token) {
  const int corner = token / 16 * 16;
  Vector<float, 16> x;
#pragma unroll
  for (int s = 0; s < 16; ++s) x.at[s] = s == token % 16;
#pragma unroll
  for (int r = 15; r > 0; --r) {
    const Vector<float, 16> a = load_vector<16>(lower[corner + r] + corner);
#pragma unroll
    for (int s = 0; s < r; ++s) x.at[s] -= x.at[r] * a.at[s];
  }
  __syncwarp();
  store_vector(lower[token] + corner, x);
}

// After that, a warp makes a quarter of the rows of the inverse, from the diagonal leftwards.
template <class T> INLINE void invert_rows(const Lower& lower, int rows, Triangle& inverse) {
  const u32 lane = threadIdx.x % 32;
  Tile sums[4] = {};
#pragma unroll
  for (int quarter = 3; quarter >= 0; --quarter) {
    if (quarter > rows) continue;
    Tile x = {};
    if (quarter == 3 || quarter == rows) {
      const float* own = &lower[16 * quarter + lane / 4][16 * quarter + lane % 4 * 2];
#pragma unroll
      for (int i = 0; i < 8; ++i) x[i] = own[i / 2 % 2 * 8 * PITCH + i / 4 * 8 + i % 2];
    } else {
      for (float& sum : sums[quarter]) sum = -sum;
      Precise<T>(sums[quarter]).multiply(x, lower, quarter, quarter);
    }
    store_tile<T>(inverse, rows, quarter, x);
    const Precise<T> left(x);
#pragma unroll
    for (int earlier = quarter - 1; earlier >= 0; --earlier)
      left.multiply(sums[earlier], lower, quarter, earlier);
  }
}

// A block takes one chunk of one key head, and its value heads two at a time.
template <class T, int D>
__global__ void __launch_bounds__(128, 3) prepare_chunks(DeltaRule<T> d, Workspace w) {
  extern __shared__ uint4 shared[];
  __shared__ float totals[2][CHUNK], betas[2][CHUNK];
  auto& keys = *reinterpret_cast<Keys<D>*>(shared);
  auto lowers = reinterpret_cast<Lower*>(shared);  // once the keys are done with
  int lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32);
  int chunk = blockIdx.x / d.key_heads, key_head = blockIdx.x % d.key_heads;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (chunk >= w.first_of[d.sequences]) return;
  int2 span = w.spans[chunk];
  int group = d.heads / d.key_heads;
  if (int token = threadIdx.x / 2; token < span.y)
    prefetch_line((lane % 2 ? d.g : d.beta) + (i64(span.x) + token) * d.heads + key_head * group);

  constexpr int PIECES = D / 8, STEP = 128 / PIECES;
  Keys<D>& stored = static_cast<Keys<D>*>(w.keys)[blockIdx.x];
  const u32 piece = threadIdx.x % PIECES, token = threadIdx.x / PIECES;
  const i64 pitch = i64(d.key_heads) * d.key_dim;
  const i64 first = (span.x + i64(token)) * pitch + key_head * d.key_dim + 8 * piece;
  const T* sources[] = {d.q + first, d.k + first};
  const int tokens_left = 8 * piece < d.key_dim ? span.y - token : 0;
#pragma unroll 1
  for (int base = 0; base < CHUNK; base += 8 * STEP) {
    Packed<T, 8> rows[16] = {};
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const T*& source = sources[i % 2] = settled(sources[i % 2]);
      if (base + i / 2 * STEP < tokens_left) rows[i] = load_packed<8>(source);
      source += STEP * pitch;
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      Vector<float, 8> x = unpack(rows[i]);
      float squares = 0;
      for (float value : x.at) squares += value * value;
      float factor = d.reciprocal_norm(sum_over_lanes<1, PIECES / 2>(squares));
      auto pair = [&](int j) { return pack<T>(factor * x.at[j], factor * x.at[j + 1]); };
      int place = place_of(token + i / 2 * STEP % 8, piece) + 8 * (base + i / 2 * STEP / 8 * 8);
      (i % 2 ? stored.k : stored.q)[place] = (i % 2 ? keys.k : keys.q)[place] =
          uint4{pair(0), pair(2), pair(4), pair(6)};
    }
  }
  __syncthreads();

  // A warp has 16 tokens t, and the tokens s up to them.
  Tile kk[4] = {}, qk[4] = {};
#pragma unroll 2
  for (int step = 0; step < D / 16; ++step) {
    u32 q[4], k[4], other[4];
    load_matrices(q, tile_of<false>(keys.q, warp, step));
    load_matrices(k, tile_of<false>(keys.k, warp, step));
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter)
      if (quarter <= warp) {
        load_matrices(other, tile_of<true>(keys.k, quarter, step));
        mma_tile<T>(kk[quarter], k, other), mma_tile<T>(qk[quarter], q, other);
      }
  }

  for (int done = 0; done < group; done += 2) {
    int head = key_head * group + done, heads = min(group - done, 2);
    Gates* gates = w.gates + i64(chunk) * d.heads + head;
    if (warp < heads) {
      float g[2] = {}, beta[2] = {};
#pragma unroll
      for (int i = 0; i < 2; ++i)
        if (i64 at = (i64(span.x) + 2 * lane + i) * d.heads + head + warp; 2 * lane + i < span.y)
          g[i] = d.g[at], beta[i] = d.beta[at];
      float sum = g[0] + g[1];
      for (int step = 1; step < 32; step *= 2)
        if (float earlier = __shfl_up_sync(ALL_LANES, sum, step); lane >= step) sum += earlier;
      float before = __shfl_up_sync(ALL_LANES, sum, 1), last = __shfl_sync(ALL_LANES, sum, 31);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        int token = 2 * lane + i;
        float total = totals[warp][token] = i ? sum : g[0] + (lane ? before : 0);
        gates[warp].beta[token] = betas[warp][token] = beta[i];
        gates[warp].since[token] = expf(total), gates[warp].until[token] = expf(last - total);
      }
    }
    __syncthreads();
#pragma unroll 1
    for (int h = 0; h < heads; ++h)
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        if (quarter > warp) continue;
        Tile scores;
        Vector<float, 2> overlaps[4];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          int t = 16 * warp + i / 2 % 2 * 8 + lane / 4, s = 16 * quarter + i / 4 * 8 + lane % 4 * 2;
          float exponent = totals[h][t] - load_vector<2>(totals[h] + s).at[i % 2];
          float decay = s + i % 2 <= t ? __expf(exponent) : 0;
          scores[i] = decay * qk[quarter][i];
          overlaps[i / 2].at[i % 2] = betas[h][t] * decay * kk[quarter][i];
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float* row = lowers[h][16 * warp + i % 2 * 8 + lane / 4];
          store_vector(row + 16 * quarter + i / 2 * 8 + lane % 4 * 2, overlaps[i]);
        }
        store_tile<T>(gates[h].scores, warp, quarter, scores);
      }
    __syncthreads();
    if (warp / 2 < heads) invert_diagonal(lowers[warp / 2], threadIdx.x % CHUNK);
    __syncthreads();
#pragma unroll 1
    for (int h = 0; h < heads; ++h)  // each warp gets long rows and short ones
      invert_rows<T>(lowers[h], h ? 3 - warp : warp, gates[h].inverse);
  }
}
