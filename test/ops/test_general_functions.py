"""matrix_log and matrix_sqrt beside mpmath and SciPy, on hard cases from Higham's Functions of Matrices."""

import functools
import math

import mpmath
import numpy as np
import pytest
import scipy.linalg
import torch

from torch_linalg_ext import linalg
from torch_linalg_ext._dispatch import plan
from torch_linalg_ext.testing import accuracy, assert_close

DTYPES = [torch.float32, torch.float64, torch.complex64, torch.complex128]
FUNCTIONS = ["log", "sqrt"]
SCIPY = {"log": scipy.linalg.logm, "sqrt": scipy.linalg.sqrtm}
pytestmark = pytest.mark.filterwarnings(
    "ignore:logm result may be inaccurate", "ignore::scipy.linalg.LinAlgWarning"
)


def ours(name, A):
    return getattr(linalg, f"matrix_{name}")(A)


def ours_ex(name, A):
    return getattr(linalg, f"matrix_{name}_ex")(A)


def wide(A):
    return A.cpu().to(torch.promote_types(A.dtype, torch.float64))


def error(X, truth):
    return torch.linalg.matrix_norm(wide(X) - truth) / torch.linalg.matrix_norm(truth)


@pytest.fixture(params=[None, plan.ATEN], ids=["kernels", "aten"])
def either_path(request):
    with plan.forced(request.param):
        yield


def rotated(A, seed=0):
    Q = np.linalg.qr(np.random.default_rng(seed).standard_normal(np.shape(A))).Q
    return Q @ A @ Q.T


def generator(angle, axis=(2, -3, 6)):
    return np.cross(np.eye(3), angle * np.array(axis) / np.linalg.norm(axis))


def jordan(value, n):
    return value * np.eye(n) + np.eye(n, k=1)


def pose(angle):
    twist = np.zeros((4, 4))
    twist[:3, :3], twist[:3, 3] = generator(angle), (30, -20, 50)
    return scipy.linalg.expm(twist)


HARD = {
    # Al-Mohy and Higham, "Improved inverse scaling and squaring algorithms...", 2012: it forces 50 roots.
    "overscaling": np.triu(np.full((4, 4), 3e4), 1) + np.diag([0.32346, 0.30089, 0.32210, 0.30744]),
    "close_diagonal": [[1, 1e3], [0, 1 + 1e-6]],
    # Higham, "Computing real square roots of a real matrix", 1987, and Functions of Matrices, section 6.2.
    "tiny_pair": [[1, 0, 0, 1], [0, 2**-24, 0, 0], [0, 0, 2**-24, 0], [0, 0, 0, 1]],
    "newton_breaker": [[1, 0, 0, 0], [-1, 0.01, 0, 0], [-1, -1, 100, 100], [-1, -1, -100, 100]],
    "jordan": jordan(2, 5),
    "lower_jordan": jordan(1e-3, 3).T,
    "rotated_jordan": rotated(jordan(1, 4)),
    "defective_pairs": rotated(np.kron(np.eye(2), [[-1, 0.5], [-0.5, -1]]) + np.eye(4, k=2)),
    "wilson": [[10, 7, 8, 7], [7, 5, 6, 5], [8, 6, 10, 9], [7, 5, 9, 10]],
    "hilbert": scipy.linalg.hilbert(4),
    "pascal": scipy.linalg.pascal(5),
    "frank": [[5 - max(i, j) if j >= i - 1 else 0 for j in range(5)] for i in range(5)],
    "grcar": sum(np.eye(6, k=k) for k in range(4)) - np.eye(6, k=-1),
    "moler_van_loan": scipy.linalg.expm(np.array([[-49, 24], [-64, 31]]) / 4),
    "gallery3": [[-149, -50, -154], [537, 180, 546], [-27, -9, -25]],
    "cyclic": np.roll(np.eye(5), 1, 0),
    "companion": scipy.linalg.companion(np.poly([1, 1e-1, 1e-2, 1e-3])),
    "transition": [[0.9, 0.08, 0.0199, 1e-4], [0.05, 0.85, 0.09, 0.01], [0.01, 0.09, 0.8, 0.1], [0, 0, 0, 1]],
    "near_identity": np.eye(3) + 1e-4 * rotated(jordan(1, 3)),
    "near_pi": scipy.linalg.expm(generator(math.pi - 1e-3)),
    "pose_near_pi": pose(3.1),
    "transposed_pose": pose(1e-3).T,
}


def condition_number(name, A, X):
    """The derivative of f is the inverse of that of X X or of exp X, as a matrix on all the entries."""
    left, right = np.kron(X, np.eye(len(X))), np.kron(np.eye(len(X)), X.T)
    inverse = left + right
    if name == "log":
        inverse = scipy.linalg.expm(np.block([[left, np.eye(X.size)], [0 * left, right]]))[: X.size, X.size :]
    return max(1, np.linalg.norm(np.linalg.inv(inverse), 2) * np.linalg.norm(A) / np.linalg.norm(X))


@functools.cache
def hard_case(case, is_complex):
    """The matrix in single precision; for each function, its value at 100 digits and its condition number."""
    A = torch.tensor(np.array(HARD[case], dtype=float))
    A = (A * (1 + 2.0**-12 * 1j)).cfloat() if is_complex else A.float()
    a, truths = wide(A).numpy(), {}
    with mpmath.workdps(100):
        noise = mpmath.matrix(np.random.default_rng(0).standard_normal(a.shape)) * mpmath.mpf(10) ** -50
        values, V = mpmath.eig(mpmath.matrix(a) + noise)  # the noise makes it diagonalizable
        inverse = V**-1
        for name in FUNCTIONS:
            X = np.array(
                (V * mpmath.diag(list(map(getattr(mpmath, name), values))) * inverse).tolist(), complex
            )
            truths[name] = torch.tensor(X), condition_number(name, a, X)
    return A, truths


def check_hard_cases(name, dtype, device):
    for case in HARD:
        A, truths = hard_case(case, dtype.is_complex)
        X, condition = truths[name]
        result, ulp = ours(name, A.to(device, dtype)), torch.finfo(dtype).eps
        assert result.dtype == dtype
        assert error(result, X) <= 4 * len(A) * condition * ulp, case
        if A.equal(A.triu()) or A.equal(A.tril()):  # every entry is then right, whatever the condition
            assert_close(wide(result).to(X.dtype), X, rtol=40 * ulp, atol=1e-20, msg=case)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_errors_follow_the_condition_number(backend, name, dtype):
    check_hard_cases(name, dtype, backend.device)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_errors_follow_the_condition_number_on_aten(name, dtype):
    with plan.forced(plan.ATEN):
        check_hard_cases(name, dtype, "cpu")


def spread(count, n, dtype):
    """Matrices whose eigenvalues lie all around the origin, and their logarithms."""
    X = torch.randn(count, n, n, dtype=torch.promote_types(dtype, torch.float64))
    X = X * (2.5 / torch.linalg.eigvals(X).abs().amax(-1)).clamp(max=2)[:, None, None]
    return torch.linalg.matrix_exp(X).to(dtype), X


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_scheme_at_any_scale(backend, dtype):
    info = torch.finfo(dtype)
    for n in (1, 2, 3, 4, 7, 17, 32):
        A, X = spread(2 if backend.emulated else 19, n, dtype)
        for exponent in (0, -1, 1) if n <= 7 else (0,):
            scale = 4.0 ** (exponent * math.floor(math.log(info.max * info.eps, 4) - 3))
            scaled = (A * scale).to(backend.device)
            assert (
                error(linalg.matrix_log(scaled), X + math.log(scale) * torch.eye(n).double()).max()
                < 400 * info.eps
            )
            root = linalg.matrix_sqrt(scaled)
            assert error(root / scale**0.5, torch.linalg.matrix_exp(X / 2)).max() < 400 * info.eps
            assert accuracy.sqrt_ratio(scaled, root).max() < 30


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_large_matrices_beside_scipy(name, dtype):
    grcar = sum(np.eye(48, k=k) for k in range(4)) - np.eye(48, k=-1)
    for A in (spread(1, 140, dtype)[0][0], torch.tensor(grcar), torch.tensor(rotated(jordan(2, 40)))):
        with plan.forced(plan.ATEN):
            result = ours(name, A.to(dtype))
        truth = torch.tensor(SCIPY[name](wide(A.to(dtype)).numpy()))
        assert error(result, truth) < 400 * torch.finfo(dtype).eps


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_rotations_near_pi(either_path, dtype):
    """The logarithm is as sensitive as 1 / distance, but it must be that of a nearby matrix."""
    ulp, axes = torch.finfo(dtype).eps, np.random.default_rng(0).standard_normal((19, 3))
    for distance in (1e-2, ulp**0.5, ulp**0.75):
        X = torch.tensor(np.array([generator(math.pi - distance, axis) for axis in axes]))
        A = torch.linalg.matrix_exp(X).to(dtype)
        logarithm, root = linalg.matrix_log(A), linalg.matrix_sqrt(A)
        assert error(logarithm, X).max() < 8 * ulp / distance
        assert error(torch.linalg.matrix_exp(wide(logarithm)), wide(A)).max() < 30 * ulp
        assert accuracy.sqrt_ratio(A, root).max() < 30


@pytest.mark.parametrize("angle", [1e-5, 1e-9, 1e-20])
def test_small_rotations_keep_their_relative_accuracy(backend, angle):
    X = torch.tensor(generator(angle))
    A = (torch.eye(3) + X + X @ X / 2).float().to(backend.device)
    assert error(linalg.matrix_log(A), X) < 1e-5


@pytest.mark.parametrize("n", [3, 9, 34])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_change_of_units_costs_no_digits(name, n):
    A, X = spread(5, n, torch.float32)
    units = 2.0 ** torch.randint(-15, 16, (5, n, 1))
    truth = X if name == "log" else torch.linalg.matrix_exp(X / 2)
    assert error(ours(name, A * units / units.mT) / units * units.mT, truth).max() < 1e-4


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_slow_modes_of_a_stiff_polynomial(either_path, name):
    """Balancing down to the size of the fast one would lose them."""
    A = torch.tensor(scipy.linalg.companion(np.poly([1, 1e-3, 2e-3, 4e-3]))).float()
    with mpmath.workdps(50):
        values, V = mpmath.eig(mpmath.matrix(A.tolist()))
        X = V * mpmath.diag(list(map(getattr(mpmath, name), values))) * V**-1
    truth = torch.tensor(np.array(X.tolist(), complex))
    for turn in (lambda A: A, lambda A: A.mT, lambda A: A.flip(0, 1), lambda A: A.flip(0, 1).mT):
        assert error(ours(name, turn(A)), turn(truth)) < 2e-3


@pytest.mark.parametrize("name", FUNCTIONS)
def test_small_eigenvalues_of_a_graded_matrix_are_not_taken_as_zero(either_path, name):
    units = torch.tensor([[1e5], [1], [1e-3]])
    A = (0.2 + 0.8 * torch.eye(3)) * units * units.mT
    with mpmath.workdps(50):
        values, V = mpmath.eigsy(mpmath.matrix(wide(A).numpy()))
        X = V * mpmath.diag(list(map(getattr(mpmath, name), values))) * V.T
    assert_close(
        ours(name, A).diagonal(), torch.tensor([float(X[i, i]) for i in range(3)]), rtol=1e-3, atol=0
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_roots_of_singular_matrices(either_path, dtype):
    ulp = torch.finfo(dtype).eps
    projector = torch.tensor([[0, 1, 1], [0, 1, 1], [0, 0, 0]], dtype=dtype)  # it has other roots too
    for A in (torch.zeros(3, 3, dtype=dtype), projector, torch.full((8, 8), 1 / 8, dtype=dtype)):
        assert_close(linalg.matrix_sqrt(A), A, rtol=0, atol=30 * ulp)
    graded = torch.tensor([1, 2.0**-60, 0], dtype=dtype)
    assert_close(linalg.matrix_sqrt(graded.diag()), graded.sqrt().diag(), rtol=ulp, atol=0)

    # The product of two covariances from too few samples, as in the Frechet distance.
    for n, samples in [(3, 1), (6, 3), (16, 5)]:
        first, second = torch.randn(2, 40, n, samples, dtype=torch.promote_types(dtype, torch.float64))
        A = first @ first.mH @ (second @ second.mH + torch.eye(n))
        values, V = torch.linalg.eigh(first.mH @ (second @ second.mH + torch.eye(n)) @ first)
        truth = first @ (V * values.rsqrt()[:, None]) @ V.mH @ first.mH @ (second @ second.mH + torch.eye(n))
        assert error(linalg.matrix_sqrt(A.to(dtype)), truth).max() < 30 * ulp**0.5


@pytest.mark.parametrize(("n", "rank", "count"), [(8, 1, 1000), (16, 1, 500), (32, 16, 300)])
def test_noise_beside_a_zero_is_not_divided_by_a_tiny_eigenvalue(either_path, n, rank, count):
    """A singular covariance times a regular one, in mixed units."""
    units = 10 ** (4 * torch.rand(count, n, 1, dtype=torch.float64))
    X, Y = (torch.randn(count, n, k, dtype=torch.float64) * units for k in (rank, 2 * n))
    right = X.mT @ Y @ Y.mT
    values, V = torch.linalg.eigh(right @ X)
    truth = X @ (V * values.abs().rsqrt()[:, None]) @ V.mT @ right
    assert error(linalg.matrix_sqrt((X @ right).float()), truth).max() < 0.01


def graded(n, dtype):
    """D M D over ten decades, or twenty: dense, with two interleaved blocks, and block triangular."""
    M = torch.randn(3, n, n, dtype=dtype) * 0.3 / n**0.5 + torch.eye(n)
    odd = torch.arange(n) % 2
    M[1:] *= odd[:, None] <= odd
    M[1] *= odd[:, None] >= odd
    units = torch.logspace(0, -5 if dtype.to_real() == torch.float32 else -10, n)
    return M * units[:, None] * units


def check_order_of_units(name, dtype, device):
    """The derivative in the direction of A itself rests on the smallest eigenvalues, and is known."""
    for n in (4, 9):
        A = graded(n, dtype)
        for order in (torch.arange(n), torch.arange(n).flip(0), torch.randperm(n)):
            B = A[:, order][:, :, order].to(device)
            X, dX = torch.func.jvp(functools.partial(ours, name), (B,), (B,))
            if name == "log":
                assert_close(wide(X).diagonal(0, 1, 2).sum(1).real, wide(B).slogdet()[1], rtol=0, atol=1e-3)
                assert_close(dX, torch.eye(n).expand_as(dX).to(dX), rtol=0, atol=1e-3)
            else:
                assert_close(2 * wide(X).slogdet()[1], wide(B).slogdet()[1], rtol=0, atol=1e-3)
                assert error(2 * dX, wide(X)).max() < 1e-3


@pytest.mark.parametrize("dtype", DTYPES[::3], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_graded_variables_may_come_in_any_order(backend, name, dtype):
    check_order_of_units(name, dtype, backend.device)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_graded_variables_may_come_in_any_order_on_aten(name):
    with plan.forced(plan.ATEN):
        check_order_of_units(name, torch.float64, "cpu")


def test_an_exact_zero_beside_a_tiny_eigenvalue(either_path):
    X = torch.tensor([[1, 0, 0], [0, 0, 0.5], [0, 0, 2.0**-30]])
    assert_close(linalg.matrix_sqrt(X @ X), X, rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_outside_the_domain(either_path, name, dtype):
    outside = [jordan(0, 3), scipy.linalg.block_diag(1e20, jordan(0, 2))]
    if not dtype.is_complex:
        outside += [np.diag([1, -1, 1]), rotated(np.diag([1, -0.01, 2])), -np.eye(3), jordan(-1, 3)]
        outside += [scipy.linalg.expm(generator(math.pi)), np.diag([1e20, -4, 1])]
        outside += [scipy.linalg.block_diag(1e20, [[1, 2], [2, 1]]), [[1e20, 1e20, 0], [0, -4, 1], [0, 0, 1]]]
    if name == "log":
        outside += [np.zeros((3, 3)), np.ones((3, 3)), rotated(np.diag([1, 0, 2]))]
        outside += [
            scipy.linalg.block_diag(1e20, [[3, 7], [6, 14]]),
            [[-35, 21, 14], [-58, 35, 23], [3, -2, -1]],
        ]
    A = torch.tensor(np.array([jordan(1, 3), np.full((3, 3), np.nan), *outside])).to(dtype)
    if dtype.is_complex:
        phases = torch.tensor([1, 1j, -1], dtype=dtype)
        A = A * phases * phases.conj()[:, None]
    result, info = ours_ex(name, A.requires_grad_())
    assert info.tolist() == [0, linalg.INFO_NON_FINITE, *[linalg.INFO_OUTSIDE_DOMAIN] * len(outside)]
    assert result[1:].isnan().all()
    (gradient,) = torch.autograd.grad(result, A, result.detach())
    assert gradient[0].isfinite().all() and not gradient[1:].any()


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_complex_matrix_may_have_negative_eigenvalues(either_path, name, dtype):
    """They take the value from above the axis, as torch's functions of numbers do."""
    for values in ([1, -1], [-4], [-2, -2, 3], [1e8, -4]):
        L = torch.tensor(values, dtype=dtype)
        assert_close(ours(name, L.diag()), getattr(L, name)().diag())
    L = torch.tensor([-3, -1, 2, 1j], dtype=torch.complex128)
    Q, E = torch.linalg.qr(torch.randn(50, 4, 4, dtype=L.dtype)).Q, torch.randn(4, 4, dtype=L.dtype)
    f = getattr(L, name)()
    slopes = ((f[:, None] - f) / (L[:, None] - L)).diagonal_scatter(1 / L if name == "log" else 0.5 / f)
    X, dX = torch.func.jvp(
        functools.partial(ours, name), ((Q * L @ Q.mH).to(dtype),), (E.expand_as(Q).to(dtype),)
    )
    assert error(X, Q * f @ Q.mH).max() < 100 * torch.finfo(dtype).eps
    assert error(dX, Q @ (slopes * (Q.mH @ E @ Q)) @ Q.mH).max() < 100 * torch.finfo(dtype).eps


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_small_block_has_its_own_root(backend, dtype):
    block = np.array([[-100.0, -10], [10, -100]])
    for path in (None, plan.ATEN):
        for large in (1e8, 1e20):
            with plan.forced(path):
                root = linalg.matrix_sqrt(
                    torch.tensor(scipy.linalg.block_diag(large, block)).to(backend.device, dtype)
                )
            assert error(root[1:, 1:], torch.tensor(scipy.linalg.sqrtm(block))) < 100 * torch.finfo(dtype).eps


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("function", [linalg.matrix_sqrt_ex, linalg.matrix_sqrth_ex], ids=["sqrt", "sqrth"])
def test_noise_beside_a_coordinate_axis_is_still_zero(either_path, function, dtype):
    """The small variance of such a projector has cancelled, so it has the rounding of the large ones."""
    normals = torch.randn(200, 3, 1, dtype=dtype) * 10 ** (-9 * torch.rand(200, 1, 1))
    normals[:, 1] = 1
    normals = normals / normals.norm(dim=1, keepdim=True)
    P = torch.eye(3) - normals @ normals.mT
    assert error(function(P).result, wide(P)).max() < 3 * torch.finfo(dtype).eps ** 0.5


def test_products_of_two_covariances_of_rank_one_have_roots(either_path):
    """The more nearly orthogonal their ranges are, the more of the product has cancelled."""
    x, y = torch.linalg.qr(torch.randn(300, 3, 2, dtype=torch.float64)).Q.split(1, -1)
    y = y + x * torch.logspace(-4, -2, 300)[:, None, None]
    assert error(linalg.matrix_sqrt(x @ x.mT @ (y @ y.mT)), x @ y.mT).max() < 0.01


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_derivatives_against_scipy(backend, name, dtype):
    """The corner of f([[A, E], [0, A]]) is the derivative. It is linear in E, at any scale."""
    cases = [np.eye(3), HARD["rotated_jordan"], HARD["defective_pairs"], HARD["grcar"], pose(3)]
    for A in [torch.tensor(case).to(dtype) for case in cases] + [spread(1, 32, dtype)[0][0]]:
        n, E = len(A), torch.randn_like(A)
        a, e = wide(A).numpy(), wide(E).numpy()
        truth = torch.tensor(SCIPY[name](np.block([[a, e], [0 * a, a]]))[:n, n:])
        A = A.mH.to(backend.device).requires_grad_()
        (gradient,) = torch.autograd.grad(ours(name, A), A, E.to(backend.device) * 2.0**60)
        assert error(gradient * 2.0**-60, truth) < 400 * torch.finfo(dtype).eps


@pytest.mark.parametrize("n", [2, 17])
@pytest.mark.parametrize(("name", "expected"), [("log", [1, -1, 2]), ("sqrt", [1 / 2, -1 / 4, 3 / 8])])
def test_three_derivatives_at_the_identity(name, expected, n):
    E, G = torch.randn(2, n, n, dtype=torch.float64) / n
    t = torch.zeros((), dtype=torch.float64, requires_grad=True)
    value = (ours(name, torch.eye(n) + t * E) * G).sum()
    for order, coefficient in enumerate(expected, 1):
        (value,) = torch.autograd.grad(value, t, create_graph=True)
        assert_close(value, coefficient * (E.matrix_power(order) * G).sum(), rtol=1e-11, atol=1e-14)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_neighbours_change_no_bit(backend, name, dtype):
    for n in (3, 6):
        A = spread(19, n, dtype)[0] * 10.0 ** torch.randint(-9, 9, (19, 1, 1))
        A[1], A[4], A[7], A[9], A[11] = math.nan, -torch.eye(n), A[7].triu(), 1, torch.eye(n)
        A, order = A.to(backend.device), torch.randperm(19, device=backend.device)
        moved, expected = ours_ex(name, A[order]), [y[order] for y in ours_ex(name, A)]
        torch.testing.assert_close(list(moved), expected, rtol=0, atol=0, equal_nan=True)
