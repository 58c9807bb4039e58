"""Roots of small systems of equations, and of functions of one unknown."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch import private
from .._dispatch.results import result_type
from .._fuse.control.flow import cond, while_loop
from .._ops.solve import inv_ex
from . import status
from .bracketing import bracketed_root
from .factors import back_substituted, completed, reciprocal
from .implicit import attached, cheapest, only_if
from .jacobian import Function, with_jacobian
from .levenberg_marquardt import State, Tolerances, minimize
from .model import Model, model_at
from .problem import Problem
from .underflow import has_underflowed

_ROUND = 50  # evaluations, after which the equations are weighed again


@result_type()
class RootResult(NamedTuple):
    x: Tensor
    fun: Tensor
    status: Tensor
    success: Tensor
    nit: Tensor


def _weights(x: Tensor, y: Tensor, J: Tensor) -> Tensor:
    """They take the equations' units away: each is the reciprocal of the size of an equation's terms."""
    weights = reciprocal(x.abs() @ J.abs() + y.abs())
    # Where all of those are zero, the other equations say how large the unknowns are.
    others = reciprocal(reciprocal(J.abs() @ weights) @ J.abs())
    return torch.where(weights > 0, weights, torch.where(others > 0, others, 1))


def _is_root(function: Function, state: State, y: Tensor, J: Tensor, xtol: float) -> Tensor:
    """Whether y is only rounding, at a point where the solver has converged."""
    model, eps = state.model, torch.finfo(y.dtype).eps
    x, negligible = model.x, 8 * eps * state.extent
    rounding = (4 * eps * x.abs() + negligible) @ J.abs()
    allowed = (max(eps**0.5, 2 * xtol) * x.abs() + negligible) @ J.abs()

    def is_within_reach() -> Tensor:
        # More may be rounding that the Jacobian does not show, or a minimum that is not zero. Only in the
        # first case does the slope at the end of Newton's step still lead to zero (Kantorovich).
        step = -back_substituted(completed(model.R), model.c) * model.size * reciprocal(model.norms)
        _, beyond = with_jacobian(function, x + step)
        return ((y + step @ beyond).abs() <= 0.75 * y.abs() + rounding).all()

    is_small = (state.status > 0) & (y.abs() <= allowed).all()
    is_doubtful = is_small & (y.abs() > rounding).any()
    return (y == 0).all() | cond(is_doubtful, is_within_reach, is_small.clone, ())


def _newton(function: Function, x0: Tensor, xtol: float, max_nfev: int) -> tuple[Tensor, ...]:
    """On a square system the Gauss-Newton step is Newton's, and the trust region safeguards it. It runs in
    rounds, since the weights of the start may not suit the equations near the root."""
    each = max_nfev // math.ceil(max_nfev / _ROUND)

    def one_round(
        x: Tensor, y: Tensor, verdict: Tensor, spent: Tensor, weights: Tensor, extent: Tensor
    ) -> Any:
        def model_of(x: Tensor) -> Model:
            y, J = with_jacobian(function, x)
            return model_at(x, y * weights, J * weights)

        state = minimize(model_of, x, None, Tolerances(0, xtol, 0, each), extent)
        x, spent = state.model.x, spent + state.evaluations
        y, J = with_jacobian(function, x)
        is_root = _is_root(function, state, y, J, xtol)
        verdict = torch.where(
            is_root, status.AT_ROOT, torch.where(state.status > 0, status.STUCK, state.status)
        )
        change = _weights(x, y, J) / weights
        may_help = (verdict == status.EXHAUSTED) | (
            (verdict == status.STUCK) & (change.amax() > 4 * change.amin())
        )
        verdict = torch.where(may_help & (spent + each <= max_nfev), status.RUNNING, verdict)
        return x, y, verdict, spent, weights * change, state.extent

    (y, J), count = with_jacobian(function, x0), x0.new_zeros((), dtype=torch.int64)
    start = x0, y, count + status.RUNNING, count, _weights(x0, y, J), torch.zeros_like(x0)
    x, y, verdict, spent, *_ = while_loop(
        lambda x, y, verdict, *_: verdict == status.RUNNING, one_round, start, max_steps=max_nfev
    )
    return x, y, verdict, spent - 1


def _solve(function: Function, x0: Tensor, *bracket: Tensor, xtol: float, max_nfev: int) -> RootResult:
    if (count := len(function(x0))) != len(x0):
        raise ValueError(
            f"optimize.root: fn returns {count} values for {len(x0)} unknowns; try least_squares"
        )
    if bracket:
        x, y, verdict, steps = bracketed_root(function, x0, bracket[0], bracket[1], xtol, max_nfev)
    else:
        x, y, verdict, steps = _newton(function, x0, xtol, max_nfev)
    verdict = torch.where((verdict > 0) & has_underflowed(function, x, x0, *bracket), status.STUCK, verdict)
    return RootResult(x, y, verdict.int(), verdict > 0, steps.int())


def _inverse_jacobian(function: Function, x: Tensor) -> Tensor:
    y, J = with_jacobian(function, x)
    weights = _weights(x, y, J)
    return inv_ex((J * weights).mT).inverse * weights


def _with_derivatives(function: Function, x: Tensor, success: Tensor, inverse: Tensor) -> tuple[Tensor, ...]:
    def differentiable() -> tuple[Tensor, ...]:
        once, twice, beyond = attached(function, x, inverse)
        return once, twice + beyond

    return only_if(success, differentiable, x, x)


@private.never_compiled
def root(
    fn: Callable[..., Tensor],
    x0: Tensor,
    args: Sequence[Any] = (),
    *,
    in_dims: Any = 0,
    bracket: Any = None,
    xtol: float | None = None,
    max_nfev: int | None = None,
) -> RootResult:
    """For each item of a batch, an x at which `fn(x, *args)` is zero.

    `fn` gives as many values as an item of `x0` has entries; the arguments are as in `least_squares`. For one
    unknown, `bracket` may be a pair of ends at which the signs differ, and then a continuous function always
    converges. `x` is differentiable with respect to `args` and the tensors that `fn` closes over.
    """
    problem = Problem("optimize.root", fn, x0, args, in_dims)
    if bracket is not None and problem.x0.shape[1] != 1:
        raise ValueError(
            f"{problem.op}: a bracket needs one unknown for each item, but x0 has shape {tuple(x0.shape)}"
        )
    ends = () if bracket is None else problem.pair("bracket", bracket)
    result, is_followed = problem.constants(
        _solve,
        problem.x0,
        *(end.detach() for end in ends),
        xtol=problem.tolerance("xtol", xtol),
        max_nfev=problem.limit(max_nfev),
    )
    x = result.x
    if is_followed:
        inverse, _ = problem.constants(_inverse_jacobian, x)
        (x,) = cheapest(problem.for_each(_with_derivatives, x, result.success, inverse))
    return result._replace(x=x.reshape(x0.shape), fun=result.fun.reshape(x0.shape))
