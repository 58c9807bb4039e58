"""eig at repeated eigenvalues, defective or not."""

import itertools

import pytest
import torch

from torch_linalg_ext import linalg
from torch_linalg_ext.testing import accuracy, assert_close

DTYPES = [torch.float32, torch.float64, torch.complex64, torch.complex128]


def assert_accurate(backend, A):
    L, V = (y.cpu() for y in linalg.eig(A.to(backend.device)))
    assert accuracy.eig_ratio(A, L, V).max() < accuracy.LIMITS["eig"]
    return V


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_3x3_of_zeros_and_signs(backend, dtype):
    A = torch.tensor(list(itertools.product([-1, 0, 1], repeat=9)), dtype=dtype).view(-1, 3, 3)
    assert_accurate(backend, A)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("n", [2, 3, 4, 7])
def test_rotated_jordan_blocks_and_sparse_integers(backend, n, dtype):
    count = 100 if backend.emulated else 2000
    Q = torch.linalg.qr(torch.randn(count, n, n, dtype=dtype)).Q
    pairs = (torch.arange(n - 1) % 2 == 0).diag(1) + (torch.arange(n) // 2).diag()
    assert_accurate(backend, Q @ pairs.to(dtype) @ Q.mH)
    assert_accurate(backend, (torch.randint(-2, 3, Q.shape) * (torch.rand(Q.shape) < 0.4)).to(dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("n", [3, 4, 8, 17, 32])
def test_a_repeated_zero_of_a_symmetric_matrix_has_independent_vectors(backend, n, dtype):
    b = torch.randint(-3, 4, (10 if backend.emulated else 200, n, 1)).to(dtype)
    b[0], b[:, 0] = 1, 1
    A = (b @ b.mT).to(backend.device).requires_grad_()
    assert_accurate(backend, A.detach().cpu())
    linalg.eigvals(A)[:, -1].real.sum().backward()
    assert_close(A.grad.cpu(), b @ b.mT / (b.mT @ b), rtol=0, atol=1000 * torch.finfo(dtype).eps)


def test_the_small_block_of_a_graded_matrix_keeps_its_vectors(backend):
    block = torch.randn(4, 4)
    V = linalg.eig(torch.block_diag(block * 1e-10, torch.ones(1, 1)).to(backend.device)).eigenvectors.cpu()
    images = block.to(V.dtype) @ V[:4, :4]
    assert_close(images, V[:4, :4] * (V[:4, :4].conj() * images).sum(0), rtol=0, atol=1e-4)


def test_derivatives_ignore_the_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        gradient = torch.func.grad(lambda A: linalg.eigvals(A).real.sum())(torch.eye(3, dtype=torch.float32))
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(gradient, torch.eye(3))
