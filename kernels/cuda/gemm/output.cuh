// The epilogue: y = sums * scale + bias, or the gated activation of a pair of those.
//
// Stores go straight from registers. The eight pairs of a warp fill a 32-byte sector of a row.
#pragma once
#include "product.cuh"

// IS_WIDE: y is f32. Its 16-bit types share their instances.
template <bool IS_WIDE> struct Output {
  using Y = typename Choice<IS_WIDE, float, u16>::type;

  // Loads what it needs, so make it before the sums.
  INLINE Output(const Product& product, const Tile& tile, float unit) : product(product) {
    const int pair = tile.block * PAIRS + own_pair(), token = threadIdx.x % 4 * 2;
    const int column = product.is_gated ? pair : 2 * pair;
    y = static_cast<Y*>(product.y) + i64(tile.first_row + token) * product.y_pitch + column;
    rows = column < product.columns ? tile.rows - token : 0;
    has_second = column + 1 < product.columns;
    const i64 first = i64(tile.expert) * product.columns << product.is_gated;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int last = product.columns - 1;
      const int row = product.is_gated ? min(column, last) + r * product.columns
                                       : min(column + r, last);
      scales[r] = unit, biases[r] = Y{};
      if (product.channel_scales && !product.has_block_scales)
        scales[r] *= product.channel_scales[row * product.channel_stride];
      if (product.bias) biases[r] = static_cast<const Y*>(product.bias)[first + row];
    }
  }

  // The sums are those of the tile's tokens from `first` on.
  template <bool MAY_GATE, int SUMS> INLINE void write(const float (&sums)[SUMS], int first) const {
    const float bias[] = {widened(biases[0]), widened(biases[1])};
    auto each_token = [&](auto store) {
      Y* to = y + i64(first) * product.y_pitch;
#pragma unroll
      for (int i = 0; i < SUMS / 2; ++i) {
        const int token = i / 2 * 8 + i % 2, at = i / 2 * 4 + i % 2;
        store(to, first + token < rows, fmaf(sums[at], scales[0], bias[0]),
              fmaf(sums[at + 2], scales[1], bias[1]));
        to += (i % 2 ? 7 : 1) * i64(product.y_pitch);
      }
    };
    if (MAY_GATE && product.is_gated) {
      each_token([&](Y* to, bool is_live, float gate, float up) {
        const Y value = narrowed(product.glu.apply<Gate::silu, IS_WIDE>(gate, up), 0).at[0];
        if (is_live) *to = value;
      });
    } else if ((product.y_pitch | product.columns) % 2) {
      each_token([&](Y* to, bool is_live, float low, float high) {
        const auto both = narrowed(low, high);
        if (is_live) to[0] = both.at[0];
        if (is_live && has_second) to[1] = both.at[1];
      });
    } else {
      each_token([&](Y* to, bool is_live, float low, float high) {
        const auto both = narrowed(low, high);
        if (is_live) store_vector(to, both);
      });
    }
  }

  // Into y, or if the tile is split into its slot.
  template <bool MAY_GATE, int SUMS>
  INLINE void deliver(const float (&sums)[SUMS], int slot) const {
    if (slot < 0) write<MAY_GATE>(sums, 0);
    else leave(sums, product.slots + i64(slot) * (SUMS / 4 * MULTIPLYING_THREADS));
  }

  template <int SUMS> INLINE void leave(const float (&sums)[SUMS], float4* slot) const {
    float4* to = slot + threadIdx.x;
#pragma unroll
    for (int i = 0; i < SUMS; i += 4)
      if (2 * i < rows)
        to[i / 4 * MULTIPLYING_THREADS] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
  }

  // Writes the eight tokens from `first` on: the sum, in order, of what `load` gives for each part.
  template <class Load> INLINE void add_up(int first, int parts, Load load) const {
    constexpr int AT_ONCE = 8;
    if (first >= rows) return;
    float sums[4] = {};
#pragma unroll 1
    for (int done = 0; done < parts; done += AT_ONCE) {
      float4 loaded[AT_ONCE] = {};
#pragma unroll
      for (int p = 0; p < AT_ONCE; ++p)
        if (done + p < parts) loaded[p] = load(done + p);
#pragma unroll
      for (const float4& part : loaded)
        sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
    }
    write<false>(sums, first);
  }

  // The sums of an Across format. Of every 16 channels a thread has four, so 4 must divide N.
  template <int SUMS> INLINE void write_across(const float (&sums)[SUMS], const Tile& tile) const {
#pragma unroll
    for (int i = 0; i < 64; i += 8) {
      const int column = tile.block * BLOCK + 2 * i + threadIdx.x % 4 * 4;
      if (column >= product.columns) break;
      Vector<Y, 4> bias = {};
      if (product.bias) bias = load_vector<4>(static_cast<const Y*>(product.bias) + column);
#pragma unroll
      for (int r = 0; r < SUMS / 32; ++r) {
        const int token = r / 2 * 128 + threadIdx.x / 32 * 16 + r % 2 * 8 + own_pair() % 8;
        auto value = [&](int c) {
          return sums[r / 2 * 64 + i + r % 2 * 2 + c % 2 * 4 + c / 2] + widened(bias.at[c]);
        };
        const Vector<Vector<Y, 2>, 2> four = {narrowed(value(0), value(1)),
                                              narrowed(value(2), value(3))};
        Y* to = static_cast<Y*>(product.y) + i64(tile.first_row + token) * product.y_pitch + column;
        if (token < tile.rows) store_vector(reinterpret_cast<Vector<Y, 2>*>(to), four);
      }
    }
  }

 private:
  const Product& product;
  Y* y;      // of this thread's first token
  int rows;  // from that one on
  bool has_second;
  float scales[2];
  Y biases[2];

  INLINE float widened(Y value) const {
    if constexpr (IS_WIDE) return value;
    else return product.is_half ? to_float(Half{value}) : to_float(BFloat16{value});
  }

  INLINE Vector<Y, 2> narrowed(float low, float high) const {
    if constexpr (IS_WIDE) {
      return {low, high};
    } else {
      const u32 pair = product.is_half ? pack_half2(low, high) : pack_bfloat2(low, high);
      return reinterpret_cast<const Vector<Y, 2>&>(pair);
    }
  }
};
