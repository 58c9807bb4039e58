"""Single-precision derivatives of graded matrices keep their digits, against torch's double precision."""

import pytest
import torch
from torch.func import grad, jvp

from torch_linalg_ext import linalg
from torch_linalg_ext.testing import errors


def block_triangular(n, dtype=torch.float32):
    """A slow system that drives a fast one."""
    A, k = torch.randn(9, n, n, dtype=dtype), n // 2
    A[:, k:, :k] = 0
    A[:, k:, k:] *= 1e-7
    return A


def small_block_first(n, dtype=torch.float32):
    A, k = torch.linalg.qr(torch.randn(2, 9, n // 2, n // 2, dtype=dtype)).Q, n // 2
    blocks = torch.zeros(9, n, n, dtype=dtype)
    blocks[:, :k, :k], blocks[:, k:, k:] = A[0] * 1e-5, A[1]
    return blocks


def polar_by_hand(A):
    U, S, Vh = torch.linalg.svd(A, full_matrices=False)
    return U @ Vh, Vh.mH * S[..., None, :] @ Vh


def by_real_part(L):
    return L.gather(-1, (L.real + 0.37 * L.imag).argsort())


# The outputs, as a function of a module of linear algebra; and the matrices.
CASES = {
    "eigvals": (lambda m, A: [by_real_part(m.eigvals(A))], lambda: block_triangular(6)),
    "svdvals": (lambda m, A: [m.svdvals(A)], lambda: block_triangular(6)),
    "polar of rows": (
        lambda m, A: (m.polar if m is linalg else polar_by_hand)(A),
        lambda: block_triangular(6),
    ),
    "polar of columns": (
        lambda m, A: (m.polar if m is linalg else polar_by_hand)(A),
        lambda: torch.randn(9, 6, 4) * torch.tensor([1e-7, 1, 1e-6, 1]),
    ),
    "lu_factor": (
        lambda m, A: m.lu_factor(A)[:1],
        lambda: torch.randn(9, 4, 7) * torch.tensor([1e-7, 1, 1e-3, 1e-5])[:, None],
    ),
    "pinv": (lambda m, A: [m.pinv(A)], lambda: small_block_first(6)),
    "complex pinv": (lambda m, A: [m.pinv(A)], lambda: small_block_first(4, torch.complex64)),
}


@pytest.mark.parametrize("name", CASES)
def test_gradient_and_second_derivative(backend, name):
    function, matrices = CASES[name]
    A = matrices()
    wide = A.to(torch.promote_types(A.dtype, torch.float64))
    truth = errors.derivatives(lambda A: function(torch.linalg, A), wide)
    found = errors.derivatives(lambda A: function(linalg, A), A.to(backend.device))
    for y, right in zip(found, truth, strict=True):
        assert errors.relative_errors(y, right).max() < 1e-3


@pytest.mark.parametrize("name", CASES)
def test_forward_over_reverse(name):
    function, matrices = CASES[name]
    A = matrices()
    weights, direction = [torch.randn(y.shape) for y in function(linalg, A)], A * torch.randn(A.shape)

    def second(module, A):
        def loss(A):
            return sum((w * y).real.sum() for w, y in zip(weights, function(module, A), strict=True))

        return jvp(grad(loss), (A,), (direction.to(A),))[1]

    truth = second(torch.linalg, A.to(torch.promote_types(A.dtype, torch.float64)))
    assert errors.relative_errors(second(linalg, A), truth).max() < 1e-3
