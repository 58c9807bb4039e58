"""Reductions, and the checks that reduce to one truth value."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...form.nodes import BOOL, DOUBLE, FALSE, INT, POSITION, REDO, TRUE, Signal
from ...graph import word_dtype
from ...limits import Unsupported
from ...sizes import axis_of
from ...suspension import current
from ..arrays import Array, row_major
from ..numbers import Number, Real
from .table import Call, Step, reducing, rule


def _dims(x: Array, dim: int | Sequence[int] | None) -> Sequence[int]:
    return [dim] if isinstance(dim, int) else dim or range(len(x.shape))


def _lines(x: Array, dim: int | Sequence[int] | None) -> list[list[Number]]:
    """The entries that each result is made of. No dimension stands for all."""
    numbers = x.numbers()
    return [[numbers[place] for place in line] for line in x.lines(_dims(x, dim))]


@rule("sum", reducing)
def _sum(step: Step, x: Array, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Array:
    if step.dtype == BOOL:
        return _any(step, x, dim or None)
    return step.result([step.total(line, word_dtype(step.dtype)) for line in _lines(step.array(x), dim)])


@rule("mean", reducing)
def _mean(step: Step, x: Array, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Array:
    lines = _lines(step.array(x), dim)
    return step.result([step.total(line, word_dtype(step.dtype)) / step.count(line) for line in lines])


@rule("prod", reducing)
def _prod(step: Step, x: Array, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Array:
    (one,) = step.array(1).numbers()
    products: Any = [
        math.prod(line[1:], start=line[0]) if line else one for line in _lines(step.array(x), dim)
    ]
    if step.length and step.dtype.is_complex:
        raise Unsupported("a long product of complex numbers is not supported", "write it with scan")
    return step.result([step.folded("mul", [y]) for y in products] if step.length else products)


def _logical(step: Step, name: str, x: Array, dim: Any) -> Array:
    x, empty = x.to(BOOL), Real(step.b, TRUE if name == "and" else FALSE)
    lines = _lines(x, dim) if dim != [] else [[y] for y in x.numbers()]
    return step.result([step.folded(name, line or [empty]) for line in lines])


@rule("any", reducing)
def _any(step: Step, x: Array, dim: Any = None, keepdim: bool = False) -> Array:
    return _logical(step, "or", x, dim)


@rule("all", reducing)
def _all(step: Step, x: Array, dim: Any = None, keepdim: bool = False) -> Array:
    return _logical(step, "and", x, dim)


@rule("linalg_vector_norm", reducing)
def _norm(
    step: Step, x: Array, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Array:
    real = word_dtype(step.dtype)

    def norm(line: list[Number]) -> Number:
        if ord == 2:
            return step.total([y.squared_modulus() for y in line], real).apply("sqrt")
        if ord == 0:
            return step.total([y.differs(0).to(real) for y in line], real)
        sizes = [abs(y) for y in line]
        if ord == 1:
            return step.total(sizes, real)
        if math.isinf(ord):
            return step.folded("max" if ord > 0 else "min", sizes)
        return step.total([y.apply("pow", ord) for y in sizes], real).apply("pow", 1 / ord)

    lines = _lines(step.array(x, dtype or x.dtype), dim)
    # torch takes the norm of one number as its modulus, which cannot overflow.
    return step.result([abs(line[0]) if step.count(line) == 1 and ord else norm(line) for line in lines])


def _spread(names: str, finish: Callable[[Real], Real], has_mean: bool) -> None:
    @rule(names, reducing)
    def spread(step: Step, x: Array, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
        """In double, as ATen does."""
        spreads, means = [], []
        for line in _lines(x, dim):
            line, count = [y.to(DOUBLE) for y in line], step.count(line)
            means.append(step.total(line, DOUBLE) / count)
            squares = step.total([(y - means[-1]).squared_modulus() for y in line], DOUBLE)
            spreads.append(finish(squares / max(0, count - (1 if correction is None else correction))))
        return (step.result(spreads), step.result(means, x.dtype)) if has_mean else step.result(spreads)


for _name, _finish in (("var", lambda x: x), ("std", lambda x: x.apply("sqrt"))):
    _spread(f"{_name}.correction", _finish, False)
    _spread(f"{_name}_mean.correction", _finish, True)


def beats(x: Real, y: Real, largest: bool) -> Number:
    """Whether x is the more extreme of the two. NaN is the most extreme."""
    return (x > y if largest else x < y) | (x.differs(x) & y.equals(y))


def _first_extremes(step: Step, name: str, x: Array, dim: Any) -> tuple[list[Number], list[Number]]:
    """The values and their places."""
    b, shape, bests, firsts = step.b, step.operands[0].shape, [], []
    dims = sorted({d % max(len(shape), 1) for d in _dims(x, dim)}) if shape else []
    strides = dict(zip(dims, row_major([shape[d] for d in dims]), strict=True))
    places = [Real(b, b.constant(0, INT))]
    for d in dims:
        is_long = step.length and d == axis_of(shape)
        along = [Real(b, POSITION)] if is_long else [places[0].lift(i) for i in range(shape[d])]
        places = [place + i * strides[d] for place in places for i in along]
    for line in _lines(x, dim):
        best, first = line[0], places[0]
        for y, place in zip(line[1:], places[1:], strict=True):
            better = beats(y, best, name == "max")
            best, first = better.choose(y, best), better.choose(place, first)
        if step.length:
            extreme = step.folded(name, [best])
            is_extreme = best.equals(extreme) | best.differs(best)
            best, first = extreme, step.folded("min", [is_extreme.choose(first, 2**62)])
        bests.append(best)
        firsts.append(first)
    return bests, firsts


def _extremes(name: str) -> None:
    def values(step: Step, x: Array, dim: Any = None, keepdim: bool = False) -> Array:
        return step.result([step.folded(name, line) for line in _lines(x, dim)])

    def both(step: Step, x: Array, dim: Any = None, keepdim: bool = False) -> tuple[Array, Array]:
        bests, firsts = _first_extremes(step, name, x, dim)
        return step.result(bests, x.dtype), step.result(firsts, INT)

    rule(f"a{name} {name}.default", reducing)(values)
    rule(f"arg{name}", reducing)(lambda *args, **kwargs: both(*args, **kwargs)[1])
    rule(f"{name}.dim", reducing)(both)


_extremes("max")
_extremes("min")


def _signal_where(call: Call, x: Tensor, wanted: bool, signal: Signal) -> None:
    axis, b = axis_of(x.shape), call.memory.b
    b.length = 0 if axis is None else x.shape[axis]
    truths = call.memory.read(x, axis).to(BOOL).numbers()
    b.signal(b.tree("or", [FALSE, *((y if wanted else ~y).scalar for y in truths)]), signal)


@rule("_is_all_true _is_any_true _assert_async")
def _check(call: Call, x: Tensor, message: str = "") -> None:
    """How torch checks arguments, as in torch.distributions. Eager mode raises where one fails."""
    is_any = call.op is torch.ops.aten._is_any_true.default
    _signal_where(call, x, is_any, REDO)
    for y in call.results:
        call.memory.write(y, Array(call.memory.b, (), BOOL, [FALSE if is_any else TRUE]))


@rule("_linalg_warn_if_tied")
def _warning(call: Call, due: Tensor, *arguments: Any) -> None:
    """After the run, the op is called once with true if it was due for any item."""
    _signal_where(call, due, True, Signal("warn", (call.op, arguments)))
    call.memory.assign(call.results[0], due)


@rule("_raise_where")
def _error(call: Call, due: Tensor, *arguments: Any) -> None:
    _signal_where(call, due, True, Signal("raise", (call.op, arguments, current.place)))
    call.memory.assign(call.results[0], due)
