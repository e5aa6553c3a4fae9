// Who multiplies what, in a product whose tiles are some rows of x by a block of 128 channels.
//
// K is cut into chunks. Workers take whole tiles in turn while there is a tile for each. The
// chunks of the remaining tiles are dealt out in equal shares, so that all workers finish together
// (split-K):
//
//   tiles     |  whole ... whole  |   split 0    |   split 1    |
//   workers   |  0  1  2  3  0 ...|  0   |  1   |  2   |  3   |
//
// A worker leaves its part of a split tile in slot worker + split, and a second kernel adds the
// slots in order, so the result is deterministic. A worker is one block.
#pragma once
#include "common.cuh"

struct Schedule {
  int token_tiles, blocks, chunks;
  int whole_tiles, split_tiles, share;
};

// Tiles are numbered down one band of channels after another, so that those in work at any time
// read little of both W and x.
struct Place {
  static constexpr u32 BAND = 16;
  int token_tile, block;

  INLINE Place(const Schedule& schedule, u32 tile) {
    const u32 band_tiles = BAND * schedule.token_tiles;
    token_tile = 0, block = tile;
    if (band_tiles == BAND) return;  // spares a few rows the divisions
    const u32 first = tile / band_tiles * BAND, width = min(BAND, schedule.blocks - first);
    token_tile = tile % band_tiles / width, block = first + tile % band_tiles % width;
  }
};

// Steps through one worker's runs of chunks.
struct Segments {
  int tile, first, end, slot;  // slot is -1 for a whole tile

  INLINE Segments(const Schedule& schedule)
      : schedule(schedule), whole(worker), dealt(worker * schedule.share) {}

  INLINE bool next() {
    if (whole < schedule.whole_tiles) {
      tile = whole, first = 0, end = schedule.chunks, slot = -1;
      whole += gridDim.x;
      return true;
    }
    int left = min((worker + 1) * schedule.share, schedule.split_tiles * schedule.chunks) - dealt;
    if (left <= 0) return false;
    int split = u32(dealt) / schedule.chunks;
    tile = schedule.whole_tiles + split, slot = worker + split;
    first = dealt - split * schedule.chunks, end = min(first + left, schedule.chunks);
    dealt += end - first;
    return true;
  }

 private:
  const Schedule& schedule;
  const int worker = blockIdx.x;
  int whole, dealt;
};

// The slots that hold the parts of one split tile.
struct Parts {
  int first, count;

  INLINE Parts(const Schedule& schedule, int split) {
    const int worker = split * schedule.chunks / schedule.share;
    first = worker + split;
    count = ((split + 1) * schedule.chunks - 1) / schedule.share - worker + 1;
  }
};

// A place in a ring of stages in shared memory.
template <class T> struct Turn {
  u32 first, end, address = first, parity = 0;

  INLINE T* operator->() const { return static_cast<T*>(__cvta_shared_to_generic(address)); }
  INLINE T& operator*() const { return *operator->(); }
  INLINE void advance() {
    address += sizeof(T);
    if (address == end) address = first, parity ^= 1;
  }
};
