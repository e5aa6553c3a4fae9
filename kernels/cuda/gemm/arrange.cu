// Copies of x for a product that cannot read it as it is.
// compile-check: arrange<uint4>
// compile-check: arrange<u16>
// compile-check: widen_fp4<16>
#include "../include/products16.cuh"

// Copy j of row r of `from` goes to to[places[r * copies + j]], or nowhere if that is -1. Its
// column columns[c] becomes column c of `width`, or 0 if that is -1. Either list may be null.
template <class Unit>
__global__ void __launch_bounds__(256)
arrange(const Unit* from, Unit* __restrict__ to, const int* places, const int* columns, i64 rows,
        int width, int copies, int from_pitch, int to_pitch) {
  const u64 index = u64(blockIdx.x) * blockDim.x + threadIdx.x;
  const u32 row = index / u32(width), column = index % u32(width);
  wait_for_previous_kernel();
  let_next_kernel_start();  // not sooner: an expert layer's product reads its tiles without waiting
  if (row >= rows) return;
  const i64 source = columns ? columns[column] : i64(column);
  const Unit value = source < 0 ? Unit{} : from[i64(row) * from_pitch + source];
#pragma unroll 8
  for (int j = 0; j < copies; ++j) {
    const i64 place = places ? places[i64(row) * copies + j] : i64(row);
    if (place >= 0) to[place * to_pitch + column] = value;
  }
}

// nvfp4 (GROUP 16) or mxfp4 (32) as bf16, which is exact. A thread takes a word of eight codes.
template <int GROUP>
__global__ void __launch_bounds__(256)
widen_fp4(const u32* codes, const u8* scales, uint4* to, i64 words) {
  const i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (index >= words) return;
  const u32 word = codes[index], byte = scales[index / (GROUP / 8)];
  // The least mxfp4 scale is subnormal, so it goes in as half of the next.
  const float scale = GROUP == 16 ? to_float(Half{u16(widen_e4m3_pair<Half>(byte))})
                                  : __uint_as_float(max(byte, 1u) << 23);
  const float unit = GROUP == 32 && byte == 0 ? 0x1p13f : 0x1p14f;
  auto value = [&](int i) {
    const u32 code = word >> 4 * i;
    return to_float(Half{u16((code & 8) << 12 | (code & 7) << 9)}) * unit * scale;
  };
  to[index] = {pack_bfloat2(value(0), value(1)), pack_bfloat2(value(2), value(3)),
               pack_bfloat2(value(4), value(5)), pack_bfloat2(value(6), value(7))};
}
