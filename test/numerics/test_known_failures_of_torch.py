"""Inputs on which torch.linalg crashes, raises or is wrong, each with its right answer."""

import math

import pytest
import torch
from torch.autograd import gradcheck
from torch.func import grad, jacfwd, jvp, vmap

import torch_linalg_ext
from torch_linalg_ext import linalg
from torch_linalg_ext.testing import assert_close

nan, inf = math.nan, math.inf


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.fixture(params=["backward", "torch.func.grad", "jacfwd"])
def gradient(request):
    """The fused kernels, the reverse formulas and the forward ones."""

    def by_backward(loss, A):
        A = A.clone().requires_grad_()
        return torch.autograd.grad(loss(A), A)[0]

    if request.param == "backward":
        return by_backward
    return lambda loss, A: (jacfwd if request.param == "jacfwd" else grad)(loss)(A)


@pytest.mark.parametrize(
    ("op", "A"),
    [
        (linalg.eigvals, torch.tensor([[1, nan, 3], [4, 5, 6], [7, 8, 9]])),
        (linalg.eigvalsh, tensor([[nan, 0], [0, 3]])),
        (linalg.pinv, tensor([[inf, 0], [0, 3]])),
        *(
            (op, tensor([[nan]]))
            for op in (linalg.cholesky, linalg.svdvals, linalg.matrix_exph, linalg.polar)
        ),
    ],
)
def test_non_finite_input_raises(op, A):
    with pytest.raises(torch.linalg.LinAlgError, match="non-finite"):
        op(A)


@pytest.mark.parametrize(
    "op", [linalg.inv, linalg.det, lambda A: linalg.solve(A, A), lambda A: linalg.qr(A).R]
)
def test_direct_ops_pass_nan_forward_and_back(op):
    A = tensor([[[inf, 0], [0, 1]], [[2, 0], [0, 1]]]).requires_grad_()
    result = op(A)
    result.sum().backward()
    assert result[0].isnan().all() and A.grad[0].isnan().all() and A.grad[1].isfinite().all()


@pytest.mark.parametrize("op", [linalg.eigh_ex, linalg.svd_ex, linalg.pinv_ex, linalg.eig_ex])
def test_only_the_middle_matrix_fails(op):
    identity = torch.eye(3)
    assert op(torch.stack([identity, identity * nan, 2 * identity])).info.tolist() == [
        0,
        linalg.INFO_NON_FINITE,
        0,
    ]


def test_masking_by_info_keeps_a_shared_gradient_finite(gradient):
    def loss(r):
        X, info = linalg.solve_ex(r * torch.stack([torch.eye(3), torch.zeros(3, 3)]), torch.ones(2, 3, 1))
        return torch.where((info == 0)[:, None, None], X, 0).sum()

    assert gradient(loss, torch.tensor(1.0)).item() == -3


def corners(upper, lower):
    return tensor([[0, 0, upper], [0, 0, 0], [lower, 0, 0]])


def top_vector_loss(decompose):
    def loss(A):
        v = decompose(A).eigenvectors[:, 2]
        return (v[0] * v[2].conj()).real

    return loss


def projector_loss(A):
    V = linalg.eigh(A).eigenvectors[:, :2]
    return (V @ V.mT)[0, 2]


TIED = tensor([2, 2, 5]).diag()
I2 = tensor([1, 1]).diag()


@pytest.mark.parametrize(
    ("loss", "A", "expected"),
    [
        (top_vector_loss(linalg.eigh), TIED, corners(1 / 6, 1 / 6)),
        (top_vector_loss(linalg.eig), TIED, corners(1 / 3, 0)),
        (lambda A: linalg.matrix_sqrth(A).sum(), 4 * I2, torch.full_like(I2, 0.25)),
        (
            lambda A: 1000 * linalg.matrix_logh(A)[0, 1],
            torch.tensor([1000, 1000.0001]).diag(),
            torch.tensor([[0, 0.5], [0.5, 0]]),
        ),
        (lambda A: linalg.polar(A).U[0, 1], I2, tensor([[0, 0.5], [-0.5, 0]])),
        (linalg.det, tensor([[1, 2], [3, 6]]), tensor([[6, -3], [-2, 1]])),
        (lambda r: torch_linalg_ext.polar(r, torch.zeros_like(r)).real, tensor(0), tensor(1)),
        (lambda r: torch_linalg_ext.polar(r, torch.zeros_like(r)).real, tensor(-2), tensor(1)),
    ],
)
def test_gradients(gradient, loss, A, expected):
    assert_close(gradient(loss, A), expected)


@pytest.mark.filterwarnings("ignore::torch_linalg_ext.TieWarning")
def test_the_projector_on_a_tie(gradient):
    """Forward mode has no tangent for the direction that turns the tied vectors."""
    found = gradient(projector_loss, TIED)
    assert_close(found[2], corners(-1 / 6, -1 / 6)[2])
    assert not found[:2, :2].nan_to_num().any()


def test_exactly_dependent_rows_are_singular(backend):
    A = tensor([[[1, 2], [3, 6]], [[0.1, 0.7], [0.1, 0.7]]]).to(backend.device)
    for matrices in (A, A.float(), A * (1 + 2j)):
        assert linalg.inv_ex(matrices).info.tolist() == [2, 2] and not linalg.det(matrices).any()


def test_nested_forward_mode():
    one = tensor(1)

    def first(t):
        return jvp(lambda t: linalg.solve(torch.stack([t, one]).diag(), tensor([1, 1]))[0], (t,), (one,))[1]

    assert jvp(first, (tensor(2),), (one,))[1].item() == 0.25
    A = tensor([[1, 2], [3, 4]]).repeat(3, 1, 1)
    assert_close(vmap(jacfwd(linalg.det))(A), tensor([[4, -3], [-2, 1]]).expand(3, 2, 2))


@pytest.mark.parametrize("rank", [0, 1, 2])
def test_second_derivatives_of_det_at_every_rank(rank):
    A = (torch.randint(-3, 4, (3, rank)) @ torch.randint(-3, 4, (rank, 3))).double().requires_grad_()
    assert torch.autograd.gradgradcheck(linalg.det, A, check_fwd_over_rev=True)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_null_vector_of_a_homography_fit(dtype):
    A = torch.randn(8, 9, dtype=dtype, requires_grad=True)
    assert gradcheck(lambda A: linalg.svd(A).Vh[-1].abs().square(), A, check_forward_ad=True)


def test_top_singular_vector_of_a_rank_deficient_matrix():
    A = torch.zeros(5, 3, dtype=torch.float64)
    A[:, 0] = torch.randn(5)
    assert gradcheck(
        lambda A: linalg.svd(A, False).U[:, 0].square(), A.requires_grad_(), check_forward_ad=True
    )


def test_qr_without_q_is_differentiable():
    A = torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    assert gradcheck(lambda A: linalg.qr(A, mode="r").R, A, check_forward_ad=True)


def test_an_inactive_penalty_on_a_defective_matrix(gradient):
    A = torch.stack([torch.ones(3).diag(1), torch.arange(1.0, 5).diag()]).double()
    batch = A.clone().requires_grad_()
    (linalg.eigvals(batch).abs() - 3.5).relu().sum().backward()
    assert_close(batch.grad, torch.stack([torch.zeros(4, 4), tensor([0, 0, 0, 1]).diag()]))
    assert gradient(lambda A: linalg.eigvals(A).real[0], A[0]).isnan().all()


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("value", [0, 1, 1000])
def test_a_jordan_block_gets_nan_unless_unused(backend, value, create_graph):
    A = tensor([[value, 1], [0, value]]).repeat(2, 1, 1).to(backend.device).requires_grad_()
    (gA,) = torch.autograd.grad(linalg.eigvals(A)[0, 0].real, A, create_graph=create_graph)
    assert gA[0].isnan().all() and not gA[1].any()


@pytest.mark.parametrize(
    "op",
    [
        lambda A: linalg.qr(A).Q,
        lambda A: linalg.slogdet(A).logabsdet,
        lambda A: linalg.solve_triangular(A, A, upper=True),
        lambda A: linalg.cholesky_solve(A, A),
    ],
)
def test_an_unused_singular_matrix_gets_a_zero_gradient(op):
    A = torch.stack([torch.randn(3, 3), torch.zeros(3, 3)]).requires_grad_()
    op(A)[0].sum().backward()
    assert A.grad[0].isfinite().all() and not A.grad[1].any()


def test_eigenvalues_of_a_badly_scaled_or_triangular_matrix(backend):
    """A small residual is not enough here: these need balancing and permuting."""
    A = torch.randn(20, 6, 6, dtype=torch.float64)
    scales = 2.0 ** (torch.arange(6) * 15.0)
    values = linalg.eigvals((A * scales[:, None] / scales).to(backend.device)).cpu()
    distances = (values[:, :, None] - torch.linalg.eigvals(A)[:, None]).abs()
    assert distances.amin(-1).max() < 1e-10
    order = torch.randperm(6)
    triangular = (A.tril(-1) * 100 + torch.arange(6.0).diag())[:, order][:, :, order]
    assert torch.equal(
        linalg.eigvals(triangular.to(backend.device)).real.cpu(), torch.arange(6.0).double().expand(20, 6)
    )
