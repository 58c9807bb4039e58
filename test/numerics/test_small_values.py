"""Small eigenvalues and singular values beside large ones, each relative to itself."""

import functools
import itertools
import math

import numpy as np
import pytest
import torch

from torch_linalg_ext import linalg
from torch_linalg_ext._dispatch import native, plan
from torch_linalg_ext.testing import accuracy, errors, matrices

FLOAT, DOUBLE = torch.float32, torch.float64


def assert_values(values, expected, rtol):
    """Complex values must be in order."""
    np.testing.assert_allclose(values.detach().cpu().numpy(), np.asarray(expected), rtol=rtol, atol=0)


def sparse(n, entries, dtype=FLOAT):
    A = torch.zeros(n, n, dtype=dtype)
    for place, value in entries.items():
        A[place] = value
    return A


def companion(roots, dtype):
    A = torch.ones(len(roots) - 1, dtype=dtype).diag(-1)
    A[0] = -torch.from_numpy(np.poly(roots)[1:])
    return A


@pytest.fixture(params=["kernel", "aten"])
def device(request, backend):
    """Each of our code paths, and once the one through ATen."""
    if request.param == "kernel":
        yield backend.device
    elif backend.name != native.cpu.name:
        pytest.skip("ATen does not depend on our backend")
    else:
        with plan.forced(plan.ATEN):
            yield "cpu"


@pytest.mark.parametrize(
    ("roots", "dtype"),
    [
        ([-1, -3e-3, -2e-3, -1e-3], FLOAT),
        ([-0.1, -3e-4, -2e-4, -1e-4], FLOAT),
        ([-1, -4e-5, -3e-5, -2e-5, -1e-5], DOUBLE),
    ],
)
def test_the_roots_of_a_stiff_polynomial(device, roots, dtype):
    A = companion(roots, dtype).to(device)
    assert_values(linalg.eigvals(A), roots, 1e-3)
    L, V = (y.cpu() for y in linalg.eig(A))
    assert_values(L, roots, 1e-3)
    theirs = accuracy.eig_ratio(A.cpu(), *torch.linalg.eig(A.cpu()))
    assert accuracy.eig_ratio(A.cpu(), L, V) < max(accuracy.LIMITS["eig"], 1.01 * theirs)


def test_eigenvalues_of_unbalanced_matrices(device):
    A = torch.tensor([[3e16, 2, -7], [1, 0, 0], [0, 1, 0]], dtype=DOUBLE, device=device)
    assert_values(linalg.eigvals(A), [-1.5275252e-8, 1.5275252e-8, 3e16], 1e-6)
    for size in (1e23, 1e33):
        small, large = linalg.eigvals(torch.tensor([[1, size], [1 / size, 1]], device=device)).tolist()
        assert abs(small) < 1e-6 and abs(large - 2) < 1e-6


@pytest.mark.parametrize(("dtype", "size"), [(FLOAT, 1e10), (FLOAT, 1e30), (DOUBLE, 1e100)])
@pytest.mark.parametrize("n", [9, 33])
def test_an_unbalanced_pair_among_zeros(device, n, dtype, size):
    A = sparse(n, {(0, 1): size, (1, 0): 1 / size}, dtype)
    for L in (linalg.eigvals(A.to(device)), linalg.eig(A.to(device)).eigenvalues):
        assert_values(L, [-1, *[0] * (n - 2), 1], 1e-6)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_pose_keeps_its_angle_whatever_the_translation(backend, transposed):
    angle = 0.3
    A = torch.eye(4)
    A[:2, :2] = torch.tensor([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    A[:3, 3] = torch.tensor([1e9, -3e8, 2e9])
    expected = [np.exp(1j * angle), np.exp(-1j * angle), 1, 1]
    L = linalg.eigvals((A.T if transposed else A).to(backend.device))
    assert errors.value_errors(L[None], torch.tensor([expected])) < 1e-6


def test_vectors_that_balancing_spoils_are_repaired(backend, device):
    A = (30 * torch.randn(40 if backend.emulated else 2000, 4, 4)).softmax(-1)
    L, V = (y.cpu() for y in linalg.eig(A.to(device)))
    assert (accuracy.eig_ratio(A, *torch.linalg.eig(A)) > 1000).any()
    assert accuracy.eig_ratio(A, L, V).max() < accuracy.LIMITS["eig"]
    assert errors.value_errors(linalg.eigvals(A.to(device)), L).max() == 0


def test_a_covariance_in_mixed_units_in_every_order(device):
    units = torch.tensor(list(itertools.permutations([1, 10, 100, 1e3, 1e4])))
    A = (0.2 + 0.8 * torch.eye(5)) * units[:, None] * units[..., None]
    expected = errors.true_values(A[:1], "eigvalsh").expand(120, 5)
    assert round(expected[0, 0].item(), 5) == 0.89986
    assert_values(linalg.eigvalsh(A.to(device)), expected, 1e-5)
    assert_values(linalg.eigh(A.to(device)).eigenvalues, expected, 1e-5)
    assert_values(linalg.matrix_logh(A.to(device)).diagonal(0, -2, -1).sum(-1), expected.log().sum(-1), 1e-5)


@pytest.mark.parametrize(("dtype", "decades"), [(FLOAT, 12), (DOUBLE, 20), (torch.complex128, 20)], ids=str)
@pytest.mark.parametrize("n", [4, 7, 20, 70])
def test_the_logarithm_takes_the_covariances_that_cholesky_takes(device, n, dtype, decades):
    X = torch.randn(3, 2 * n + 4, n, dtype=dtype) * 10 ** (
        decades * (torch.rand(3, 1, n, dtype=DOUBLE) - 0.5)
    )
    A = (X.mH @ X).to(dtype)
    logarithm = 2 * torch.linalg.cholesky(A).diagonal(0, -2, -1).real.double().log().sum(-1)
    trace = linalg.matrix_logh(A.to(device)).diagonal(0, -2, -1).real.double().sum(-1).cpu()
    assert (trace - logarithm).abs().max() < 1e4 * n * torch.finfo(dtype).eps * (1 if dtype == FLOAT else 100)
    assert (
        accuracy.eigh_ratio(A, *(y.cpu() for y in linalg.eigh(A.to(device)))).max() < accuracy.LIMITS["eigh"]
    )


def test_singular_values_of_sparse_matrices(backend):
    e = 2.0**-17
    A = sparse(6, {(0, 3): 1, (3, 2): -1, (5, 1): -1, (2, 0): e, (5, 2): e, (3, 0): -e})
    assert_values(linalg.svdvals(A.to(backend.device)), [1, 1, 1, e, 0, 0], 1e-5)
    A = sparse(6, {(0, 3): 1, (0, 5): 1, (3, 1): 1, (4, 1): 1, (0, 1): 1e-13, (4, 0): 1e-13}, DOUBLE)
    S = linalg.svdvals(A.to(backend.device))
    assert_values(S[:2], [math.sqrt(2)] * 2, 1e-12)
    assert S[2:].max() < 1e-12


def test_singular_values_of_saturated_softmax(backend):
    A = (100 * torch.randn(100 if backend.emulated else 30_000, 6, 6)).softmax(-1)
    S = linalg.svdvals(A.to(backend.device)).cpu()
    assert_values(S.double().square().sum(-1), A.double().square().sum((-2, -1)), 1e-5)


@pytest.mark.parametrize("scale", [1e-10, 1e-25])
@pytest.mark.parametrize("ones", [1, 6])
def test_a_small_block_beside_a_large_one(device, ones, scale):
    def beside(block):
        return torch.block_diag(torch.eye(ones), scale * torch.tensor(block)).to(device)

    assert_values(linalg.svdvals(beside([[1.0, 2], [3, 4]]))[ones:] / scale, [5.464986, 0.3659662], 1e-5)
    assert_values(linalg.eigvals(beside([[1.0, 2], [3, 4]]))[:2] / scale, [-0.3722813, 5.372281], 1e-5)
    assert_values(linalg.eigvalsh(beside([[2.0, 1], [1, 2]]))[:2] / scale, [1, 3], 1e-5)


@pytest.mark.parametrize(("dtype", "n"), [(FLOAT, 8), (FLOAT, 20), (DOUBLE, 32)])
def test_the_least_singular_value_of_a_bidiagonal_matrix(backend, dtype, n):
    A = torch.eye(n, dtype=dtype) + 8 * torch.ones(n - 1, dtype=dtype).diag(1)
    for S in (linalg.svdvals(A.to(backend.device)), linalg.svd(A.to(backend.device)).S):
        assert abs(S.double().log().sum()) < 100 * torch.finfo(dtype).eps  # the determinant is 1


@pytest.mark.parametrize(
    ("dtype", "decades"), [(FLOAT, 4), (FLOAT, 24), (DOUBLE, 13), (torch.complex128, 40)], ids=str
)
@pytest.mark.parametrize("n", [12, 40])
@pytest.mark.parametrize("share_of_rows", [0, 0.5, 1])
def test_the_svd_of_rows_or_columns_many_decades_apart(n, dtype, decades, share_of_rows):
    """The scales are powers of two, so the inverse and the determinant follow from an even matrix's."""
    B = torch.linalg.qr(torch.randn(3, n, n, dtype=dtype)).Q
    exponents = torch.linspace(0, -decades * math.log2(10), n, dtype=DOUBLE)
    rows, columns = (
        (exponents * x).round().exp2()[torch.randperm(n)] for x in (share_of_rows, 1 - share_of_rows)
    )
    A, ulp = (B * rows[:, None] * columns).to(dtype), torch.finfo(dtype).eps
    inverse = B.mH / rows / columns[:, None]
    with plan.forced(plan.ATEN):
        for S in (linalg.svdvals(A), linalg.svd(A).S):
            assert (S.double().log().sum(-1) - (rows * columns).log().sum()).abs().max() < max(
                100 * n * ulp, 1e-9
            )
        X = linalg.pinv(A, rtol=0.0 if decades > 13 else None)
        assert errors.relative_errors(X, inverse).max() < max(
            1000 * ulp if share_of_rows == 0.5 else 10 * ulp, 1e-9
        )
        tall = torch.cat([A, A[:, :3]], 1)
        tall[..., 1], tall[..., 2] = tall[..., 0], 0
        for M, full in itertools.product((tall, tall.mT), (False, True)):
            assert accuracy.svd_ratio(M, *linalg.svd(M, full)).max() < accuracy.LIMITS["svd"]


@functools.cache
def in_double(name, n, dtype):
    kind = "hermitian" if name == "eigvalsh" else "general"
    batch = matrices.from_practice(kind, n, dtype=dtype, count=1)
    return batch, errors.true_values(batch.matrices, name)


@pytest.mark.parametrize(("n", "dtype"), [(3, torch.complex128), (6, DOUBLE)], ids=str)
@pytest.mark.parametrize("name", ["eigvalsh", "svdvals", "eigvals"])
def test_double_precision_beside_torch(device, name, n, dtype):
    """mpmath is slow, so all the families count as one."""
    batch, truth = in_double(name, n, dtype)
    ours, theirs = (
        errors.value_errors(values, truth, resolution=1e-38)
        for values in (
            getattr(linalg, name)(batch.matrices.to(device)),
            getattr(torch.linalg, name)(batch.matrices),
        )
    )
    tally = errors.tally(["all"] * len(batch), ours, theirs)["all"]
    assert tally.passed and tally.ours < tally.total / 4, tally


def test_a_long_graded_matrix_is_not_split_while_its_shifts_are_lost():
    A = matrices.from_practice(
        "general", 112, dtype=torch.float32, count=4, families=["units_descending"]
    ).matrices
    with plan.forced(insist=True):
        values = linalg.eigvals(A)
    assert errors.value_errors(values, torch.linalg.eigvalsh(A.double()) + 0j).max() < 3e-3


@pytest.mark.parametrize("n", [9, 32])
def test_eig_sorts_a_dense_matrix_by_its_units(n, backend):
    families = ["units_ascending", "units_shuffled", "rows_in_units", "columns_in_units", "sparse"]
    batch = matrices.from_practice("general", n, dtype=FLOAT, count=2, families=families)
    A, dense = batch.matrices, torch.tensor([family != "sparse" for family in batch.families])
    values, V = (y.cpu() for y in linalg.eig(A.to(backend.device)))
    truth = torch.tensor(np.linalg.eigvals(A.double().numpy())) + 0j
    assert errors.value_errors(values, truth)[dense].max() < 3e-3
    assert errors.relative_errors((A + 0j) @ V, V * values[:, None]).max() < 1e-4


@pytest.mark.parametrize("dtype", [FLOAT, torch.complex128], ids=str)
def test_the_zeros_of_a_large_sparse_matrix_spoil_nothing_on_aten(dtype):
    A = matrices.from_practice("hermitian", 33, dtype=dtype, count=30, families=["sparse_symmetric"]).matrices
    with plan.forced(plan.ATEN):
        (L, V), (U, S, Vh) = linalg.eigh(A), linalg.svd(A)
    for product in (V * L[:, None] @ V.mH, U * S[:, None] @ Vh):
        assert errors.relative_errors(product, A).max() < 300 * torch.finfo(dtype).eps
