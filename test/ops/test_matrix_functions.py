"""Functions of matrices: their values, their second derivatives at ties, and their failures."""

import contextlib
import functools
import itertools

import mpmath
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, jvp
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from torch_linalg_ext import TieWarning, linalg
from torch_linalg_ext._dispatch import plan

pytestmark = pytest.mark.filterwarnings("error::torch_linalg_ext.TieWarning")

DTYPES = [torch.float32, torch.float64]
E = torch.tensor([[0, 1], [1, 0]], dtype=torch.float64)
ONE = torch.eye(2, dtype=torch.float64)


def hermitian(A):
    return (A + A.mT.conj()) / 2


def with_spectrum(values, dtype=torch.float64):
    Q = torch.linalg.qr(torch.randn(len(values), len(values), dtype=dtype)).Q
    return hermitian(Q * torch.tensor(values, dtype=torch.float64) @ Q.mH)


def power(p):
    return lambda A: linalg.matrix_powh(A, p)


def applied(fn):
    return lambda A: linalg.apply_spectral(A, fn)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_kernels_scalar_functions_over_the_whole_range(backend, dtype):
    info = torch.finfo(dtype)
    decades = -torch.tensor(info.tiny, dtype=torch.float64).log10().item()
    x = torch.cat([torch.logspace(-decades - 3, decades, 101, dtype=torch.float64), 1 + torch.randn(30) / 9])
    x = x.to(dtype)
    cases = [(linalg.matrix_logh, mpmath.log, x), (linalg.matrix_exph, mpmath.exp, x.log() * 1.1)]
    for p in (0.3125, -0.5, 1.5, 7, -3, 2, 0):
        cases.append((power(p), lambda x, p=p: x**p, x * (-1 if p in (7, -3) else 1)))
    for op, reference, points in cases:
        with mpmath.workdps(30):
            expected = torch.tensor([float(reference(mpmath.mpf(y))) for y in points.tolist()], dtype=dtype)
        actual = op(points.view(-1, 1, 1).to(backend.device)).flatten().cpu()
        assert_close(actual, expected, rtol=6 * info.eps, atol=info.tiny * info.eps)


def by_backward(f, t):
    t = t.clone().requires_grad_()
    (slope,) = torch.autograd.grad(f(t), t, create_graph=True)
    return torch.autograd.grad(slope, t)[0]


@pytest.mark.parametrize(
    ("op", "centre", "expected"),
    [
        (linalg.matrix_logh, 2, -0.5),
        (power(2), 1, 4),
        (power(2), 0, 4),
        (linalg.matrix_exph, 0, 2),
        (applied(torch.log), 2, -0.5),
    ],
)
def test_the_shear_stiffness_of_a_body_at_rest(op, centre, expected):
    def energy(t):
        return op(centre * ONE + t * E).trace()

    t = torch.zeros((), dtype=torch.float64)
    nestings = [hessian(energy), jacrev(jacrev(energy)), jacfwd(jacfwd(energy)), jacrev(jacfwd(energy))]
    for second in (functools.partial(by_backward, energy), *nestings):
        assert second(t).item() == pytest.approx(expected, rel=1e-13)


def exact_second_derivative(f, L, E, G):
    """At diag(L), from the definition of the divided differences, with ties split in the 40th digit."""
    with mpmath.workdps(130):
        x = [mpmath.mpf(y) * (1 + i * mpmath.mpf(10) ** -40) for i, y in enumerate(L.tolist())]
        xs = [[y * (1 + k * mpmath.mpf(10) ** -45) for y in x] for k in range(3)]
        fs = [[f(y) for y in row] for row in xs]
        T = torch.empty(len(x), len(x), len(x), dtype=torch.float64)
        for i, k, j in itertools.product(range(len(x)), repeat=3):
            (a, b, c), (fa, fb, fc) = ((y[0][i], y[1][k], y[2][j]) for y in (xs, fs))
            T[i, k, j] = float(((fc - fb) / (c - b) - (fb - fa) / (b - a)) / (c - a))
    half = torch.einsum("ikj,ik,kj->ij", T, E.double(), G.double())
    return half + half.T


SMOOTH = {
    "logh": (linalg.matrix_logh, mpmath.log),
    "exph": (linalg.matrix_exph, mpmath.exp),
    **{f"powh {p}": (power(p), lambda x, p=p: x**p) for p in (-1.5, 0.25, 3, 12)},
    "apply log": (applied(torch.log), mpmath.log),
    "apply exp": (applied(torch.exp), mpmath.exp),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", SMOOTH)
def test_second_derivatives_as_the_gaps_close(name, dtype):
    op, f = SMOOTH[name]
    gaps = [1, 0.2, 0.06, 0.03, 1e-2, 3e-3, 1e-3, 1e-4, 1e-5, 1e-7, 1e-11, 1e-15, 0]
    L = torch.tensor([[1.25, 1.25 + gap, 1.25 + 1.5 * gap, 3] for gap in gaps], dtype=dtype)
    L = L if "exp" in name else L * 0.125
    E, G = hermitian(torch.randn(2, len(gaps), 4, 4, dtype=dtype))
    A = L.diag_embed().requires_grad_()
    (first,) = torch.autograd.grad(op(A), A, E, create_graph=True)
    (second,) = torch.autograd.grad(first, A, G)
    ulp = torch.finfo(dtype).eps
    for gap, actual, *point in zip(gaps, second, L, E, G, strict=True):
        expected = exact_second_derivative(f, *point)
        limit = 20 * ulp ** (2 / 3) if "apply" in name and gap else 100 * ulp
        assert (actual - expected).abs().max() <= limit * expected.abs().max(), gap


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("op", [linalg.matrix_logh, linalg.matrix_exph, power(-0.5), applied(torch.sin)])
def test_second_derivatives_at_a_rotated_tie(op, dtype):
    A = torch.stack([with_spectrum(values, dtype) for values in ([2, 2, 2], [1, 1, 3])]).requires_grad_()
    options = {"check_fwd_over_rev": True, "fast_mode": True, "atol": 1e-7, "rtol": 1e-5}
    assert gradgradcheck(lambda A: op(hermitian(A)), A, **options)


@pytest.mark.parametrize("p", [2, 3, 4])
def test_second_derivatives_of_whole_powers_of_a_singular_indefinite_matrix(p):
    A, G = torch.tensor([-2.0, 0, 0, 2], dtype=torch.float64).diag(), torch.randn(4, 4, dtype=torch.float64)
    ours, expected = (
        hessian(lambda A, f=f: (f(hermitian(A), p) * G).sum())(A)
        for f in (linalg.matrix_powh, torch.linalg.matrix_power)
    )
    assert_close(ours, expected)


def test_a_large_second_derivative_is_formed_in_blocks():
    A, E, G = hermitian(torch.randn(3, 135, 135, dtype=torch.float64))
    A.requires_grad_()
    (first,) = torch.autograd.grad(linalg.matrix_powh(A, 2), A, E, create_graph=True)
    assert_close(torch.autograd.grad(first, A, G)[0], E @ G + G @ E)


@pytest.mark.parametrize("op", [linalg.matrix_logh, applied(torch.log)])
def test_a_third_derivative_is_right_or_nan(op):
    def third(A):
        direction = torch.tensor([[1, 1], [1, 0]], dtype=torch.float64)
        return grad(grad(grad(lambda t: op(A + t * direction).trace())))(A.new_zeros(()))

    assert third(torch.tensor([1, 2]).diag().double()).item() == pytest.approx(5)
    with pytest.warns(TieWarning):
        assert third(ONE).isnan()


@pytest.mark.parametrize(
    "op",
    [linalg.matrix_powh, lambda A, p: linalg.apply_spectral(A, lambda x: x ** p.unsqueeze(-1))],
    ids=["powh", "apply"],
)
def test_an_exponent_has_first_and_second_derivatives_at_a_tie(op):
    A = torch.stack([with_spectrum([2, 2, 3]), with_spectrum([0.2, 1, 3])]).requires_grad_()
    p = torch.tensor([0.5, -2], dtype=torch.float64, requires_grad=True)
    options = {"fast_mode": True, "atol": 1e-7, "rtol": 1e-5}
    assert gradcheck(lambda A, p: op(hermitian(A), p), (A, p), check_forward_ad=True, **options)
    assert gradgradcheck(lambda A, p: op(hermitian(A), p), (A, p), check_fwd_over_rev=True, **options)


def test_an_exponent_broadcasts_and_a_zero_eigenvalue_adds_nothing_to_its_gradient():
    A = torch.tensor([[0.0, 4], [1, 9]], dtype=torch.float64).diag_embed()
    p = torch.tensor([[0.5], [2.0]], requires_grad=True)
    X = linalg.matrix_powh(A, p)
    assert_close(X, A ** p.double()[..., None, None])
    logs = torch.tensor([4.0, 9]).log()
    assert_close(torch.autograd.grad(X.sum(), p)[0], torch.tensor([[2.0, 3], [16, 81]]) @ logs[:, None])


def test_a_parameter_comes_last_in_a_third_derivative():
    def energy(t, c):
        return linalg.apply_spectral(torch.diag(ONE[0] + 1) + t * E, lambda x: c * x * x).trace()

    t, c = torch.tensor([0.0, 3], dtype=torch.float64)
    assert grad(grad(grad(energy)), 1)(t, c).item() == pytest.approx(4)
    for order in (grad(grad(grad(energy, 1))), grad(grad(grad(energy), 1))):
        with pytest.raises(NotImplementedError, match="last"):
            order(t, c)


def test_a_users_function_may_have_only_one_derivative():
    A = with_spectrum([-4, 1, 1, 2]).requires_grad_()
    hardsigmoid = torch.nn.functional.hardsigmoid
    assert gradcheck(lambda A: linalg.apply_spectral(hermitian(A), hardsigmoid), A, fast_mode=True)


def test_checkpointing_recomputes_apply_spectral_only_once():
    calls = []

    def layer(A):
        calls.append(None)
        return linalg.apply_spectral(A, torch.exp)

    A = with_spectrum([1, 1, 2]).requires_grad_()
    (g,) = torch.autograd.grad(checkpoint(layer, A, use_reentrant=False).trace(), A)
    assert_close(g, torch.linalg.matrix_exp(A))
    assert len(calls) == 2


@pytest.mark.parametrize("order", [[0, 1, 2, 3, 4], [4, 3, 2, 1, 0], [2, 4, 0, 3, 1]])
def test_a_covariance_in_mixed_units(backend, order):
    d = 10.0 ** torch.tensor(order)
    A = (0.2 + 0.8 * torch.eye(5)) * d * d[:, None]
    on_device = A.to(backend.device).requires_grad_()
    logdet = linalg.matrix_logh(on_device).trace()
    assert logdet.item() == pytest.approx(A.double().logdet().item(), rel=1e-5)
    (g,) = torch.autograd.grad(logdet, on_device)
    for inverse in (g, linalg.matrix_powh(on_device.detach(), -1)):
        assert_close(inverse.cpu() * d * d[:, None], (0.2 + 0.8 * torch.eye(5)).inverse(), rtol=0, atol=1e-3)


FALLIBLE = {
    "eigvalsh": lambda A, c, noise: linalg.eigvalsh_ex(A * c + noise),
    "svdvals": lambda A, c, noise: linalg.svdvals_ex(A * c + noise),
    "eigvals": lambda A, c, noise: linalg.eigvals_ex(A * c + noise),
    "polar": lambda A, c, noise: linalg.polar_ex(A * c + noise),
    "rotation": lambda A, c, noise: linalg.nearest_rotation_ex(A * c + noise),
    "exph": lambda A, c, noise: linalg.matrix_exph_ex(A * c + noise),
    "sqrth": lambda A, c, noise: linalg.matrix_sqrth_ex(A * c + noise),
    "logh": lambda A, c, noise: linalg.matrix_logh_ex(A * c + noise),
    "powh": lambda A, c, noise: linalg.matrix_powh_ex(A + noise, c),
    "apply": lambda A, c, noise: linalg.apply_spectral_ex(A + noise, lambda x: (x * c).log() * c),
}


@pytest.mark.parametrize("by_aten", [False, True])
@pytest.mark.parametrize("name", FALLIBLE)
def test_a_bad_matrix_fails_alone(name, by_aten):
    good = with_spectrum([1, 2, 4])
    A = torch.stack([good, -good, good]).requires_grad_()
    c = torch.tensor(1.5, dtype=torch.float64, requires_grad=True)
    noise = torch.tensor([0, 0, torch.nan]).view(3, 1, 1)
    has_domain = name in ("sqrth", "logh", "powh", "apply")

    def gradients(outputs, inputs, create_graph=False):
        # The failed matrices have NaN cotangents.
        cotangents = [y.detach() for y in outputs]
        return torch.autograd.grad(outputs, inputs, cotangents, retain_graph=True, create_graph=create_graph)

    with plan.forced(plan.ATEN) if by_aten else contextlib.nullcontext():
        *outputs, info = FALLIBLE[name](A, c, noise)
        assert info.dtype == torch.int32
        assert info.tolist() == [0, linalg.INFO_OUTSIDE_DOMAIN * has_domain, linalg.INFO_NON_FINITE]
        *alone, _ = FALLIBLE[name](A[info == 0], c, 0)
        for y, expected in zip(outputs, alone, strict=True):
            assert y[info != 0].isnan().all() and not y._is_view()
            assert_close(y[info == 0], expected)
        for create_graph in (False, True):
            assert_close(gradients(outputs, (A, c), create_graph), gradients(alone, (A, c)))


def test_a_failed_matrix_has_a_zero_tangent():
    A = torch.tensor([[1.0, 2], [1, -2]]).diag_embed()
    for op in (linalg.matrix_logh_ex, lambda A: linalg.apply_spectral_ex(A, torch.log)):
        tangent = jvp(lambda A, op=op: op(A).result, (A,), (torch.eye(2).repeat(2, 1, 1),))[1]
        assert_close(tangent, torch.tensor([[1, 0.5], [0, 0]]).diag_embed())


def test_svdvals_passes_its_driver_to_torch(monkeypatch):
    seen = []
    original = torch.linalg.svdvals
    monkeypatch.setattr(torch.linalg, "svdvals", lambda A, driver: seen.append(driver) or original(A))
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    with plan.forced(plan.ATEN):
        assert linalg.svdvals(torch.eye(2), driver="gesvdj").tolist() == [1, 1]
    assert seen == ["gesvdj"]


def test_the_primitives_of_programs_exported_from_the_first_release():
    ops, A = torch.ops.torch_linalg_ext, with_spectrum([-1, 2, 3]).requires_grad_()
    L, V, _ = ops._linalg_eigh(A, "linalg.matrix_exph", 2)
    U, S, Vh, _ = ops._linalg_svd(A.detach(), False, None, "linalg.polar", 2)
    weights = (L.exp() - L.exp()[:, None]) / (L - L[:, None] + torch.eye(3))
    rotation, stretches = ops._linalg_polar_factor(A, U, S, Vh, True)
    assert_close(stretches, torch.tensor([3, 2, -1], dtype=torch.float64))
    G = hermitian(torch.randn_like(A))
    for actual, expected in (
        (ops._linalg_matrix_function(A, L, V, "exp", 0.0, "linalg.matrix_exph"), A.matrix_exp()),
        (ops._linalg_apply_spectral(A, L.exp(), L, V, weights), A.matrix_exp()),
        (rotation, linalg.nearest_rotation(A)),
    ):
        assert_close(actual, expected)
        assert_close(*(torch.autograd.grad(X, A, G, retain_graph=True) for X in (actual, expected)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)
@pytest.mark.parametrize("n", [3, 9, 40])
def test_a_negative_eigenvalue_is_judged_by_its_own_block(backend, n, dtype):
    def beside_large(block):
        return torch.block_diag(1e20 * (torch.eye(n - 2) + 1), torch.tensor(block))

    blocks = [[[1.0, 0], [0, -4]], [[1.0, 2], [2, 1]], [[0.1, 0.3], [0.3, 0.9]], [[0.0, 0], [0, 0]]]
    A = torch.stack(list(map(beside_large, blocks))).to(backend.device, dtype)
    if dtype == torch.complex128:
        A[2, -2:, -2:] = torch.tensor([[0.1, 0.3], [0.3, 0.9]], dtype=dtype)
    for root, info in (linalg.matrix_sqrth_ex(A), linalg.matrix_powh_ex(A, 0.3)):
        assert info.tolist() == [linalg.INFO_OUTSIDE_DOMAIN] * 2 + [0, 0]
        assert_close(root[2:, -2:, -2:], A[2:, -2:, -2:], rtol=0, atol=0.01)  # they are projectors
    with pytest.raises(torch.linalg.LinAlgError, match="semidefinite, but it has the eigenvalue -4"):
        linalg.matrix_sqrth(A)


@pytest.mark.parametrize("root", [linalg.matrix_sqrth, lambda A: linalg.matrix_powh(A, torch.tensor(0.5))])
@pytest.mark.parametrize(("n", "rank"), [(2, 1), (3, 2), (5, 2)])
def test_the_curvature_of_a_root_at_constant_rank(root, n, rank):
    """The first of the batch has exact zeros, and the last is regular."""
    X, G = torch.randn(20, n, rank, dtype=torch.float64), torch.randn(n, n, dtype=torch.float64)
    X[0], D = torch.eye(n, rank) * torch.arange(1, rank + 1), torch.randn_like(X)
    ridge = torch.eye(n) * (torch.arange(20) == 19)[:, None, None]

    def reference(X):
        U, S, _ = torch.linalg.svd(X, full_matrices=False)
        L, V = torch.linalg.eigh(X[-1:] @ X[-1:].mT + ridge[-1])
        return (torch.cat([(U * S[:, None] @ U.mT)[:-1], V * L.sqrt()[:, None] @ V.mT]) * G).sum((1, 2))

    def slope(X):
        return (grad(lambda X: (root(X @ X.mT + ridge) * G).sum())(X) * D).sum((1, 2))

    expected = (reference(X + 1e-4 * D) - 2 * reference(X) + reference(X - 1e-4 * D)) / 1e-8
    for found in (jvp(slope, (X,), (D,))[1], (grad(lambda X: slope(X).sum())(X) * D).sum((1, 2))):
        assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("way", [None, plan.ATEN], ids=["kernel", "fallback"])
def test_a_zero_that_is_rounded_to_a_tiny_value_does_not_drown_a_roots_gradient(way):
    x, G = torch.randn(5000, 3, 1), torch.randn(3, 3)
    x[::2, 1] *= 1e-3
    x.requires_grad_()
    (expected,) = torch.autograd.grad((x @ x.mT / x.norm(dim=1, keepdim=True) * G).sum(), x)
    with plan.forced(way):
        (found,) = torch.autograd.grad((linalg.matrix_sqrth(x @ x.mT) * G).sum(), x)
    assert (found - expected).abs().max() < 0.01


def slopes(f, order):
    t = torch.zeros((), dtype=torch.float64, requires_grad=True)
    y = f(t)
    for _ in range(order):
        (y,) = torch.autograd.grad(y, t, create_graph=True)
    return y


@pytest.mark.parametrize(
    ("values", "f", "ours"),
    [
        ([0, 1, 2], lambda x, t: x**2, lambda A, t: linalg.matrix_powh(A, 2.0)),
        ([0, 1, 2], lambda x, t: x**3, lambda A, t: linalg.matrix_powh(A, 3.0)),
        ([1, 2, 4], lambda x, t: x * (t * x.log()).exp(), lambda A, t: linalg.matrix_powh(A, 1 + t)),
        ([-1, 0, 1], lambda x, t: x.tanh(), lambda A, t: linalg.apply_spectral(A, torch.tanh)),
    ],
    ids=["square", "cube", "exponent_one", "odd"],
)
def test_third_derivatives_where_a_formula_has_a_special_case(values, f, ours):
    A, D, G = torch.tensor(values).double().diag(), hermitian(torch.randn(3, 3).double()), torch.randn(3, 3)

    def by_hand(t):
        L, V = torch.linalg.eigh(A + t * D)
        return (V * f(L, t) @ V.mT * G).sum()

    assert_close(slopes(lambda t: (ours(A + t * D, t) * G).sum(), 3), slopes(by_hand, 3))


@pytest.mark.parametrize("f", [lambda x, w: x + w * x.log(), lambda x, w: 1 + w * x.log()])
def test_a_parameter_at_which_the_function_is_a_line(f):
    A, G = with_spectrum([0.1, 2, 10]).requires_grad_(), torch.randn(3, 3).double()

    def penalty(function, w):
        return torch.autograd.grad((function(A, w) * G).sum(), A, create_graph=True)[0].mul(G).sum()

    def by_hand(A, w):
        L, V = torch.linalg.eigh(A)
        return V * f(L, w) @ V.mT

    ways = (lambda A, w: linalg.apply_spectral(A, lambda x: f(x, w))), by_hand
    assert_close(*(slopes(functools.partial(penalty, way), 1) for way in ways))
