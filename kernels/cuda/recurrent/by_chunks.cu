// The delta rule in chunks of 64 tokens, on tensor cores. With D[t, s] the decay from token s to t,
// and `since` that from the chunk's start:
//
//   inverse = (1 + beta D k kᵀ, under the diagonal)^-1      scores = D q kᵀ, up to the diagonal
//   u = inverse @ beta (v - since k S)      out = since q S + scores @ u
//   S = since[last] S + kᵀ @ (D[last] u)
//
// list_chunks numbers the chunks. prepare_chunks makes the first line, for all chunks at once.
// scan_chunks walks each sequence, on transposed matrices: a warp keeps 16 columns of S as the
// rows of its accumulators, and each product's result is the next one's left operand.
//
// D is key_dim, padded. key_dim and value_dim are multiples of 8.
//
// compile-check: prepare_chunks<Half, 128>
// compile-check: scan_chunks<Half, 128>
// compile-check: list_chunks
#include "../include/products16.cuh"
#include "delta_rule.cuh"

constexpr int CHUNK = 64;

// A lower triangle as right operands: a tile has 8 tokens t and 16 tokens s.
struct Triangle {
  uint2 tiles[20][32];
  static INLINE int place(int eighth, int quarter) {
    return (eighth / 2 + eighth % 2) * (eighth / 2 + 1) + quarter;
  }
};

// What prepare_chunks leaves for a key head and for a value head, as scan_chunks wants it.
template <int D> struct Keys {
  uint4 q[CHUNK * D / 8], k[CHUNK * D / 8];
  // Eight rows' pieces of 16 bytes lie in other banks.
  static INLINE int place(int token, int piece) { return token * (D / 8) + (piece ^ token % 8); }
};
struct alignas(16) Gates {
  Triangle inverse, scores;
  float beta[CHUNK], since[CHUNK], until[CHUNK];
};

struct Workspace {
  void* keys;     // [chunks, key_heads]
  Gates* gates;   // [chunks, heads]
  int2* spans;    // [chunks]: the first token, and how many
  int* first_of;  // [sequences]: its first chunk; then the number of chunks
};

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

// Row `token` of the inverse of 1 + lower, for a token under N.
template <class T, int N>
INLINE void invert_row(const float (*lower)[PITCH], int token, Triangle& inverse) {
  float x[N];
#pragma unroll
  for (int s = 0; s < N; ++s) x[s] = s == token;
#pragma unroll
  for (int r = N - 1; r > 0; --r)
#pragma unroll
    for (int s = 0; s < r; s += 4) {
      Vector<float, 4> a = load_vector<4>(lower[r] + s);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (s + i < r) x[s + i] -= x[r] * a.at[i];
    }
#pragma unroll
  for (int quarter = 0; quarter < N / 16; ++quarter) {
    Vector<uint2, 4> words;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* own = x + 16 * quarter + 2 * i;
      words.at[i] = {pack<T>(own[0], own[1]), pack<T>(own[8], own[9])};
    }
    if (quarter <= token / 16)
      store_vector(inverse.tiles[Triangle::place(token / 8, quarter)] + token % 8 * 4, words);
  }
}

// A block takes one chunk of one key head, and its value heads two at a time.
template <class T, int D>
__global__ void __launch_bounds__(128, 3) prepare_chunks(DeltaRule<T> d, Workspace w) {
  extern __shared__ uint4 shared[];
  __shared__ float totals[2][CHUNK], betas[2][CHUNK];
  auto& keys = *reinterpret_cast<Keys<D>*>(shared);
  auto lowers = reinterpret_cast<float(*)[CHUNK][PITCH]>(shared);  // once the keys are done with
  int lane = threadIdx.x % 32, warp = uniform(threadIdx.x / 32);
  int chunk = blockIdx.x / d.key_heads, key_head = blockIdx.x % d.key_heads;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (chunk >= w.first_of[d.sequences]) return;
  int2 span = w.spans[chunk];

  constexpr int PIECES = D / 8, STEP = 128 / PIECES;
  Keys<D>& stored = static_cast<Keys<D>*>(w.keys)[blockIdx.x];
  int piece = threadIdx.x % PIECES;
  for (int base = threadIdx.x / PIECES; base < CHUNK; base += 8 * STEP) {
    Vector<T, 8> rows[16] = {};
#pragma unroll
    for (int i = 0; i < 16; ++i)
      if (int token = base + i / 2 * STEP; token < span.y && 8 * piece < d.key_dim)
        rows[i] = load_vector<8>((i % 2 ? d.k : d.q) + 8 * piece +
                                 ((i64(span.x) + token) * d.key_heads + key_head) * d.key_dim);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      float x[8], squares = 0;
#pragma unroll
      for (int j = 0; j < 8; ++j) x[j] = to_float(rows[i].at[j]), squares += x[j] * x[j];
      float factor = d.reciprocal_norm(sum_over_lanes<1, PIECES / 2>(squares));
      auto pair = [&](int j) { return pack<T>(factor * x[j], factor * x[j + 1]); };
      int place = Keys<D>::place(base + i / 2 * STEP, piece);
      (i % 2 ? stored.k : stored.q)[place] = (i % 2 ? keys.k : keys.q)[place] =
          uint4{pair(0), pair(2), pair(4), pair(6)};
    }
  }
  __syncthreads();

  // A warp has 16 tokens t, and the tokens s up to them.
  float kk[8][4] = {}, qk[8][4] = {};
#pragma unroll
  for (int step = 0; step < D / 16; ++step) {
    u32 q[4], k[4], other[4];
    int place = Keys<D>::place(16 * warp + lane % 16, 2 * step + lane / 16);
    load_matrices(q, shared_address(keys.q + place));
    load_matrices(k, shared_address(keys.k + place));
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter)
      if (quarter <= warp) {
        place = Keys<D>::place(16 * quarter + lane % 16, 2 * step + lane / 16);
        load_matrices(other, shared_address(keys.k + place));
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          mma<T>(kk[2 * quarter + half], k, other[half], other[half + 2]);
          mma<T>(qk[2 * quarter + half], q, other[half], other[half + 2]);
        }
      }
  }

  int group = d.heads / d.key_heads;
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
    for (int h = 0; h < heads; ++h)
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter)
#pragma unroll
        for (int below = 0; below < 2; ++below)
          if (int t = 16 * warp + 8 * below + lane / 4; quarter <= warp) {
            u32 words[2];
#pragma unroll
            for (int half = 0; half < 2; ++half) {
              int eighth = 2 * quarter + half, s = 8 * eighth + lane % 4 * 2;
              auto decay = [&](int s) { return s <= t ? __expf(totals[h][t] - totals[h][s]) : 0; };
              float first = decay(s), second = decay(s + 1), beta = betas[h][t];
              const float *score = qk[eighth] + 2 * below, *overlap = kk[eighth] + 2 * below;
              words[half] = pack<T>(first * score[0], second * score[1]);
              store_vector<2>(lowers[h][t] + s,
                              {beta * first * overlap[0], beta * second * overlap[1]});
            }
            int place = Triangle::place(2 * warp + below, quarter);
            gates[h].scores.tiles[place][lane] = {words[0], words[1]};
          }
    __syncthreads();
    // The long rows of neighbouring blocks go to other schedulers.
    if (int h = warp / 2; h < heads) {
      if ((warp ^ blockIdx.x) & 1) invert_row<T, 64>(lowers[h], 32 + lane, gates[h].inverse);
      else invert_row<T, 32>(lowers[h], lane, gates[h].inverse);
    }
  }
}

constexpr int VALUE_PIECES = 8;  // 16 bytes each: up to 64 columns

template <int D> struct Stage {
  Keys<D> keys;
  Gates gates;
  uint4 v[CHUNK * VALUE_PIECES];
};

// What a warp that holds the state hands to the one that makes the output, as left operands.
template <int D> struct Handover {
  Vector<u32, 4> state[D / 16][32], u[4][32];
};

// A thread's part of a [16, 64] matrix whose columns are tokens.
using ByToken = float[8][4];

template <class T> INLINE Vector<u32, 4> as_operand(const float (*pair)[4]) {
  return {pack<T>(pair[0][0], pair[0][1]), pack<T>(pair[0][2], pair[0][3]),
          pack<T>(pair[1][0], pair[1][1]), pack<T>(pair[1][2], pair[1][3])};
}

// For load_matrices: 16 tokens from 16 · quarter on, and 16 of the D elements from 16 · step on.
template <int D> INLINE u32 tile_of(const uint4* rows, int quarter, int step) {
  int lane = threadIdx.x % 32;
  return shared_address(rows + Keys<D>::place(lane % 16, 2 * step + lane / 16) + 2 * D * quarter);
}

INLINE Vector<float, 2> own_pair(const float* by_token, int eighth) {
  return load_vector<2>(by_token + 8 * eighth + threadIdx.x % 4 * 2);
}

INLINE void scale_tokens(ByToken& matrix, const float* factors) {
#pragma unroll
  for (int i = 0; i < 32; ++i) matrix[i / 4][i % 4] *= own_pair(factors, i / 4).at[i % 2];
}

// sums = since · (Sᵀ @ rowsᵀ)
template <class T, int D>
INLINE void read_state(ByToken& sums, const Handover<D>& held, const uint4* rows,
                       const Gates& gates) {
#pragma unroll
  for (int step = 0; step < D / 16; ++step) {
    Vector<u32, 4> a = held.state[step][threadIdx.x % 32];
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      u32 b[4];
      load_matrices(b, tile_of<D>(rows, quarter, step));
      mma<T>(sums[2 * quarter], a.at, b[0], b[2]), mma<T>(sums[2 * quarter + 1], a.at, b[1], b[3]);
    }
  }
  scale_tokens(sums, gates.since);
}

// sums += left @ triangleᵀ, where left(quarter) gives 16 of its tokens.
template <class T, class Left>
INLINE void add_product(ByToken& sums, const Triangle& right, Left left) {
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    Vector<u32, 4> a = left(quarter);
#pragma unroll
    for (int eighth = 2 * quarter; eighth < 8; ++eighth) {
      uint2 b = right.tiles[Triangle::place(eighth, quarter)][threadIdx.x % 32];
      mma<T>(sums[eighth], a.at, b.x, b.y);
    }
  }
}

INLINE u32 transposed(u32 matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

// The two kinds of warp reach it from different places.
INLINE void meet() { asm volatile("barrier.sync 0;" ::: "memory"); }

// A block takes one head of one sequence. Each 16 columns have two warps, which meet twice a chunk:
//
//   one holds the state     | k S, and u        | the next S
//   one makes the output    | copies ahead, q S | scores @ u, and the store
template <class T, int D>
__global__ void __launch_bounds__(256) scan_chunks(DeltaRule<T> d, Workspace w, int stages) {
  extern __shared__ uint4 shared[];
  int lane = threadIdx.x % 32, pairs = blockDim.x / 64, warp = uniform(threadIdx.x / 32);
  int pair = warp % pairs;
  auto ring = reinterpret_cast<Stage<D>*>(shared);
  Handover<D>& held = reinterpret_cast<Handover<D>*>(ring + stages)[pair];
  u32 slabs = (d.value_dim + 16 * pairs - 1) / (16 * pairs), owner = blockIdx.x / slabs;
  int sequence = owner / d.heads, head = owner % d.heads;
  int first_column = blockIdx.x % slabs * 16 * pairs, left = first_column + 16 * pair;
  wait_for_previous_kernel();
  let_next_kernel_start();
  int start = d.offsets[sequence], length = d.offsets[sequence + 1] - start;
  int slot = d.slots[sequence];
  if (length <= d.few || slot < 0) return;
  int chunks = (length - 1) / CHUNK + 1, g = lane / 4, c = lane % 4 * 2;

  if (warp >= pairs) {
    i64 pitch = i64(d.heads) * d.value_dim, origin = start * pitch + i64(head) * d.value_dim;
    int loaders = 32 * pairs, own = threadIdx.x - loaders, ahead = max(stages - 1, 1);
    int first = w.first_of[sequence], key_head = d.key_head_of(head);
    auto keys = static_cast<const Keys<D>*>(w.keys);
    auto copy = [&](auto& to, const auto& from) {
#pragma unroll 8
      for (int i = own; i < sizeof to / 16; i += loaders)
        copy_async(reinterpret_cast<uint4*>(&to) + i, reinterpret_cast<const uint4*>(&from) + i);
    };
    auto load = [&](int chunk) {
      if (chunk < chunks) {
        Stage<D>& stage = ring[chunk % stages];
        copy(stage.keys, keys[i64(first + chunk) * d.key_heads + key_head]);
        copy(stage.gates, w.gates[i64(first + chunk) * d.heads + head]);
        // Past the edges, real values stand in: their beta is 0, or their column is not stored.
        const T* column = d.v + origin + min(left + lane % 2 * 8, d.value_dim - 8);
        for (int t = lane / 2; t < CHUNK; t += 16)
          copy_async(stage.v + Keys<8 * VALUE_PIECES>::place(t, 2 * pair + lane % 2),
                     column + min(CHUNK * chunk + t, length - 1) * pitch);
      }
      commit_copies();
    };
    for (int chunk = 0; chunk < ahead; ++chunk) load(chunk);
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const Stage<D>& stage = ring[chunk % stages];
      stages == 3 ? wait_for_copies<1>() : wait_for_copies<0>();
      meet();
      if (stages > 1) load(chunk + ahead);
      ByToken y = {};
      read_state<T>(y, held, stage.keys.q, stage.gates);
      meet();
      add_product<T>(y, stage.gates.scores, [&](int quarter) { return held.u[quarter][lane]; });
      T* out = d.out + origin + (CHUNK * chunk + g) * pitch + left + c;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const float* two = y[i / 2] + i % 2 * 2;
        u32 word = transposed(pack<T>(d.scale * two[0], d.scale * two[1]));
        if (i / 2 * 8 + g < length - CHUNK * chunk && left + i % 2 * 8 < d.value_dim)
          *reinterpret_cast<u32*>(out + i / 2 * 8 * pitch + i % 2 * 8) = word;
      }
      if (stages == 1) meet(), load(chunk + 1);
    }
    return;
  }

  float* own = d.state_of(slot, head) + c * d.value_dim + left + g;
  float s[D / 8][4] = {};
  auto for_each_element = [&](auto use) {
#pragma unroll
    for (int i = 0; i < D / 2; ++i)
      if (int row = i / 4 * 8, column = i / 2 % 2 * 8;
          row < d.key_dim && left + column < d.value_dim)
        use(s[i / 4][i % 4], own[(row + i % 2) * d.value_dim + column]);
  };
  for_each_element([](float& kept, float& stored) { kept = stored; });

  for (int chunk = 0; chunk < chunks; ++chunk) {
    const Stage<D>& stage = ring[chunk % stages];
#pragma unroll
    for (int step = 0; step < D / 16; ++step) held.state[step][lane] = as_operand<T>(s + 2 * step);
    meet();
    ByToken x = {}, u = {};
    u32 b[4];
    read_state<T>(x, held, stage.keys.k, stage.gates);
    add_product<T>(u, stage.gates.inverse, [&](int quarter) {
      load_matrices<true>(b, tile_of<8 * VALUE_PIECES>(stage.v, quarter, pair));
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float v = to_float(T{u16(b[i / 4 + i % 4 / 2 * 2] >> i % 2 * 16)});
        float& read = x[2 * quarter + i / 4][i % 4];
        read = own_pair(stage.gates.beta, 2 * quarter + i / 4).at[i % 2] * (v - read);
      }
      return as_operand<T>(x + 2 * quarter);
    });
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter)
      held.u[quarter][lane] = as_operand<T>(u + 2 * quarter);
    meet();
    scale_tokens(u, stage.gates.until);
    float decay = stage.gates.since[CHUNK - 1];
#pragma unroll
    for (int i = 0; i < D / 2; ++i) s[i / 4][i % 4] *= decay;
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      Vector<u32, 4> a = as_operand<T>(u + 2 * quarter);
#pragma unroll
      for (int step = 0; step < D / 16; ++step) {
        load_matrices<true>(b, tile_of<D>(stage.keys.k, quarter, step));
        mma<T>(s[2 * step], a.at, b[0], b[1]), mma<T>(s[2 * step + 1], a.at, b[2], b[3]);
      }
    }
    if (stages == 1) meet();
  }
  for_each_element([](float& kept, float& stored) { stored = kept; });
}
