// What ggml's C interface lacks for ggml_cuda.py: working on its caller's stream and memory.

#include "ggml-backend-impl.h"
#include "ggml-cuda/common.cuh"

extern "C" void use_stream(ggml_backend_t backend, cudaStream_t stream) {
  auto* context = static_cast<ggml_backend_cuda_context*>(backend->context);
  // To ggml, a null stream is one that it has yet to create.
  context->streams[context->device][0] = stream ? stream : cudaStreamLegacy;
}

// `buffer` tells ggml only which device the data is on, and whether it is a weight.
extern "C" void use_memory(ggml_tensor* tensor, ggml_backend_buffer_t buffer, void* data) {
  tensor->buffer = buffer;
  tensor->data = data;
}

// ggml_mul_mat asks these paths first. They decline quantized weights, so they are not built.
bool ggml_cuda_op_mul_mat_use_fwht(const ggml_tensor*) { return false; }
bool ggml_cuda_should_use_mmvf(const ggml_tensor*, int, int, int64_t) { return false; }
bool ggml_cuda_should_use_mmf(ggml_type, int, int, const int64_t*, const size_t*, int, bool) {
  return false;
}
