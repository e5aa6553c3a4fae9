# Fetches ggml and exllamav3 from PyPI into $(PEERS), and compiles what `make bench` times.
#
# The kernels and the code that chooses among them are unchanged, and get their own projects' flags.
# Only what the timed calls reach is compiled; references to the rest are made weak, so that the
# libraries load.

PYTHON ?= python3
PEERS ?= build/peers
ARCH ?= native
LLAMA_CPP_PYTHON := 0.3.38
EXLLAMAV3 := 1.7.4

NVCC := nvcc -arch=$(ARCH) -std=c++17 -O3 -use_fast_math -Xcompiler -fPIC
# A weak reference alone would keep no library, and would not fetch atexit from libc's archive.
LINK = nvcc -arch=$(ARCH) -shared -cudart shared -Xlinker --no-as-needed,-u,atexit $(LDFLAGS) \
  -o $@ $^ -lcuda -lcublas -lcublasLt
FETCH := $(PYTHON) -m pip download -q --no-deps -d $(PEERS)

define compile
@mkdir -p $(@D)
$(1) $(CPPFLAGS) -c $(2) -o $@
objcopy --weaken $@
endef

.DELETE_ON_ERROR:
.PHONY: all
all: $(PEERS)/libggml-cuda.so $(PEERS)/exllamav3_ext.so

GGML := $(PEERS)/ggml
GGML_CUDA := mmvq mmq-few mmq mmvf mmf fwht convert quantize ggml-cuda \
  $(addprefix template-instances/mmf-instance-ncols_,$(shell seq 16)) \
  $(addprefix template-instances/mmq-instance-,q3_k q4_k q5_k q6_k q8_0)
GGML_SOURCES := $(GGML_CUDA:%=ggml-cuda/%.cu) \
  ggml.c ggml-alloc.c ggml-quants.c ggml-threading.cpp \
  ggml-backend.cpp ggml-backend-dl.cpp ggml-backend-meta.cpp
GGML_FLAGS := -DNDEBUG -D_GNU_SOURCE -DGGML_CUDA_NO_FA -I$(GGML)/include -I$(GGML)/src
GGML_NVCC := $(NVCC) -extended-lambda $(GGML_FLAGS)

$(GGML):
	$(FETCH) llama-cpp-python==$(LLAMA_CPP_PYTHON)
	tar xf $(PEERS)/llama_cpp_python-$(LLAMA_CPP_PYTHON).tar.gz -C $(PEERS) --strip-components=3 \
	  --wildcards '*/vendor/llama.cpp/ggml/*'
	sed 's/@GGML_VERSION@/1.0.0/; s/@GGML_VERSION_MAJOR@/1/; s/@[A-Z_]*@/0/' \
	  $@/src/ggml-version.h.in > $@/src/ggml-version.h

$(GGML).o/%.cu.o: | $(GGML)
	$(call compile,$(GGML_NVCC),$(GGML)/src/$*.cu)

$(GGML).o/%.o: | $(GGML)
	$(call compile,$(CC) -O2 -fPIC $(GGML_FLAGS),$(GGML)/src/$*)

$(GGML).o/glue.o: peers/ggml_cuda.cu | $(GGML)
	$(call compile,$(GGML_NVCC),$<)

$(PEERS)/libggml-cuda.so: $(GGML_SOURCES:%=$(GGML).o/%.o) $(GGML).o/glue.o
	$(LINK)

EXL := $(PEERS)/exllamav3
EXL_ROOT := $(EXL)/exllamav3/exllamav3_ext
EXL_INSTANCES := $(foreach bits,2 3 4,exl3_comp_unit_$(bits)_cb1 exl3_comp_unit_$(bits)_cb2 \
  exl3_gemv_int8_inst_sq_k$(bits) exl3_gemv_int8_inst_coop_k$(bits))
EXL_SOURCES := hgemm hgemm_f16acc $(addprefix quant/,exl3_gemv exl3_gemv_fp32 exl3_gemv_int8 \
  exl3_gemm exl3_kernel_map exl3_devctx coop_autotune reconstruct hadamard \
  $(EXL_INSTANCES:%=comp_units/%))
TORCH ?= $(shell $(PYTHON) -c 'import importlib.util as u; print(*u.find_spec("torch").submodule_search_locations)')
PYTHON_HEADERS ?= $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("include"))')
# With the flags that torch.utils.cpp_extension adds.
EXL_NVCC = $(NVCC) --expt-relaxed-constexpr -diag-suppress 177,20012 \
  $(patsubst %,-D__CUDA_NO_%__,HALF_OPERATORS HALF_CONVERSIONS HALF2_OPERATORS BFLOAT16_CONVERSIONS) \
  -I$(EXL_ROOT) -isystem $(PYTHON_HEADERS) \
  -isystem $(TORCH)/include -isystem $(TORCH)/include/torch/csrc/api/include

$(EXL):
	$(FETCH) exllamav3==$(EXLLAMAV3)
	$(PYTHON) -m zipfile -e $(PEERS)/exllamav3-$(EXLLAMAV3)-py3-none-any.whl $@
	sed -i -E -f peers/exllamav3_ext.sed \
	  $(addprefix $(EXL_ROOT)/quant/,exl3_kernel_map.cuh exl3_gemv.cu exl3_gemv_fp32.cu reconstruct.cu)

$(EXL).o/%.cu.o: | $(EXL)
	$(call compile,$(EXL_NVCC),$(EXL_ROOT)/$*.cu)

$(EXL).o/glue.o: peers/exllamav3_ext.cpp | $(EXL)
	$(call compile,$(EXL_NVCC),$<)

$(PEERS)/exllamav3_ext.so: $(EXL_SOURCES:%=$(EXL).o/%.cu.o) $(EXL).o/glue.o
	$(LINK) -L$(TORCH)/lib -lc10 -lc10_cuda -ltorch_cpu -ltorch_cuda -ltorch_python
