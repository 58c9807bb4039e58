# Every target sets up what it needs: a virtual environment in $(VENV), and the compiled kernels.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Under a CPU-only torch the CUDA library could not be loaded, so it is not built.
CUDA = $$($(BIN)/python -c "import torch; print('' if torch.version.cuda else 0)")
BUILD = TORCH_LINALG_EXT_CUDA=$${TORCH_LINALG_EXT_CUDA:-$(CUDA)} $(BIN)/python build_kernels.py

.PHONY: demo test build lint benchmark cuda-compile gpu sanitize install-check clean

demo: build
	PYTHONPATH=. $(BIN)/python examples/terrain_curvature.py

test: $(VENV)/ready
	TORCH_LINALG_EXT_EMULATOR=1 $(BUILD)
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

build: $(VENV)/ready
	$(BUILD)

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	find csrc -type f | xargs $(BIN)/clang-format --dry-run --Werror

benchmark: build
	$(BIN)/python -m benchmarks $(ARGS)

# Compiles and links the CUDA library for one architecture. It needs nvcc, but no GPU.
cuda-compile: $(VENV)/ready
	TORCH_LINALG_EXT_CUDA=1 TORCH_CUDA_ARCH_LIST=$${TORCH_CUDA_ARCH_LIST:-9.0} $(BIN)/python build_kernels.py

# On a machine with a GPU: the CUDA tests, then the CUDA benchmark.
gpu: build
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	$(BIN)/python -m pytest -q -k cuda
	$(BIN)/python -m benchmarks --device cuda --suite bars

sanitize: build
	for tool in memcheck racecheck; do \
	  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
	    $(BIN)/python -m pytest -q test/test_isolation.py -k cuda || exit 1; \
	done

clean:
	rm -rf build dist torch_linalg_ext/_lib

$(VENV)/ready: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -r requirements-dev.txt
	touch $@
