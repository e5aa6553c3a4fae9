// The part of exllamav3's extension that exllamav3_act.py calls, under the same names.

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "hgemm.cuh"
#include "quant/exl3_gemm.cuh"
#include "quant/exl3_gemv_fp32.cuh"
#include "quant/hadamard.cuh"
#include "quant/reconstruct.cuh"

// exl3_gemm asks this path first. It declines every codebook but mul1, so it is not built.
bool exl3_gemv_fp32_first(int, int, int, int) { return false; }
bool exl3_gemv_fp32_try_launch(const half*, const uint16_t*, void*, const half*, half*, const half*,
                               int, int, int, int, bool, int, bool, int, cudaStream_t, Graph*) {
  return false;
}

PYBIND11_MODULE(exllamav3_ext, m) {
  m.def("exl3_gemm", &exl3_gemm);
  m.def("had_r_128", &had_r_128);
  m.def("hgemm_recon", &hgemm_recon);
  m.def("reconstruct", &reconstruct);
  m.def("reconstruct_had_slice", &reconstruct_had_slice);
}
