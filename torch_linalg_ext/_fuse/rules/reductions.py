"""Products, reductions, scans and sorting."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..arrays import Array
from ..limits import Unsupported
from ..numbers import Number, Real, product, total
from ..scalars import ONE, ZERO
from .table import Step, rule

_MOST_SORTED = 64


@rule("mm bmm mv dot vdot _linalg_matmul")
def _matrix_product(step: Step, A: Array, B: Array) -> Array:
    scalars = step.scalars
    if step.op is torch.ops.aten.vdot.default:
        A = Array.of(scalars, A.shape, A.dtype, [x.conj() for x in A.numbers()])
    (m, n), k = (1, *A.shape)[-2:], B.shape[-1] if len(B.shape) > 1 else 1
    batch = step.shape[:-2] if len(B.shape) > 1 else ()
    A, B = A.expand((*batch, m, n)), B._replace(shape=(*B.shape[:-2], n, k)).expand((*batch, n, k))
    scalars.spend(math.prod(step.shape) * n // 8)  # so that a product far too long is refused at once
    words: list[int] = []
    if not step.dtype.is_complex:
        for b in range(math.prod(batch)):
            columns = [B.words[b * n * k + j : (b + 1) * n * k : k] for j in range(k)]
            for i in range(b * m, (b + 1) * m):
                row = A.words[i * n : (i + 1) * n]
                words += [scalars.dot(row, column) for column in columns]
        return Array(scalars, step.shape, step.dtype, words).checked()

    # A row's parts times (re, -im) of a column give the real part, and times (im, re) the imaginary one.
    re, im = B.words[::2], B.words[1::2]
    minus_im = [scalars.apply("neg", x) for x in im]
    for b in range(math.prod(batch)):
        columns = [
            [part[place] for place in range(b * n * k + j, (b + 1) * n * k, k) for part in parts]
            for j in range(k)
            for parts in ((re, minus_im), (im, re))
        ]
        for i in range(b * m, (b + 1) * m):
            row = A.words[2 * i * n : 2 * (i + 1) * n]
            words += [scalars.dot(row, column) for column in columns]
    return Array(scalars, step.shape, step.dtype, words)


def _lines(x: Array, dim: int | Sequence[int] | None) -> list[list[Number]]:
    """The entries that each result is made of. No dimension stands for all."""
    numbers = x.numbers()
    dims = [dim] if isinstance(dim, int) else dim or range(len(x.shape))
    return [[numbers[place] for place in line] for line in x.lines(dims)]


def _folded(step: Step, instruction: str, line: Sequence[Real], empty: int = ZERO) -> Real:
    return Real(step.scalars, step.scalars.reduce(instruction, [x.scalar for x in line], empty))


@rule("sum")
def _sum(step: Step, x: Array, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Array:
    if step.dtype == torch.bool:
        return _any(step, x, dim or None)
    return step.result([total(step.scalars, line) for line in _lines(step.array(x), dim)]).checked()


@rule("mean")
def _mean(step: Step, x: Array, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Array:
    return step.result([total(step.scalars, line) / len(line) for line in _lines(step.array(x), dim)])


@rule("prod")
def _prod(step: Step, x: Array, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Array:
    return step.result([product(step.scalars, line) for line in _lines(step.array(x), dim)]).checked()


@rule("any")
def _any(step: Step, x: Array, dim: Any = None, keepdim: bool = False) -> Array:
    lines = _lines(x.to(torch.bool), dim) if dim != [] else [[y] for y in x.to(torch.bool).numbers()]
    return step.result([_folded(step, "either", line) for line in lines])


@rule("all")
def _all(step: Step, x: Array, dim: Any = None, keepdim: bool = False) -> Array:
    lines = _lines(x.to(torch.bool), dim) if dim != [] else [[y] for y in x.to(torch.bool).numbers()]
    return step.result([_folded(step, "both", line, ONE) for line in lines])


@rule("_is_all_true")
def _is_all_true(step: Step, x: Array) -> Array:
    """How torch checks arguments, as in torch.distributions. program.py raises where it is false."""
    step.scalars.guard((~_folded(step, "both", x.numbers(), ONE)).scalar)
    return step.array(True)


@rule("linalg_vector_norm")
def _norm(
    step: Step, x: Array, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Array:
    def norm(line: list[Number]) -> Number:
        if ord == 2:
            return total(step.scalars, [y.squared_modulus() for y in line]).apply("sqrt")
        if ord == 0:
            return total(step.scalars, [y.differs(0) for y in line])
        sizes = [abs(y) for y in line]
        if ord == 1:
            return total(step.scalars, sizes)
        if math.isinf(ord):
            return _folded(step, "max" if ord > 0 else "min", sizes)
        return total(step.scalars, [y.apply("pow", ord) for y in sizes]).apply("pow", 1 / ord)

    return step.result(list(map(norm, _lines(step.array(x, dtype or x.dtype), dim))))


@rule("var.correction")
def _var(step: Step, x: Array, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Array:
    def variance(line: list[Number]) -> Number:
        mean = total(step.scalars, line) / len(line)
        freedom = max(0, len(line) - (1 if correction is None else correction))
        return total(step.scalars, [(y - mean).squared_modulus() for y in line]) / freedom

    return step.result(list(map(variance, _lines(x, dim))))


def _beats(x: Real, y: Real, largest: bool) -> Number:
    """Whether x is the more extreme of the two. NaN is the most extreme."""
    return (x > y if largest else x < y) | (x.differs(x) & y.equals(y))


def _extremes(name: str) -> None:
    def values(step: Step, x: Array, dim: Any = None, keepdim: bool = False) -> Array:
        return step.result([_folded(step, name, line) for line in _lines(x, dim)])

    def places(step: Step, x: Array, dim: Any = None, keepdim: bool = False) -> Array:
        firsts = []
        for best, *others in _lines(x, dim):
            first = best.lift(0)
            for place, y in enumerate(others, 1):
                better = _beats(y, best, name == "max")
                best, first = better.choose(y, best), better.choose(place, first)
            firsts.append(first)
        return step.result(firsts, torch.int64)

    rule(f"a{name} {name}.default")(values)
    rule(f"arg{name}")(places)
    rule(f"{name}.dim")(lambda *args: (values(*args), places(*args)))


_extremes("max")
_extremes("min")


def _along(step: Step, x: Array, dim: int, change: Callable[[list[Number]], Any], dtype: Any = None) -> Array:
    """Replaces each line along a dimension."""
    numbers, result = x.numbers(), dict[int, Number]()
    for line in x.lines([dim]):
        result.update(zip(line, change([numbers[place] for place in line]), strict=False))
    return step.result([result[place] for place in sorted(result)], dtype)


@rule("cumsum")
def _cumsum(step: Step, x: Array, dim: int, dtype: Any = None) -> Array:
    return _along(step, step.array(x), dim, itertools.accumulate).checked()


@rule("cumprod")
def _cumprod(step: Step, x: Array, dim: int, dtype: Any = None) -> Array:
    return _along(step, step.array(x), dim, lambda line: itertools.accumulate(line, operator.mul)).checked()


def _sorted(line: list[Real], descending: bool) -> tuple[list[Number], list[Number]]:
    """The values and their places, by exchanges of neighbours, which is stable. NaN is the largest."""
    if len(line) > _MOST_SORTED:
        raise Unsupported(f"sorting more than {_MOST_SORTED} numbers is not supported")
    places = [x.lift(place) for place, x in enumerate(line)]
    for sweep in range(len(line)):
        for i in range(sweep % 2, len(line) - 1, 2):
            swap = _beats(line[i + descending], line[i + 1 - descending], True)
            for some in (line, places):
                some[i : i + 2] = swap.choose(some[i + 1], some[i]), swap.choose(some[i], some[i + 1])
    return line, places


@rule("topk")
def _topk(
    step: Step, x: Array, k: int | None, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    return (
        _along(step, x, dim, lambda line: _sorted(line, largest)[0][:k]),
        _along(step, x, dim, lambda line: _sorted(line, largest)[1][:k], torch.int64),
    )


@rule("sort")
def _sort(step: Step, x: Array, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    return _topk(step, x, None, dim, descending)


@rule("_linalg_warn_if_tied")
def _warning(step: Step, due: Array, *arguments: Any) -> Array:
    """After the run, the op is called once with true if it was due for any item."""
    step.scalars.warn(_folded(step, "either", due.numbers()).scalar, (step.op, arguments))
    return due
