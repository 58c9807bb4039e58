"""The rules of _formulas/turns.py for the shapes that go to ATen. csrc/algorithms/hermitian_turns.h,
general_turns.h and tapped_turns.h are the same rules, and give the reason for each step.

Few values are near another, so only their rows of each matrix are gathered and judged.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from .._dispatch.kernel import Tensors
from .gaps import CLOSE_ULPS, NOISE_ULPS, gaps, largest_of, off_diagonal
from .parts import diagonal

_TOLERATED = 0.01  # the error of a quotient that nothing better replaces
_STEEPEST = 256  # how far a function's quotient may exceed the cotangents of its values
_FIT_ULPS = 64
_STIRRED_ULPS = 13  # the widest gap between values whose vectors were stirred, once they are parted
_SURELY_STIRRED_ULPS, _PERHAPS_STIRRED_ULPS = 8, 17  # `eig` parts its values by up to 4


def _first_of(*choices: tuple[Tensor, Any], otherwise: Any) -> Tensor:
    result: Tensor = otherwise
    for condition, choice in reversed(choices):
        result = torch.where(condition, choice, result)
    return result


def _most(x: Tensor, among: Tensor) -> Tensor:
    return torch.where(among, x, -torch.inf).amax(-1, keepdim=True)


def _sum(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True)


def _mean(x: Tensor, among: Tensor) -> Tensor:
    return _sum(torch.where(among, x, 0)) / _sum(among)


class _Pairs:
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
        return _FIT_ULPS * self.ulp + (8 * change).clamp(max=4 * self.root)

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
            error <= _TOLERATED * torque.maximum(divisor * self.pull.maximum(self.typical))
        )


class _HermitianPairs(_Pairs):
    def __init__(
        self, near: Tensor, X: Tensor, terms: Tensor, L: Tensor, g: Tensor, tolerance: Tensor
    ) -> None:
        super().__init__(near, X, L, g, tolerance)
        self.a, self.b = X[self.rows], X.mH[self.rows]
        self.d_i, self.d_j = self.ends(diagonal(X).real)
        self.torque = (self.a - self.b).abs()
        self.off, self.on = self.a.abs() + self.b.abs(), self.d_i.abs() + self.d_j.abs()
        self.size = terms[self.rows] + terms.mT[self.rows] + torch.minimum(self.on, 256 * self.off)
        self.noise = self.size * (NOISE_ULPS * self.ulp)

    def held(self) -> Tensor:
        return self.tied | (self.torque < self.noise)

    @functools.cached_property
    def moved(self) -> Tensor:
        return self.ulp * self.modulus * self.likely_slope(self.torque, 2 * self.gap)

    def _miss(self, entry: Tensor) -> Tensor:
        return (entry * (2 * (self.L_j - self.L_i)) - (self.a - self.b)).abs()

    def agrees(self, entry: Tensor) -> Tensor:
        return self._miss(entry) <= self.noise / 4 + 2 * self.moved

    def confirms(self, entry: Tensor) -> Tensor:
        has_digits = self.torque * self.root > self.size * (self.ulp / 8)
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
        is_single = (defect < _TOLERATED / 4) & ((ratio - 1).abs() < 1 / 32 + 4 * rest)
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
        r = _first_of(
            (fits(0, g_mean), torch.where(is_short & (top > 0), torch.nan, 0)),
            (fits(through_zero, 0), through_zero),
            ((spread > 16 * (slack + blur)) & fits(affine, g_mean - affine * x_mean), affine),
            otherwise=torch.nan,
        )
        known = (
            others.any(-1, keepdim=True) & (high - low > 4 * (slack + blur)) & (blur < 16 * root) & (r == r)
        )
        return torch.where(known, r * top, 0), torch.where(known, unit, 0), is_single.to(unit.dtype)

    def settled(self, quotient: Tensor, like: Tensor) -> Tensors:
        ulp, root, a, b = self.ulp, self.root, self.a, self.b
        torque, gap, pull, on, off = self.torque, self.gap, self.pull, self.on, self.off
        vanishes = 64 * on < pull * self.modulus
        error = self.size * (ulp / 8) + self.moved * torch.where(vanishes, 1, 0.5)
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
        is_rounding &= is_single | (difference < min(_TOLERATED, root**0.5) * self.typical)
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
        result = _first_of(
            (wanted & (count > 0) & (self.tied | self.agrees(fitted)), fitted),
            (is_confirmed | (is_resolved & (~self.tied | (is_function & ~is_hidden))), quotient),
            (has_none, torch.where(misfit < 1 / 32, local, 0)),
            (is_nothing, 0),
            (is_local & (self.tied | self.agrees(local)), local),
            otherwise=torch.nan,
        )
        return result, result.isnan() & (torque + pull).isfinite()

    def _by_its_diagonal(self) -> Tensors:
        off, on, w_i, w_j = self.off, self.on, self.d_i / self.on, self.d_j / self.on
        is_function = (self.torque < torch.minimum(off / 4, (off + on) / 32)) & (on > off / 32)
        slope = self.g_i * w_i.sign() + self.g_j * w_j.sign()
        misfit = (self.g_i * w_j - self.g_j * w_i).abs() / self.pull
        return slope * ((self.a + self.b) / (2 * on)), torch.where(is_function, misfit, 1)


class _GeneralPairs(_Pairs):
    def __init__(
        self, near: Tensor, X: Tensor, terms: Tensor, L: Tensor, g: Tensor, tolerance: Tensor, *tap: Tensor
    ) -> None:
        super().__init__(near, X, L, g, tolerance)
        self.tap, self.torque, self.size = tap, X[self.rows].abs(), terms[self.rows]
        self.on = sum(self.ends(diagonal(X).abs()))
        self.is_dense = sum(self.ends(diagonal(terms))) > self.size / 16
        self.is_close = self.gap <= CLOSE_ULPS * self.ulp * self.modulus
        self.seen = torch.where(self.on < _FIT_ULPS * self.ulp * self.size, self.on, 0)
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
        allowed = (self.slack_for(change) + blur) * least + _FIT_ULPS * ulp * most
        allowed = allowed + (blur + self.change()) * gap
        is_sharp = self.near & (blur < _TOLERATED)
        is_sharp &= 4 * ulp * torch.mul(*self.ends(diagonal(overlaps))) < _TOLERATED

        expected, miss = entry.abs() * gap, (X[self.rows] - entry * rise).abs()
        rounding = ulp * (self.size / 4 + cancelled + self.modulus * entry.abs() / 2)
        has_digits = 4 * rounding < expected
        agrees = miss <= _TOLERATED * expected + torch.where(has_digits, 1.5, 4) * rounding
        fits = is_sharp & agrees & ((reach_j - reach_i - rise).abs() < allowed)
        is_confirmed = is_sharp & (miss < 2 * _TOLERATED * expected) & has_digits

        has_torque = (4 * miss < expected) & (expected > 4 * ulp * (self.size + sizes[self.rows]))
        unit = torch.maximum(entry.abs(), other.abs())
        determinant = (entry / unit) * (other / unit) - (self.g_i / unit) * (self.g_j / unit)
        is_checked = (self.g_i + self.g_j).abs() > 16 * self.root * self.pull
        is_checked |= (determinant.abs() < _TOLERATED / 2) | is_confirmed
        vouches = (fits & (~is_even | has_torque) & is_checked).any(-1)
        vouched = torch.zeros_like(g, dtype=torch.bool).index_put_(self.rows, vouches)
        is_function = torch.logical_or(*self.ends(vouched))
        is_doubtful = fits & (entry.abs() > _TOLERATED * self.strongest)
        is_doubtful |= (4 * self.torque < sizes[self.rows]) & ((self.g_i == 0) != (self.g_j == 0))
        return _first_of(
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
        is_even = difference <= slack + _FIT_ULPS * ulp * self.strongest
        is_even |= (self.g_i == 0) | (self.g_j == 0)
        last_place = ulp * self.modulus
        is_stirred = gap < _SURELY_STIRRED_ULPS * last_place
        is_stirred &= self.L_i.imag.sign() == self.L_j.imag.sign()
        is_stirred_in = (gap < _PERHAPS_STIRRED_ULPS * last_place) & self.pulls_differ()
        is_stirred_in &= torque <= root**0.5 * self.modulus * difference
        is_slight = torque <= root * self.size
        is_unused = self.size == 0
        is_hidden = (is_unused | (self.modulus == 0)) & self.is_close & self.pulls_differ()
        result = _first_of(
            (is_hidden | is_stirred_in, torch.nan),
            (is_unused | (is_even & self.is_noise) | (is_stirred & (4 * difference <= slack)), 0),
            (divides, quotient),
            (torch.where(is_slight, is_even, self.tied & ~is_function), 0),
            otherwise=torch.nan,
        )
        if cancelled.any():
            result = self._tapped(cancelled, is_even, divides, result)
        return result, result.isnan() & (torque + pull).isfinite()


def turns_by_aten(
    X: Tensor, terms: Tensor, L: Tensor, g: Tensor, tolerance: Tensor, *tap: Tensor, with_values: bool
) -> Tensors:
    """The operands have one batch dimension. A general matrix has a tap, and a Hermitian one none."""
    gap, root = gaps(L), torch.finfo(X.dtype).eps ** 0.5
    torque = X if tap else (X - X.mH) * 0.5
    M = torch.where(torque == 0, 0, torque / gap.conj())
    diagonal(M).copy_(g)
    reach = torch.maximum(root * largest_of(L.abs()), 2 * largest_of(tolerance))
    near = off_diagonal(gap.abs() <= reach.unsqueeze(-1))
    due = X.new_zeros(len(X), dtype=torch.int32)
    if near.any():
        pairs = (_GeneralPairs if tap else _HermitianPairs)(near, X, terms, L, g, tolerance, *tap)
        quotient = M[pairs.rows]
        if with_values:
            result, unknown = pairs.settled(quotient, tolerance)
            due[pairs.rows[0][(unknown & pairs.near).any(-1)]] = 1
        else:
            result = torch.where(pairs.held(), 0, quotient)
        M[pairs.rows] = torch.where(pairs.near, result, quotient)
    return M, due
