// The small steps that go element by element.
// compile-check: each<BFloat16, 8, Step::gelu_tanh>
// compile-check: each<Half, 1, Step::row_gate>
// compile-check: delta_gates<float>
#include "../include/elementwise.cuh"
#include "../moe/glu.cuh"

enum class Step { sigmoid_gate, row_gate, gelu, gelu_tanh, relu2, cap_logits, multiply };

// x and y: [size], in rows of n. Only the gates have a `gate`, and only the last two a `factor`.
// For row_gate, V divides n.
template <class T, int V, Step STEP>
__global__ void __launch_bounds__(FLAT_THREADS)
    each(const T* x, const T* gate, T* y, u64 size, int n, float factor) {
  constexpr bool IS_PRECISE = sizeof(T) == 4;
  const i64 row = STEP == Step::row_gate ? thread_in_grid() / (n / V) : 0;
  map_elements<V>(x, STEP == Step::sigmoid_gate ? gate : x, y, size, [&](float v, float other) {
    if (STEP == Step::sigmoid_gate) return times_sigmoid<IS_PRECISE>(v, other);
    if (STEP == Step::row_gate) return times_sigmoid<IS_PRECISE>(v, to_float(gate[row]));
    if (STEP == Step::gelu) return activated<Gate::gelu, IS_PRECISE>(v);
    if (STEP == Step::gelu_tanh) return activated<Gate::gelu_tanh, IS_PRECISE>(v);
    if (STEP == Step::relu2) return v < 0 ? 0 : v * v;
    return factor * (STEP == Step::cap_logits ? tanhf(v / factor) : v);
  });
}

// a, b, g and beta: [size], in rows of n. a_log and dt_bias: [n].
template <class T>
__global__ void delta_gates(const T* a, const T* b, const float* a_log, const float* dt_bias,
                            float* g, float* beta, i64 size, int n) {
  const i64 i = thread_in_grid();
  let_next_kernel_start();
  if (i >= size) return;
  const float z = to_float(a[i]) + dt_bias[i % n];
  g[i] = -expf(a_log[i % n]) * (fmaxf(z, 0) + log1pf(expf(-fabsf(z))));
  beta[i] = times_sigmoid<true>(1, to_float(b[i]));
}
