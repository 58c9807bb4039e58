"""The matrices (f(a) - f(b)) / (a - b) over all pairs of eigenvalues, with f'(a) where a = b.

The plain quotient loses every digit as a and b meet. These forms lose none (Higham, Functions of
Matrices, sections 3.2 and 4.6). At a = b each is continued by its Taylor series, so that it can be
differentiated once more.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .._dispatch import private
from . import spectrum

Function = Callable[[Tensor], Tensor]


def _pairs(L: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """For each pair of eigenvalues, the one with the greater key, and the other."""
    a, b = L.unsqueeze(-1), L.unsqueeze(-2)
    first = key.unsqueeze(-1) > key.unsqueeze(-2)
    return torch.where(first, a, b), torch.where(first, b, a)


def of_exp(L: Tensor) -> Tensor:
    base, other = _pairs(L, L)
    gap = other - base
    same = gap == 0
    safe = torch.where(same, -1, gap)
    return base.exp() * torch.where(same, 1 + gap * 0.5, safe.expm1() / safe)


def of_log(L: Tensor) -> Tensor:
    # log(r) / (r - 1) is smooth in the ratio r, so the rounding of r does no harm.
    base, other = _pairs(L, L)
    ratio = other / base
    same = ratio == 1
    safe = torch.where(same, 0.5, ratio)
    return torch.where(same, 1.5 - ratio * 0.5, safe.log() / (safe - 1)) / base


def of_power(L: Tensor, p: float) -> Tensor:
    if p in (0, 1):
        return torch.full_like(L.unsqueeze(-1) + L.unsqueeze(-2), p)
    if p == 2:
        return L.unsqueeze(-1) + L.unsqueeze(-2)
    base, other = _pairs(L, L.abs() if p > 0 else -L.abs())  # so that |ratio^p| <= 1
    # Between two zeros the derivative is zero or, for p < 1, infinite and dropped.
    vanishes = base.abs() <= spectrum.tie_tolerance(L).unsqueeze(-1) if 0 < p < 1 else base == 0
    base = torch.where(vanishes, 1, base)
    ratio = other / base
    same, positive = ratio == 1, ratio > 0
    safe = torch.where(same | ~positive, 0.5, ratio)
    near = torch.where(same, p + (ratio - 1) * (p * (p - 1) / 2), (p * safe.log()).expm1() / (safe - 1))
    far_power = torch.where(positive, -1, ratio) ** p if float(p).is_integer() else 0
    far = (far_power - 1) / torch.where(positive, -1, ratio - 1)
    return torch.where(vanishes, 0, base ** (p - 1) * torch.where(positive, near, far))


def slope(fn: Function, x: Tensor) -> Tensor:
    """The derivative of an elementwise function."""
    # Forward mode works under activation checkpointing and torch.export. But it does not nest in plain
    # forward AD, and it can fix sizes that torch.compile would keep symbolic.
    if private.in_dual_level() or (torch.compiler.is_compiling() and not torch.compiler.is_exporting()):
        return torch.func.grad(lambda x: fn(x).sum())(x)
    return torch.func.jvp(fn, (x,), (torch.ones_like(x),))[1]


def of_function(fn: Function, L: Tensor, points: Tensor, values: Tensor) -> Tensor:
    """For any elementwise fn, given its values at L, and `points`: L, moved off any infinite slope.

    The quotient is the mean of fn' between a and b. Where it has lost digits, Simpson's rule for that mean
    replaces it, if the two agree to within the quotient's rounding: at a kink they do not. Nothing here
    depends on the scale of L or of fn.
    """
    a, b = L.unsqueeze(-1), L.unsqueeze(-2)
    same = a == b
    gap = torch.where(same, 1, a - b)
    quotient = (values.unsqueeze(-1) - values.unsqueeze(-2)) / gap

    slopes = slope(fn, points)
    size = (values.abs() + (L * slopes).abs()).detach()
    lost = (size.unsqueeze(-1) + size.unsqueeze(-2)) / gap.detach().abs()  # in ulps
    doubtful = same | (lost > 16 * quotient.detach().abs())
    start, end = points.unsqueeze(-1), points.unsqueeze(-2)
    middle = slope(fn, torch.where(doubtful, start + (end - start) * 0.5, start))
    simpson = (slopes.unsqueeze(-1) + 4 * middle + slopes.unsqueeze(-2)) / 6
    agrees = (simpson - quotient).detach().abs() <= 2 * torch.finfo(L.dtype).eps * lost
    return torch.where(same | (doubtful & agrees), simpson, quotient)
