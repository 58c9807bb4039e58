"""Any text as a kernel: `Runtime.function` and `launch`, on the simulator or a GPU, and under NVRTC."""

import numpy as np
import pytest
import torch

from torch_linalg_ext._cuda.compiler import Source
from torch_linalg_ext._cuda.errors import Unavailable
from torch_linalg_ext._dispatch import native

from .support import ARCHITECTURES, on_simulator

IN_A_THREAD = """
#include "cuda/in_thread.h"
#include "{recipe.header}"

struct Arguments {{ const {real}* inputs; {real}* outputs; long long count, input_words, output_words; }};

extern "C" __global__ void __launch_bounds__(64) example(const __grid_constant__ Arguments a) {{
  const long long item = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  if (item < a.count) {{
    using Call = tle::InThread<{recipe.fixed}, {absent}>;
    Call::run(a.inputs + item * a.input_words, a.outputs + item * a.output_words);
  }}
}}
"""


def in_a_thread(target, kernel, flags, sizes, inputs, output_words):
    """Each item's output words."""
    dtype, count = inputs[0].dtype, len(inputs[0])
    (recipe,) = target.runtime.recipes(kernel, flags, dtype, *sizes)
    assert recipe.scheme == "thread"
    absent = sum(1 << place for place, x in enumerate(inputs) if x is None)
    real = "float" if dtype.to_real() == torch.float32 else "double"
    source = Source(IN_A_THREAD.format(recipe=recipe, real=real, absent=absent))
    assert native.load("cuda").runtime.compiler.compile(source, ARCHITECTURES[-1]).stack_bytes == 0

    given = [torch.view_as_real(x) if x.is_complex() else x for x in inputs if x is not None]
    words = torch.cat([x.flatten(1) for x in given], 1).to(target.device)
    outputs = words.new_empty(count, output_words)
    function = target.runtime.function(source, "example", target.runtime.device_of(words))
    target.runtime.launch(
        function, -(-count // 64), 64, 0, [words, outputs], [count, words.shape[1], output_words]
    )
    return outputs.cpu()


def test_a_complex_solve_in_one_thread(target):
    A, B = (torch.randn(70, 3, k, dtype=torch.complex128) for k in (3, 2))
    A[5, :, 1] = 0
    words = in_a_thread(target, "solve", 0, (3, 3, 2), [A, B], 13)
    X, info = torch.view_as_complex(words[:, :12].reshape(70, 3, 2, 2).contiguous()), words[:, 12]
    assert info.nonzero().tolist() == [[5]] and info[5] == 2 and words[5, :12].isnan().all()
    np.testing.assert_allclose(X[info == 0], np.linalg.solve(A[info == 0], B[info == 0]), rtol=1e-9)


def test_absent_inputs_integers_and_unwanted_outputs_in_one_thread(target):
    A = torch.randn(5, 4, 3)
    words = in_a_thread(target, "pinv", 0, (4, 3, 0), [A, None, torch.full((5, 1), 1e-6)], 13)
    np.testing.assert_allclose(words[:, :12].view(5, 3, 4), np.linalg.pinv(A.double()), atol=1e-4)

    LU, pivots = torch.linalg.lu_factor(A)
    words = in_a_thread(target, "lu_factor", 0, (4, 3, 0), [A], 16)
    torch.testing.assert_close(words, torch.cat([LU.flatten(1), pivots, torch.zeros(5, 1)], 1))


SUMS = """
#include "cuda/warp.h"

struct Arguments { const double* x; double* sums; unsigned long long* positives;
                   float* total; long long count; };

__device__ __noinline__ double twice(double x) { return __fma_rn(x, 1.0, __dmul_rn(x, cos(0.0f))); }

extern "C" __global__ void __launch_bounds__(96) sums(const __grid_constant__ Arguments a) {
  __shared__ double parts[3];
  double* const mirror = tle::shared_memory<double>();
  const long long item = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  mirror[blockDim.x - 1 - threadIdx.x] = item < a.count ? twice(a.x[item]) : 0;
  FIRST_BARRIER;
  double sum = mirror[threadIdx.x];
  const unsigned positives = __ballot_sync(~0u, sum > 0);
  for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
  if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = sum;
  if (threadIdx.x % 32 == 0) atomicAdd(a.positives, (unsigned long long)__popc(positives));
  SECOND_BARRIER;
  if (threadIdx.x > 0) return;
  a.sums[blockIdx.x] = parts[0] + parts[1] + parts[2];
  atomicAdd(a.total, float(gridDim.x));
}
"""


def sums_of(target, x, first="__syncthreads()", second="__syncthreads()", threads=96, shared_bytes=96 * 8):
    source = Source(SUMS.replace("FIRST_BARRIER", first).replace("SECOND_BARRIER", second))
    outputs = [x.new_empty(3), x.new_zeros(1, dtype=torch.int64), x.new_zeros(1, dtype=torch.float32)]
    function = target.runtime.function(source, "sums", target.runtime.device_of(x))
    target.runtime.launch(function, 3, threads, shared_bytes, [x, *outputs], [len(x)])
    return outputs


def test_blocks_warps_and_shared_memory(target):
    x = torch.randn(250, dtype=torch.float64)
    sums, positives, total = sums_of(target, x.to(target.device))
    np.testing.assert_allclose(sums.cpu(), [2 * part.sum() for part in x.split(96)], rtol=1e-12)
    assert positives == (x > 0).sum().item() and total == 9


@pytest.mark.parametrize("missing", ["first", "second"])
def test_the_simulator_exposes_a_missing_barrier(missing):
    sums, *_ = sums_of(on_simulator(), torch.ones(288, dtype=torch.float64), **{missing: "__syncwarp()"})
    assert sums.isnan().any()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"threads": 128}, "wrong block size"),
        ({"threads": -1}, "out of range"),
        ({"shared_bytes": 64 * 1024}, "too much shared memory"),
        ({"shared_bytes": 95 * 8}, "beyond its shared memory"),
        ({"first": "if (threadIdx.x % 2) __syncwarp(); __syncthreads()"}, "in different places"),
        ({"first": "__syncwarp(1)"}, "not in the mask"),
    ],
)
def test_the_simulator_refuses_a_wrong_launch(change, cause):
    with pytest.raises(RuntimeError, match=cause):
        sums_of(on_simulator(), torch.ones(288, dtype=torch.float64), **change)


def test_bad_arguments_of_a_launch(target):
    runtime, x = target.runtime, torch.ones(1, device=target.device)
    source = Source('extern "C" __global__ void nothing(int) {}')
    function = runtime.function(source, "nothing", runtime.device_of(x))
    runtime.launch(function, 0, 32, 0, [x], [])
    with pytest.raises(RuntimeError, match="at most 512"):
        runtime.launch(function, 1, 32, 0, [x], [0] * 512)
    with pytest.raises(RuntimeError, match="no such function"):
        runtime.launch(10**9, 1, 32, 0, [x], [])
    with pytest.raises(Unavailable, match="CUDA error 500"):
        runtime.function(source, "absent", runtime.device_of(x))
    with pytest.raises(Unavailable, match="undeclared_name"):
        runtime.function(Source("int x = undeclared_name;"), "nothing", runtime.device_of(x))
