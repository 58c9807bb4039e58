"""Nonlinear least squares."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch import private
from .._dispatch.results import result_type
from .._ops.solve import inv_ex
from .factors import completed, inverted, norm
from .implicit import attached, change_of, cheapest, only_if
from .jacobian import Function, pulled_back, weighted_hessian, with_jacobian
from .levenberg_marquardt import Tolerances, minimize
from .losses import LOSSES
from .model import Model, covariance_of, model_at
from .problem import Problem


@result_type()
class FitResult(NamedTuple):
    x: Tensor
    cost: Tensor
    status: Tensor
    success: Tensor
    nit: Tensor
    covariance: Tensor


def _fit(
    residuals: Function, x0: Tensor, *limits: Tensor, loss: str, f_scale: float, tolerances: Tolerances
) -> Any:
    bounds = (limits[0], limits[1]) if limits else None
    is_fixed = limits[0] == limits[1] if limits else torch.zeros_like(x0, dtype=torch.bool)

    def model_of(x: Tensor) -> Model:
        r, J = with_jacobian(residuals, x)
        return model_at(x, r, torch.where(is_fixed[:, None], 0, J), bounds, LOSSES[loss], f_scale)

    state = minimize(model_of, x0, bounds, tolerances)
    model, success, r = state.model, state.status > 0, residuals(x0)
    covariance = covariance_of(model, (len(r) - (~is_fixed).sum()).to(x0.dtype), is_fixed)
    result = FitResult(
        model.x,
        model.size.square() / 2,
        state.status.int(),
        success,
        (state.evaluations - 1).clamp_min(0).int(),
        torch.where(success, covariance, torch.nan),
    )
    unit = model.size + norm(model.norms * model.x)
    return result, model.is_free, model.R.triu(), model.norms, torch.where(unit > 0, unit, 1)


def _cost(r: Tensor, loss: str, f_scale: float) -> Tensor:
    robust = LOSSES[loss]
    return r @ r / 2 if robust is None else robust.rho((r / f_scale).square()).sum() * (f_scale**2 / 2)


def _pull(r: Tensor, unit: Tensor, loss: str, f_scale: float) -> Tensor:
    """The cost's derivative by the residuals, in a unit that keeps its products with J in range."""
    robust = LOSSES[loss]
    return (r if robust is None else r * robust.slope((r / f_scale).square())) * (1 / unit)


def _inverse_hessian(
    residuals: Function,
    x: Tensor,
    unit: Tensor,
    is_free: Tensor,
    R: Tensor,
    norms: Tensor,
    *,
    loss: str,
    f_scale: float,
) -> tuple[Tensor, Tensor]:
    """Of the free variables and times `unit`, as T H^-1 T^T; it returns T and H^-1. In the basis T the
    Jacobian is orthonormal, so digits are lost to its condition number, and not to the square of that."""
    basis = inverted(completed(R)) * torch.where(norms > 0, 1 / norms, 1)[:, None]
    r, J = with_jacobian(residuals, x)
    turned = weighted = basis.mT @ J
    if (robust := LOSSES[loss]) is not None:
        z = (r / f_scale).square()
        weighted = turned * (robust.slope(z) * robust.bend(z))
    bending = weighted_hessian(residuals, x, _pull(r, unit, loss, f_scale))
    hessian = weighted @ turned.mT + (basis.mT * unit) @ (bending @ basis)
    # Along a direction in which the cost is flat, the solution is held where it is.
    is_flat = (R.diagonal() == 0) & (
        hessian.diagonal().abs() <= torch.finfo(x.dtype).eps ** 0.5 * (norms > 0)
    )
    moves = is_free & ~is_flat
    hessian = torch.where(moves & moves[:, None], hessian, (~moves).diag_embed())
    return torch.where(moves, basis, 0), inv_ex(hessian).inverse


def _with_derivatives(
    residuals: Function,
    x: Tensor,
    cost: Tensor,
    success: Tensor,
    unit: Tensor,
    is_free: Tensor,
    basis: Tensor,
    inverse: Tensor,
    *bounds: Tensor,
    **options: Any,
) -> tuple[Tensor, ...]:
    """x and the cost with first derivatives, and then with second ones too."""

    def gradient(x: Tensor) -> Tensor:
        return torch.where(is_free, pulled_back(residuals, x, lambda r: _pull(r, unit, **options)), 0) @ basis

    def differentiable() -> tuple[Tensor, ...]:
        start = torch.where(is_free, x, torch.where(x <= bounds[0], bounds[0], bounds[1])) if bounds else x
        once, twice, beyond = attached(gradient, start, (basis * unit) @ inverse)
        costs = [cost + change_of(_cost(residuals(point), **options)) for point in (start, once)]
        return once, costs[0], twice + beyond, costs[1] + beyond

    return only_if(success, differentiable, x, cost, x, cost)


@private.never_compiled
def least_squares(
    fn: Callable[..., Tensor],
    x0: Tensor,
    args: Sequence[Any] = (),
    *,
    in_dims: Any = 0,
    bounds: Any = None,
    loss: str = "linear",
    f_scale: float = 1.0,
    ftol: float | None = None,
    xtol: float | None = None,
    gtol: float | None = None,
    max_nfev: int | None = None,
) -> FitResult:
    """For each item of a batch, a local minimum of half the sum of the squares of `fn(x, *args)`.

    `fn` gives one item's residuals. `x0` has the batch first, `in_dims` is None for the `args` that all items
    share, and `bounds` is a pair that broadcasts to `x0`. Names and losses are SciPy's. The tolerances are
    relative, and by default each fit goes on until only rounding is left. An item that fails does so alone,
    and has `success` false. `x` and `cost` are differentiable with respect to `args`, `bounds` and the
    tensors that `fn` closes over. docs/optimize.md has the details.
    """
    problem = Problem("optimize.least_squares", fn, x0, args, in_dims)
    if not isinstance(loss, str) or loss not in LOSSES:
        raise ValueError(
            f"{problem.op}: loss must be one of {', '.join(map(repr, LOSSES))}, but got {loss!r}"
        )
    if not (isinstance(f_scale, numbers.Real) and 0 < float(f_scale) < math.inf):
        raise ValueError(f"{problem.op}: f_scale must be a positive number, but it is {f_scale!r}")
    tolerances = Tolerances(
        problem.tolerance("ftol", ftol),
        problem.tolerance("xtol", xtol),
        problem.tolerance("gtol", gtol),
        problem.limit(max_nfev),
    )
    limits, options = (
        () if bounds is None else problem.pair("bounds", bounds),
        {"loss": loss, "f_scale": float(f_scale)},
    )
    (result, is_free, R, norms, unit), is_followed = problem.constants(
        _fit, problem.x0.clamp(*limits) if limits else problem.x0, *limits, tolerances=tolerances, **options
    )
    x, cost = result.x, result.cost
    if is_followed:
        factors, _ = problem.constants(_inverse_hessian, x, unit, is_free, R, norms, **options)
        x, cost = cheapest(
            problem.for_each(
                _with_derivatives, x, cost, result.success, unit, is_free, *factors, *limits, **options
            )
        )
    return result._replace(x=x.reshape(x0.shape), cost=cost)
