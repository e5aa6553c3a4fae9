// The causal convolution. A thread takes a run of tokens in a few channels.
//
// Only the thread that has a sequence's first token touches its state. It therefore also takes the
// other tokens that read the state, even where those lie in the next thread's run.
//
// compile-check: convolve_vectors<BFloat16, 4>
// compile-check: convolve_vectors<float, 2>
// compile-check: convolve_sequences<BFloat16, 4, 4>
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

// COUNT values for each of N channels, which move in vectors of V.
template <class T, int N, int COUNT, int V = N> struct alignas(Vector<T, V>) PerChannel {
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

// A decoding thread's N channels, which are number `vector` of a row's vectors.
template <class T, int W, int N> struct Channels {
  using Row = Packed<T, N>;
  template <int COUNT> using Widest = PerChannel<T, N, COUNT, N * (COUNT & -COUNT)>;
  using Past = Widest<W - 1>;
  const Convolution<T>& c;
  u32 vector, vectors = u32(c.channels) / N;
  Widest<W> taps = reinterpret_cast<const Widest<W>*>(c.weight)[vector];
  Row bias = c.bias ? load_packed<N>(c.bias + N * vector) : Row{};

  INLINE u64 place(u32 row) const { return u64(row) * vectors + vector; }
  INLINE const Row& x(int token) const { return reinterpret_cast<const Row*>(c.x)[place(token)]; }
  INLINE Row& y(int token) const { return reinterpret_cast<Row*>(c.y)[place(token)]; }
  INLINE Past& state(int slot) const { return reinterpret_cast<Past*>(c.state)[place(slot)]; }

  // input(i, j) is what tap j of channel i multiplies.
  template <class Input> INLINE Row convolved(Input input) const {
    Vector<float, N> sums = unpack(bias);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      float& sum = sums.at[i];
#pragma unroll
      for (int j = 0; j < W; ++j) sum = fmaf(to_float(taps.at[i][j]), input(i, j), sum);
      sum = c.activated(sum);
    }
    return pack<T>(sums);
  }

  // Takes at least one token, AHEAD loads at a time, and moves each into `past`.
  template <int AHEAD> INLINE void convolve(Past& past, int from, int to) const {
    Row rows[AHEAD];
    auto load = [&] {
#pragma unroll
      for (int a = 0; a < AHEAD; ++a) rows[a] = x(a ? from + min(a, to - 1 - from) : from);
    };
    load();
#pragma unroll 1
    for (;; load())
#pragma unroll
      for (int a = 0; a < AHEAD; ++a) {
        Vector<T, N> row;
        memcpy(&row, rows + a, sizeof row);
        y(from) = convolved([&](int i, int j) {
          return to_float(j < W - 1 ? past.at[i][j % (W - 1)] : row.at[i]);
        });
#pragma unroll
        for (int i = 0; i < N; ++i) {
#pragma unroll
          for (int j = 1; j < W - 1; ++j) past.at[i][j - 1] = past.at[i][j];
          past.at[i][W - 2] = row.at[i];
        }
        if (++from == to) return;
      }
  }
};

// For decoding, where the wait for each load counts. A thread takes all of one sequence's tokens,
// in 4 bytes of channels.
template <class T, int W, int AHEAD>
__global__ void __launch_bounds__(256, 1) convolve_sequences(Convolution<T> c) {
  constexpr int N = 4 / sizeof(T);
  const u32 vector = blockIdx.y * blockDim.x + threadIdx.x;
  const int sequence = blockIdx.x;
  const int start = c.offsets[sequence], end = c.offsets[sequence + 1], slot = c.slots[sequence];
  if ((slot < 0) | (start == end) | (vector >= u32(c.channels) / N)) return;
  const Channels<T, W, N> own = {c, vector};
  auto past = own.state(slot);
  own.template convolve<AHEAD>(past, start, end);
  own.state(slot) = past;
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
