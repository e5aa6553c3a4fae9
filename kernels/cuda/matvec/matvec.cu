// matvec: y = x @ Wᵀ for GGUF weights, float32-accurate, with the same bits in every batch.
//
//     repack (once)   W -> tiles of 16 rows by a chunk       repack.cu, w.cuh
//     split_x         x -> panels of 8 columns by a chunk    ends.cu, x.cuh
//     multiply        tiles x panels -> a sum per slice      here, chunk.cuh
//     add_slices      those sums -> y                        ends.cu
//
// Every n takes the same arithmetic, and a tensor core's columns do not touch each other. What is
// left is the order along cols: the chunks of a slice are added in turn, and then the slices. The
// shape of W alone sets their length, so that one column has enough work to fill the GPU. Who adds
// the slices may then depend on the batch:
//
//     a warp          if its team takes them all, one after another
//     a Meeting       if a block, or a cluster of blocks, has a team of warps for each slice
//     add_slices      otherwise
//
// For a few columns, narrow.cu may do all this in one launch.
//
// compile-check: multiply<q2_K, 4>
// compile-check: multiply<q6_K, 16>
// compile-check: multiply<q8_0, 32>
// compile-check: multiply<mxfp4, 8>
// compile-check: multiply<nvfp4, 8>
#include "chunk.cuh"
#include "ring.cuh"

template <bool IS_FIRST, class First, class Second> struct Either { using Type = First; };
template <class First, class Second> struct Either<false, First, Second> { using Type = Second; };

// On Hopper those of few columns leave registers for the short kernels to start beside them. A wide
// format's widest needs so many that it has 12 warps at most.
template <class Block, int COLUMNS>
constexpr int REGISTERS = TARGET_ARCH == 90 && COLUMNS <= 16       ? 96
                          : COLUMNS == 64 && Tile<Block>::IS_WIDE ? 168
                                                                  : 128;

// tiles: [chunks, rows / 16]. panels: [chunks, n / 8], for whole blocks of COLUMNS. x: [n, cols].
// out: y, or [slices, n, rows] for add_slices.
// A team takes `team_chunks` chunks, and each of its warps one row of tiles. Tiles past the end are
// never fetched; what comes of their stale bytes is never stored.
// meeting_teams: a block's teams if they meet, in a cluster of gridDim.y blocks; else 0.
template <class Block, int COLUMNS>
__global__ void __maxnreg__((REGISTERS<Block, COLUMNS>))
    multiply(const Tile<Block>* tiles, const typename Tile<Block>::X* panels, const float* x,
             float* out, u32 rows, u32 cols, u32 n, u32 team_warps, u32 slice_chunks,
             u32 team_chunks, u32 stages, u32 meeting_teams) {
  using X = typename Tile<Block>::X;
  // wgmma is the slower for a single operand.
  constexpr bool HAS_ONE_OPERAND = COLUMNS == (Tile<Block>::HAS_GROUPS ? 4 : 8);
  using With = typename Either<HAS_ONE_OPERAND, WarpProducts<X>, Products<X>>::Type;
  constexpr u32 PANELS = (COLUMNS + 7) / 8, SUMS = 4 * PANELS, TILE_BYTES = sizeof(Tile<Block>);
  constexpr u32 MOST_TEAMS = TARGET_ARCH >= 90 && COLUMNS <= 32 ? 4 : 1;
  extern __shared__ __align__(128) u8 shared[];

  const u32 warp = uniform(threadIdx.x / 32);
  u32 team_index = 0;  // a division would hold up the first fetch
#pragma unroll
  for (u32 i = 1; i < MOST_TEAMS; ++i) team_index += warp >= i * team_warps;
  const Team team = {team_index, team_warps, warp - team_index * team_warps};
  const u32 row_tiles = (rows - 1) / TILE_ROWS + 1, column_blocks = (n - 1) / COLUMNS + 1;
  u32 row_block = blockIdx.x;
  if (column_blocks > 1) row_block = uniform(row_block / column_blocks);
  const u32 first_tile = row_block * team_warps;
  const u32 first_column = (blockIdx.x - row_block * column_blocks) * COLUMNS;
  const u32 columns = min(COLUMNS, n - first_column);
  const bool meets = MOST_TEAMS > 1 && meeting_teams;
  const u32 teams = meets ? meeting_teams : 1;
  const u32 first_chunk = (blockIdx.y * teams + team.index) * team_chunks;
  const u32 chunks = min(team_chunks, (cols - 1) / X::CHUNK + 1 - first_chunk);
  x += u64(first_column) * cols;

  // A stage has its barriers, a tile for each warp, and the panels. Of a folded panel it lacks the
  // low parts. After the teams' stages comes the Meeting.
  constexpr u32 LACKED = COLUMNS == 4 ? X::STEPS * sizeof(Operand) : 0;
  constexpr u32 W_AT = sizeof(Barriers), X_BYTES = PANELS * sizeof(X) - LACKED;
  const u32 x_at = uniform((W_AT + team_warps * TILE_BYTES + 127) / 128 * 128);
  const u32 stage_bytes = x_at + X_BYTES, team_bytes = stages * stage_bytes;
  const u32 tile_at = uniform(W_AT + team.warp * TILE_BYTES);
  const u64 row_panels = column_blocks * PANELS;
  const Source of_w = {tiles + u64(first_chunk) * row_tiles + first_tile,
                       u64(row_tiles) * TILE_BYTES,
                       min(team_warps, row_tiles - first_tile) * TILE_BYTES, W_AT};
  const Source of_x = {
      reinterpret_cast<const u8*>(panels + first_chunk * row_panels + first_column / 8) + LACKED,
      row_panels * sizeof(X), X_BYTES, x_at};
  const u32 first_stage = uniform(shared_address(shared) + team.index * team_bytes);
  auto& meeting = *reinterpret_cast<Meeting<SUMS>*>(shared + teams * team_bytes);
  Ring ring = {team, of_w, of_x, first_stage, stage_bytes, stages, chunks};
  ring.start();

  if constexpr (MOST_TEAMS > 1)
    if (meets && gridDim.y > 1) meeting.open(team, gridDim.y * teams);
  out += (u64(uniform(meets ? 0 : first_chunk / slice_chunks)) * n + first_column) * rows;

  volatile float earlier[SUMS];  // the sum of the slices so far, which has no room in registers
#pragma unroll 1
  for (u32 chunk = 0; chunk < chunks;) {
    const u32 start = chunk, end = min(start + slice_chunks, chunks);
    float totals[SUMS] = {};
#pragma unroll 1
    do {
      X* staged = at_shared<X>(ring.stage + x_at - LACKED);
      const auto& tile = *at_shared<Tile<Block>>(ring.stage + tile_at);
      ring.wait_for_w();
      const bool has_left_out = add_chunk<COLUMNS>(totals, tile, With{staged}, [&] {
        ring.wait_for_x();
        // The next call may start to fetch its weights about when the last of these are due.
        if (chunk + 4 >= chunks) let_next_kernel_start();
      });
      if (__builtin_expect(!has_left_out, 1)) {
        ring.leave(chunk++);
        continue;
      }
      // Rare: the same chunk again, with what x left out. Other columns add exact zeros.
      wait_for_previous_kernel();
      ring.rewrite([&] {
#pragma unroll 1
        for (u32 c = team.warp * X::WARP_COLUMNS; c < columns; c += team_warps * X::WARP_COLUMNS)
          split_columns<false>(staged, x, columns, cols, first_chunk + chunk, c, COLUMNS == 4);
      });
    } while (chunk < end);

    if (meets) {
      if constexpr (MOST_TEAMS > 1)
        if (!meeting.add(totals, team, teams)) return;
    } else if (gridDim.y == 1) {
#pragma unroll
      for (u32 i = 0; i < SUMS && start > 0; ++i) totals[i] += earlier[i];
#pragma unroll
      for (u32 i = 0; i < SUMS && end < chunks; ++i) earlier[i] = totals[i];
      if (end < chunks) continue;
    }
    wait_for_previous_kernel();
    store(totals, out, (first_tile + team.warp) * TILE_ROWS, rows, columns);
    out += u64(n) * rows;
  }
}
