// RMSNorm in float32, with faults to plant. Fault::none is right.

enum class Fault {
  none,
  skips_tail, skips_last_row, accumulates, keeps_maximum,
  stores_whole_vectors, stores_before_start, stores_spare_row, stores_spare_partial,
  masks_tail_by_zero, masks_head_by_zero, prefetches_next_row, prefetches_weight,
  peeks_past_scratch,
  normalizes_x_too, folds_scale_into_weight,
  no_barrier, sums_with_atomics, rarely_no_barrier,
  adds_to_partials, never_resets_counter, counts_epochs,
  waits_for_itself, wild_pointer, misaligned_load,
  order_by_row, stores_spare_row_at_7, wild_pointer_at_7, never_joins,
  dense_x, stride_of_x_for_y, clears_padding, vectors_always, vectors_if_x_aligned, parks_in_y,
  int_index, unsigned_byte_offset, rows_in_grid_y, shares_slots_past_8192,
};

struct Arguments {
  float *x, *weight, *y;
  float* partials;     // [rows, gridDim.y]
  unsigned* arrivals;  // [rows]
  long long rows, n, x_stride, y_stride, epoch;
  double eps;
};

__device__ unsigned launches;
__device__ volatile float sink;

__device__ void dawdle(long long cycles) {
  for (long long start = clock64(); clock64() - start < cycles;) {}
}

template <Fault F>
__device__ float block_sum(float value, bool barrier = true) {
  __shared__ volatile float sums[32];
  __shared__ float total;
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  if (lane == 0) sums[warp] = total = 0;
  __syncthreads();
  for (int step = 16; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
  // Warps that arrive in any order make a race show on every GPU.
  if (F == Fault::sums_with_atomics) dawdle((unsigned(clock()) * 2654435761u) >> 20);
  if (!barrier && warp == 1) dawdle(20000);
  if (lane == 0) sums[warp] = value;
  if (lane == 0 && F == Fault::sums_with_atomics) atomicAdd(&total, value);
  if (barrier) __syncthreads();
  float sum = 0;
  for (int i = 0; i < blockDim.x / 32; i++) sum += sums[i];
  return F == Fault::sums_with_atomics ? total : sum;
}

template <Fault F>
__device__ float* row_of(float* base, long long row, long long stride) {
  if (F == Fault::int_index) return base + int(row * stride);
  if (F == Fault::unsigned_byte_offset) return base + unsigned(4 * row * stride) / 4;
  return base + row * stride;
}

// A block for each row.
template <Fault F>
__global__ void whole_rows(Arguments a) {
  long long row = F == Fault::rows_in_grid_y ? blockIdx.y : blockIdx.x;
  int n = a.n, first = threadIdx.x, step = blockDim.x, padded = (n + 3) / 4 * 4;
  float* x = row_of<F>(a.x, row, F == Fault::dense_x ? n : a.x_stride);
  float* y = row_of<F>(a.y, row, F == Fault::stride_of_x_for_y ? a.x_stride : a.y_stride);
  bool last = row == a.rows - 1;
  bool spare_row =
      F == Fault::stores_spare_row || (F == Fault::stores_spare_row_at_7 && a.rows == 7);

  if (F == Fault::skips_last_row && last) return;
  if (F == Fault::waits_for_itself) while (sink == 0) {}
  if (F == Fault::never_joins) dawdle(1000000);
  if (F == Fault::wild_pointer || (F == Fault::wild_pointer_at_7 && a.rows == 7)) x += 1ll << 40;
  if (F == Fault::misaligned_load) sink = *(double*)(a.x + 1 + 2 * first);
  if (F == Fault::prefetches_next_row) sink = x[a.x_stride + first];
  if (F == Fault::prefetches_weight) sink = a.weight[n + first];
  if (F == Fault::parks_in_y) {
    for (int i = first; i < n; i += step) y[i] = x[i] * a.weight[i];
  }

  float squares = 0;
  int start = F == Fault::order_by_row ? (first + 5 * row) % step : first;
  for (int i = start; i < n; i += step) squares += x[i] * x[i];
  if (F == Fault::masks_tail_by_zero && n + first < padded) squares += 0 * x[n + first];
  if (F == Fault::masks_head_by_zero) squares += 0 * x[-1];
  bool rare = F == Fault::rarely_no_barrier && row == 0 && __syncthreads_or(
      first == 0 && atomicAdd(&launches, 1) == 40);
  float scale = rsqrtf(block_sum<F>(squares, F != Fault::no_barrier && !rare) / n + float(a.eps));

  bool x_aligned = size_t(x) % 16 == 0;
  if (F == Fault::vectors_always || (F == Fault::vectors_if_x_aligned && x_aligned)) {
    for (int i = first; i < n / 4; i += step) {
      float4 v = ((float4*)x)[i], w = ((float4*)a.weight)[i];
      __stcg((float4*)y + i,
             {v.x * scale * w.x, v.y * scale * w.y, v.z * scale * w.z, v.w * scale * w.w});
    }
    return;
  }
  for (int i = first; i < (F == Fault::skips_tail ? n / 4 * 4 : n); i += step) {
    float value = F == Fault::parks_in_y ? y[i] * scale : x[i] * scale * a.weight[i];
    if (F == Fault::accumulates) value += y[i];
    if (F == Fault::keeps_maximum) value = fmaxf(value, y[i]);
    y[i] = value;
    if (F == Fault::normalizes_x_too) x[i] *= scale;
    if (F == Fault::folds_scale_into_weight && last) a.weight[i] *= scale;
    if (spare_row && last) y[a.y_stride + i] = value;
  }
  if (F == Fault::stores_whole_vectors && last && n + first < padded) y[n + first] = 0;
  if (F == Fault::stores_before_start && row == 0) y[-1] = 0;
  if (F == Fault::clears_padding && n + first < a.y_stride) y[n + first] = 0;
}

// gridDim.y blocks share a row, and the last to arrive finishes it.
template <Fault F>
__global__ void split_rows(Arguments a) {
  long long row = blockIdx.x, slot = F == Fault::shares_slots_past_8192 ? row % 8192 : row;
  int n = a.n, splits = gridDim.y;
  const float* x = a.x + row * a.x_stride;
  volatile float* partials = a.partials + slot * splits;

  float squares = 0;
  for (int i = blockIdx.y * blockDim.x + threadIdx.x; i < n; i += splits * blockDim.x)
    squares += x[i] * x[i];
  squares = block_sum<F>(squares);
  bool finishes = false;
  if (threadIdx.x == 0) {
    partials[blockIdx.y] = squares + (F == Fault::adds_to_partials ? partials[blockIdx.y] : 0);
    if (F == Fault::stores_spare_partial) a.partials[a.rows * splits] = 0;
    if (F == Fault::peeks_past_scratch) sink = a.partials[a.rows * splits + 64];
    __threadfence();
    unsigned before = F == Fault::counts_epochs ? a.epoch * splits : 0;
    finishes = atomicAdd(a.arrivals + row, 1) == before + splits - 1;
    bool resets = F != Fault::never_resets_counter && F != Fault::counts_epochs;
    if (finishes && resets) a.arrivals[row] = 0;
    __threadfence();
  }
  if (!__syncthreads_or(finishes)) return;

  float sum = 0;
  for (int i = 0; i < splits; i++) sum += partials[i];
  float scale = rsqrtf(sum / n + float(a.eps));
  for (int i = threadIdx.x; i < n; i += blockDim.x)
    a.y[row * a.y_stride + i] = x[i] * scale * a.weight[i];
}
