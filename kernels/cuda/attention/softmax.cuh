// The online softmax of a warp's 16 rows, on tensor-core fragments. A lane has two rows, lane / 4
// and 8 more: element i of a fragment is in its row i / 2 % 2, column_of(i) past its first column.
#pragma once
#include "../include/products16.cuh"
#include "scores.cuh"

constexpr int column_of(int element) { return element / 4 * 8 + element % 2; }

// The peak is raised only by more than this, which spares most rescaling. Weights then reach 16.
constexpr float TOLERATED_RISE = 4;

// The most that a lane's weights of one step may add up to, if no maximum is taken. f16 holds it.
[[maybe_unused]] constexpr float TOLERATED_SUM = 1024;

// A number for each of a lane's rows.
struct alignas(8) Factors {
  float of[2];
};

// Without TAKES_MASK, p.mask must be null: its loads need registers that a kernel may not have.
template <class T, bool TAKES_MASK> struct Softmax {
  int q_row[2];
  Keys seen[2];
  float scale, peak[2], sum[2];

  INLINE Softmax(const Problem& p, const Work& w, int first_row, float scale) : scale(scale) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      int row = first_row + lane_index() / 4 + 8 * r;
      q_row[r] = w.q_row(p, row);
      seen[r] = w.seen_by(p, row);
      peak[r] = minus_infinity();
      sum[r] = 0;
    }
  }

  // Caps and masks q·k for the keys from `key` on. Times the result, those are then the scores.
  template <int N> INLINE float prepare(const Problem& p, float (&s)[N], int key) const {
    float unit = scale * LOG2_E;  // a plain, positive scale waits for the exponent's fma
    if (p.softcap != 0 || (TAKES_MASK && p.mask) || !(unit > 0))
      adjust(p, s, own_first(key)), unit = 1;
    if (__any_sync(ALL_LANES, key < seen[1].first || key + 2 * N > seen[0].end)) {
      hide<true>(s, own_first(key));
      if (__any_sync(ALL_LANES, key < seen[1].first)) hide<false>(s, own_first(key));
    }
    return unit;
  }

  // Turns what was prepared into weights. Earlier sums must shrink by the result.
  template <int N> INLINE Factors weigh(float (&s)[N], float unit) {
    Factors shrink;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float even = s[2 * r], odd = s[2 * r + 1];
#pragma unroll
      for (int i = 4 + 2 * r; i < N; i += 4) even = fmaxf(even, s[i]), odd = fmaxf(odd, s[i + 1]);
      float top = fmaxf(even, odd);
      top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 1));
      top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 2));
      top = __fmul_rn(top, unit);
      if (!(top > peak[r] + TOLERATED_RISE)) top = peak[r];
      shrink.of[r] = fast_exp2(peak[r] - baseline(top));
      peak[r] = top;
      sum[r] *= shrink.of[r];
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      s[i] = fast_exp2(fmaf(s[i], unit, -baseline(peak[i / 2 % 2])));
      sum[i / 2 % 2] += s[i];
    }
    return shrink;
  }

  // As weigh() and round_weights(), but under the peak as it stands, so that the powers need not
  // wait for a maximum. False if that made some too large: then the step still has to be weighed.
  template <int N>
  INLINE bool try_weighing(u32 (&weights)[N / 8][4], const float (&s)[N], float unit) {
    float added[2] = {};
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const float low = fast_exp2(fmaf(s[2 * i], unit, -peak[i % 2]));
      const float high = fast_exp2(fmaf(s[2 * i + 1], unit, -peak[i % 2]));
      added[i % 2] += low + high;
      weights[i / 4][i % 4] = pack<T>(low, high);
    }
    // Under a peak of -inf, the weights are infinite or NaN.
    if (!__all_sync(ALL_LANES, added[0] + added[1] <= TOLERATED_SUM)) return false;
    sum[0] += added[0], sum[1] += added[1];
    return true;
  }

  INLINE Factors finish(const Problem& p, int split, float v_scale, bool writes_lse) {
    Factors factors;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float total = sum[r] + __shfl_xor_sync(ALL_LANES, sum[r], 1);
      total += __shfl_xor_sync(ALL_LANES, total, 2);
      bool writes = writes_lse && threadIdx.x % 4 == 0;
      factors.of[r] = finish_row(p, split, q_row[r], peak[r], total, v_scale, writes);
    }
    return factors;
  }

 private:
  // Opaque, or the compiler keeps a register for every column.
  static INLINE int own_first(int key) {
    key += 2 * (threadIdx.x % 4);
    asm volatile("" : "+r"(key));
    return key;
  }

  template <int N> INLINE void adjust(const Problem& p, float (&s)[N], int key) const {
    if (p.softcap != 0) {
      // tanh x = 1 - 2 / (e^2x + 1). The hardware's own has only 11 good bits.
      float inner = __fdividef(2 * LOG2_E * scale, p.softcap), cap = p.softcap * LOG2_E;
#pragma unroll
      for (float& score : s) score = fmaf(__fdividef(-2, fast_exp2(score * inner) + 1), cap, cap);
    } else {
#pragma unroll
      for (float& score : s) score *= scale * LOG2_E;
    }
    if (!TAKES_MASK || !p.mask) return;
    const T* masks[2] = {mask_of<T>(p, q_row[0]) + key, mask_of<T>(p, q_row[1]) + key};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      bool exists = column_of(i) < p.mask_pitch - key;
      s[i] = with_mask(s[i], exists ? masks[i / 2 % 2][column_of(i)] : T{});
    }
  }

  // The keys after those that a row sees, or before them.
  template <bool AFTER, int N> INLINE void hide(float (&s)[N], int key) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      Keys own = seen[i / 2 % 2];
      if (AFTER ? column_of(i) >= own.end - key : column_of(i) < own.first - key)
        s[i] = minus_infinity();
    }
  }
};

// Weights as the left operands of a product, 16 keys each.
template <class T, int N> INLINE void round_weights(u32 (&weights)[N / 8][4], const float (&s)[N]) {
#pragma unroll
  for (int i = 0; i < N / 2; ++i) weights[i / 4][i % 4] = pack<T>(s[2 * i], s[2 * i + 1]);
}

template <int N> INLINE void rescale(float (&sums)[N], Factors shrink) {
  if (__all_sync(ALL_LANES, shrink.of[0] == 1 && shrink.of[1] == 1)) return;
#pragma unroll
  for (int i = 0; i < N; ++i) sums[i] *= shrink.of[i / 2 % 2];
}

// Lane i of a quad gets the i-th word of each of its four lanes.
INLINE uint4 transposed_in_quad(u32 (&words)[4]) {
#pragma unroll
  for (int step = 1; step <= 2; step *= 2) {
    const bool is_upper = threadIdx.x & step;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & step) continue;
      u32 other = __shfl_xor_sync(ALL_LANES, is_upper ? words[i] : words[i + step], step);
      words[i] = is_upper ? other : words[i];
      words[i + step] = is_upper ? words[i + step] : other;
    }
  }
  return {words[0], words[1], words[2], words[3]};
}

// Stores the columns from `first` on. INTERLEAVED: of each 16, a fragment has the even ones first.
template <class T, bool INTERLEAVED = false, int N>
INLINE void store_rows(const Problem& p, int split, const int (&q_row)[2], int first,
                       const float (&sums)[N], Factors factors) {
  const int member = threadIdx.x % 4;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    T* row = static_cast<T*>(p.out) + out_row(p, split, q_row[r]) * u32(p.value_dim) + first;
    const int columns = q_row[r] < 0 ? 0 : p.value_dim - first;
    auto pair = [&](int low, int high) {
      return pack<T>(sums[low + 2 * r] * factors.of[r], sums[high + 2 * r] * factors.of[r]);
    };
    if constexpr (INTERLEAVED) {
#pragma unroll
      for (int i = 0; i < N; i += 8)
        if (2 * i < columns)
          reinterpret_cast<uint2*>(row + 2 * i)[member] = {pair(i, i + 4), pair(i + 1, i + 5)};
    } else if constexpr (N % 16 == 0) {  // whole sectors
#pragma unroll
      for (int i = 0; i < N; i += 16) {
        u32 words[4] = {pair(i, i + 1), pair(i + 4, i + 5), pair(i + 8, i + 9),
                        pair(i + 12, i + 13)};
        uint4 eight = transposed_in_quad(words);
        if (2 * i + 8 * member < columns) reinterpret_cast<uint4*>(row + 2 * i)[member] = eight;
      }
    } else {
#pragma unroll
      for (int i = 0; i < N; i += 4)
        if (2 * i < columns) reinterpret_cast<u32*>(row + 2 * i)[member] = pair(i, i + 1);
    }
  }
}
