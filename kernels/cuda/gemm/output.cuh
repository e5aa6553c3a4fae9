// The epilogue: y = sums * scale + bias, or the gated activation of a pair of those.
//
// Stores go straight from registers. The eight pairs of a warp fill a 32-byte sector of a row.
#pragma once
#include "product.cuh"

// IS_WIDE: y is f32. Its 16-bit types share their instances.
template <bool IS_WIDE> struct Output {
  using Y = typename Choice<IS_WIDE, float, u16>::type;
  const Product& product;

  INLINE Output(const Product& product, float unit) : product(product), unit(unit) {}

  // Loads what it needs, so call it before the sums are done. pairs: of rows, in a tile.
  INLINE void aim(const Tile& tile, int pairs = PAIRS) {
    const int pair = tile.block * pairs + own_pair() % pairs, token = threadIdx.x % 4 * 2;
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
      scales[r] = 1, biases[r] = Y{};
      if (product.channel_scales && !product.has_block_scales)
        scales[r] = product.channel_scales[row * product.channel_stride];
      if (product.bias) biases[r] = static_cast<const Y*>(product.bias)[first + row];
    }
  }

  // visit(token, the pair's two values), where tokens count from this thread's first.
  template <int SUMS, class Visit>
  INLINE void each_token(const float (&sums)[SUMS], Visit visit) const {
    const float bias[] = {widened(biases[0]), widened(biases[1])};
    const float scale[] = {scales[0] * unit, scales[1] * unit};
#pragma unroll
    for (int i = 0; i < SUMS / 2; ++i) {
      const int at = i / 2 * 4 + i % 2;
      visit(i / 2 * 8 + i % 2, fmaf(sums[at], scale[0], bias[0]),
            fmaf(sums[at + 2], scale[1], bias[1]));
    }
  }

  // The sums are those of the tile's tokens from `first` on.
  template <bool MAY_GATE, int SUMS> INLINE void write(const float (&sums)[SUMS], int first) const {
    auto to = [&](int token) { return y + i64(first + token) * product.y_pitch; };
    if (MAY_GATE && product.is_gated) {
      each_token(sums, [&](int token, float gate, float up) {
        const Y value = gated(gate, up);
        if (first + token < rows) *to(token) = value;
      });
    } else if ((product.y_pitch | product.columns) % 2) {
      each_token(sums, [&](int token, float low, float high) {
        const auto both = narrowed(low, high);
        if (first + token < rows) to(token)[0] = both.at[0];
        if (first + token < rows && has_second) to(token)[1] = both.at[1];
      });
    } else {
      each_token(sums, [&](int token, float low, float high) {
        const auto both = narrowed(low, high);
        if (first + token < rows) store_vector(to(token), both);
      });
    }
  }

  // Leaves a part of a split tile: each eight of its tokens at place(eight).
  template <int SUMS, class Place> INLINE void leave(const float (&sums)[SUMS], Place place) const {
#pragma unroll
    for (int i = 0; i < SUMS; i += 4)
      if (2 * i < rows) *place(i / 4) = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
  }

  template <int SUMS> INLINE void leave_in_slot(const float (&sums)[SUMS], int slot) const {
    float4* own = product.slots + i64(slot) * (SUMS / 4 * MULTIPLYING_THREADS) + threadIdx.x;
    leave(sums, [&](int eight) { return own + eight * MULTIPLYING_THREADS; });
  }

  // Writes EIGHTS eights of tokens from `first` on: the sums, in order, of load(part, eight).
  template <int EIGHTS, class Load> INLINE void add_up(int first, int parts, Load load) const {
    constexpr int AT_ONCE = 8;
    float sums[4 * EIGHTS] = {};
#pragma unroll 1
    for (int done = 0; done < parts; done += AT_ONCE) {
      float4 loaded[AT_ONCE * EIGHTS] = {};
#pragma unroll
      for (int i = 0; i < AT_ONCE * EIGHTS; ++i) {
        const int part = done + i / EIGHTS, eight = first + i % EIGHTS;
        if (part < parts && 8 * eight < rows) loaded[i] = load(part, eight);
      }
#pragma unroll
      for (int i = 0; i < AT_ONCE * EIGHTS; ++i) {
        float* to = sums + i % EIGHTS * 4;
        to[0] += loaded[i].x, to[1] += loaded[i].y, to[2] += loaded[i].z, to[3] += loaded[i].w;
      }
    }
    write<false>(sums, 8 * first);
  }

  INLINE Y gated(float gate, float up) const {
    return narrowed(product.glu.apply<Gate::silu, IS_WIDE>(gate, up), 0).at[0];
  }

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

 private:
  Y* y;      // of this thread's first token
  int rows;  // from that one on
  bool has_second;
  float unit, scales[2];
  Y biases[2];
};
