"""The divided differences of a user's function, from its values and two derivatives at the eigenvalues.

Each is a quotient, and also a mean of a derivative. Where the quotient has lost digits, a rule for that mean
replaces it, if the two agree to within the quotient's rounding: across a kink they do not. Nothing here
depends on the scale of the eigenvalues or of the function.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._dispatch import private
from .._dispatch.inspection import are_unwatched
from .._dispatch.kernel import Kernel
from .._fallbacks.gaps import gaps
from .divided_differences import Differences, Triples, with_derivatives_of
from .ties import sums

Function = Callable[[Tensor], Tensor]
Jet = tuple[Tensor, Tensor, Tensor]  # f, f' and f''

_CLOSE, _LOST_ULPS = 1 / 64, 128
_FIRST = Kernel("sampled_differences")


def _uses_reverse_mode() -> bool:
    # Forward mode works under activation checkpointing and torch.export. But it does not nest in plain
    # forward AD, and it can fix sizes that torch.compile would keep symbolic.
    return private.in_dual_level() or (torch.compiler.is_compiling() and not torch.compiler.is_exporting())


def slope(fn: Function, x: Tensor) -> Tensor:
    """The derivative of an elementwise function."""
    if _uses_reverse_mode():
        return torch.func.grad(lambda x: fn(x).sum())(x)
    return torch.func.jvp(fn, (x,), (torch.ones_like(x),))[1]


def _twice(fn: Function, x: Tensor) -> Any:
    if _uses_reverse_mode():
        return fn(x), slope(fn, x), slope(lambda x: slope(fn, x), x)
    # The inner direction gets a tangent of its own, because an implicit zero would fix an exported size.
    primals, tangents = (x, torch.ones_like(x)), (torch.ones_like(x), torch.zeros_like(x))
    first, second = torch.func.jvp(lambda x, dx: torch.func.jvp(fn, (x,), (dx,)), primals, tangents)[:2]
    return first[0], first[1], second[1]


def jet(fn: Function, x: Tensor) -> Any:
    """For any kind of tensor. The curvature is NaN if torch cannot differentiate fn twice."""
    try:
        return _twice(fn, x)
    except RuntimeError:
        return _without_curvature(fn(x), slope(fn, x))


def plain_jet(fn: Function, x: Tensor) -> Jet:
    """`jet` for a plain tensor outside any transform, at less cost."""
    x = x if x.requires_grad else x.detach().requires_grad_()

    def derivative(y: Tensor) -> Any:
        if y.requires_grad:
            (dy,) = torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True, allow_unused=True)
            if dy is not None:
                return dy
        return torch.zeros_like(x)

    # These hooks hide the two backward passes from activation checkpointing, which would recompute for each.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        values = fn(x)
        slopes = derivative(values)
        try:
            return values, slopes, derivative(slopes)
        except RuntimeError:
            return _without_curvature(values, slopes)


def _without_curvature(values: Tensor, slopes: Tensor) -> Jet:
    return values, slopes.detach(), torch.full_like(slopes, torch.nan)


def _chosen(mean: Tensor, quotient: Tensor, by_mean: Tensor, is_close: Tensor) -> Tensor:
    """Across a wide gap the two agree only by accident, as for a parameter at which fn is linear."""
    return torch.where(by_mean, torch.where(is_close, mean, with_derivatives_of(quotient, mean)), quotient)


class SampledFunction(Differences):
    def __init__(self, L: Tensor, values: Tensor, slopes: Tensor, curvatures: Tensor) -> None:
        self.L, self._values, self._slopes, self._curvatures = L, values, slopes, curvatures
        self._ulp = torch.finfo(L.dtype).eps

    def values(self) -> Tensor:
        return self._values

    def first(self) -> Any:
        samples = self.L, self._values, self._slopes, self._curvatures
        if not torch.compiler.is_compiling() and are_unwatched(*samples) and (outputs := _FIRST(0, *samples)):
            return outputs[0]
        return self._first()[0]

    def _first(self) -> tuple[Tensor, Tensor, Tensor]:
        """Also where the mean was taken, and the rounding that the quotient has."""
        gap = gaps(self.L)
        same = gap == 0
        divisor = torch.where(same, 1, gap)
        quotient = gaps(self._values) / divisor
        # The trapezoidal rule with its end correction, whose error is of the order gap^4.
        mean = sums(self._slopes * 0.5) - gaps(self._curvatures.nan_to_num(0, 0, 0) / 12) * gap

        size = (self._values.abs() + (self.L * self._slopes).abs()).detach()
        rounding = sums(size * self._ulp) / divisor.detach().abs()
        by_mean = same | ((mean - quotient).detach().abs() <= rounding)
        slopes = sums(self._slopes.abs()) + sums(self._curvatures.abs().nan_to_num(0, 0, 0)) * gap.abs()
        is_close = self._are_close(self.L.unsqueeze(-1), self.L.unsqueeze(-2), rounding, slopes)
        return _chosen(mean, quotient, by_mean, is_close), by_mean, rounding

    def _are_close(self, a: Tensor, b: Tensor, rounding: Tensor, size: Tensor) -> Tensor:
        """Beside their own size, or since a quotient of that size has lost digits."""
        has_lost = (size > 0) & (rounding > _LOST_ULPS * self._ulp * size)
        return has_lost | ((a - b).abs() <= (a.abs() + b.abs()) * _CLOSE)

    def second(self, triples: Triples) -> Tensor:
        first, by_mean, rounding = self._first()
        size = (self._slopes.abs() + (self.L * self._curvatures).abs()).detach().nan_to_num(0, 0, 0)
        errors = triples.of_pairs(torch.where(by_mean, sums(size * self._ulp), rounding))

        (a, _, c), (lower, upper) = triples.of(self.L), triples.of_pairs(first)
        same = a == c
        divisor = torch.where(same, 1, c - a)
        quotient = (upper - lower) / divisor
        low, middle, high = triples.of(self._curvatures / 6)
        mean = low + middle + high
        error = (errors[0] + errors[1]) / divisor.detach().abs()
        is_close = self._are_close(a, c, error, low.abs() + middle.abs() + high.abs())
        return _chosen(mean, quotient, same | ((mean - quotient).detach().abs() <= error), is_close)
