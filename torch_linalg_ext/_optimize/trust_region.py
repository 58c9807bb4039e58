"""The step u that minimizes |A u + c| in a ball, and in a box."""

import torch
from torch import Tensor

from .._fuse.control.flow import while_loop
from .._ops.triangular import solve_triangular
from .factors import back_substituted, norm, triangle

_SLACK = 0.1  # how far a damped step's length may be from the radius
_MOST_DAMPINGS = 10


def _damped(A: Tensor, c: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The u that minimizes |A u + c|^2 + |weights u|^2, and that problem's triangular factor."""
    # The weights' rows come first, or under heavy damping Householder's method would round c away.
    columns = torch.cat([torch.cat([weights.diag(), A.mT], 1), torch.cat([torch.zeros_like(c), c])[None]])
    factor = triangle(columns)
    return -back_substituted(factor[:, :-1], factor[:, -1]), factor[:, :-1]


def within_ball(
    A: Tensor, c: Tensor, newton: Tensor, radius: Tensor, damping: Tensor
) -> tuple[Tensor, Tensor]:
    """The step and its damping, given the undamped step and a guess of the damping (More, The
    Levenberg-Marquardt algorithm: implementation and theory, algorithm 5.5)."""
    tiny = torch.finfo(c.dtype).tiny

    def is_open(u: Tensor, used: Tensor, guess: Tensor, low: Tensor, high: Tensor, count: Tensor) -> Tensor:
        excess = norm(u) / radius - 1
        return ~((excess <= _SLACK) & ((count == 0) | (excess >= -_SLACK))) & (count < _MOST_DAMPINGS)

    def improved(
        u: Tensor, used: Tensor, guess: Tensor, low: Tensor, high: Tensor, count: Tensor
    ) -> tuple[Tensor, ...]:
        is_inside = (low < guess) & (guess < high)
        used = torch.where(is_inside, guess, torch.maximum(high / 1000, low.sqrt() * high.sqrt())).clamp_min(
            tiny
        )
        u, R = _damped(A, c, used.sqrt().expand_as(c))
        length = norm(u)
        q = solve_triangular(R.mT, (u / length)[:, None], upper=False)
        guess = used + (length / radius - 1) / q.square().sum()  # Newton's method on 1 / length
        is_long = length > radius
        return u, used, guess, torch.where(is_long, used, low), torch.where(is_long, high, used), count + 1

    zero = torch.zeros_like(radius)
    u, damping, *_ = while_loop(
        is_open, improved, (newton, zero, damping, zero, (c @ A).abs().sum() / radius, zero)
    )
    return u, damping


def within_box(
    A: Tensor, c: Tensor, u: Tensor, damping: Tensor, is_free: Tensor, low: Tensor, high: Tensor
) -> Tensor:
    """Walks from 0 towards u. The first variable to meet its bound stays there, the others are solved for
    again, and the walk goes on, always downhill (Stark and Parker, Bounded-variable least-squares)."""

    def is_outside(u: Tensor, *_: Tensor) -> Tensor:
        return ((u < low) | (u > high)).any()

    def pinned(u: Tensor, here: Tensor, is_free: Tensor) -> tuple[Tensor, ...]:
        wall = u.clamp(low, high)
        is_out = (u < low) | (u > high)
        shares = torch.where(is_out, (wall - here) / (u - here), 1)
        is_first = is_out & ~(shares > shares.amin())
        here = torch.where(is_first, wall, (here + shares.amin() * (u - here)).clamp(low, high))
        is_free = is_free & ~is_first
        rest, _ = _damped(
            torch.where(is_free, A, 0),
            c + A @ torch.where(is_free, 0, here),
            torch.where(is_free, damping.sqrt(), 1),
        )
        return torch.where(is_free, rest, here), here, is_free

    return while_loop(is_outside, pinned, (u, torch.zeros_like(u), is_free))[0]
