// What ggml's C interface lacks for `gate bench`: working on its caller's stream and memory.

#include "ggml-backend-impl.h"
#include "ggml-cuda/common.cuh"

extern "C" void use_stream(ggml_backend_t backend, cudaStream_t stream) {
  auto* context = static_cast<ggml_backend_cuda_context*>(backend->context);
  // To ggml, a null stream is one that it has yet to create.
  context->streams[context->device][0] = stream ? stream : cudaStreamLegacy;
  // cuBLAS keeps the stream that it was made on, and forgets its workspace with a new one.
  if (cublasHandle_t handle = context->cublas_handles[context->device][0]) {
    CUBLAS_CHECK(cublasSetStream(handle, context->stream()));
    CUBLAS_CHECK(cublasSetWorkspace(handle, context->cublas_workspaces[context->device][0],
                                    context->cublas_workspace_sizes[context->device]));
  }
}

// `buffer` tells ggml only which device the data is on, and whether it is a weight.
extern "C" void use_memory(ggml_tensor* tensor, ggml_backend_buffer_t buffer, void* data) {
  tensor->buffer = buffer;
  tensor->data = data;
}
