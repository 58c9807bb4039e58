"""matrix_rank, cond, the norms and matrix_power, at their edges and where they hand on to torch."""

import math

import numpy as np
import pytest
import torch

from torch_linalg_ext import linalg
from torch_linalg_ext.testing import assert_close, matrices

ORDERS = [None, 2, 1, -1, math.inf, -math.inf, "fro", "nuc"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("shape", [(3, 3), (9, 6), (12, 12)])
def test_the_hard_matrices_against_numpy(dtype, shape):
    A = matrices.general(*shape, dtype=dtype).matrices
    S = torch.from_numpy(np.linalg.svd(A.to(torch.complex128).numpy(), compute_uv=False))
    rounding = S[:, 0] * max(shape) * torch.finfo(dtype).eps
    for order, exact in [(2, S[:, 0]), (-2, S[:, -1]), ("nuc", S.sum(-1))]:
        assert ((linalg.matrix_norm(A, order) - exact).abs() <= 10 * rounding).all()
    rank = linalg.matrix_rank(A)
    assert ((S > 2 * rounding[:, None]).sum(-1) <= rank).all()
    assert (rank <= (S >= rounding[:, None] / 2).sum(-1)).all()
    assert ((S[:, 0] / linalg.cond(A) - S[:, -1]).abs() <= 10 * rounding).all()


@pytest.mark.parametrize("p", ORDERS)
def test_cond_does_not_depend_on_the_scale(p):
    A = torch.randn(3, 3) + 3 * torch.eye(3)
    expected = torch.tensor(np.linalg.cond(A.numpy(), p)).expand(3)
    assert_close(linalg.cond(A * torch.tensor([1, 2.0**100, 2.0**-100])[:, None, None], p), expected)


@pytest.mark.parametrize("p", ORDERS)
def test_a_singular_matrix_has_an_infinite_cond_and_spoils_no_gradient(p):
    A = torch.tensor([[[1.0, 0], [0, 0]], [[0, 0], [0, 0]], [[1, 2], [3, 5]]], requires_grad=True)
    result = linalg.cond(A, p)
    assert result[:2].tolist() == [math.inf] * 2 and not linalg.cond_ex(A, p).info.any()
    result[2].backward()
    assert not A.grad[:2].any() and A.grad[2].isfinite().all()


@pytest.mark.parametrize(
    "op",
    [
        linalg.cond_ex,
        lambda A: linalg.cond_ex(A, "fro"),
        lambda A: linalg.matrix_norm_ex(A, 2),
        lambda A: linalg.matrix_power_ex(A, -3),
    ],
)
def test_a_failed_matrix_is_nan_with_zero_derivatives(op):
    A = torch.tensor([[[1.0, 2], [3, 5]], [[math.inf, 0], [0, 1]]], requires_grad=True)
    result, info = op(A)
    assert result[1].isnan().all() and info.tolist() == [0, linalg.INFO_NON_FINITE]
    result.square().sum().backward()
    tangent = torch.func.jvp(lambda A: op(A).result, (A.detach(),), (torch.ones_like(A),))[1]
    assert A.grad[0].isfinite().all() and not A.grad[1].any() and not tangent[1].any()


@pytest.mark.parametrize(
    "op", [linalg.cond, lambda A: linalg.matrix_norm(A, 2), lambda A: linalg.norm(A, "nuc")]
)
def test_one_non_finite_matrix_is_an_error(op):
    with pytest.raises(torch.linalg.LinAlgError, match="non-finite"):
        op(torch.full((2, 2), torch.inf))


def test_the_rank_of_a_non_finite_matrix_is_an_error():
    """torch says 0."""
    with pytest.raises(torch.linalg.LinAlgError, match="non-finite"):
        linalg.matrix_rank(torch.tensor([[math.inf, 0], [0, 1]]))


@pytest.mark.parametrize(
    ("name", "args", "kwargs"),
    [
        ("norm", (torch.arange(6.0),), {}),
        ("norm", (torch.arange(6.0), 2), {}),
        ("norm", (torch.arange(6.0).half().view(2, 3), 2, 1), {}),
        ("norm", (torch.arange(24.0).view(2, 3, 4),), {"axis": 1, "keepdims": True}),
        ("norm", (torch.arange(24.0).view(2, 3, 4), "nuc"), {"axis": (0, 2), "dtype": torch.float64}),
        ("matrix_norm", (torch.arange(6.0).view(2, 3),), {}),
        ("matrix_norm", (torch.arange(6.0).view(2, 3), -math.inf), {"keepdims": True}),
        ("matrix_power", (torch.tensor([[1, 1], [1, 0]]), 50), {}),
        ("matrix_power", (torch.tensor([[1.0, 1], [1, 0]]), np.int64(13)), {}),
        ("matrix_rank", (torch.eye(2), 0.5, True), {}),
    ],
)
def test_calls_that_torch_takes(name, args, kwargs):
    assert_close(getattr(linalg, name)(*args, **kwargs), getattr(torch.linalg, name)(*args, **kwargs))


def test_raw_norms_hand_the_other_orders_on():
    A, ops = torch.randn(3, 4), torch.ops.torch_linalg_ext
    assert_close(ops.linalg_matrix_norm(A), A.square().sum().sqrt())
    assert_close(ops.linalg_norm(A, 1, [0]), A.abs().sum(0))
