"""Tells a root from a place where a function has only become too small for its dtype, as exp(-x) does."""

import torch
from torch import Tensor

from .._fuse.control.flow import cond, while_loop
from .jacobian import Function, with_jacobian

_STEPS = 64


def has_underflowed(function: Function, x: Tensor, start: Tensor, *bracket: Tensor) -> Tensor:
    """Whether some equations are zero and flat at x, have faded through the least numbers on the way there,
    and stay zero beyond. A multiple root does not stay zero, and a function that is clamped does not fade."""
    limits = torch.finfo(x.dtype)
    faint = limits.tiny / limits.eps
    y, J = with_jacobian(function, x)
    is_flat = (y.abs() < limits.tiny) & (J.abs() < faint).all(0)

    def inside(point: Tensor) -> Tensor:
        return point.clamp(torch.minimum(*bracket), torch.maximum(*bracket)) if bracket else point

    def size_at(point: Tensor) -> Tensor:
        return torch.where(is_flat, function(point).detach().abs(), 0).sum()

    def step(count: Tensor, zero: Tensor, other: Tensor, size: Tensor) -> tuple[Tensor, ...]:
        """Walks towards the origin until the function is not zero, and then bisects."""
        is_found = size >= limits.tiny
        point = torch.where(is_found, zero / 2 + other / 2, inside(other / (count + 1)))
        value = size_at(point)
        is_zero = value < limits.tiny
        stays = is_found & is_zero
        zero, other = torch.where(is_zero, point, zero), torch.where(stays, other, point)
        return count + 1, zero, other, torch.where(stays, size, value)

    def fades() -> Tensor:
        nothing = x.new_zeros(())
        *_, edge, size = while_loop(lambda count, *_: count < _STEPS, step, (nothing, x, start, nothing))
        reach = torch.maximum(x.abs(), start.abs().clamp_max(1)) / 16
        beyond = inside(x + reach * (x - edge).sign())
        is_pinned = ((beyond == x) & ((edge - x).abs() <= reach / 64)).all()  # at an end of the bracket
        return (size >= limits.tiny) & (size < faint) & (size_at(beyond) < limits.tiny) & ~is_pinned

    is_doubtful = is_flat.any()
    return cond(is_doubtful, fades, is_doubtful.clone, ())
