"""No matrix affects another: not by its values, its failure, its place or the number of threads."""

import math

import pytest
import torch

from torch_linalg_ext import linalg
from torch_linalg_ext.testing import assert_close, matrices

DTYPES = [torch.float32, torch.float64, torch.complex64, torch.complex128]


def ones(A):
    return torch.ones_like(A[..., :2])


EX_FORMS = {
    "solve": lambda A: linalg.solve_ex(A, ones(A)),
    "inv": linalg.inv_ex,
    "cholesky": linalg.cholesky_ex,
    "eigh": linalg.eigh_ex,
    "svd": linalg.svd_ex,
    "pinv": linalg.pinv_ex,
    "eig": linalg.eig_ex,
}
SILENT_FORMS = {
    "det": lambda A: (linalg.det(A),),
    "slogdet": linalg.slogdet,
    "qr": linalg.qr,
    "solve_triangular": lambda A: (linalg.solve_triangular(A, ones(A), upper=False),),
    "cholesky_solve": lambda A: (linalg.cholesky_solve(ones(A), A),),
}
VALUES_ONLY = {
    name: (lambda A, name=name: (getattr(linalg, name)(A),)) for name in ("eigvals", "eigvalsh", "svdvals")
}
FORMS = EX_FORMS | SILENT_FORMS


def bits(x):
    """NaN's payload and sign mean nothing."""
    x = torch.view_as_real(x) if x.is_complex() else x
    return (
        x.nan_to_num(7.0, math.inf, -math.inf).contiguous().view(torch.uint8) if x.is_floating_point() else x
    )


def assert_identical(results, expected, selection=slice(None)):
    for result, reference in zip(results, expected, strict=True):
        assert torch.equal(bits(result[selection]), bits(reference[selection]))


def positive_definite(count, n, dtype, device):
    A = torch.randn(count, n, n, dtype=dtype)
    return (A @ A.mH + n * torch.eye(n)).to(device)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", FORMS | VALUES_ONLY)
def test_a_result_has_the_same_bits_wherever_it_stands(backend, name, dtype):
    form = (FORMS | VALUES_ONLY)[name]
    for n in (2, 3, 4, 6, 11):
        kind = matrices.positive_definite if name == "cholesky" else matrices.general
        A = kind(n, dtype=dtype).matrices.to(backend.device)
        order = torch.randperm(len(A), device=backend.device)
        assert_identical(form(A[order]), [y[order] for y in form(A)])


@pytest.mark.parametrize("name", FORMS)
def test_the_number_of_threads_changes_no_bit(name):
    A = positive_definite(4099, 5, torch.float32, "cpu")
    threads = torch.get_num_threads()
    results = []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(FORMS[name](A))
    finally:
        torch.set_num_threads(threads)
    assert_identical(*results)


@pytest.mark.parametrize("n", [1, 3, 9, 33])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)
@pytest.mark.parametrize("name", FORMS)
def test_a_non_finite_matrix_fails_alone(backend, name, dtype, n):
    clean = positive_definite(19, n, dtype, backend.device)
    A = clean.clone()
    A[1, -1, 0], A[16, 0, 0], A[18, -1, -1] = -math.nan, math.inf, -math.inf
    failed = torch.isin(torch.arange(19), torch.tensor([1, 16, 18])).to(backend.device)
    outputs, expected = FORMS[name](A), FORMS[name](clean)
    if n <= 32:
        assert_identical(outputs, expected, ~failed)
    assert_close([y[~failed] for y in outputs], [y[~failed] for y in expected])
    if name in EX_FORMS:
        *outputs, info = outputs
        assert torch.equal(info, failed.int() * linalg.INFO_NON_FINITE)
    assert all(y[failed].isnan().all() for y in outputs)


@pytest.mark.parametrize("n", [3, 9, 33])
@pytest.mark.parametrize(
    ("name", "cause"), [("solve", "singular"), ("inv", "singular"), ("cholesky", "not positive-definite")]
)
def test_lapack_codes_and_their_errors(backend, name, cause, n):
    A = positive_definite(6, n, torch.float64, backend.device).reshape(2, 3, n, n)
    A[1, 0, :, 1] = A[1, 0, 1] = A[1, 2, :, 2] = A[1, 2, 2] = 0
    result, info = EX_FORMS[name](A)
    assert info.tolist() == [[0, 0, 0], [2, 0, 3]]
    assert torch.equal(result.isnan().all(-1).all(-1), info != 0) and result[info == 0].isfinite().all()
    arguments = (A, ones(A)) if name == "solve" else (A,)
    with pytest.raises(
        torch.linalg.LinAlgError, match=rf"linalg.{name}: \(Batch element \(1, 0\)\).*{cause}"
    ):
        getattr(linalg, name)(*arguments)
    with pytest.raises(torch.linalg.LinAlgError, match=cause):
        getattr(linalg, f"{name}_ex")(*arguments, check_errors=True)


@pytest.mark.parametrize("n", [3, 9, 33])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64], ids=str)
@pytest.mark.parametrize("name", EX_FORMS)
def test_a_failed_matrix_passes_a_zero_gradient(backend, name, dtype, n):
    A = positive_definite(3, n, dtype, backend.device)
    A[1, -1, 0] = math.nan
    A.requires_grad_()

    def derivatives(A):
        outputs = EX_FORMS[name](A)[:-1]
        loss = sum(
            (y * y.conj()).real.square().sum() for y in outputs
        )  # its cotangent is NaN where it failed
        (plain,) = torch.autograd.grad(loss, A, retain_graph=True)
        (first,) = torch.autograd.grad(loss, A, create_graph=True)
        return plain, first, *torch.autograd.grad(first.real.sum(), A)

    for gradient, alone in zip(derivatives(A), derivatives(A[::2]), strict=True):
        assert not gradient[1].any()
        assert_close(gradient[::2], alone, rtol=1e-3, atol=1e-3 * alone.abs().max().item())


@pytest.mark.parametrize("n", [3, 9, 33])
def test_nan_in_a_right_hand_side_spoils_only_its_column(backend, n):
    A = positive_definite(2, n, torch.float32, backend.device)
    B = torch.ones(2, n, 3, device=backend.device)
    B[0, 0, 1] = math.nan
    X, info = linalg.solve_ex(A, B)
    assert X.isnan().any(-2).tolist() == [[False, True, False], [False] * 3] and not info.any()


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((0, 0), (0, 2)),
        ((40, 0, 0), (40, 0, 2)),
        ((0, 3, 3), (0, 3, 2)),
        ((40, 3, 3), (40, 3, 0)),
        ((40, 3, 3), (0, 1, 3, 2)),
    ],
)
def test_info_of_an_empty_system_is_zero_whatever_memory_held(backend, a, b):
    A = torch.eye(a[-1], device=backend.device).expand(a)
    B = torch.ones(b, device=backend.device)
    for _ in range(5):
        litter = [torch.full(a[:-2], -1, dtype=torch.int32, device=backend.device) for _ in range(20)]
        del litter
        X, info = linalg.solve_ex(A, B)
        assert X.numel() == 0 and info.shape == a[:-2] and info.dtype == torch.int32 and not info.any()


@pytest.mark.parametrize("n", [3, 33])
@pytest.mark.parametrize("batch", [(2,), (0, 1), (5, 1), (5, 2)])
@pytest.mark.parametrize("columns", [0, 1, 70])
def test_info_describes_a_alone(backend, n, batch, columns):
    A = torch.stack([torch.eye(n), torch.zeros(n, n)]).to(backend.device)
    B = torch.ones(*batch, n, columns, device=backend.device)
    assert linalg.solve_ex(A, B).info.tolist() == [0, 1]
    with pytest.raises(torch.linalg.LinAlgError, match="Batch element 1"):
        linalg.solve(A, B)
