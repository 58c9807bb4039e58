"""generalized_eigh: residuals, errors beside SciPy's, failures and ties."""

import math
import warnings

import numpy as np
import pytest
import scipy.linalg
import torch

from torch_linalg_ext import linalg
from torch_linalg_ext.testing import accuracy, assert_close, matrices

DTYPES = [torch.float32, torch.float64, torch.complex64, torch.complex128]


def covariances(count, n, dtype, samples=None):
    X = torch.randn(count, n, samples or 2 * n, dtype=dtype)
    A = X @ X.mH / X.shape[-1]
    return (A + A.mH) / 2


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_residuals_on_hard_matrices(backend, dtype):
    for n in (2, 3, 6) if backend.emulated else (1, 2, 3, 4, 9, 32, 34):
        A = matrices.hermitian(n, dtype=dtype, scalings=["unit"]).matrices
        B = covariances(len(A), n, dtype) + torch.eye(n) / 4
        large = 2.0 ** (100 if dtype.to_real() == torch.float32 else 900)
        for a, b in [(1, 1), (large, large), (1 / large, 1 / large), (1, large**0.5)][: 4 if n < 32 else 1]:
            operands = (A * a).to(backend.device), (B * b).to(backend.device)
            L, V = linalg.generalized_eigh(*operands)
            assert accuracy.generalized_eigh_ratio(*operands, L, V).max() < accuracy.LIMITS["eigh"]
            assert (L.diff() >= 0).all()


@pytest.mark.parametrize("n", [3, 8, 34])
def test_values_are_wrong_no_more_often_than_scipys(n):
    A, B = covariances(40, n, torch.float32), covariances(40, n, torch.float32)
    units = 10 ** (6 * torch.rand(40, n, 1) - 3)
    units = units * units.mT
    few = covariances(40, n, torch.float32, n) + 1e-5 * torch.eye(n)
    for family, (a, b) in enumerate([(A * units, B * units), (A * units, B), (A, B * units), (A, few)]):
        truth, theirs = (
            torch.tensor(np.array([scipy.linalg.eigh(*pair)[0] for pair in zip(x, y, strict=True)]))
            for x, y in [(a.double(), b.double()), (a, b)]
        )
        mine = linalg.generalized_eigh(a, b).eigenvalues
        wrong = [((L / truth - 1).abs() > 0.01).any(-1).sum() for L in (mine, theirs)]
        assert wrong[0] <= 1.5 * wrong[1] + 1, family


@pytest.mark.parametrize("n", [3, 9, 34])
def test_failures_are_reported_as_lapack_does(backend, n):
    A, B = (covariances(5, n, torch.complex64).to(backend.device) for _ in range(2))
    B[1, 1, 1], B[2, 2, 0], A[3, 1, 0], B[3, 0, 0] = -1, math.inf, math.nan, 0
    A[4, 0, 1] = B[4, 0, 2] = math.nan  # the upper triangles are not read
    L, V, info = linalg.generalized_eigh_ex(A.requires_grad_(), B.requires_grad_())
    assert info.tolist() == [0, n + 2, linalg.INFO_NON_FINITE, linalg.INFO_NON_FINITE, 0]
    assert L[1:4].isnan().all() and V[1:4].isnan().all()
    for gradient in torch.autograd.grad((L, V), (A, B), (L.detach(), V.detach())):
        assert gradient.isfinite().all() and not gradient[1:4].any() and gradient.equal(gradient.mH)
    with pytest.raises(torch.linalg.LinAlgError, match=r"element 1\).*B is not positive.*order 2 "):
        linalg.generalized_eigh(A, B)


@pytest.mark.parametrize("by_formula", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)
def test_a_loss_of_a_tied_cluster_is_exact(backend, dtype, by_formula):
    """V V^H is the inverse of B, whatever basis the tied vectors have."""
    for n in (3, 8):
        B = covariances(19, n, dtype, n + 1) + torch.eye(n) / 100
        A, G = 3 * B + covariances(19, n, dtype, 1), torch.randn_like(B)
        A, B, G = (x.to(backend.device) for x in (A, B, (G + G.mH) / 2))
        _, V = linalg.generalized_eigh(A.requires_grad_(), B.requires_grad_())
        gA, gB = torch.autograd.grad(V @ V.mH, (A, B), G, create_graph=by_formula)
        inverse = B.detach().to(torch.promote_types(dtype, torch.float64)).inverse()
        truth = -inverse @ G.to(inverse.dtype) @ inverse
        for error in (gA, gB - truth):
            assert (error.norm(dim=(1, 2)) < 3e4 * torch.finfo(dtype).eps * truth.norm(dim=(1, 2))).all()


@pytest.mark.parametrize("by_formula", [False, True])
def test_only_a_real_tie_is_held_fixed(by_formula):
    def gradient(second):
        A = torch.tensor([2e-3, second, 1]).diag().requires_grad_()
        L, V = linalg.generalized_eigh(A, torch.tensor([2.0, 1, 1]).diag())
        return torch.autograd.grad(V[0, 1] * V[1, 1] + L.sum(), A, create_graph=by_formula)[0]

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_close(gradient(1.0001e-3)[0, 1].item(), 0.25e7, rtol=1e-2, atol=0)
        assert gradient(1e-3)[0, 1].abs() < 1e-9


@pytest.mark.parametrize("by_formula", [False, True])
@pytest.mark.parametrize("scale", [1, 1e-12])
def test_the_phase_check_does_not_depend_on_the_scale_of_b(scale, by_formula):
    A, B = covariances(1, 4, torch.complex64).requires_grad_(), covariances(1, 4, torch.complex64) * scale
    _, V = linalg.generalized_eigh(A, B)
    torch.autograd.grad(V.abs().square().sum(), A, create_graph=by_formula, retain_graph=True)
    with pytest.raises(RuntimeError, match="phase"):
        torch.autograd.grad(V.imag.sum(), A, create_graph=by_formula)
