"""Levenberg-Marquardt in a trust region (More, The Levenberg-Marquardt algorithm: implementation and theory).

Convergence is judged by the undamped model, never by the step taken, which a small region makes short.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._fuse.control.flow import cond, while_loop
from . import status
from .factors import back_substituted, completed, norm, reciprocal
from .model import Bounds, Model
from .trust_region import within_ball, within_box

_ULPS = 2  # a change within so many times its rounding error is none
_PATIENCE, _DESPAIR = 3, 20  # idle steps, after which a stationary point is accepted; and any other given up
_CORRECTION = 1 / 8  # of the length of the step that it corrects
_APPROACH = 0.5  # the share of the way to a bound that a first step towards it may go


class Tolerances(NamedTuple):
    ftol: float
    xtol: float
    gtol: float
    max_nfev: int


class State(NamedTuple):
    model: Model  # at the best point so far
    base: Model  # at the point from which the step starts
    trial: Tensor
    radius: Tensor  # bounds |scales p|
    damping: Tensor
    promised: Tensor  # the reduction predicted for the step that is being corrected, or else 0
    scales: Tensor  # the largest norm that each column has had
    pivots: Tensor  # and the largest share of it that was independent of the earlier ones
    extent: Tensor  # the largest modulus that each variable has had, up to 1: what it is negligible beside
    is_near: Tensor  # for each variable, whether it is on its way to a bound
    has_turned: Tensor  # whether the undamped step points the other way at a trial point nearby
    least_gain: Tensor  # of |c| size
    idle: Tensor  # steps since the last progress
    evaluations: Tensor
    status: Tensor


def _blur(model: Model) -> Tensor:
    """A share of the cost that rounding may hide, with room for rounding that the Jacobian does not show."""
    return 8 * model.cost_noise + torch.finfo(model.x.dtype).eps ** (2 / 3)


def _in_play(model: Model) -> Tensor:
    """The share of the cost that the variables can change. A gross outlier's is no measure of progress."""
    return model.grips.amax().square()


def _reductions(old: Model, new: Model) -> tuple[Tensor, Tensor]:
    """Of the cost, as shares of it: the one that the old model predicts, and the true one."""
    p, ratio = (new.x - old.x) / old.size, new.size / old.size
    z = old.norms * p
    change = old.R @ z
    predicted, actual = -change @ (2 * old.c + change), 1 - ratio * ratio
    # Where rounding hides the change in the cost, the mean of the two gradients still measures it.
    blur = _blur(old)
    by_gradients = -(old.slopes @ z + ratio * (new.slopes @ (new.norms * p)))
    return predicted, torch.where((predicted < blur) & (actual.abs() < blur), by_gradients, actual)


def _is_stationary(state: State) -> Tensor:
    """For a point from which no step makes progress: whether that is because it is a minimum."""
    model, extent, eps = state.model, state.extent, torch.finfo(state.trial.dtype).eps
    slopes, reach = model.slopes.abs(), model.norms * reciprocal(model.size)
    is_level = slopes <= eps ** (1 / 3) * model.grips + _ULPS * model.slope_noise
    is_close = slopes <= reach * (eps**0.5 * model.x.abs() + 8 * eps * extent)
    # A column may vanish at a minimum, as that of x^2 + 1 does, and then its cosine does not.
    is_spent = slopes * reach * torch.maximum(extent, model.x.abs()) <= eps ** (1 / 3) * model.grips.square()
    # The model promises much at a minimum where the Jacobian is singular, but also in a valley too narrow for
    # the dtype. Only around the minimum does it change its mind about the direction.
    noise, pivots = model.slope_noise.amax(), model.R.diagonal()
    is_lowest = state.has_turned | (model.c @ model.c <= eps**0.5 * _in_play(model) + noise * noise)
    # Where terms cancel and columns nearly do, rounding hides the slope of a valley's floor. Only a residual
    # that is hardly more than rounding then shows that there is nothing to gain.
    is_blind = (noise > 1e-3) & (noise < 0.2) & ((pivots > 0) & (pivots < 2500 * eps)).any()
    # On a plateau, columns have collapsed onto a few residuals and cleared them. The rest are out of reach.
    has_collapsed = ((pivots < 10 * eps**0.5) & (state.pivots > 10 * eps**0.5)).any() & model.is_free.all()
    is_blind = is_blind | (has_collapsed & (model.grips.amin() < 0.1) & (model.cost_noise < 0.01))
    # A valley that runs out of the dtype's range ends there, but not at a minimum.
    is_cut_off = model.norms > eps * torch.finfo(slopes.dtype).max
    is_settled = (is_level | is_close | (is_spent & state.has_turned)) & ~is_cut_off
    return is_lowest & ~is_blind & (~model.is_free | is_settled).all()


def _verdict(state: State, newton: Tensor, tolerances: Tolerances) -> Tensor:
    model, (ftol, xtol, gtol, max_nfev) = state.model, tolerances
    is_free, c = model.is_free, model.c
    size, eps = model.size, torch.finfo(c.dtype).eps
    floor = xtol * model.x.abs() + eps * eps * state.extent
    meets_xtol = (newton.abs() <= model.norms * floor / size + _ULPS * model.slope_noise).all()
    has_stalled = state.idle >= _PATIENCE
    meets_ftol = (c @ c <= ftol) | cond(has_stalled, lambda: _is_stationary(state), has_stalled.clone, ())
    meets_gtol = (~is_free | (model.slopes.abs() <= gtol)).all()
    # The cost is flat in all the variables, or in one that has mattered, and no bound explains that.
    is_flat = model.norms == 0
    is_lost = (size > 0) & is_free.all() & (is_flat.all() | (is_flat & (state.scales > 0)).any())
    # The step leaves out a column that has become dependent, so its shortness proves nothing: a peak that has
    # shrunk to one sample is on a plateau. Residuals that are only rounding need no proof.
    has_collapsed = ((model.R.diagonal() == 0) & (state.pivots > eps**0.5)).any() & (model.cost_noise < 0.01)
    verdict = torch.where(state.idle >= _DESPAIR, status.STUCK, state.status)
    for holds, code in (  # the last that holds
        (meets_xtol, status.XTOL),
        (meets_xtol & has_collapsed & is_free.all(), status.STUCK),
        (meets_ftol, status.FTOL),
        (meets_ftol & meets_xtol, status.BOTH),
        (meets_gtol, status.GTOL),
        (is_lost & (meets_xtol | meets_ftol | meets_gtol), status.STUCK),
        (~model.is_finite(), status.NOT_FINITE),
        (state.promised > 0, status.RUNNING),
    ):
        verdict = torch.where(holds, code, verdict)
    return torch.where(
        (verdict == status.RUNNING) & (state.evaluations >= max_nfev), status.EXHAUSTED, verdict
    )


def _either(condition: Tensor, first: Model, second: Model) -> Model:
    return Model(*(torch.where(condition, *pair) for pair in zip(first, second, strict=True)))


def _judged(state: State, new: Model) -> State:
    """Accepts or rejects the trial point, and resizes the region."""
    # With the zeros of its triangles in sight, the compiler does not carry them.
    state = state._replace(
        model=state.model._replace(R=state.model.R.triu(), whole_R=state.model.whole_R.triu())
    )
    old, is_first, eps = state.model, state.evaluations == 0, torch.finfo(new.x.dtype).eps
    predicted, actual = _reductions(old, new)
    was_corrected, is_finite = state.promised > 0, new.is_finite()
    predicted = torch.where(was_corrected, state.promised, predicted)
    ratio = torch.where(is_finite & (predicted > 0), actual / predicted, -1)
    is_measurable = predicted > eps * _in_play(old) + old.slope_noise.amax().square()
    # A step along a curved valley ends on its side. If the model there sees the way down, a short second step
    # is taken, and the two are judged as one (Fletcher's second-order correction).
    floor = (new.size / old.size).square() * (1 - new.c @ new.c)
    is_alike = ((new.norms <= 2 * old.norms) & (old.norms <= 2 * new.norms)).all()
    is_corrected = (
        is_finite & is_measurable & ~was_corrected & (ratio < 0.25) & (1 - floor > predicted / 2) & is_alike
    )
    model = _either(is_first | ((ratio > 1e-4) & ~is_corrected), new, old)
    scales = torch.maximum(state.scales, model.norms)

    length = norm(state.scales * (new.x - old.x))
    half = torch.fmin(state.radius, length) / 2
    radius = torch.where(ratio > 0.75, torch.maximum(state.radius, 2 * length), state.radius)
    radius = torch.where(ratio > 0.25, radius, torch.where(ratio > 0, half, half / 2))
    radius = torch.where(is_finite & (actual > -100), radius, half / 5)
    radius = torch.where(is_corrected, 2 * half, radius)
    # Where the scales leap up, so must the radius, or the next step would round to nothing.
    span = norm(scales * torch.where(is_first, new.x, new.x - old.x))
    leap = span * reciprocal(4 * length)
    radius = torch.where(leap > 1, radius * leap, radius)
    radius = torch.where(is_first, torch.where(span > eps**0.5 * model.size, span, model.size), radius)

    has_gained = is_finite & (actual > eps**0.5 * _in_play(old))
    is_reversed = new.c.sign() @ (old.c * old.c.abs()) < 0
    # Near a saddle or an inflection the gains are too small for the cost to show, but the slopes show them.
    is_sloping = predicted > (32 * old.slope_noise.amax()).square()
    is_growing = ((state.damping > 0) | is_sloping) & (ratio > 0.75)
    is_idle = ~is_first & ~is_measurable & (((actual.abs() < _blur(old)) & is_finite) | ~(length > 0))
    return state._replace(
        model=model,
        base=_either(is_corrected, new, model),
        radius=radius,
        promised=torch.where(is_corrected, predicted, 0),
        scales=scales,
        pivots=torch.maximum(state.pivots, model.R.diagonal()),
        extent=torch.maximum(state.extent, model.x.abs().clamp_max(1)),
        has_turned=(state.has_turned & ~has_gained) | (is_finite & is_reversed),
        idle=torch.where(is_idle, state.idle + ~is_growing, 0),
        evaluations=state.evaluations + 1,
    )


def _proposed(state: State, bounds: Bounds, tolerances: Tolerances) -> State:
    """Tests for convergence, and finds the next trial point."""
    model = state.base
    x, is_free, R, c = model.x, model.is_free, model.R, model.c
    newton = -back_substituted(completed(R), c)
    gain = c.norm() * model.size
    is_closer = gain < 0.9 * state.least_gain
    state = state._replace(
        least_gain=torch.where(is_closer | (state.idle == 0), gain, state.least_gain),
        idle=torch.where(is_closer, 0, state.idle),
    )
    verdict = _verdict(state, newton, tolerances)

    # The region is a ball in u = scales p / size.
    inverse = reciprocal(state.scales)
    shrunk, unit = model.norms * inverse, model.size * inverse
    radius = torch.where(state.promised > 0, _CORRECTION * state.radius, state.radius) / model.size
    u = torch.where((verdict == status.RUNNING) & (radius > 0), newton * reciprocal(shrunk), 0)
    u, damping = within_ball(R * shrunk, c, u, torch.where(radius > 0, radius, 1), state.damping)
    if bounds is None:
        return state._replace(trial=x + u * unit, damping=damping, status=verdict)

    # On a bound a model often degenerates, as a peak of height 0 does, so it takes two steps to get there.
    lower, upper = (torch.where(state.is_near, bound, x + _APPROACH * (bound - x)) for bound in bounds)
    low, high = (torch.where(unit > 0, (bound - x) / unit, 0) for bound in (lower, upper))
    can_move = torch.where(damping > 0, is_free, R.diagonal() != 0)
    u = within_box(R * shrunk, c, torch.where(can_move, u, 0), damping, can_move, low, high)
    at_lower, at_upper = (u <= low) & (u < 0), (u >= high) & (u > 0)
    trial = torch.where(at_lower, lower, torch.where(at_upper, upper, (x + u * unit).clamp(lower, upper)))
    return state._replace(trial=trial, damping=damping, is_near=at_lower | at_upper, status=verdict)


def minimize(
    model_of: Callable[[Tensor], Model],
    x0: Tensor,
    bounds: Bounds,
    tolerances: Tolerances,
    extent: Tensor | None = None,
) -> State:
    """x0 lies within the bounds. `extent` is that of an earlier run."""
    zeros, zero = torch.zeros_like(x0), x0.new_zeros(())
    count = zero.long()
    code = count + status.RUNNING
    if bounds is not None:
        code = torch.where((bounds[0] <= bounds[1]).all(), code, status.BAD_INTERVAL)
    nothing = Model.unknown(x0, bounds)
    start = State(
        nothing,
        nothing,
        x0,
        zero,
        zero,
        zero,
        zeros,
        zeros,
        zeros if extent is None else extent,
        zeros.bool(),
        zero.bool(),
        zero,
        count,
        count,
        code,
    )
    (state,) = while_loop(
        lambda state: state.status == status.RUNNING,
        lambda state: (_proposed(_judged(state, model_of(state.trial)), bounds, tolerances),),
        (start,),
        max_steps=tolerances.max_nfev,
    )
    return state
