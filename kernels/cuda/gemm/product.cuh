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
  Schedule schedule;
  int rows, x_bytes, x_pitch, columns, y_pitch;
  int token_stride, channel_stride;  // of the scales: 0 if there is one for all
  int has_block_scales;              // [rows, chunks] and [blocks, chunks]
  int is_half;                       // or else a 16-bit y is bf16
  int is_gated;
  int is_read_once;  // no other tile will want the same weights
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
  int block;

  INLINE Tile(const Product& product, const Schedule& schedule, int number, int tokens) {
    const Place place(schedule, number);
    block = place.block, expert = 0, first_row = place.token_tile * tokens;
    rows = min(tokens, product.rows - first_row);
    if (!product.expert_tiles) return;
    const int4 own = __ldcg(reinterpret_cast<const int4*>(product.expert_tiles + place.token_tile));
    expert = own.x, first_row = own.y, rows = own.z;
  }

  template <class Chunk> INLINE const Chunk* chunks(const Product& product) const {
    const Schedule& schedule = product.schedule;
    return static_cast<const Chunk*>(product.weights) +
           (i64(expert) * schedule.blocks + block) * schedule.chunks;
  }
};

// plan.py mirrors its size.
template <class Format, int TOKENS> struct alignas(1024) Stage {
  static constexpr int X_BYTES = Format::DEPTH * sizeof(typename Format::X), SLABS = X_BYTES / 128;
  static constexpr bool HAS_SCALES = sizeof(typename Format::X) == 1 && !IS_ACROSS<Format>;
  static constexpr bool TAKES_BLOCK_SCALES = TOKENS < 256 && !IS_NARROW<Format>;  // as in plan.py

  u8 x[SLABS][TOKENS * 128];  // swizzled
  typename Format::Chunk weights;
  alignas(8) float token_scales[TOKENS];
  float block_scale;
  Barrier is_full, is_free;

  // Block scales come with every chunk, and others with the last that a worker takes of a tile.
  INLINE void fetch_scales(const Product& product, const Tile& tile, int chunk, bool is_last,
                           int thread, int threads) {
    if (!product.has_block_scales && !is_last) return;
    const float* first = product.token_scales + product.has_block_scales * chunk;
    for (int token = thread; token < TOKENS; token += threads) {
      const i64 row = tile.first_row + min(token, tile.rows - 1);
      copy_float_async(token_scales + token, first + row * product.token_stride);
    }
    const i64 index = i64(tile.block) * product.schedule.chunks + chunk;
    if (product.has_block_scales && thread == 0)
      copy_float_async(&block_scale, product.channel_scales + index);
  }

  // Those of this thread's two rows, in the group of `step`.
  INLINE float2 row_scales(int step) const {
    if constexpr (Format::IS_PACKED) return Format::scales(weights, step);
    else return {};
  }

  // sums += a group's sum, scaled.
  template <int SUMS>
  INLINE void promote(const Product& product, float* sums,
                      const typename Format::Sum (&group)[SUMS], float2 scales, int token) const {
    if constexpr (!HAS_SCALES) {
#pragma unroll
      for (int i = 0; i < SUMS; ++i) sums[i] += float(group[i]) * (i % 4 < 2 ? scales.x : scales.y);
    } else if (TAKES_BLOCK_SCALES && product.has_block_scales) {
      const float own = block_scale;
#pragma unroll
      for (int i = 0; i < SUMS; ++i) sums[i] += float(group[i]) * (scale_of(token, i) * own);
    } else {
#pragma unroll
      for (int i = 0; i < SUMS; ++i) sums[i] += float(group[i]);
    }
  }

  // After the last chunk.
  INLINE void scale_tokens(const Product& product, float (&sums)[TOKENS / 2]) const {
    if (HAS_SCALES && !product.has_block_scales) {
#pragma unroll
      for (int i = 0; i < TOKENS / 2; ++i) sums[i] *= scale_of(0, i);
    }
  }

 private:
  INLINE float scale_of(int token, int sum) const {
    return load_vector<2>(token_scales + token + sum / 4 * 8 + threadIdx.x % 4 * 2).at[sum % 2];
  }
};
