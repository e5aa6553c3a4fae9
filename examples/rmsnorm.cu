// RMSNorm in float32, with one block of 256 threads for each row.
// rmsnorm_cupy.py launches it from Python, and rmsnorm_program.cu from a program.

extern "C" __global__ void rmsnorm(const float* x, const float* weight, float* y, int n, float eps) {
  __shared__ float warp_sums[8];
  x += (size_t)blockIdx.x * n;
  y += (size_t)blockIdx.x * n;

  float sum = 0;
  for (int i = threadIdx.x; i < n; i += 256) sum += x[i] * x[i];
  for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
  if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = sum;
  __syncthreads();
  sum = 0;
  for (int warp = 0; warp < 8; warp++) sum += warp_sums[warp];

  float rstd = rsqrtf(sum / n + eps);
  for (int i = threadIdx.x; i < n; i += 256) y[i] = x[i] * rstd * weight[i];
}
