"""The ops of the Schur form keep a tiny eigenvalue that the entries determine, and still refuse a zero."""

import numpy as np
import pytest
import scipy.linalg
import torch

from torch_linalg_ext import linalg
from torch_linalg_ext._dispatch import plan

pytestmark = [
    pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning"),
    pytest.mark.parametrize(
        "dtype", [torch.float32, torch.float64, torch.complex64, torch.complex128], ids=str
    ),
    pytest.mark.costly(2),
]


def errors(X, truth):
    return (torch.linalg.matrix_norm(X.cpu() - truth) / torch.linalg.matrix_norm(truth)).nan_to_num(torch.inf)


def in_dtype(A, dtype):
    """A, exactly, and with phases if the dtype is complex."""
    phases = torch.tensor([1, 1j, -1, -1j])[torch.arange(A.shape[-1]) % 4]
    return (A * phases * phases.conj()[:, None] if dtype.is_complex else A).to(dtype)


def check_tiny_eigenvalues(dtype, device):
    """A is 1 on a projector P and 1 + 1 / ulp elsewhere, as for a Markov chain with a slow leak."""
    large = 1 / torch.finfo(dtype).eps
    for shares in ([4, 4], [2, 3, 3], [1] * 8, [2, 0, 1, 1, 2, 1, 0, 1]):
        P = in_dtype(torch.tensor(shares).expand(len(shares), -1) / 8, dtype)
        rest = torch.eye(len(P)) - P
        A, Q = ((P + (1 + large) * rest).to(device).requires_grad_(), (P @ P.mH).to(device))
        assert errors(linalg.matrix_log(A), np.log1p(large) * rest) < 1e-3
        assert errors(linalg.solve_continuous_lyapunov(A, Q), P @ P.mH / 2) < 1e-3
        assert errors(linalg.solve_sylvester(A, A, P.to(device)), P / 2) < 1e-3
        (gradient,) = torch.autograd.grad(linalg.matrix_sqrt(A).trace().real, A)
        assert errors(gradient, (P + rest / (1 + large) ** 0.5).mH / 2) < 1e-3


def check_singular_matrices(dtype, device, count):
    """Laplacians, which are exactly singular, and Gram matrices that are singular but for rounding."""
    for n in (2, 9):
        weights = torch.randint(1, 1000, (count, n, n)).double()
        weights, X = weights + weights.mT, torch.randn(count, n, n - 1).double()
        for A, share in [(weights.sum(-1).diag_embed() - weights, 0), (X @ X.mT, 0.02)]:
            A = in_dtype(A, dtype).to(device)
            for _, info in (linalg.matrix_log_ex(A), linalg.solve_continuous_lyapunov_ex(A, A)):
                assert (info != linalg.INFO_OUTSIDE_DOMAIN).sum() <= share * count


def test_tiny_eigenvalues_are_kept(backend, dtype):
    check_tiny_eigenvalues(dtype, backend.device)


def test_singular_matrices_are_refused(backend, dtype):
    check_singular_matrices(dtype, backend.device, 5 if backend.emulated else 200)


def test_both_on_aten(dtype):
    with plan.forced(plan.ATEN):
        check_tiny_eigenvalues(dtype, "cpu")
        check_singular_matrices(dtype, "cpu", 5)


@pytest.mark.parametrize("path", [None, plan.ATEN], ids=["kernels", "aten"])
@pytest.mark.parametrize(("n", "samples"), [(3, 1), (6, 3)])
def test_the_root_of_a_product_of_two_singular_covariances(n, samples, path, dtype):
    """Nearly orthogonal ranges make the zeros so sensitive that rounding takes them well below zero."""
    count = 500  # rounding decides which few of them each library gets wrong
    X, Y = torch.randn(2, count, n, samples, dtype=torch.promote_types(dtype, torch.float64))
    U, _, Vh = torch.linalg.svd(X.mH @ Y)
    truth, A = X @ U @ Vh @ Y.mH, (X @ X.mH).to(dtype) @ (Y @ Y.mH).to(dtype)
    with plan.forced(path):
        ours, info = linalg.matrix_sqrt_ex(A)
    theirs = torch.tensor(np.array([scipy.linalg.sqrtm(a) for a in A.numpy()]))
    tolerance = 30 * torch.finfo(dtype).eps ** 0.5
    wrong = [
        (errors(root, truth) > tolerance).sum() for root in (ours, theirs if A.is_complex() else theirs.real)
    ]
    assert wrong[0] <= 1.5 * wrong[1] + 0.01 * count
    assert info.count_nonzero() <= 0.01 * count
