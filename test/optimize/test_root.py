"""root, on equations whose solutions are known."""

import math

import pytest
import scipy.special
import torch
from torch.testing import assert_close

from torch_linalg_ext import fuse, optimize, set_fusing

pytestmark = pytest.mark.filterwarnings("error:fuse")


def tensor(data):
    return torch.tensor(data, dtype=torch.float64)


def circle_and_line(x, radius, units):
    return torch.stack([x @ x - radius**2, x[0] - 2 * x[1] - 1]) * units


def test_a_system_in_any_units_and_one_with_no_root():
    radius = tensor([2, 2, 1e6, 0.1]).requires_grad_()
    units = tensor([[1, 1], [1e30, 1e-30], [1e-9, 1], [1, 1]])
    result = optimize.root(circle_and_line, tensor([[3, 1]] * 4), (radius, units))
    y = ((5 * radius[:3] ** 2 - 1).sqrt() - 2) / 5
    expected = torch.stack([2 * y + 1, y], 1)
    assert result.success.tolist() == [True, True, True, False]
    assert_close(result.x[:3], expected, rtol=1e-14, atol=0)
    assert_close(result.fun, torch.vmap(circle_and_line)(result.x, radius, units))
    assert_close(*(torch.autograd.grad(x.sum(), radius) for x in (result.x, expected)))


def test_only_a_root_is_a_success():
    """Plain Newton cycles on the first, which has a minimum of its modulus in the way."""
    x0, *args = torch.tensor(
        [[0, 1, 0, -2, 2], [1e10, 0, 1, 0, 1], [1, 0, 1, 0, 1e-6], [1e15, 0, 1, 0, -2], [1, 0, 1, 0, 0]]
    ).T
    result = optimize.root(lambda x, a, b, c, d: ((a * x + b) * x + c) * x + d, x0, args)
    assert result.success.tolist() == [False, False, False, True, True]
    assert_close(result.x[3:], torch.tensor([2**0.5, 0]), rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize("bracket", [None, (0, 300)])
def test_an_underflow_is_no_root_but_a_flat_zero_is(bracket):
    def fn(x, kind):
        return torch.stack([torch.exp(-x), (x + 1) * torch.exp(-x * x), x**9, (x - 1) ** 3, (x - 5).relu()])[
            kind
        ]

    x0, kind = torch.tensor([[200.0, 0], [2, 1], [30, 1], [0, 2], [1, 3], [2, 4], [7, 4]]).T
    result = optimize.root(fn, x0, (kind.long(),), bracket=bracket)
    assert result.success.tolist() == [False] * 3 + [True] * 4


def test_a_near_miss_far_from_the_origin_is_no_root():
    def circles(x, centre, distance):
        return (x[0] - centre - torch.stack([0 * distance, distance])) ** 2 + x[1] ** 2 - 1

    centre, distance = torch.tensor([[1, 2.1], [1e3, 2.1], [1e4, 2.1], [1e3, 1.9]]).T
    result = optimize.root(circles, torch.stack([centre + 0.7, torch.ones(4)], 1), (centre, distance))
    assert result.success.tolist() == [False, False, False, True]


def test_a_jump_is_no_root_in_a_wide_bracket_but_rounding_is():
    width = torch.tensor([10, 1e4, 1e30, math.inf] * 2)
    jump, offset = torch.tensor([[1.0, 0]] * 4 + [[0, 100]] * 4).T
    result = optimize.root(
        lambda x, jump, offset: (x + offset) - offset - 0.0013 + jump * torch.where(x > 0, 0.5, -0.5),
        torch.ones(8),
        (jump, offset),
        bracket=(-width, width),
    )
    assert result.status.tolist() == [-3] * 4 + [1] * 4
    assert_close(result.x, 0.0013 * (1 - jump), rtol=0, atol=1e-5)


def lambert(w, z):
    return w * w.exp() - z


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_bracket_of_any_width(dtype):
    z = torch.logspace(-30, 30, 41, dtype=dtype)
    for x0, bracket in [(0, (-1, math.inf)), (700, (1e4, 0)), (math.nan, (0, 80))]:
        result = optimize.root(lambert, torch.full_like(z, x0), (z,), bracket=bracket)
        assert result.success.all()
        expected = tensor(scipy.special.lambertw(z.double().numpy()).real)
        assert_close(result.x.double(), expected, rtol=8 * torch.finfo(dtype).eps, atol=0)


def test_a_bracket_where_newton_is_useless():
    def power(x, p, c):
        return (x - c).sign() * (x - c).abs() ** p

    cases = [
        (9, 0, 1),
        (3, 0.3, 1),
        (1 / 3, 0.3, 1),
        (2, -1, 1),
        (0, 0.3, -3),
        (-1, 0.3, -3),
        (1, 7, -1),
        (1, math.nan, -2),
    ]
    p, c, codes = tensor(cases).T
    result = optimize.root(
        lambda x, p, c: power(x, p, c + 0) + (p == 0) * 0.5, torch.ones_like(p), (p, c), bracket=(-1, 2)
    )
    assert result.status.tolist() == codes.tolist()  # a jump and a pole are no roots
    assert_close(result.x[:4], c[:4], rtol=1e-15, atol=1e-35)


def test_derivatives_in_every_mode():
    def w(z):
        return optimize.root(lambert, torch.zeros_like(z), (z,), bracket=(0, 9)).x

    z = tensor([0.5, 3])
    value = tensor(scipy.special.lambertw(z.numpy()).real)
    slope = value / (z * (1 + value))
    assert_close(torch.func.jacfwd(w)(z), slope.diag())
    assert_close(
        torch.func.hessian(lambda z: w(z).sum())(z), (-(slope**2) * (2 + value) / (1 + value)).diag()
    )
    assert_close(torch.vmap(w)(z[:, None]), value[:, None])
    with set_fusing(False):
        assert_close(torch.func.jacrev(w)(z), slope.diag())
    inside = fuse(lambda z: w(z[None])[0], strict=True)(z.requires_grad_())
    assert_close((inside, *torch.autograd.grad(inside.sum(), z)), (value, slope))


def test_torch_compile_goes_around_it():
    z = tensor([1, math.e])
    w = torch.compile(lambda z: optimize.root(lambert, z * 0, (z,), bracket=(0, 9)).x * 2, backend="eager")(z)
    assert_close(w, 2 * tensor([0.5671432904097838, 1]))


def test_a_wrong_call_gets_a_clear_error():
    with pytest.raises(ValueError, match="fn returns 1 values for 2 unknowns"):
        optimize.root(torch.sum, torch.ones(3, 2))
    with pytest.raises(ValueError, match="a bracket needs one unknown"):
        optimize.root(torch.sin, torch.ones(3, 2), bracket=(0, 1))
