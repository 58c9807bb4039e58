"""Only rounding is a tie."""

import warnings

import pytest
import torch
from torch.func import jvp
from torch.testing import assert_close

from torch_linalg_ext import TieWarning, linalg
from torch_linalg_ext._dispatch import plan
from torch_linalg_ext._formulas.sampled_function import SampledFunction

pytestmark = pytest.mark.filterwarnings("error::torch_linalg_ext.TieWarning")

E = torch.tensor([[0, 1], [1, 0]], dtype=torch.float64)
ONE = torch.eye(2, dtype=torch.float64)


def gradient(loss, A, create_graph=False):
    """By the backward kernel, or with `create_graph` by the formula."""
    A = A.detach().requires_grad_()
    return torch.autograd.grad(loss(A), A, create_graph=create_graph)[0].detach()


def error(actual, expected):
    return ((actual.cpu().to(expected.dtype) - expected).norm() / expected.norm()).item()


def unitary(*shape, dtype=torch.float64):
    return torch.linalg.qr(torch.randn(*shape, dtype=dtype)).Q


both_ways = pytest.mark.parametrize("create_graph", [False, True], ids=["kernel", "formula"])


def whitening(eigh, G):
    def loss(A):
        w, V = eigh(A)
        return ((V * w.rsqrt().unsqueeze(-2)) @ V.mT * G.to(A)).sum()

    return loss


@pytest.mark.parametrize("seed", range(4))
def test_whitening_uncentred_data(seed):
    torch.manual_seed(seed)
    X, G = torch.rand(256, 128), torch.randn(128, 128)
    A = X.T @ X / 256
    expected = gradient(whitening(torch.linalg.eigh, G), A.double())
    assert error(gradient(whitening(linalg.eigh, G), A), expected) < 1e-3


@both_ways
def test_whitening_a_spectrum_whose_gaps_are_an_ulp_of_the_largest_value(backend, create_graph):
    Q, G = unitary(32, 32), torch.randn(32, 32)
    A = (Q * torch.cat([torch.ones(1), 1e-3 + 4e-6 * torch.arange(31)]) @ Q.T).float()
    expected = gradient(whitening(torch.linalg.eigh, G), A.double())
    assert error(gradient(whitening(linalg.eigh, G), A.to(backend.device), create_graph), expected) < 1e-2


@both_ways
def test_a_small_gap_among_large_values(backend, create_graph):
    values = torch.cat([torch.tensor([1e-3, 1.005e-3]), torch.linspace(0.1, 1, 30)])

    def loss(A):
        V = linalg.eigh(A).eigenvectors
        return V[0, 1] * V[1, 1]

    g = gradient(loss, values.diag().to(backend.device), create_graph).cpu()
    assert_close(g[0, 1] + g[1, 0], 1 / (values[1] - values[0]), rtol=1e-5, atol=0)


def vectors(name, A):
    """In ascending order."""
    return linalg.svd(A).Vh.mT.flip(-1) if name == "svd" else getattr(linalg, name)(A).eigenvectors.real


@pytest.mark.parametrize("n", [3, 7])
@pytest.mark.parametrize("name", ["eigh", "svd", "eig"])
def test_the_small_values_of_a_graded_matrix_are_not_tied(backend, name, n):
    A = torch.tensor([1e-12, 3e-12, *range(1, n - 1)]).diag().to(backend.device)
    direction = torch.block_diag(E.float(), torch.zeros(n - 2, n - 2)).to(backend.device)

    def loss(A):
        V = vectors(name, A)
        return V[0, 1] * V[1, 1]

    slopes = [(gradient(loss, A, again) * direction).sum() for again in (False, True)]
    for slope in (*slopes, jvp(loss, (A,), (direction,))[1]):
        assert slope.item() == pytest.approx(1 / 2e-12, rel=1e-5)


@pytest.mark.filterwarnings("error::torch_linalg_ext.TieWarning")
@pytest.mark.parametrize(("n", "count", "scale"), [(8, 100, 1e-24), (32, 40, 1e-26), (256, 4, 1e-26)])
def test_the_slow_block_of_a_triangular_system_is_not_tied(backend, n, count, scale):
    A, weights = torch.randn(count, n, n).to(backend.device), torch.randn(n, 1).to(backend.device)
    A[:, n // 2 :, : n // 2] = 0
    A[:, n // 2 :, n // 2 :] *= scale

    def loss(eig, A):
        L, V = eig(A)
        return (V.abs().square() * weights).sum() + L.abs().square().sum()

    expected = gradient(lambda A: loss(torch.linalg.eig, A), A.double()).cpu()
    assert error(gradient(lambda A: loss(linalg.eig, A), A), expected) < 1e-2


def test_the_polar_factor_of_a_large_uncentred_matrix():
    A, G = torch.rand(1024, 1024), torch.randn(1024, 1024)
    U, S, Vh = torch.linalg.svd(A.double())
    M = U.T @ G.double() @ Vh.T
    expected = U @ ((M - M.T) / (S + S[:, None])) @ Vh
    ours = error(gradient(lambda A: (linalg.polar(A).U * G).sum(), A), expected)
    # This size rests on torch's SVD, which in 2.16 is ten times less accurate here than in 2.13.
    theirs = error(gradient(lambda A: (torch.matmul(*torch.linalg.svd(A)[::2]) * G).sum(), A), expected)
    assert ours < max(1e-3, 1.5 * theirs)


@both_ways
def test_functions_drop_nothing_at_a_small_value(backend, create_graph):
    A = torch.tensor([1, 9e-7]).diag().to(backend.device)
    for root, p in (
        (linalg.matrix_sqrth, 0.5),
        (lambda A: linalg.matrix_powh(A, 0.25), 0.25),
        (lambda A: linalg.apply_spectral(A, torch.sqrt), 0.5),
    ):
        g = gradient(lambda A, root=root: root(A).trace(), A, create_graph)
        assert g[1, 1].item() == pytest.approx(p * 9e-7 ** (p - 1), rel=1e-5)
    for small in (4e-7, 1e-20):
        A = torch.tensor([[1, 0], [0, small], [0, 0]], device=backend.device)
        g = gradient(lambda A: linalg.polar(A).U[2, 1], A, create_graph)
        assert g[2, 1].item() == pytest.approx(1 / small, rel=1e-5)


def true_ties(n):
    """Matrices, and how many of their least eigenvalues are tied."""
    Q, half = unitary(4, n, n), n // 2
    yield Q * (torch.arange(n) >= half) @ Q.mT + 2 * torch.eye(n), half
    yield torch.rand(4, 1, 1).double() + 0.5 + 0.01 * torch.eye(n), n - 1
    X = torch.randn(4, 4 * n, n, dtype=torch.float64)
    X[..., [0, half]] = 0  # two dead features
    yield X.mT @ X / n, 2


@both_ways
@pytest.mark.parametrize("n", [4, 8, 32, 64])
@pytest.mark.parametrize("name", ["eigh", "svd"])
def test_the_projector_on_a_true_tie(name, n, create_graph):
    """If a tie is missed, its gradient is rounding over rounding."""
    for A, count in true_ties(n):
        # A dead feature's vector meets one entry of G + G^T; if that cancels, its rounding is misjudged.
        G = torch.randn(4, n, n, dtype=torch.float64)
        G[:, 0, n // 2] = G[:, n // 2, 0] * 0.7
        L, V = torch.linalg.eigh(A)
        inside, outside = V[..., :count], V[..., count:]
        half = outside @ (outside.mT @ (G + G.mT) @ inside / (L[:, :1] - L[:, count:])[..., None]) @ inside.mT

        def loss(A, count=count, G=G):
            V = vectors(name, A)[..., :count]
            return (V @ V.mT * G.float()).sum()

        g = gradient(loss, A.float(), create_graph)
        assert error(g + g.mT, half + half.mT) < 1e-3


@pytest.mark.parametrize("name", ["eigh", "svd", "eig"])
def test_one_vector_of_a_true_tie_has_a_moderate_gradient(backend, name):
    Q = unitary(100, 3, 3)
    A = (Q * torch.tensor([1.0, 1, 3]) @ Q.mT).float().to(backend.device)
    assert gradient(lambda A: vectors(name, A)[:, 0, 0].sum(), A).abs().max() < 3


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 0, 1]])
def test_values_that_round_alike_keep_their_gradients_in_some_order(backend, order):
    """An oscillator whose lesser singular values are 1 and 0.3 ulps less."""
    A = torch.tensor([[0, 1, 0], [-23921.53, -6.4785, 0], [0, 0, -1]])[order][:, order]
    found = torch.stack([gradient(lambda A, i=i: linalg.svdvals(A)[i], A.to(backend.device)) for i in (1, 2)])
    expected = torch.func.jacrev(torch.linalg.svdvals)(A.double())[1:]
    assert min(error(found, expected), error(found.flip(0), expected)) < 1e-6


def reassembled(name, A):
    if name == "svd":
        U, S, Vh = linalg.svd(A, full_matrices=False)
        return (U * S.unsqueeze(-2)) @ Vh
    L, V = getattr(linalg, name)(A)
    return ((V * L.unsqueeze(-2)) @ (V.mH if name == "eigh" else linalg.inv(V))).real


def values(name, A):
    return {"eigh": linalg.eigvalsh, "svd": linalg.svdvals, "eig": linalg.eigvals}[name](A).real


decompositions = pytest.mark.parametrize("name", ["eigh", "svd", "eig"])


@both_ways
def test_a_zero_singular_value_is_tied_with_the_null_space(backend, create_graph):
    A = torch.tensor([[1.0, 0], [0, 0], [0, 0]], device=backend.device)
    with pytest.warns(TieWarning):
        gradient(lambda A: reassembled("svd", A)[2, 1], A, create_graph)


@both_ways
@decompositions
def test_exact_derivatives_at_a_tie_do_not_warn(name, create_graph):
    A = torch.tensor([1.0, 1, 3]).diag()
    assert_close(gradient(lambda A: values(name, A).log().sum(), A, create_graph), A.inverse())
    tangent = jvp(lambda A: values(name, A).sum(), (A.clone().requires_grad_(),), (torch.ones(3, 3),))[1]
    assert tangent.item() == pytest.approx(3)
    g = gradient(lambda A: vectors(name, A)[0, 2], A, create_graph)
    assert (g[0, 2] + g[2, 0]).item() == pytest.approx(0.5)


@both_ways
@decompositions
def test_a_failed_matrix_is_no_tie(backend, name, create_graph):
    def loss(A):
        *outputs, info = getattr(linalg, f"{name}_ex")(A)
        return sum(y[info == 0].real.sum() for y in outputs)

    A = torch.tensor([[1, 2], [1, torch.nan]], device=backend.device).diag_embed()
    g = gradient(loss, A, create_graph)
    assert g[0].any() and not g[1].any()


def test_the_warning_obeys_filters():
    def loss(A):
        L, V = linalg.eigh(A)
        return ((V * L.sqrt() @ V.mT) * (E + ONE[0])).sum() + L.log().sum()

    with pytest.raises(TieWarning):
        gradient(loss, ONE)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", linalg.TieWarning)
        assert gradient(loss, ONE).isnan().all()


@both_ways
@pytest.mark.parametrize("unit", [3e6, 1e12])
def test_a_change_of_units_does_not_make_a_matrix_defective(backend, unit, create_graph):
    A = torch.tensor([[1, unit], [1 / unit, 2]], device=backend.device)
    g = gradient(lambda A: linalg.eigvals(A).real.max(), A, create_graph).cpu()
    expected = torch.tensor([[0.276393, 0.447214 / unit], [0.447214 * unit, 0.723607]])
    assert_close(g, expected, rtol=1e-4, atol=0)


@both_ways
def test_nor_does_it_at_a_tie(backend, create_graph):
    units = torch.tensor([1, 2.0**12, 2.0**24])
    A = ((torch.ones(3, 3) + torch.eye(3)) * units[:, None] / units).to(backend.device)
    g = gradient(lambda A: linalg.eigvals(A).real.max(), A, create_graph).cpu()
    assert_close(g * units[:, None] / units, torch.full((3, 3), 1 / 3), rtol=1e-4, atol=0)


@both_ways
@pytest.mark.parametrize("scale", [1e-10, 1, 1e10])
def test_a_defective_matrix_has_no_gradient(backend, scale, create_graph):
    blocks = [[[1.0, 1, 0], [0, 1, 0], [0, 0, 3]], [[0, 0, 0], [1, 0, 0], [0, 1, 0]]]
    A = torch.tensor([*blocks, [[2, 1, 1], [0, 2, 1], [0, 0, 5]]], device=backend.device) * scale
    assert gradient(lambda A: linalg.eigvals(A).real[:, 0].sum(), A, create_graph).isnan().all()


@pytest.mark.parametrize("n", [3, 7])
def test_the_kernel_of_sampled_differences(backend, n):
    x = 1 + torch.randn(40, n, dtype=torch.float64) * torch.logspace(0, -18, 40).unsqueeze(-1)
    samples = [y.to(backend.device) for y in (x, x.exp(), x.exp(), x.exp())]
    with plan.forced(backend.name if backend.device == "cpu" else None) as ran:
        differences = SampledFunction(*samples).first()
    assert [step.kernel for step in ran if step.scheme] == ["sampled_differences"]
    gap = x.unsqueeze(-1) - x.unsqueeze(-2)
    expected = x.exp().unsqueeze(-2) * (gap.expm1() / gap).nan_to_num(1)
    assert_close(differences.cpu(), expected, rtol=3e-12, atol=0)


def full_svd(A):
    return linalg.svd_ex(A)[:3]


KERNELS = [
    ("eigh_backward", lambda A: linalg.eigh_ex(A + A.mH)[:2], "square"),
    ("congruence", lambda A: [linalg.eigvalsh(A + A.mH)], "square"),
    ("eig_backward", lambda A: linalg.eig_ex(A)[:2], "square"),
    ("svd_backward", full_svd, "any"),
    ("svd_backward", lambda A: linalg.svd_ex(A, False)[:3], "any"),
    ("svd_backward", lambda A: [linalg.svdvals(A)], "any"),
    ("polar_backward", linalg.polar, "tall"),
    ("polar_backward", lambda A: [linalg.nearest_rotation(A.real)], "square"),
    ("matrix_function_backward", lambda A: [linalg.matrix_exph(A + A.mH)], "square"),
    ("matrix_function_backward", lambda A: [linalg.matrix_sqrth(A @ A.mH)], "square"),
    ("matrix_function_backward", lambda A: [linalg.matrix_logh(A @ A.mH)], "square"),
    ("matrix_function_backward", lambda A: [linalg.matrix_powh(A + A.mH, 3)], "square"),
    ("weighted_in_basis", lambda A: [linalg.apply_spectral(A + A.mH, torch.tanh)], "square"),
]
SHAPES = {"square": [(3, 3), (7, 7)], "tall": [(3, 3), (7, 7), (9, 4)]}
SHAPES["any"] = [*SHAPES["tall"], (3, 6)]


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize(("kernel", "op", "shapes"), KERNELS, ids=[entry[0] for entry in KERNELS])
def test_a_backward_kernel_equals_its_formula(backend, kernel, op, shapes, dtype):
    warnings.simplefilter("ignore", TieWarning)
    for m, n in SHAPES[shapes]:
        A = torch.randn(5, m, n, dtype=dtype)
        A[0] = torch.eye(m, n) * torch.tensor([2, 2, *range(3, n + 1)]) * 0.3  # a tie
        A[1, :, 0] *= m == n  # and one with zero
        A = A.to(backend.device).requires_grad_()
        outputs = op(A)
        cotangents = [torch.randn_like(y) for y in outputs]
        with plan.forced(backend.name if backend.device == "cpu" else None) as ran:
            fused = torch.autograd.grad(outputs, A, cotangents, retain_graph=True)
        assert kernel in [step.kernel for step in ran if step.scheme]
        with plan.forced(plan.ATEN):
            expected = torch.autograd.grad(outputs, A, cotangents, create_graph=True)
        assert_close(fused, expected, rtol=1e-8, atol=1e-8, equal_nan=True)
