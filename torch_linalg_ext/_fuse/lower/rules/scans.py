"""Ops that map each line of a tensor to another: running sums and products, sorting and searching."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...._dispatch import private
from ...form.nodes import DOUBLE, INT, POSITION, TRUE
from ...graph import word_dtype
from ...limits import Unsupported
from ...sizes import axis_of, without
from ..arrays import Array, offsets, row_major
from ..contents import Stored, Term
from ..memory import stand_in
from ..numbers import Number, Real
from .reductions import beats
from .table import Call, Step, by_lines, rule

_MOST_SORTED = 128


def _along(step: Step, x: Array, dim: int, change: Callable[[list[Number]], Any], dtype: Any = None) -> Array:
    """Replaces each line along a dimension."""
    numbers, result = x.numbers(), dict[int, Number]()
    for line in x.lines([dim]):
        result.update(zip(line, change([numbers[place] for place in line]), strict=False))
    return step.result([result[place] for place in sorted(result)], dtype)


@rule("cumsum cumprod")
def _running(call: Call, x: Tensor, dim: int, dtype: Any = None) -> None:
    """Floats are accumulated in double, as ATen does."""
    memory, b, (y,) = call.memory, call.memory.b, call.results
    combine, start = (operator.add, 0) if private.op_name(call.op)[0] == "cumsum" else (operator.mul, 1)
    wide = torch.promote_types(y.dtype, DOUBLE) if y.is_floating_point() or y.is_complex() else y.dtype

    def unrolled(step: Step, x: Array, dim: int) -> Array:
        (first,) = step.array(start, wide).numbers()
        running = lambda line: list(itertools.accumulate(line, combine, initial=first))[1:]  # noqa: E731
        return _along(step, step.array(x).to(wide), dim, running)

    if not x.ndim or axis_of(x.shape) != dim % x.ndim:
        return by_lines(unrolled, call, x, dim)
    dim, parts, result = dim % x.ndim, 1 + y.is_complex(), stand_in(y.shape, y.dtype)
    shape, strides = without(y.shape, dim), row_major(y.shape)
    buffer = b.buffer("scratch", word_dtype(y.dtype), y.numel() * parts)

    def body(step: int, carried: list[int]) -> tuple[Sequence[int], int]:
        terms = memory.read(x.narrow(dim, 0, 1), None, [Term(step, x.stride(dim), x.shape[dim])]).to(y.dtype)
        sums = Array(b, shape, wide, carried).numbers()
        nexts = Array.of(b, shape, wide, list(map(combine, sums, terms.to(wide).numbers())))
        places = (entry * parts + part for entry in offsets(shape, strides) for part in range(parts))
        for place, word in zip(places, nexts.to(y.dtype).words, strict=True):
            b.write(buffer, place, [(step, strides[dim] * parts)], word)
        return nexts.words, TRUE

    b.loop(x.shape[dim], TRUE, Array.of_values(b, shape, wide, [start] * math.prod(shape)).words, body)
    memory.set(result, Stored(b, buffer))
    return memory.assign(y, result)


def _sorted(line: list[Real], descending: bool) -> tuple[list[Number], list[Number]]:
    """The values and their places, by exchanges of neighbours, which is stable. NaN is the largest."""
    if len(line) > _MOST_SORTED:
        raise Unsupported(f"sorting more than {_MOST_SORTED} numbers is not supported")
    line, places = list(line), [Real(x.b, x.b.constant(place, INT)) for place, x in enumerate(line)]
    for sweep in range(len(line)):
        for i in range(sweep % 2, len(line) - 1, 2):
            swap = beats(line[i + descending], line[i + 1 - descending], True)
            for some in (line, places):
                some[i : i + 2] = swap.choose(some[i + 1], some[i]), swap.choose(some[i], some[i + 1])
    return line, places


def _first_sorted(step: Step, x: Array, dim: int, count: int | None, descending: bool) -> tuple[Array, Array]:
    return (
        _along(step, x, dim, lambda line: _sorted(line, descending)[0][:count]),
        _along(step, x, dim, lambda line: _sorted(line, descending)[1][:count], INT),
    )


@rule("topk")
def _topk(call: Call, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> None:
    by_lines(_first_sorted, call, x, dim, k, largest)


@rule("sort")
def _sort(call: Call, x: Tensor, dim: int = -1, descending: bool = False, stable: Any = None) -> None:
    by_lines(_first_sorted, call, x, dim, None, descending)


@rule("median")
def _median(call: Call, x: Tensor, dim: int | None = None, keepdim: bool = False) -> None:
    """The lower of two middle values, or the first NaN."""
    kept = x.shape if dim is None or not x.ndim else without(x.shape, dim % x.ndim)
    own = None if dim is None else axis_of(kept)
    axis = own if own is None or keepdim or own < dim % x.ndim else own - 1  # type: ignore[operator]
    array, step = call.memory.read(x, own), call.step(axis)
    numbers, medians, middles = array.numbers(), [], []
    for places in array.lines(range(x.ndim) if dim is None else [dim]):
        line = [numbers[place] for place in places]
        median, middle = (some[(len(line) - 1) // 2] for some in _sorted(line, False))
        for place, y in reversed(list(enumerate(line))):
            median, middle = y.differs(y).choose(y, median), y.differs(y).choose(place, middle)
        medians.append(median)
        middles.append(middle)
    call.deliver([step.result(medians), step.result(middles, INT)][: len(call.results)], axis)


@rule("searchsorted.Tensor searchsorted.Scalar")
def _searchsorted(
    call: Call, edges: Tensor, x: Any, right: bool = False, side: Any = None, sorter: Any = None, **_: Any
) -> None:
    """Bisection with ATen's own midpoints, so that edges which are not sorted give its result too."""
    if sorter is not None:
        raise Unsupported("a sorter is not supported", "gather the edges in their order first")
    memory, b, axis = call.memory, call.memory.b, axis_of(call.results[0].shape)
    step, dtype, count = call.step(axis), torch.result_type(edges, x), edges.shape[-1]
    if isinstance(x, Tensor):
        dtype, x = torch.promote_types(edges.dtype, x.dtype) if x.ndim else dtype, memory.read(x, axis)
    strides = (*edges.stride()[:-1], 0) if edges.ndim > 1 else (0,) * len(step.shape)
    row = [Term(POSITION, strides[axis], call.results[0].shape[axis])] if axis is not None else []
    found = []
    for start, value in zip(offsets(step.shape, strides), step.array(x, dtype).numbers(), strict=True):
        low, high = Real(b, b.constant(0, INT)), Real(b, b.constant(count, INT))
        for _turn in range(count.bit_length()):
            middle = (low + high).apply("shr", 1)
            terms = [*row, Term(middle.scalar, edges.stride(-1), count)]
            words = memory.entry(edges, edges.storage_offset() + start, terms)  # type: ignore[arg-type]
            (edge,) = Array(b, (), edges.dtype, words).to(dtype).numbers()
            is_after = ~(edge > value if right or side == "right" else edge >= value) & (low < high)
            low, high = is_after.choose(middle + 1, low), is_after.choose(high, middle)
        found.append(low)
    call.deliver(step.result(found), axis)


@rule("bucketize.Tensor")
def _bucketize(call: Call, x: Tensor, edges: Tensor, right: bool = False, **_: Any) -> None:
    _searchsorted(call, edges, x, right)
