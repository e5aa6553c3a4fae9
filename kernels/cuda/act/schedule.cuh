// Who multiplies what.
//
// A tile is TOKENS rows of x by 128 columns of W, and IC is cut into chunks of 128. Workers take
// whole tiles in turn while there is a tile for each. The chunks of the remaining tiles are dealt
// out in equal shares, so that all workers finish together (split-K):
//
//   tiles     |  whole ... whole  |   split 0    |   split 1    |
//   workers   |  0  1  2  3  0 ...|  0   |  1   |  2   |  3   |
//
// A worker leaves its part of a split tile in slot worker + split, and `finish` adds the slots in
// order, so the result is deterministic. A worker is one block.
#pragma once
#include "layout.cuh"

struct Layer {
  const u32* weights; // the code, or W decoded ahead: see weights.cuh
  const u8* a;        // see layout.cuh
  const float* scale; // [rows]
  const Half* rout;   // [128 * blocks]
  const float* s_out; // [128 * blocks]
  Half* slots;        // [slot, TOKENS, 128]
  BFloat16* y;        // [rows, 128 * blocks]
  int rows, chunks, blocks;
  int tile_shift;  // TOKENS is 2 to this power
  int whole_tiles, split_tiles, share;
  float shrink;  // a power of two that brings any sum into f16's range
};

// Tiles are numbered down one band of columns after another, so that those in work at any time
// read little of both W and x.
struct Place {
  static constexpr u32 BAND = 16;
  int token_tile, block;

  INLINE Place(const Layer& layer, u32 tile) {
    const u32 band_tiles = BAND * ((layer.rows - 1 >> layer.tile_shift) + 1);
    token_tile = 0, block = tile;
    if (band_tiles == BAND) return;  // spares a few rows the divisions
    const u32 first = tile / band_tiles * BAND, width = min(BAND, layer.blocks - first);
    token_tile = tile % band_tiles / width, block = first + tile % band_tiles % width;
  }
};

// Steps through one worker's runs of chunks.
struct Segments {
  int tile, first, end, slot;  // slot is -1 for a whole tile

  INLINE Segments(const Layer& layer) : layer(layer), whole(worker), dealt(worker * layer.share) {}

  INLINE bool next() {
    if (whole < layer.whole_tiles) {
      tile = whole, first = 0, end = layer.chunks, slot = -1;
      whole += gridDim.x;
      return true;
    }
    int left = min((worker + 1) * layer.share, layer.split_tiles * layer.chunks) - dealt;
    if (left <= 0) return false;
    int split = u32(dealt) / layer.chunks;
    tile = layer.whole_tiles + split, slot = worker + split;
    first = dealt - split * layer.chunks, end = min(first + left, layer.chunks);
    dealt += end - first;
    return true;
  }

 private:
  const Layer& layer;
  const int worker = blockIdx.x;
  int whole, dealt;
};
