"""What only a GPU can show: no synchronisation, streams, graphs and very large batches."""

import math
import subprocess
import sys

import pytest
import torch

from torch_linalg_ext import isclose, linalg
from torch_linalg_ext._dispatch import native, plan
from torch_linalg_ext.testing import assert_close

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")

NEVER_WAIT = {
    "solve_ex": lambda A: linalg.solve_ex(A, A.square()),
    "solve_triangular": lambda A: linalg.solve_triangular(A, A.mT, upper=True),
    "pinv_ex with a tolerance on the host": lambda A: linalg.pinv_ex(A, rtol=torch.tensor(1e-4)),
    "cholesky_solve": lambda A: linalg.cholesky_solve(A.mT, A),
    **{
        name: getattr(linalg, name)
        for name in (
            "inv_ex",
            "cholesky_ex",
            "eigh_ex",
            "svd_ex",
            "pinv_ex",
            "eig_ex",
            "det",
            "slogdet",
            "qr",
        )
    },
}
PLAIN_NAMES = (
    "inv cholesky eigh eigvalsh svd svdvals pinv eig eigvals polar matrix_sqrth matrix_logh matrix_exph"
)
EVERY_OP = {
    **NEVER_WAIT,
    **{name: getattr(linalg, name) for name in PLAIN_NAMES.split()},
    "solve": lambda A: linalg.solve(A, A.square()),
    "matrix_powh": lambda A: linalg.matrix_powh(A, -0.3),
    "apply_spectral": lambda A: linalg.apply_spectral(A, torch.tanh),
    "nearest_rotation": lambda A: linalg.nearest_rotation(A.real),
}


def positive_definite(n, dtype=torch.float32):
    A = torch.randn(70, n, n, dtype=dtype, device="cuda")
    return A @ A.mH / n + torch.eye(n, device="cuda")


def loss_of(op, A):
    outputs = op(A)
    return sum(y.abs().square().sum() for y in (outputs if isinstance(outputs, tuple) else [outputs]))


def gradient_of(op, A):
    A = A.detach().requires_grad_()
    return torch.autograd.grad(loss_of(op, A), A)[0]


@needs_gpu
@pytest.mark.parametrize("name", EVERY_OP)
def test_cuda_calls_run_on_our_library(name):
    assert native.gpus.verdict(torch.cuda.current_device()) is native.load("cuda")
    with plan.forced() as ran:
        EVERY_OP[name](positive_definite(3))
    assert {call.backend for call in ran} == {"cuda"}


FIRST_CALL_IN_A_CAPTURE = """
import torch
from torch_linalg_ext import linalg
A, graph = torch.eye(3, device="cuda").repeat(5, 1, 1), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    values = linalg.eigvalsh(A)
A *= 2
graph.replay()
assert (values == 2).all()
"""


@needs_gpu
def test_cuda_probe_does_not_disturb_a_capture():
    warning = "error:CUDA tensors go to torch"
    subprocess.run([sys.executable, "-W", warning, "-c", FIRST_CALL_IN_A_CAPTURE], check=True)


@needs_gpu
def test_cuda_graphs_capture_a_kernel_that_needs_more_than_48_kb():
    A = positive_definite(32, torch.complex128)  # A, U and V take 16.5 KB each
    graph = torch.cuda.CUDAGraph()
    with plan.forced() as ran, torch.cuda.graph(graph):
        values = linalg.svd(A).S
    assert ran == [("svd", "cuda", "team")]
    A.copy_(positive_definite(32, torch.complex128))
    graph.replay()
    assert_close(values.cpu(), torch.linalg.svdvals(A.cpu()))


@needs_gpu
@pytest.mark.parametrize("n", [3, 17])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)
@pytest.mark.parametrize("name", NEVER_WAIT)
def test_cuda_forward_and_backward_never_synchronise(name, dtype, n):
    A = positive_definite(n, dtype)
    torch.cuda.set_sync_debug_mode("error")
    try:
        gradient = gradient_of(NEVER_WAIT[name], A)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    expected = gradient_of(NEVER_WAIT[name], A.cpu())
    scale = expected.abs().amax((-2, -1), keepdim=True)
    assert_close(gradient.cpu() / scale, expected / scale, rtol=0, atol=1e-3)


@needs_gpu
@pytest.mark.parametrize("n", [3, 17])
@pytest.mark.parametrize("name", EVERY_OP)
def test_cuda_graphs_capture_forward_and_backward(name, n):
    op, A = EVERY_OP[name], positive_definite(n)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        gradient_of(op, A)
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        gradient = gradient_of(op, A)
    A.copy_(positive_definite(n))
    graph.replay()
    assert_close(gradient, gradient_of(op, A))


@needs_gpu
def test_cuda_graphs_mark_failure_with_nan():
    A = positive_definite(3)
    linalg.matrix_logh(A)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = linalg.cholesky(A), linalg.matrix_logh(A)
    A[1] *= -1
    graph.replay()
    for result in results:
        assert result.isnan().any(-1).any(-1).nonzero().tolist() == [[1]]


@needs_gpu
@pytest.mark.parametrize("name", EVERY_OP)
def test_cuda_reduce_overhead(name):
    torch.compiler.reset()
    compiled = torch.compile(lambda A: loss_of(EVERY_OP[name], A), mode="reduce-overhead", fullgraph=True)
    for _ in range(3):
        A = positive_definite(3)
        assert_close(compiled(A).clone(), loss_of(EVERY_OP[name], A), rtol=1e-4, atol=1e-4)


@needs_gpu
def test_cuda_kernels_follow_the_current_stream_on_their_own_device():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    A = torch.full((100, 3, 3), math.nan, device=device)
    identity = torch.eye(3, device=device)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream(device)), torch.cuda.device(device):
        torch.cuda._sleep(10**8)
        A.copy_(2 * identity)
        with torch.cuda.device(0):
            result = linalg.det(A)
    torch.cuda.synchronize(device)
    assert result.device == device and (result == 8).all()


@needs_gpu
def test_cuda_indexes_past_two_to_the_31():
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    A = torch.eye(3, device="cuda").repeat(2**28, 1, 1)
    A[-1] *= 2
    inverse = linalg.inv(A)
    assert inverse[-2:, 0, 0].tolist() == [1, 0.5]
    assert isclose(A, inverse)[-2:, 0, 0].tolist() == [True, False]
