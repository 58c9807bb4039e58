"""The divided differences of the exponential, the logarithm and powers.

The plain quotients lose every digit as their points meet. The first differences here lose none (Higham,
Functions of Matrices, section 4.6), and are continued at a tie so that they can be differentiated. The
second ones come from Taylor's series where three points are close. csrc/algorithms/scalar_function.h has
the values and first differences for the kernels.
"""

from typing import Any

import torch
from torch import Tensor

from .._fallbacks.gaps import tie_tolerance
from .divided_differences import Differences, Triples, with_derivatives_of
from .ties import sums

# Three points are close within this share of the distance over which the function changes. Beyond it the
# quotient loses 5 bits at most; within it, each term of the series gains 4.
_CLOSE = 1 / 16


def _ordered(x: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """For each pair of entries, the one with the greater key, and the other."""
    a, b = x.unsqueeze(-1), x.unsqueeze(-2)
    first = key.unsqueeze(-1) > key.unsqueeze(-2)
    return torch.where(first, a, b), torch.where(first, b, a)


class ScalarFunction(Differences):
    def __init__(self, L: Tensor) -> None:
        self.L = L

    def outside(self) -> Tensor:
        """The eigenvalues that are not in the domain."""
        return torch.zeros_like(self.L, dtype=torch.bool)

    def _expansion(self, x: Tensor) -> tuple[Any, Any, Tensor]:
        """The distance over which f changes at x, the unit in which `_step` measures, and f''(x) / 2."""
        raise NotImplementedError

    def _step(self, k: int) -> Any:
        """The ratio of Taylor's coefficient k + 1 to coefficient k."""
        raise NotImplementedError

    def second(self, triples: Triples) -> Tensor:
        (a, b, c), (lower, upper) = triples.of(self.L), triples.of_pairs(self.first())
        distance, unit, leading = (x[..., triples.middle] for x in self._expansion(self.L))
        close = c - a <= distance * _CLOSE
        # The second difference of x^(k + 2) on (u, 0, w) is the sum of all products of k of u and w.
        u, w = torch.where(close, a - b, 0) / unit, torch.where(close, c - b, 0) / unit
        series = products = power = torch.ones_like(u)
        coefficient = 1
        for k in range(2, 8 if self.L.dtype == torch.float32 else 15):
            power = power * u
            products = products * w + power
            coefficient = coefficient * self._step(k)
            series = series + coefficient * products
        return torch.where(close, leading * series, (upper - lower) / torch.where(close, 1, c - a))


class Exp(ScalarFunction):
    def values(self) -> Tensor:
        return self.L.exp()

    def first(self) -> Tensor:
        base, other = _ordered(self.L, self.L)
        gap = other - base
        same = gap == 0
        safe = torch.where(same, -1, gap)
        return base.exp() * torch.where(same, 1 + gap * 0.5, safe.expm1() / safe)

    def _expansion(self, x: Tensor) -> tuple[Any, Any, Tensor]:
        one = torch.ones_like(x)
        return one, one, x.exp() * 0.5

    def _step(self, k: int) -> Any:
        return 1 / (k + 1)


class Log(ScalarFunction):
    """With log 0 = 0, which only `TimesLog` uses."""

    def outside(self) -> Tensor:
        return self.L <= 0

    def values(self) -> Tensor:
        return torch.where(self.L == 0, 1, self.L).log()

    def first(self) -> Tensor:
        # log(r) / (r - 1) is smooth in the ratio r, so the rounding of r does no harm.
        base, other = _ordered(self.L, self.L)
        base = torch.where(base == 0, 1, base)
        ratio = other / base
        same, far = ratio == 1, ratio < 0.25
        safe = torch.where(same | far, 0.5, ratio)
        near = torch.where(same, 1.5 - ratio * 0.5, safe.log() / (safe - 1))
        high, low = _ordered(self.values(), self.L)
        return torch.where(far, (high - low) / torch.where(far, 1 - ratio, 1), near) / base

    def _expansion(self, x: Tensor) -> tuple[Any, Any, Tensor]:
        unit = torch.where(x == 0, 1, x)
        return x, unit, -0.5 / unit / unit

    def _step(self, k: int) -> Any:
        return -k / (k + 1)


class Power(ScalarFunction):
    """A fractional power takes an eigenvalue that rounding has made negative as zero. Between zeros, an
    infinite derivative is dropped."""

    def __init__(self, L: Tensor, p: Tensor) -> None:
        self._given, self._p = L, p.unsqueeze(-1)
        self._whole = self._p == self._p.round()
        super().__init__(torch.where(~self._whole & (L < 0), 0, L))

    def outside(self) -> Tensor:
        negative = ~self._whole & (self._given < -tie_tolerance(self._given))
        return negative | ((self._p < 0) & (self.L == 0)) | ~self._p.isfinite()

    def values(self) -> Tensor:
        return self.L**self._p

    def first(self) -> Tensor:
        p, size = self._p.unsqueeze(-1), self.L.abs()
        base, other = _ordered(self.L, torch.where(self._p < 0, -size, size))  # so that |ratio^p| <= 1
        vanishes = base == 0
        base = torch.where(vanishes, 1, base)
        ratio = other / base
        same, comparable = ratio == 1, (ratio > 0) & ratio.isfinite()
        safe = torch.where(same | ~comparable, 0.5, ratio)
        near = torch.where(same, p + (ratio - 1) * (p * (p - 1) / 2), (p * safe.log()).expm1() / (safe - 1))
        opposite = ratio < 0
        rest = torch.where(opposite, torch.where(opposite, ratio, 1) ** p, 0)
        far = (1 - rest) * (base / torch.where(comparable, 1, base - other))
        quotient = torch.where(
            vanishes, (p == 2) * sums(self.L), base ** (p - 1) * torch.where(comparable, near, far)
        )
        return torch.where((p == 0) | (p == 1), with_derivatives_of(quotient, p), quotient)

    def _expansion(self, x: Tensor) -> tuple[Any, Any, Tensor]:
        p, unit = self._p, torch.where(x == 0, 1, x)
        is_straight = ((p == 0) | (p == 1)) & ~(unit.detach() ** (p.detach() - 2)).isfinite()
        is_flat = ((x == 0) & (p != 2)) | is_straight
        leading = torch.where(
            is_flat, (p == 3) * 3 * x, p * (p - 1) / 2 * torch.where(is_flat, 1, unit) ** (p - 2)
        )
        return x.abs() / p.abs().clamp(min=1), unit, leading

    def _step(self, k: int) -> Any:
        return (self._p.unsqueeze(-1).unsqueeze(-1) - k) / (k + 1)


class TimesLog(ScalarFunction):
    """f(x) log x, by Leibniz's rule. For a power, that is its derivative with respect to the exponent."""

    def __init__(self, f: ScalarFunction) -> None:
        super().__init__(f.L)
        self._f, self._log = f, Log(f.L)

    def values(self) -> Tensor:
        return self._f.values() * self._log.values()

    def first(self) -> Tensor:
        values = self._f.values()
        log, _ = _ordered(self._log.values(), values.abs())
        _, value = _ordered(values, values.abs())
        return self._f.first() * log + value * self._log.first()

    def second(self, triples: Triples) -> Tensor:
        f, log = self._f, self._log
        return (
            f.second(triples) * triples.of(log.values())[2]
            + triples.of_pairs(f.first())[0] * triples.of_pairs(log.first())[1]
            + triples.of(f.values())[0] * log.second(triples)
        )


def scalar_function(name: str, L: Tensor, p: Tensor) -> ScalarFunction:
    """`name` is "exp", "log", "sqrt" or "power", and then " log" for each factor log x."""
    kind, *logs = name.split()
    f: ScalarFunction = Exp(L) if kind == "exp" else Log(L) if kind == "log" else Power(L, p)
    for _ in logs:
        f = TimesLog(f)
    return f
