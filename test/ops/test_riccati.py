"""The Riccati equations, beside SciPy. test/ops/ has their derivatives and all that ops share."""

import math

import mpmath
import numpy as np
import pytest
import scipy.linalg
import torch
from torch.testing import assert_close

from torch_linalg_ext import linalg

pytestmark = [
    pytest.mark.filterwarnings("error:fuse"),
    pytest.mark.parametrize("time", ["discrete", "continuous"]),
]


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def systems(count, n=4, m=2):
    c = randn(count, n, n)
    return [randn(count, n, n), randn(count, n, m), c @ c.mT, torch.eye(m).double().repeat(count, 1, 1)]


def ours(time, *operands):
    return getattr(linalg, f"solve_{time}_are_ex")(*operands)


def scipys(time, *operands):
    solve = getattr(scipy.linalg, f"solve_{time}_are")
    return torch.tensor(np.array([solve(*item) for item in zip(*(x.numpy() for x in operands), strict=True)]))


def errors(X, expected):
    return (X - expected).abs().amax((-2, -1)) / expected.abs().amax((-2, -1))


def awkward_systems(time, count):
    a, b, q, r = systems(count)
    a[0, :, :2] = 0  # a singular a
    a[1], q[1] = a[1] + 3 * torch.eye(4), 0  # unstable modes that cost nothing
    a[2, :3, 3], a[2, 3, 3], q[2, 3], q[2, :, 3] = 0, 2, 0, 0
    r[3, 1, 1] = -1e4  # an opponent, as in H-infinity control
    q[4] -= 1e-2 * torch.eye(4)
    r[5] *= 1e-7
    if time == "discrete":
        r[6], r[7] = 0, 1
    return a, b, q, r


@pytest.mark.parametrize("count", [8, 515], ids=["unfused", "fused"])
def test_awkward_systems_in_any_units(time, count):
    a, b, q, r = awkward_systems(time, count)
    expected, (X, info) = scipys(time, a, b, q, r), ours(time, a, b, q, r)
    assert not info.any()
    assert errors(X, expected).max() < 1e-7
    assert torch.equal(X, X.mT)

    s, u, rate = (
        10 ** (8 * randn(count, 4, 1)),
        10 ** (5 * randn(count, 2, 1)),
        1 if time == "discrete" else 1e9,
    )
    Y, info = ours(time, rate * a * s.mT / s, rate * b / s * u.mT, rate * q * s * s.mT, rate * r * u * u.mT)
    assert not info.any()
    assert errors(Y / s / s.mT, X).max() < 1e-10


@pytest.mark.parametrize("count", [8, 515], ids=["unfused", "fused"])
def test_an_equation_with_no_stabilizing_solution_fails_alone(time, count):
    a, b, q, r = clean = systems(count)
    expected, edge = ours(time, *clean).result, float(time == "discrete")
    a[:3, 3], b[:3, 3] = 0, 0  # modes that no input reaches
    a[:3, 3, 3] = torch.tensor([2, edge, 2])
    U = torch.linalg.qr(randn(4, 4)).Q
    a[2], b[2] = U @ a[2] @ U.T, U @ b[2]
    a[3, :, 3], a[3, 3, 3], q[3, 3], q[3, :, 3] = 0, edge, 0, 0  # one on the boundary that costs nothing
    r[4], b[4] = 0, 0
    q[5, 0, 1] = math.inf
    X, info = ours(time, a, b, q, r.requires_grad_())
    assert info[:6].tolist() == [linalg.INFO_OUTSIDE_DOMAIN] * 5 + [linalg.INFO_NON_FINITE]
    assert X[:6].isnan().all()
    assert torch.equal(X[6:], expected[6:])
    (gradient,) = torch.autograd.grad(X.square().sum(), r)
    assert gradient.flatten(1).ne(0).any(1).tolist() == [False] * 6 + [True] * (count - 6)


def test_cheap_control_is_right_or_fails(time):
    """The solution has a limit as r goes to 0. From a poor start, Newton's steps are tiny but many."""
    a, b, q, r = systems(300, 6)
    a, limit = a / 2, ours(time, a / 2, b, q, 1e-10 * r).result
    X, info = ours(time, a, b, q, 1e-14 * r)
    assert (info == 0).sum() > 100
    assert errors(X, limit)[info == 0].max() < 1e-3


def test_no_inputs_leave_lyapunovs_equation(time):
    a, b, q, r = systems(2, 3, 0)
    a = a / 9 - (time == "continuous") * torch.eye(3)
    expected = getattr(linalg, f"solve_{time}_lyapunov")(a.mT, q if time == "discrete" else -q)
    assert_close(ours(time, a, b, q, r).result, expected)


def test_single_precision_is_rounded_once(time):
    operands = [x.float() for x in systems(5, 8, 1)]
    operands[2] = torch.eye(8).expand(5, 8, 8)
    assert errors(ours(time, *operands).result, scipys(time, *(x.double() for x in operands))).max() < 1e-6


def test_the_benchmark_collections(time):
    """DAREX and CAREX (Benner, Laub and Mehrmann), as SciPy's own tests hold them."""
    tests = pytest.importorskip("scipy.linalg.tests.test_solvers")
    cases = getattr(tests, f"TestSolve{time.title()}Are").cases
    cases = [case[:4] for case in cases if len(case[0]) <= 32 and not case[4]]
    assert len(cases) > 10
    for case in cases:
        dtype = torch.complex128 if any(map(np.iscomplexobj, case)) else torch.float64
        operands = [torch.tensor(np.atleast_2d(x), dtype=dtype)[None] for x in case]
        X, info = ours(time, *operands)
        # In one, the closed loop is 5e-13 from the boundary, which leaves either solver few digits.
        is_delicate = case[0][0, 0] == -1e-6
        assert is_delicate if info else errors(X, scipys(time, *operands)) < (1e-2 if is_delicate else 1e-6)


def test_one_input_for_many_states(time):
    """Unstable modes that cost nothing: X is the inverse of a Cauchy matrix, and spans a dozen decades or
    more. The basis is exactly orthogonal."""
    k = torch.arange(2.0, 14).double()
    rates = k if time == "continuous" else (1 + k / 4) * (-1) ** k
    turn = torch.kron(torch.tensor(scipy.linalg.hadamard(4) / 2).contiguous(), torch.eye(3).double())
    sums = rates[:, None] + rates if time == "continuous" else rates[:, None] * rates - 1
    with mpmath.workdps(60):
        inverse = mpmath.matrix(sums.tolist()).apply(lambda x: 1 / x) ** -1
    expected = turn @ torch.tensor(np.array(inverse.tolist(), float)) @ turn.T
    a, b = turn * rates @ turn.T, turn.sum(1, keepdim=True)
    X, info = ours(time, a, b, torch.zeros_like(a), torch.ones_like(b[:1]))
    assert info == 0 and errors(X, expected) < 1e-6


def masses_in_a_row(time, count, step):
    """A and B of a force on the last mass, which is held over each step in discrete time."""
    identity = torch.eye(count).double()
    stiffness = 2.5 * identity - identity.roll(1, 0).tril() - identity.roll(1, 1).triu()
    system = torch.zeros(2 * count + 1, 2 * count + 1).double()
    system[:count, count:-1], system[-2, -1] = identity, 1
    system[count:-1, :-1] = torch.cat([-stiffness, -0.1 * stiffness], 1)
    if time == "discrete":
        system = torch.tensor(scipy.linalg.expm(step * system.numpy()))
    return system[:-1, :-1], system[:-1, -1:]


@pytest.mark.parametrize(
    ("count", "step", "growth", "cost"),
    [(12, 0.1, 0, 1), (40, 0.01, 0, 1), (17, 0.01, 0.03, 0)],
    ids=["far_cost", "out_of_range", "no_cost"],
)
def test_a_long_chain_in_any_units(time, count, step, growth, cost):
    """What first passes from one end to the other says nothing of the solution's size."""
    a, b = masses_in_a_row(time, count, step)
    a = a * math.exp(growth * step) if time == "discrete" else a + growth * torch.eye(2 * count)
    q, r = torch.zeros_like(a), torch.ones_like(b[:1])
    q[0, 0] = cost
    s = torch.stack([torch.ones_like(b), 10 ** (4 * randn(*b.shape))])
    X, info = ours(time, a * s.mT / s, b / s, q * s * s.mT, r)
    assert not info.any()
    assert errors(X / s / s.mT, scipys(time, a[None], b[None], q[None], r[None])).max() < 1e-8


def test_a_fast_unstable_mode_far_from_the_cost(time):
    a, b = masses_in_a_row(time, 12, 0.01)
    a[-1, -1] = 1.3 if time == "discrete" else 30
    q, r = torch.zeros_like(a), torch.ones_like(b[:1])
    q[0, 0] = 1
    X, info = ours(time, a, b, q, r)
    assert info == 0 and errors(X, scipys(time, a[None], b[None], q[None], r[None])) < 1e-8


@pytest.mark.parametrize("push", [0, 1e-13, 1e-24, 1e-100])
def test_a_free_state_that_the_inputs_hardly_reach(time, push):
    """SciPy's balancing is upset by so weak a push, which hardly moves X."""
    a, b, q, r = systems(50, 6)
    a, b[:, 1], q = a + torch.eye(6), 0, 0 * q
    a[:, 1] = -0.05 * torch.eye(6)[1]
    expected = scipys(time, a, b, q, r)
    b[:, 1] = push
    X, info = ours(time, a, b, q, r)
    assert not info.any()
    assert errors(X, expected).max() < 1e-8


def test_a_position_that_costs_nothing_is_not_stabilized(time):
    step = 10 ** (-5 * torch.rand(40, 1, 1).double())
    a = step * torch.tensor([[0, 1], [0, 0]]) + (time == "discrete") * torch.eye(2)
    b, q = step * torch.tensor([[0], [1]]), torch.tensor([[0, 0], [0, 1]]).double()
    assert ours(time, a, b, q, q[1:, 1:]).info.eq(linalg.INFO_OUTSIDE_DOMAIN).all()
