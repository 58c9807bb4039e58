"""What the rules for Hermitian and general matrices share, as in csrc/algorithms/near_pairs.h."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._dispatch.kernel import Tensors
from .gaps import largest_of

TOLERATED = 0.01  # the error of a quotient that nothing better replaces
_STEEPEST = 256  # how far a function's quotient may exceed the cotangents of its values
FIT_ULPS = 64


def first_of(*choices: tuple[Tensor, Any], otherwise: Tensor) -> Tensor:
    result = otherwise
    for condition, choice in reversed(choices):
        result = torch.where(condition, choice, result)
    return result


class NearPairs:
    """The pairs (i, j): a row for each value i that is near another."""

    def __init__(self, near: Tensor, X: Tensor, L: Tensor, g: Tensor, tolerance: Tensor) -> None:
        self.rows = near.any(-1).nonzero(as_tuple=True)
        self.near, self.ulp = near[self.rows], torch.finfo(X.dtype).eps
        self.root = self.ulp**0.5
        self.L_i, self.L_j = self.ends(L)
        self.g_i, self.g_j = self.ends(g)
        self.gap = (self.L_j - self.L_i).abs()
        self.tolerance = torch.maximum(*self.ends(tolerance))
        self.tied = self.gap <= self.tolerance
        self.modulus = torch.maximum(self.L_i.abs(), self.L_j.abs())
        self.pull = self.g_i.abs() + self.g_j.abs()
        self._operands = X, L, g

    @functools.cached_property
    def largest(self) -> Tensor:
        return largest_of(self._operands[1].abs())[self.rows[0]]

    @functools.cached_property
    def entry(self) -> Tensor:
        return largest_of(self._operands[0].abs().flatten(-2))[self.rows[0]]

    @functools.cached_property
    def typical(self) -> Tensor:
        return torch.where(self.largest > 0, self.entry / self.largest, 0)

    @functools.cached_property
    def strongest(self) -> Tensor:
        return largest_of(self._operands[2].abs())[self.rows[0]].maximum(self.typical)

    def ends(self, x: Tensor) -> Tensors:
        return x[self.rows].unsqueeze(-1), x[self.rows[0]]

    def change(self) -> Tensor:
        span = torch.where(self.gap < self.root * self.modulus, self.modulus, self.largest)
        return torch.where(self.gap > 0, self.gap / span, 0)

    def slack_for(self, change: Tensor) -> Tensor:
        return FIT_ULPS * self.ulp + (8 * change).clamp(max=4 * self.root)

    def pulls_differ(self) -> Tensor:
        least = self.slack_for(self.change()) * torch.where(self.modulus == 0, 0.25, 1) * self.strongest
        return ((self.g_i - self.g_j).abs() > least) & (self.g_i != 0) & (self.g_j != 0)

    def may_be_stirred_in(self, torque: Tensor) -> Tensor:
        reach = 4 * (self.gap + self.ulp * self.modulus) * (self.g_i - self.g_j).abs()
        return self.pulls_differ() & (torque * self.root <= reach)

    def steepest(self) -> Tensor:
        return _STEEPEST * (self.gap + self.ulp * self.modulus) * self.pull

    def likely_slope(self, torque: Tensor, divisor: Tensor) -> Tensor:
        return torch.where(
            self.gap > 0, (torque / divisor).clamp(self.pull, _STEEPEST * self.pull), self.pull
        )

    def resolves(self, torque: Tensor, divisor: Tensor, error: Tensor) -> Tensor:
        return (self.gap > 0) & (
            error <= TOLERATED * torque.maximum(divisor * self.pull.maximum(self.typical))
        )
