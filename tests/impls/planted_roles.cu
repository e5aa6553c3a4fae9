// The operations of tests/stateful.py: a block for each sequence or row, with a stride loop.

// Element `place * size` of a pool. BITS picks the fault: 31 is an int, 30 an unsigned byte offset.
template <int BITS>
__device__ float* at(float* pool, long long place, long long size) {
  if (BITS == 31) return pool + (int)(place * size);
  if (BITS == 30) return (float*)((char*)pool + (unsigned)(place * size * 4));
  return pool + place * size;
}

template <int BITS>
__global__ void scan(float* x, float* weight, int* offsets, int* slots, float* state, float* y,
                     long long n) {
  int b = blockIdx.x;
  if (slots[b] < 0 || offsets[b] == offsets[b + 1]) return;
  for (int i = threadIdx.x; i < n; i += blockDim.x) {
    float* carried = at<BITS>(state, slots[b], n) + i;
    for (long long t = offsets[b]; t < offsets[b + 1]; t++)
      y[t * n + i] = *carried += x[t * n + i] * weight[i];
  }
}

template <int BITS>
__global__ void append(float* k, long long* slots, float* cache, long long n) {
  if (slots[blockIdx.x] < 0) return;
  for (int i = threadIdx.x; i < n; i += blockDim.x)
    at<BITS>(cache, slots[blockIdx.x], n)[i] = k[blockIdx.x * n + i];
}

template <int BITS>
__global__ void lookup(float* q, int* table, float* cache, float* y, long long n) {
  for (int i = threadIdx.x; i < n; i += blockDim.x) {
    float sum = q[blockIdx.x * n + i];
    for (int j = 0; j < 8; j++) sum += at<BITS>(cache, table[blockIdx.x * 2 + j / 4], 4 * n)[j % 4 * n + i];
    y[blockIdx.x * n + i] = sum;
  }
}
