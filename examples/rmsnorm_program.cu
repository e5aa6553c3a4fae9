// The kernel of rmsnorm.cu in a CUDA program.
//
//     gate header -o kernelgate.h
//     nvcc -arch=native -I. examples/rmsnorm_program.cu -o rmsnorm
//     gate run vectors/rmsnorm.h5 --promise batch_invariant -- ./rmsnorm

#include "kernelgate.h"
#include "rmsnorm.cu"

static void check(cudaError_t status) {
  if (status != cudaSuccess) kg_abort("%s", cudaGetErrorString(status));
}

// Each tensor goes to the device and back with its canaries, so that stray writes are seen there.
static float* upload(const kg_tensor* t) {
  char* copy;
  check(cudaMalloc(&copy, t->bytes + 2 * KG_BAND));
  check(cudaMemcpy(copy, (char*)t->data - KG_BAND, t->bytes + 2 * KG_BAND, cudaMemcpyDefault));
  return (float*)(copy + KG_BAND);
}

static void download(const kg_tensor* t, float* data) {
  char* copy = (char*)data - KG_BAND;
  check(cudaMemcpy((char*)t->data - KG_BAND, copy, t->bytes + 2 * KG_BAND, cudaMemcpyDefault));
  check(cudaFree(copy));
}

static const char* run(const kg_case* c) {
  const kg_tensor *x = kg_get(c, "x"), *weight = kg_get(c, "weight"), *y = kg_get(c, "y");
  if (!kg_is(x, "f32")) return "float32 only";
  float *d_x = upload(x), *d_weight = upload(weight), *d_y = upload(y);
  rmsnorm<<<x->shape[0], 256>>>(d_x, d_weight, d_y, x->shape[1], kg_number(c, "eps"));
  check(cudaGetLastError());
  download(x, d_x);
  download(weight, d_weight);
  download(y, d_y);
  return NULL;
}

int main() {
  cudaDeviceProp gpu;
  check(cudaGetDeviceProperties(&gpu, 0));
  kg_say("device", gpu.name);
  const kg_kernel kernels[] = {{"rmsnorm", run, ""}};
  return kg_serve(kernels, 1);
}
