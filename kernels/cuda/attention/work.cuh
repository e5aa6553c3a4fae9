// What the attention kernels are asked, and how a block finds its share of it.
//
// A sequence's queries for one KV head form rows, token by token: row r is token r / group and head
// r % group of the group. A piece of work is a tile of these rows and one split of their keys.
// Offsets and lengths are read here and never by the host, so a graph can be replayed with others.
#pragma once
#include "../include/addresses.cuh"

// A number with its reciprocal, which divides what is under 2^31 in two instructions.
struct Divisor {
  int value;
  u32 reciprocal, shift;

  INLINE operator int() const { return value; }
  friend INLINE int operator/(int n, const Divisor& d) {
    return u64(u32(n)) * d.reciprocal >> d.shift;
  }
};

// attention.py packs this. Whatever a call lacks is null.
struct Problem {
  const void *q, *k, *v, *mask;
  const int *q_offsets, *kv_offsets, *kv_lens, *page_table;
  const float *sinks, *k_scale, *v_scale;
  void* out;   // [splits, rows, value_dim]
  float* lse;  // [splits, rows]
  int rows;    // of q and out: tokens times heads
  Divisor group, page;
  int sequences, kv_heads, dim, value_dim;
  int v_pitch, mask_pitch;  // elements from row to row
  int table_width;
  int is_e4m3, causal, window;
  Divisor tiles, splits;
  Divisor heads_together;  // KV heads whose work is interleaved; few enough to share the L2 cache
  int slack;               // see first_tile()
  int usual_splits;        // the others serve only sequences that are unusually long
  int box_keys;            // of one copy by the copy engine, or 0 if it is not used
  int is_folded;           // see fold()
  float scale, softcap;
};

// plan.py has these too.
constexpr int LONG_SPLIT = 4096;  // keys
constexpr int FOLDED_ROWS = 128;  // of the only tiles that may be folded

struct Keys {
  int first, end;
};

// Where a key lies. Without pages, all are in page 0. A key that must not be read has slot -1.
struct Place {
  int page, slot;

  INLINE int token(const Problem& p) const { return page * p.page + slot; }
};

INLINE int lane_index() { return threadIdx.x % 32; }

// Past the L1 cache, which must not keep what a block read before the previous kernel had finished.
INLINE int load_index(const int* from) {
  int index;
  asm volatile("ld.global.cg.s32 %0, [%1];" : "=r"(index) : "l"(from));
  return index;
}

// Numbers the tiles of all sequences without a prefix sum. `slack` is the most rows that a
// sequence's last tile can leave unused, so some numbers may stand for no tile.
template <int ROWS> INLINE int first_tile(const Problem& p, int sequence, int q_offset) {
  return (u64(q_offset) * p.group + u64(sequence) * p.slack) / ROWS;
}

struct Work {
  int head, split;
  int q_offset;
  int first_row, rows;  // within the sequence; there may be none
  int origin;           // the sequence's first row of k, or its row of the page table
  int kv_len, shift;    // token i stands at i + shift
  Keys keys;            // those that any of the rows sees; no others are read
  int start, steps;     // this split's first key, and its tiles of keys

  INLINE Keys seen_by(const Problem& p, int row) const {
    int after = (first_row + min(row, rows - 1)) / p.group + shift + 1;
    if (!p.causal) return {0, kv_len};
    after = max(after, 0);
    return {max(after - p.window, 0), after};
  }

  // Its row of q and out, or -1.
  INLINE int q_row(const Problem& p, int row) const {
    int token = (first_row + row) / p.group, member = first_row + row - token * p.group;
    return row < rows ? ((q_offset + token) * p.kv_heads + head) * p.group + member : -1;
  }

  // This only starts the load from the page table, so do other work before kv_row().
  INLINE Place look_up(const Problem& p, int key) const {
    if (key < keys.first || key >= keys.end) return {0, -1};
    if (!p.page_table) return {0, origin + key};
    int entry = key / p.page;
    return {load_index(p.page_table + i64(origin) * p.table_width + entry), key - entry * p.page};
  }

  // Its row of k and v, or -1.
  INLINE int kv_row(const Problem& p, Place place) const {
    return place.slot < 0 ? -1 : place.token(p) * p.kv_heads + head;
  }
};

// What the number of a piece of work tells.
struct Item {
  int head, split, tile;

  // The last tiles come first, because under a causal mask they take longest.
  INLINE Item(const Problem& p, int number) {
    const int rest = number / p.heads_together, list = rest / p.tiles, section = list / p.splits;
    head = number - (rest - section) * p.heads_together;
    split = list - section * p.splits;
    tile = (list + 1) * p.tiles - 1 - rest;
  }
};

struct Extent {
  int q_offset, q_end, kv_offset, kv_end;
};

INLINE Extent extent_of(const Problem& p, int sequence) {
  const int* kv_end = p.kv_offsets ? p.kv_offsets + sequence + 1 : p.kv_lens + sequence;
  return {load_index(p.q_offsets + sequence), load_index(p.q_offsets + sequence + 1),
          p.kv_offsets ? load_index(p.kv_offsets + sequence) : 0, load_index(kv_end)};
}

// The last sequence that starts at or before this tile. A warp searches, 32 sequences at a time.
template <int ROWS> INLINE int find_sequence(const Problem& p, int tile, Extent& extent) {
  auto last_not_past = [&](bool is_candidate, int sequence, int q_offset) {
    bool is_not_past = is_candidate && first_tile<ROWS>(p, sequence, q_offset) <= tile;
    return max(__popc(__ballot_sync(ALL_LANES, is_not_past)) - 1, 0);
  };
  int lane = lane_index(), low = 0, count = p.sequences;
  while (count > 32) {
    int stride = (count + 31) / 32, probe = low + min(lane * stride, count - 1);
    int passed =
        stride * last_not_past(lane * stride < count, probe, load_index(p.q_offsets + probe));
    low += passed;
    count = min(stride, count - passed);
  }
  const int probe = low + min(lane, count - 1);
  const Extent own = extent_of(p, probe);
  const int found = last_not_past(lane < count, probe, own.q_offset);
  auto of_found = [&](int value) { return __shfl_sync(ALL_LANES, value, found); };
  extent = {of_found(own.q_offset), of_found(own.q_end), of_found(own.kv_offset),
            of_found(own.kv_end)};
  return low + found;
}

// Under a causal mask the last tile has twice the mean work, which shows if a block has only one.
// Folded tiles each have an early and a late half. Their Work also spans the rows between those.
//
//   halves of tiles   0 1 2 3 4 5
//   tile              2 1 0 0 1 2
template <int ROWS> INLINE void fold(Work& w, int all_rows) {
  const int span = w.first_row + ROWS;
  w.first_row = ((all_rows - 1) / ROWS * ROWS - w.first_row) / 2;
  w.rows = min(all_rows - w.first_row, span);
}
INLINE int rows_between_halves(const Work& w) { return (w.rows - 1) / FOLDED_ROWS * FOLDED_ROWS; }

template <int ROWS, int KEYS>
INLINE Work work_in(const Problem& p, Item item, int sequence, Extent extent) {
  Work w{item.head, item.split, extent.q_offset};
  const int q_len = extent.q_end - extent.q_offset;
  w.first_row = (item.tile - first_tile<ROWS>(p, sequence, w.q_offset)) * ROWS;
  w.rows = w.first_row < 0 ? 0 : min(q_len * p.group - w.first_row, ROWS);
  if (ROWS == FOLDED_ROWS && p.is_folded && w.rows > 0) fold<ROWS>(w, q_len * p.group);
  w.origin = p.kv_offsets ? extent.kv_offset : sequence;
  w.kv_len = extent.kv_end - extent.kv_offset;
  w.shift = w.kv_len - q_len;
  w.keys = {w.seen_by(p, 0).first, w.seen_by(p, w.rows).end};

  u32 skipped = w.keys.first / KEYS, steps = (w.keys.end + KEYS - 1) / KEYS - skipped;
  u32 used = min(max(int(steps / (LONG_SPLIT / KEYS)), p.usual_splits), p.splits.value);
  if (w.rows <= 0 || w.keys.end <= w.keys.first || w.split >= used) steps = 0;
  u32 each = used == p.splits ? int(steps) / p.splits : steps / used;  // the first is quicker
  u32 longer = steps - each * used;
  w.start = (skipped + each * w.split + min(u32(w.split), longer)) * KEYS;
  w.steps = each + (w.split < longer);
  return w;
}

template <int ROWS, int KEYS> INLINE Work find_work(const Problem& p, Item item) {
  Extent extent;
  const int sequence = find_sequence<ROWS>(p, item.tile, extent);
  return work_in<ROWS, KEYS>(p, item, sequence, extent);
}
