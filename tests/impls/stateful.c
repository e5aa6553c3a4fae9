/* `scan` and `copy` of tests/stateful.py. OPTIONS and FAULT come from the compiler's command line. */
#include "kernelgate.h"

static const char *scan(const kg_case *c) {
  const kg_tensor *slots = kg_get(c, "slots"), *total = kg_find(c, "total");
  const int32_t *slot = slots->data, *offsets = kg_get(c, "offsets")->data;
  const float *x = kg_get(c, "x")->data, *weight = kg_get(c, "weight")->data;
  float *y = kg_get(c, "y")->data, *state = kg_get(c, "state")->data;
  size_t n = kg_get(c, "x")->shape[1];
  for (size_t b = 0; b < slots->shape[0]; b++) {
    float sum = 0;
    for (size_t i = offsets[b] * n; i < offsets[b + 1] * n; i++) {
      sum += x[i];
      if (slot[b] >= 0) y[i] = state[slot[b] * n + i % n] += x[i] * weight[i % n];
    }
    if (total) kg_store(total, b, sum);
  }
  FAULT;
  return NULL;
}

static const char *copy(const kg_case *c) {
  memcpy(kg_get(c, "y")->data, kg_get(c, "x")->data, kg_get(c, "x")->bytes);
  return NULL;
}

int main(void) {
  const kg_kernel kernels[] = {{"scan", scan, OPTIONS}, {"copy", copy, NULL}};
  return kg_serve(kernels, 2);
}
