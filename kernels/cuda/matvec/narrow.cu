// matvec for a few columns, in one launch and with the bits of matvec.cu.
//
// Such a call is so short that a launch to split x would be much of it. Here each block splits what
// it needs while its first weights travel. Then every warp streams its own tiles through one slice
// of cols, and waits for no other until the slices meet.
//
// compile-check: multiply_narrow<q2_K, 4>
// compile-check: multiply_narrow<q6_K, 8>
// compile-check: multiply_narrow<q8_0, 8>
// compile-check: multiply_narrow<mxfp4, 8>
#include "chunk.cuh"
#include "sums.cuh"

// A panel of one column. Its size is an odd multiple of 16 bytes, and its parts lie an odd multiple
// of 64 apart, which keeps ldmatrix's rows on different banks.
template <class X> struct Column : Chunking<X::CHUNK == 256, X::MIN_GROUP> {
  struct Step {
    Vector<u32, 4> pairs[2][1];
  };
  Step parts[2][X::STEPS + 2];
  float scale;

  INLINE Step& sums(int i) { return parts[i % 2][X::STEPS + i / 2]; }
  INLINE float* scales() { return &scale; }
};

// The operands' eight columns repeat a chunk's own, which lie one after another from `x` on. With
// COLUMNS = 4, the last four have the low parts, as in a folded panel.
template <class X, int COLUMNS> struct ColumnProducts : WarpProducts<Column<X>> {
  u32 of_sums[2];  // the Columns of the lane's sums

  INLINE ColumnProducts(Column<X>* x, u32 columns) {
    const u32 lane = lane_index();
    this->x = x, this->row = shared_address(x + (lane & columns - 1)) + lane / 8 % 2 * 16;
    for (int i = 0; i < 2; ++i) of_sums[i] = (lane % 4 * 2 + i) & columns - 1;
    asm("" : "+r"(this->row), "+r"(of_sums[0]), "+r"(of_sums[1]));  // worked out once
  }
  INLINE void advance(u32 columns) { this->x += columns, this->row += columns * sizeof *this->x; }

  template <int STRIDE, int SUMS, class Step>
  INLINE void add(float (&d)[SUMS], const u32 (&a)[4], const Step& b, bool is_first) const {
    WarpProducts<Column<X>> own = *this;
    if (COLUMNS == 4 && STRIDE < sizeof(Column<X>) && lane_index() & 4) own.row -= STRIDE;
    asm("" : "+r"(own.row));
    own.template add<STRIDE>(d, a, b, is_first);
  }
  INLINE float2 scales(int) const { return {this->x[of_sums[0]].scale, this->x[of_sums[1]].scale}; }
};

constexpr int STAGES = 2;
constexpr int MOST_TURNS = 2;  // in which a warp splits x

// tiles: [chunks, rows / 16]. x: [n, cols]. y: [n, rows]. Grid: rows, a cluster along cols, and
// runs of 2^column_shift columns. A block has a team for each of its slices. Rows and columns past
// the end repeat the last. Dynamic shared memory: the Meeting, each warp's stages, and the Columns.
template <class Block, int COLUMNS>
__global__ void __launch_bounds__(512, 1)
    multiply_narrow(const Tile<Block>* tiles, const float* x, float* y, u32 rows, u32 cols, u32 n,
                    u32 column_shift, u32 teams, u32 team_warps, u32 slice_chunks,
                    u32 meeting_bytes) {
  using X = typename Tile<Block>::X;
  constexpr u32 PIECES = sizeof(Tile<Block>) / 16;
  extern __shared__ __align__(128) u8 shared[];
  const u32 warps = teams * team_warps, warp = threadIdx.x / 32, lane = lane_index();
  const u32 columns = 1 << column_shift, first_column = blockIdx.z << column_shift;
  const u32 first_chunk = blockIdx.y * teams * slice_chunks;
  const u32 chunks = min(teams * slice_chunks, (cols - 1) / X::CHUNK + 1 - first_chunk);
  auto& meeting = *reinterpret_cast<Meeting<4>*>(shared);
  auto* rings = reinterpret_cast<Tile<Block>*>(shared + meeting_bytes);
  auto* staged = reinterpret_cast<Column<X>*>(rings + warps * STAGES);
  auto x_of = [&](u32 column) { return x + u64(min(first_column + column, n - 1)) * cols; };

  // x is asked for first, or it would queue behind the weights.
  auto first_in = [&](int turn) { return (turn * warps + warp) * X::WARP_COLUMNS; };
  Vector<float, 4> runs[MOST_TURNS][4];
  wait_for_previous_kernel();
#pragma unroll
  for (int turn = 0; turn < MOST_TURNS; ++turn) {
    const u32 i = first_in(turn) + lane % X::WARP_COLUMNS, chunk = i >> column_shift;
    const u32 valid = chunk < chunks ? cols : 0;
    load_runs<X>(runs[turn], x_of(i & columns - 1), valid, first_chunk + chunk, lane);
  }

  const u32 team_index = small_quotient(warp, team_warps);
  const Team team = {team_index, team_warps, warp - team_index * team_warps};
  const u32 row_tiles = (rows - 1) / TILE_ROWS + 1, row_tile = blockIdx.x * team_warps + team.warp;
  const u32 start = team.index * slice_chunks, count = min(slice_chunks, chunks - start);
  tiles += u64(first_chunk + start) * row_tiles + min(row_tile, row_tiles - 1);
  const uint4* from = settled(reinterpret_cast<const uint4*>(tiles) + lane);
  Tile<Block>* const ring = rings + warp * STAGES;
  auto fetch = [&](u32 chunk, Tile<Block>* stage) {
    if (chunk < count) {
#pragma unroll
      for (u32 i = 0; i < PIECES; i += 32)
        if (i + 32 <= PIECES || i + lane < PIECES)
          copy_async(reinterpret_cast<uint4*>(stage) + lane + i, from + i);
      from = settled(from + u64(row_tiles) * PIECES);
    }
    commit_copies();
  };
  fetch(0, ring);
#pragma unroll
  for (int stage = 1; stage < STAGES; ++stage) fetch(stage, ring + stage);
  if (TARGET_ARCH >= 90 && gridDim.y > 1) meeting.open(team, gridDim.y * teams);

#pragma unroll
  for (int turn = 0; turn < MOST_TURNS; ++turn)
    if (first_in(turn) < chunks << column_shift)
      split_runs<true>(staged[first_in(turn) + lane % X::WARP_COLUMNS], 0, lane, runs[turn], false);
  __syncthreads();

  float totals[4] = {};
  ColumnProducts<X, COLUMNS> products(staged + (start << column_shift), columns);
#pragma unroll 1
  for (u32 chunk = 0; chunk < count;) {
    Tile<Block>* stage = ring + chunk % STAGES;
    wait_for_copies<STAGES - 1>(), __syncwarp();
    if (__builtin_expect(!add_chunk<COLUMNS>(totals, *stage, products, [] {}), 1)) {
      __syncwarp();
      fetch(chunk++ + STAGES, stage), products.advance(columns);
      continue;
    }
    // Rare: the same chunk again, with what x left out. Other columns add exact zeros.
    team.synchronize();
#pragma unroll 1
    for (u32 c = team.warp * X::WARP_COLUMNS; c < columns; c += team_warps * X::WARP_COLUMNS) {
      const u32 column = (c + lane % X::WARP_COLUMNS) & columns - 1;
      load_runs<X>(runs[0], x_of(column), cols, first_chunk + start + chunk, lane);
      split_runs<false>(products.x[column], 0, lane, runs[0], false);
    }
    team.synchronize();
  }
  let_next_kernel_start();
  if (!meeting.add(totals, team, teams)) return;
  y += u64(first_column) * rows;
  store(totals, y, row_tile * TILE_ROWS, rows, min(columns, n - first_column));
}
