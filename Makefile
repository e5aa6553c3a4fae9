PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The newest CUDA that the driver runs; empty without a GPU.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9][0-9]*\).*/\1/p' | head -n 1)
GPU_EXTRA := $(if $(CUDA),$(if $(filter 11 12,$(CUDA)),cuda12,cuda13))

STAGE := build/release
LOWEST := build/lowest

# vLLM brings PyTorch and FlashInfer.
PEER_PACKAGES := vllm==0.36.0 fla-core==0.6.2
BENCH_IMPLS := cuda torch torch:compiled vllm flashinfer fla ggml:cuda exllamav3
# Left out: fallbacks, copies of another engine's kernel, and calls that go through the host.
BENCH_KERNELS := !ggml:* ggml:cuda:matvec_on_device !*:fused_add_* \
  !torch:math !torch:efficient !torch:flash* !torch:linear_f32_sums !torch:index_copy !torch:conv1d \
  !torch:stable_sort !torch:onnx_rotary !torch:topk_softmax !torch:multinomial !torch:glu \
  !vllm:native* !vllm:pytorch_* !vllm:triton_* vllm:triton_filter !vllm:*_batch_invariant \
  !vllm:fused_experts_fp8 !vllm:grouped_topk_bf16 !vllm:chunk !vllm:gumbel \
  !flashinfer:prefill_fa2 !flashinfer:mla_fa2 !flashinfer:decode !flashinfer:renorm_then_min_p \
  !fla:* fla:chunk fla:fused_recurrent fla:causal_conv1d*

.PHONY: gate vectors peers cells bench test lowest lint lock release

gate: vectors $(if $(CUDA),$(VENV)/.$(GPU_EXTRA))
ifeq ($(CUDA),)
	@echo "No NVIDIA GPU found: gating the NumPy kernels, with --impl cpu."
	$(BIN)/gate run vectors --impl cpu
else
	$(BIN)/gate run vectors
endif

vectors: $(VENV)/.base
	$(BIN)/gate gen -o vectors

peers: $(VENV)/.base
	@test -n "$(CUDA)" || { echo "No NVIDIA GPU found: the peers are built for the one at hand."; false; }
	@command -v nvcc > /dev/null || { echo "No nvcc on the path: the peers need the CUDA 13 toolkit."; false; }
	$(BIN)/pip install -q $(PEER_PACKAGES) matplotlib
	$(MAKE) -j$$(nproc) -f peers/build.mk PYTHON=$(BIN)/python

cells: $(VENV)/.base
	$(BIN)/python benchmarks/cells.py build/cells

# Status 1 is a failed kernel. It gets no time, and the page says so.
bench: peers cells $(VENV)/.$(or $(GPU_EXTRA),base)
	GGML_LIB_DIR=build/peers PYTHONPATH=build/peers $(BIN)/gate bench build/cells \
	  $(BENCH_IMPLS:%=--impl %) $(BENCH_KERNELS:%=--kernel '%') --json build/bench.json --timeout 900; \
	  status=$$?; [ $$status -le 1 ] && $(BIN)/python benchmarks/speed_page.py build/bench.json && exit $$status

test: $(VENV)/.dev $(VENV)/.$(or $(GPU_EXTRA),nvrtc)
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

# The installed package on the floors of pyproject.toml: the vectors, a run with every report, and
# the tests of what reads or writes files through those packages.
lowest:
	rm -rf $(LOWEST) build/lib
	$(PYTHON) -m venv $(LOWEST)
	$(PYTHON) -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' \
	  < pyproject.toml | sed 's/>=/==/' > $(LOWEST)/floors.txt
	$(LOWEST)/bin/pip install -q -r $(LOWEST)/floors.txt . hypothesis pytest
	$(LOWEST)/bin/gate gen -o $(LOWEST)/vectors
	cd $(LOWEST) && bin/gate run vectors --impl cpu --strict --json run.json --junit run.xml --html run.html
	PYTHONSAFEPATH=1 $(LOWEST)/bin/pytest \
	  tests/test_checkpoints.py tests/test_shapes.py tests/test_vector_file.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

lock: $(VENV)/.base
	$(BIN)/python -m kernelgate.gen.lock > $(VENV)/cases.lock
	mv $(VENV)/cases.lock vectors/cases.lock

# The wheel, in an environment of its own, makes and checks the vectors. dist/ appears only at the
# end. setuptools would pack what an earlier build left in build/lib. Without -P, Python would import
# the folder kernelgate/ here, and not the wheel.
release:
	rm -rf dist $(STAGE) build/lib
	$(PYTHON) -m venv $(STAGE)
	$(STAGE)/bin/pip wheel -q --no-deps -w $(STAGE)/dist .
	$(STAGE)/bin/pip install -q $(STAGE)/dist/*.whl
	$(STAGE)/bin/python -P -m kernelgate.gen.lock | diff -u vectors/cases.lock -
	$(STAGE)/bin/gate gen -o $(STAGE)/dist
	$(STAGE)/bin/gate verify $(STAGE)/dist
	$(STAGE)/bin/gate run $(STAGE)/dist --impl cpu
	$(STAGE)/bin/gate audit $(STAGE)/dist > $(STAGE)/audit.log || { cat $(STAGE)/audit.log; false; }
	grep -v '^cases: ' $(STAGE)/audit.log > $(STAGE)/dist/audit.txt
	cp vectors/cases.lock $(patsubst %,docs/%.md,format rules router quant gemm sampling) $(STAGE)/dist
	cd $(STAGE)/dist && sha256sum * > ../SHA256SUMS && mv ../SHA256SUMS .
	mv $(STAGE)/dist dist

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	@touch $@

$(VENV)/.%: $(VENV)/.base
	$(BIN)/pip install -q -e '.[$*]'
	@touch $@
