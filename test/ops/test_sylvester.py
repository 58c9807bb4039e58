"""The equations of Sylvester and Lyapunov: residuals, errors beside SciPy's, and failures."""

import itertools
import math

import numpy as np
import pytest
import scipy.linalg
import scipy.signal
import torch

from torch_linalg_ext import linalg
from torch_linalg_ext._dispatch import plan
from torch_linalg_ext.testing import accuracy, assert_close, matrices

DTYPES = [torch.float32, torch.float64, torch.complex64, torch.complex128]


def wide(A):
    return A.cpu().to(torch.promote_types(A.dtype, torch.float64))


def by_kronecker(A, B, Q, discrete=False):
    """One linear system in all the unknowns, in double precision."""
    A, B, (m, n) = wide(A), wide(B).mT.contiguous(), Q.shape
    if discrete:
        K = torch.eye(m * n) - torch.kron(A, B)
    else:
        K = torch.kron(A, torch.eye(n)) + torch.kron(torch.eye(m), B)
    return torch.linalg.solve(K, wide(Q).flatten()).view(m, n)


def check_residuals(n, dtype, device):
    A = matrices.general(n, dtype=dtype, scalings=["unit"]).matrices.to(device)
    B, Q = A.roll(1, 0).flip(-1, -2) / 3, torch.randn_like(A)
    shifted, small = A + 3 * n * torch.eye(n, device=device), A / (3 * n)
    for solve, operands, ratio in [
        (linalg.solve_sylvester_ex, (A, B, Q), accuracy.sylvester_ratio),
        (
            linalg.solve_continuous_lyapunov_ex,
            (A, Q),
            lambda A, Q, X: accuracy.sylvester_ratio(A, A.mH, Q, X),
        ),
        (linalg.solve_discrete_lyapunov_ex, (A, Q), accuracy.discrete_lyapunov_ratio),
    ]:
        X, info = solve(*operands)
        solved = (info == 0).cpu()
        assert solved.any() and set(info.tolist()) <= {0, linalg.INFO_OUTSIDE_DOMAIN}
        if X[solved].isfinite().logical_not().any():  # as it may be, if the solution is out of all proportion
            sizes = solve(*map(wide, operands)).result.abs().amax((-2, -1))
            solved &= sizes < torch.finfo(dtype).max ** 0.5
        assert ratio(*operands, X)[solved].max() < 30
    assert accuracy.sylvester_ratio(shifted, B, Q, linalg.solve_sylvester(shifted, B, Q)).max() < 30
    assert accuracy.discrete_lyapunov_ratio(small, Q, linalg.solve_discrete_lyapunov(small, Q)).max() < 30


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_residuals_on_hard_matrices(backend, dtype):
    for n in (2, 3, 6) if backend.emulated else (1, 2, 3, 4, 9, 32):
        check_residuals(n, dtype, backend.device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex128], ids=str)
def test_residuals_on_aten(dtype):
    with plan.forced(plan.ATEN):
        check_residuals(12, dtype, "cpu")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_scipys_conventions_at_any_shape_and_scale(backend, dtype):
    info = torch.finfo(dtype)
    for m, n in [(3, 3), (1, 5), (32, 2), (7, 19), (32, 32)]:
        A, B = (torch.randn(k, k, dtype=dtype) / (3 * k**0.5) for k in (m, n))
        Q, square = torch.randn(m, n, dtype=dtype), torch.randn(m, m, dtype=dtype)
        for name, operands in [
            ("sylvester", (A + torch.eye(m), B + torch.eye(n), Q)),
            ("continuous_lyapunov", (A - torch.eye(m), square)),
            ("discrete_lyapunov", (A, square)),
        ]:
            truth = torch.tensor(getattr(scipy.linalg, f"solve_{name}")(*(wide(x).numpy() for x in operands)))
            scalable = m < 9 and name != "discrete_lyapunov"
            for scale in (1, info.tiny / info.eps, info.max * info.eps) if scalable else (1,):
                X = getattr(linalg, f"solve_{name}")(*(x.to(backend.device) * scale for x in operands))
                assert (wide(X) - truth).norm() < 100 * info.eps * truth.norm()


def stable_systems(n, rng):
    """State matrices in continuous time, as users have them."""
    dense = rng.standard_normal((n, n)) / n**0.5 - 2 * np.eye(n)
    units = 10.0 ** rng.uniform(-4, 4, (n, 1))
    companion = scipy.linalg.companion(np.poly(-np.geomspace(1e-2, 10, n) * rng.uniform(0.5, 2, n)))
    stiffness = np.diag(10.0 ** rng.uniform(0, 6, n // 2))
    identity = np.eye(n // 2)
    rates = rng.exponential(size=(n, n)) ** 4
    return {
        "units": dense * units / units.T,
        "graded": dense * units**0.5 * units.T**0.5,
        "companion": companion,
        "flipped_companion": companion[::-1, ::-1].T.copy(),
        "oscillators": np.block([[0 * identity, identity], [-stiffness, -0.02 * stiffness**0.5]]),
        "hessenberg": scipy.linalg.hessenberg(dense),
        "nearly_triangular": np.triu(dense) * units / units.T + 1e-12 * np.eye(n, k=1 - n),
        "leaky_chain": rates - np.diag(rates.sum(1) + 0.01),
    }


@pytest.mark.parametrize("path", [None, plan.ATEN], ids=["kernels", "aten"])
@pytest.mark.parametrize("n", [2, 4, 8])
def test_gramians_are_wrong_no_more_often_than_scipys(n, path):
    """Each variance is compared with itself."""
    rng, Q = np.random.default_rng(0), -torch.eye(n)
    draws = [stable_systems(n, rng) for _ in range(20)]
    for family in draws[0]:
        A = torch.tensor(np.array([draw[family] for draw in draws])).float()
        truth = torch.stack([by_kronecker(a, a.T, Q) for a in A])
        theirs = torch.tensor(np.array([scipy.linalg.solve_sylvester(a, a.T, Q.numpy()) for a in A.numpy()]))
        with plan.forced(path):
            mine = linalg.solve_continuous_lyapunov_ex(A, Q).result
        wrong = [
            (~((X / truth).diagonal(0, -2, -1) - 1).abs().le(0.01).all(-1)).sum() for X in (mine, theirs)
        ]
        assert wrong[0] <= 1.5 * wrong[1], family


@pytest.mark.parametrize("path", [None, plan.ATEN], ids=["kernels", "aten"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_singular_equations_fail_alone(dtype, path):
    turn = torch.linalg.qr(torch.randn(3, 3, dtype=torch.float64)).Q
    spin = torch.tensor([[0.0, 1, 0], [-1, 0, 0], [0, 0, -0.5]]).double()  # singular in both times
    laplacian = 1 - 3 * torch.eye(3).double()
    A = torch.stack([-torch.eye(3) / 2, spin, turn @ spin @ turn.T, laplacian, math.nan * spin]).to(dtype)
    codes = [0, *[linalg.INFO_OUTSIDE_DOMAIN] * 3, linalg.INFO_NON_FINITE]
    Q = torch.ones(3, 3, dtype=dtype, requires_grad=True)
    with plan.forced(path):
        X, info = linalg.solve_continuous_lyapunov_ex(A.requires_grad_(), Q)
        gA, gQ = torch.autograd.grad(X, (A, Q), X.detach())
        assert info.tolist() == codes and X[1:].isnan().all()
        assert not gA[1:].any()
        assert_close([X[0], gQ], [-Q, Q])
        assert linalg.solve_discrete_lyapunov_ex(A[:2], Q).info.tolist() == codes[:2]
        assert linalg.solve_continuous_lyapunov(A[4], Q).isnan().all()


def test_info_describes_the_coefficients_alone():
    A, B = torch.eye(2).expand(2, 1, 2, 2), torch.tensor([1.0, -1, 2]).view(3, 1, 1)
    for Q in (torch.ones(2, 1), torch.full((4, 2, 3, 2, 1), math.nan), torch.ones(0, 1, 1, 2, 1)):
        assert linalg.solve_sylvester_ex(A, B, Q).info.tolist() == [[0, linalg.INFO_OUTSIDE_DOMAIN, 0]] * 2
        with pytest.raises(torch.linalg.LinAlgError, match=r"Batch element \(0, 1\).*singular"):
            linalg.solve_sylvester(A, B, Q)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("discrete", [False, True])
def test_gradients_at_defective_matrices(backend, discrete, dtype):
    for n in (3, 7):
        A = (torch.eye(n) / 2 + torch.ones(n - 1).diag(1) / 4).to(dtype).requires_grad_()
        Q, G = torch.randn(2, n, n, dtype=dtype)
        solve = linalg.solve_discrete_lyapunov if discrete else linalg.solve_continuous_lyapunov
        mine, truth = (
            solve(A.to(backend.device), Q.to(backend.device)).cpu(),
            by_kronecker(A, A.mH, Q, discrete),
        )
        assert_close(*(torch.autograd.grad(X, A, G) for X in (mine, truth)), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("size", [4, 33])
def test_filters_in_companion_form(backend, size, dtype):
    """Their entries span ten decades, and the other coefficient may be of any size beside them."""

    def padded(A):
        return torch.block_diag(torch.tensor(A), -torch.eye(size - 4).double()).to(dtype)

    filters = [scipy.linalg.companion(scipy.signal.butter(4, x, analog=True)[1]) for x in (300, 0.01)]
    for a, b in itertools.product(filters, [*filters, -1e8 * np.eye(4), -np.diag([1e-3, 1, 1e3, 1e6])]):
        Q = torch.zeros(size, size, dtype=dtype)
        Q[0, 0] = 1
        A, B = padded(a).requires_grad_(), padded(b)
        X = linalg.solve_sylvester(*(x.to(backend.device) for x in (A, B, Q))).cpu()[:4, :4]
        truth = by_kronecker(A[:4, :4], B[:4, :4], Q[:4, :4])
        assert (X - truth).norm() < 1e-4 * truth.norm()
        ours, exact = (torch.autograd.grad(Y.real.sum(), A)[0] for Y in (X, truth))
        assert (ours - exact).norm() < 1e-4 * exact.norm()


def check_right_or_refused(device, count):
    """Some of these are beyond the Schur form: a chain whose links differ by twelve decades in any order.
    Without the refusal, one in ten of those is wrong."""
    n, Q = 12, torch.eye(12)
    units = 10 ** (-6 * torch.rand(count, n, 1))
    M = torch.randn(count, n, n) / 4 + Q
    for even, least, most_wrong in [(M / 4 + Q, 1, 0), (M.triu(-1).tril(1), 0.2, 0.02)]:
        A = even * units * units.mT
        X, info = (y.cpu() for y in linalg.solve_continuous_lyapunov_ex(A.to(device), Q.to(device)))
        assert (info == 0).float().mean() >= least and X[info != 0].isnan().all()
        truth = torch.stack([by_kronecker(a, a.mH, Q) for a in A])
        wrong = (X - truth).norm(dim=(1, 2)) > 0.01 * truth.norm(dim=(1, 2))
        assert wrong.sum() <= most_wrong * count


def test_graded_equations_are_solved_or_refused(backend):
    check_right_or_refused(backend.device, 6 if backend.emulated else 200)


def test_graded_equations_are_solved_or_refused_on_aten():
    with plan.forced(plan.ATEN):
        check_right_or_refused("cpu", 10)


def check_hidden_singularities(dtype, device, count):
    for n in (3, 6):
        left, right = torch.randint(-9, 10, (2, count, n, n - 1)).to(device, dtype)
        A, Q = torch.randn(count, n, n, dtype=dtype).to(device), torch.eye(n, dtype=dtype, device=device)
        chain = torch.randint(1, 2**20 // n, (count, n, n)).to(device, dtype) / 2**20
        chain = chain + (1 - chain.sum(-1)).diag_embed()
        for X, info in [
            linalg.solve_continuous_lyapunov_ex(left @ right.mT, Q),
            linalg.solve_discrete_lyapunov_ex(chain, Q),
            linalg.solve_sylvester_ex(A, -A.mT, Q),
            linalg.matrix_log_ex(left @ right.mT),
        ]:
            assert info.eq(linalg.INFO_OUTSIDE_DOMAIN).all() and X.isnan().all()
        leaky = chain * (1 - 1000 * torch.finfo(dtype).eps)
        assert not linalg.solve_discrete_lyapunov_ex(leaky, Q).info.any()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rounding_hides_no_singular_equation(backend, dtype):
    """Far from normal, an eigenvalue is off by many ulps."""
    check_hidden_singularities(dtype, backend.device, 8 if backend.emulated else 300)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex128], ids=str)
def test_rounding_hides_no_singular_equation_on_aten(dtype):
    with plan.forced(plan.ATEN):
        check_hidden_singularities(dtype, "cpu", 10)


def test_a_nearly_singular_equation_is_right_or_refused(backend):
    count = 30 if backend.emulated else 1000
    weights = 10 ** (6 * torch.rand(count, 3, 3))
    weights = (weights + weights.mT) * (1 - torch.eye(3))
    A, Q = weights - (weights.sum(-1) + 1).diag_embed(), torch.randn(count, 3, 3)
    X, info = (
        y.cpu() for y in linalg.solve_continuous_lyapunov_ex(A.to(backend.device), Q.to(backend.device))
    )
    L, V = torch.linalg.eigh(A.double())
    expected = V @ (V.mT @ Q.double() @ V / (L[:, :, None] + L[:, None])) @ V.mT
    errors = (X - expected).abs().amax((1, 2)) / expected.abs().amax((1, 2))
    assert (info == 0).sum() > 0.9 * count and errors[info == 0].max() < 1e-2
