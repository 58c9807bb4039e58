"""The ops of the Schur form on sparse matrices in shuffled units, whose small values QR iteration loses."""

import functools

import mpmath
import numpy as np
import pytest
import torch

from torch_linalg_ext import fuse, linalg
from torch_linalg_ext._dispatch import plan

N = 6
OPS = {
    "sqrt": linalg.matrix_sqrt_ex,
    "log": linalg.matrix_log_ex,
    "lyapunov": lambda A: linalg.solve_continuous_lyapunov_ex(A, torch.eye(N).to(A)),
}


def truths_of(A):
    with mpmath.workdps(100):
        L, V = mpmath.eig(mpmath.matrix(A.tolist()))
        W = V**-1
        C = W * W.H
        Y = mpmath.matrix([[C[i, j] / (L[i] + mpmath.conj(L[j])) for j in range(N)] for i in range(N)])
        roots, logs = (mpmath.diag(list(map(f, L))) for f in (mpmath.sqrt, mpmath.log))
        return np.array([X.tolist() for X in (V * roots * W, V * logs * W, V * Y * V.H)], complex).real


@functools.cache
def chains(decades):
    """Units for both sides, for the rows and for the columns, with every other one small."""
    generator, count = torch.Generator().manual_seed(0), 12
    M = (torch.randn(count, N, N, generator=generator) / 5 + torch.eye(N)).triu(-1).tril(1).double()
    places = (torch.arange(N) % 2 + torch.rand(count, N, generator=generator)).double() / 2
    units = 10 ** (decades * (places.unsqueeze(2) - 0.5))
    A = torch.cat([M * (units * units.mT).sqrt(), M * units, M * units.mT]).float()
    return A, dict(zip(OPS, torch.tensor(np.array([truths_of(a) for a in A])).unbind(1), strict=True))


def errors(X, truth):
    return (X.cpu() - truth).abs().amax((1, 2)) / truth.abs().amax((1, 2))


@pytest.mark.parametrize("name", OPS)
def test_twelve_decades_are_right_or_reported(name, backend):
    """Only the CPU has the time to try again."""
    A, truths = chains(12)
    X, info = OPS[name](A.to(backend.device))
    assert X[info != 0].isnan().all() and not (errors(X, truths[name]) > 0.01).any()
    assert backend.device != "cpu" or not info.any()


@pytest.mark.parametrize("name", OPS)
def test_twelve_decades_on_aten_and_fused(name):
    A, truths = chains(12)
    with plan.forced(plan.ATEN):
        assert errors(OPS[name](A).result, truths[name]).max() < 0.01
    assert errors(fuse(OPS[name], strict=True)(A).result, truths[name]).max() < 0.01


def test_the_derivative_has_the_small_values_too():
    """That of the logarithm's trace is the inverse."""
    A = chains(12)[0][:12].clone().requires_grad_()
    (gradient,) = torch.autograd.grad(linalg.matrix_log(A).diagonal(0, 1, 2).sum(), A)
    with mpmath.workdps(50):
        inverses = np.array([(mpmath.matrix(a) ** -1).tolist() for a in A.tolist()], float)
    assert errors(gradient, torch.tensor(inverses).mT).max() < 1e-3


@pytest.mark.parametrize("path", [None, plan.ATEN], ids=["kernels", "aten"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", OPS)
def test_beyond_double_precision_a_failure_is_reported(name, dtype, path):
    A, truths = chains(24)
    with plan.forced(path):
        X, info = OPS[name](A.to(dtype))
    assert X[info != 0].isnan().all() and (info == 0).sum() >= len(A) / 4
    assert errors(X, truths[name])[info == 0].max() < 0.01
