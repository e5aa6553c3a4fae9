/* paged_attention and kv_append. FAULT comes from the compiler's command line. */
#include <math.h>

#include "kernelgate.h"

static double scale_of(const kg_case *c, const char *name) {
  return kg_find(c, name) ? kg_load(kg_get(c, name), 0) : 1;
}

static const char *paged_attention(const kg_case *c) {
  const kg_tensor *q = kg_get(c, "q"), *k = kg_get(c, "k_cache"), *v = kg_get(c, "v_cache");
  const kg_tensor *table = kg_get(c, "page_table"), *out = kg_get(c, "out");
  const int32_t *ends = kg_get(c, "q_offsets")->data, *lengths = kg_get(c, "kv_lens")->data;
  size_t heads = q->shape[1], d = q->shape[2], dv = v->shape[3], page = k->shape[1];
  double scale = kg_number(c, "scale") * scale_of(c, "k_scale"), v_scale = scale_of(c, "v_scale");
  for (size_t b = 0; b < table->shape[0]; b++)
    for (size_t row = ends[b] * heads; row < ends[b + 1] * heads; row++) {
      const int32_t *pages = (const int32_t *)table->data + b * table->shape[1];
      int seen = (int)(row / heads) - ends[b + 1] + lengths[b] + 1;
      double peak = -INFINITY, total = 0, sums[1024] = {0};
      FAULT;
      for (int j = 0; j < seen; j++) {
        size_t at = (pages[j / page] * page + j % page) * k->shape[2] + row % heads * k->shape[2] / heads;
        double s = 0, before = peak;
        for (size_t i = 0; i < d; i++) s += (double)kg_load(q, row * d + i) * kg_load(k, at * d + i);
        peak = fmax(peak, s * scale);
        double fade = exp(before - peak), p = exp(s * scale - peak);
        total = total * fade + p;
        for (size_t i = 0; i < dv; i++) sums[i] = sums[i] * fade + p * kg_load(v, at * dv + i);
      }
      for (size_t i = 0; i < dv; i++)
        kg_store(out, row * dv + i, (float)(total ? sums[i] * v_scale / total : 0));
      kg_store(kg_get(c, "lse"), row, (float)(peak + log(total)));
    }
  return NULL;
}

static void append(const kg_tensor *rows, const int64_t *slots, const kg_tensor *cache) {
  for (size_t t = 0; t < rows->shape[0]; t++) {
    size_t size = rows->bytes / rows->shape[0];
    if (slots[t] >= 0)
      memcpy((char *)cache->data + slots[t] * size, (char *)rows->data + t * size, size);
  }
}

static const char *kv_append(const kg_case *c) {
  append(kg_get(c, "k"), kg_get(c, "slots")->data, kg_get(c, "k_cache"));
  append(kg_get(c, "v"), kg_get(c, "slots")->data, kg_get(c, "v_cache"));
  return NULL;
}

int main(void) {
  const kg_kernel kernels[] = {
      {"paged_attention", paged_attention, "k_scale v_scale lse"}, {"kv_append", kv_append, ""}};
  return kg_serve(kernels, 2);
}
