/* RMSNorm as a C program.
 *
 *     gate header -o kernelgate.h
 *     cc -std=c99 -O2 -I. examples/rmsnorm.c -o rmsnorm -lm
 *     gate run vectors/rmsnorm.h5 --promise batch_invariant -- ./rmsnorm
 */
#include <math.h>

#include "kernelgate.h"

static const char *rmsnorm(const kg_case *c) {
  const kg_tensor *x = kg_get(c, "x"), *weight = kg_get(c, "weight"), *y = kg_get(c, "y");
  size_t rows = x->shape[0], n = x->shape[1];
  float eps = (float)kg_number(c, "eps"), offset = (float)kg_number(c, "weight_offset");

  for (size_t row = 0; row < rows; row++) {
    double squares = 0;
    for (size_t i = 0; i < n; i++) {
      double value = kg_load(x, row * n + i);
      squares += value * value;
    }
    float rstd = 1 / sqrtf((float)(squares / (double)n) + eps);
    for (size_t i = 0; i < n; i++)
      kg_store(y, row * n + i, kg_load(x, row * n + i) * rstd * (offset + kg_load(weight, i)));
  }
  return NULL;
}

int main(void) {
  /* It takes one of the options. Cases that use the other, `residual`, are skipped. */
  const kg_kernel kernels[] = {{"rmsnorm", rmsnorm, "weight_offset"}};
  kg_say("device", "CPU");
  return kg_serve(kernels, 1);
}
