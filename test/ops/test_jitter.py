"""cholesky_with_jitter: which rung each matrix gets."""

import math

import pytest
import torch

from torch_linalg_ext import linalg
from torch_linalg_ext.testing import accuracy, assert_close

DTYPES = [torch.float32, torch.float64, torch.complex64, torch.complex128]


def with_least_eigenvalues(least, n, dtype):
    """Hermitian matrices whose diagonals have the mean 1."""
    least = torch.tensor(least, dtype=torch.float64).unsqueeze(-1)
    values = torch.cat([least, ((n - least) / (n - 1)).expand(-1, n - 1)], -1)
    V = torch.linalg.qr(torch.randn(len(least), n, n, dtype=torch.promote_types(dtype, torch.float64))).Q
    A = V * values.unsqueeze(-2) @ V.mH
    return ((A + A.mH) / 2).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_matrix_gets_the_first_rung_that_works(backend, dtype):
    least = [0.1, -5e-5, -5e-4, 0.5, -5e-3, -5e-2, -5e-5]
    rungs = torch.tensor([0, 1e-4, 1e-3, 0, 1e-2, math.nan, 1e-4], dtype=dtype.to_real())
    for n in (2, 3, 8, 11, 32, 34):
        for scale in (1.0, 2.0**-90, 2.0**120) if n < 11 else (1.0,):
            A = (with_least_eigenvalues(least, n, dtype) * scale).to(backend.device)
            L, jitter, info = linalg.cholesky_with_jitter_ex(A)
            assert_close(jitter.cpu() / scale, rungs, rtol=1e-5, atol=0, equal_nan=True)
            assert info.sign().tolist() == [0, 0, 0, 0, 0, 1, 0] and L[5].isnan().all()
            shifted = A + jitter[:, None, None] * torch.eye(n, device=backend.device)
            assert accuracy.cholesky_ratio(shifted, L)[info.cpu() == 0].max() < 30
            assert torch.equal(L[jitter == 0], linalg.cholesky_ex(A).L[jitter == 0])


@pytest.mark.parametrize(("dtype", "smallest"), [(torch.float32, 1e-6), (torch.float64, 1e-14)])
def test_the_default_ladder_starts_near_rounding(dtype, smallest):
    jitter = linalg.cholesky_with_jitter(torch.full((4, 4), 4, dtype=dtype)).jitter
    assert_close(jitter.item(), 4 * smallest, rtol=1e-6, atol=0)


def test_the_ladder_includes_both_ends():
    A = with_least_eigenvalues([-0.2, -0.4, -0.9, -1.1], 3, torch.float64)
    jitter = linalg.cholesky_with_jitter_ex(A, smallest=0.25, largest=1.0, growth=2.0).jitter
    assert_close(jitter.tolist(), [0.25, 0.5, 1.0, math.nan], equal_nan=True)


@pytest.mark.parametrize("n", [3, 34])
def test_hopeless_matrices_fail_and_pass_no_gradient(n):
    A = torch.stack([torch.eye(n), torch.zeros(n, n), -torch.eye(n), torch.full((n, n), math.inf)])
    L, jitter, info = linalg.cholesky_with_jitter_ex(A.requires_grad_())
    assert info.tolist() == [0, 1, 1, linalg.INFO_NON_FINITE]
    (gradient,) = torch.autograd.grad((L, jitter), A, (L.detach(), jitter.detach()))
    assert_close(gradient[0], torch.eye(n) / 2)
    assert not gradient[1:].any()


def test_a_smooth_kernel_matrix_is_repaired():
    x = torch.linspace(0, 1, 24)
    A = (-(x[:, None] - x).square()).exp()
    assert linalg.cholesky_ex(A).info > 0
    L, jitter = linalg.cholesky_with_jitter(A)
    assert 0 < jitter <= 1.1e-5
    assert_close(L @ L.mT, A, rtol=0, atol=2e-5)


@pytest.mark.parametrize("n", [3, 9, 34])
def test_a_large_variance_does_not_swamp_the_small_ones(backend, n):
    small = 2.0**-14 * torch.ones(2, 2)
    A = torch.stack(
        [torch.block_diag(1e6 * torch.eye(n - 2), block) for block in (small, small - 1e-5 * torch.eye(2))]
    )
    L, jitter = (y.cpu() for y in linalg.cholesky_with_jitter(A.to(backend.device)))
    assert 0 < jitter[0] < 1e-5 * 2.0**-14 and 1e-5 < jitter[1] < 1e-4
    assert_close((L @ L.mT)[0, -2:, -2:], small, rtol=2e-5, atol=0)
