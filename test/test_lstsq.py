"""lstsq: LAPACK's ratios, errors beside torch's, and what it promises at any rank."""

import math

import numpy as np
import pytest
import scipy.linalg
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.func import vmap

from torch_linalg_ext import linalg
from torch_linalg_ext._dispatch import plan
from torch_linalg_ext.testing import accuracy, assert_close, errors, matrices

DTYPES = [torch.float32, torch.float64, torch.complex64, torch.complex128]
SHAPES = [(1, 1), (2, 2), (3, 3), (6, 3), (3, 6), (7, 1), (1, 7), (9, 8), (5, 17), (100, 3), (20, 20)]


@pytest.fixture(params=[None, plan.ATEN], ids=["kernel", "fallback"])
def either_path(request):
    with plan.forced(request.param):
        yield


def of_rank(rank, m, n, dtype, count=19):
    """Matrices whose singular values are 1 to 2, or zero."""
    U, V = (torch.linalg.qr(torch.randn(count, size, rank, dtype=dtype)).Q for size in (m, n))
    return U * torch.linspace(1, 2, rank, dtype=dtype.to_real()) @ V.mH


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_ratios_on_the_hard_matrices(backend, dtype):
    for m, n in SHAPES[2::2] if backend.emulated else [*SHAPES, (32, 32)]:
        batch = matrices.general(m, n, dtype=dtype)
        A = batch.matrices[: 35 if backend.emulated else None]
        consistent = A @ torch.randn(len(A), n, 1, dtype=dtype)
        B = torch.cat(
            [consistent, torch.randn_like(consistent) * A.abs().amax((1, 2), True).clamp(max=1)], -1
        )
        X, _, rank, _, info = (y.cpu() for y in linalg.lstsq_ex(A.to(backend.device), B.to(backend.device)))
        assert not info.any()
        assert accuracy.lstsq_ratio(A, B, X).max() < accuracy.LIMITS["lstsq"], (m, n)
        residual = accuracy.solve_ratio(A, consistent, X[..., :1]) / max(m, n)
        assert residual[rank == min(m, n)].max() < accuracy.LIMITS["lstsq"], (m, n)
        # The rank is that of the true singular values, to within their rounding errors.
        S = torch.from_numpy(np.linalg.svd(A.to(torch.complex128).numpy(), compute_uv=False))
        cut_off = S[:, :1] * max(m, n) * torch.finfo(dtype).eps
        assert ((S > 2 * cut_off).sum(-1) <= rank).all() and (rank <= (S >= cut_off / 2).sum(-1)).all(), (
            m,
            n,
        )


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize(("m", "n"), [(3, 3), (7, 4), (4, 7), (9, 9)])
def test_the_solution_has_the_least_norm_at_every_rank(backend, dtype, m, n):
    ranks = range(min(m, n) + 1)
    A = torch.stack([of_rank(rank, m, n, dtype, 3) for rank in ranks], 1).flatten(0, 1)
    B = torch.randn(len(A), m, 2, dtype=dtype)
    result = linalg.lstsq(A.to(backend.device), B.to(backend.device), 1e-10, driver="gelsd")
    expected = np.stack(
        [scipy.linalg.lstsq(a, b, 1e-10)[0] for a, b in zip(A.numpy(), B.numpy(), strict=True)]
    )
    assert_close(result.solution.cpu(), torch.from_numpy(expected), rtol=0, atol=1e-12)
    assert result.rank.tolist() == [*ranks] * 3
    if m > n:
        assert_close(result.residuals.cpu(), (A @ torch.from_numpy(expected) - B).abs().square().sum(-2))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize(("m", "n"), [(40, 34), (34, 40), (35, 35)])
def test_the_fallback_has_the_least_norm_too(dtype, m, n):
    A = torch.cat([of_rank(rank, m, n, dtype, 1) for rank in (0, 5, min(m, n))])
    B = torch.randn(3, m, 2, dtype=dtype)
    with plan.forced(plan.ATEN):
        result = linalg.lstsq(A, B, 1e-10)
    assert_close(result.solution, torch.from_numpy(np.linalg.pinv(A.numpy(), 1e-10)) @ B)
    assert result.rank.tolist() == [0, 5, min(m, n)]


@pytest.mark.parametrize(
    ("dtype", "m", "n"), [(torch.float64, 4, 3), (torch.complex128, 3, 3), (torch.float64, 3, 4)], ids=str
)
def test_derivatives_along_matrices_of_constant_rank(dtype, m, n):
    def f(left, right, B):
        return linalg.lstsq(left @ right, B, 1e-8).solution

    inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in [(m, 2), (2, n), (m, 2)]]
    assert gradcheck(f, inputs, fast_mode=True, check_forward_ad=True)
    assert gradgradcheck(f, inputs, fast_mode=True, check_fwd_over_rev=True)


@pytest.mark.parametrize("family", ["polynomial", "mixed units", "uncentred", "weighted"])
def test_errors_beside_torchs(family):
    """Counts the solutions, and the gradients, that are more than 1% wrong."""
    A = torch.randn(200, 24, 6)
    A = {
        "polynomial": torch.rand(200, 24, 1) ** torch.arange(6),
        "mixed units": A * 10 ** (4.5 * torch.rand(200, 1, 6)),
        "uncentred": A + 3000,
        "weighted": A * 10 ** (6 * torch.rand(200, 24, 1)),
    }[family]
    B, weights = A @ torch.randn(200, 6, 1) + torch.randn(200, 24, 1), torch.randn(200, 6, 1)

    def results(lstsq, dtype, **options):
        a = A.to(dtype, copy=True).requires_grad_()
        X = lstsq(a, B.to(dtype), **options).solution
        return X, torch.autograd.grad(X, a, weights.to(dtype))[0]

    truth = results(torch.linalg.lstsq, torch.float64, driver="gelsd")
    for exact, ours, theirs in zip(
        truth,
        results(linalg.lstsq, A.dtype),
        results(torch.linalg.lstsq, A.dtype, driver="gelsd"),
        strict=True,
    ):
        wrong = [((x - exact).norm(dim=(1, 2)) > 0.01 * exact.norm(dim=(1, 2))).sum() for x in (ours, theirs)]
        assert wrong[0] <= 1.5 * wrong[1] + 2


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize(("m", "n"), [(3, 3), (9, 9), (12, 3), (6, 10)])
def test_errors_beside_lapacks_on_nearly_singular_matrices(m, n):
    """torch's default driver is no measure here: it mostly skips gelsy's pivoting, and then stops at the
    first small column. SciPy's gelsy pivots, and torch's gelsd has the cut-off that torch documents."""
    families = ("blocks", "oscillators", "pose", "sparse")
    batch = matrices.from_practice("general", max(m, n), dtype=torch.float32, count=300, families=families)
    A = batch.matrices[:, :m, :n]
    B, rcond = torch.randn(len(A), m, 1), max(m, n) * torch.finfo(A.dtype).eps
    truth = torch.linalg.lstsq(A.double(), B.double(), driver="gelsd").solution
    pivoted = [
        scipy.linalg.lstsq(a, b, rcond, lapack_driver="gelsy")[0]
        for a, b in zip(A.numpy(), B.numpy(), strict=True)
    ]
    ours = errors.relative_errors(linalg.lstsq(A, B).solution, truth)
    for X in (torch.tensor(np.array(pivoted)), torch.linalg.lstsq(A, B, driver="gelsd").solution):
        tallies = errors.tally(batch.families, ours, errors.relative_errors(X, truth))
        assert all(tally.passed for tally in tallies.values()), tallies


@pytest.mark.usefixtures("either_path")
def test_a_small_column_hides_no_large_one():
    """torch gives (1e8, 0) and (1, 0, 0) on most calls."""
    for entries, expected in [([1e-8, 1], [0.0, 1]), ([1, 1e-9, 1], [1.0, 0, 1])]:
        X = linalg.lstsq(torch.tensor(entries).diag(), torch.ones(len(entries))).solution
        assert_close(X, torch.tensor(expected))


@pytest.mark.usefixtures("either_path")
def test_a_far_pose_is_solved_without_a_cut_off():
    """Its condition number is the square of its translation, so the default finds it deficient."""
    A, x = torch.tensor([[0.6, -0.8, 3e4], [0.8, 0.6, -2e4], [0, 0, 1]]), torch.tensor([1e4, 2e4, 1])
    assert linalg.lstsq(A, A @ x).rank == 2
    assert_close(linalg.lstsq(A, A @ x, 0.0).solution, x, rtol=1e-5, atol=0)


@pytest.mark.usefixtures("either_path")
def test_a_zero_leading_column_gives_one_answer_on_every_call():
    """torch finds rank 0 on some calls."""
    for _ in range(10):
        result = linalg.lstsq(torch.diag(torch.tensor([0.0, 2, 3, 4])), torch.ones(4))
        assert_close(result.solution, torch.tensor([0, 1 / 2, 1 / 3, 1 / 4]))
        assert result.rank == 3


@pytest.mark.usefixtures("either_path")
def test_the_cut_off():
    A, b = torch.diag(torch.tensor([1, 1e-9, 0])), torch.ones(3)
    for options in [{}, {"rcond": -1.0}, {"rcond": torch.tensor(0.5)}]:
        assert_close(linalg.lstsq(A, b, **options).solution, torch.tensor([1.0, 0, 0]))
    for options in [{"rcond": 0.0}, {"rcond": 1e-10}, {"driver": "gels"}, {"driver": "GELS"}]:
        assert_close(linalg.lstsq(A, b, **options).solution, torch.tensor([1, 1e9, 0]))
    wide_range = torch.tensor([1e20, 1e-20])
    assert_close(linalg.lstsq(wide_range.diag(), b[:2], 0.0).solution, 1 / wide_range, atol=0, rtol=1e-6)


def test_vmap_over_vectors():
    """torch raises."""
    A, b = torch.randn(5, 3, dtype=torch.float64), torch.randn(5, 5, dtype=torch.float64)
    assert_close(vmap(lambda b: linalg.lstsq(A, b).solution)(b), b @ torch.linalg.pinv(A).mT)


def test_no_matrix_affects_another(backend):
    A, B = torch.randn(19, 7, 6, device=backend.device), torch.randn(19, 7, 40, device=backend.device)
    A[1, :, 0] = A[1, :, 1]
    alone = linalg.lstsq(A, B)
    A[2], A[3, 0, 0], A[4, :, 2], B[5, 6, 1] = 0, math.inf, A[4, :, 3], math.nan
    X, _, rank, _, info = linalg.lstsq_ex(A, B)
    assert torch.equal(X[:2], alone.solution[:2]) and torch.equal(X[6:], alone.solution[6:])
    assert X[3].isnan().all() and X[5].isnan().any(0).nonzero().tolist() == [[1]]
    assert rank[:6].tolist() == [6, 5, 0, 0, 5, 6]
    assert info.nonzero().tolist() == [[3]] and info[3] == linalg.INFO_NON_FINITE


@pytest.mark.usefixtures("either_path")
def test_a_failed_matrix_passes_no_gradient():
    A, B = torch.randn(2, 4, 2), torch.randn(4, 1, requires_grad=True)
    A[1, 0, 0] = math.nan
    result = linalg.lstsq_ex(A.requires_grad_(), B, driver="gelsd")
    assert result.solution[1].isnan().all() and result.residuals[1].isnan().all() and result.rank[1] == 0
    (result.solution.sum() + result.residuals.sum()).backward()
    assert B.grad.isfinite().all() and A.grad[0].isfinite().all() and not A.grad[1].any()
