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
  const int *q_offsets, *kv_starts, *kv_ends, *page_table;  // with pages, the ends are the lengths
  const float *sinks, *k_scale, *v_scale;
  void* out;   // [splits, rows, value_dim]
  float* lse;  // [splits, rows]
  int rows;    // of q and out: tokens times heads
  Divisor heads, group, page;  // without pages, that is 0 and so is every quotient
  int sequences, kv_heads, dim, value_dim;
  int v_pitch, mask_pitch;  // elements from row to row
  int table_width;
  int is_e4m3, causal, window;
  Divisor likely_tiles, spare_tiles, splits;  // see find_item()
  Divisor heads_together;  // KV heads whose work is interleaved; few enough to share the L2 cache
  Divisor usual_span;      // a sequence's rows and slack, if all have as many queries
  u32 likely_pieces, pieces, spacing;
  u32 slack;         // see first_tile()
  int usual_splits;  // the others serve only sequences that are unusually long
  int box_keys;      // of one copy by the copy engine, or 0 if it is not used
  int is_folded;     // see fold()
  int streams;       // see cache_policy()
  float scale, softcap;
};

// plan.py has these too.
constexpr int LONG_SPLIT = 4096;  // keys
constexpr int FOLDED_ROWS = 128;  // of the only tiles that may be folded

struct Keys {
  int first, end;
};

INLINE int lane_index() { return threadIdx.x % 32; }

// Starts a load here and now, so other work can be done before its result is used. The compiler
// would put off a plain one, and a volatile one misses L1.
INLINE int load_index(const int* from, bool is_wanted = true, int otherwise = 0) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.relaxed.cta.global.s32 %0, [%1]; }"
               : "+r"(otherwise) : "l"(from), "r"(u32(is_wanted)));
  return otherwise;
}

// Any key may be looked up, but past a sequence's length its table may hold anything.
INLINE int page_of(const Problem& p, u32 sequence, int key, bool is_wanted = true,
                   int otherwise = 0) {
  const u32 entry = key / p.page, width = p.table_width;
  const int* from = p.page_table + (u64(sequence) * width + entry);
  return load_index(from, is_wanted && entry < width, otherwise);
}

// Numbers the tiles of all sequences without a prefix sum. `slack` is the most rows that a
// sequence's last tile can leave unused, so some numbers may stand for no tile.
template <int ROWS> INLINE int first_tile(const Problem& p, u32 sequence, u32 q_offset) {
  return (q_offset * p.group.value + u64(sequence) * p.slack) / ROWS;
}

struct Work {
  int head, split;
  int q_offset;
  int first_row, rows;       // within the sequence; there may be none
  int sequence, origin;      // its first token in k, or with pages 0
  int kv_len, shift;         // token i stands at i + shift
  Keys keys;                 // those that any of the rows sees; no others are read
  int start, steps, stride;  // this split's first key, its tiles of keys, and their distance

  INLINE Keys seen_by(const Problem& p, int row) const {
    const int position = (first_row + min(row, rows - 1)) / p.group + shift;
    const int after = p.causal ? max(position + 1, 0) : kv_len;
    return {max(after - p.window, 0), after};
  }

  // Its row of q and out, or -1.
  INLINE int q_row(const Problem& p, int row) const {
    int token = (first_row + row) / p.group, member = first_row + row - token * p.group;
    return row < rows ? ((q_offset + token) * p.kv_heads + head) * p.group + member : -1;
  }

  // `page` is page_of() the key.
  INLINE int token(const Problem& p, int key, u32 page) const {
    return origin + key + (page - key / p.page) * p.page;
  }

  // Its row of k and v, or -1 if it must not be read.
  INLINE int kv_row(const Problem& p, int key, int page) const {
    const int row = u32(token(p, key, page)) * p.kv_heads + head;
    return key >= keys.first && key < keys.end ? row : -1;
  }
};

// What the number of a piece of work tells.
struct Item {
  int head, split, tile;
};

// The last tiles come first, because under a causal mask they take longest.
//
// In decoding, each sequence has one tile. Those lie `spacing` rows apart, and the spare numbers
// between them stand for nothing. Spare pieces therefore come last: in their turn they would keep
// some multiprocessors idle, and leave others twice their share. In other batches none are spare.
template <int ROWS> INLINE Item find_item(const Problem& p, int number) {
  auto among = [&](const Divisor& tiles, int number) -> Item {
    const int rest = number / p.heads_together, list = rest / tiles, section = list / p.splits;
    const int head = number - (rest - section) * p.heads_together;
    return {head, list - section * p.splits, (list + 1) * tiles - 1 - rest};
  };
  Item item = among(p.likely_tiles, number);
  item.tile = u64(u32(item.tile)) * p.spacing / ROWS;
  if (number >= p.likely_pieces) {
    item = among(p.spare_tiles, number - p.likely_pieces);
    const u32 likely_before = (item.tile * ROWS + ROWS - 1) / (p.spacing - ROWS) + 1;
    item.tile += min(likely_before, p.sequences);
  }
  return item;
}

struct Extent {
  int q_offset, q_end, kv_offset, kv_end;
};

INLINE Extent extent_of(const Problem& p, int sequence) {
  return {load_index(p.q_offsets + sequence), load_index(p.q_offsets + sequence + 1),
          load_index(p.kv_starts + sequence, p.kv_starts), load_index(p.kv_ends + sequence)};
}

// The sequence that has this tile if all have as many queries, as they do in decoding.
template <int ROWS> INLINE int likely_sequence(const Problem& p, int tile) {
  return min(u32(int(u32(tile) * ROWS + ROWS - 1) / p.usual_span), p.sequences - 1);
}

// The last sequence that starts at or before this tile. A warp searches, 32 sequences at a time.
template <int ROWS> INLINE int find_sequence(const Problem& p, int tile) {
  int low = 0;
#pragma unroll 1
  for (int count = p.sequences; count > 1;) {
    const int stride = (count + 31) / 32, probe = low + min(lane_index() * stride, count - 1);
    const bool is_not_past = first_tile<ROWS>(p, probe, load_index(p.q_offsets + probe)) <= tile;
    const u32 lanes = __ballot_sync(ALL_LANES, lane_index() * stride < count && is_not_past);
    const int passed = stride * max(__popc(lanes) - 1, 0);
    low += passed;
    count = min(stride, count - passed);
  }
  return low;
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

// A split has neighbouring steps, or INTERLEAVED every so many. Then its first keys can be guessed
// before the sequence's length is known.
template <int ROWS, int KEYS, bool INTERLEAVED = false>
INLINE Work find_work(const Problem& p, Item item) {
  int sequence = likely_sequence<ROWS>(p, item.tile);
  Extent extent = extent_of(p, sequence);
  int tile = item.tile - first_tile<ROWS>(p, sequence, extent.q_offset);
  const bool is_past = item.tile >= first_tile<ROWS>(p, sequence + 1, extent.q_end);
  if (__builtin_expect(tile < 0 | is_past, 0)) {
    sequence = find_sequence<ROWS>(p, item.tile);
    extent = extent_of(p, sequence);
    tile = item.tile - first_tile<ROWS>(p, sequence, extent.q_offset);
  }

  Work w{item.head, item.split, extent.q_offset, tile * ROWS};
  const int q_len = extent.q_end - extent.q_offset;
  w.rows = tile < 0 ? 0 : min(q_len * p.group - w.first_row, ROWS);
  if (ROWS == FOLDED_ROWS && p.is_folded && w.rows > 0) fold<ROWS>(w, q_len * p.group);
  w.sequence = sequence, w.origin = extent.kv_offset;
  w.kv_len = extent.kv_end - extent.kv_offset;
  w.shift = w.kv_len - q_len;
  w.keys = {w.seen_by(p, 0).first, w.seen_by(p, w.rows).end};

  u32 skipped = u32(w.keys.first) / KEYS, steps = u32(w.keys.end + KEYS - 1) / KEYS - skipped;
  const u32 used = min(max(int(steps / (LONG_SPLIT / KEYS)), p.usual_splits), p.splits.value);
  if (w.rows <= 0 || w.split >= used) steps = 0;
  const u32 each = used == p.splits ? int(steps) / p.splits : steps / used;  // the first is quicker
  const u32 longer = steps - each * used;
  skipped += INTERLEAVED ? w.split : each * w.split + min(u32(w.split), longer);
  w.start = skipped * KEYS, w.stride = INTERLEAVED ? used * KEYS : KEYS;
  w.steps = each + (w.split < longer);
  return w;
}
