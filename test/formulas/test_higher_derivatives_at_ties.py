"""At a tie, tangents and second derivatives are right or NaN."""

import pytest
import torch
from hand_built import OPS, factors, inner, last_vector, of, projector, with_values
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close

from torch_linalg_ext import TieWarning, linalg

pytestmark = pytest.mark.filterwarnings("ignore::torch_linalg_ext.TieWarning")

DOUBLE = torch.float64
VALUES = {"eigh": linalg.eigvalsh, "svd": linalg.svdvals, "eig": linalg.eigvals}
SHEAR = torch.tensor([[0, 1, 0], [1, 0, 0], [0, 0, 0]], dtype=DOUBLE)
ZERO = torch.zeros((), dtype=DOUBLE)


def twice_backward(f):
    def second(t):
        t = t.clone().requires_grad_()
        (slope,) = torch.autograd.grad(f(t), t, create_graph=True)
        return torch.autograd.grad(slope, t)[0]

    return second


SECOND = {
    "backward": twice_backward,
    "hessian": hessian,
    "reverse": lambda f: jacrev(jacrev(f)),
    "forward": lambda f: jacfwd(jacfwd(f)),
    "reverse of forward": lambda f: jacrev(jacfwd(f)),
    "under vmap": lambda f: twice_backward(lambda t: vmap(f)(t[None])[0]),
}


def curvature(f, step=1e-4):
    return (f(ZERO + step) - 2 * f(ZERO) + f(ZERO - step)) / step**2


def is_right(found, expected):
    """False for NaN. A wrong number fails."""
    assert found.isnan() or found.item() == pytest.approx(expected.item(), rel=1e-4, abs=1e-5)
    return not found.isnan()


def matrix(op, values, rotated=True, **options):
    problem = with_values(op, values, 1, DOUBLE, rotated=rotated, **options)
    return problem.operands[0][0], problem.G[:, 0]


def direction(like):
    E = torch.randn_like(like)
    return E + E.mT if E.shape[0] == E.shape[1] else E


ENERGIES = [
    lambda L: L.square().sum(),
    lambda L: (L - 1).square().sum(),  # at rest
    lambda L: L.prod(),
    lambda L: (L[0] - L[1]).square() + L.sum(),
]


@pytest.mark.parametrize("second", SECOND)
@pytest.mark.parametrize("op", OPS)
def test_a_symmetric_function_of_the_values(op, second):
    tied = torch.tensor([1, 1, 3], dtype=DOUBLE).diag()
    cases = [(tied, SHEAR), (tied, SHEAR + tied), (tied, SHEAR + torch.eye(3)[0].diag())]
    cases.append((matrix("eigh", [1, 1, 3])[0], direction(tied)))
    ways = [lambda A: factors(linalg, op, A)[1]]
    ways += [lambda A: VALUES[op](A).flip(-1) if op == "svd" else VALUES[op](A)] * (op in VALUES)
    for A, E in cases:
        for energy in ENERGIES:
            expected = curvature(lambda t: energy(torch.linalg.eigvalsh(A + t * E)))  # noqa: B023
            for values in ways:
                is_right(SECOND[second](lambda t: energy(values(A + t * E)).real)(ZERO), expected)  # noqa: B023


@pytest.mark.parametrize("second", SECOND)
@pytest.mark.parametrize("op", VALUES)
def test_the_warning_comes_with_the_nan(op, second):
    def of_logarithms(diagonal):
        A = torch.tensor(diagonal, dtype=DOUBLE).diag()
        return SECOND[second](lambda t: VALUES[op](A + t * SHEAR).log().real.sum())(ZERO)

    assert of_logarithms([1, 2, 3]).item() == pytest.approx(-1)
    with pytest.warns(TieWarning, match="second derivative"):
        assert of_logarithms([2, 2, 3]).isnan()


@pytest.mark.parametrize("second", ["backward", "hessian", "under vmap"])
@pytest.mark.parametrize("op", ["eigh", "svd"])
def test_a_general_direction_determines_it(op, second):
    for values in ([2, 2, 3], [2, 2, 2]):
        A, E = matrix(op, values)[0], direction(SHEAR)

        def f(t, A=A, E=E):
            return VALUES[op](A + t * E).log().sum()

        assert is_right(SECOND[second](f)(ZERO), curvature(f))


@pytest.mark.parametrize("second", SECOND)
@pytest.mark.parametrize("op", ["eigh", "svd"])
@pytest.mark.parametrize("values", [[1, 1, 3], [0, 0, 3]])
def test_a_value_that_is_not_tied(op, second, values):
    A, _ = matrix(op, values, rows=4)
    E = direction(A)
    for largest in (
        lambda A: VALUES[op](A)[0 if op == "svd" else -1],
        lambda A: factors(linalg, op, A)[1][-1].square(),
    ):

        def f(t, largest=largest):
            return largest(A + t * E)

        assert is_right(SECOND[second](f)(ZERO), curvature(f)) or second == "reverse of forward"


@pytest.mark.parametrize("second", SECOND)
@pytest.mark.parametrize("rotated", [False, True])
def test_squares_of_singular_values_at_zero(second, rotated):
    for values, rows in (([0, 1, 2], 4), ([0, 0, 2], 3)):
        A, _ = matrix("svd", values, rotated, rows=rows)
        corner = torch.zeros_like(A)
        corner[-1, 0] = corner[0, 1] = 1
        for E in (torch.randn_like(A), corner):
            found = SECOND[second](lambda t: linalg.svdvals(A + t * E).square().sum())(ZERO)  # noqa: B023
            is_right(found, 2 * E.square().sum())


@pytest.mark.parametrize("second", SECOND)
@pytest.mark.parametrize("op", OPS)
def test_a_loss_of_vectors(op, second):
    for rotated in (False, True):
        A, G = matrix("eigh", [1, 1, 3], rotated)
        for E in (direction(A), torch.eye(3)[0].diag().double()):
            for loss in (of(torch.log), of(torch.exp), projector, last_vector):

                def f(t, module=linalg):
                    return loss(*factors(module, op, A + t * E), G)  # noqa: B023

                is_right(SECOND[second](f)(ZERO), curvature(lambda t: f(t, torch.linalg)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)
@pytest.mark.parametrize("op", OPS)
def test_only_tied_vectors_have_no_tangent(backend, op, dtype):
    A = with_values("eigh", [1, 1, 3], 5, dtype).operands[0]
    E = torch.randn_like(A)

    def parts(A, module=linalg):
        U, L, _ = factors(module, op, A)
        return U[..., :2], U[..., 2:] @ U[..., 2:].mH, L.sum(-1)

    with pytest.warns(TieWarning, match="forward"):
        tied, *others = jvp(parts, (A.to(backend.device),), (E.to(backend.device),))[1]
    A, E = (x.to(torch.promote_types(dtype, DOUBLE)) for x in (A, E))
    ahead, behind = (parts(A + h * E, torch.linalg)[1:] for h in (1e-6, -1e-6))
    assert tied.isnan().all()
    for found, y, z in zip(others, ahead, behind, strict=True):
        assert_close(found.cpu().to(y.dtype), (y - z) / 2e-6, rtol=0, atol=1e-4)


@pytest.mark.filterwarnings("error::torch_linalg_ext.TieWarning")
@pytest.mark.parametrize("op", OPS)
def test_a_direction_that_couples_no_tied_vectors(op):
    A, G = matrix(op, [4, 4, 9], rotated=False)
    E = torch.tensor([[1, 0, 1], [0, 2, 0], [1, 0, 3]], dtype=DOUBLE)
    expected = inner(E / torch.tensor([[4, 4, 5], [4, 4, 5], [5, 5, 6]]), G[0])
    assert_close(jvp(lambda A: of(torch.sqrt)(*factors(linalg, op, A), G), (A,), (E,))[1], expected)


@pytest.mark.parametrize("dtype", [DOUBLE, torch.complex128], ids=str)
@pytest.mark.parametrize("rows", [3, 5])
def test_a_null_vector_has_a_tangent(rows, dtype):
    A = with_values("svd", [0, 1, 2], 3, dtype, rows=rows).operands[0]
    E = torch.randn_like(A)

    def null(A):
        return linalg.svd(A).Vh[..., -1, :]

    assert_close(
        jvp(null, (A,), (E,))[1], (null(A + 1e-6 * E) - null(A - 1e-6 * E)) / 2e-6, rtol=0, atol=1e-6
    )


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("n", [9, 32, 40])
def test_the_vectors_of_dead_features_are_tied(op, n):
    X = torch.randn(20, 2 * n, n)
    X[..., [1, n // 2]] = 0
    tangent = jvp(lambda A: factors(linalg, op, A)[0], (X.mT @ X,), (torch.randn(20, n, n),))[1]
    assert tangent[..., :2].isnan().all() and tangent[..., 2:].isfinite().all()


@pytest.mark.parametrize("second", ["backward", "hessian"])
@pytest.mark.parametrize("op", ["eigh", "svd"])
def test_a_small_gap_beside_no_dominant_value_is_real(op, second):
    """The gap is 250 ulps, in a block of its own among 64 values."""
    turn = torch.tensor([[0.8, -0.6], [0.6, 0.8]])
    A = torch.block_diag(turn * torch.tensor([1, 1 + 3e-5]) @ turn.T, torch.arange(100.0, 162).diag())
    E = torch.block_diag(1e-5 * SHEAR[:2, :2], torch.zeros(62, 62))

    def f(t, module=linalg):
        return factors(module, op, A.to(t) + t * E.to(t))[0][0, 0].square()

    expected = curvature(lambda t: f(t, torch.linalg), step=1e-2)
    assert SECOND[second](f)(ZERO.float()).item() == pytest.approx(expected.item(), rel=0.03)


@pytest.mark.parametrize("second", ["backward", "hessian"])
@pytest.mark.parametrize("op", ["eigh", "generalized_eigh"])
def test_values_of_independent_blocks_may_be_close_by_chance(op, second):
    """The gaps are 40 ulps."""
    block = torch.tensor([[2, 0.5], [0.5, 1]])
    A = torch.block_diag(block, block * (1 + 5e-6))
    E = torch.block_diag(*(direction(block) for _ in range(2)))

    def f(t, module=linalg):
        U, L, _ = factors(module, op, A.to(t) + t * E.to(t))
        return (U[:, 2:].square().sum(-1) * torch.arange(4)).sum() + L.square().sum()

    expected = curvature(lambda t: f(t, torch.linalg))
    assert SECOND[second](f)(ZERO.float()).item() == pytest.approx(expected.item(), rel=1e-3)


@pytest.mark.parametrize("n", [24, 64])
def test_the_strays_beside_a_dominant_value_are_tied(n):
    A = torch.rand(8, 1, 1) + 0.5 + 0.01 * torch.eye(n)
    tangent = jvp(lambda A: linalg.eigh(A).eigenvectors, (A,), (torch.randn(8, n, n),))[1]
    assert tangent[..., :-1].isnan().all() and tangent[..., -1].isfinite().all()


@pytest.mark.parametrize("op", OPS)
def test_a_tie_spoils_no_second_derivative_of_another_matrix(op):
    A, G = matrix("eigh", [1, 2, 3])
    batch, E = torch.stack([A, torch.eye(3)]), torch.stack([direction(A), torch.zeros(3, 3)])

    def slope(A):
        return grad(lambda A: projector(*factors(linalg, op, A), G).sum())(A)

    expected = torch.stack([jvp(slope, (A,), (E[0],))[1], E[1]])
    assert_close(jvp(slope, (batch,), (E,))[1], expected)
    assert_close(grad(lambda A: inner(slope(A), E).sum())(batch), expected)
