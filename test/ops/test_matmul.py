"""The product's kernel in every layout, and what linalg.matmul leaves to torch."""

import itertools

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from torch_linalg_ext import linalg
from torch_linalg_ext._dispatch import plan

SHAPES = [
    *[(1, 1, 1), (2, 2, 2), (3, 3, 3), (2, 3, 5), (6, 6, 6), (8, 8, 8), (9, 2, 9), (17, 5, 17), (32, 32, 32)],
    *[(3, 3, 1), (7, 7, 1), (1, 9, 1), (1, 4, 3), (3, 1, 3), (3, 300, 3), (300, 3, 3), (3, 3, 67)],
]


def amid_nan(x):
    """A copy in the middle of a buffer of NaN, which spoils any result that reads past a row or the ends."""
    buffer = x.new_full((len(x) + 2, x.shape[1] + 1, x.shape[2] + 3), torch.nan)
    return buffer[1:-1, 1:, 1:-2].copy_(x)


LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.mH.contiguous().mH,
    "shared": lambda x: x[0],
    "padded": amid_nan,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64], ids=str)
def test_every_shape_and_layout(backend, dtype):
    layouts = list(itertools.product(LAYOUTS.values(), repeat=2))
    for (m, n, k), batch in itertools.product(SHAPES, (2,) if backend.emulated else (2, 37)):
        # Small integers, so that every sum is exact.
        operands = [(3 * torch.randn(batch, *shape, dtype=dtype)) for shape in ((m, n), (n, k))]
        for x in operands:
            x.view(dtype.to_real()).round_()
        for first, second in layouts[:: 5 if backend.emulated else 1]:
            A, B = first(operands[0].to(backend.device)), second(operands[1].to(backend.device))
            with plan.forced(insist=True) as ran:
                C = torch.ops.torch_linalg_ext.linalg_matmul(A, B)
            assert [x.backend for x in ran] == [backend.name]
            assert np.array_equal(C.numpy(force=True), A.numpy(force=True) @ B.numpy(force=True)), (m, n, k)


@pytest.mark.parametrize("shape", [(3, 3, 3), (1, 2, 1), (6, 6, 6), (5, 3, 9)], ids=str)
def test_no_item_touches_another_on_any_number_of_threads(shape):
    m, n, k = shape
    A, B = torch.randn(7, 3001, m, n), torch.randn(3001, n, k)
    B[::2] = torch.inf
    expected = (A.double() @ B.double()).float()
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            with plan.forced(insist=True):
                results.append(linalg.matmul(A, B))
    finally:
        torch.set_num_threads(threads)
    assert_close(results[0], results[1], rtol=0, atol=0, equal_nan=True)
    assert_close(results[0][:, 1::2], expected[:, 1::2])


@pytest.mark.parametrize(
    "shapes", [((2, 2, 3), (3, 2)), ((3,), (2, 3, 2)), ((2, 1, 2, 3), (2, 3, 1))], ids=str
)
def test_derivatives_of_the_kernel(shapes):
    inputs = [torch.randn(shape, dtype=torch.complex128, requires_grad=True) for shape in shapes]
    inputs[0] = inputs[0].mT.contiguous().mT.detach().requires_grad_() if inputs[0].ndim > 1 else inputs[0]
    with plan.forced(insist=True) as ran:
        assert type(linalg.matmul(*inputs).grad_fn).__name__ in ("MatmulBackward", "CloneBackward0")
        assert ran
        assert torch.autograd.gradcheck(linalg.matmul, inputs, check_forward_ad=True, fast_mode=True)
        assert torch.autograd.gradgradcheck(linalg.matmul, inputs, fast_mode=True)


def is_ours(A, B, function=linalg.matmul):
    with plan.forced() as ran:
        function(A, B)
    return any(x.backend != plan.ATEN for x in ran)


def test_the_plan_takes_long_batches_of_small_matrices():
    for a, b in [((3, 3), (3, 3)), ((8, 8), (8, 8)), ((6, 6), (6, 1)), ((3, 200), (200, 3))]:
        A, B = torch.randn(4096, *a), torch.randn(4096, *b)
        assert is_ours(A, B)
        assert is_ours(A[0], B)
        assert is_ours(A, B, torch.vmap(linalg.matmul))
        assert is_ours(A[:2], B[:2]) and not is_ours(A[:2].requires_grad_(), B[:2])
        assert not is_ours(A[:2], B[:2], torch.vmap(linalg.matmul))
    assert is_ours(torch.randn(4096, 3, 3), torch.randn(3, 3))
    assert not is_ours(*torch.randn(2, 256, 64, 64))


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.float16, torch.bfloat16], ids=str)
def test_other_dtypes_are_torchs(dtype):
    A, B = (10 * torch.rand(2, 1000, 3, 3)).to(dtype)
    assert_close(linalg.matmul(A, B), A @ B, rtol=0, atol=0)


def test_autocast_is_torchs():
    A, B = torch.randn(2, 1000, 3, 3)
    with torch.autocast("cpu"):
        for other in (B, B.bfloat16()):
            assert_close(linalg.matmul(A, other), A @ other, rtol=0, atol=0)


def test_sparse_operands_are_torchs():
    A, B = torch.randn(2, 5, 5)
    assert_close(torch.ops.torch_linalg_ext.linalg_matmul(A.to_sparse(), B), A @ B)
