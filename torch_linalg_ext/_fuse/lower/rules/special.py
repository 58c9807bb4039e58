"""Special functions that the back ends lack, from those that they have. All are computed in double."""

import functools
import math
from typing import Any

from ...form.nodes import DOUBLE
from ...limits import Unsupported
from ..arrays import Array
from ..numbers import Number, Real
from .elementwise import each, function_rule
from .table import Step, pointwise, rule

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B_2, B_4, ...
_MOST_ORDER = 10
_SHIFT = 10  # from there on, the asymptotic series reach double precision


def _erfinv(y: Real) -> Number:
    """Winitzki's approximation ("A handy approximation for the error function and its inverse", 2008), then
    Halley's steps; in the tail on erfc, where erf has no digits left."""
    size = abs(y.to(DOUBLE))
    logarithm = (size < 0.5).choose((-size * size).apply("log1p"), ((1 - size) * (1 + size)).apply("log"))
    half = 2 / (math.pi * 0.147) + logarithm * 0.5
    x = ((half * half - logarithm / 0.147).apply("sqrt") - half).apply("sqrt")
    x = (size < 1e-3).choose(size * (math.sqrt(math.pi) / 2), x)
    for _ in range(2 if y.dtype is not DOUBLE else 3):
        error = (size < 0.5).choose(x.apply("erf") - size, (1 - size) - x.apply("erfc"))
        newton = error * (x * x).apply("exp") * (math.sqrt(math.pi) / 2)
        x = x - newton / (1 + x * newton)
    return size.equals(1).choose(math.inf, x).apply("copysign", y.to(DOUBLE))


def _polygamma(order: int, x: Real) -> Number:
    """The reflection, recurrence and asymptotic series of DLMF 5.15."""
    x = x.to(DOUBLE)
    start = (x < 0).choose(1 - x, x)
    inverse = 1 / (start + (_SHIFT + 2 * order))
    series = x.lift(0)
    for k, bernoulli in reversed(list(enumerate(_BERNOULLI, 1))):
        series = (
            (series + bernoulli * math.factorial(2 * k + order - 1) / math.factorial(2 * k))
            * inverse
            * inverse
        )
    series = series + inverse * (math.factorial(order) / 2)
    total = (
        math.prod([inverse] * order, start=series + math.factorial(order - 1))
        if order
        else series + inverse.apply("log")
    )
    for i in reversed(range(_SHIFT + 2 * order)):
        total = total + math.factorial(order) / math.prod([start + i] * order, start=start + i)
    value = total if order % 2 else -total

    rest = x - x.apply("rint")
    cotangent = 1 / (rest * math.pi).apply("tan")
    powers = [0, 1]  # the coefficients of a derivative of the cotangent, as a polynomial in it
    for _ in range(order):
        slopes = [i * c for i, c in enumerate(powers)][1:]
        powers = [-a - b for a, b in zip([*slopes, 0, 0], [0, 0, *slopes], strict=True)]
    pole = functools.reduce(
        lambda y, c: y * cotangent + c, reversed(powers[:-1]), x.lift(powers[-1])
    ) * math.pi ** (order + 1)
    reflected = (-value if order % 2 else value) - pole
    if order == 0:
        reflected, value = rest.equals(0).choose(math.nan, reflected), x.equals(0).choose(-1 / x, value)
    return (x < 0).choose(reflected, value)


function_rule("erfinv", _erfinv)
function_rule("digamma", lambda x: _polygamma(0, x))


@rule("polygamma", pointwise)
def _of_order(step: Step, order: int, x: Any) -> Array:
    if order > _MOST_ORDER:
        raise Unsupported(f"orders above {_MOST_ORDER} are not supported")
    return each(step, lambda x: _polygamma(order, x), x)
