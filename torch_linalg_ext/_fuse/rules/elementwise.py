"""Arithmetic, comparisons and elementary functions."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from ..arrays import INTEGERS, Array
from ..limits import Unsupported
from ..numbers import Complex, Number, Real
from .table import Step, rule

_MOST_FACTORS = 4  # whole powers up to this one are products


def each(
    step: Step, function: Callable[..., Number], *operands: Any, dtype: torch.dtype | None = None
) -> Array:
    """function(entries), with the operands broadcast, and converted to the output's dtype or another."""
    columns = [step.array(x, dtype).expand(step.shape).numbers() for x in operands]
    return step.result(list(map(function, *columns)))


def _arithmetic(step: Step, function: Callable[..., Number], *operands: Any) -> Array:
    """Like `each`, but real operands of a complex result stay real, which spares products with zero."""
    columns = []
    for x in operands:
        is_complex = x.dtype.is_complex if isinstance(x, Array) else isinstance(x, complex)
        dtype = step.dtype if is_complex or not step.dtype.is_complex else step.dtype.to_real()
        columns.append(step.array(x, dtype).expand(step.shape).numbers())
    numbers = list(map(function, *columns))
    return step.result([x.differs(0) for x in numbers] if step.dtype == torch.bool else numbers).checked()


@rule("add")
def _add(step: Step, x: Array, y: Any, alpha: Any = 1) -> Array:
    if alpha == 1:
        return _arithmetic(step, operator.add, x, y)
    return _arithmetic(step, lambda x, y, alpha: x + y * alpha, x, y, alpha)


@rule("sub")
def _sub(step: Step, x: Any, y: Any, alpha: Any = 1) -> Array:
    if alpha == 1:
        return _arithmetic(step, operator.sub, x, y)
    return _arithmetic(step, lambda x, y, alpha: x - y * alpha, x, y, alpha)


@rule("rsub")
def _rsub(step: Step, x: Array, y: Any, alpha: Any = 1) -> Array:
    return _sub(step, y, x, alpha)


@rule("mul")
def _mul(step: Step, x: Array, y: Any) -> Array:
    if step.dtype == torch.bool:
        return each(step, operator.and_, x, y)
    return _arithmetic(step, operator.mul, x, y)


@rule("neg")
def _neg(step: Step, x: Array) -> Array:
    return _arithmetic(step, operator.neg, x)


def _wraps(rest: Real, y: Real) -> Number:
    """Whether a remainder towards zero differs from the one towards minus infinity."""
    return rest.differs(0) & (rest < 0).differs(y < 0)


def _floor_quotient(x: Real, y: Real) -> Number:
    rest = x.apply("fmod", y)
    whole = ((x - rest) / y).apply("rint") - _wraps(rest, y)
    return y.equals(0).choose(x / y, whole)


@rule("div")
def _div(step: Step, x: Array, y: Any, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "floor":
        return _arithmetic(step, _floor_quotient, x, y)
    if rounding_mode is None:
        return _arithmetic(step, operator.truediv, x, y)
    if step.dtype.is_floating_point:
        return _arithmetic(step, lambda x, y: (x / y).apply("trunc"), x, y)
    return _arithmetic(step, lambda x, y: (x - x.apply("fmod", y)) / y, x, y)


@rule("floor_divide")
def _floor_divide(step: Step, x: Array, y: Any) -> Array:
    return _div(step, x, y, "floor")


@rule("remainder")
def _remainder(step: Step, x: Any, y: Any) -> Array:
    def remainder(x: Real, y: Real) -> Number:
        rest = x.apply("fmod", y)
        return _wraps(rest, y).choose(rest + y, rest)

    if step.dtype in INTEGERS and type(y) is int and y > 0 and y.bit_count() == 1:
        # How `info` is read, so it is kept short. Only a negative x can lose digits.
        rests = each(step, lambda x: x - (x / y).apply("floor") * y, x)
        return rests if all(step.scalars.is_info(word) for word in x.words) else rests.checked()
    return _arithmetic(step, remainder, x, y)


def _power(x: Number, p: Number) -> Number:
    exponent = p.re.value if p.im.value == 0 else None
    if exponent in (0.5, -0.5):
        return x.apply("sqrt") if exponent == 0.5 else 1 / x.apply("sqrt")
    if exponent is None or not exponent.is_integer() or abs(exponent) > _MOST_FACTORS:
        return x.apply("pow", p)
    result = x.lift(1)
    for _ in range(abs(int(exponent))):
        result = result * x
    return result if exponent >= 0 else 1 / result


@rule("pow")
def _pow(step: Step, x: Any, p: Any) -> Array:
    if isinstance(p, Array) and not (step.dtype.is_floating_point or step.dtype.is_complex):
        raise Unsupported("integer tensors as exponents are not supported")
    if step.dtype.is_floating_point or step.dtype.is_complex:
        return each(step, _power, x, p)
    return each(step, lambda x, p: _power(x, p).apply("rint"), x, p).checked()


def _function(names: str, function: Callable[..., Number]) -> None:
    """An op whose operands have the dtype of its result."""
    rule(names)(lambda step, *operands: each(step, function, *operands).checked())


def _instruction(name: str) -> Callable[..., Number]:
    return lambda x, *others: x.apply(name, *others)


for _name in (
    *("sqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "erf", "erfc", "floor", "ceil", "trunc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("atan2", "hypot", "fmod", "copysign"),
):
    _function(_name, _instruction(_name))
_function("round.default", _instruction("rint"))
_function("reciprocal", lambda x: 1 / x)
_function("rsqrt", lambda x: 1 / x.apply("sqrt"))
_function(
    "exp2", lambda x: (x * math.log(2)).apply("exp") if type(x) is Complex else x.lift(2).apply("pow", x)
)
_function("sigmoid", lambda x: 1 / (1 + (-x).apply("exp")))
_function("sign sgn", lambda x: x.sign())
_function("conj_physical _conj_physical", lambda x: x.conj())
_function("lerp", lambda x, y, t: (abs(t) < 0.5).choose(x + t * (y - x), y - (y - x) * (1 - t)))


def _of_own_dtype(names: str, function: Callable[..., Number]) -> None:
    rule(names)(lambda step, x, *rest: each(step, function, x, *rest, dtype=x.dtype).checked())


_of_own_dtype("abs", abs)
_of_own_dtype("angle", lambda x: x.angle())
_of_own_dtype("complex", Complex)
_of_own_dtype("polar", lambda radius, angle: Complex(angle.apply("cos"), angle.apply("sin")) * radius)
_of_own_dtype("isnan", lambda x: x.differs(x))
_of_own_dtype("isinf", lambda x: abs(x.re).equals(math.inf) | abs(x.im).equals(math.inf))
_of_own_dtype("signbit", lambda x: x.lift(1).apply("copysign", x) < 0)


def _comparison(name: str, function: Callable[..., Number]) -> None:
    rule(name)(lambda step, x, y: each(step, function, x, y, dtype=torch.result_type(*step.operands)))


for _name in ("lt", "le", "gt", "ge"):
    _comparison(_name, getattr(operator, _name))
_comparison("eq", lambda x, y: x.equals(y))
_comparison("ne", lambda x, y: x.differs(y))


def _logic(name: str, function: Callable[..., Number]) -> None:
    def bitwise(step: Step, *operands: Any) -> Array:
        if step.dtype != torch.bool:
            raise Unsupported("the bits of integers are not supported")
        return each(step, function, *operands)

    _function(f"logical_{name}", function)
    rule(f"bitwise_{name}")(bitwise)


_logic("and", operator.and_)
_logic("or", operator.or_)
_logic("xor", Real.differs)
_logic("not", operator.invert)


@rule("where")
def _where(step: Step, condition: Array, yes: Any, no: Any) -> Array:
    columns = (step.array(x).expand(step.shape).numbers() for x in (yes, no))
    return step.result(list(map(Real.choose, condition.expand(step.shape).numbers(), *columns)))


@rule("masked_fill")
def _masked_fill(step: Step, x: Array, mask: Array, value: Any) -> Array:
    return _where(step, mask, value, x)


@rule("maximum clamp_min")
def _maximum(step: Step, x: Array, y: Any) -> Array:
    return each(step, _instruction("max"), x, y)


@rule("minimum clamp_max")
def _minimum(step: Step, x: Array, y: Any) -> Array:
    return each(step, _instruction("min"), x, y)


@rule("fmax")
def _fmax(step: Step, x: Array, y: Array) -> Array:
    return each(step, lambda x, y: (y.differs(y) | (x >= y)).choose(x, y), x, y)


@rule("fmin")
def _fmin(step: Step, x: Array, y: Array) -> Array:
    return each(step, lambda x, y: (y.differs(y) | (x <= y)).choose(x, y), x, y)


@rule("relu")
def _relu(step: Step, x: Array) -> Array:
    return _maximum(step, x, 0)


@rule("clamp")
def _clamp(step: Step, x: Array, min: Any = None, max: Any = None) -> Array:
    x = x if min is None else _maximum(step, x, min)
    return x if max is None else _minimum(step, x, max)


@rule("clone _to_copy lift_fresh_copy")
def _converted(step: Step, x: Array, **_: Any) -> Array:
    return step.array(x)


@rule("copy fill")
def _filled(step: Step, _: Array, source: Any, non_blocking: bool = False) -> Array:
    return step.array(source).expand(step.shape)


@rule("zero")
def _zero(step: Step, x: Array) -> Array:
    return _filled(step, x, 0)
