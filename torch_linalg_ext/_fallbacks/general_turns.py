"""The rules of csrc/algorithms/general_turns.h and tapped_turns.h, which give the reason for each step."""

import torch
from torch import Tensor

from .._dispatch.kernel import Tensors
from .gaps import CLOSE_ULPS, NOISE_ULPS
from .near_pairs import FIT_ULPS, TOLERATED, NearPairs, first_of
from .parts import diagonal

_SURELY_STIRRED_ULPS, _PERHAPS_STIRRED_ULPS = 8, 17  # `eig` parts its values by up to 4


class GeneralPairs(NearPairs):
    def __init__(
        self, near: Tensor, X: Tensor, terms: Tensor, L: Tensor, g: Tensor, tolerance: Tensor, *tap: Tensor
    ) -> None:
        super().__init__(near, X, L, g, tolerance)
        self.tap, self.torque, self.size = tap, X[self.rows].abs(), terms[self.rows]
        self.on = sum(self.ends(diagonal(X).abs()))
        self.is_dense = sum(self.ends(diagonal(terms))) > self.size / 16
        self.is_close = self.gap <= CLOSE_ULPS * self.ulp * self.modulus
        self.seen = torch.where(self.on < FIT_ULPS * self.ulp * self.size, self.on, 0)
        self.is_noise = self.torque < self.size * (NOISE_ULPS * self.ulp) + 16 * self.seen
        self.tied &= self.is_close | (self.gap > self.ulp**2 * self.largest)

    def held(self) -> Tensor:
        return self.tied | self.is_noise

    def _cancelled(self) -> Tensor:
        Y, overlaps = self.tap
        sizes = overlaps @ Y.abs()
        return sizes[self.rows] + sum(self.ends(diagonal(sizes))) / 8

    def _tapped(self, cancelled: Tensor, is_even: Tensor, divides: Tensor, otherwise: Tensor) -> Tensor:
        (X, _, g), (Y, overlaps), ulp, gap = self._operands, self.tap, self.ulp, self.gap
        sizes, rise = Y.abs(), (self.L_j - self.L_i).conj()
        reach_i, reach_j = self.ends(diagonal(Y) / g)
        blur = sum(self.ends(4 * ulp * sizes.amax(-1) / diagonal(sizes)))
        entry, other = Y[self.rows] / reach_i, Y.mT[self.rows] / reach_j
        least, most = (pick(reach_i.abs(), reach_j.abs()) for pick in (torch.minimum, torch.maximum))
        change = self.change().maximum((gap + ulp * self.modulus) / least)
        allowed = (self.slack_for(change) + blur) * least + FIT_ULPS * ulp * most
        allowed = allowed + (blur + self.change()) * gap
        is_sharp = self.near & (blur < TOLERATED)
        is_sharp &= 4 * ulp * torch.mul(*self.ends(diagonal(overlaps))) < TOLERATED

        expected, miss = entry.abs() * gap, (X[self.rows] - entry * rise).abs()
        rounding = ulp * (self.size / 4 + cancelled + self.modulus * entry.abs() / 2)
        has_digits = 4 * rounding < expected
        agrees = miss <= TOLERATED * expected + torch.where(has_digits, 1.5 * rounding, 4 * rounding)
        fits = is_sharp & agrees & ((reach_j - reach_i - rise).abs() < allowed)
        is_confirmed = is_sharp & (miss < 2 * TOLERATED * expected) & has_digits

        has_torque = (4 * miss < expected) & (expected > 4 * ulp * (self.size + sizes[self.rows]))
        unit = torch.maximum(entry.abs(), other.abs())
        determinant = (entry / unit) * (other / unit) - (self.g_i / unit) * (self.g_j / unit)
        is_checked = (self.g_i + self.g_j).abs() > 16 * self.root * self.pull
        is_checked |= (determinant.abs() < TOLERATED / 2) | is_confirmed
        vouches = (fits & (~is_even | has_torque) & is_checked).any(-1)
        vouched = torch.zeros_like(g, dtype=torch.bool).index_put_(self.rows, vouches)
        is_function = torch.logical_or(*self.ends(vouched))
        is_doubtful = fits & (entry.abs() > TOLERATED * self.strongest)
        is_doubtful |= (4 * self.torque < sizes[self.rows]) & ((self.g_i == 0) != (self.g_j == 0))
        return first_of(
            ((is_function & fits) | (is_confirmed & ~divides), entry),
            ((is_function | is_doubtful) & (otherwise == 0) & (self.tied | self.is_close), torch.nan),
            otherwise=otherwise,
        )

    def settled(self, quotient: Tensor, _: Tensor) -> Tensors:
        ulp, root, torque, gap, pull, on = self.ulp, self.root, self.torque, self.gap, self.pull, self.on
        cancelled = self._cancelled()
        is_bare = (on == 0) & (pull == 0) & (gap > 0)
        moved = ulp * self.modulus * torch.where(is_bare, torque / gap, self.likely_slope(torque, gap))
        is_small = self.is_dense & (on > 0) & (on < moved / 256)
        error = torch.maximum(self.size * (ulp / 16), torch.where(is_small, 0, 0.375 * moved))
        shown = 2 * torch.where(on < 16 * moved, on, self.seen)
        error = error.maximum(0.7 * ulp * cancelled) + torch.where(16 * cancelled > self.size, 0, shown)
        is_function = is_bare | (torque <= self.steepest())
        divides = self.resolves(torque, gap, error) & (is_function | ~self.tied)

        slack, difference = self.slack_for(self.change()) * pull, (self.g_i - self.g_j).abs()
        is_even = difference <= slack + FIT_ULPS * ulp * self.strongest
        is_even |= (self.g_i == 0) | (self.g_j == 0)
        last_place = ulp * self.modulus
        is_stirred = gap < _SURELY_STIRRED_ULPS * last_place
        is_stirred &= self.L_i.imag.sign() == self.L_j.imag.sign()
        is_stirred_in = (gap < _PERHAPS_STIRRED_ULPS * last_place) & self.pulls_differ()
        is_stirred_in &= torque <= root**0.5 * self.modulus * difference
        is_slight = torque <= root * self.size
        is_unused = self.size == 0
        is_hidden = (is_unused | (self.modulus == 0)) & self.is_close & self.pulls_differ()
        result = first_of(
            (is_hidden | is_stirred_in, torch.nan),
            (is_unused | (is_even & self.is_noise) | (is_stirred & (4 * difference <= slack)), 0),
            (divides, quotient),
            (torch.where(is_slight, is_even, self.tied & ~is_function), 0),
            otherwise=torch.full_like(quotient, torch.nan),
        )
        if cancelled.any():
            result = self._tapped(cancelled, is_even, divides, result)
        return result, result.isnan() & (torque + pull).isfinite()
