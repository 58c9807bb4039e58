"""Shapes and devices that go to ATen keep our order, signs and failures."""

import pytest
import torch

from torch_linalg_ext import linalg
from torch_linalg_ext._dispatch import plan
from torch_linalg_ext._fallbacks.handover import one_by_one_on_failure
from torch_linalg_ext.testing import accuracy, assert_close

OPS = "inv det slogdet cholesky qr eigh eigvalsh svd svdvals pinv eig eigvals polar matrix_logh"


def outputs_and_gradient(op, A):
    A = A.clone().requires_grad_()
    outputs = op(A)
    outputs = tuple(outputs) if isinstance(outputs, tuple) else (outputs,)
    weights = [torch.arange(y.numel()).view(y.shape).cos() for y in outputs]
    loss = sum(((y * y.conj()).real * w).sum() for y, w in zip(outputs, weights, strict=True))
    with torch.no_grad():
        without_grad = op(A)
    return outputs, without_grad, torch.autograd.grad(loss, A)


@pytest.mark.parametrize("shape", [(5, 4, 4), (7, 7), (2, 0, 0), (0, 3, 3)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("name", OPS.split())
def test_aten_and_our_kernels_agree(name, dtype, shape):
    A = torch.randn(shape, dtype=dtype)
    if name in ("cholesky", "matrix_logh"):
        A = A @ A.mH + torch.eye(shape[-1])
    ours = outputs_and_gradient(getattr(linalg, name), A)
    with plan.forced(plan.ATEN) as ran:
        assert_close(outputs_and_gradient(getattr(linalg, name), A), ours, rtol=1e-8, atol=1e-8)
    assert {call.backend for call in ran} == {plan.ATEN}


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_eigenvalues_with_tied_real_parts_have_one_order(dtype):
    A = torch.randn(4, 7, 7, dtype=torch.float64)
    A = (A - A.mT + torch.eye(7)).to(dtype)
    ours = linalg.eigvals(A)
    assert (ours.imag[:, 1::2] > 0).all() and (ours.imag[:, 1::2].diff() > 0).all()
    with plan.forced(plan.ATEN):
        assert_close(linalg.eigvals(A), ours)


@pytest.mark.parametrize("n", [17, 33, 80])
def test_eig_of_one_entry_among_tiny_ones(n):
    A = torch.randn(4, n, n, dtype=torch.float64) * 1e-170
    A[:, 0, 0] = 1
    assert (accuracy.eig_ratio(A, *linalg.eig(A)) < accuracy.LIMITS["eig"]).all()


@pytest.mark.parametrize("smallest", [0, 1e-310])
def test_a_large_singular_matrix_has_the_adjugate_as_gradient(smallest):
    A = torch.diag(torch.tensor([smallest, 3.0] + [1.0] * 31, dtype=torch.float64)).requires_grad_()
    expected = torch.zeros_like(A)
    expected[0, 0] = 3
    assert_close(torch.autograd.grad(linalg.det(A), A)[0], expected)


def test_a_routine_that_does_not_converge_fails_only_that_matrix():
    def routine(A):
        if (A == 7).any():
            raise torch.linalg.LinAlgError("no convergence")
        return (A.sum((-2, -1)),)

    A = torch.tensor([1.0, 7.0, 2.0]).view(3, 1, 1)
    sums, info = one_by_one_on_failure(routine, A)
    assert info.tolist() == [0, 1, 0] and sums[::2].tolist() == [1, 2] and A[1] == 7
