// The part of exllamav3's extension that its adapter calls, under the same names.

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "hgemm.cuh"
#include "quant/exl3_gemm.cuh"
#include "quant/hadamard.cuh"
#include "quant/reconstruct.cuh"

PYBIND11_MODULE(exllamav3_ext, m) {
  m.def("exl3_gemm", &exl3_gemm);
  m.def("had_r_128", &had_r_128);
  m.def("hgemm_recon", &hgemm_recon);
  m.def("reconstruct", &reconstruct);
  m.def("reconstruct_had_slice", &reconstruct_had_slice);
}
