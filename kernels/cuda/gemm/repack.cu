// Lays out weights as chunks.cuh describes. Rows and values past the edges become zeros.
// compile-check: repack<RowsChunk>
// compile-check: repack<Int4Chunk<Half, 32>>
// compile-check: repack<Fp4Chunk<16>>
// compile-check: repack<E4m3Chunk>
#include "chunks.cuh"
#include "../include/products16.cuh"

struct Source {
  const u8* w;
  const void* scales;
  const u32* zeros;    // int4 only, as are:
  const int* columns;  // for each place along K, the k that goes there, or -1
  const int* groups;   // for each GROUP places, their group
  int rows, width;     // of one expert; the width is in bytes
  int blocks, chunks, is_gated, is_awq;
};

// The pair of rows that a thread repacks, in one chunk.
struct Rows {
  i64 expert;
  int chunk, rows[2];  // -1 past the edge

  INLINE Rows(const Source& source) {
    const int block = blockIdx.x / source.chunks % source.blocks, pair = block * PAIRS + own_pair();
    expert = blockIdx.x / source.chunks / source.blocks, chunk = blockIdx.x % source.chunks;
    for (int r = 0; r < 2; ++r) {
      const int row = source.is_gated ? pair + r * source.rows / 2 : 2 * pair + r;
      rows[r] = (source.is_gated ? 2 * pair : row) < source.rows ? row : -1;
    }
  }

  // From a matrix [experts * rows, width].
  INLINE u32 byte(const Source& source, const void* matrix, int width, int r, int column) const {
    if (rows[r] < 0 || column >= width) return 0;
    return static_cast<const u8*>(matrix)[(expert * source.rows + rows[r]) * width + column];
  }

  // The first of the two values of K in register i of a step.
  INLINE int k(int step, int i) const {
    return 128 * chunk + 16 * step + i / 2 * 8 + threadIdx.x % 4 * 2;
  }
};

INLINE void fill(RowsChunk& to, const Source& source, const Rows& own) {
#pragma unroll 1
  for (int i = 0; i < 4; ++i) {
    const int r = i % 2, unit = i / 2 * 4 + threadIdx.x % 4;
    Vector<u8, 16> bytes;
    for (int b = 0; b < 16; ++b)
      bytes.at[b] = own.byte(source, source.w, source.width, r, 128 * own.chunk + 16 * unit + b);
    store_vector(to.bytes + swizzled(own_pair() / 8 * 16 + 8 * r + own_pair() % 8, unit), bytes);
  }
}

template <class Scale, int GROUP>
INLINE void fill(Int4Chunk<Scale, GROUP>& to, const Source& source, const Rows& own) {
  const i64 channels = source.rows;
  auto along_channels = [&](const u32* words, int line, int n) {
    const int nibble = source.is_awq ? n % 8 / 2 + n % 2 * 4 : n % 8;
    return words[line * (channels / 8) + n / 8] >> 4 * nibble & 15;
  };
  const auto* codes = reinterpret_cast<const u32*>(source.w);
#pragma unroll 1
  for (int step = 0; step < 8; ++step) {
    u32 word = 0;
    for (int nibble = 0; nibble < 8; ++nibble) {
      const int n = own.rows[nibble % 2], k = source.columns[own.k(step, nibble % 4) + nibble / 4];
      if (n < 0 || k < 0) continue;
      word |= (source.is_awq ? along_channels(codes, k, n)
                             : codes[k / 8 * channels + n] >> k % 8 * 4 & 15) << 4 * nibble;
    }
    to.codes.at(step) = word;
  }
  const int run = threadIdx.x % 4;
  if (run >= 128 / GROUP) return;
  const int group = source.groups[own.chunk * (128 / GROUP) + run];
  for (int r = 0; r < 2; ++r) {
    const int n = own.rows[r];
    const bool is_live = n >= 0 && group >= 0;
    to.scales[run][own_pair()].at[r] =
        is_live ? static_cast<const Scale*>(source.scales)[group * channels + n] : Scale{};
    to.zeros[run][own_pair()].at[r] =
        is_live ? along_channels(source.zeros, group, n) + !source.is_awq : 0;
  }
}

INLINE u32 fp4_bits(u32 code, int i) {
  return i < 3 ? (code / 8 << 15 | code % 8 << 6) >> 3 * i : code % 4 << 13 | code / 4 << 10;
}

template <int GROUP> INLINE void fill(Fp4Chunk<GROUP>& to, const Source& source, const Rows& own) {
#pragma unroll 1
  for (int step = 0; step < 8; ++step) {
    u32 word = 0;
    for (int i = 0; i < 4; ++i) {
      const int k = own.k(step, i);
      u32 codes = own.byte(source, source.w, source.width, i % 2, k / 2);
      u32 scale = own.byte(source, source.scales, source.width * 2 / GROUP, i % 2, k / GROUP);
      if constexpr (GROUP == 16) {
        codes = scale % 128 ? codes ^ scale / 128 * 0x88 : 0;
        const u32 bits = __float_as_uint(to_float(Half{u16(widen_e4m3_pair<Half>(scale % 128))}));
        scale = min(max(int(bits >> 20) - (127 - 22) * 8, 8), 255);
      }
      word |= fp4_bits(codes % 16, i) | fp4_bits(codes / 16, i) << 16;
      if (threadIdx.x % 4 == 0) to.scales[own_pair()][step * 16 / GROUP].at[i % 2] = scale;
    }
    to.codes.at(step) = word;
  }
}

INLINE void fill(E4m3Chunk& to, const Source& source, const Rows& own) {
#pragma unroll 1
  for (int i = 0; i < 16; ++i) {
    u32 word = 0;
    for (int b = 0; b < 4; ++b) {
      const int k = own.k(i / 2, i % 2 * 2) + b % 2;
      word |= own.byte(source, source.w, source.width, b / 2, k) << 8 * b;
    }
    to.codes.at(i / 2, i % 2) = word;
  }
  if (threadIdx.x % 4) return;
  const float* scales = static_cast<const float*>(source.scales) + own.chunk;
  for (int r = 0; r < 2; ++r) {
    const i64 block = own.expert * ((source.rows + 127) / 128) + max(own.rows[r], 0) / 128;
    to.scales[own_pair()].at[r] = scales[block * source.chunks];
  }
}

// A block for each chunk.
template <class Chunk>
__global__ void __launch_bounds__(MULTIPLYING_THREADS) repack(Source source, Chunk* chunks) {
  fill(chunks[blockIdx.x], source, Rows(source));
}
