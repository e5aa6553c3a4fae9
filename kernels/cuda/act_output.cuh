// y = H(scale * sums) * rout * s_out, for one block of 128 columns. A warp takes a row at a time,
// and lane l has columns 4 * l to 4 * l + 3.
//
// Shuffles would make this about a tenth of a prefill's time, so it runs on the tensor cores: a row
// is a 16 x 8 matrix C, and its transform is H16 @ C @ H8. That rounds it to f16 twice, where the
// profile allows bf16, which is eight times coarser.
#pragma once
#include "act_schedule.cuh"
#include "mma.cuh"

struct OutputBlock {
  INLINE OutputBlock(const Layer& layer, int block) : layer(layer) {
    const int lane = threadIdx.x % 32, g = lane / 4;
    column = BLOCK * block + 4 * lane;
    const auto s_out = load_vector<4>(layer.s_out + column);
    const auto rout = load_vector<4>(layer.rout + column);
    for (int i = 0; i < 4; ++i)
      factors[i] = s_out.at[i] * (to_float(rout.at[i]) * (16 * HADAMARD_NORM / layer.shrink));
    // The signs of this lane's two entries of H8: row g, columns 2 * (lane % 4) + (0, 1).
    signs = (__popc(g & 2 * (lane % 4)) & 1) * 0x80008000 ^ g % 2 << 31;
  }

  // sums += H16 @ part / 16, which stays in f16's range.
  INLINE void add(float (&sums)[4], uint2 part) const {
    const u32 h = 0x2c002c00 | signs;
    mma_f16(sums, {h, h, h, h ^ 0x80008000}, part.x, part.y);
  }

  INLINE void write(int row, const float (&sums)[4], float scale) const {
    const u32 h = 0x3c003c00 | signs;
    float y[4] = {};
    mma_f16(y, {h, 0, 0, h}, pack_half2(sums[0], sums[1]), pack_half2(sums[2], sums[3]));
    for (int i = 0; i < 4; ++i) y[i] = y[i] * factors[i] * scale;
    if (row < layer.rows)
      *reinterpret_cast<uint2*>(layer.y + i64(row) * layer.blocks * BLOCK + column) =
          {pack_bfloat2(y[0], y[1]), pack_bfloat2(y[2], y[3])};
  }

 private:
  const Layer& layer;
  int column;
  float factors[4];
  u32 signs;
};
