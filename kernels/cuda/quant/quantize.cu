// Packs float32 values into GGUF blocks. A thread holds one group of 16 or 32 values in registers
// and searches for its least-squares scale. The neighbouring lanes of a block agree on d, and OR
// their bits into a copy of the block in shared memory, which is then stored in order.
// compile-check: quantize<Q2_K>
// compile-check: quantize<Q3_K>
// compile-check: quantize<Q4_K>
// compile-check: quantize<Q5_K>
// compile-check: quantize<Q6_K>
// compile-check: quantize<Q8_K>
// compile-check: quantize<Q8_0>
#include "../include/common.cuh"

constexpr int THREADS = 128;

INLINE float inverse(float v) { return fabsf(v) >= 0x1p-126f ? 1 / v : 0; }
INLINE float larger(float a, float b) { return fabsf(b) > fabsf(a) ? b : a; }

// Adding and taking away 1.5 · 2^23 rounds to nearest, at four times the rate of rintf.
INLINE float nearest(float v, int low, int high) {
  return __fadd_rn(fminf(fmaxf(v, low), high), 0x1.8p23f) - 0x1.8p23f;
}

// The largest magnitude among a block's lanes, with its sign. Negative wins a tie, in every lane.
template <int LANES> INLINE float block_peak(float v) {
  float least = v, greatest = v;
  for (int step = LANES / 2; step; step /= 2) {
    least = fminf(least, __shfl_xor_sync(ALL_LANES, least, step));
    greatest = fmaxf(greatest, __shfl_xor_sync(ALL_LANES, greatest, step));
  }
  return larger(least, greatest);
}

// value = step · code - minimum
struct Fit { float step, minimum; };

// Lets the range end up to 0.8 steps short of the last code or over it, refits a line to the codes
// that result, and keeps the least squared error. Only unsigned codes have a minimum.
template <int LOW, int HIGH, int N> INLINE Fit search(const float (&x)[N]) {
  constexpr float END = LOW ? LOW : HIGH;
  float floor = 0, extent = 0, total = 0, raised[N];
  if (LOW == 0)
    for (float value : x) floor = fminf(floor, value);
#pragma unroll
  for (int i = 0; i < N; i++) {
    raised[i] = x[i] - floor;
    extent = larger(extent, raised[i]);
    total += raised[i];
  }

  Fit best = {extent / END, -floor};
  float most = 0;
#pragma unroll 1
  for (int stretch = -2; stretch <= 2; stretch++) {
    float per_step = inverse(extent / (END + 0.4f * stretch)), c = 0, cc = 0, cx = 0;
    for (float value : raised) {
      float code = nearest(value * per_step, LOW, HIGH);
      c += code, cc += code * code, cx += code * value;
    }
    float shift = LOW ? 0 : fminf((cc * total - c * cx) * inverse(N * cc - c * c), -floor);
    float step = (cx - shift * c) * inverse(cc);
    // What the line takes off the sum of squares.
    float explained = step * (cx - shift * c) + shift * (2 * total - N * shift);
    if (explained > most) most = explained, best = {step, -(floor + shift)};
  }
  return best;
}

// A group's step or minimum, as a multiple of an f16 unit that its block shares.
struct Scale {
  Half unit;
  int multiple;
  INLINE float value() const { return to_float(unit) * multiple; }
};

template <int LOW, int HIGH, int LANES> INLINE Scale share_unit(float value) {
  Half unit = from_float<Half>(block_peak<LANES>(value) / (LOW ? LOW : HIGH));
  return {unit, int(nearest(value * inverse(to_float(unit)), LOW, HIGH))};
}

// Four codes to a word.
template <int N> struct Codes { u32 words[N / 4]; };

template <int LOW, int HIGH, int N>
INLINE Codes<N> choose_codes(const float (&x)[N], Fit fit, int offset) {
  Codes<N> codes = {};
  float per_step = inverse(fit.step);
#pragma unroll
  for (int i = 0; i < N; i++) {
    int code = int(nearest((x[i] + fit.minimum) * per_step, LOW, HIGH)) + offset;
    codes.words[i / 4] |= u32(code & 255) << i % 4 * 8;
  }
  return codes;
}

// A zeroed block in shared memory, as one of its groups sees it.
struct Block {
  u32* words;
  int group;

  INLINE void put(int byte, u32 bits, int shift = 0) const {
    atomicOr(words + byte / 4, bits << (byte % 4 * 8 + shift));
  }
  // For what every group of the block knows.
  INLINE void put_once(int byte, u32 bits) const {
    if (group == 0) put(byte, bits);
  }
  // WIDTH bits of each code, from bit FROM. Each RUN codes fill the next WIDTH bits of RUN bytes.
  template <int FROM, int WIDTH, int RUN, int N>
  INLINE void put_plane(int start, Codes<N> codes) const {
    constexpr u32 MASK = 0x01010101u * ((1 << WIDTH) - 1);
    int first = group * N, run = first / RUN;
    int byte = start + run / (8 / WIDTH) * RUN + first % RUN, shift = run % (8 / WIDTH) * WIDTH;
#pragma unroll
    for (int i = 0; i < N / 4; i++) put(byte + 4 * i, codes.words[i] >> FROM & MASK, shift);
  }
};

// A format's block has BYTES bytes and GROUPS groups of GROUP values. It is staged LEAD bytes into
// a word, so that its codes are aligned.
template <int BYTES_, int GROUPS_, int GROUP_, int LEAD_ = 0> struct Shape {
  static constexpr int BYTES = BYTES_, GROUPS = GROUPS_, GROUP = GROUP_, LEAD = LEAD_;
};

template <int N> struct Group {
  Scale scale, min;
  Codes<N> codes;
};

// The K types. Codes are chosen last, for the scales as stored, and are made unsigned.
template <int LOW, int HIGH, int LEAST_SCALE, int GREATEST_SCALE, int N>
INLINE Group<N> quantize_group(const float (&x)[N]) {
  Fit fit = search<LOW, HIGH>(x);
  Scale scale = share_unit<LEAST_SCALE, GREATEST_SCALE, 256 / N>(fit.step);
  Scale min = LOW ? Scale{} : share_unit<0, GREATEST_SCALE, 256 / N>(fit.minimum);
  return {scale, min, choose_codes<LOW, HIGH>(x, {scale.value(), min.value()}, -LOW)};
}

struct Q2_K : Shape<84, 16, 16> {
  static INLINE void pack(const float (&x)[GROUP], Block block) {
    auto [scale, min, codes] = quantize_group<0, 3, 0, 15>(x);
    block.put(block.group, scale.multiple | min.multiple << 4);
    block.put_plane<0, 2, 32>(16, codes);
    block.put_once(80, scale.unit.bits | u32(min.unit.bits) << 16);
  }
};

struct Q3_K : Shape<110, 16, 16> {
  static INLINE void pack(const float (&x)[GROUP], Block block) {
    auto [scale, min, codes] = quantize_group<-4, 3, -32, 31>(x);
    block.put_plane<2, 1, 32>(0, codes);
    block.put_plane<0, 2, 32>(32, codes);
    block.put(96 + block.group % 8, (scale.multiple + 32) & 15, block.group / 8 * 4);
    block.put(104 + block.group % 4, (scale.multiple + 32) >> 4, block.group / 4 * 2);
    block.put_once(108, scale.unit.bits);
  }
};

// The head of q4_K and q5_K. The last four groups keep their top bits in the first four's bytes.
INLINE void put_six_bit_scales(Block block, Scale scale, Scale min) {
  block.put_once(0, scale.unit.bits | u32(min.unit.bits) << 16);
  int byte = block.group % 4;
  if (block.group < 4) {
    block.put(4 + byte, scale.multiple);
    block.put(8 + byte, min.multiple);
  } else {
    block.put(4 + byte, scale.multiple >> 4, 6);
    block.put(8 + byte, min.multiple >> 4, 6);
    block.put(12 + byte, (scale.multiple & 15) | (min.multiple & 15) << 4);
  }
}

struct Q4_K : Shape<144, 8, 32> {
  static INLINE void pack(const float (&x)[GROUP], Block block) {
    auto [scale, min, codes] = quantize_group<0, 15, 0, 63>(x);
    put_six_bit_scales(block, scale, min);
    block.put_plane<0, 4, 32>(16, codes);
  }
};

struct Q5_K : Shape<176, 8, 32> {
  static INLINE void pack(const float (&x)[GROUP], Block block) {
    auto [scale, min, codes] = quantize_group<0, 31, 0, 63>(x);
    put_six_bit_scales(block, scale, min);
    block.put_plane<4, 1, 32>(16, codes);
    block.put_plane<0, 4, 32>(48, codes);
  }
};

struct Q6_K : Shape<210, 16, 16> {
  static INLINE void pack(const float (&x)[GROUP], Block block) {
    auto [scale, min, codes] = quantize_group<-32, 31, -128, 127>(x);
    block.put_plane<0, 4, 64>(0, codes);
    block.put_plane<4, 2, 32>(128, codes);
    block.put(192 + block.group, scale.multiple & 255);
    block.put_once(208, scale.unit.bits);
  }
};

// The 8-bit types need no search. Writes the codes at byte 4, and returns the step.
template <int GROUPS> INLINE float put_bytes(const float (&x)[16], Block block, Codes<16>& codes) {
  float peak = 0;
  for (float value : x) peak = fmaxf(peak, fabsf(value));
  float step = block_peak<GROUPS>(peak) / 127;
  codes = choose_codes<-127, 127>(x, {step, 0}, 0);
#pragma unroll
  for (int i = 0; i < 4; i++) block.words[1 + 4 * block.group + i] = codes.words[i];
  return step;
}

struct Q8_K : Shape<292, 16, 16> {
  static INLINE void pack(const float (&x)[GROUP], Block block) {
    Codes<GROUP> codes;
    block.put_once(0, __float_as_uint(put_bytes<GROUPS>(x, block, codes)));
    int sum = 0;
    for (u32 word : codes.words) sum = __dp4a(int(word), 0x01010101, sum);
    block.put(260 + 2 * block.group, sum & 0xffff);
  }
};

struct Q8_0 : Shape<34, 2, 16, 2> {
  static INLINE void pack(const float (&x)[GROUP], Block block) {
    Codes<GROUP> codes;
    block.put_once(LEAD, from_float<Half>(put_bytes<GROUPS>(x, block, codes)).bits);
  }
};

// x: [blocks, GROUPS · GROUP]; q: [blocks, BYTES]
template <class Format>
__global__ void __launch_bounds__(THREADS) quantize(const float* x, u16* q, i64 blocks) {
  constexpr int BLOCKS = THREADS / Format::GROUPS, HALVES = Format::BYTES / 2;
  constexpr int WORDS = (Format::LEAD + Format::BYTES + 3) / 4;
  __shared__ u32 staged[BLOCKS * WORDS];
  for (int i = threadIdx.x; i < BLOCKS * WORDS; i += THREADS) staged[i] = 0;

  // Threads past the end quantize zeros, since their neighbours shuffle with them.
  i64 first = i64(blockIdx.x) * BLOCKS;
  int count = min(i64(BLOCKS), blocks - first), mine = threadIdx.x / Format::GROUPS;
  float values[Format::GROUP] = {};
  if (mine < count) {
    i64 index = first * Format::GROUPS + threadIdx.x;
    auto group = load_vector<Format::GROUP>(x + index * Format::GROUP);
#pragma unroll
    for (int i = 0; i < Format::GROUP; i++) values[i] = group.at[i];
  }
  __syncthreads();
  Format::pack(values, {staged + mine * WORDS, int(threadIdx.x % Format::GROUPS)});
  __syncthreads();

  const u16* halves = reinterpret_cast<const u16*>(staged) + Format::LEAD / 2;
  for (int i = threadIdx.x; i < count * HALVES; i += THREADS)
    q[first * HALVES + i] = halves[i / HALVES * 2 * WORDS + i % HALVES];
}
