"""Newton's method for one unknown, kept inside a bracket by bisection."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._fuse.control.flow import cond, while_loop
from . import status
from .jacobian import Function, with_jacobian

# After so many steps, every other one halves the number of floats in the bracket, which at most 66 exhaust.
_FREE_STEPS = 12


class _State(NamedTuple):
    """The first four have two entries."""

    ends: Tensor  # where the function is at most zero, and at least zero
    values: Tensor
    slopes: Tensor
    steps: Tensor  # the lengths of the last two
    trial: Tensor
    evaluations: Tensor
    status: Tensor


def _middle(ends: Tensor, among_floats: Tensor) -> Tensor:
    low, high = ends.abs().amin().clamp_min(torch.finfo(ends.dtype).tiny), ends.abs().amax()
    geometric = torch.where(ends.sign().prod() < 0, 0, (low.sqrt() * high.sqrt()).copysign(ends.sum()))
    return torch.where(among_floats & ((high > 2 * low) | (geometric == 0)), geometric, (ends / 2).sum())


def bracketed_root(
    function: Function, x0: Tensor, lower: Tensor, upper: Tensor, xtol: float, max_nfev: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The root, the value there, the status and the number of steps."""
    limits = torch.finfo(x0.dtype)
    ends = torch.cat([lower, upper]).clamp(limits.min, limits.max)
    values = torch.cat([function(ends[:1]), function(ends[1:])]).detach()
    is_falling = values[0] > values[1]
    ends, values = (torch.where(is_falling, pair.flip(0), pair) for pair in (ends, values))

    def step(state: _State) -> tuple[_State]:
        y, slope = (result.reshape(()) for result in with_jacobian(function, state.trial[None]))
        is_replaced, count = torch.stack([y <= 0, y > 0]), state.evaluations + 1
        ends, values, slopes = (
            torch.where(is_replaced, new, old)
            for new, old in zip((state.trial, y, slope), state, strict=False)
        )
        newtons = -values / slopes
        newtons = torch.where(newtons.isnan(), torch.inf, newtons)
        is_second = newtons[1].abs() < newtons[0].abs()
        x, slope, newton = (torch.where(is_second, pair[1], pair[0]) for pair in (ends, slopes, newtons))

        # The sign also changes at a jump, where the slope cannot account for it, and at a pole, where the
        # slope points the wrong way.
        width = ends[1] - ends[0]
        grain = 2 * limits.eps * x.abs() + 2 * limits.tiny
        is_explained = (slope * width.sign() > 0) & (
            newton.abs() <= 4 * width.abs() + limits.eps**0.5 * x.abs()
        )
        is_closed = width.abs() <= grain
        is_root = is_explained & (width.abs() <= grain + xtol * x.abs())
        verdict = state.status
        for holds, code in (  # the last that holds
            (count >= max_nfev, status.EXHAUSTED),
            (is_closed, status.STUCK),
            (is_root | (y == 0), status.AT_ROOT),
            (y.isnan(), status.NOT_FINITE),
        ):
            verdict = torch.where(holds, code, verdict)

        # A last step passes the root a little, so that the bracket closes (as in Brent's method).
        trial = x + torch.maximum(newton.abs(), (grain + xtol * x.abs()) / 2).copysign(newton)
        is_late = count >= _FREE_STEPS
        is_trusted = (ends.amin() < trial) & (trial < ends.amax()) & (newton.abs() <= state.steps[0] / 2)
        is_trusted = is_trusted & ~(is_late & (count % 2 == 0))
        trial = torch.where(is_trusted, trial, _middle(ends, is_late))
        length = torch.where(is_trusted, newton, width).abs()
        return (_State(ends, values, slopes, torch.stack([state.steps[1], length]), trial, count, verdict),)

    count = x0.new_zeros((), dtype=torch.int64)
    verdict = torch.where((values[0] < 0) & (values[1] > 0), count + status.RUNNING, status.BAD_INTERVAL)
    verdict = torch.where(values.isnan().any(), status.NOT_FINITE, verdict)
    verdict = torch.where((values == 0).any(), status.AT_ROOT, verdict)
    trial = torch.where((ends.amin() <= x0[0]) & (x0[0] <= ends.amax()), x0[0], (ends / 2).sum())
    start = _State(
        ends,
        values,
        torch.full_like(ends, torch.nan),
        torch.full_like(ends, torch.inf),
        trial,
        count,
        verdict,
    )
    (state,) = while_loop(lambda state: state.status == status.RUNNING, step, (start,), max_steps=max_nfev)
    is_second = (state.values[1].abs() < state.values[0].abs()) | state.values[0].isnan()
    x, y = (torch.where(is_second, pair[1:], pair[:1]) for pair in (state.ends, state.values))

    def is_rounding() -> Tensor:
        # Beside the function's size nearby. Far away, at the ends of a wide bracket, it would dwarf any jump.
        reach = x.abs().clamp_min(1)
        sides = [function((x + way * reach).clamp(ends.amin(), ends.amax())).detach() for way in (-1, 1)]
        least = torch.fmin(torch.fmin(*map(torch.abs, sides)), values.abs().amin())
        return ((least < torch.inf) & (y.abs() <= least * limits.eps**0.5)).all()

    is_stuck = state.status == status.STUCK
    verdict = torch.where(cond(is_stuck, is_rounding, is_stuck.clone, ()), status.AT_ROOT, state.status)
    return x, y, verdict, state.evaluations
