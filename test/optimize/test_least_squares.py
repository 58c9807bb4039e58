"""least_squares beside SciPy, known minima and finite differences. Each function costs a trace, so each
test puts its cases into one batch."""

import math

import numpy as np
import pytest
import scipy.optimize
import torch
from torch.testing import assert_close

from torch_linalg_ext import optimize, set_fusing
from torch_linalg_ext._dispatch import plan

pytestmark = pytest.mark.filterwarnings("error:fuse")

TIMES = torch.linspace(0, 4, 12, dtype=torch.float64)
TIGHT = {"jac": "cs", "ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15}


def tensor(data):
    return torch.tensor(data, dtype=torch.float64)


def decay(p, y, t, xp=torch):
    height, rate, offset = p
    return height * xp.exp(-rate * t) + offset - y


def decays(count, noise=0.05):
    truth = tensor([2, 1, 0.1]) * (1 + 0.2 * torch.randn(count, 3))
    y = torch.vmap(decay, (0, None, None))(truth, 0, TIMES)
    return tensor([1, 2, 0.5]).repeat(count, 1), y + noise * torch.randn_like(y)


def fit(x0, y, t=TIMES, **options):
    return optimize.least_squares(decay, x0, (y, t), in_dims=(0, None), **options)


def by_scipy(x0, y, **options):
    fits = [
        scipy.optimize.least_squares(decay, x, args=(row, TIMES.numpy(), np), **TIGHT, **options)
        for x, row in zip(x0.numpy(), y.numpy(), strict=True)
    ]
    return [tensor(np.array([result[name] for result in fits])) for name in ("x", "cost", "jac")]


def test_beside_scipy():
    x0, y = decays(37)
    result, (x, cost, J) = fit(x0, y), by_scipy(x0, y)
    assert result.success.all()
    assert not result.x.requires_grad
    assert_close((result.x, result.cost), (x, cost), rtol=1e-7, atol=1e-8)
    covariance = torch.linalg.inv(J.mT @ J) * (2 * cost / (12 - 3))[:, None, None]
    assert_close(result.covariance, covariance, rtol=1e-5, atol=0)
    # SciPy stops when the cost does, which leaves half the digits. The gradient shows the rest.
    gradient = torch.vmap(torch.func.grad(lambda p, y: decay(p, y, TIMES).square().sum()))(result.x, y)
    assert gradient.abs().max() < 1e-13


@pytest.mark.parametrize(("dtype", "ulps"), [(torch.float64, 100), (torch.float32, 100)])
def test_units_do_not_matter(dtype, ulps):
    x0, y = decays(37)
    expected = fit(x0, y)
    for height, time in [(1, 1), (1e-25, 1e6), (1e18, 1e-15)]:
        units = tensor([height, 1 / time, height])
        result = fit((x0 * units).to(dtype), (y * height).to(dtype), (TIMES * time).to(dtype))
        assert result.success.all()
        assert_close(result.x / units, expected.x, rtol=0, atol=ulps * torch.finfo(dtype).eps)


def test_each_item_fails_alone_and_passes_no_gradient():
    x0, y = decays(9)
    clean = fit(x0, y)
    y[1, 3], x0[4, 0], x0[6, 1] = math.nan, math.inf, -1e4
    kept = [0, 2, 3, 5, 7, 8]
    gradients = []
    for items in (slice(None), kept):
        data, t = y.clone().requires_grad_(), TIMES.clone().requires_grad_()
        result = fit(x0[items], data[items], t)
        gradients.append(torch.autograd.grad(result.x.sum() + result.cost.sum(), (data, t)))
    assert_close(*gradients)
    result = fit(x0, y)
    assert result.status[[1, 4, 6]].tolist() == [-2] * 3
    assert result.covariance[[1, 4, 6]].isnan().all()
    assert_close([z[kept] for z in result], [z[kept] for z in clean], rtol=0, atol=0)


def test_limits_and_views():
    x0, y = decays(5)
    full = fit(x0, y)
    assert_close(fit(x0[:1].expand(5, 3), y.T.contiguous().T, TIMES.repeat_interleave(2)[::2]), full)
    assert [tuple(z.shape) for z in fit(x0[:0], y[:0])] == [(0, 3), (0,), (0,), (0,), (0,), (0, 3, 3)]
    with set_fusing(False):
        assert_close(fit(x0, y).x, full.x)
        cut, loose = fit(x0, y, max_nfev=2), fit(x0, y, ftol=1e-3)
        for options, code in [({"xtol": 1e-3}, 3), ({"gtol": 1e-3}, 1)]:
            early = fit(x0, y, **options)
            assert early.status.tolist() == [code] * 5
            assert (early.nit < full.nit).all()
            assert_close(early.x, full.x, rtol=1e-2, atol=1e-3)
    assert (cut.status.tolist(), cut.nit.tolist(), cut.success.any()) == ([0] * 5, [1] * 5, False)
    assert (loose.nit < full.nit).all()
    assert_close(loose.cost, full.cost, rtol=2e-3, atol=0)


def test_bounds():
    x0, y = decays(40, noise=0.2)
    lower, upper = tensor([0, 0.9, 0.1]), tensor([2.1, math.inf, 0.6])
    result = fit(x0, y, bounds=(lower, upper))
    x, cost, _ = by_scipy(x0, y, bounds=(lower, upper))
    assert result.success.all()
    assert_close((result.x, result.cost), (x, cost), rtol=1e-6, atol=1e-6)
    assert ((result.x == lower) | (result.x == upper)).sum() > 20
    assert_close(fit(x0 + 5, y, bounds=(lower, upper)).x, result.x)

    # Equal bounds fix a variable, and crossed ones fail their item.
    lower, upper = tensor([-9, 1, -9]), tensor([[9, 1, 9], [9, 0.5, 9]])
    result = fit(x0[:2], y[:2], bounds=(lower, upper))
    A = torch.stack([(-TIMES).exp(), torch.ones(12)], 1)
    assert_close(result.x[0, ::2], torch.linalg.lstsq(A, y[0]).solution)
    assert_close(result.covariance[0, ::2, ::2], torch.linalg.inv(A.T @ A) * 2 * result.cost[0] / 10)
    assert (result.covariance[0, 1].tolist(), result.status[1]) == ([0, 0, 0], -1)


@pytest.mark.parametrize("loss", ["soft_l1", "huber", "cauchy", "arctan"])
def test_a_robust_loss(loss):
    x0, y = decays(3)
    x0 = fit(x0, y).x
    y[:, 4] += 1
    direction, options = torch.randn_like(y), {"loss": loss, "f_scale": 0.1}
    with set_fusing(loss == "huber"):
        result = fit(x0, y.requires_grad_(), **options)
        (gradient,) = torch.autograd.grad(result.x.sum() + result.cost.sum(), y)
    y = y.detach()
    assert_close((result.x, result.cost), tuple(by_scipy(x0, y, **options)[:2]), rtol=1e-6, atol=1e-7)
    (x, cost, _), (x_, cost_, _) = (by_scipy(x0, y + h * direction, **options) for h in (1e-4, -1e-4))
    assert_close((gradient * direction).sum(1), ((x - x_).sum(1) + cost - cost_) / 2e-4, rtol=1e-3, atol=1e-3)


def test_derivatives_against_finite_differences():
    """The noise is large, so the Gauss-Newton Hessian would be wrong; and some bounds are active."""
    x0, y = decays(4, noise=0.3)

    def solved(y, t, lower):
        result = fit(x0, y, t, bounds=(lower, 10))
        return torch.cat([result.x, result.cost[:, None]], 1)

    inputs = [z.requires_grad_() for z in (y, TIMES.clone(), tensor([0, 0.5, 0.15]))]
    assert 0 < (solved(*inputs)[:, :3] == inputs[2]).sum() < 6
    options = {"fast_mode": True, "check_undefined_grad": False, "atol": 1e-7, "rtol": 1e-6}
    assert torch.autograd.gradcheck(solved, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(solved, inputs, **options)


def test_a_closed_over_tensor_has_two_derivatives_and_no_wrong_third():
    c = tensor(2.0).requires_grad_()
    y = optimize.least_squares(lambda x: x.exp() - c, tensor([0.0])).x.sum()
    derivatives = [y]
    for _ in range(3):
        derivatives += torch.autograd.grad(derivatives[-1], c, create_graph=True)
    assert_close(torch.stack(derivatives[:3]), tensor([math.log(2), 1 / 2, -1 / 4]))
    assert not derivatives[3].isfinite()


def test_an_ill_conditioned_fit_keeps_its_digits():
    """The normal equations would leave none."""
    A = torch.linspace(1, 2, 200).double()[:, None] ** torch.arange(5)
    A, truth = A.float().double(), torch.randn(3, 5).double()
    y = (truth @ A.T).float().requires_grad_()
    assert torch.linalg.cond(A / A.norm(dim=0)) > 1e4
    result = optimize.least_squares(
        lambda x, y, A: A @ x - y, torch.zeros(3, 5), (y, A.float()), in_dims=(0, None)
    )
    assert result.success.all()
    assert_close(result.x.double(), y.double() @ A.pinverse().T, rtol=0, atol=5e-3)
    assert_close(torch.autograd.grad(result.x[0, 1], y)[0][0].double(), A.pinverse()[1], rtol=0, atol=0.2)


def test_a_narrow_curved_valley():
    """Meyer's function (More, Garbow and Hillstrom, problem 10), with exact data. float32 may give up, but
    not claim a point on the way."""
    t, truth = 45 + 5 * torch.arange(1, 17).double(), tensor([0.0056, 6181, 345])
    x0 = tensor([0.02, 4000, 250]) * tensor([[1], [10], [100]]) * (1 + 0.03 * torch.randn(3, 3))

    def meyer(x, y, t):
        return x[0] * (x[1] / (t + x[2])).exp() - y

    for dtype, tolerance in [(torch.float64, 1e-10), (torch.float32, 1e-2)]:
        args = meyer(truth, 0, t).to(dtype), t.to(dtype)
        result = optimize.least_squares(meyer, x0.to(dtype), args, in_dims=None)
        assert result.success.tolist() == ((result.x / truth - 1).abs() < tolerance).all(1).tolist()
        assert result.success.sum() >= (2 if dtype == torch.float64 else 1)


def test_a_valley_in_which_terms_cancel():
    """Two decays of nearly one rate and of large, opposite heights: float32 cannot follow the way out."""
    t = torch.arange(0.0, 330, 10)

    def osborne(x, y):
        return x[0] + x[1] * (-t * x[3]).exp() + x[2] * (-t * x[4]).exp() - y

    y = osborne(torch.tensor([0.375, 1.94, -1.46, 0.0129, 0.0221]), 1e-3 * torch.randn(33))
    x0 = torch.tensor([50, 150, -100, 1, 2]) * (1 + 0.1 * torch.randn(64, 5))
    result = optimize.least_squares(osborne, x0, (y,), in_dims=None)
    assert result.success.any()
    assert result.cost[result.success].max() < 1.01 * result.cost.min()


def test_a_gross_outlier_does_not_end_a_robust_fit_early():
    """It is nearly all of the cost, but how far it lies does not matter to Huber's loss."""
    x0, y = decays(20)
    options = {"loss": "huber", "f_scale": 0.1}
    y[:, 4] = 10
    expected = by_scipy(x0, y, **options)[0]
    x0 = 0.2 + 3 * torch.rand_like(x0)
    y[:, 4] = 1e12
    result = fit(x0.float(), y.float(), TIMES.float(), **options)
    assert result.success.sum() >= 18
    assert_close(result.x[result.success].double(), expected[result.success], rtol=0, atol=1e-3)


def test_a_short_step_on_a_plateau_is_no_success():
    """Noise leads some to a plateau, on which a peak is narrower than the samples' spacing."""

    def peak(p, y, t, xp=torch):
        return p[0] * xp.exp(-(((t - p[1]) / p[2]) ** 2)) - y

    t = torch.arange(9.0)
    y = peak([1, 4, 1], 0.7 * torch.randn(300, 9), t)
    result = optimize.least_squares(peak, torch.tensor([1.0, 4, 1]).expand(300, 3), (y, t), in_dims=(0, None))
    J = torch.vmap(torch.func.jacrev(peak), (0, 0, None))(result.x.double(), y.double(), t.double())
    J = J[result.status == 3]
    assert len(J) > 100
    assert torch.linalg.cond(J / J.norm(dim=1, keepdim=True)).max() < 1e8


def test_a_stall_on_a_plateau_is_no_success():
    """Some faint spots shrink to a pixel or two, which cannot determine four variables."""

    def spot(p, y, t):
        return p[0] * torch.exp(-((t[0] - p[1]) ** 2 + (t[1] - p[2]) ** 2) / (2 * p[3] ** 2)) + p[4] - y

    t, x0 = torch.cartesian_prod(torch.arange(5.0), torch.arange(5.0)).T, torch.tensor([3.0, 2, 2, 1, 1])
    y = spot([1, 2.2, 2.4, 0.7, 1], 0.7 * torch.randn(2000, 25), t)
    result = optimize.least_squares(spot, x0.expand(2000, 5), (y, t), in_dims=(0, None))
    shapes = torch.vmap(spot, (0, None, None))(
        result.x.double() * tensor([1, 1, 1, 1, 0]), 0, t.double()
    ).abs()
    is_spike = shapes.topk(2).values.sum(1) > 0.9999 * shapes.sum(1)
    assert (
        is_spike.sum() > 100 and result.success.sum() > 500 and result.success[is_spike].float().mean() < 0.03
    )


def test_bounds_in_a_list_keep_their_derivatives():
    x0, y = decays(3)
    rate = tensor(3.0).requires_grad_()
    result = fit(x0, y, bounds=([0, rate, -9], 9))
    assert torch.autograd.grad(result.x[:, 1].sum(), rate)[0] == 3
    assert_close(fit(x0, y, bounds=np.array([[0, 3, -9], [9, 9, 9]])).x, result.x)


def test_dependent_and_unused_variables():
    y = (3 * TIMES + 1 + 0.1 * torch.randn(4, 12)).requires_grad_()
    result = optimize.least_squares(
        lambda p, y: p[0] * p[1] * TIMES + p[3] - y, 1 + torch.rand(4, 4).double(), (y,)
    )
    line = torch.stack([result.x[:, 0] * result.x[:, 1], result.x[:, 3]], 1)
    expected = y @ torch.stack([TIMES, torch.ones(12)]).pinverse()
    assert result.success.all()
    assert_close(line, expected)
    assert result.covariance.diagonal(0, 1, 2).isinf().tolist() == [[True, True, True, False]] * 4
    assert_close(*(torch.autograd.grad(z.square().sum(), y) for z in (line, expected)))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_flat_places_and_steps_into_nan(dtype):
    def scalar(x, a, b, c):
        return a * x * x + b * (x + (b == 0) * 1e30).log() + c

    cases = [  # x0, a, b, c, and the minimum
        (1e-20, 1, 0, -2, 2**0.5),  # from next to a maximum
        (1e15, 1, 0, -2, 2**0.5),
        (0, 1, 0, -2, None),  # from the maximum itself
        (3.3, 1, 0, 1, 0),  # the Jacobian vanishes at the minimum
        (100, 0, 1, 20, math.exp(-20)),  # the first step ends below zero
        (-1, 0, 1, 20, None),
    ]
    x0, *args = torch.tensor([case[:4] for case in cases], dtype=dtype).T
    result = optimize.least_squares(scalar, x0, args)
    assert result.success.tolist() == [case[4] is not None for case in cases]
    for x, (*_, truth) in zip(result.x.tolist(), cases, strict=True):
        assert truth is None or x == pytest.approx(truth, rel=1e-5, abs=0 if truth else 1e-3)


def test_x_may_not_be_edited():
    def edits(x):
        x[0] = 1
        return x[0] + x

    with pytest.raises(RuntimeError, match="must not edit x"):
        optimize.least_squares(edits, torch.ones(2, 2))


def test_the_code_for_a_gpu():
    x0, y = decays(3)
    expected = fit(x0, y, bounds=(0.1, 9))
    with plan.forced("simulator"):
        assert_close(fit(x0, y, bounds=(0.1, 9)).x, expected.x)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"fn": 3}, TypeError, "fn must be callable"),
        ({"fn": lambda x, y: [x[0]]}, TypeError, "tensor of real residuals, but it returns list"),
        ({"fn": lambda x, y: x * 1j}, TypeError, "real residuals.*complex"),
        (
            {"fn": lambda x, y: x[0] * y.float()},
            TypeError,
            "x0 is torch.float64, but fn returns torch.float32",
        ),
        ({"x0": [1.0]}, TypeError, "x0 must be a tensor"),
        ({"x0": torch.ones(4, 2).long()}, TypeError, "float32 or float64, but got torch.int64"),
        ({"x0": tensor(1)}, ValueError, "must have the batch first"),
        ({"args": torch.ones(4, 2)}, TypeError, "args must be a tuple"),
        ({"args": (torch.ones(5, 2),)}, ValueError, r"batch of 4, but .* shape \(5, 2\)"),
        ({"in_dims": (0, 0)}, ValueError, "one for each of the 1 args"),
        ({"args": (np.ones((4, 2)),)}, TypeError, "must be a tensor, but got ndarray"),
        ({"bounds": 0}, TypeError, "must be a pair"),
        ({"bounds": tensor(0)}, TypeError, "must be a pair"),
        ({"bounds": (0, None)}, TypeError, "bounds must hold numbers or tensors"),
        ({"bounds": (0, torch.ones(3))}, ValueError, r"shape \(3,\) cannot broadcast"),
        ({"loss": "l1"}, ValueError, "loss must be one of"),
        ({"f_scale": 0}, ValueError, "f_scale must be a positive number"),
        ({"ftol": math.nan}, ValueError, "ftol must be"),
        ({"max_nfev": 0}, ValueError, "max_nfev must be"),
    ],
)
def test_a_wrong_call_gets_a_clear_error(change, error, message):
    call = {"fn": torch.sub, "x0": torch.ones(4, 2).double(), "args": (torch.ones(4, 2).double(),)}
    with pytest.raises(error, match=f"optimize.least_squares: .*{message}"):
        optimize.least_squares(**call | change)


def test_forward_mode_with_a_robust_loss_in_single_precision():
    x0, y = (x.float() for x in decays(5))
    direction, options = torch.randn_like(y), {"loss": "huber", "f_scale": 0.1}
    _, found = torch.func.jvp(lambda y: fit(x0, y, TIMES.float(), **options).x, (y,), (direction,))
    ahead, behind = (
        fit(x0.double(), y.double() + h * direction.double(), **options).x for h in (1e-6, -1e-6)
    )
    assert_close(found.double(), (ahead - behind) / 2e-6, rtol=1e-2, atol=1e-2)
