"""lstsq: LAPACK's ratios, errors beside torch's, and what it promises at any rank."""

import math

import mpmath
import numpy as np
import pytest
import scipy.linalg
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.func import vmap

from torch_linalg_ext import fuse, linalg, override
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
        rcond = max(m, n) * torch.finfo(dtype).eps
        for given in (None, rcond):
            results = linalg.lstsq_ex(A.to(backend.device), B.to(backend.device), given)
            X, _, rank, _, info = (y.cpu() for y in results)
            assert not info.any()
            assert accuracy.lstsq_ratio(A, B, X).max() < accuracy.LIMITS["lstsq"], (m, n)
            residual = accuracy.solve_ratio(A, consistent, X[..., :1]) / max(m, n)
            assert residual[rank == min(m, n)].max() < accuracy.LIMITS["lstsq"], (m, n)
        # The rank is that of the true singular values, to within their rounding errors.
        S = torch.from_numpy(np.linalg.svd(A.to(torch.complex128).numpy(), compute_uv=False))
        cut_off = S[:, :1] * rcond
        assert ((S > 2 * cut_off).sum(-1) <= rank).all() and (rank <= (S >= cut_off / 2).sum(-1)).all(), (
            m,
            n,
        )


@pytest.mark.parametrize("rcond", [None, 1e-10])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize(("m", "n"), [(3, 3), (7, 4), (4, 7), (9, 9)])
def test_the_solution_has_the_least_norm_at_every_rank(backend, dtype, m, n, rcond):
    ranks = range(min(m, n) + 1)
    A = torch.stack([of_rank(rank, m, n, dtype, 3) for rank in ranks], 1).flatten(0, 1)
    B = torch.randn(len(A), m, 2, dtype=dtype)
    result = linalg.lstsq(A.to(backend.device), B.to(backend.device), rcond, driver="gelsd")
    expected = np.stack(
        [scipy.linalg.lstsq(a, b, 1e-10)[0] for a, b in zip(A.numpy(), B.numpy(), strict=True)]
    )
    assert_close(result.solution.cpu(), torch.from_numpy(expected), rtol=0, atol=1e-12)
    assert result.rank.tolist() == [*ranks] * 3
    if m > n:
        assert_close(result.residuals.cpu(), (A @ torch.from_numpy(expected) - B).abs().square().sum(-2))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("rcond", [None, 1e-10])
@pytest.mark.parametrize(("m", "n"), [(40, 34), (34, 40), (35, 35), (300, 7)])
def test_the_fallback_has_the_least_norm_too(dtype, m, n, rcond):
    A = torch.cat([of_rank(rank, m, n, dtype, 1) for rank in (0, 5, min(m, n))])
    B = torch.randn(3, m, 2, dtype=dtype)
    with plan.forced(plan.ATEN):
        result = linalg.lstsq(A, B, rcond)
    assert_close(result.solution, torch.from_numpy(np.linalg.pinv(A.numpy(), 1e-10)) @ B)
    assert result.rank.tolist() == [0, 5, min(m, n)]


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("rcond", [None, 1e-8])
@pytest.mark.parametrize(
    ("dtype", "m", "n"), [(torch.float64, 18, 3), (torch.complex128, 3, 3), (torch.complex128, 3, 4)], ids=str
)
@pytest.mark.costly(1)
def test_derivatives_along_matrices_of_constant_rank(dtype, m, n, rcond):
    def f(left, right, B):
        return linalg.lstsq(left @ right, B, rcond).solution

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
        X = linalg.lstsq(torch.tensor(entries).diag(), torch.ones(len(entries)), 1e-6).solution
        assert_close(X, torch.tensor(expected))


@pytest.mark.usefixtures("either_path")
def test_a_far_pose_has_full_rank():
    """Its condition number is the square of its translation."""
    for A, x in [
        ([[0.6, -0.8, 3e4], [0.8, 0.6, -2e4], [0, 0, 1]], [1e4, 2e4, 1]),
        ([[1, 2100.0], [0, 1]], [1.0, 1]),
    ]:
        A, x = torch.tensor(A), torch.tensor(x)
        assert_close(linalg.lstsq(A, A @ x).solution, x, rtol=1e-5, atol=0)
        assert linalg.lstsq(A, A @ x, 1e-6).rank == len(A) - 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("rows", [300, 3000, 1_000_000])
def test_the_rank_does_not_depend_on_the_number_of_rows(rows, dtype):
    x = (torch.arange(rows) % 3000).to(dtype)
    one = torch.ones_like(x)
    for columns, expected, rank in [
        ((one, x), [500, 0.25], 2),
        ((one, x, one * 0.3), [500 / 1.09, 0.25, 150 / 1.09], 2),
    ]:
        with plan.forced(insist=True):
            result = linalg.lstsq(torch.stack(columns, 1), 500 + 0.25 * x)
        assert_close(result.solution, torch.tensor(expected, dtype=dtype), rtol=1e-3, atol=0)
        assert result.rank == rank


def exactly(A, B):
    """The solution of least norm, as the limit of ridge regression."""
    with mpmath.workdps(200):
        a, b = mpmath.matrix(A.tolist()), mpmath.matrix(B.tolist())
        x = mpmath.lu_solve(a.H * a + mpmath.eye(a.cols) * mpmath.mpf(10) ** -90, a.H * b)
        return torch.tensor([complex(entry) for entry in x], dtype=torch.complex128)


def check_units(dtype, device):
    """Each coefficient is compared with the size that its column gives it."""
    for m, n, rank in [(6, 4, 4), (4, 4, 4), (3, 5, 3), (7, 5, 3), (4, 6, 2), (40, 4, 3)]:
        units = 2.0 ** torch.randint(-30, 30, (5, 1, n))
        A = torch.randint(-99, 100, (5, m, rank)).to(dtype)
        A = A + 1j * A.roll(1, 0) if dtype.is_complex else A
        A = (
            torch.cat([A, A[..., :1].expand(-1, -1, n - rank)], -1) * units
            if rank < m or m == n
            else torch.randn(5, m, n, dtype=dtype) * units
        )
        B = torch.randn(5, m, dtype=dtype)
        result = linalg.lstsq(A.to(device), B.to(device))
        assert result.rank.tolist() == [rank] * 5
        truth = torch.stack([exactly(a, b) for a, b in zip(A, B, strict=True)])
        for weights in (1, units[:, 0]):
            error = errors.relative_errors(result.solution.cpu() * weights, truth * weights)
            assert error.max() < 1000 * torch.finfo(dtype).eps, (m, n)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_units_of_the_columns_cost_no_digits(backend, dtype):
    check_units(dtype, backend.device)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_units_of_the_columns_cost_no_digits_on_aten(dtype, device):
    with plan.forced(plan.ATEN):
        check_units(dtype, device)


@pytest.mark.usefixtures("either_path")
def test_fits_in_the_manner_of_nists():
    """Degree 10 as in Filip, a parabola of huge loads as in Pontius, and trends as in Longley."""
    years = torch.arange(1947.0, 1963).double()[:, None]
    trends = (years - 1930 + torch.randn(16, 3)) * torch.tensor([3, 1e4, 100])
    for A, digits in [
        (torch.linspace(-9, -3, 82).double()[:, None] ** torch.arange(11), 5),
        (torch.linspace(1.5e5, 3e6, 40)[:, None] ** torch.arange(3), 3),
        (torch.cat([years**0, trends, years], 1).float(), 3),
    ]:
        b = (A / A.norm(dim=0)).sum(1) + 1e-4 * torch.randn(len(A))
        result = linalg.lstsq(A, b)
        assert result.rank == A.shape[1]
        weights = A.norm(dim=0)
        assert (
            errors.relative_errors(result.solution[None] * weights, exactly(A, b)[None] * weights)
            < 10**-digits
        )


@pytest.mark.usefixtures("either_path")
def test_a_small_difference_of_two_columns_is_dependent():
    """Rounding leaves more of it than its own size would explain."""
    start, duration = torch.randint(10**5, 10**6, (2, 50, 20)).float(), torch.randint(9, (50, 20))
    A = torch.stack([start[0], start[0] + duration * 100, duration * 100, start[1]], -1)
    assert linalg.lstsq(A, torch.ones(50, 20)).rank.eq(3).all()


def check_centred_data(device):
    """Their noise is that of the data before the mean was taken out."""
    for m, n, mean in [(200, 4, 50), (60, 8, 10), (150, 34, 10), (4, 200, 3)]:
        X = torch.randn(9, m, n, dtype=torch.float64) + mean
        X[..., 0] = X[..., 1] + X[..., 2]
        exact, A = (x - x.mean(1, keepdim=True) for x in (X, X.float()))
        B = torch.randn(9, m, 1)
        result = linalg.lstsq(A.to(device), B.to(device))
        assert result.rank.eq(min(m, n) - 1).all(), (m, n)
        truth = torch.linalg.pinv(exact, 1e-10) @ B.double()
        assert errors.relative_errors(result.solution.cpu(), truth).max() < 1e-3, (m, n)


def test_centring_hides_no_dependence(backend):
    check_centred_data(backend.device)


def test_centring_hides_no_dependence_on_aten(device):
    with plan.forced(plan.ATEN):
        check_centred_data(device)


def least_norm_errors(X, A, B, rank):
    U, S, Vh = torch.linalg.svd(A.double(), full_matrices=False)
    expected = Vh[:, :rank].mT @ (U[..., :rank].mT @ B.double() / S[:, :rank, None])
    return (X - expected).norm(dim=(1, 2)) / expected.norm(dim=(1, 2))


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("size", [1e3, 1e4])
def test_a_wide_system_with_a_large_row_and_a_redundant_one(size):
    """Weights that are to give a total, a count, and the counts of three groups."""
    groups = torch.eye(3)[:, torch.arange(100) % 3].expand(40, 3, 100)
    A = torch.cat([size * (1 + 0.2 * torch.randn(40, 1, 100)), torch.ones(40, 1, 100), groups], 1)
    B = A @ torch.rand(40, 100, 1)
    assert least_norm_errors(linalg.lstsq(A, B).solution, A, B, 4).max() < 1e-3


@pytest.mark.usefixtures("either_path")
def test_no_one_column_of_a_wide_centred_matrix_raises_its_rank():
    A = torch.randn(100, 10, 20) + 20
    A, B = A - A.mean(1, keepdim=True), torch.randn(100, 10, 1)
    assert least_norm_errors(linalg.lstsq(A, B).solution, A, B, 9).max() < 1e-2


def test_a_routed_wide_system_with_one_large_row():
    A = torch.randn(200, 4, 100) * torch.tensor([[1e4], [1], [1], [1]])
    B = A @ torch.randn(200, 100, 1)
    with override():
        assert least_norm_errors(torch.linalg.lstsq(A, B).solution, A, B, 4).max() < 1e-3


@pytest.mark.usefixtures("either_path")
def test_a_parabola_in_calendar_years_is_not_noise():
    years = torch.linspace(1990, 2020, 300)
    A, b = years[:, None] ** torch.arange(3), (years - 2005).square()
    result = linalg.lstsq(A, b)
    assert result.rank == 3 and abs(result.solution[2] - 1) < 0.05


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize(("m", "n"), [(6, 3), (3, 3), (3, 5)])
def test_gradients_in_mixed_units(m, n):
    units = torch.tensor([1e-6, 1, 1e6, 1e-6, 1e-6][:n])
    A, B, weights = torch.randn(9, m, n) * units, torch.randn(9, m, 1), torch.randn(9, n, 1)

    def gradient(solve, A, B):
        return torch.autograd.grad(solve(A.requires_grad_(), B), A, weights.to(A))[0] * units

    def by_qr(A, B):
        """The largest columns come first, which Householder's method needs of a wide matrix."""
        order = units.argsort(descending=True)
        Q, R = torch.linalg.qr(A if m >= n else A.mT[:, order])
        if m >= n:
            return torch.linalg.solve_triangular(R, Q.mT @ B, upper=True)
        return (Q @ torch.linalg.solve_triangular(R.mT, B, upper=False))[:, order.argsort()]

    truth = gradient(by_qr, A.double(), B.double())
    assert (
        errors.relative_errors(gradient(lambda A, B: linalg.lstsq(A, B).solution, A, B), truth).max() < 1e-3
    )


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
    for options in [{"rcond": -1.0}, {"rcond": torch.tensor(0.5)}]:
        assert_close(linalg.lstsq(A, b, **options).solution, torch.tensor([1.0, 0, 0]))
    for options in [{}, {"rcond": 0.0}, {"rcond": 1e-10}, {"driver": "gels"}, {"driver": "GELS"}]:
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


def centred_with_a_constant(m, n, dtype):
    """The last feature is constant, and centring leaves its rounding."""
    A = torch.randn(20, m, n, dtype=dtype)
    B = A @ torch.ones(n, 2, dtype=dtype) + 0.1 * torch.randn(20, m, 2, dtype=dtype)
    A, B = A - A.mean(-2, keepdim=True), B - B.mean(-2, keepdim=True)
    A[..., -1] = torch.finfo(dtype).eps * torch.linspace(-1, 1, 20, dtype=dtype)[:, None]
    return A, B


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)
@pytest.mark.parametrize(("m", "n"), [(50, 3), (400, 3), (6, 6)])
def test_a_centred_constant_feature_gets_no_coefficient(backend, either_path, m, n, dtype):
    A, B = centred_with_a_constant(m, n, dtype)
    expected = np.linalg.pinv(A[..., :-1].numpy().astype(complex)) @ B.numpy()
    expected = torch.nn.functional.pad(torch.from_numpy(expected), (0, 0, 0, 1))
    X = linalg.lstsq(A.to(backend.device), B.to(backend.device)).solution.cpu()
    assert_close(X, expected, rtol=1e-3, atol=1e-3, check_dtype=False)


@pytest.mark.parametrize("m", [50, 400])
def test_the_same_column_is_an_intercept_if_it_fits_something(m):
    A, B = centred_with_a_constant(m, 3, torch.float32)
    B[..., 1] += 0.01
    for solve in (linalg.lstsq, fuse(linalg.lstsq, strict=True)):
        intercepts = solve(A, B).solution[:, -1] * A[:, 0, -1:]
        assert intercepts[:, 0].eq(0).all() and (intercepts[:, 1] - 0.01).abs().max() < 1e-5


@pytest.mark.parametrize("way", [lambda f: f, fuse], ids=["eager", "fused"])
def test_the_gradient_leaves_that_column_out_too(way):
    A, B = (x.requires_grad_() for x in centred_with_a_constant(50, 3, torch.float64))
    found = torch.autograd.grad(way(linalg.lstsq)(A, B).solution.sum(), (A, B))
    expected = torch.autograd.grad((torch.linalg.pinv(A[..., :2]) @ B).sum(), (A, B))
    assert_close((found[0][..., :2], found[1]), (expected[0][..., :2], expected[1]))


def test_a_small_intercept_beside_a_large_feature_is_kept():
    x = torch.linspace(0, 1e6, 3000)
    line = linalg.lstsq(torch.stack([torch.ones_like(x), x], 1), 3 + x).solution
    assert_close(line, torch.tensor([3.0, 1.0]), rtol=0.05, atol=0)
