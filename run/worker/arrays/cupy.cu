// What the guards run on the device. CuPy's own kernels for this take seconds each to compile.

constexpr int MOST_AXES = 6;
constexpr int SEGMENT = 256;  // words of one row that a warp takes at a time

// An array and its tile. Both have a contiguous last axis, measured in words; strides are in bytes.
struct Pair {
  long long array, tile, word_bytes, axes;
  struct {
    long long size, period, array_stride, tile_stride;
  } axis[MOST_AXES];
};

template <class Word>
__device__ bool differ(Word a, Word b) { return a != b; }
__device__ bool differ(uint4 a, uint4 b) {
  return a.x != b.x || a.y != b.y || a.z != b.z || a.w != b.w;
}

template <class Word>
__device__ void walk(const Pair& pair, long long segments, int* unequal) {
  long long size = pair.axis[pair.axes - 1].size, period = pair.axis[pair.axes - 1].period;
  long long segments_a_row = (size + SEGMENT - 1) / SEGMENT;
  long long warp = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
  long long warps = gridDim.x * blockDim.x / 32;
  for (long long segment = warp; segment < segments; segment += warps) {
    long long row = segment / segments_a_row, array = pair.array, tile = pair.tile;
    for (int axis = pair.axes - 2; axis >= 0; axis--) {
      long long index = row % pair.axis[axis].size;
      row /= pair.axis[axis].size;
      array += index * pair.axis[axis].array_stride;
      tile += index % pair.axis[axis].period * pair.axis[axis].tile_stride;
    }
    long long first = segment % segments_a_row * SEGMENT, end = min(first + SEGMENT, size);
    long long i = first + threadIdx.x % 32;
    for (long long in_tile = i; i < end; i += 32, in_tile += 32) {
      if (in_tile >= period) in_tile %= period;
      Word word = ((const Word*)tile)[in_tile];
      if (!unequal) ((Word*)array)[i] = word;
      else if (differ(((const Word*)array)[i], word)) *unequal = 1;
    }
  }
}

// Fills the array with repeats of the tile. Given `unequal`, it only says whether they differ.
extern "C" __global__ void repeat(Pair pair, long long segments, int* unequal) {
  if (pair.word_bytes == 16) walk<uint4>(pair, segments, unequal);
  else if (pair.word_bytes == 4) walk<unsigned>(pair, segments, unequal);
  else walk<unsigned char>(pair, segments, unequal);
}

// The counter may go back while other processes have the GPU, so only its steps forward count.
extern "C" __global__ void stall(long long cycles) {
  for (long long last = clock64(), now; cycles > 0; last = now)
    cycles -= max((now = clock64()) - last, 0ll);
}
