// The epilogue of Hopper's large tiles. Sums pass through shared memory, 64 tokens at a time, so
// that y is written in whole lines. L2 takes single sectors too slowly.
#pragma once
#include "output.cuh"

// plan.py mirrors its size.
struct Lines {
  static constexpr int TOKENS = 64;
  alignas(16) u16 rows[TOKENS][BLOCK + 8];  // the padding spreads them over the banks

  template <bool MAY_GATE, int SUMS>
  INLINE void write(const Output<false>& output, const Tile& tile, const float (&sums)[SUMS]) {
#pragma unroll
    for (int first = 0; first < 2 * SUMS; first += TOKENS) {
      if (first >= tile.rows) break;
      sync_threads(1, MULTIPLYING_THREADS);
      const auto& own = reinterpret_cast<const float(&)[TOKENS / 2]>(sums[first / 2]);
      u16* const start = rows[threadIdx.x % 4 * 2];
      if (MAY_GATE && output.product.is_gated) {
        output.each_token(own, [&](int token, float gate, float up) {
          start[token * (BLOCK + 8) + own_pair()] = output.gated(gate, up);
        });
      } else {
        output.each_token(own, [&](int token, float low, float high) {
          store_vector(start + token * (BLOCK + 8) + 2 * own_pair(), output.narrowed(low, high));
        });
      }
      flush(output.product, tile, first, 8);
    }
  }

  // The sums of an Across format. A thread has four of every 16 channels.
  template <int SUMS>
  INLINE void write_across(const Output<false>& output, const Tile& tile, float (&sums)[SUMS]) {
    const Product& product = output.product;
    auto channel = [](int i) { return i / 8 * 16 + threadIdx.x % 4 * 4 + i % 2 * 2 + i / 4 % 2; };
    if (product.bias) {
#pragma unroll
      for (int i = 0; i < SUMS; ++i) {
        const int column = min(tile.block * BLOCK + channel(i % 64), product.columns - 1);
        sums[i] += output.widened(static_cast<const u16*>(product.bias)[column]);
      }
    }
#pragma unroll
    for (int r = 0; r < SUMS / 32; ++r) {
      sync_threads(1, MULTIPLYING_THREADS);
#pragma unroll
      for (int i = 0; i < 64; i += 8) {
        const float* own = sums + r / 2 * 64 + i + r % 2 * 2;
        auto* to = reinterpret_cast<Vector<u16, 2>*>(rows[own_pair()] + channel(i));
        store_vector<2>(to, {output.narrowed(own[0], own[4]), output.narrowed(own[1], own[5])});
      }
      flush(product, tile, r / 2 * 128 + r % 2 * 8, 16);
    }
  }

 private:
  // Each eight rows are tokens `stride` further on than the eight before.
  INLINE void flush(const Product& product, const Tile& tile, int first, int stride) const {
    const int shift = 4 - product.is_gated, unit = threadIdx.x & (1 << shift) - 1;
    const int column = ((tile.block << shift) + unit) * 8;
    u16* y = static_cast<u16*>(product.y) + i64(tile.first_row) * product.y_pitch + column;
    const bool is_vector = product.y_pitch % 8 == 0 && column + 8 <= product.columns;
    sync_threads(1, MULTIPLYING_THREADS);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = i * MULTIPLYING_THREADS + threadIdx.x >> shift;
      const int token = first + row / 8 * stride + row % 8;
      const auto values = load_vector<8>(rows[row % TOKENS] + 8 * unit);
      if (is_vector && row < TOKENS && token < tile.rows)
        store_vector(y + i64(token) * product.y_pitch, values);
    }
    const int width = is_vector ? 0 : min(product.columns - column, 8);
#pragma unroll 1
    for (int row = threadIdx.x >> shift; width > 0 && row < TOKENS;
         row += MULTIPLYING_THREADS >> shift) {
      const int token = first + row / 8 * stride + row % 8;
#pragma unroll 1
      for (int c = 0; c < width && token < tile.rows; ++c)
        y[i64(token) * product.y_pitch + c] = rows[row][8 * unit + c];
    }
    __syncwarp();
  }
};
