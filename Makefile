# Every target sets up what it needs: a virtual environment in $(VENV), and the compiled kernels.
# With an empty VENV, as in `make gpu VENV=`, it uses $(PYTHON) as it is and installs nothing.
PYTHON ?= python3
VENV ?= .venv
BIN := $(if $(VENV),$(VENV)/bin/)
PY := $(if $(VENV),$(BIN)python,$(PYTHON))
READY := $(if $(VENV),$(VENV)/ready)

# Under a CPU-only torch the CUDA library could not be loaded, so it is not built.
CUDA = $$($(PY) -c "import torch; print('' if torch.version.cuda else 0)")
WITH_CUDA = TORCH_LINALG_EXT_CUDA=$${TORCH_LINALG_EXT_CUDA:-$(CUDA)}
BUILD = $(WITH_CUDA) $(PY) build_kernels.py
# The tests run in one process for each core, where torch's own threads would only wait for each other.
PYTEST = -m pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

.PHONY: demo test build lint benchmark cuda-compile gpu-build gpu sanitize install-check test-libraries test-torch clean

demo: $(READY)
	$(PY) build_kernels.py native
	PYTHONPATH=. $(PY) examples/terrain_curvature.py

test: $(READY)
	TORCH_LINALG_EXT_EMULATOR=1 $(BUILD)
	OMP_NUM_THREADS=1 $(PY) $(PYTEST)

build: $(READY)
	$(BUILD)

lint: $(READY)
	$(BIN)ruff check .
	$(BIN)ruff format --check .
	$(BIN)mypy
	find csrc -type f | xargs $(BIN)clang-format --dry-run --Werror

benchmark: build
	$(PY) -m benchmarks $(ARGS)

# Compiles and links the CUDA library for one architecture. It needs nvcc, but no GPU.
cuda-compile: $(READY)
	TORCH_CUDA_ARCH_LIST=$${TORCH_CUDA_ARCH_LIST:-9.0} $(PY) build_kernels.py cuda

# The rest of the CUDA targets need a GPU. They stop here if its tensors would go to torch's kernels.
gpu-build: $(READY)
	$(PY) -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	$(PY) build_kernels.py native cuda
	$(PY) -W "error:CUDA tensors go to torch" -c \
	  "import torch; from torch_linalg_ext import linalg; linalg.det(torch.eye(2, device='cuda'))"

gpu: gpu-build
	$(PY) -m pytest -q -k cuda --continue-on-collection-errors $(ARGS)
	$(PY) -m benchmarks --device cuda --suite bars

sanitize: gpu-build
	for tool in memcheck racecheck synccheck; do \
	  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
	    $(PY) -m pytest -q test/test_isolation.py -k cuda $(ARGS) || exit 1; \
	done

# Installs the last commit from an sdist, a wheel and a git URL, each into a new environment.
install-check: $(READY)
	$(PY) tools/check_install.py $(ARGS)

# Other libraries' own tests, with and without enable(), as in `make test-libraries ARGS=roma`.
test-libraries: build
	$(PY) tools/check_libraries.py $(ARGS)

# The tests against one wheel under another torch, as in `make test-torch TORCH=2.11.0`.
# They run in a copy of the checkout that lacks the package, so they can import only the installed one.
TORCH_VENV ?= build/torch-$(or $(TORCH),newest)
TORCH_PYTHON = $(abspath $(TORCH_VENV))/bin/python
TEST_WHEEL := build/test-wheel

test-torch: $(TEST_WHEEL)/ready
	test -x $(TORCH_PYTHON) || $(PYTHON) -m venv $(TORCH_VENV)
	$(TORCH_PYTHON) -m pip install -q $(if $(TORCH),torch==$(TORCH),--upgrade torch)
	$(TORCH_PYTHON) -m pip install -q $$(grep -v == requirements-dev.txt)
	$(TORCH_PYTHON) -m pip install -q --force-reinstall --no-deps $(TEST_WHEEL)/*.whl
	copy=$$(mktemp -d) && trap 'rm -rf "$$copy"' EXIT && \
	  git ls-files -z --cached --others --exclude-standard -- ':!torch_linalg_ext' | \
	  tar -cf - --null -T - | tar -xf - -C "$$copy" && cd "$$copy" && unset PYTHONPATH && \
	  $(TORCH_PYTHON) -m torch_linalg_ext && OMP_NUM_THREADS=1 $(TORCH_PYTHON) $(PYTEST)

$(TEST_WHEEL)/ready: $(READY) setup.py build_cuda.py build_kernels.py pyproject.toml \
    $(shell find csrc -type f) $(shell find torch_linalg_ext -name '*.py')
	rm -rf $(TEST_WHEEL) build/lib.*
	TORCH_LINALG_EXT_EMULATOR=1 $(WITH_CUDA) $(PY) -m build --wheel --no-isolation --outdir $(TEST_WHEEL)
	touch $@

clean:
	rm -rf build dist *.egg-info torch_linalg_ext/_lib

$(VENV)/ready: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	@echo Installing torch and the tools into $(VENV), once.
	$(PY) -m pip install -q -r requirements-dev.txt
	touch $@
