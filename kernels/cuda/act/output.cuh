// y = H(scale * sums) * rout * s_out, for one block of 128 columns. A warp takes a row at a time,
// and lane l has columns 4 * l to 4 * l + 3.
//
// Shuffles would make this about a tenth of a prefill's time, so it runs on the tensor cores: a row
// is a 16 x 8 matrix C, and its transform is H16 @ C @ H8. That rounds it to f16 twice, where the
// profile allows bf16, which is eight times coarser.
#pragma once
#include "schedule.cuh"
#include "../include/mma.cuh"

struct OutputBlock {
  const Layer& layer;

  INLINE OutputBlock(const Layer& layer, int block)
      : layer(layer), column(BLOCK * block + threadIdx.x % 32 * 4) {}

  // Before write(), and early enough to hide its time.
  INLINE void load() {
    s_out = load_vector<4>(layer.s_out + column);
    rout = load_vector<2>(reinterpret_cast<const u32*>(layer.rout + column));
  }

  // sums += H16 @ part / 16, which stays in f16's range.
  static INLINE void add(float (&sums)[4], uint2 part) {
    const u32 h = 0x2c002c00 | signs();
    mma_f16(sums, {h, h, h, h ^ 0x80008000}, part.x, part.y);
  }

  INLINE void write(int row, const float (&sums)[4], float scale) const {
    const u32 h = 0x3c003c00 | signs();
    float y[4] = {};
    mma_f16(y, {h, 0, 0, h}, pack_half2(sums[0], sums[1]), pack_half2(sums[2], sums[3]));
    for (int i = 0; i < 4; ++i) y[i] = y[i] * factor(i) * scale;
    // An `if` would become a branch, and then each row would wait for the one before.
    asm volatile("{ .reg .pred live; setp.lt.s32 live, %0, %1;"
                 " @live st.global.v2.b32 [%2], {%3, %4}; }" ::"r"(row), "r"(layer.rows),
                 "l"(layer.y + column + u64(u32(row)) * u32(layer.blocks * BLOCK)),
                 "r"(pack_bfloat2(y[0], y[1])), "r"(pack_bfloat2(y[2], y[3])));
  }

 private:
  const u32 column;
  Vector<float, 4> s_out;
  Vector<u32, 2> rout;

  // Of this lane's two entries of H8: row g, columns 2 * (lane % 4) + (0, 1).
  static INLINE u32 signs() {
    const u32 lane = threadIdx.x % 32, g = lane / 4;
    return (__popc(g & 2 * (lane % 4)) & 1) * 0x80008000 ^ g % 2 << 31;
  }

  INLINE float factor(int i) const {
    const float own_rout = to_float(Half{u16(rout.at[i / 2] >> i % 2 * 16)});
    return s_out.at[i] * (own_rout * __fdividef(16 * HADAMARD_NORM, layer.shrink));
  }
};
