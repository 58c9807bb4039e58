"""matrix_exp: errors against its condition number, on the hard cases of Higham's "Functions of Matrices"."""

import functools
import math

import mpmath
import numpy as np
import pytest
import scipy.linalg
import torch
from torch.func import grad, jvp

from torch_linalg_ext import linalg
from torch_linalg_ext._dispatch import plan
from torch_linalg_ext.testing import assert_close, matrices

DTYPES = [torch.float32, torch.float64, torch.complex64, torch.complex128]

HARD = {
    "cancelling series": [[-49, 24], [-64, 31]],  # Moler and Van Loan, 1978
    "hump": [[-0.97, 25], [0, -0.3]],
    "close eigenvalues": [[1 + 2**-20, 1], [0, 1 - 2**-20]],
    "overscaling": [[1, 2**26], [0, -1]],  # Al-Mohy and Higham, 2009
    "nilpotent": [[0, 6, 0, 0], [0, 0, 6, 0], [0, 0, 0, 6], [0, 0, 0, 0]],
    "nilpotent and full": [[50, -50], [50, -50]],
    "defective": [[4, 2, 0], [1, 4, 1], [1, 1, 4]],  # Ward, 1977
    "spread eigenvalues": [[-131, 19, 18], [-390, 56, 54], [-387, 57, 52]],
    "fast rotation": [[0, -100, 0], [100, 0, 0], [0, 0, 0]],
    "stiff": [[-(2**14), 2**14, 0], [0, -1, 1], [0, 0, -(2**-10)]],
    "decaying": [[-60, 1], [1, -61]],
    "tiny": [[2**-60, 2**-70], [0, 0]],
}


def exactly(A):
    with mpmath.workdps(50):
        return np.array(mpmath.expm(mpmath.matrix(A.tolist())).tolist(), dtype=np.complex128)


@functools.cache
def truth(name, is_complex):
    """A hard matrix that every dtype holds exactly, a direction, and the exponential's value, derivative and
    condition number there."""
    A = np.float32(HARD[name]).astype(np.complex128) * (1 + 0.5j if is_complex else 1)
    n = len(A)
    E = np.arange(n * n).reshape(n, n) % 3 - 1.0
    whole = exactly(np.block([[A, E], [0 * A, A]]))
    return A, E + 0j, whole[:n, :n], whole[:n, n:], scipy.linalg.expm_cond(A)


def error(x, exact):
    return np.linalg.norm(x.cpu().numpy() - exact) / np.linalg.norm(exact)


def check_hard_cases(dtype, device):
    for name in HARD:
        *inputs, X, dX, condition = truth(name, dtype.is_complex)
        A, E = (torch.tensor(x if dtype.is_complex else x.real).to(device, dtype) for x in inputs)
        value, derivative = jvp(linalg.matrix_exp, (A,), (E,))
        bound = 10 * max(condition, 1) * torch.finfo(dtype).eps
        assert error(value, X) < bound and error(derivative, dX) < bound, name


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_hard_cases(backend, dtype):
    check_hard_cases(dtype, backend.device)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_hard_cases_on_aten(dtype, device):
    with plan.forced(plan.ATEN):
        check_hard_cases(dtype, device)


@pytest.mark.parametrize("n", [32, 33, 130])
@pytest.mark.parametrize(("dtype", "step"), [(torch.float64, 1e5), (torch.complex64, 1e3)], ids=str)
def test_mixed_units_cost_no_digits_at_any_size(n, dtype, step):
    """torch's has no right digit in double precision."""
    M, E = np.random.default_rng(0).standard_normal((2, 4, 4))
    change = step ** np.subtract.outer(np.arange(4), np.arange(4))
    A, dA = (torch.tensor(np.pad(x * change, (0, n - 4))).to(dtype) for x in (M, E))
    for y, exact in zip(jvp(linalg.matrix_exp, (A,), (dA,)), scipy.linalg.expm_frechet(M, E), strict=True):
        assert error(y[:4, :4] / torch.tensor(change), exact) < 30 * torch.finfo(dtype).eps
    assert linalg.matrix_exp(A)[4:].equal(torch.eye(n, dtype=dtype)[4:])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_family_against_scipy(backend, dtype):
    for n in (3, 9) if backend.emulated else (1, 2, 3, 4, 5, 8, 13, 32):
        A = matrices.general(n, dtype=dtype, scalings=["unit"]).matrices
        wide = A.to(torch.complex128).numpy()
        X = linalg.matrix_exp(A.to(backend.device))
        for a, x, expected in zip(wide, X, scipy.linalg.expm(wide), strict=True):
            assert error(x, expected) < 30 * max(np.linalg.norm(a, 2), 1) * torch.finfo(dtype).eps


@pytest.mark.parametrize("path", [None, plan.ATEN], ids=["kernel", "fallback"])
@pytest.mark.parametrize("name", ["overscaling", "stiff", "decaying"])
def test_each_entry_keeps_its_digits(name, path):
    """Scaling for the largest entry must not flatten the others."""
    A, _, X, *_ = truth(name, False)
    with plan.forced(path):
        ours = linalg.matrix_exp(torch.tensor(A.real).float())
    assert_close(ours.double(), torch.tensor(X.real), rtol=2e-5, atol=0)


@pytest.mark.parametrize("n", [4, 8, 12, 20])
@pytest.mark.parametrize("family", ["chain", "stiff generator", "change of units"])
def test_errors_beside_torchs(family, n):
    """Counts the entries that are more than 1% wrong."""
    rates, units = torch.rand(40, n, n, dtype=torch.float64), torch.ones(n, dtype=torch.float64)
    if family == "chain":
        rates = rates.triu(-1).tril(1) * 10 ** (-torch.rand(40, 1, 1))
    elif family == "stiff generator":
        rates = rates * 10 ** (6 * torch.rand(40, n, 1) - 3)
    else:
        units = 2.0 ** torch.randint(-20, 20, (n,)).double()
    Q, change = (rates - rates.sum(-1).diag_embed()).float(), units / units[:, None]
    # With no negative entry the series has no cancellation, and so it is right in every entry.
    shift = -Q.double().diagonal(0, 1, 2).amin(-1)[:, None, None]
    step, term = (Q + shift * torch.eye(n)) / 2**16, torch.eye(n, dtype=torch.float64)
    series = term + sum((term := term @ step / k) for k in range(1, 30))
    exact = torch.linalg.matrix_power(series * (-shift / 2**16).exp(), 2**16) * change
    wrong = [
        (~((exp((Q * change).float()) - exact).abs() <= 0.01 * exact + 1e-36)).sum()
        for exp in (linalg.matrix_exp, torch.linalg.matrix_exp)
    ]
    assert wrong[0] <= 1.5 * wrong[1] + 0.01 * Q.numel()


@pytest.mark.parametrize("path", [None, plan.ATEN], ids=["kernel", "fallback"])
@pytest.mark.parametrize("scale", [2.0**24, 2.0**-40])
def test_derivatives_scale_with_the_loss(path, scale):
    """torch's gradient has no right digit at 2^24."""
    A, W = 2 * torch.randn(4, 4), torch.randn(4, 4)

    def derivatives(scale):
        first = grad(lambda A: (linalg.matrix_exp(A) * W).sum() * scale)
        return first(A), jvp(first, (A,), (W,))[1]

    with plan.forced(path):
        plain, scaled = derivatives(1.0), derivatives(scale)
    assert all(torch.equal(x * scale, y) for x, y in zip(plain, scaled, strict=True))
    assert error(plain[0], scipy.linalg.expm_frechet(A.double().mT.numpy(), W.double().numpy())[1]) < 1e-4


@pytest.mark.parametrize("n", [3, 6])
def test_no_matrix_affects_another(backend, n):
    def value_and_gradient(A):
        X = linalg.matrix_exp(A.requires_grad_())
        weights = torch.ones_like(X)
        weights[4] = 0
        return X.detach(), torch.autograd.grad(X, A, weights)[0]

    A = torch.randn(19, n, n, device=backend.device)
    mixed = A.clone()
    mixed[1], mixed[2], mixed[3, 0, 0], mixed[4] = 1e3 * (A[1] - A[1].mT), 3e38, math.inf, math.nan
    (X, gradient), alone = value_and_gradient(mixed), value_and_gradient(A)
    assert torch.equal(X[5:], alone[0][5:]) and torch.equal(gradient[5:], alone[1][5:])
    assert_close(X[1] @ X[1].mT, torch.eye(n, device=backend.device), rtol=0, atol=2e-3)
    assert not X[2].isfinite().any() and X[3:5].isnan().all()
    assert gradient[3].isnan().all() and not gradient[4].any()
