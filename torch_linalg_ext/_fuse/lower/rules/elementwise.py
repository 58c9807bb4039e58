"""Arithmetic, comparisons and elementary functions."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..arrays import INTEGERS, Array
from ..contents import Summed
from ..memory import is_laid_out_alike
from ..numbers import Complex, Number, Real
from .table import RULES, Call, Step, pointwise, rule

_AS_PRODUCTS = (-2, -1, 0, 1, 2, 3)  # the powers that torch computes so


def each(
    step: Step, function: Callable[..., Number], *operands: Any, dtype: torch.dtype | None = None
) -> Array:
    """function(entries), with the operands broadcast, and converted to the output's dtype or another."""
    columns = [step.array(x, dtype).expand(step.shape).numbers() for x in operands]
    return step.result(list(map(function, *columns)))


def _arithmetic(step: Step, function: Callable[..., Number], *operands: Any) -> Array:
    """Like `each`. In a backward pass, real operands of a complex result stay real, which spares products
    with zero."""
    columns = []
    for x in operands:
        is_complex = x.dtype.is_complex if isinstance(x, Array) else isinstance(x, complex)
        dtype = step.dtype if is_complex or step.b.is_exact else step.dtype.to_real()
        is_number = not isinstance(x, Array) or (x is operands[-1] and not x.shape)
        is_factor = is_number and function in (operator.mul, operator.truediv)
        columns.append((step.unrounded if is_factor else step.array)(x, dtype).expand(step.shape).numbers())
    return step.result(list(map(function, *columns)))


def _plus_multiple(step: Step, x: Any, y: Any, alpha: Any) -> Array:
    """torch multiplies a complex y even by 1 or -1. That decides the signs of zeros, and so the side of a
    cut."""
    if alpha in (1, -1) and not (step.dtype.is_complex and step.b.is_exact):
        return _arithmetic(step, operator.add if alpha == 1 else operator.sub, x, y)
    return _arithmetic(step, lambda x, y, alpha: x + y * alpha, x, y, alpha)


@rule("add")
def _add(call: Call, x: Tensor, y: Any, alpha: Any = 1) -> None:
    """A sum of scattered terms stays one, so that a gradient of a table is never formed for each item."""
    memory, (result,) = call.memory, call.results
    terms, buffers = [x, y], list[Any]()
    for i, term in enumerate(terms):
        if isinstance(term, Tensor) and (alpha == 1 or i == 0) and is_laid_out_alike(term, result):
            terms[i], some = memory.split_sum(term)
            buffers += some
    pointwise(_plus_multiple, call, *terms, alpha)
    if buffers:
        memory.set(result, Summed(memory.content(result), buffers))


@rule("sub", pointwise)
def _sub(step: Step, x: Any, y: Any, alpha: Any = 1) -> Array:
    return _plus_multiple(step, x, y, -alpha)


@rule("rsub", pointwise)
def _rsub(step: Step, x: Array, y: Any, alpha: Any = 1) -> Array:
    return _sub(step, y, x, alpha)


@rule("mul", pointwise)
def _mul(step: Step, x: Array, y: Any) -> Array:
    return _arithmetic(step, operator.mul, x, y)


def _rest(x: Real, y: Real) -> Real:
    """Of a division towards zero. Eager mode raises for an integer's division by zero."""
    if not x.dtype.is_floating_point:
        x.b.guard(y.equals(0).scalar)
    return x.apply("fmod", y)


def _wraps(rest: Real, y: Real) -> Number:
    """Whether a remainder towards zero differs from the one towards minus infinity."""
    return rest.differs(0) & (rest < 0).differs(y < 0)


def _floor_quotient(x: Real, y: Real) -> Number:
    rest = _rest(x, y)
    if not x.dtype.is_floating_point:
        return x / y - _wraps(rest, y).to(x.dtype)
    nearly = (x - rest) / y - _wraps(rest, y).to(x.dtype)
    below = nearly.apply("floor")
    whole = nearly.equals(0).choose(
        x.lift(0).apply("copysign", x / y), below + (nearly - below > 0.5).to(x.dtype)
    )
    return y.equals(0).choose(x / y, whole)


def _truncated_quotient(x: Real, y: Real) -> Number:
    _rest(x, y)
    return (x / y).apply("trunc") if x.dtype.is_floating_point else x / y


@rule("div", pointwise)
def _div(step: Step, x: Array, y: Any, rounding_mode: str | None = None) -> Array:
    quotients = {None: operator.truediv, "floor": _floor_quotient, "trunc": _truncated_quotient}
    return _arithmetic(step, quotients[rounding_mode], x, y)


@rule("floor_divide", pointwise)
def _floor_divide(step: Step, x: Array, y: Any) -> Array:
    return _div(step, x, y, "floor")


def _remainder(x: Real, y: Real) -> Number:
    if x.dtype in INTEGERS and y.value and y.value > 0 and y.value.bit_count() == 1:
        return x & (y.value - 1)
    rest = _rest(x, y)
    return _wraps(rest, y).choose(rest + y, rest)


def _whole_power(x: Real, p: Real) -> Number:
    """By squaring. Under a negative exponent only 1 and -1 stay whole."""
    result, square = x.lift(1), x
    for bit in range(
        8 * x.dtype.itemsize - x.dtype.is_signed if p.value is None else abs(p.value).bit_length()
    ):
        result, square = (p & 1 << bit).differs(0).choose(result * square, result), square * square
    return (p < 0).choose(abs(x).equals(1).choose((p & 1).equals(0).choose(1, x), 0), result)


@rule("pow", pointwise)
def _pow(step: Step, x: Any, p: Any) -> Array:
    def power(x: Number, exponent: Number) -> Number:
        if step.dtype in INTEGERS:
            return _whole_power(x, exponent)
        if isinstance(p, Array) or p not in (0.5, -0.5, *_AS_PRODUCTS):
            return x.apply("pow", exponent)
        if p in (0.5, -0.5):
            return x.apply("sqrt") if p == 0.5 else 1 / x.apply("sqrt")
        result = math.prod([x] * (abs(int(p.real)) - 1), start=x) if p else x.lift(1)
        return result if p.real >= 0 else 1 / result

    if step.dtype == torch.bool:
        return each(step, lambda x, p: x | ~p, x, p)
    return each(step, power, x, p)


def function_rule(names: str, function: Callable[..., Number]) -> None:
    """An op whose operands have the dtype of its result."""
    rule(names, pointwise)(lambda step, *operands: each(step, function, *operands))


def _instruction(name: str) -> Callable[..., Number]:
    return lambda x, *others: x.apply(name, *others)


def _rounding(name: str) -> Callable[..., Number]:
    return lambda x: x.apply(name) if x.dtype.is_floating_point else x


def _shift(name: str) -> Callable[..., Number]:
    def shifted(x: Real, by: Real) -> Number:
        bits = 8 * x.dtype.itemsize
        beyond = x.apply("shr", bits - 1) if name == "shr" and x.dtype.is_signed else 0
        return ((by < 0) | (by >= bits)).choose(beyond, x.apply(name, by & (bits - 1)))

    return shifted


for _name in (
    *("sqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "erf", "erfc", "lgamma"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("atan2", "hypot", "copysign"),
):
    function_rule(_name, _instruction(_name))
for _name in ("floor", "ceil", "trunc"):
    function_rule(_name, _rounding(_name))
function_rule("round.default", _rounding("rint"))
function_rule("neg", operator.neg)
function_rule("fmod", _rest)
function_rule("remainder", _remainder)
function_rule("reciprocal", lambda x: 1 / x)
function_rule("rsqrt", lambda x: 1 / x.apply("sqrt"))
function_rule(
    "exp2", lambda x: (x * math.log(2)).apply("exp") if type(x) is Complex else x.lift(2).apply("pow", x)
)
function_rule("sigmoid", lambda x: 1 / (1 + (-x).apply("exp")))
function_rule("sign sgn", lambda x: x if x.re.dtype == torch.bool else x.sign())
function_rule("conj_physical _conj_physical", lambda x: x.conj())
function_rule("lerp", lambda x, y, t: (abs(t) < 0.5).choose(x + t * (y - x), y - (y - x) * (1 - t)))
function_rule("bitwise_left_shift __lshift__", _shift("shl"))
function_rule("bitwise_right_shift __rshift__", _shift("shr"))
for _name in ("and", "or", "xor", "not"):
    function_rule(f"logical_{_name} bitwise_{_name}", _instruction(_name))


def _of_own_dtype(names: str, function: Callable[..., Number]) -> None:
    rule(names, pointwise)(lambda step, x, *rest: each(step, function, x, *rest, dtype=x.dtype))


def _if_floating(function: Callable[..., Number], otherwise: Callable[..., Number]) -> Callable[..., Number]:
    return lambda x: function(x) if x.re.dtype.is_floating_point else otherwise(x)


_of_own_dtype("abs", abs)
_of_own_dtype("angle", _if_floating(lambda x: x.angle(), lambda x: x.to(torch.float64).angle()))
_of_own_dtype("complex", Complex)
_of_own_dtype("polar", lambda radius, angle: Complex(angle.apply("cos"), angle.apply("sin")) * radius)
_of_own_dtype("isnan", lambda x: x.differs(x))
_of_own_dtype(
    "isinf", _if_floating(lambda x: abs(x.re).equals(math.inf) | abs(x.im).equals(math.inf), lambda x: x < x)
)
_of_own_dtype("signbit", _if_floating(lambda x: x.lift(1).apply("copysign", x) < 0, lambda x: x < 0))


def _comparison(name: str, function: Callable[..., Number]) -> None:
    rule(name, pointwise)(
        lambda step, x, y: each(step, function, x, y, dtype=torch.result_type(*step.operands))
    )


for _name in ("lt", "le", "gt", "ge"):
    _comparison(_name, getattr(operator, _name))
_comparison("eq", lambda x, y: x.equals(y))
_comparison("ne", lambda x, y: x.differs(y))


@rule("where", pointwise)
def _where(step: Step, condition: Array, yes: Any, no: Any) -> Array:
    columns = (step.array(x).expand(step.shape).numbers() for x in (yes, no))
    return step.result(
        list(map(Real.choose, condition.to(torch.bool).expand(step.shape).numbers(), *columns))
    )


@rule("masked_fill", pointwise)
def _masked_fill(step: Step, x: Array, mask: Array, value: Any) -> Array:
    return _where(step, mask, value, x)


function_rule("maximum", _instruction("max"))
function_rule("minimum", _instruction("min"))
function_rule("fmax", lambda x, y: (y.differs(y) | (x >= y)).choose(x, y))
function_rule("fmin", lambda x, y: (y.differs(y) | (x <= y)).choose(x, y))
# At a tie these keep x, and so the sign of its zero.
function_rule("clamp_min", lambda x, least: least.apply("max", x))
function_rule("clamp_max", lambda x, most: most.apply("min", x))
function_rule("relu", lambda x: x.lift(0).apply("max", x))


@rule("clamp", pointwise)
def _clamp(step: Step, x: Array, min: Any = None, max: Any = None) -> Array:
    x = x if min is None else each(step, _instruction("max"), min, x)
    return x if max is None else each(step, _instruction("min"), max, x)


@rule("clone _to_copy lift_fresh_copy")
def _converted(call: Call, x: Tensor, **_: Any) -> None:
    call.memory.assign(call.results[0], x)


@rule("copy fill")
def _filled(call: Call, _: Tensor, source: Any, non_blocking: bool = False) -> None:
    if isinstance(source, Tensor):
        call.memory.assign(call.results[0], source)
    else:
        pointwise(Step.array, call, source)


RULES["zero"] = lambda call, x: _filled(call, x, 0)
