PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The newest CUDA that the driver runs; empty without a GPU.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9][0-9]*\).*/\1/p' | head -n 1)
GPU_EXTRA := $(if $(CUDA),$(if $(filter 11 12,$(CUDA)),cuda12,cuda13))

.PHONY: gate vectors test lint

gate: vectors $(if $(CUDA),$(VENV)/.$(GPU_EXTRA))
ifeq ($(CUDA),)
	@echo "No NVIDIA GPU found: gating the NumPy kernels, with --impl cpu."
	$(BIN)/gate run vectors --impl cpu
else
	$(BIN)/gate run vectors
endif

vectors: $(VENV)/.base
	$(BIN)/gate gen -o vectors

test: $(VENV)/.dev $(VENV)/.$(or $(GPU_EXTRA),nvrtc)
	$(BIN)/pytest

# mypy cannot follow package-dir, so it gets the package as a tree of links.
lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	tree=$$(mktemp -d) && trap 'rm -r $$tree' EXIT && mkdir $$tree/kernelgate \
	  && ln -s "$(CURDIR)"/gate/* "$(CURDIR)/gen" "$(CURDIR)/run" "$(CURDIR)/kernels" $$tree/kernelgate \
	  && MYPYPATH=$$tree $(BIN)/mypy --cache-dir /dev/null -p kernelgate

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	@touch $@

$(VENV)/.%: $(VENV)/.base
	$(BIN)/pip install -q -e '.[$*]'
	@touch $@
