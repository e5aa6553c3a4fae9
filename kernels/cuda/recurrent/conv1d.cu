// The causal convolution. A thread takes a run of tokens in a few channels.
//
// Only the thread that has a sequence's first token touches its state. It therefore also takes the
// other tokens that read the state, even where those lie in the next thread's run.
//
// compile-check: convolve_vectors<BFloat16, 4>
// compile-check: convolve_vectors<float, 2>
// compile-check: convolve_sequences<BFloat16, 4>
// compile-check: convolve_any<Half>
#include "../include/fast_math.cuh"
#include "../include/packed.cuh"

template <class T> struct Convolution {
  const T *x, *weight, *bias;  // [tokens, channels], [channels, width], and [channels] or null
  const int *offsets, *slots;
  T *state, *y;  // [slots, channels, width - 1], [tokens, channels]
  int tokens, sequences, channels, width, run, silu;

  INLINE float activated(float sum) const {
    // Without silu the power is 0. A branch would keep tokens from overlapping.
    return sum * fast_reciprocal(1 + fast_exp2(silu ? sum * -LOG2_E : -128));
  }

  // Gives this thread's first channel, of N, and its first token.
  template <int N> INLINE bool place(int& channel, int& first) const {
    u32 across = (channels / N + blockDim.x - 1) / blockDim.x;
    channel = (blockIdx.x % across * blockDim.x + threadIdx.x) * N;
    first = blockIdx.x / across * run;
    return channel < channels;
  }

  // Calls take(from, to, start, end, slot) for this run's part of each sequence.
  template <class Take> INLINE void for_each_part(int first, Take take) const {
    int last = first + min(run, tokens - first);
    int sequence = min(int((first + 0.5f) * __fdividef(sequences, tokens)), sequences - 1);
    int start = offsets[sequence], end = offsets[sequence + 1], slot = slots[sequence];
    if (start > first || end <= first) {  // the guess holds where all are equally long
      sequence = 0;
      for (int high = sequences - 1; sequence < high;) {
        int middle = (sequence + high) / 2;
        offsets[middle + 1] > first ? high = middle : sequence = middle + 1;
      }
      start = offsets[sequence], end = offsets[sequence + 1], slot = slots[sequence];
    }
    while (start < last) {
      int past_state = start + min(width - 1, end - start);
      int from = start >= first ? start : max(first, past_state);
      int to = min(end, start >= first ? max(last, past_state) : last);
      if (slot >= 0 && from < to) take(from, to, start, end, slot);
      if (end >= last || ++sequence == sequences) break;
      start = end, end = offsets[sequence + 1], slot = slots[sequence];
    }
  }
};

// COUNT values for each of N channels, which move as COUNT vectors.
template <class T, int N, int COUNT> struct alignas(sizeof(T) * N) PerChannel {
  T at[N][COUNT];
};

// For channels that fill whole vectors of 8 bytes.
template <class T, int W>
__global__ void __launch_bounds__(128, 6) convolve_vectors(Convolution<T> c) {
  constexpr int N = 8 / sizeof(T), AHEAD = 4;
  using Row = Packed<T, N>;
  int channel, first;
  let_next_kernel_start();
  if (!c.template place<N>(channel, first)) return;
  wait_for_previous_kernel();
  auto taps = reinterpret_cast<const PerChannel<T, N, W>*>(c.weight)[channel / N];
  auto bias = unpack(c.bias ? load_packed<N>(c.bias + channel) : Row{});
  auto x_at = [&](int token) { return c.x + i64(token) * c.channels + channel; };

  c.for_each_part(first, [&](int from, int to, int start, int end, int slot) {
    Row next[AHEAD] = {};
    const T* x = x_at(from);
    auto fetch = [&](Row& row, bool is_there) {
      if (is_there) row = load_packed<N>(x);
      x += c.channels;
    };
#pragma unroll
    for (int a = 0; a < AHEAD; ++a) fetch(next[a], a < to - from);
    float past[W - 1][N];
    if (from == start) {
      auto own = reinterpret_cast<PerChannel<T, N, W - 1>*>(c.state) +
                 (i64(slot) * c.channels + channel) / N;
      auto held = *own;
#pragma unroll
      for (int j = 0; j < W - 1; ++j) {
        int token = end - (W - 1) + j;
        auto latest = load_vector<N>(x_at(max(token, start)));
#pragma unroll
        for (int i = 0; i < N; ++i) {
          T* column = held.at[i];
          past[j][i] = to_float(column[j]);
          column[j] = latest.at[i];
#pragma unroll
          for (int later = j + 1; later < W - 1; ++later)
            if (later - j == end - start) column[j] = column[later];
        }
      }
      *own = held;
    } else {
#pragma unroll
      for (int j = 0; j < W - 1; ++j) {
        auto row = load_vector<N>(x_at(from - (W - 1) + j));
#pragma unroll
        for (int i = 0; i < N; ++i) past[j][i] = to_float(row.at[i]);
      }
    }
    T* y = c.y + i64(from) * c.channels + channel;
    auto step = [&](Vector<float, N> row) {
      Vector<float, N> sums;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        float now = row.at[i], sum = bias.at[i];
#pragma unroll
        for (int j = 0; j < W - 1; ++j) {
          sum = fmaf(to_float(taps.at[i][j]), past[j][i], sum);
          past[j][i] = j < W - 2 ? past[j + (j < W - 2)][i] : now;
        }
        sums.at[i] = c.activated(fmaf(to_float(taps.at[i][W - 1]), now, sum));
      }
      store_packed(y, pack<T>(sums));
      y += c.channels;
    };
    // Whole groups have no branch, so that their tokens overlap.
    for (; to - from >= AHEAD; from += AHEAD)
#pragma unroll
      for (int a = 0; a < AHEAD; ++a) {
        auto row = unpack(next[a]);
        fetch(next[a], a + AHEAD < to - from);
        step(row);
      }
#pragma unroll
    for (int a = 0; a < AHEAD - 1; ++a)
      if (a < to - from) step(unpack(next[a]));
  });
}

// For decoding, where the wait for each load counts. A thread takes all of one sequence's tokens.
template <class T, int W>
__global__ void __launch_bounds__(128) convolve_sequences(Convolution<T> c) {
  constexpr int N = 8 / sizeof(T);
  const u32 vector = blockIdx.y * blockDim.x + threadIdx.x, vectors = u32(c.channels) / N;
  let_next_kernel_start();
  if (vector >= vectors) return;
  wait_for_previous_kernel();
  const int start = c.offsets[blockIdx.x], end = c.offsets[blockIdx.x + 1];
  const int slot = c.slots[blockIdx.x];
  const auto taps = reinterpret_cast<const PerChannel<T, N, W>*>(c.weight)[vector];
  const auto bias = c.bias ? load_vector<N>(c.bias + N * vector) : Vector<T, N>{};
  auto* own = reinterpret_cast<PerChannel<T, N, W - 1>*>(c.state) + i64(slot) * vectors + vector;
  if (slot < 0 || start == end) return;
  i64 at = i64(start) * vectors + vector;
  auto now = load_vector<N>(c.x + N * at);
  auto past = *own;
#pragma unroll 1
  for (int token = start;; now = load_vector<N>(c.x + N * (at += vectors))) {
    Vector<float, N> sums;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      float sum = to_float(bias.at[i]);
#pragma unroll
      for (int j = 0; j < W; ++j) {
        const T input = j < W - 1 ? past.at[i][j % (W - 1)] : now.at[i];
        sum = fmaf(to_float(taps.at[i][j]), to_float(input), sum);
        if (j) past.at[i][j - (j > 0)] = input;
      }
      sums.at[i] = c.activated(sum);
    }
    store_packed(c.y + N * at, pack<T>(sums));
    if (++token == end) break;
  }
  *own = past;
}

// For any number of channels and any width.
template <class T> __global__ void __launch_bounds__(128) convolve_any(Convolution<T> c) {
  int channel, first;
  let_next_kernel_start();
  if (!c.template place<1>(channel, first)) return;
  wait_for_previous_kernel();
  c.for_each_part(first, [&](int from, int to, int start, int end, int slot) {
    int past = c.width - 1;
    T* own = c.state + (i64(slot) * c.channels + channel) * past;
    const T* taps = c.weight + i64(channel) * c.width;
    auto input = [&](int token) {
      return token < start ? own[token - start + past] : c.x[i64(token) * c.channels + channel];
    };
    for (int token = from; token < to; ++token) {
      float sum = c.bias ? to_float(c.bias[channel]) : 0;
      for (int j = 0; j <= past; ++j)
        sum = fmaf(to_float(taps[j]), to_float(input(token - past + j)), sum);
      c.y[i64(token) * c.channels + channel] = from_float<T>(c.activated(sum));
    }
    if (from == start)
      for (int j = 0; j < past; ++j) own[j] = input(end - past + j);
  });
}
