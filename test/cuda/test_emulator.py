"""The emulator must be able to fail: that is what makes its other tests evidence about the GPU's source."""

import pytest
import torch

from torch_linalg_ext import linalg
from torch_linalg_ext._dispatch import plan


def is_right(op, A, expected):
    try:
        return all(map(torch.equal, op(A), expected))
    except RuntimeError as error:
        assert "different barriers" in str(error)
        return False


@pytest.mark.parametrize(
    ("op", "n", "dtype", "barrier"),
    [
        (linalg.lu_factor_ex, 9, torch.cfloat, 1),  # between loading the matrix and reading it
        (linalg.lu_factor_ex, 9, torch.cfloat, 3),  # between the search for a pivot and the exchange of rows
        (linalg.lu_factor_ex, 9, torch.cfloat, 4),  # between that exchange and the elimination
        (linalg.svd_ex, 9, torch.float, 3),  # in lockstep: between scaling the rows and reading the columns
        (linalg.inv_ex, 3, torch.float, 1),  # one thread for each matrix: between staging and reading
    ],
)
def test_a_missing_barrier_is_exposed(monkeypatch, op, n, dtype, barrier):
    A = torch.randn(8, n, n, dtype=dtype)
    A[:, 0, 0] *= 1e-3
    A[:, 1, -1] *= 1e3
    with plan.forced("emulator"):
        expected = op(A)
        assert is_right(op, A, expected)
        monkeypatch.setenv("TORCH_LINALG_EXT_SKIP_BARRIER", str(barrier))
        assert not is_right(op, A, expected)


@pytest.mark.parametrize("shape", [(32, 32), (1024, 1), (1, 1024), (170, 6), (6, 170), (22, 22)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_the_largest_workspaces_fit_in_shared_memory(shape, dtype):
    A = torch.randn(shape, dtype=dtype, requires_grad=True)

    def gradient():
        outputs = [linalg.svdvals(A), linalg.pinv(A), linalg.qr(A).R]
        if shape[0] == shape[1]:
            outputs += [linalg.eigvals(A), linalg.eigvalsh(A), linalg.solve(A, A.mT)]
        return torch.autograd.grad(sum(y.abs().sum() for y in outputs), A)[0]

    with plan.forced("emulator"):
        emulated = gradient()
    assert torch.allclose(emulated, gradient(), rtol=1e-7, atol=1e-7)
