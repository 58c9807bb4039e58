"""lu, lu_factor, lu_solve and cholesky_inverse: LAPACK's ratios, and exchanging factors with torch."""

import contextlib
import math

import pytest
import torch
from torch.func import jvp, vjp

from torch_linalg_ext import linalg
from torch_linalg_ext._dispatch import plan
from torch_linalg_ext.testing import accuracy, assert_close, matrices

over_dtypes = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.complex64, torch.complex128], ids=str
)


@pytest.fixture(params=[None, plan.ATEN], ids=["kernel", "fallback"])
def either_path(request):
    with plan.forced(request.param):
        yield


def sizes(backend):
    return (3, 9) if backend.emulated else (1, 2, 3, 4, 5, 8, 9, 17, 32)


def on(backend, op, *args, **kwargs):
    result = op(*(x.to(backend.device) for x in args), **kwargs)
    return result.cpu() if isinstance(result, torch.Tensor) else [y.cpu() for y in result]


@over_dtypes
def test_lu_of_the_hard_matrices(backend, dtype):
    for shape in [*((n, n) for n in sizes(backend)), (7, 1), (1, 7), (12, 5), (5, 12)]:
        A = matrices.general(*shape, dtype=dtype).matrices
        (P, L, U), (LU, pivots, info) = on(backend, linalg.lu, A), on(backend, linalg.lu_factor_ex, A)
        assert accuracy.lu_ratio(A, P, L, U).max() < accuracy.LIMITS["lu"], shape
        assert L.abs().max() <= (1.4143 if dtype.is_complex else 1)
        assert all(map(torch.equal, (P, L, U), torch.lu_unpack(LU, pivots)))
        is_zero = U.diagonal(0, 1, 2) == 0
        assert is_zero.any() and torch.equal(info.long(), (is_zero.int().argmax(-1) + 1) * is_zero.any(-1))


@over_dtypes
def test_factors_are_interchangeable_with_torchs(backend, dtype):
    for n in sizes(backend):
        A, B = torch.randn(2, 19, n, n, dtype=dtype)
        ours, theirs = on(backend, linalg.lu_factor, A), torch.linalg.lu_factor(A)
        for X, system in [
            (torch.linalg.lu_solve(*ours, B), A),
            (on(backend, linalg.lu_solve, *theirs, B), A),
            (on(backend, linalg.lu_solve, *theirs, B, adjoint=True), A.mH),
            (on(backend, linalg.lu_solve, *theirs, B.mT, left=False).mT, A.mT),
        ]:
            assert accuracy.solve_ratio(system, B, X).max() < accuracy.LIMITS["solve"]


@over_dtypes
def test_cholesky_inverse_of_the_hard_matrices(backend, dtype):
    for n in sizes(backend):
        scalings = ["unit", "sqrt_underflow", "sqrt_overflow"]
        A = matrices.positive_definite(n, dtype=dtype, scalings=scalings).matrices
        L = linalg.cholesky(A)
        X = on(backend, linalg.cholesky_inverse, L + torch.full_like(L, math.nan).triu(1))
        assert accuracy.inv_ratio(A, X).max() < accuracy.LIMITS["inv"], n
        assert torch.equal(X, X.mH)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize(
    ("op", "shape"),
    [
        *((lambda A: linalg.lu_factor(A).LU, shape) for shape in [(3, 3), (9, 9), (10, 4), (4, 10)]),
        *((linalg.cholesky_inverse, shape) for shape in [(3, 3), (9, 9)]),
    ],
)
def test_backward_kernels_equal_the_formulas(backend, op, shape, dtype):
    A, g = torch.randn(2, 19, *shape, dtype=dtype, device=backend.device)
    A.diagonal(0, 1, 2).add_(4)
    A[0], g[0] = math.nan, 0
    (fused,) = torch.autograd.grad(op(A.requires_grad_()), A, g)
    assert_close(fused, vjp(op, A.detach())[1](g)[0])
    assert not fused[0].any()


@pytest.mark.usefixtures("either_path")
def test_singular_and_non_finite_matrices():
    A = torch.tensor([[[1.0, 2], [2, 4]], [[1, 0], [math.inf, 1]], [[1, 2], [3, 4]]], requires_grad=True)
    LU, pivots, info = linalg.lu_factor_ex(A)
    assert LU[0].tolist() == [[2, 4], [0.5, 0]] and LU[1].isnan().all()
    assert info.tolist() == [2, linalg.INFO_NON_FINITE, 0]
    LU.sum().backward()
    assert not A.grad[:2].any() and A.grad[2].any()
    X = linalg.lu_solve(LU.detach(), pivots, torch.ones(2, 1))
    assert X[:2].isnan().all() and torch.allclose(X[2], torch.tensor([[-1.0], [1]]))
    assert linalg.lu_factor(A[1:]).LU[0].isnan().all()
    X, info = linalg.cholesky_inverse_ex(A.detach() * torch.tensor([1, 0.0]))
    assert X.isnan().all() and info.tolist() == [2, linalg.INFO_NON_FINITE, 2]


@pytest.mark.parametrize(
    "path",
    [contextlib.nullcontext, plan.forced, lambda: plan.forced(plan.ATEN)],
    ids=["shortcut", "kernel", "fallback"],
)
@pytest.mark.parametrize("pivots", [[0, 1], [1, 3]])
def test_pivots_that_name_no_row_are_refused(pivots, path):
    with path(), pytest.raises(RuntimeError, match="pivots must lie between 1 and 2"):
        linalg.lu_solve(torch.eye(2), torch.tensor(pivots, dtype=torch.int32), torch.ones(2, 1))


def test_the_forward_derivative_of_cholesky_inverse():
    """torch's is wrong."""
    _, derivative = jvp(linalg.cholesky_inverse, (torch.tensor([[3.0]]),), (torch.ones(1, 1),))
    assert_close(derivative, torch.tensor([[-2 / 27]]))


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("name", ["solve", "slogdet"])
def test_a_gradient_uses_the_factors_that_served_the_forward_pass(backend, name, create_graph):
    """Of these matrices, whose rows differ in scale, some have a zero pivot only when they are transposed."""
    scales = torch.tensor([0.0, 1.0, -1.0, 1e-9])
    A = scales[torch.randint(4, (4000, 4, 4))].to(backend.device)
    A = A[(linalg.lu_factor_ex(A).info == 0) & (linalg.lu_factor_ex(A.mT).info != 0)]
    b = torch.ones_like(A[..., :1])
    A = A[linalg.inv(A).abs().amax((1, 2)) < 1e12].requires_grad_()
    y = linalg.solve(A, b[: len(A)]) if name == "solve" else linalg.slogdet(A).logabsdet
    assert len(A) and torch.autograd.grad(y.sum(), A, create_graph=create_graph)[0].isfinite().all()


def test_a_complete_q_with_a_reflector_that_stays_the_identity():
    def null_basis(column):
        return linalg.qr(torch.stack([torch.eye(4).double()[0], column], 1), "complete").Q[:, 2:]

    column = torch.randn(4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(null_basis, column, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(null_basis, column)
