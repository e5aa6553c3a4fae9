// h = H(x * s_in * rin); scale = max|h| / 448; a = e4m3(h / scale).
#pragma once
#include "layout.cuh"
#include "../include/e4m3.cuh"
#include "../include/mailbox.cuh"

// One lane's part of a chunk, which eight lanes share.
struct Piece {
  float at[16];
};

// A piece as loaded: channels 8 * (lane % 8) + (0 to 7) of each half of the chunk.
template <class T> struct Loaded {
  Vector<u32, 2 * sizeof(T)> halves[2];

  Loaded() = default;
  INLINE Loaded(const T* chunk) {
    for (int half = 0; half < 2; ++half) {
      auto* words = reinterpret_cast<const u32*>(chunk + 64 * half + 8 * (threadIdx.x % 8));
      halves[half] = load_vector<2 * sizeof(T)>(words);
    }
  }

  INLINE float operator[](int i) const {
    if constexpr (sizeof(T) == 4) return __uint_as_float(halves[i / 8].at[i % 8]);
    else return to_float(T{u16(halves[i / 8].at[i % 8 / 2] >> i % 2 * 16)});
  }
};

INLINE Piece factors_of(Loaded<float> s_in, Loaded<Half> rin) {
  Piece factors;
  for (int i = 0; i < 16; ++i) factors.at[i] = s_in[i] * (rin[i] * HADAMARD_NORM);
  return factors;
}

INLINE void butterflies(Piece& h, int first_step) {
#pragma unroll
  for (int step = first_step; step < 16; step *= 2)
#pragma unroll
    for (int i = 0; i < 16; ++i)
      if (!(i & step)) {
        const float low = h.at[i], high = h.at[i + step];
        h.at[i] = low + high, h.at[i + step] = low - high;
      }
}

// A warp's shared memory for transposing. The gaps keep both directions free of bank conflicts.
struct Exchange {
  Vector<float, 4> quarters[4][37];
};

// H(x * factors), as unit lane % 8 of layout.cuh: four stages within the lane, a transposition
// of pairs among the eight lanes, and three more. That takes fewer instructions than shuffles.
INLINE Piece rotated(const Loaded<BFloat16>& x, const Piece& factors) {
  extern __shared__ Exchange exchanges[];
  auto& quarters = exchanges[threadIdx.x / 32].quarters;
  const int own = threadIdx.x % 8, first = (threadIdx.x & 8 ? 20 : 0) + (threadIdx.x & 16) / 2;
  Piece h;
  for (int i = 0; i < 16; ++i) h.at[i] = x[i] * factors.at[i];
  butterflies(h, 1);
  __syncwarp();
  for (int i = 0; i < 4; ++i)
    quarters[i][first + own] = {h.at[4 * i], h.at[4 * i + 1], h.at[4 * i + 2], h.at[4 * i + 3]};
  __syncwarp();
  for (int i = 0; i < 8; ++i) {
    const float2 pair = reinterpret_cast<float2*>(&quarters[own / 2][first + i])[own % 2];
    h.at[2 * i] = pair.x, h.at[2 * i + 1] = pair.y;
  }
  butterflies(h, 2);
  return h;
}

INLINE float peak_of(const Piece& h, float peak) {
  for (float v : h.at) peak = fmaxf(peak, fabsf(v));
  return peak;
}

// Floats that are not negative order as their bits do.
INLINE float warp_max_of_magnitudes(float v) {
#if TARGET_ARCH >= 80
  return __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(v)));
#else
  return warp_max(v);
#endif
}

// The largest of the threads' peaks in a block, or if SHARED in its cluster.
template <bool SHARED> INLINE float row_peak(float peak, int turn) {
  __shared__ float warp_peaks[2][32];  // by turns, so that one barrier a row is enough
  const int lane = threadIdx.x % 32;
  peak = warp_max_of_magnitudes(peak);
  if (lane == 0) warp_peaks[turn][threadIdx.x / 32] = peak;
  __syncthreads();
  peak = warp_max_of_magnitudes(lane < blockDim.x / 32 ? warp_peaks[turn][lane] : 0);
  if constexpr (SHARED) {
    mailbox<float>().exchange(peak);
    peak = warp_max_of_magnitudes(lane < gridDim.y ? mailbox<float>().of_block[lane] : 0);
  }
  return peak;
}

// What becomes of a row: e4m3 like x, e4m3 as layout.cuh says, or int8 like x.
enum class Form { plain, tiled, int8 };

// Four int8, the first in the low byte. Adding 1.5 * 2^23 rounds a float and leaves that in its bits.
INLINE u32 pack_int8(const float* v) {
  auto bits = [&](int i) { return __float_as_uint(v[i] + 0x1.8p23f); };
  return __byte_perm(__byte_perm(bits(0), bits(1), 0x40), __byte_perm(bits(2), bits(3), 0x40), 0x5410);
}

struct Rotation {
  const BFloat16* x;  // [rows, 128 * chunks]
  const float* s_in;  // [128 * chunks]
  const Half* rin;    // [128 * chunks]
  u8* a;              // in the kernel's Form; a tile has 2^tile_shift tokens
  float* scale;       // [rows]
  int rows, chunks, tile_shift;
};

template <int HELD> constexpr int MOST_THREADS = HELD == 1 ? 768 : 384;

// A block takes a row at a time, eight lanes to a chunk. Each thread keeps HELD pieces and their
// factors in registers; what a longer row has beyond those is rotated twice.
// If SHARED, a cluster along y takes one row in one pass. Dynamic shared memory: an Exchange for
// each warp.
template <int HELD, Form FORM, bool SHARED> INLINE void rotate_rows(const Rotation& rotation) {
  constexpr float TOP = FORM == Form::int8 ? 127 : E4M3_MAX;
  const int rows = rotation.rows, chunks = rotation.chunks, tile_shift = rotation.tile_shift;
  const int thread = threadIdx.x + (SHARED ? blockIdx.y * blockDim.x : 0);
  const int own = thread / 8, stride = blockDim.x / 8, lane = threadIdx.x % 32;
  // Lanes past the row's end repeat its last chunk, which keeps every warp whole.
  auto column = [&](int pass) { return BLOCK * min(own + pass * stride, chunks - 1); };
  auto row_of_x = [&](int row) { return rotation.x + i64(row) * chunks * BLOCK; };
  auto factors_at = [&](int pass) {
    return factors_of(rotation.s_in + column(pass), rotation.rin + column(pass));
  };

  Loaded<BFloat16> next[HELD];
  Piece factors[HELD];
#pragma unroll
  for (int pass = 0; pass < HELD; ++pass) {
    next[pass] = row_of_x(blockIdx.x) + column(pass);
    factors[pass] = factors_at(pass);
  }

  for (int row = blockIdx.x, turn = 0; row < rows; row += gridDim.x, turn ^= 1) {
    auto rotated_afresh = [&](int pass) {
      return rotated(row_of_x(row) + column(pass), factors_at(pass));
    };

    Piece held[HELD];
    float peak = 0;
#pragma unroll
    for (int pass = 0; pass < HELD; ++pass) {
      held[pass] = rotated(next[pass], factors[pass]);
      if (row + gridDim.x < rows) next[pass] = row_of_x(row + gridDim.x) + column(pass);
      peak = peak_of(held[pass], peak);
    }
    if constexpr (HELD > 1)
      for (int pass = HELD; pass * stride < chunks; ++pass)
        peak = peak_of(rotated_afresh(pass), peak);

    peak = row_peak<SHARED>(peak, turn);
    if (peak == 0) peak = 1;
    if (thread == 0) rotation.scale[row] = peak * (1 / TOP);
    const float inverse_scale = __fdividef(TOP, peak);

    auto store = [&](Piece h, int pass) {
      int chunk = own + pass * stride;
      if (chunk >= chunks) return;
      for (float& v : h.at) v *= inverse_scale;
      if constexpr (FORM == Form::tiled) {
        i64 first_token = (i64(row >> tile_shift) * chunks + chunk) << tile_shift;
        u8* unit = rotation.a + first_token * TOKEN_BYTES +
                   unit_offset(row % (1u << tile_shift), lane % 8);
        Vector<u32, UNIT_BYTES / 4> words;
        for (int i = 0; i < UNIT_BYTES / 4; ++i)
          if constexpr (ACTIVATION_BYTES == 1) words.at[i] = pack_e4m3(h.at + 4 * i);
          else words.at[i] = pack_half2(round_to_e4m3(h.at[2 * i]), round_to_e4m3(h.at[2 * i + 1]));
        store_vector(reinterpret_cast<u32*>(unit), words);
      } else {
        u16* pairs = reinterpret_cast<u16*>(rotation.a + (i64(row) * chunks + chunk) * BLOCK);
        for (int i = 0; i < 8; ++i) {
          const float* four = h.at + i / 2 * 4;
          const u32 bytes = FORM == Form::int8 ? pack_int8(four) : pack_e4m3(four);
          pairs[lane % 8 / 4 * 32 + 4 * i + lane % 4] = bytes >> i % 2 * 16;
        }
      }
    };
#pragma unroll
    for (int pass = 0; pass < HELD; ++pass) store(held[pass], pass);
    if constexpr (HELD > 1)
      for (int pass = HELD; pass * stride < chunks; ++pass) store(rotated_afresh(pass), pass);
  }
}
