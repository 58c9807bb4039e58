"""Derivatives as eigenvalues and singular values meet, against mpmath and finite differences."""

import itertools

import mpmath
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.func import jvp

from torch_linalg_ext import linalg
from torch_linalg_ext.testing import assert_close

pytestmark = pytest.mark.costly(2)

GAPS = [1, 0.1, 1e-2, 1e-3, 1e-4, 1e-6, 1e-8, 1e-10, 1e-13, 1e-15, 1e-16, 0]
SCALES = [1e-12, 1e-6, 1, 1e6, 1e12]
DTYPES = [torch.float32, torch.float64]


def unitary(*shape, dtype=torch.float64):
    return torch.linalg.qr(torch.randn(*shape, dtype=dtype)).Q


def rotation(*shape):
    Q = unitary(*shape)
    return Q * Q.det()[..., None, None]


def hermitian(A):
    return (A + A.mT.conj()) / 2


def with_spectrum(values, dtype=torch.float64):
    Q = unitary(len(values), len(values), dtype=dtype)
    return hermitian(Q * torch.tensor(values, dtype=torch.float64) @ Q.mH)


def exact_derivative(function, A, E):
    """A central difference in 80 digits, along E."""
    with mpmath.workdps(80):
        A, E = mpmath.matrix(A.tolist()), mpmath.matrix(E.tolist())
        step = mpmath.mpf(10) ** -30 * mpmath.mnorm(A)
        difference = (function(A + step * E) - function(A - step * E)) / (2 * step)
        return torch.tensor([[float(x) for x in row] for row in difference.tolist()], dtype=torch.float64)


def of_symmetric(scalar_function):
    def function(A):
        values, Q = mpmath.eigsy(A)
        return Q * mpmath.diag([scalar_function(x) for x in values]) * Q.T

    return function


def assert_derivatives(op, reference, A, E, ulps=100):
    """These maps are self-adjoint, so the vjp of E is the derivative along E too."""
    expected = exact_derivative(reference, A, E)
    tolerance = ulps * torch.finfo(A.dtype).eps * expected.abs().max().item()
    leaf = A.clone().requires_grad_()
    fused, by_formula = (
        torch.autograd.grad(op(leaf), leaf, E, create_graph=again)[0] for again in (False, True)
    )
    for derivative in (jvp(op, (A,), (E,))[1], fused, by_formula):
        assert_close(derivative.double(), expected, rtol=0, atol=tolerance)


FUNCTIONS = {
    "sqrth": (linalg.matrix_sqrth, mpmath.sqrt),
    "logh": (linalg.matrix_logh, mpmath.log),
    "exph": (linalg.matrix_exph, mpmath.exp),
    **{
        f"powh {p}": (lambda A, p=p: linalg.matrix_powh(A, p), lambda x, p=p: x**p)
        for p in (-1.5, -1, 1e-4, 0.3, 2, 3)
    },
    "apply log": (lambda A: linalg.apply_spectral(A, torch.log), mpmath.log),
    "apply exp": (lambda A: linalg.apply_spectral(A, torch.exp), mpmath.exp),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_matrix_functions_as_the_gap_closes(name, dtype):
    op, scalar_function = FUNCTIONS[name]
    for scale, gap in itertools.product(SCALES, GAPS):
        if "exp" in name and scale > 1:
            continue  # the result overflows
        A = with_spectrum([scale, scale * (1 + gap), 3 * scale]).to(dtype)
        E = hermitian(torch.randn(3, 3, dtype=dtype))
        # With no closed form, the error peaks near ulp^(4/5), where Simpson's rule takes over.
        ulps = 10 * torch.finfo(dtype).eps ** -0.2 if "apply" in name else 100
        assert_derivatives(op, of_symmetric(scalar_function), A, E, ulps=ulps)


def exact_rotation(A):
    U, _, Vh = mpmath.svd_r(A)
    return U * mpmath.diag([1, 1, mpmath.sign(mpmath.det(U * Vh))]) * Vh


def exact_polar(A):
    return A * of_symmetric(lambda x: 1 / mpmath.sqrt(x))(A.T * A)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("op", "reference", "rows", "last"),
    [
        *((linalg.nearest_rotation, exact_rotation, 3, last) for last in (1, 0, -0.5)),
        *((lambda A: linalg.polar(A).U, exact_polar, rows, 1) for rows in (3, 5)),
    ],
    ids=["rotation", "planar", "reflected", "polar", "tall polar"],
)
def test_polar_factors_as_the_gap_closes(op, reference, rows, last, dtype):
    for scale, gap in itertools.product(SCALES[::2], GAPS):
        left = rotation(3, 3) if rows == 3 else unitary(rows, 3)
        A = left * torch.tensor([1 + gap, 1, last], dtype=torch.float64) * scale @ rotation(3, 3)
        assert_derivatives(op, reference, A.to(dtype), torch.randn(rows, 3, dtype=dtype))


def top_projector(name):
    def op(A):
        V = linalg.svd(A).Vh.mT.flip(-1) if name == "svd" else getattr(linalg, name)(A).eigenvectors
        v = V[:, -1].real
        return v[:, None] * v

    return op


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["eigh", "svd", "eig"])
def test_a_separate_vector_as_the_others_meet(name, dtype):
    for scale, gap in itertools.product(SCALES[::2], GAPS):
        A = with_spectrum([scale, scale * (1 + gap), 4 * scale]).to(dtype)
        reference = of_symmetric(lambda x, scale=scale: x > 3 * scale)
        E = hermitian(torch.randn(3, 3, dtype=dtype))
        assert_derivatives(lambda A: top_projector(name)(hermitian(A)), reference, A, E)


@pytest.mark.parametrize("n", [3, 4, 8, 16, 32])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)
def test_rounding_does_not_split_a_tie(backend, n, dtype):
    """A projector on a cluster has the cotangent-dependent noise of rounding / gap if its tie is missed."""
    Q = unitary(30, n, n, dtype=torch.promote_types(dtype, torch.float64))
    P = Q[..., :-1] @ Q[..., :-1].mH
    A = (2 * P + 3 * (torch.eye(n) - P)).to(backend.device, dtype).requires_grad_()
    G = hermitian(torch.randn(30, n, n, dtype=Q.dtype))
    outside = P @ G @ (torch.eye(n) - P)
    for V in (linalg.eigh(A).eigenvectors[..., :-1], linalg.svd(A).U[..., 1:]):
        (gA,) = torch.autograd.grad(V @ V.mH, A, G.to(backend.device, dtype))
        tolerance = 300 * torch.finfo(dtype).eps
        assert_close(hermitian(gA).cpu().to(Q.dtype), -outside - outside.mH, rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("values", [[2, 2, 2], [1, 1, 3]])
def test_second_derivatives_at_ties(values, dtype):
    A = with_spectrum(values, dtype).requires_grad_()
    assert gradgradcheck(lambda A: linalg.matrix_sqrth(hermitian(A)), A, check_fwd_over_rev=True)
    for rows in (3, 4):
        tall = (unitary(rows, 3, dtype=dtype) @ A).detach().requires_grad_()
        assert gradgradcheck(linalg.polar, tall, check_fwd_over_rev=True)


@pytest.mark.parametrize("values", [[1, 1, 1], [2, 2, 0], [2, 2, -1]])
def test_second_derivatives_of_the_nearest_rotation(values):
    A = (rotation(3, 3) @ with_spectrum(values)).requires_grad_()
    assert gradgradcheck(linalg.nearest_rotation, A, check_fwd_over_rev=True)
    assert_close(linalg.det(linalg.nearest_rotation(A)).item(), 1.0)


def assert_matches_differences(loss, x, step=1e-6):
    """`loss` has one value for each element of the batch x."""
    x = x.clone().requires_grad_()
    direction = torch.randn_like(x)
    (gradient,) = torch.autograd.grad(loss(x).sum(), x)
    difference = (loss(x + step * direction) - loss(x - step * direction)) / (2 * step)
    assert_close((gradient * direction).sum((-2, -1)), difference.detach(), rtol=1e-5, atol=1e-6)


def covariance(points):
    centred = points - points.mean(-2, keepdim=True)
    return centred.mT @ centred


def test_normals_of_a_flat_grid():
    patch = torch.tensor([[x, y, 0.0] for x in (-1, 0, 1) for y in (-1, 0, 1)], dtype=torch.float64)
    patches = patch @ rotation(1024, 3, 3)
    patches[::2] = patch
    light = torch.randn(3, dtype=torch.float64)
    assert_matches_differences(
        lambda p: (linalg.eigh(covariance(p)).eigenvectors[..., 0] @ light) ** 2, patches
    )


def test_aligning_a_cube():
    cube = torch.tensor(list(itertools.product([-1, 1], repeat=3)), dtype=torch.float64)
    weights = torch.randn(3, 3, dtype=torch.float64)
    assert_matches_differences(
        lambda points: (linalg.nearest_rotation(points.mT @ cube) * weights).sum((-2, -1)),
        cube @ rotation(1000, 3, 3),
    )


def test_logarithm_of_a_ridge_covariance():
    weights = torch.randn(8, 8, dtype=torch.float64)
    assert_matches_differences(
        lambda x: (linalg.matrix_logh(covariance(x) + 0.1 * torch.eye(8)) * weights).sum((-2, -1)),
        torch.randn(500, 4, 8, dtype=torch.float64),
    )


SQUARE_ROOTS = [
    linalg.matrix_sqrth,
    lambda A: linalg.matrix_powh(A, 0.5),
    lambda A: linalg.apply_spectral(A, torch.sqrt),
]


@pytest.mark.parametrize("root", SQUARE_ROOTS)
def test_square_root_of_a_singular_matrix(root):
    A = torch.tensor([4, 0, 0], dtype=torch.float64).diag().requires_grad_()
    expected = torch.tensor([[0.25, 0.5, 0.5], [0.5, 0, 0], [0.5, 0, 0]], dtype=torch.float64)
    assert_close(root(A), torch.tensor([2, 0, 0], dtype=torch.float64).diag())
    assert_close(torch.autograd.grad(root(A).sum(), A)[0], expected)
    assert_close(jvp(root, (A.detach(),), (torch.ones_like(A),))[1], expected)
    barely_indefinite = torch.tensor([[2, 2], [2, 2 - 2**-50]], dtype=torch.float64)
    assert_close(root(barely_indefinite), torch.ones(2, 2, dtype=torch.float64))
    zero = torch.zeros(3, 3, requires_grad=True)
    assert not torch.autograd.grad(root(zero).sum(), zero)[0].any()


@pytest.mark.parametrize(
    ("op", "value"),
    [
        *((root, -1e-3) for root in SQUARE_ROOTS),
        (linalg.matrix_logh, 0),
        (linalg.matrix_logh, -2),
        (lambda A: linalg.matrix_powh(A, -1), 0),
        (lambda A: linalg.matrix_powh(A, -0.5), -2),
    ],
)
def test_an_eigenvalue_outside_the_domain_is_named(op, value):
    for scale in SCALES:
        A = torch.tensor([[1, 1], [1, value]], dtype=torch.float64).diag_embed() * scale
        with pytest.raises(torch.linalg.LinAlgError, match=r"Batch element 1.*eigenvalue") as caught:
            op(A)
        assert str(caught.value).endswith(f"{value * scale:.6g}")


@pytest.mark.parametrize("p", [-2, -1, 0, 1, 2, 3, 4])
def test_whole_powers_of_indefinite_matrices(p):
    A = with_spectrum([-2, -2, 0 if p >= 0 else 0.5, 2]).requires_grad_()
    assert_close(linalg.matrix_powh(A, p), torch.linalg.matrix_power(A, p))
    assert gradcheck(lambda A: linalg.matrix_powh(hermitian(A), p), A, check_forward_ad=True)


def test_a_users_function_with_a_kink_and_a_parameter():
    A = with_spectrum([0.999, 1.001, 3, 3]).requires_grad_()
    floor = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
    assert gradcheck(
        lambda A, floor: linalg.apply_spectral(hermitian(A), lambda x: x.maximum(floor)),
        (A, floor),
        check_forward_ad=True,
    )


def test_a_users_function_may_work_in_place():
    A = with_spectrum([1, 1, 2]).requires_grad_()
    doubled = linalg.apply_spectral(A, lambda x: x.mul_(2))
    assert_close((doubled, *torch.autograd.grad(doubled.sum(), A)), (2 * A, torch.full_like(A, 2)))


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_a_power_out_of_range_has_its_gradient(backend, scale):
    A = (torch.tensor([1.0, 2.0]).diag() * scale).to(backend.device).requires_grad_()
    (gradient,) = torch.autograd.grad(linalg.matrix_powh(A, 4), A, torch.ones_like(A))
    assert_close(
        gradient.cpu().double() / scale**3, torch.tensor([[4, 15], [15, 32.0]]).double(), rtol=1e-5, atol=0
    )


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(
    "op", [linalg.pinv, linalg.nearest_rotation, lambda A: linalg.eigh(A)[1], lambda A: linalg.svd(A[:2])[2]]
)
def test_a_subnormal_matrix_that_is_unused_gets_a_zero_gradient(op, create_graph):
    A = (torch.randn(3, 3) * 1e-40).requires_grad_()
    result = op(A)
    assert not torch.autograd.grad(result, A, torch.zeros_like(result), create_graph=create_graph)[0].any()
