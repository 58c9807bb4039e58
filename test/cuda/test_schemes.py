"""The GPU's schemes that keep a matrix in registers: where they run, and that a warp's are independent."""

import numpy as np
import pytest
import torch

from torch_linalg_ext import linalg
from torch_linalg_ext._dispatch import plan
from torch_linalg_ext.testing import accuracy, errors, matrices

FLOAT, DOUBLE, COMPLEX = torch.float32, torch.float64, torch.complex128
OPS = {
    "solve": lambda A: linalg.solve_ex(A, A[..., :1].cos()),
    "inv": linalg.inv_ex,
    "det": lambda A: linalg.slogdet(A * torch.where(A[:, :1, :1] == 1, 1e37, 1)),
    "cholesky": lambda A: linalg.cholesky_ex(A + 3 * torch.eye(A.shape[-1], device=A.device)),
    "qr": linalg.qr,
    "lu": linalg.lu_factor_ex,
    "eigh": linalg.eigh_ex,
    "svd": lambda A: linalg.svd_ex(A, full_matrices=False),
    "full svd": linalg.svd_ex,
    "svdvals": lambda A: [linalg.svdvals(A)],
    "pinv": linalg.pinv_ex,
}
CASES = [
    ("solve", (8, 8), FLOAT, "thread"),
    ("solve", (9, 9), FLOAT, "lockstep"),
    ("solve", (6, 6), DOUBLE, "thread"),
    ("solve", (7, 7), COMPLEX, "lockstep"),
    ("solve", (17, 17), COMPLEX, "lockstep"),
    ("inv", (10, 10), FLOAT, "lockstep"),
    ("det", (9, 9), DOUBLE, "lockstep"),
    ("cholesky", (7, 7), COMPLEX, "lockstep"),
    ("qr", (13, 6), FLOAT, "thread"),
    ("qr", (13, 6), DOUBLE, "lockstep"),
    ("qr", (5, 8), COMPLEX, "lockstep"),
    ("lu", (9, 7), FLOAT, "thread"),
    ("lu", (12, 9), FLOAT, "lockstep"),
    ("eigh", (7, 7), FLOAT, "thread"),
    ("eigh", (7, 7), DOUBLE, "lockstep"),
    ("eigh", (10, 10), FLOAT, "lockstep"),
    ("eigh", (7, 7), COMPLEX, "team"),
    ("svd", (8, 3), FLOAT, "thread"),
    ("svdvals", (2, 5), FLOAT, "thread"),
    ("full svd", (8, 3), FLOAT, "thread"),
    ("full svd", (8, 3), DOUBLE, "lockstep"),
    ("svd", (7, 7), FLOAT, "lockstep"),
    ("svd", (6, 11), DOUBLE, "lockstep"),
    ("svd", (33, 3), FLOAT, "team"),
    ("pinv", (6, 6), FLOAT, "thread"),
    ("pinv", (7, 6), DOUBLE, "lockstep"),
]


@pytest.fixture
def device(backend):
    if backend.name != "cuda" and not backend.emulated:
        pytest.skip("the CPU has none of these schemes")
    return backend.device


def quick_and_slow(m, n, dtype):
    """Matrices that take from no sweep to many, with tied values and with columns that vanish."""
    A = torch.randn(9, m, n, dtype=dtype)
    A[0], A[1], A[2] = torch.eye(m, n), 0, 1
    A[3, -1] = 0
    A[4] *= torch.logspace(0, -12, m)[:, None]
    A[5] = torch.eye(m, n) + 1
    A[6] = torch.randint(-1, 2, (m, n))
    return A


@pytest.mark.parametrize(("name", "shape", "dtype", "scheme"), CASES, ids=str)
def test_the_other_matrices_of_a_warp_change_no_bit(device, name, shape, dtype, scheme):
    A = quick_and_slow(*shape, dtype).to(device)
    with plan.forced() as ran:
        together = OPS[name](A)
    assert [call.scheme for call in ran] == [scheme]
    for k in range(len(A)):
        for y, alone in zip(together, OPS[name](A[k : k + 1]), strict=True):
            torch.testing.assert_close(y[k], alone[0], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("n", [9, 16, 17])
def test_tied_and_zero_pivots(device, n):
    """Elimination is exact on these 2x2 blocks, so a repeated column gives a zero pivot."""
    blocks = torch.block_diag(*[torch.tensor([[1.0, 1], [1, -1]])] * n)[:n, :n]
    A = torch.stack([blocks[torch.randperm(n)] for _ in range(n)])
    for k in range(1, n):
        A[k, :, k] = A[k, :, k - 1]
    B = torch.randn(n, n, 1)
    X, info = linalg.solve_ex(A.to(device), B.to(device))
    assert info.tolist() == [0, *range(2, n + 1)]
    np.testing.assert_allclose(X[0].cpu(), np.linalg.solve(A[0], B[0]), rtol=1e-5)


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("n", [2, 3])
def test_skinny_matrices(device, n, wide):
    for m in range(n + 1, 9):
        A = quick_and_slow(m, n, FLOAT)
        A = A.mT if wide else A
        U, S, Vh = (y.cpu() for y in linalg.svd(A.to(device), full_matrices=False))
        assert accuracy.svd_ratio(A, U, S, Vh).max() < accuracy.LIMITS["svd"]
        np.testing.assert_allclose(S, np.linalg.svd(A.double(), compute_uv=False), atol=1e-5)


@pytest.mark.parametrize("wide", [False, True])
def test_bidiagonal_matrices_among_dense_ones_keep_their_least_value(device, wide):
    A = torch.randn(5, 14, 12)
    A[1::2] = torch.eye(14, 12)
    A[1::2].diagonal(1, -2, -1).fill_(8)
    S = linalg.svdvals((A.mT if wide else A).to(device)).cpu().double()
    np.testing.assert_allclose(S[1::2].prod(-1), 1, rtol=1e-5)  # the determinant of the upper square
    np.testing.assert_allclose(S[::2], np.linalg.svd(A[::2].double(), compute_uv=False), rtol=1e-5)


@pytest.mark.parametrize("n", [12, 20])
@pytest.mark.parametrize(("name", "kind"), [("eigvalsh", "hermitian"), ("svdvals", "general")])
def test_small_values_beside_torch(device, name, kind, n):
    """The emulator is slow, so all the families count as one."""
    A = matrices.from_practice(kind, n, dtype=FLOAT, count=2).matrices
    truth = getattr(torch.linalg, name)(A.double())
    ours = errors.value_errors(getattr(linalg, name)(A.to(device)).cpu(), truth)
    theirs = errors.value_errors(getattr(torch.linalg, name)(A), truth)
    tally = errors.tally(["all"] * len(A), ours, theirs)["all"]
    assert tally.passed and tally.ours < tally.total / 4, tally
