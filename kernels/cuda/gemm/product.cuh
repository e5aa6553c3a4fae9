// What both pipelines know of a product: its tiles, a stage of them in shared memory, and scales.
//
// A tile is TOKENS rows of x by a block of weights. Thread t sums, for its pair of rows, tokens
// 8i + 2 (t % 4) and the next, in sums[4i] to sums[4i + 3]: the first row's two, then the second's.
#pragma once
#include "formats.cuh"
#include "../include/bulk_copy.cuh"
#include "../include/schedule.cuh"
#include "../moe/glu.cuh"

// The rows of x that one token tile of an expert layer takes.
struct alignas(16) ExpertTile {
  int expert, first_row, rows;
  int most_rows;  // in any of the expert's tiles: a row's bits must not depend on which it is in
};

struct Product {
  const void* weights;  // see chunks.cuh
  const u8* x;          // rows of x_bytes, x_pitch bytes apart
  void* y;              // rows of `columns`, y_pitch elements apart
  float4* slots;        // [slot, TOKENS / 8, thread]
  const void* bias;     // [experts, the weights' rows] in y's type, or null
  const float* token_scales;       // 8-bit products only
  const float* channel_scales;     // or null
  const int* expert_tile_count;    // null but in an expert layer, whose tiles are never split
  const ExpertTile* expert_tiles;
  const int* ids;  // instead of those two, for a few pairs: each is a tile of one row
  Schedule schedule;
  int rows, x_bytes, x_pitch, columns, y_pitch;
  int token_stride, channel_stride;  // of the scales: 0 if there is one for all
  int has_block_scales;              // [rows, chunks] and [blocks, chunks]
  int is_half;                       // or else a 16-bit y is bf16
  int is_gated;
  int is_read_once;  // no other tile will want the same weights
  int experts, pairs_of_row;  // with `ids`: a row of x has so many of y
  Glu glu;

  INLINE Schedule live_schedule() const {
    Schedule live = schedule;
    if (expert_tile_count) {
      live.token_tiles = __ldcg(expert_tile_count);
      live.whole_tiles = live.token_tiles * live.blocks;
    }
    return live;
  }
};

struct Tile : ExpertTile {
  int block, x_row;

  Tile() = default;
  INLINE Tile(int block, int rows) : ExpertTile{0, 0, rows, rows}, block(block), x_row(0) {}
  INLINE Tile(const Product& product, const Schedule& schedule, int number, int tokens) {
    const Place place(schedule, number);
    block = place.block, expert = 0, x_row = first_row = place.token_tile * tokens;
    rows = most_rows = min(tokens, product.rows - first_row);
    if (product.expert_tiles) {
      const auto* tiles = reinterpret_cast<const int4*>(product.expert_tiles);
      const int4 own = __ldcg(tiles + place.token_tile);
      expert = own.x, x_row = first_row = own.y, rows = own.z, most_rows = own.w;
    } else if (tokens == 16 && product.ids) {
      const u32 id = __ldcg(product.ids + place.token_tile);
      first_row = place.token_tile, x_row = u32(first_row) / product.pairs_of_row;
      rows = most_rows = id < product.experts, expert = rows ? id : 0;
    }
  }

  template <class Chunk> INLINE const Chunk* chunks(const Product& product) const {
    const Schedule& schedule = product.schedule;
    return static_cast<const Chunk*>(product.weights) +
           (i64(expert) * schedule.blocks + block) * schedule.chunks;
  }
};

// 8-bit rows, with the scales that go with them.
template <int TOKENS, int CHUNKS> struct ScaledChunk : RowsChunk {
  alignas(8) float token_scales[CHUNKS][TOKENS];
  float block_scales[CHUNKS];
};

// plan.py mirrors its size.
template <class Format, int TOKENS> struct alignas(1024) Stage {
  static constexpr int X_BYTES = Format::DEPTH * sizeof(typename Format::X), SLABS = X_BYTES / 128;
  static constexpr bool HAS_SCALES = sizeof(typename Format::X) == 1 && !IS_ACROSS<Format>;
  static constexpr bool TAKES_BLOCK_SCALES = TOKENS <= 128;  // as in plan.py

  u8 x[SLABS][TOKENS * 128];  // swizzled
  typename Choice<HAS_SCALES, ScaledChunk<TOKENS, SLABS>, typename Format::Chunk>::type weights;

  // Block scales come with every chunk, and others with the last that a worker takes of a tile.
  INLINE void fetch_scales(const Product& product, const Tile& tile, int chunk, bool is_last,
                           int thread, int threads) {
    if (!product.has_block_scales && !is_last) return;
    const int chunks = (product.x_bytes + 127) / 128;
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      const int own = min(SLABS * chunk + slab, chunks - 1);
      const float* first = product.token_scales + product.has_block_scales * own;
      for (int token = thread; token < TOKENS; token += threads) {
        const i64 row = tile.first_row + min(token, tile.rows - 1);
        copy_float_async(weights.token_scales[slab] + token, first + row * product.token_stride);
      }
      const i64 index = i64(tile.block / SLABS) * chunks + own;
      if (product.has_block_scales && thread == 0)
        copy_float_async(weights.block_scales + slab, product.channel_scales + index);
    }
  }

  // Those of this thread's two rows, in the group of `step`.
  INLINE float2 row_scales(int step) const {
    if constexpr (!Format::IS_PACKED) return {};
    else return Format::scales(Format::template read<2>(weights, step, threadIdx.x));
  }

  // sums += a group's sum, scaled.
  template <int SUMS>
  INLINE void promote(const Product& product, float* sums,
                      const typename Format::Sum (&group)[SUMS], float2 scales, int token) const {
    if constexpr (!HAS_SCALES) {
#pragma unroll
      for (int i = 0; i < SUMS; ++i) sums[i] += float(group[i]) * (i % 4 < 2 ? scales.x : scales.y);
    } else if (TAKES_BLOCK_SCALES && product.has_block_scales) {
      const float own = weights.block_scales[own_slab()];
#pragma unroll
      for (int i = 0; i < SUMS; ++i) sums[i] += float(group[i]) * (scale_of(token, i) * own);
    } else {
#pragma unroll
      for (int i = 0; i < SUMS; ++i) sums[i] += float(group[i]);
    }
  }

  // After the last chunk.
  INLINE void scale_tokens(const Product& product, float (&sums)[TOKENS / 2]) const {
    if constexpr (HAS_SCALES) {
      if (product.has_block_scales) return;
#pragma unroll
      for (int i = 0; i < TOKENS / 2; ++i) sums[i] *= scale_of(0, i);
    }
  }

 private:
  static INLINE int own_slab() { return threadIdx.x / 128 % SLABS; }

  INLINE float scale_of(int token, int sum) const {
    const float* own = weights.token_scales[own_slab()] + threadIdx.x % 4 * 2;
    return load_vector<2>(own + token + sum / 4 * 8).at[sum % 2];
  }
};
