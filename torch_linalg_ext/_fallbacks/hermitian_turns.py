"""The rule of csrc/algorithms/hermitian_turns.h, which gives the reason for each step."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._dispatch.kernel import Tensors
from .gaps import NOISE_ULPS, largest_of
from .near_pairs import TOLERATED, NearPairs, first_of
from .parts import diagonal

_STIRRED_ULPS = 13  # the widest gap between values whose vectors were stirred, once they are parted


def _most(x: Tensor, among: Tensor) -> Tensor:
    return torch.where(among, x, -torch.inf).amax(-1, keepdim=True)


def _sum(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True)


def _mean(x: Tensor, among: Tensor) -> Tensor:
    return _sum(torch.where(among, x, 0)) / _sum(among)


class HermitianPairs(NearPairs):
    def __init__(
        self, near: Tensor, X: Tensor, terms: Tensor, L: Tensor, g: Tensor, tolerance: Tensor
    ) -> None:
        super().__init__(near, X, L, g, tolerance)
        self.a, self.b = X[self.rows], X.mH[self.rows]
        self.d_i, self.d_j = self.ends(diagonal(X).real)
        self.torque = (self.a - self.b).abs()
        self.off, self.on = self.a.abs() + self.b.abs(), self.d_i.abs() + self.d_j.abs()
        self.size = terms[self.rows] + terms.mT[self.rows] + torch.minimum(self.on, 256 * self.off)
        self.noise, self.rounding = self.size * (NOISE_ULPS * self.ulp), self.size * (self.ulp / 8)

    def held(self) -> Tensor:
        is_resolved = self.resolves(self.torque, 2 * self.gap, self.rounding)
        return self.tied | (self.torque < torch.where(is_resolved, 2 * self.rounding, self.noise))

    @functools.cached_property
    def moved(self) -> Tensor:
        return self.ulp * self.modulus * self.likely_slope(self.torque, 2 * self.gap)

    def _miss(self, entry: Tensor) -> Tensor:
        return (entry * (2 * (self.L_j - self.L_i)) - (self.a - self.b)).abs()

    def agrees(self, entry: Tensor) -> Tensor:
        return self._miss(entry) <= self.noise / 4 + 2 * self.moved

    def confirms(self, entry: Tensor) -> Tensor:
        has_digits = self.torque * self.root > self.rounding
        return has_digits & (self._miss(entry) < 4 * self.root * self.torque)

    def witness(self, ratios: Tensor) -> Tensors:
        """For each row: its nearer neighbour j, whether the other values vouch for one function with the
        `ratios` f[i] / f[j], and whether they show no second function."""
        (matrix, i), X = self.rows, self._operands[0]
        index, i = torch.arange(X.shape[-1], device=X.device), i.unsqueeze(-1)
        j = torch.where((index - i).abs() == 1, self.gap, torch.inf).argmin(-1, keepdim=True)
        a, b = (torch.where((index != i) & (index != j), y / self.entry, 0) for y in (self.a, self.b))
        p, q = b * (X[matrix, j[:, 0]] / self.entry), X.mH[matrix, j[:, 0]] / self.entry * a
        weight, own = _sum(p.abs()), _sum((a * b).abs())
        p, q = p / weight, q / weight
        ratio = _sum((p * q.conj()).real) / _sum(q.abs().square())
        defect, rest = _sum((p - ratio * q).abs()), 1 - largest_of(p.abs())
        contrast = _sum(p.abs() * torch.where(self.off > 0, self.torque / self.off, 0))
        vouches = defect + (ratios.gather(-1, j) / ratio - 1).abs() < self.root * contrast
        vouches &= (weight > 4 * self.root * own) & (own > 4 * self.root * weight)
        is_single = (defect < TOLERATED / 4) & ((ratio - 1).abs() < 1 / 32 + 4 * rest)
        is_single |= largest_of(a.abs()) < 256 * self.ulp
        return j, vouches, is_single & (len(index) > 2)

    def slopes(self, wanted: Tensor) -> Tensors:
        """For each row, r and a unit with g = r x / unit + c on its cluster, and whether the other values
        show no second function. The unit is 0 if nothing fits."""
        ulp, root, a, b = self.ulp, self.root, self.a, self.b
        others = self.near & wanted & (a.abs() > self.size * (root / 16))
        members = others.scatter(-1, self.rows[1].unsqueeze(-1), True)
        turned = others & (self.torque > self.noise)
        ratios = torch.where(turned, (b / a).real, 1)
        x = self.d_j * ratios
        unit, top = _most(x.abs(), members), _most(self.g_j.abs(), members)
        x, g = x / unit, self.g_j / torch.where(top > 0, top, 1)

        is_gentle = others & (8 * self.torque > self.noise) & (self.torque < 4 * root * self.off)
        slack = self.slack_for(
            _most(self.change() + torch.where(is_gentle, self.torque / self.off, 0), others)
        )
        blur = _most(self.size * (b.abs() / torch.maximum(a.abs(), b.abs())), others) * ulp / unit

        def fits(r: Any, c: Any) -> Tensor:
            return _most((g - r * x - c).abs(), members) <= slack + abs(r) * blur

        low, high = -_most(-x, members), _most(x, members)
        x_mean, g_mean = _mean(x, members), _mean(g, members)
        through_zero = _mean(x * g, members) / _mean(x * x, members)
        affine = _mean((x - x_mean) * g, members) / _mean((x - x_mean).square(), members)
        j, is_vouched, is_single = self.witness(ratios)
        entry = affine * top * (b / unit)
        is_vouched = (is_vouched & self.agrees(entry)) | self.confirms(entry)
        is_vouched = (others & is_vouched).gather(-1, j) & (_sum(others) == 1)
        spread = torch.where(is_vouched, high - low, _most(torch.minimum(x - low, high - x), members))
        span = _most(a.abs(), others) / unit
        is_short = (high - low < 16 * slack * span) & (32 * root * span > 1)
        r = first_of(
            (fits(0, g_mean), torch.where(is_short & (top > 0), torch.nan, torch.zeros_like(top))),
            (fits(through_zero, 0), through_zero),
            ((spread > 16 * (slack + blur)) & fits(affine, g_mean - affine * x_mean), affine),
            otherwise=torch.full_like(top, torch.nan),
        )
        known = (
            others.any(-1, keepdim=True) & (high - low > 4 * (slack + blur)) & (blur < 16 * root) & (r == r)
        )
        return torch.where(known, r * top, 0), torch.where(known, unit, 0), is_single.to(unit.dtype)

    def settled(self, quotient: Tensor, like: Tensor) -> Tensors:
        ulp, root, a, b = self.ulp, self.root, self.a, self.b
        torque, gap, pull, on, off = self.torque, self.gap, self.pull, self.on, self.off
        vanishes = 64 * on < pull * self.modulus
        error = self.rounding + torch.where(vanishes, self.moved, self.moved / 2)
        wanted = self.tied | ~(torque * root > error)
        if not (wanted & self.near).any():
            return quotient, wanted
        spread = (torch.zeros_like(like).index_put_(self.rows, y[:, 0]) for y in self.slopes(wanted))
        (r_i, r_j), (unit_i, unit_j), singles = map(self.ends, spread)
        is_single = torch.minimum(*singles) > 0
        count = (unit_i > 0).int() + (unit_j > 0)
        fitted = torch.where(unit_i > 0, r_i * (b / unit_i), 0) + torch.where(
            unit_j > 0, r_j * (a / unit_j), 0
        )
        fitted = fitted / count

        scale = torch.maximum(pull, self.typical)
        limit = 2 * self.steepest()
        is_function = (torque <= limit) | ((on == 0) & (pull == 0))
        is_resolved = self.resolves(torque, 2 * gap, error)
        is_confirmed = self.confirms(self.g_i * (b / self.d_i)) | self.confirms(self.g_j * (a / self.d_j))
        differ, difference = self.pulls_differ(), (self.g_i - self.g_j).abs()
        is_stirred = differ & (gap < _STIRRED_ULPS * ulp * self.modulus)
        has_none = self.tied & (torque > self.noise) & ~(is_stirred & self.may_be_stirred_in(torque))
        has_none &= ~is_function | ((torque > off / 4) & (on > limit))

        is_blank = (off <= self.noise) & (on <= self.noise.maximum(64 * off))
        is_rounding = pull * (self.modulus + 8 * self.tolerance) < self.noise
        is_rounding &= is_single | (difference < min(TOLERATED, root**0.5) * self.typical)
        is_hidden = is_blank & differ & ~is_rounding
        from_i, from_j = self.L_i - 1, self.L_j - 1
        at_one = self.tied & (torch.minimum(from_i.abs(), from_j.abs()) <= ulp)
        at_one &= (self.g_i * from_j - self.g_j * from_i).abs() > pull * gap * (root / 64)
        is_hidden &= (self.size > 0) | (gap == 0) | at_one
        shows_entry = self.tied & is_stirred & (difference < 32 * root * self.strongest)
        is_slight = pull * (off / on) < root * scale
        is_slight &= torch.where(self.tied, ~is_stirred | vanishes, self.agrees(torch.zeros_like(a)))
        is_nothing = ~is_hidden & (((off <= self.noise) & (is_blank | ~shows_entry)) | is_slight)
        local, misfit = self._by_its_diagonal()
        is_distinct = ~is_blank & ((self.d_i - self.d_j).abs() > on / 256)
        is_local = is_single & is_distinct & (misfit < self.slack_for(torque / off))
        is_overruled = self.resolves(torque, 2 * gap, 5 * error)
        is_overruled &= self._miss(fitted) > self.rounding + 2 * self.moved
        result = first_of(
            (wanted & (count > 0) & (self.tied | (self.agrees(fitted) & ~is_overruled)), fitted),
            (is_confirmed | (is_resolved & (~self.tied | (is_function & ~is_hidden))), quotient),
            (has_none, torch.where(misfit < 1 / 32, local, 0)),
            (is_nothing, 0),
            (is_local & (self.tied | self.agrees(local)), local),
            otherwise=torch.full_like(quotient, torch.nan),
        )
        return result, result.isnan() & (torque + pull).isfinite()

    def _by_its_diagonal(self) -> Tensors:
        off, on, w_i, w_j = self.off, self.on, self.d_i / self.on, self.d_j / self.on
        is_function = (self.torque < torch.minimum(off / 4, (off + on) / 32)) & (on > off / 32)
        slope = self.g_i * w_i.sign() + self.g_j * w_j.sign()
        misfit = (self.g_i * w_j - self.g_j * w_i).abs() / self.pull
        return slope * ((self.a + self.b) / (2 * on)), torch.where(is_function, misfit, 1)
