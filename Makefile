# Every target sets up what it needs: a virtual environment in $(VENV), and the compiled kernels.
# With an empty VENV, as in `make gpu VENV=`, it uses $(PYTHON) as it is and installs nothing.
PYTHON ?= python3
VENV ?= .venv
BIN := $(if $(VENV),$(VENV)/bin/)
PY := $(if $(VENV),$(BIN)python,$(PYTHON))
READY := $(if $(VENV),$(VENV)/ready)

GPU = $$($(PY) -c "import torch; print('cuda' * torch.cuda.is_available())")
# The tests run in one process for each core, where torch's own threads would only wait for each other.
PYTEST = -m pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

.PHONY: demo test-build test test-all test-long test-others build lint benchmark cuda-compile gpu-build gpu sanitize \
  test-clang test-arm wheel install-check test-libraries test-torch clean

# It leaves out the unrolled code for the smallest sizes, unless another target has compiled that.
demo: $(if $(VENV),$(VENV)/demo-ready)
	$(PY) tools/build_kernels.py native $(GPU) $(if $(wildcard build/kernels/*/unrolled),,--quick)
	PYTHONPATH=. $(PY) examples/terrain_curvature.py

test-build: $(READY)
	TORCH_LINALG_EXT_EMULATOR=1 $(PY) tools/build_kernels.py native emulator

# A fixed sample of the tests. test/sampling.py says what is in it.
test: test-build
	OMP_NUM_THREADS=1 $(PY) $(PYTEST) --sample

# All of them; or, with a SEED, a part of what `make test` leaves out.
test-all: test-build
	OMP_NUM_THREADS=1 $(PY) $(PYTEST) $(if $(SEED),--rest=$(SEED))

test-long: test-build
	TORCH_LINALG_EXT_LONG=1 OMP_NUM_THREADS=1 $(PY) $(PYTEST) test/fuse/test_random.py test/fuse/test_state.py test/backend \
	  test/numerics/test_beside_torch.py

# The tests that run on each backend, for the instruction sets that this processor has but does not prefer.
test-others: build
	TORCH_LINALG_EXT_TEST_BACKENDS=others OMP_NUM_THREADS=1 $(PY) $(PYTEST) -k "avx512 or avx2 or baseline"

build: $(READY)
	$(PY) tools/build_kernels.py

lint: $(READY)
	$(BIN)ruff check .
	$(BIN)ruff format --check .
	$(BIN)mypy
	find csrc -type f | xargs $(BIN)clang-format --dry-run --Werror

benchmark: build
	$(PY) -m benchmarks $(ARGS)

# Compiles the GPU's kernels with NVRTC, for the oldest architecture and a recent one. It needs no GPU.
cuda-compile: $(READY)
	$(PY) tools/build_kernels.py native cuda
	PYTHONPATH=. $(PY) tools/check_nvrtc.py $(ARGS)

# The rest of the CUDA targets need a GPU. They stop here if its tensors would go to torch's kernels.
gpu-build: test-build
	$(PY) -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	$(PY) -W "error:CUDA tensors go to torch" -c \
	  "import torch; from torch_linalg_ext import linalg; linalg.det(torch.eye(2, device='cuda'))"

gpu: gpu-build
	OMP_NUM_THREADS=1 $(PY) $(PYTEST) -k cuda --continue-on-collection-errors
	$(PY) -m benchmarks --device cuda --suite bars

sanitize: gpu-build
	for tool in memcheck racecheck synccheck; do \
	  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
	    $(PY) -m pytest -q test/dispatch/test_isolation.py -k cuda $(ARGS) || exit 1; \
	done

# Every kernel and the tape, compiled by Clang, under AddressSanitizer and UBSan.
# Optimized, that code would take many times longer to compile than to run.
SANITIZERS := -fsanitize=address,undefined -fno-sanitize=vptr,function -fno-sanitize-recover=all -shared-libsan
SANITIZED_TESTS := test/dispatch/test_replay.py \
  test/ops/test_kernels.py::test_kernels_agree_with_aten_and_the_formulas \
  test/ops/test_kernels.py::test_the_triangular_sylvester_kernel_solves_the_kronecker_system \
  test/dispatch/test_layouts.py::test_every_layout_gives_the_product test/dispatch/test_layouts.py::test_any_number_of_right_hand_sides \
  test/ops/test_isclose.py test/fuse/test_tape.py test/fuse/test_random.py test/fuse/test_programs.py::test_programs_of_matrices
CLANG ?= clang++

test-clang: export TORCH_LINALG_EXT_LIBRARIES = $(abspath build/sanitized)
test-clang: $(READY)
	CXX="$(CLANG) $(SANITIZERS)" CXXFLAGS="-O0 -g1 -DTLE_SANITIZED -Werror" $(PY) tools/build_kernels.py native --quick
	LD_PRELOAD="$$($(CLANG) -print-file-name=libclang_rt.asan-$$(uname -m).so) libstdc++.so.6" \
	  ASAN_OPTIONS=detect_leaks=0 TORCH_LINALG_EXT_TEST_BACKENDS=native OMP_NUM_THREADS=1 \
	  $(PY) $(PYTEST) --capture=sys $(SANITIZED_TESTS)

test-arm: $(READY)
	$(PY) tools/build_kernels.py native
	PYTHONPATH=. $(PY) tools/check_arm.py

# A manylinux_2_28 wheel for x86-64, in dist/, by way of the sdist. micromamba fetches a compiler that targets that glibc.
TOOLCHAIN := $(abspath build/manylinux)
OLD_RUNTIME := $(abspath build/old_runtime.o)

wheel: export CXX = $(TOOLCHAIN)/bin/x86_64-conda-linux-gnu-g++
wheel: $(READY) $(TOOLCHAIN)
	rm -rf build/wheel dist/*.whl
	$(CXX) -O2 -fPIC -c csrc/bindings/old_runtime.cpp -o $(OLD_RUNTIME)
	LDFLAGS="-s $(OLD_RUNTIME)" TORCH_LINALG_EXT_EMULATOR=0 \
	  $(PY) -m build --no-isolation --outdir build/wheel
	PATH="$(TOOLCHAIN)/bin:$$PATH" $(PY) -m auditwheel repair --plat manylinux_2_28_x86_64 --only-plat \
	  --exclude 'libtorch*' --wheel-dir dist build/wheel/*.whl

$(TOOLCHAIN):
	micromamba create -y -q -p $@ -c conda-forge gxx_impl_linux-64=12 sysroot_linux-64=2.28 patchelf

install-check: wheel
	$(PY) tools/check_install.py dist/*.whl

# Other libraries' own tests, with and without enable(), as in `make test-libraries ARGS=roma`;
# and kornia and RoMa under the backend of torch.compile, as ARGS=compiled.
test-libraries: build
	$(PY) tools/check_libraries.py $(ARGS)

# The tests under another torch, as in `make test-torch TORCH=2.11.0`, with the same compiled libraries.
TORCH_VENV ?= build/torch-$(or $(TORCH),newest)
TORCH_PIP = $(TORCH_VENV)/bin/python -m pip install -q --no-compile

test-torch: test-build
	test -x $(TORCH_VENV)/bin/python || $(PYTHON) -m venv $(TORCH_VENV)
	$(TORCH_PIP) $(if $(TORCH),torch==$(TORCH),--upgrade torch)
	$(TORCH_PIP) $$(grep -hv -e == -e '^-r' requirements-*.txt)
	$(TORCH_VENV)/bin/python -m torch_linalg_ext
	OMP_NUM_THREADS=1 $(TORCH_VENV)/bin/python $(PYTEST)

clean:
	rm -rf build dist *.egg-info torch_linalg_ext/_lib

$(VENV)/demo-ready: requirements-demo.txt
	$(PYTHON) -m venv $(VENV)
	@echo Installing torch into $(VENV), once.
	$(PY) -m pip install -q -r $<
	touch $@

$(VENV)/ready: requirements-dev.txt $(VENV)/demo-ready
	@echo Installing the tools into $(VENV), once.
	$(PY) -m pip install -q -r $<
	touch $@
