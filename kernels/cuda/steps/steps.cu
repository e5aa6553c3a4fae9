// The small steps, plainly: a thread takes an element, or for a norm a warp takes a row.
// compile-check: each<BFloat16, Step::gelu_tanh>
// compile-check: normalize<Half, true>
// compile-check: delta_gates<float>
#include "../moe/glu.cuh"

enum class Step { sigmoid_gate, row_gate, gelu, gelu_tanh, relu2, cap_logits, multiply };

INLINE i64 thread_in_grid() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }

// x and y: [size], in rows of n. Only the gates have a `gate`, and only the last two a `factor`.
template <class T, Step STEP>
__global__ void each(const T* x, const T* gate, T* y, i64 size, int n, float factor) {
  const i64 i = thread_in_grid();
  if (i >= size) return;
  float v = to_float(x[i]);
  const Glu plain = {3.4e38f, 1, 0};
  if (STEP == Step::sigmoid_gate) v = times_sigmoid<true>(v, to_float(gate[i]));
  if (STEP == Step::row_gate) v = times_sigmoid<true>(v, to_float(gate[i / n]));
  if (STEP == Step::gelu) v = plain.apply<Gate::gelu, true>(v, 1);
  if (STEP == Step::gelu_tanh) v = plain.apply<Gate::gelu_tanh, true>(v, 1);
  if (STEP == Step::relu2) v = v < 0 ? 0 : v * v;
  if (STEP == Step::cap_logits) v = factor * tanhf(v / factor);
  if (STEP == Step::multiply) v *= factor;
  y[i] = from_float<T>(v);
}

// a, b, g and beta: [size], in rows of n. a_log and dt_bias: [n].
template <class T>
__global__ void delta_gates(const T* a, const T* b, const float* a_log, const float* dt_bias,
                            float* g, float* beta, i64 size, int n) {
  const i64 i = thread_in_grid();
  if (i >= size) return;
  const float z = to_float(a[i]) + dt_bias[i % n];
  g[i] = -expf(a_log[i % n]) * (fmaxf(z, 0) + log1pf(expf(-fabsf(z))));
  beta[i] = times_sigmoid<true>(1, to_float(b[i]));
}

// layer_norm if CENTRES, and else gated_rmsnorm. x, gate and y: [rows, n]. weight and bias: [n].
// `gate` and `bias` may be null.
template <class T, bool CENTRES>
__global__ void normalize(const T* x, const T* gate, const T* weight, const T* bias, T* y, i64 rows,
                          int n, float eps) {
  const i64 row = thread_in_grid() / 32, start = row * n;
  if (row >= rows) return;
  auto mean_of = [&](auto term) {
    float sum = 0;
    for (int i = threadIdx.x % 32; i < n; i += 32) sum += term(to_float(x[start + i]));
    return warp_sum(sum) / n;
  };
  const float mean = CENTRES ? mean_of([](float v) { return v; }) : 0;
  const float scale = 1 / sqrtf(mean_of([&](float v) { return (v - mean) * (v - mean); }) + eps);
  for (int i = threadIdx.x % 32; i < n; i += 32) {
    float v = (to_float(x[start + i]) - mean) * scale * to_float(weight[i]);
    if (bias) v += to_float(bias[i]);
    if (gate) v *= times_sigmoid<true>(to_float(gate[start + i]), to_float(gate[start + i]));
    y[start + i] = from_float<T>(v);
  }
}
